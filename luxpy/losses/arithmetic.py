"""Pieces of the losses' formulas that hold over the whole range of a dtype."""

from typing import Any

import jax
import jax.numpy as jnp

from luxpy.kernels.ranges import abs_squared, gain_for, largest


@jax.custom_jvp
def refined(plain: jax.Array, exact: jax.Array) -> jax.Array:
    """Return the value of `exact` with the derivatives of `plain`, for two formulas of the same function."""
    return exact


@refined.defjvp
def _refined_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return refined(*primals), tangents[0]


@jax.custom_jvp
def refined_outside_training(plain: jax.Array, exact: jax.Array) -> jax.Array:
    """Return `exact`, but beside a gradient return `plain`, so that a training step does not compute both."""
    return exact


@refined_outside_training.defjvp
def _refined_outside_training_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[0], tangents[0]


def is_zero(x: jax.Array) -> jax.Array:
    """Tell where a number that should not be negative has underflowed, or is below 0 by a rounding error."""
    info = jnp.finfo(x.dtype)
    return (x < info.tiny) & (x > -info.eps)


def weighted(weight: jax.Array, x: jax.Array) -> jax.Array:
    """Return `weight * x`, where a weight of 0 cancels an infinite `x`."""
    return weight * jnp.where((weight == 0) & jnp.isinf(x), 0, x)


def log_ratio(plain: jax.Array, difference: jax.Array, smaller: jax.Array) -> jax.Array:
    """Refine `plain = log(a) - log(b)`, which cancels if a is near b, from `a - b` and the smaller of a and b."""
    difference, smaller = jax.lax.stop_gradient((difference, smaller))
    exact = jnp.sign(difference) * jnp.log1p(jnp.abs(difference) / smaller)
    is_usable = (smaller > 0) & jnp.isfinite(exact)
    return refined(plain, jnp.where(is_usable, exact, jax.lax.stop_gradient(plain)))


def _within_a_sample(x: jax.Array) -> tuple[int, ...] | None:
    """Return all axes but the batch. An array with one axis is one sample."""
    return tuple(range(1, x.ndim)) or None


def sum_each_sample(terms: jax.Array) -> jax.Array:
    """Sum over all axes but the batch."""
    return terms.sum(axis=_within_a_sample(terms))


def largest_of_each_sample(x: jax.Array) -> jax.Array:
    """Return each sample's largest magnitude."""
    return jnp.abs(jax.lax.stop_gradient(x)).max(_within_a_sample(x))


def gain_of_each_sample(x: jax.Array, least: float = 0.0) -> jax.Array:
    """Return the gain for the larger of `least` and each sample's largest entry. It broadcasts against `x`."""
    return gain_for(jnp.maximum(largest(x, _within_a_sample(x)), least))


def unscaled_norm_of_each_sample(x: jax.Array) -> jax.Array:
    """Return each sample's Euclidean norm, for values near 1. The gradient is 0 where the norm is 0."""
    squares = sum_each_sample(abs_squared(x))
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def norm_of_each_sample(x: jax.Array) -> jax.Array:
    """Return each sample's Euclidean norm, for values of any size."""
    gain = gain_of_each_sample(x)
    norm = unscaled_norm_of_each_sample(x * gain)
    return norm / gain.reshape(norm.shape)
