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
    scale = check_number("scale", value, "(0, inf)")
    return int(scale) if scale.is_integer() else scale


class Upsample(Layer):
    """Resizes `(batch, *space, channels)` along its spatial axes, as PyTorch's `interpolate` does.

    Give either `scale` or `size`. An axis may also shrink, and is not smoothed first; one that keeps its length is
    left as it is. No params and no state.

    Args:
        mode: `"nearest"`: output i is input `floor(i / scale)`. `"linear"` (bilinear for images, trilinear for
            volumes): output i is interpolated at `(i + 0.5) / scale - 0.5`, or at the nearer end if that is outside.
        scale: One number for all spatial axes, or one for each. A length n becomes `floor(n * scale)`.
        size: The output's length on each spatial axis. The scale is then `size / n`.
        align_corners: For `"linear"`, space the outputs evenly from the first input to the last, as suits values on
            a grid that includes its boundary.

    Examples:
        >>> y, state = lux.Upsample("linear", scale=2)(jnp.array([0.0, 4.0]).reshape(1, 2, 1), {}, {})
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
                "Give one by keyword, as in Upsample(scale=2)."
            )
        if isinstance(self.mode, str) and self.mode in ("bilinear", "trilinear"):
            raise ArgumentError(f'expects nearest or linear for `mode`, but got {self.mode!r}. "linear" serves for it.')
        check_choice("mode", self.mode, ("nearest", "linear"))
        if check_flag("align_corners", self.align_corners) and self.mode == "nearest":
            raise ArgumentError(
                'expects `align_corners` only with mode "linear", but got it with "nearest". Leave it out, or change '
                "the mode."
            )
        scale: Any = self.scale
        if scale is None:
            self.size = check_extent("size", self.size)
        elif is_sequence(scale):
            check_extent("scale", (1,) * len(scale))
            self.scale = tuple(map(_check_scale, scale))
        else:
            self.scale = _check_scale(scale)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        given: Any = self.size or self.scale
        x = with_space(x, len(given) if is_sequence(given) else None)
        space = x.shape[1:-1]
        if self.size:
            sizes, scales = self.size, tuple(size / n for size, n in zip(self.size, space, strict=True))
        else:
            scales = given if is_sequence(given) else (given,) * len(space)
            sizes = tuple(math.floor(n * scale) for n, scale in zip(space, scales, strict=True))
        if 0 in sizes:
            raise ShapeError(
                f"expects an input that leaves an output at this scale, but got shape {x.shape}, which leaves {sizes}. "
                "Use a larger scale, or give `size`."
            )
        y = nearest(x, sizes, scales) if self.mode == "nearest" else linear(x, sizes, scales, self.align_corners)
        return y, state


class PixelShuffle(Layer):
    """Trades channels for resolution (Shi et al., 2016): each of d spatial axes grows `factor` times.

    It maps `(batch, *space, out * factor**d)` to `(batch, *(factor * space), out)`, and reads the channels as
    `(out, factor, ..., factor)`, as PyTorch does. No params and no state.

    Examples:
        >>> y, state = lux.PixelShuffle(2)(jnp.ones((5, 8, 8, 12)), {}, {})
        >>> y.shape
        (5, 16, 16, 3)
    """

    factor: int = checked(check_size)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = with_space(x)
        if x.shape[-1] % (block := self.factor ** (x.ndim - 2)):
            raise ShapeError(
                f"expects a multiple of {block} channels on the last axis, {self.factor} for each spatial axis "
                f"multiplied together, but got shape {x.shape}. Change the width before it, or the factor."
            )
        return pixel_shuffle(x, self.factor), state
