"""Arithmetic that keeps squares and quotients within the range of a float."""

from typing import Any

import jax
import jax.numpy as jnp


def largest(x: jax.Array, axes: Any) -> jax.Array:
    """Return the largest magnitude over `axes`, which stay with length 1. It has no derivative."""
    return jnp.abs(jax.lax.stop_gradient(x)).max(axes, keepdims=True)


def gain_for(size: jax.Array) -> jax.Array:
    """Return the power of two that brings `size` to between 1 and 2, or 1 for a size of 0.

    The square of a float32 number is lost below 1e-19 and overflows above 2e19, so values are multiplied by their
    gain before they are squared. A product with a power of two has no rounding error.
    """
    info = jnp.finfo(size.dtype)
    size = jnp.where(size > 0, jnp.clip(size, info.tiny, 1 / info.tiny), 1)
    exponent = jax.lax.bitcast_convert_type(size, f"int{info.bits}") >> info.nmant
    exponent_of_one = info.maxexp - 1
    return jax.lax.bitcast_convert_type((2 * exponent_of_one - exponent) << info.nmant, size.dtype)


def nan_if_infinite(divisor: jax.Array) -> jax.Array:
    """Turn a divisor that has overflowed into NaN. A division by infinity would give a plausible 0."""
    return jnp.where(jnp.isinf(divisor), jnp.nan, divisor)


def abs_squared(x: jax.Array) -> jax.Array:
    """Return |x|², whose derivative is right at 0 too."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2
