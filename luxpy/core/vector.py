"""`ParamVector`, which stores params as one flat vector."""

import itertools
import math
from collections.abc import Iterable, Iterator, KeysView
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp

from luxpy.core.checks.inputs import as_array
from luxpy.core.dtypes import with_firm_dtypes
from luxpy.core.errors import DTypeError, ShapeError, StructureError, naming, suggestion
from luxpy.core.trees import Tree, describe, named_leaves


class _Layout(NamedTuple):
    """The pytree structure of the params, and the shape of each leaf."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]


class _MissingEntry(StructureError, KeyError):
    """An unknown key of a `ParamVector`."""

    __str__ = Exception.__str__  # `KeyError` would put the message in quotes


def _refuse_write(*_: Any, **__: Any) -> NoReturn:
    raise StructureError(
        "A ParamVector and its subtrees are read-only. Write into `params = vector.tree()` instead, and create a new "
        "`lux.ParamVector(params)`."
    )


@jax.tree_util.register_pytree_with_keys_class
class _ReadOnly(dict[Any, Any]):
    """A dict in a subtree of a `ParamVector`. It is a copy, so a write into it would be lost."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_write

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy is the user's own

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, ...], children: Iterable[Any]) -> Self:
        return cls(zip(names, children, strict=True))


def _rebuilt(tree: Tree, mapping: type, sequence: type) -> Tree:
    """Return a pytree with the class `mapping` in place of each dict, and `sequence` in place of each list."""

    def is_writable(node: Any) -> bool:
        return type(node) in (dict, _ReadOnly, list)

    def rebuild(node: Any) -> Any:
        if not is_writable(node):
            return node
        if isinstance(node, list):
            return sequence(_rebuilt(entry, mapping, sequence) for entry in node)
        return mapping((name, _rebuilt(entry, mapping, sequence)) for name, entry in node.items())

    return jax.tree.map(rebuild, tree, is_leaf=is_writable)


@jax.tree_util.register_pytree_with_keys_class
class ParamVector:
    """Params stored as one 1-D array, for solvers and optimizers that work on a vector.

    A `ParamVector` can be passed to a layer in place of its params. The array `data` is its only pytree leaf, so the
    gradient with respect to a `ParamVector` is also a `ParamVector`.

    `vector[name]` returns an entry to read, and a write into it raises an error. To change an entry, write into
    `params = vector.tree()` and create a new `ParamVector(params)`.

    Args:
        params: A pytree of arrays, which must all have the same floating or complex dtype.

    Raises:
        DTypeError: If the arrays differ in dtype, or are integers or booleans.

    Examples:
        >>> params, state = lux.setup(0, lux.Chain(lux.Dense(2, 3), lux.Dense(3, 1)))
        >>> vector = lux.ParamVector(params)
        >>> vector.data.shape, vector["layer_1"]["weight"].shape
        ((13,), (2, 3))
    """

    data: jax.Array
    """All parameters as one 1-D array: the flattened leaves, in the order of `jax.tree.leaves`."""

    @naming("ParamVector")
    def __init__(self, params: Tree) -> None:
        params = jax.tree.map(as_tree, params, is_leaf=lambda node: isinstance(node, ParamVector | _ReadOnly))
        if params is None or callable(params) or jax.ShapeDtypeStruct in map(type, jax.tree.leaves(params)):
            raise StructureError(
                f"expects params that hold numbers, but got {describe(params)}. Pass the first result of lux.setup."
            )
        params = with_firm_dtypes(params)
        examples = {leaf.dtype: name for name, leaf in named_leaves(params).items()}
        if len(examples) > 1 or not all(jnp.issubdtype(dtype, jnp.inexact) for dtype in examples):
            found = " and ".join(f"{dtype} (`{name}`)" for dtype, name in examples.items())
            raise DTypeError(
                f"expects leaves of one floating dtype, but got {found}. "
                "Cast the leaves with lux.f32 or lux.f64, and keep arrays that do not train in the state."
            )
        leaves, structure = jax.tree.flatten(params)
        self._layout = _Layout(structure, tuple(leaf.shape for leaf in leaves))
        self.data = jnp.concatenate([leaf.ravel() for leaf in leaves]) if leaves else jnp.zeros(0, jnp.float32)

    def tree(self) -> Tree:
        """Unpack the vector.

        Returns:
            The params with their original structure and shapes, in the dtype of `data`.
        """
        structure, shapes = self._layout
        ends = list(itertools.accumulate(self._layout.sizes))
        # The gradient of one split is one concatenation. Separate slices would give a sum of zero-padded vectors.
        parts = jnp.split(self.data, ends[:-1], axis=-1)
        leading = self.data.shape[:-1]  # not empty if vmap or scan has stacked several vectors
        leaves = [part.reshape(leading + shape) for part, shape in zip(parts, shapes, strict=False)]
        return jax.tree.unflatten(structure, leaves)

    @naming("ParamVector.with_data")
    def with_data(self, array: Any) -> Self:
        """Return a vector with the same structure and new values.

        Args:
            array: The new values, with the shape of `data`. Integers are cast to the dtype of `data`. A floating array
                keeps its dtype.

        Returns:
            A new `ParamVector`.

        Examples:
            >>> vector = lux.ParamVector({"a": jnp.zeros(2), "b": jnp.zeros(1)})
            >>> vector.with_data([1.0, 2.0, 3.0])["b"].tolist()
            [3.0]
        """
        array = as_array(array)
        size = sum(self._layout.sizes)
        if array.shape != (size,):
            if array.shape[-1:] == (size,):
                fix = "To use several vectors, map over them with jax.vmap."
            else:
                fix = "Pass one number per parameter."
            raise ShapeError(f"expects shape ({size},), but got {array.shape}. {fix}")
        is_inexact = jnp.issubdtype(array.dtype, jnp.inexact)
        return self.tree_unflatten(self._layout, [array if is_inexact else array.astype(self.data.dtype)])

    def keys(self) -> KeysView[str]:
        """Return the names of the top-level entries."""
        return self.tree().keys()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tree())

    def __getitem__(self, name: Any) -> Tree:
        tree = self.tree()
        if isinstance(tree, dict) and not (isinstance(name, str | int) and name in tree):
            fix = suggestion(name, tree) or " The numbers are in `.data`."
            raise _MissingEntry(f"ParamVector expects one of the keys {list(tree)}, but got {name!r}.{fix}")
        return _rebuilt(tree[name], _ReadOnly, tuple)

    __setitem__ = __delitem__ = _refuse_write

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise StructureError("A ParamVector is a pytree, not an array. Use its `.data` to get the 1-D array.")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Layout]:
        return [(jax.tree_util.GetAttrKey("data"), self.data)], self._layout

    @classmethod
    def tree_unflatten(cls, layout: _Layout, children: Iterable[Any]) -> Self:
        vector = object.__new__(cls)
        vector._layout = layout
        (vector.data,) = children
        return vector

    def __repr__(self) -> str:
        return f"ParamVector({len(self._layout.shapes)} arrays, data={self.data!r})"


def as_tree(params: Tree) -> Tree:
    """Convert a `ParamVector`, or a subtree of one, to plain nested dicts. Return any other params unchanged."""
    if isinstance(params, _ReadOnly):
        return _rebuilt(params, dict, list)
    return params.tree() if isinstance(params, ParamVector) else params
