"""Checks of the geometry that convolution, pooling and resampling share: spatial axes, strides and padding."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from luxpy.core.checks.inputs import as_array, with_axes, with_features
from luxpy.core.checks.settings import check_choice, check_shape, check_size
from luxpy.core.errors import ArgumentError, ShapeError
from luxpy.core.trees import describe

Sizes: TypeAlias = tuple[int, ...]
Pairs: TypeAlias = tuple[tuple[int, int], ...]
PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def is_sequence(value: Any) -> bool:
    """Tell a setting with one entry an axis from one that is for all axes."""
    return isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray | jax.Array) and value.ndim > 0)


def check_extent(name: str, value: Any) -> Sizes:
    """Require a size for each of 1 to 3 spatial axes. One integer would not say how many axes there are."""
    if not is_sequence(value):
        size = value if isinstance(value, int | np.integer) else 3
        raise ArgumentError(
            f"expects a tuple for `{name}`, one entry a spatial axis, but got {describe(value)}. "
            f"Write ({size},) for sequences or ({size}, {size}) for images."
        )
    if len(value) not in _AXES:
        raise ArgumentError(
            f"expects `{name}` to have 1 to 3 entries, but got {len(value)}. Give one for each spatial axis, and none "
            "for the batch or the channels."
        )
    return check_shape(name, value)


def _entries(name: str, value: Any, rank: int, hint: str = "") -> Sequence[Any]:
    if not is_sequence(value):
        return (value,) * rank
    if len(value) != rank:
        raise ArgumentError(
            f"expects `{name}` to have one entry a spatial axis, {rank} in all, but got {len(value)}. "
            f"Give that many, or one integer for all.{hint}"
        )
    return value


def per_axis(name: str, value: Any, rank: int, *, least: int = 1) -> Sizes:
    """Require one size for all spatial axes or one for each, and return one for each."""
    return tuple(check_size(name, entry, least=least) for entry in _entries(name, value, rank))


def shortest(entries: Any) -> Any:
    """Write equal integers as one, also within pairs, so that all spellings of a setting compare equal."""
    if not isinstance(entries, tuple):
        return entries
    entries = tuple(map(shortest, entries))
    return entries[0] if len(set(entries)) == 1 and isinstance(entries[0], int) else entries


def check_padding(padding: Any, rank: int, names: Collection[str] = ("same", "valid")) -> Pairs | str:
    """Return `(low, high)` for each spatial axis, or the name of a padding that takes more to work out."""
    if isinstance(padding, str):
        return ((0, 0),) * rank if check_choice("padding", padding, names) == "valid" else padding
    pairs = []
    for entry in _entries("padding", padding, rank, " One axis's own two ends go in a pair, as in ((low, high),)."):
        ends = check_shape("padding", entry, least=0)
        if is_sequence(entry) and len(ends) != 2:
            raise ArgumentError(
                f"expects an integer or (low, high) for each axis of `padding`, but got {ends}. Give one of the two."
            )
        pairs.append((ends[0], ends[-1]))
    return tuple(pairs)


def spans(window: Sizes, dilation: Sizes) -> Sizes:
    """Return how far a dilated window reaches along each axis."""
    return tuple((size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True))


def padding_pairs(padding: Pairs | str, space: Sizes, span: Sizes, stride: Sizes) -> Pairs:
    """Work out a checked padding for an input of spatial shape `space`, and require that a window then fits."""
    if padding == "circular":
        return tuple(((reach - 1) // 2, reach // 2) for reach in span)
    if isinstance(padding, str):
        return tuple((int(low), int(high)) for low, high in jax.lax.padtype_to_pads(space, span, stride, "SAME"))
    padded = tuple(size + low + high for size, (low, high) in zip(space, padding, strict=True))
    if any(reach > size for reach, size in zip(span, padded, strict=True)):
        got = f"{space}" if padded == space else f"{space}, or {padded} with padding"
        raise ShapeError(
            f"expects spatial axes of at least {span}, the reach of its window, but got {got}. Pad more, shrink the "
            "window or pool less before it; and see that the channels come last."
        )
    return padding


def with_space(x: Any, rank: int | None = None, channels: int | None = None) -> jax.Array:
    """Require `(batch, *space, channels)`, with `rank` spatial axes or any number but none, and no axis empty."""
    x = as_array(x)
    rank = max(x.ndim - 2, 1) if rank is None else rank
    axes = ("batch", *_AXES.get(rank, ("space",) * rank), "channels")
    if x.ndim == rank + 1 and channels in (None, 1):
        raise ShapeError(
            f"expects shape ({', '.join(axes)}), but got {x.shape}. For one channel, add its axis with "
            "`x[..., None]`; for one sample, add the batch axis with `x[None]`."
        )
    x = with_axes(x, *axes)
    return x if channels is None else with_features(x, channels, "channels")


PADDINGS = ("same", "valid", "circular")


def conv_options(x: jax.Array, kernel: Sizes, stride: PerAxis, padding: Padding, dilation: PerAxis) -> dict[str, Any]:
    """Return the geometry of a convolution of `x`, with an entry for each spatial axis."""
    stride, dilation = per_axis("stride", stride, len(kernel)), per_axis("dilation", dilation, len(kernel))
    given = check_padding(padding, len(kernel), PADDINGS)
    pairs = padding_pairs(given, x.shape[1:-1], spans(kernel, dilation), stride)
    return {"stride": stride, "padding": pairs, "dilation": dilation, "wrap": given == "circular"}
