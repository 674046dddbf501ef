"""Losses for regression. In the formulas, p is the prediction and t is the target."""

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
    """The mean squared error, with the terms `|p - t|²`. The arrays may be real or complex.

    - Prediction `p`: an array of any shape.
    - Target `t`: an array of the same shape, or a Python number.
    - Terms: one per entry, in the shape of `p`.

    Args:
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> float(lux.MSELoss()([1.0, 3.0], [1.0, 1.0]))
        2.0
        >>> lux.MSELoss(reduction="none")([1.0, 3.0], [1.0, 1.0]).tolist()
        [0.0, 4.0]
    """

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return abs_squared(p - t)

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return jnp.abs(p - t)


class MAELoss(Formula):
    """The mean absolute error, with the terms `|p - t|`. The gradient is 0 where `p` equals `t`.

    - Prediction `p`: an array of any shape.
    - Target `t`: an array of the same shape, or a Python number.
    - Terms: one per entry, in the shape of `p`.

    Args:
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> float(lux.MAELoss()([1.0, 4.0], [1.0, 1.0]))
        1.5
    """

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        difference = p - t
        return jnp.where(difference == 0, 0, jnp.abs(difference))  # in JAX, the derivative of `abs` at 0 is 1


class HuberLoss(OfSquares):
    """The loss of Huber (1964), which is quadratic for small errors and linear for large errors.

    With `d = |p - t|`, a term is `d² / 2` for `d <= delta`, and `delta * (d - delta / 2)` otherwise. So outliers have
    less influence than in `MSELoss`.

    - Prediction `p`: an array of any shape.
    - Target `t`: an array of the same shape, or a Python number.
    - Terms: one per entry, in the shape of `p`.

    Args:
        delta: The positive error at which the loss changes from quadratic to linear.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> lux.HuberLoss(delta=1.0, reduction="none")([0.5, 3.0], [0.0, 0.0]).tolist()
        [0.125, 2.5]
    """

    delta: float = checked(check_number, default=1.0, interval="(0, inf)")

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        distance = jnp.abs(p - t)
        is_small = distance <= self.delta
        quadratic = abs_squared(p - t) / 2
        linear = self.delta * (distance - self.delta / 2)
        return jnp.where(is_small, quadratic, linear)

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        distance = jnp.abs(p - t)
        # Both branches of the loss equal `clipped * (distance - clipped / 2)`.
        clipped = jnp.minimum(distance, self.delta)
        return jnp.sqrt(clipped) * jnp.sqrt(distance - clipped / 2)


class MSLELoss(WithEpsilon, OfSquares):
    """The mean squared logarithmic error, with the terms `log((p + epsilon) / (t + epsilon))²`.

    It measures relative errors, so it suits positive quantities that span several orders of magnitude.

    - Prediction `p`: an array of any shape, with no negative entries.
    - Target `t`: an array of the same shape, with no negative entries.
    - Terms: one per entry, in the shape of `p`.

    Args:
        epsilon: A number that is added to both `p` and `t`. By default nothing is added, except where `p` or `t` is 0.
            There, both get the machine epsilon of float32, or of float64 for float64 inputs.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> round(float(lux.MSLELoss()([2.0, 2000.0], [1.0, 1000.0])), 3)  # both terms are log(2)²
        0.48
    """

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return self._lux_roots(p, t) ** 2

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        smaller = jnp.minimum(p, t)
        guard = jnp.where(is_zero(smaller), jnp.finfo(p.dtype).eps, 0)
        epsilon = guard if self.epsilon is None else self.epsilon
        plain = jnp.log(p + epsilon) - jnp.log(t + epsilon)
        return log_ratio(plain, p - t, smaller + epsilon)


class PoissonLoss(WithEpsilon):
    """The negative log-likelihood of a Poisson distribution, with the terms `p - t * log(p + epsilon)`.

    The term `log(t!)` is left out, since it does not depend on the prediction.

    - Prediction `p`: the rates, in an array of any shape with no negative entries.
    - Target `t`: the observed counts, in the same shape.
    - Terms: one per entry, in the shape of `p`.

    Args:
        epsilon: A number that is added to each rate before its logarithm is taken. By default nothing is added, and a
            rate of 0 counts as the smallest normal floating-point number.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> round(float(lux.PoissonLoss()([2.0], [1.0])), 3)  # 2 - log(2)
        1.307
    """

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return p - weighted(t, self._log(p))


class RelativeL2Loss(Formula):
    """The relative error of each sample, `‖p - t‖ / (‖t‖ + epsilon)`.

    The Euclidean norms are taken over all axes except the first.

    - Prediction `p`: an array `(batch, ...)`.
    - Target `t`: an array of the same shape.
    - Terms: one per sample, `(batch,)`. An array with one axis counts as a single sample.

    Args:
        epsilon: A number that is added to the target's norm. It must be positive if a sample's target is all zeros.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> round(float(lux.RelativeL2Loss()([[3.0, 5.0]], [[3.0, 4.0]])), 3)
        0.2
    """

    _: KW_ONLY
    epsilon: float = checked(check_number, default=0.0, interval="[0, inf)")

    _one_term_a_sample = True

    def _lux_checked(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        p, t = super()._lux_checked(p, t, dtype)
        if not self.epsilon:  # a traced target cannot be checked, but a zero norm then gives inf or NaN
            fix = "Remove that sample, or pass a positive `epsilon`."
            check_values(largest_of_each_sample(t), lambda size: size != 0, "targets whose norm is above 0", fix)
        return p, t

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        # The gradient of a quotient contains the square of the divisor. Scaling both norms by the target's gain brings
        # the divisor near 1, so that its square stays in range.
        gain = gain_of_each_sample(t, least=self.epsilon)
        target_norm = unscaled_norm_of_each_sample(t * gain)
        divisor = target_norm + self.epsilon * gain.reshape(target_norm.shape)
        return norm_of_each_sample((p - t) * gain) / divisor
