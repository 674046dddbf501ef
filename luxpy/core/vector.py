"""Params as one flat vector."""

import itertools
import math
from collections.abc import Iterable, Iterator, KeysView
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from luxpy.core.checks.inputs import as_array
from luxpy.core.dtypes import with_firm_dtypes
from luxpy.core.errors import DTypeError, ShapeError, StructureError, naming, suggestion
from luxpy.core.trees import Tree, describe, named_leaves
from luxpy.core.watch import Watch

_MAX_WATCHES = 256


class _Layout(NamedTuple):
    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]


class _MissingEntry(StructureError, KeyError):
    __str__ = Exception.__str__


@jax.tree_util.register_pytree_with_keys_class
class ParamVector:
    """A tree of params stored as one 1-D array, for solvers and optimisers that want a vector.

    It is accepted wherever params are. `data` is its only pytree leaf, with the numbers in the order of
    `jax.tree.leaves`, so the gradient with respect to a ParamVector is a ParamVector. All leaves must have one dtype.

    `vector[name]` gives a copy, in plain dicts. A write into it warns, since the vector stays as it was. To change an
    entry, write into `params = vector.tree()` and make a new `ParamVector(params)`.

    Examples:
        >>> params, state = lux.setup(0, lux.Chain(lux.Dense(2, 3), lux.Dense(3, 1)))
        >>> vector = lux.ParamVector(params)
        >>> vector.data.shape, vector["layer_1"]["weight"].shape
        ((13,), (2, 3))
    """

    _watches: tuple[Watch, ...] = ()  # on the subtrees that were handed out

    @naming("ParamVector")
    def __init__(self, params: Tree) -> None:
        params = jax.tree.map(as_tree, params, is_leaf=lambda node: isinstance(node, ParamVector))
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
                "Cast them with lux.f32 or lux.f64, and keep what does not train in the state."
            )
        leaves, structure = jax.tree.flatten(params)
        self._layout = _Layout(structure, tuple(leaf.shape for leaf in leaves))
        self.data = jnp.concatenate([leaf.ravel() for leaf in leaves]) if leaves else jnp.zeros(0, jnp.float32)

    @property
    def data(self) -> jax.Array:
        """All the numbers, as one 1-D array."""
        if self._watches:  # every use of the vector comes through here
            self._watches = tuple(watch for watch in self._watches if watch.check())
        return vars(self)["data"]

    @data.setter
    def data(self, array: jax.Array) -> None:
        vars(self)["data"] = array

    def tree(self) -> Tree:
        """Return the params as nested dicts, in the dtype of `data`."""
        structure, shapes = self._layout
        # A split's gradient is one concatenation, where that of many slices is a sum of as many padded vectors.
        parts = jnp.split(self.data, list(itertools.accumulate(self._layout.sizes))[:-1], axis=-1)
        leading = self.data.shape[:-1]  # vectors that vmap or scan has stacked
        return jax.tree.unflatten(
            structure, [part.reshape(leading + s) for part, s in zip(parts, shapes, strict=False)]
        )

    @naming("ParamVector.with_data")
    def with_data(self, array: Any) -> Self:
        """Return a vector with the same layout and new numbers."""
        array, size = as_array(array), sum(self._layout.sizes)
        if array.shape != (size,):
            fix = "Map over several with jax.vmap." if array.shape[-1:] == (size,) else "Give one number a parameter."
            raise ShapeError(f"expects shape ({size},), but got {array.shape}. {fix}")
        is_inexact = jnp.issubdtype(array.dtype, jnp.inexact)
        return self.tree_unflatten(self._layout, [array if is_inexact else array.astype(self.data.dtype)])

    def keys(self) -> KeysView[str]:
        """Return the names of the top-level entries."""
        return self.tree().keys()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tree())

    def __getitem__(self, name: Any) -> Tree:
        message = (
            f"A write into the subtree {name!r} of a ParamVector changed only a copy, and the vector is unchanged. "
            "Take `params = vector.tree()`, write into that, and make a new `lux.ParamVector(params)`."
        )
        watch = Watch(lambda: self._entry(name), message)
        subtree = watch.tree
        # A watch can keep a tracer for longer than its trace. It never computes with it, but JAX would report a leak.
        if not isinstance(subtree, jax.Array) and not jax.check_tracer_leaks.value:
            self._watches = (*self._watches, watch)[-_MAX_WATCHES:]
        return subtree

    def _entry(self, name: Any) -> Tree:
        tree = self.tree()
        if isinstance(tree, dict) and not (isinstance(name, str | int) and name in tree):
            fix = suggestion(name, tree) or " The numbers are in `.data`."
            raise _MissingEntry(f"ParamVector expects one of the keys {list(tree)}, but got {name!r}.{fix}")
        return tree[name]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_watches"} | {"data": self.data}

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise StructureError("A ParamVector is a tree, not an array. Its numbers are in `.data`.")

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
    """Return params as nested dicts, whether or not they came as a `ParamVector`."""
    return params.tree() if isinstance(params, ParamVector) else params
