"""Wrappers that change how a layer is computed, and not what it takes or gives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.core.dtypes import cast, check_dtype, is_half, widest_float
from luxpy.core.edits import changes, entries, with_changes, with_entries
from luxpy.core.errors import DTypeError
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.core.wrapper import Wrapper, from_child
from luxpy.layers.basic import Child, as_layer

FROZEN = "frozen_params"  # the entry of a layer's state that holds its frozen weights


class Transparent(Wrapper):
    """A wrapper with its layer's inputs, outputs and methods."""

    layer: Child = checked(as_layer)

    lux_transparent = True

    @property
    def initial_carry(self) -> Callable[..., Tree]:
        """A wrapped cell's `initial_carry`. It stands here so that a subclass can reach it through `super()`."""
        return from_child(self, "initial_carry")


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
