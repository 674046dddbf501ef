"""The arithmetic of monotone rational-quadratic splines (Durkan et al., 2019)."""

import math

import jax
import jax.numpy as jnp

from luxpy.bijectors.base import Pair

LEAST = 1e-3  # the smallest slope at a knot, and the smallest width or height of a bin as a fraction of the range


def rational_quadratic(x: jax.Array, logits: jax.Array, bins: int, bound: float, *, inverse: bool) -> Pair:
    """Map each entry of `x` by its own spline or by the inverse. Return the values and `log |dy/dx|`.

    `logits` has one more axis than `x`. That axis holds `bins` widths, `bins` heights, and the slopes at the `bins - 1`
    inner knots or at all `bins + 1` knots. Logits of zero give the identity. Every spline is the identity outside
    `(-bound, bound)`.

    In the bin from `(x0, y0)` to `(x1, y1)`, with the slopes `d0` and `d1` at its ends, the spline is

        y = y0 + (y1 - y0) * lower / (lower + upper)
        lower = t * (secant * t + d0 * u)
        upper = u * (secant * u + d1 * t)

    where `t = (x - x0) / (x1 - x0)`, `u = 1 - t` and `secant = (y1 - y0) / (x1 - x0)`. This is the paper's formula,
    rearranged so that it adds only nonnegative terms and loses no digits to cancellation.
    """
    dtype = jnp.result_type(x, logits)
    wide = jnp.promote_types(dtype, jnp.float32)  # in half precision the two ends of a narrow bin would be equal
    x, logits = x.astype(wide), logits.astype(wide)
    widths, heights, slopes = jnp.split(logits, [bins, 2 * bins], axis=-1)
    x_knots, y_knots = _knots(widths, bound), _knots(heights, bound)
    offset = math.log(math.expm1(1 - LEAST))  # so that a logit of 0 gives a slope of 1
    slopes = LEAST + jax.nn.softplus(slopes + offset)
    if slopes.shape[-1] < bins:
        slopes = _between(slopes, 1, 1)

    outside = jnp.abs(x) >= bound
    inner = jnp.where(outside, 0, x)  # otherwise the unused branch of the last `where` would put NaN in the gradients
    input_knots = y_knots if inverse else x_knots
    bin_index = (inner[..., None] >= input_knots[..., 1:-1]).sum(-1, keepdims=True)
    one_hot = bin_index == jnp.arange(bins)
    x0, x1 = _at_ends_of_bin(x_knots, one_hot)
    y0, y1 = _at_ends_of_bin(y_knots, one_hot)
    d0, d1 = _at_ends_of_bin(slopes, one_hot)
    secant = (y1 - y0) / (x1 - x0)

    if inverse:
        below, above = _shares(inner, y0, y1)
        t, u = _solve(below, above, secant, d0, d1)
    else:
        t, u = _shares(inner, x0, x1)
    lower = t * (secant * t + d0 * u)
    upper = u * (secant * u + d1 * t)
    log_slopes = jnp.log(d0 * u**2 + 2 * secant * t * u + d1 * t**2) + 2 * jnp.log(secant / (lower + upper))
    if inverse:
        y = x0 + (x1 - x0) * t
        log_slopes = -log_slopes
    else:
        y = y0 + (y1 - y0) * lower / (lower + upper)
    return jnp.where(outside, x, y).astype(dtype), jnp.where(outside, 0, log_slopes).astype(dtype)


def _at_ends_of_bin(at_knots: jax.Array, one_hot: jax.Array) -> Pair:
    """Given one value per knot, return the values at the left and right end of the bin that `one_hot` selects."""
    left, right = at_knots[..., :-1], at_knots[..., 1:]
    return jnp.where(one_hot, left, 0).sum(-1), jnp.where(one_hot, right, 0).sum(-1)


def _between(inner: jax.Array, first: float, last: float) -> jax.Array:
    """Prepend `first` and append `last` on the last axis."""
    padding = [(0, 0)] * (inner.ndim - 1) + [(1, 1)]
    return jnp.pad(inner, padding, constant_values=(first, last))


def _knots(logits: jax.Array, bound: float) -> jax.Array:
    """Turn the logits of `bins` widths or heights into `bins + 1` increasing knots from `-bound` to `bound`."""
    bins = logits.shape[-1]
    smallest = min(LEAST, 0.5 / bins)
    fractions = smallest + (1 - bins * smallest) * jax.nn.softmax(logits)
    inner_knots = bound * (2 * jnp.cumsum(fractions[..., :-1], axis=-1) - 1)
    return _between(inner_knots, -bound, bound)


def _shares(x: jax.Array, low: jax.Array, high: jax.Array) -> Pair:
    """Return the fractions of the interval from `low` to `high` that lie below and above `x`."""
    below, above = x - low, high - x
    # Rounding can make a distance slightly negative. This clips it to 0 and keeps its derivative.
    below = below - jax.lax.stop_gradient(jnp.minimum(below, 0))
    above = above - jax.lax.stop_gradient(jnp.minimum(above, 0))
    return below / (high - low), above / (high - low)


def _solve(below: jax.Array, above: jax.Array, secant: jax.Array, d0: jax.Array, d1: jax.Array) -> Pair:
    """Invert the spline within a bin: return the `t` and `u` for which `lower / upper = below / above`.

    With `r = t / u`, this is the quadratic `secant * above * r**2 + b * r - secant * below = 0`, whose discriminant is
    a sum of nonnegative terms. The paper solves a quadratic in `t`, whose discriminant rounding can make negative.
    """
    b = above * d0 - below * d1
    # The positive root has two equivalent forms. The sign of `b` selects the form that has no cancellation.
    q = jnp.where(b >= 0, b, -b) + jnp.sqrt(b**2 + 4 * secant**2 * below * above)
    t = jnp.where(b >= 0, 2 * secant * below, q)
    u = jnp.where(b >= 0, q, 2 * secant * above)
    return t / (t + u), u / (t + u)
