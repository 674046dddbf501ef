"""Pooling layers: a choice of windows (sliding, adaptive or global) and of what to take from each."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from luxpy.core.checks.settings import check_flag, check_number
from luxpy.core.checks.windows import (
    Padding,
    PerAxis,
    Sizes,
    check_extent,
    check_padding,
    padding_pairs,
    per_axis,
    shortest,
    spans,
    with_space,
)
from luxpy.core.errors import DTypeError, ShapeError
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.kernels.pooling import Windows, adaptive, lp_pool, max_pool, mean_pool


def _sliding(space: Sizes, window: Sizes, stride: PerAxis, padding: Padding, dilation: PerAxis) -> tuple[Windows, ...]:
    """Return evenly spaced windows, and require that each holds some of the input."""
    rank = len(window)
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    span = spans(window, dilation)
    pairs = padding_pairs(check_padding(padding, rank), space, span, stride)
    found = []
    for axis, (size, (low, high), reach, gap) in enumerate(zip(space, pairs, span, dilation, strict=True)):
        starts = range(-low, size + high - reach + 1, stride[axis])
        steps_over = any(start % gap >= size for start in range(-low, min(0, starts.stop), starts.step))
        if low >= reach or starts[-1] >= size or steps_over:
            raise ShapeError(
                f"expects each window to hold some of the input, but got one wholly in the padding {(low, high)} of "
                f"axis {axis + 1}, whose length is {size}. Use less padding or dilation."
            )
        found.append(Windows(starts, (window[axis],), gap))
    return tuple(found)


def _max_pool(x: jax.Array, windows: tuple[Windows, ...]) -> jax.Array:
    if jnp.iscomplexobj(x):
        raise DTypeError(f"expects real numbers, but got {x.dtype}, which has no order. Pool `jnp.abs(x)` instead.")
    return max_pool(x, windows)


class _Pool(Layer):
    _reduce: ClassVar[Callable[..., jax.Array]]  # of the input and its windows


class _LP:
    """What the three LP pools share."""

    p: float

    def _reduce(self, x: jax.Array, windows: tuple[Windows, ...]) -> jax.Array:
        return lp_pool(x, windows, self.p)


class _Sliding(_Pool):
    window: tuple[int, ...] = checked(check_extent)
    _: KW_ONLY
    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        rank = len(self.window)
        stride = self.window if self.stride is None else per_axis("stride", self.stride, rank)
        self.stride = None if stride == self.window else shortest(stride)
        self.padding = shortest(check_padding(self.padding, rank))
        self.dilation = shortest(per_axis("dilation", self.dilation, rank))

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = with_space(x, len(self.window))
        windows = _sliding(x.shape[1:-1], self.window, self.stride or self.window, self.padding, self.dilation)
        return self._reduce(x, windows), state


class _Adaptive(_Pool):
    size: tuple[int, ...] = checked(check_extent)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = with_space(x, len(self.size))
        return self._reduce(x, adaptive(x.shape[1:-1], self.size)), state


class _Global(_Pool):
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = with_space(x)
        x = x.reshape(x.shape[0], -1, x.shape[-1])
        return self._reduce(x, adaptive(x.shape[1:-1], (1,))).squeeze(1), state


class MaxPool(_Sliding):
    """The largest entry of each window, channel by channel, or NaN if the window holds one.

    It maps `(batch, *space, channels)` to `(batch, *new_space, channels)`, with the sizes of `Conv`: what does not
    fill a last window is dropped. Equal entries share the gradient. No params and no state.

    Args:
        window: The window's length on each of 1 to 3 spatial axes, such as `(2, 2)`.
        stride: The step between windows: one integer, or one an axis. By default it is `window`.
        padding: As for `Conv`, but for `"circular"`. Padding never wins, and no window may lie wholly in it.
        dilation: The step between a window's entries: one integer, or one an axis.

    Examples:
        >>> y, state = lux.MaxPool((2,))(jnp.array([1, 4, 3, 2, 9]).reshape(1, 5, 1), {}, {})
        >>> y.ravel().tolist()
        [4, 3]
    """

    _reduce = staticmethod(_max_pool)


class MeanPool(_Sliding):
    """The mean of each window.

    The other arguments and the shapes are those of `MaxPool`. No params and no state.

    Args:
        count_include_pad: True counts the padding as zeros. False takes the mean of the input's own entries.

    Examples:
        >>> pool = lux.MeanPool((2,), padding=1, count_include_pad=False)
        >>> pool(jnp.array([2.0, 4.0, 6.0, 8.0]).reshape(1, 4, 1), {}, {})[0].ravel().tolist()
        [2.0, 5.0, 8.0]
    """

    _: KW_ONLY
    count_include_pad: bool = checked(check_flag, default=True)

    def _reduce(self, x: jax.Array, windows: tuple[Windows, ...]) -> jax.Array:
        return mean_pool(x, windows, self.count_include_pad)


class LPPool(_LP, _Sliding):
    """The norm `sum(|x| ** p) ** (1 / p)` of each window. The gradient at a zero is 0.

    The other arguments and the shapes are those of `MaxPool`. No params and no state.
    """

    _: KW_ONLY
    p: float = checked(check_number, default=2.0, interval="(0, inf)")


class AdaptiveMaxPool(_Adaptive):
    """The largest entry of each bin: `(batch, *space, channels)` becomes `(batch, *size, channels)`.

    The bins are PyTorch's: of m over a length n, bin i runs from `floor(i * n / m)` up to `ceil((i + 1) * n / m)`.
    No params and no state.

    Examples:
        >>> y, state = lux.AdaptiveMaxPool((2,))(jnp.array([1, 2, 5, 3, 4]).reshape(1, 5, 1), {}, {})
        >>> y.ravel().tolist()
        [5, 5]
    """

    _reduce = staticmethod(_max_pool)


class AdaptiveMeanPool(_Adaptive):
    """The mean of each bin, with the bins and shapes of `AdaptiveMaxPool`. No params and no state."""

    _reduce = staticmethod(mean_pool)


class AdaptiveLPPool(_LP, _Adaptive):
    """The `p`-norm of each bin, with the bins and shapes of `AdaptiveMaxPool`. No params and no state."""

    _: KW_ONLY
    p: float = checked(check_number, default=2.0, interval="(0, inf)")


class GlobalMaxPool(_Global):
    """Each channel's largest entry: `(batch, *space, channels)` becomes `(batch, channels)`. No params and no state."""

    _reduce = staticmethod(_max_pool)


class GlobalMeanPool(_Global):
    """Each channel's mean: `(batch, *space, channels)` becomes `(batch, channels)`. No params and no state."""

    _reduce = staticmethod(mean_pool)


class GlobalLPPool(_LP, _Global):
    """Each channel's `p`-norm: `(batch, *space, channels)` becomes `(batch, channels)`. No params and no state."""

    _: KW_ONLY
    p: float = checked(check_number, default=2.0, interval="(0, inf)")
