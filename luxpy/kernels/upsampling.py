"""Changes of resolution: nearest and linear interpolation, with PyTorch's conventions, and the pixel shuffle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.windows import Sizes
from luxpy.core.dtypes import inexact, widened


@functools.partial(jax.jit, static_argnums=(1, 2))
def nearest(x: jax.Array, sizes: Sizes, scales: tuple[float, ...]) -> jax.Array:
    """Resize the spatial axes to `sizes`. Output i is a copy of input `floor(i / scale)`."""
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), 1):
        if size == x.shape[axis]:
            continue
        if scale % 1 == 0:  # the gradient of a repeat is a sum, which is cheaper than the scatter that a gather needs
            x = jnp.repeat(x, int(scale), axis)
        else:
            source = np.arange(size) / scale * (1 + 1e-14)  # without this factor, 33 / 1.1 would be rounded down to 29
            x = jnp.take(x, source.astype(int), axis, mode="clip")
    return x


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def linear(x: jax.Array, sizes: Sizes, scales: tuple[float, ...], align_corners: bool) -> jax.Array:
    """Resize the spatial axes to `sizes` by linear interpolation. An axis that shrinks gets no anti-aliasing."""
    y = widened(x)
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), 1):
        if size == x.shape[axis]:
            continue
        last = x.shape[axis] - 1
        # `source` is the position of each output, in units of the input's index.
        if align_corners:
            source = np.linspace(0, last, size)
        else:
            centres = np.arange(size) + 0.5
            source = (centres / scale - 0.5).clip(0, last)
        below = jnp.take(y, np.floor(source).astype(int), axis, mode="clip")
        above = jnp.take(y, np.ceil(source).astype(int), axis, mode="clip")
        shape = [-1 if i == axis else 1 for i in range(y.ndim)]
        fraction = (source % 1).astype(y.dtype).reshape(shape)
        y = (1 - fraction) * below + fraction * above
    return y.astype(inexact(x))


@functools.partial(jax.jit, static_argnums=1)
def pixel_shuffle(x: jax.Array, factor: int) -> jax.Array:
    """Split the channels into `(out, factor, ..., factor)`, and merge each factor's axis into a spatial axis."""
    batch, *space, _ = x.shape
    rank = len(space)
    blocks = x.reshape(batch, *space, -1, *(factor,) * rank)
    order = [0]
    for axis in range(1, rank + 1):
        order += [axis, rank + 1 + axis]  # a spatial axis, and then the axis of its factor
    order.append(rank + 1)
    new_space = [size * factor for size in space]
    return blocks.transpose(order).reshape(batch, *new_space, -1)
