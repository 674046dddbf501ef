"""Building blocks of the losses that stay accurate over the whole range of a dtype.

A gain is a power of two by which values are multiplied before they are squared. See `luxpy.kernels.ranges.gain_for`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from luxpy.kernels.ranges import abs_squared, gain_for, largest


@jax.custom_jvp
def refined(plain: jax.Array, exact: jax.Array) -> jax.Array:
    """Return the value of `exact` with the derivatives of `plain`.

    Both are results of the same mathematical function. `exact` comes from a formula with a smaller rounding error, and
    `plain` from a formula that is cheaper or safer to differentiate.
    """
    return exact


@refined.defjvp
def _refined_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return refined(*primals), tangents[0]


@jax.custom_jvp
def refined_outside_training(plain: jax.Array, exact: jax.Array) -> jax.Array:
    """Return `exact`, or return `plain` if the call is being differentiated.

    Unlike with `refined`, a training step does not use `exact`, so the compiler removes its computation.
    """
    return exact


@refined_outside_training.defjvp
def _refined_outside_training_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[0], tangents[0]


def is_zero(x: jax.Array) -> jax.Array:
    """Tell where a quantity that cannot be negative is zero in effect.

    That includes numbers below the smallest normal number, and negative numbers as small as a rounding error.
    """
    info = jnp.finfo(x.dtype)
    return (x < info.tiny) & (x > -info.eps)


def weighted(weight: jax.Array, x: jax.Array) -> jax.Array:
    """Return `weight * x`, but 0 rather than NaN where the weight is 0 and `x` is infinite."""
    return weight * jnp.where((weight == 0) & jnp.isinf(x), 0, x)


def log_ratio(plain: jax.Array, difference: jax.Array, smaller: jax.Array) -> jax.Array:
    """Return an accurate `log(a / b)`, given `plain = log(a) - log(b)`, `a - b` and `min(a, b)`.

    The plain formula loses its digits by cancellation when a is close to b. The equivalent formula
    `sign(a - b) * log1p(|a - b| / min(a, b))` does not. The derivatives are those of `plain`.
    """
    difference, smaller = jax.lax.stop_gradient((difference, smaller))
    exact = jnp.sign(difference) * jnp.log1p(jnp.abs(difference) / smaller)
    is_usable = (smaller > 0) & jnp.isfinite(exact)
    return refined(plain, jnp.where(is_usable, exact, jax.lax.stop_gradient(plain)))


def _within_a_sample(x: jax.Array) -> tuple[int, ...] | None:
    """Return all axes except the batch axis. An array with one axis is a single sample, so it gives None (all axes)."""
    return tuple(range(1, x.ndim)) or None


def sum_each_sample(terms: jax.Array) -> jax.Array:
    """Sum over all axes except the batch axis."""
    return terms.sum(axis=_within_a_sample(terms))


def largest_of_each_sample(x: jax.Array) -> jax.Array:
    """Return the largest absolute value in each sample. No gradient flows through it."""
    return jnp.abs(jax.lax.stop_gradient(x)).max(_within_a_sample(x))


def gain_of_each_sample(x: jax.Array, least: float = 0.0) -> jax.Array:
    """Return each sample's gain for `max(least, largest absolute value)`, in a shape that broadcasts against `x`."""
    return gain_for(jnp.maximum(largest(x, _within_a_sample(x)), least))


def unscaled_norm_of_each_sample(x: jax.Array) -> jax.Array:
    """Return each sample's Euclidean norm, for values whose squares are in range. A zero norm has the gradient 0."""
    squares = sum_each_sample(abs_squared(x))
    # The inner `where` avoids the infinite derivative of the square root at 0, which would make the gradient NaN.
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def norm_of_each_sample(x: jax.Array) -> jax.Array:
    """Return each sample's Euclidean norm. The values are scaled first, so that their squares stay in range."""
    gain = gain_of_each_sample(x)
    norm = unscaled_norm_of_each_sample(x * gain)
    return norm / gain.reshape(norm.shape)
