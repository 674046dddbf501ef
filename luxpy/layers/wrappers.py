"""Wrappers that change how a layer is computed, and not what it takes or gives."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.backend.jaxprs import body_of
from luxpy.core.display import label
from luxpy.core.dtypes import cast, check_dtype, is_half
from luxpy.core.edits import changes, entries, with_changes, with_entries
from luxpy.core.errors import DTypeError, StructureError
from luxpy.core.inputs import as_input
from luxpy.core.layer import Layer, Wrapper
from luxpy.core.layout import layout
from luxpy.core.trees import Tree
from luxpy.core.vector import as_tree
from luxpy.layers.basic import Child, as_layer

FROZEN = "frozen_params"  # the entry of a layer's state that holds its frozen weights
_OTHER_CALLS = "with_logabsdet_jacobian", "inverse_with_logabsdet_jacobian", "sample"


class _OtherCall(Wrapper):
    """A layer's `method(x, *options, params, state)` as a layer, for a wrapper to wrap."""

    layer: Layer
    method: str
    options: tuple[Any, ...]

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        return getattr(self.layer, self.method)(x, *self.options, params, state)


class Transparent(Wrapper):
    """A wrapper with its layer's inputs and outputs. It is a cell if that layer is one."""

    layer: Child

    def __post_init__(self) -> None:
        self.layer = as_layer(self.layer, "layer")

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        return self.layer(x, *self._inner_trees(params, state))

    def _inner_trees(self, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Return the wrapped layer's params and state, given the wrapper's."""
        return params, state

    def _lux_cuts(self, x: Any) -> list[Tree]:
        return self.layer._lux_cuts(x)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., tuple[Any, Tree]]:
            """Offer a wrapped bijector's or flow's other calls, which end with params and state as `__call__` does."""
            if name not in _OTHER_CALLS or not hasattr(self.layer, name):
                raise AttributeError(f"{type(self).__name__} has no `{name}`. The layer that it wraps is `.layer`.")

            def call(x: Any, *rest: Any) -> tuple[Any, Tree]:
                *options, params, state = rest
                return self._lux_replace(layer=_OtherCall(self.layer, name, tuple(options)))(x, params, state)

            return call

    @property
    def initial_carry(self) -> Callable[..., Tree]:
        """A wrapped cell's `initial_carry(x, params)`. If that reads frozen weights, give the state third."""
        if not hasattr(self.layer, "initial_carry"):
            raise AttributeError(f"{label(self)} wraps no cell, so it has no `initial_carry`.")
        return self._initial_carry

    def _initial_carry(self, x: Any, params: Tree, state: Tree = None) -> Tree:
        def carry(state: Tree) -> Tree:
            return first_carry(self, x, params, state)

        x, params = as_input(x), as_tree(params)
        if state is not None:
            return carry(state)
        # A cell may look at a frozen weight for its dtype or shape alone, and then zeros do as well.
        state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), layout(self, "state"))
        state = cast(state, widest_float((x, params)))
        if jax.tree.leaves(state) and _reads(carry, state):
            raise StructureError(
                f"{label(self)} expects the state too, for its initial carry is made from frozen weights, but got "
                "none. Call `initial_carry(x, params, state)`, or freeze the model that holds the cell instead."
            )
        return carry(state)


def first_carry(cell: Any, x: Any, params: Tree, state: Tree) -> Tree:
    """Return a cell's initial carry. Unlike `initial_carry` it has the state, where frozen weights are."""
    while isinstance(cell, Transparent):
        cell, (params, state) = cell.layer, cell._inner_trees(params, state)
    return cell.initial_carry(x, params)


def _reads(f: Callable[[Tree], Tree], tree: Tree) -> bool:
    """Tell whether the result of `f` depends on the numbers in its argument."""
    jaxpr = body_of(jax.make_jaxpr(f)(tree))
    needed = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    return not needed.isdisjoint(map(id, jaxpr.invars))


def widest_float(tree: Tree) -> DTypeLike:
    """Return the dtype to which a tree's floating leaves promote, or float32 if it has none."""
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.floating)]
    return jnp.result_type(*floats) if floats else jnp.float32


class Remat(Transparent):
    """A layer whose inner values are computed again in the backward pass, rather than kept (Chen et al., 2016).

    It trades time for memory, through `jax.checkpoint`. Outputs, random masks and derivatives are the layer's own.

    Params and state: the layer's own.
    """

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        def call() -> tuple[Any, Tree]:
            y, new_state = self.layer(x, params, state)
            return y, changes(new_state, state)

        y, changed = jax.checkpoint(call)()
        return y, with_changes(state, changed)


class MixedPrecision(Transparent):
    """A layer that computes in `dtype`, while its params stay as they are stored (Micikevicius et al., 2018).

    The floating inputs and weights, frozen ones too, are cast to `dtype` on the way in. The output is cast back to
    the dtype to which they would have promoted, and gradients have their params' dtype. The rest of the state, such
    as running statistics, is not cast. No loss scaling is done, so prefer bfloat16 to float16.

    Params and state: the layer's own.

    Examples:
        >>> model = lux.MixedPrecision(lux.Dense(3, 2), jnp.bfloat16)
        >>> model(jnp.ones((5, 3)), *lux.setup(0, model))[0].dtype.name
        'float32'
    """

    dtype: DTypeLike

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype = check_dtype(self.dtype)
        if not jnp.issubdtype(self.dtype, jnp.floating):
            raise DTypeError(f"expects a real dtype, but got {self.dtype}. Use one such as jnp.bfloat16.")

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        dtype = check_dtype(self.dtype)  # x64 may have been turned off since
        frozen = {path: entry for path, entry in entries(state).items() if FROZEN in path}
        inner_state = with_entries(state, {path: cast(entry, dtype) for path, entry in frozen.items()})
        y, state = self.layer(cast(x, dtype), cast(params, dtype), inner_state)
        wide = widest_float((x, params, list(frozen.values())))
        return jax.tree.map(lambda leaf: _cast_back(leaf, wide), y), with_entries(state, frozen)


def _cast_back(y: Any, dtype: DTypeLike) -> Any:
    """Cast an output, and keep its rounding. XLA may otherwise skip that, so that compiled and eager calls differ."""
    wide = cast(y, dtype)
    if not (isinstance(y, jax.Array) and is_half(y.dtype)):
        return wide
    return jax.lax.reduce_precision(wide, jnp.finfo(dtype).nexp, jnp.finfo(y.dtype).nmant)
