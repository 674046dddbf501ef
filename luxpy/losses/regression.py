"""Losses for real-valued targets. In the formulas p is the prediction and t the target."""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.settings import check_number
from luxpy.core.checks.values import check_values
from luxpy.core.value import checked
from luxpy.kernels.ranges import abs_squared
from luxpy.losses.arithmetic import (
    gain_of_each_sample,
    is_zero,
    largest_of_each_sample,
    log_ratio,
    norm_of_each_sample,
    unscaled_norm_of_each_sample,
    weighted,
)
from luxpy.losses.base import Formula, OfSquares, WithEpsilon


class MSELoss(OfSquares):
    """The mean squared error, with terms `|p - t|²`.

    Examples:
        >>> float(lux.MSELoss()([1.0, 3.0], [1.0, 1.0]))
        2.0
    """

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return abs_squared(p - t)

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return jnp.abs(p - t)


class MAELoss(Formula):
    """The mean absolute error, with terms `|p - t|`. The gradient at an exact match is 0."""

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        difference = p - t
        return jnp.where(difference == 0, 0, jnp.abs(difference))  # JAX gives `abs` a slope of 1 at 0


class HuberLoss(OfSquares):
    """Huber's loss (1964): `d² / 2` for `d = |p - t|` up to `delta`, and `delta * (d - delta / 2)` beyond."""

    delta: float = checked(check_number, default=1.0, interval="(0, inf)")

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        distance = jnp.abs(p - t)
        return jnp.where(distance <= self.delta, abs_squared(p - t) / 2, self.delta * (distance - self.delta / 2))

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        distance = jnp.abs(p - t)
        inner = jnp.minimum(distance, self.delta)
        return jnp.sqrt(inner) * jnp.sqrt(distance - inner / 2)


class MSLELoss(WithEpsilon, OfSquares):
    """The mean squared logarithmic error, with terms `log((p + epsilon) / (t + epsilon))²`.

    Without an `epsilon` nothing is added, except to a pair that holds a 0. That pair gets the machine epsilon of
    float32, or of float64 for such inputs.
    """

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return self._lux_roots(p, t) ** 2

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        smaller = jnp.minimum(p, t)
        guard = jnp.where(is_zero(smaller), jnp.finfo(p.dtype).eps, 0)
        epsilon = guard if self.epsilon is None else self.epsilon
        return log_ratio(jnp.log(p + epsilon) - jnp.log(t + epsilon), p - t, smaller + epsilon)


class PoissonLoss(WithEpsilon):
    """The negative Poisson log-likelihood of counts t at rates p, up to a constant: `p - t * log(p + epsilon)`.

    Without an `epsilon` nothing is added, and a rate of 0 counts as the smallest normal number.
    """

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return p - weighted(t, self._log(p))


class RelativeL2Loss(Formula):
    """Each sample's `‖p - t‖ / (‖t‖ + epsilon)`, with the norms over all axes but the first.

    An array with one axis is one sample. A sample whose target is all zeros needs an `epsilon` above 0.
    """

    _: KW_ONLY
    epsilon: float = checked(check_number, default=0.0, interval="[0, inf)")

    _one_term_a_sample = True

    def _lux_checked(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        p, t = super()._lux_checked(p, t, dtype)
        if not self.epsilon:  # a traced target of zeros cannot raise, but gives inf or NaN
            fix = "Leave that sample out, or pass an `epsilon`."
            check_values(largest_of_each_sample(t), lambda size: size != 0, "targets whose norm is above 0", fix)
        return p, t

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        # In units of the target, the size is near 1. The gradient of a quotient holds the square of the divisor.
        gain = gain_of_each_sample(t, least=self.epsilon)
        size = unscaled_norm_of_each_sample(t * gain)
        size = size + self.epsilon * gain.reshape(size.shape)
        return norm_of_each_sample((p - t) * gain) / size
