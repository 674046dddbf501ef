"""Dropout, as functions of a random key. They always drop entries, so a layer in test mode must not call them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.activations import SELU_ALPHA, SELU_SCALE
from luxpy.core.dtypes import widened


def _kept(key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """Draw a mask that is true with the probability `1 - rate`."""
    return jax.random.bernoulli(key, np.float32(1 - rate), shape)  # float32, so that x64 does not change the mask


@functools.partial(jax.jit, static_argnums=(2, 3))
def drop(key: jax.Array, x: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """Apply dropout with a mask of `shape`, which broadcasts against the trailing axes of a floating `x`."""
    return jnp.where(_kept(key, rate, shape), widened(x) / (1 - rate), 0).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=2)
def alpha_drop(key: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Set random entries of a floating `x` to the lower limit of selu, and restore mean 0 and variance 1."""
    floor = -SELU_SCALE * SELU_ALPHA
    gain = ((1 - rate) * (1 + rate * floor**2)) ** -0.5
    dropped = jnp.where(_kept(key, rate, x.shape), widened(x), floor)
    return (gain * (dropped - rate * floor)).astype(x.dtype)
