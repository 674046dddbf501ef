"""Layers that change the resolution."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax

from luxpy.core.checks.settings import check_choice, check_flag, check_number, check_size
from luxpy.core.checks.windows import check_extent, is_sequence, with_space
from luxpy.core.errors import ArgumentError, ShapeError
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.kernels.upsampling import linear, nearest, pixel_shuffle


def _check_scale(value: Any) -> float:
    """Require a positive number. A whole number is returned as an int, so that `2` and `2.0` give equal layers."""
    scale = check_number("scale", value, "(0, inf)")
    return int(scale) if scale.is_integer() else scale


class Upsample(Layer):
    """Resizes the spatial axes by interpolation, with the rules of PyTorch's `interpolate`.

    Pass either `scale` or `size`. An axis may also shrink, and is not smoothed first. An axis that keeps its length is
    left unchanged.

    - Input: an array `(batch, *space, channels)`.
    - Output: an array `(batch, *new_space, channels)`.
    - Params: none.
    - State: none.

    Args:
        mode: With `"nearest"`, output `i` is input `floor(i / scale)`. With `"linear"`, output `i` is interpolated at
            the position `(i + 0.5) / scale - 0.5`, or at the nearer end if that position is outside the input.
            `"linear"` is bilinear for images and trilinear for volumes.
        scale: The factor on the lengths, as one number or one number per spatial axis. A length `n` becomes
            `floor(n * scale)`.
        size: The output's length on each spatial axis. The scale is then `size / n`.
        align_corners: Whether `"linear"` spaces the outputs evenly from the first input to the last. This suits values
            on a grid that includes its boundary.

    Examples:
        >>> x = jnp.array([0.0, 4.0]).reshape(1, 2, 1)
        >>> y, state = lux.Upsample("linear", scale=2)(x, {}, {})
        >>> y.ravel().tolist()
        [0.0, 1.0, 3.0, 4.0]
    """

    mode: str = "nearest"
    _: KW_ONLY
    scale: float | Sequence[float] | None = None
    size: tuple[int, ...] | None = None
    align_corners: bool = False

    def __post_init__(self) -> None:
        if (self.scale is None) == (self.size is None):
            raise ArgumentError(
                f"expects either `scale` or `size`, but got {'neither' if self.size is None else 'both'}. "
                "Pass exactly one of these keywords, as in Upsample(scale=2)."
            )
        if isinstance(self.mode, str) and self.mode in ("bilinear", "trilinear"):
            raise ArgumentError(
                f'expects "nearest" or "linear" for `mode`, but got {self.mode!r}. '
                'Pass "linear", which works for any number of spatial axes.'
            )
        check_choice("mode", self.mode, ("nearest", "linear"))
        if check_flag("align_corners", self.align_corners) and self.mode == "nearest":
            raise ArgumentError(
                'expects `align_corners` only with mode "linear", but the mode is "nearest". '
                "Leave `align_corners` out, or change the mode."
            )
        scale: Any = self.scale
        if scale is None:
            self.size = check_extent("size", self.size)
        elif is_sequence(scale):
            check_extent("scale", (1,) * len(scale))  # checks only the number of axes
            self.scale = tuple(map(_check_scale, scale))
        else:
            self.scale = _check_scale(scale)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        given: Any = self.size or self.scale
        x = with_space(x, len(given) if is_sequence(given) else None)
        space = x.shape[1:-1]
        if self.size:
            sizes = self.size
            scales = tuple(size / n for size, n in zip(self.size, space, strict=True))
        else:
            scales = given if is_sequence(given) else (given,) * len(space)
            sizes = tuple(math.floor(n * scale) for n, scale in zip(space, scales, strict=True))
        if 0 in sizes:
            raise ShapeError(
                f"expects an input that leaves an output at this scale, but got shape {x.shape}, which gives the "
                f"spatial lengths {sizes}. Pass a larger `scale`, or pass `size` instead."
            )
        if self.mode == "nearest":
            return nearest(x, sizes, scales), state
        return linear(x, sizes, scales, self.align_corners), state


class PixelShuffle(Layer):
    """Increases the resolution by moving entries from the channels to the spatial axes (Shi et al., 2016).

    - Input: an array `(batch, *space, out * factor**d)`, with `d` spatial axes. As in PyTorch, the channels are read in
      the order `(out, factor, ..., factor)`.
    - Output: an array `(batch, *new_space, out)`, in which each spatial axis is `factor` times as long.
    - Params: none.
    - State: none.

    Args:
        factor: The integer by which the length of each spatial axis is multiplied.

    Examples:
        >>> y, state = lux.PixelShuffle(2)(jnp.ones((5, 8, 8, 12)), {}, {})
        >>> y.shape
        (5, 16, 16, 3)
    """

    factor: int = checked(check_size)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = with_space(x)
        rank = x.ndim - 2
        block = self.factor**rank
        if x.shape[-1] % block:
            raise ShapeError(
                f"expects a multiple of {block} channels on the last axis (`factor` to the power {rank}, the number of "
                f"spatial axes), but got shape {x.shape}. Change the number of channels or `factor`."
            )
        return pixel_shuffle(x, self.factor), state
