"""Changes of resolution: interpolation by PyTorch's rules, and the pixel shuffle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.windows import Sizes
from luxpy.core.dtypes import inexact, widened


@functools.partial(jax.jit, static_argnums=(1, 2))
def nearest(x: jax.Array, sizes: Sizes, scales: tuple[float, ...]) -> jax.Array:
    """Resize the spatial axes. Output i is input `floor(i / scale)`."""
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), 1):
        if size == x.shape[axis]:
            continue
        if scale % 1 == 0:  # the gradient of a repeat is a sum, where a gather's is a scatter
            x = jnp.repeat(x, int(scale), axis)
        else:
            source = np.arange(size) / scale * (1 + 1e-14)  # or 33 / 1.1 would round down to 29
            x = jnp.take(x, source.astype(int), axis, mode="clip")
    return x


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def linear(x: jax.Array, sizes: Sizes, scales: tuple[float, ...], align_corners: bool) -> jax.Array:
    """Resize the spatial axes by linear interpolation along each, with no smoothing where one shrinks."""
    y = widened(x)
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), 1):
        if size == x.shape[axis]:
            continue
        last = x.shape[axis] - 1
        source = np.linspace(0, last, size) if align_corners else ((np.arange(size) + 0.5) / scale - 0.5).clip(0, last)
        below, above = (jnp.take(y, near(source).astype(int), axis, mode="clip") for near in (np.floor, np.ceil))
        share = (source % 1).astype(y.dtype).reshape([-1 if i == axis else 1 for i in range(y.ndim)])
        y = (1 - share) * below + share * above
    return y.astype(inexact(x))


@functools.partial(jax.jit, static_argnums=1)
def pixel_shuffle(x: jax.Array, factor: int) -> jax.Array:
    """Read the channels as `(out, factor, ..., factor)`, and put each factor's axis within its spatial axis."""
    batch, *space, _ = x.shape
    rank = len(space)
    blocks = x.reshape(batch, *space, -1, *(factor,) * rank)
    paired = [axis for i in range(1, rank + 1) for axis in (i, rank + 1 + i)]
    return blocks.transpose(0, *paired, rank + 1).reshape(batch, *(size * factor for size in space), -1)
