"""Wrappers that change how a layer is computed, but not its input or its output."""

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
    """The base of the wrappers that have the same input, output and methods as the layer that they wrap."""

    layer: Child = checked(as_layer)

    @property
    def initial_carry(self) -> Callable[..., Tree]:
        """The wrapped cell's `initial_carry`. It is defined here so that a subclass can call it through `super()`."""
        return from_child(self, "initial_carry")


class Remat(Transparent):
    """Recomputes a layer's intermediate values in the backward pass, instead of storing them (Chen et al., 2016).

    This uses `jax.checkpoint`, and saves memory at the cost of time. The outputs, the random masks and the derivatives
    are those of the wrapped layer.

    - Input: whatever `layer` takes.
    - Output: the output of `layer`.
    - Params: the params of `layer`.
    - State: the state of `layer`.

    Args:
        layer: A layer or a plain function.

    Examples:
        >>> model = lux.Remat(lux.Dense(3, 2, lux.relu))
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.ones((5, 3)), params, state)
        >>> y.shape, sorted(params)
        ((5, 2), ['bias', 'weight'])
    """

    lux_transparent = True

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        # Only the changed entries of the state pass through `jax.checkpoint`, so the others stay the same objects.
        def call() -> tuple[Any, Tree]:
            y, new_state = self.layer(x, params, state)
            return y, changes(new_state, state)

        y, changed = jax.checkpoint(call)()
        return y, with_changes(state, changed)


class MixedPrecision(Transparent):
    """Computes a layer in `dtype`, while its params are stored in their own dtype (Micikevicius et al., 2018).

    The floating-point inputs and weights, including frozen weights, are cast to `dtype` for the call. The rest of the
    state, such as running statistics, is not cast. Gradients have the dtype of their params. The layer does no loss
    scaling, so prefer bfloat16 to float16.

    - Input: whatever `layer` takes.
    - Output: the output of `layer`, cast back to the dtype to which the inputs and the weights would have promoted.
    - Params: the params of `layer`.
    - State: the state of `layer`.

    Args:
        layer: A layer or a plain function.
        dtype: The real floating-point dtype to compute in, such as `jnp.bfloat16`.

    Examples:
        >>> model = lux.MixedPrecision(lux.Dense(3, 2), jnp.bfloat16)
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.ones((5, 3)), params, state)
        >>> params["weight"].dtype.name, y.dtype.name
        ('float32', 'float32')
    """

    dtype: DTypeLike

    lux_transparent = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype = check_dtype(self.dtype)
        if not jnp.issubdtype(self.dtype, jnp.floating):
            raise DTypeError(f"expects a real dtype, but got {self.dtype}. Pass a dtype such as jnp.bfloat16.")

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        dtype = check_dtype(self.dtype)  # x64 may have been turned off after the layer was created
        frozen = {path: entry for path, entry in entries(state).items() if FROZEN in path}
        inner_state = with_entries(state, {path: cast(entry, dtype) for path, entry in frozen.items()})
        y, state = self.layer(cast(x, dtype), cast(params, dtype), inner_state)
        wide = widest_float((x, params, list(frozen.values())))
        return jax.tree.map(lambda leaf: _cast_back(leaf, wide), y), with_entries(state, frozen)


def _cast_back(y: Any, dtype: DTypeLike) -> Any:
    """Cast an output to a wider dtype, and keep it rounded to half precision.

    XLA may remove a cast to half precision that is followed by a cast back. Compiled and eager calls would then give
    different numbers. XLA does not remove `reduce_precision`.
    """
    wide = cast(y, dtype)
    if not (isinstance(y, jax.Array) and is_half(y.dtype)):
        return wide
    return jax.lax.reduce_precision(wide, jnp.finfo(dtype).nexp, jnp.finfo(y.dtype).nmant)
