"""Pooling: each spatial axis is cut into windows, and each window is reduced to one number.

The windows are made by reshapes, slices and gathers, which have derivatives of every order in both modes.
`lax.reduce_window` has no gradient for a dilated maximum, and no windows of unequal length.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.values import poison
from luxpy.core.checks.windows import Sizes
from luxpy.core.dtypes import inexact, widened
from luxpy.kernels.ranges import abs_squared, largest

_MOST_SLICES = 16  # a longer window is gathered, or the compiled program would grow with it


class Windows(NamedTuple):
    """The windows along one axis. Entries outside the input are padding."""

    starts: range | Sizes  # a range if the windows are evenly spaced and of one length
    lengths: Sizes  # one for each, or one for all
    dilation: int = 1


def adaptive(space: Sizes, counts: Sizes) -> tuple[Windows, ...]:
    """Return PyTorch's bins: of m over a length n, bin i runs from floor(i n / m) up to ceil((i + 1) n / m)."""

    def bins(n: int, m: int) -> Windows:
        if n % m == 0:
            return Windows(range(0, n, n // m), (n // m,))
        starts = tuple(i * n // m for i in range(m))
        return Windows(starts, tuple(((i + 1) * n + m - 1) // m - start for i, start in enumerate(starts)))

    return tuple(map(bins, space, counts))


def _cut(x: jax.Array, axis: int, windows: Windows, fill: Any) -> jax.Array:
    """Replace an axis by two, the windows and their entries. Padding and the end of a short window hold `fill`."""
    starts, lengths, gap = windows
    size, length = x.shape[axis], max(lengths)
    if isinstance(starts, range):
        tiles = gap == 1 and starts.step == length
        if tiles or length <= _MOST_SLICES:
            ends = -starts[0], starts[-1] + (length - 1) * gap + 1 - size, 0
            x = jax.lax.pad(x, np.array(fill, x.dtype), [ends if i == axis else (0, 0, 0) for i in range(x.ndim)])
            if tiles:
                return x.reshape(*x.shape[:axis], len(starts), length, *x.shape[axis + 1 :])
            run = starts[-1] - starts[0] + 1
            entries = [jax.lax.slice_in_dim(x, i * gap, i * gap + run, starts.step, axis) for i in range(length)]
            return jnp.stack(entries, axis + 1)
    offsets = jnp.arange(length)[None]
    index = np.array(starts)[:, None] + gap * offsets
    index = jnp.where((index >= 0) & (offsets < np.array(lengths)[:, None]), index, size)
    return jnp.take(x, index, axis, mode="fill", fill_value=fill)


@functools.partial(jax.jit, static_argnums=1)
def max_pool(x: jax.Array, windows: tuple[Windows, ...]) -> jax.Array:
    """Return each window's largest entry, or NaN if it holds one. Equal entries share the gradient."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return _largest(x, windows, False if x.dtype == bool else jnp.iinfo(x.dtype).min)
    y = _largest(widened(x), windows, -np.inf)  # the gradient counts the equal entries, and adds over the windows
    # On a CPU, XLA's maximum over a large array skips NaN.
    return poison(y, ~_largest(jnp.isnan(x), windows, False)).astype(x.dtype)


def _largest(x: jax.Array, windows: tuple[Windows, ...], lowest: Any) -> jax.Array:
    if all(isinstance(starts, range) and starts.step >= lengths[0] for starts, lengths, _ in windows):
        # Windows that do not overlap need no more room than x. One maximum then keeps no array between the axes.
        for axis, along in reversed(list(enumerate(windows, 1))):
            x = _cut(x, axis, along, lowest)
        return x.max(tuple(range(2, x.ndim - 1, 2)))
    for axis, along in enumerate(windows, 1):
        x = _cut(x, axis, along, lowest).max(axis + 1)
    return x


@functools.partial(jax.jit, static_argnums=(1, 2))
def mean_pool(x: jax.Array, windows: tuple[Windows, ...], count_padding: bool = True) -> jax.Array:
    """Return each window's mean, in which padding counts as zeros or is left out."""
    y = widened(x)
    for axis, along in enumerate(windows, 1):
        y = _cut(y, axis, along, 0).sum(axis + 1)
        counts = along.lengths if count_padding else _real_entries(along, x.shape[axis])
        y = y / np.array(counts, y.dtype).reshape([-1 if i == axis else 1 for i in range(y.ndim)])
    return y.astype(inexact(x))


def _real_entries(windows: Windows, size: int) -> np.ndarray:
    """Return how many entries of each window lie within an axis of this size."""
    offsets = np.arange(max(windows.lengths))
    index = np.array(windows.starts)[:, None] + windows.dilation * offsets
    return np.sum((index >= 0) & (index < size) & (offsets < np.array(windows.lengths)[:, None]), axis=1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def lp_pool(x: jax.Array, windows: tuple[Windows, ...], p: float) -> jax.Array:
    """Return each window's `sum(|x| ** p) ** (1 / p)`. A derivative that is undefined at a zero is 0."""
    y = widened(x)
    for axis, along in reversed(list(enumerate(windows, 1))):
        y = _cut(y, axis, along, 0)
    entries = tuple(range(2, y.ndim - 1, 2))
    return _norm(y, entries, p).squeeze(entries).astype(jnp.finfo(inexact(x)).dtype)


def _unit(y: jax.Array, axes: Sizes) -> jax.Array:
    """Return the window's largest entry. Relative to it, no power overflows and the sum does not vanish."""
    size = largest(y, axes)
    return jnp.where(size > 0, jnp.minimum(size, 1 / jnp.finfo(y.dtype).tiny), 1)


def _plain_norm(y: jax.Array, axes: Sizes, p: float) -> jax.Array:
    powers = abs_squared(y) ** int(p // 2) if p % 2 == 0 else _power(jnp.abs(y), p)
    return _power(powers.sum(axes, keepdims=True), 1 / p)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _norm(y: jax.Array, axes: Sizes, p: float) -> jax.Array:
    unit = _unit(y, axes)
    return unit * _plain_norm(y / unit, axes, p)


@_norm.defjvp
def _norm_jvp(axes: Sizes, p: float, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A norm's slope has no unit, so the tangent is not scaled. A small tangent times a small unit would be lost."""
    (y,) = primals
    unit = _unit(y, axes)
    norm, d_norm = jax.jvp(lambda y: _plain_norm(y, axes, p), (y / unit,), tangents)
    return unit * norm, d_norm


def _power(base: jax.Array, exponent: float) -> jax.Array:
    """Return `base ** exponent`, with all derivatives 0 where the base is 0."""
    return jnp.where(base == 0, 0, jnp.where(base == 0, 1, base) ** exponent)
