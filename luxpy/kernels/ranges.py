"""Arithmetic that keeps squares and quotients from overflowing or underflowing."""

from typing import Any

import jax
import jax.numpy as jnp


def largest(x: jax.Array, axes: Any) -> jax.Array:
    """Return the largest absolute value over `axes`, which are kept with length 1. No gradient flows through it."""
    return jnp.abs(jax.lax.stop_gradient(x)).max(axes, keepdims=True)


def gain_for(size: jax.Array) -> jax.Array:
    """Return the gain for `size`: the power of two that scales it to between 1 and 2, or 1 for a size of 0.

    In float32, the square of a number underflows below 1e-19 and overflows above 2e19. So values are multiplied by
    their gain before they are squared. Multiplying by a power of two causes no rounding error.
    """
    info = jnp.finfo(size.dtype)
    size = jnp.where(size > 0, jnp.clip(size, info.tiny, 1 / info.tiny), 1)
    # A float stores its exponent, plus the offset `exponent_of_one`, above the bits of its mantissa. The gain has the
    # opposite exponent and a zero mantissa.
    exponent = jax.lax.bitcast_convert_type(size, f"int{info.bits}") >> info.nmant
    exponent_of_one = info.maxexp - 1
    return jax.lax.bitcast_convert_type((2 * exponent_of_one - exponent) << info.nmant, size.dtype)


def nan_if_infinite(divisor: jax.Array) -> jax.Array:
    """Replace an infinite divisor by NaN. Dividing by it would give 0, which would hide the overflow."""
    return jnp.where(jnp.isinf(divisor), jnp.nan, divisor)


def abs_squared(x: jax.Array) -> jax.Array:
    """Return |x|² without calling `abs`, so that all its derivatives are right at 0."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2
