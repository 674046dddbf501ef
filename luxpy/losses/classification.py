"""Losses for classification. In the formulas, p is the prediction and t is the target."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.settings import check_flag, check_number
from luxpy.core.checks.values import check_values, poison
from luxpy.core.dtypes import widened
from luxpy.core.errors import ArgumentError, DTypeError, ShapeError
from luxpy.core.inputs import as_host_array
from luxpy.core.padded import where
from luxpy.core.trees import describe
from luxpy.core.value import checked
from luxpy.losses.arithmetic import (
    gain_of_each_sample,
    log_ratio,
    norm_of_each_sample,
    refined,
    refined_outside_training,
    sum_each_sample,
    weighted,
)
from luxpy.losses.base import Formula, OfSquares, Operands, WithEpsilon

_AS_PROBABILITIES = "End the model with sigmoid or softmax. For a cross-entropy loss, you can also pass `logits=True`."


def _in_unit_range(values: jax.Array, dtype: np.dtype, what: str, fix: str) -> jax.Array:
    """Require values from 0 to 1, up to the rounding error of `dtype`. Traced values outside that range become NaN."""
    slack = 4 * float(jnp.finfo(dtype).eps)  # a softmax may round to just above 1
    valid = check_values(values, lambda v: ~((v < 0) | (v > 1 + slack)), f"{what} from 0 to 1", fix)
    return poison(values, valid)


def _fractions(t: jax.Array, dtype: np.dtype) -> jax.Array:
    """Require targets from 0 to 1."""
    return _in_unit_range(t, dtype, "targets", "Encode two classes as 0 and 1, and more classes as one-hot rows.")


class _OfProbabilities(WithEpsilon):
    """A loss whose targets are probabilities. Its predictions are probabilities too, unless it takes logits."""

    def _lux_takes_logits(self) -> bool:
        return False

    def _target(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> jax.Array:
        """Check the target, and return it as probabilities in the prediction's shape and dtype."""
        _, t = super()._lux_checked(p, t, dtype)
        return _fractions(t, dtype)

    def _lux_checked(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        t = self._target(p, t, dtype)
        if not self._lux_takes_logits():
            p = _in_unit_range(p, dtype, "predicted probabilities", _AS_PROBABILITIES)
        return p, t


class _OverClasses(_OfProbabilities):
    """A loss that sums over the classes on the last axis. It converts integer labels to one-hot rows."""

    _lux_sums_over_classes = True

    def _target(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> jax.Array:
        if jnp.iscomplexobj(p):
            raise DTypeError(f"expects real numbers, but got {dtype}. Pass the real part, or the absolute value.")
        classes = p.shape[-1] if p.ndim else 1
        if classes < 2:
            raise ShapeError(
                f"expects two or more classes on the last axis, but got shape {p.shape}. "
                "For a model with a single output, use BinaryCrossEntropyLoss."
            )
        if t.shape == p.shape:
            return _fractions(t.astype(p.dtype), dtype)
        if t.shape != p.shape[:-1]:
            raise ShapeError(
                f"expects labels of shape {p.shape[:-1]} or probabilities of shape {p.shape}, but got {t.shape}. "
                "Put the classes on the prediction's last axis, and pass labels without that axis."
            )
        t = widened(t) if jnp.issubdtype(t.dtype, jnp.floating) else t.astype(int)
        expected = f"integer labels from 0 to {classes - 1}"
        fix = "Number the classes from 0, and give the model one output per class."
        valid = check_values(t, lambda label: (label >= 0) & (label < classes) & (label % 1 == 0), expected, fix)
        one_hot = t.astype(int)[..., None] == jnp.arange(classes)
        return poison(one_hot.astype(p.dtype), valid)


def _smoothed(t: jax.Array, smoothing: float, classes: int) -> jax.Array:
    """Apply label smoothing, which mixes the target with the uniform distribution."""
    return t * (1 - smoothing) + smoothing / classes if smoothing else t


def _cross_entropy(log_p: jax.Array, t: jax.Array) -> jax.Array:
    """Return `-sum(t * log_p)` over the last axis. A class with `t = 0` adds nothing, even if `log_p` is -inf."""
    return -weighted(t, log_p).sum(axis=-1)


def _log_softmax(logits: jax.Array) -> jax.Array:
    """Return the logarithm of the softmax. One logit of +inf in a row has probability 1, and two give NaN."""
    top = jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True)
    # For a logit of +inf, `logits - top` is NaN. Its value is replaced by 0, and its derivative is kept.
    shifted = refined(logits - top, jnp.where(jnp.isposinf(logits), 0, jax.lax.stop_gradient(logits) - top))
    total = jnp.exp(shifted).sum(axis=-1, keepdims=True)
    is_undefined = jnp.isposinf(top) & (total > 1)
    plain = shifted - jnp.where(is_undefined, jnp.nan, jnp.log(total))
    return refined_outside_training(plain, _exact_log_softmax(jax.lax.stop_gradient(logits)))


@jax.jit
def _exact_log_softmax(logits: jax.Array) -> jax.Array:
    """Return the logarithm of the softmax with a small relative error, even for a probability that rounds to 1."""
    is_top = jnp.arange(logits.shape[-1]) == jnp.argmax(logits, axis=-1, keepdims=True)
    top = jnp.where(is_top, logits, 0).sum(axis=-1, keepdims=True)
    shifted = jnp.where(is_top, 0, logits - top)
    # The largest logit adds exactly 1 to the sum. `log1p` adds that 1 without losing the small terms to rounding.
    others = jnp.where(is_top, 0, jnp.exp(shifted)).sum(axis=-1, keepdims=True)
    return shifted - jnp.log1p(others)


def _complement(p: jax.Array) -> jax.Array:
    """Return `1 - p`, but not below 0."""
    # The `where` also stops XLA from rewriting `(1 - p) + epsilon` as `(1 + epsilon) - p`, which would round epsilon.
    return jnp.where(p > 1, 0, 1 - p)


def _log_near_one(log_q: jax.Array, complement: jax.Array) -> jax.Array:
    """Return `log_q`. Where q is above 1/2, use `log1p(-complement)`, since `complement = 1 - q` is more accurate."""
    is_near = complement < 0.5
    return jnp.where(is_near, jnp.log1p(-jnp.where(is_near, complement, 0)), log_q)


def _check_class_weights(name: str, value: Any) -> tuple[float, ...]:
    """Require a concrete vector of finite weights. No weight may be negative, and at least one must be positive."""
    weights = None if isinstance(value, Mapping) else as_host_array(value)
    if weights is None or weights.ndim != 1 or np.iscomplexobj(weights):
        raise ArgumentError(
            f"expects one real number for each class in `{name}`, but got {describe(value)}. "
            "Pass a list in the order of the labels, such as [1.0, 5.0]."
        )
    if not is_concrete(weights):
        raise ArgumentError(
            f"expects concrete numbers for `{name}`, but got a JAX tracer. Create the loss outside jit."
        )
    weights = np.asarray(weights, np.float64)
    fix = "For a class that has no samples, pass the weight 0."
    check_values(weights, lambda w: (w >= 0) & (w < np.inf), f"finite `{name}` that are not negative", fix)
    if not weights.any():
        raise ArgumentError(
            f"expects a positive number among the `{name}`, but all of them are 0. "
            "Pass a positive weight for at least one class."
        )
    return tuple(weights.tolist())


class CrossEntropyLoss(_OverClasses):
    """The cross-entropy `-sum(t * log(p))`, summed over the classes on the last axis.

    - Prediction `p`: logits or probabilities `(..., classes)`. Logits are first converted by a softmax.
    - Target `t`: integer labels `(...)` that start at 0, or probabilities `(..., classes)`.
    - Terms: one per row, `(...)`.

    Args:
        logits: Pass `True` if the model returns unnormalized scores (logits), which is numerically more stable. Pass
            `False` if the model ends with `softmax`. There is no default.
        label_smoothing: A number `s` from 0 to 1. The target is replaced by `t * (1 - s) + s / classes`.
        weights: One weight `w` per class, which makes the terms `-sum(w * t * log(p))`. The mean is then a weighted
            mean: it divides by the sum of `w * t` over the batch, with `t` taken before smoothing. For labels, that is
            the sum of their weights. If the sum is 0, the loss is 0.
        epsilon: A number that is added to each probability before its logarithm is taken. By default nothing is added,
            and a probability of 0 counts as the smallest normal floating-point number. Logits ignore it.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> loss = lux.CrossEntropyLoss(logits=True)
        >>> round(float(loss(jnp.zeros((2, 3)), [0, 2])), 4)  # three equally likely classes give log(3)
        1.0986
    """

    _: KW_ONLY
    logits: bool = checked(check_flag)
    label_smoothing: float = checked(check_number, default=0.0, interval="[0, 1]")
    weights: ArrayLike | None = checked(_check_class_weights, default=None)

    def _lux_takes_logits(self) -> bool:
        return self.logits

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        log_p = _log_softmax(p) if self.logits else self._log(p)
        t = _smoothed(t, self.label_smoothing, p.shape[-1])
        return _cross_entropy(log_p, t if self.weights is None else self._lux_weighted(t))

    def _lux_weighted(self, t: jax.Array) -> jax.Array:
        """Multiply the target probabilities by the class weights."""
        weights = np.asarray(self.weights)
        if len(weights) != t.shape[-1]:
            raise ShapeError(
                f"expects {t.shape[-1]} `weights` for a prediction of shape {t.shape}, but got {len(weights)}. "
                "Pass one weight for each class, and put the classes on the last axis."
            )
        if self.reduction == "mean":  # the mean depends only on the ratios of the weights, so scale them into range
            weights = weights / weights.max()
        return t * jnp.asarray(weights, t.dtype).reshape((1,) * (t.ndim - 1) + (-1,))

    def _lux_result(self, operands: Operands) -> jax.Array:
        if self.weights is None or self.reduction != "mean":
            return super()._lux_result(operands)
        terms = self._terms(operands.p, operands.t)
        if operands.mask is not None:
            terms = where(operands.mask, terms)
        total_weight = self._lux_total_weight(operands)
        return terms.sum() / jnp.where(total_weight == 0, jnp.inf, total_weight)  # a total weight of 0 gives 0

    def _lux_total_weight(self, operands: Operands) -> jax.Array:
        weighted_targets = self._lux_weighted(operands.t)
        return (weighted_targets if operands.mask is None else where(operands.mask, weighted_targets)).sum()

    def _lux_divisor(self, prediction: Any, target: Any) -> float:
        if self.weights is None:
            return super()._lux_divisor(prediction, target)
        return float(self._lux_total_weight(self._lux_operands(prediction, target)))


class BinaryCrossEntropyLoss(_OfProbabilities):
    """The cross-entropy for two classes, with the terms `-t * log(p) - (1 - t) * log(1 - p)`.

    - Prediction `p`: logits or probabilities of class 1, in any shape. Logits are first converted by a sigmoid.
    - Target `t`: an array of the same shape, with entries from 0 to 1.
    - Terms: one per entry, in the shape of `p`.

    Args:
        logits: Pass `True` if the model returns unnormalized scores (logits), which is numerically more stable. Pass
            `False` if the model ends with `sigmoid`. There is no default.
        label_smoothing: A number `s` from 0 to 1. The target is replaced by `t * (1 - s) + s / 2`.
        epsilon: A number that is added to each probability before its logarithm is taken. By default nothing is added,
            and a probability of 0 counts as the smallest normal floating-point number. Logits ignore it.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> loss = lux.BinaryCrossEntropyLoss(logits=True)
        >>> round(float(loss([0.0, 0.0], [1.0, 0.0])), 4)  # a logit of 0 is a probability of 1/2
        0.6931
    """

    _: KW_ONLY
    logits: bool = checked(check_flag)
    label_smoothing: float = checked(check_number, default=0.0, interval="[0, 1]")

    def _lux_takes_logits(self) -> bool:
        return self.logits

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        # Each class is smoothed separately. Computing `1 - t_one` would lose a small smoothing to rounding.
        t_one = _smoothed(t, self.label_smoothing, 2)
        t_zero = _smoothed(1 - t, self.label_smoothing, 2)
        if self.logits:
            log_p_one = jax.nn.log_sigmoid(p)
            log_p_zero = jax.nn.log_sigmoid(-p)
        else:
            log_p_one = self._log(p)
            log_p_zero = _log_near_one(self._log(_complement(p)), p - (self.epsilon or 0))
        return -weighted(t_one, log_p_one) - weighted(t_zero, log_p_zero)


class KLDivergenceLoss(_OverClasses):
    """The Kullback-Leibler divergence `sum(t * log(t / p))`, summed over the classes on the last axis.

    - Prediction `p`: probabilities `(..., classes)`.
    - Target `t`: integer labels `(...)` that start at 0, or probabilities `(..., classes)`.
    - Terms: one per row, `(...)`.

    Args:
        label_smoothing: A number `s` from 0 to 1. The `t` that multiplies `log(p)` is replaced by
            `t * (1 - s) + s / classes`. As in Lux.jl, the term `t * log(t)` is not smoothed.
        epsilon: A number that is added to `p` before its logarithm is taken. By default nothing is added,
            and a probability of 0 counts as the smallest normal floating-point number.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> round(float(lux.KLDivergenceLoss()([[0.25, 0.75]], [[0.5, 0.5]])), 4)
        0.1438
    """

    label_smoothing: float = checked(check_number, default=0.0, interval="[0, 1]")

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        epsilon = self.epsilon or 0
        log_p = self._log(p)
        positive_t = jnp.where(t == 0, 1, t)  # a class with t = 0 adds nothing, but its logarithm must be finite
        plain = log_p - jnp.log(positive_t)
        log_p_over_t = log_ratio(plain, p - positive_t + epsilon, jnp.minimum(p + epsilon, positive_t))
        divergence = _cross_entropy(log_p_over_t, t)
        if not self.label_smoothing:
            return divergence
        return divergence + _cross_entropy(log_p, self.label_smoothing * (1 / p.shape[-1] - t))


def _focus(complement: jax.Array, gamma: float) -> jax.Array:
    """Return the focal weight `complement ** gamma`, where `complement` is one minus a probability.

    An epsilon can make `complement` negative. It then counts as 0, since a fractional power would be NaN.
    """
    is_sure = complement <= 0
    return jnp.where(is_sure, 0.0**gamma, jnp.where(is_sure, 1, complement) ** gamma)


class FocalLoss(_OverClasses):
    """The focal loss `-sum(t * (1 - p)^gamma * log(p))`, summed over the classes (Lin et al., 2017).

    - Prediction `p`: probabilities `(..., classes)`.
    - Target `t`: integer labels `(...)` that start at 0, or probabilities `(..., classes)`.
    - Terms: one per row, `(...)`.

    Args:
        gamma: The exponent, which is at least 0. A larger value gives less weight to samples that are already
            classified well. With 0, the loss is the cross-entropy.
        epsilon: A number that is added to each probability before its logarithm is taken. By default nothing is added,
            and a probability of 0 counts as the smallest normal floating-point number.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> round(float(lux.FocalLoss(gamma=2)([[0.5, 0.5]], [1])), 4)  # log(2) / 4
        0.1733
    """

    gamma: float = checked(check_number, default=2.0, interval="[0, inf)")

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        focus = _focus(_complement(p) - (self.epsilon or 0), self.gamma)
        return _cross_entropy(focus * self._log(p), t)


class BinaryFocalLoss(_OfProbabilities):
    """The focal loss for two classes, with the terms `-(1 - q)^gamma * log(q)` (Lin et al., 2017).

    Here `q = t * p + (1 - t) * (1 - p)` is the probability that the model gives to the target class.

    - Prediction `p`: probabilities of class 1, in an array of any shape.
    - Target `t`: an array of the same shape, with entries from 0 to 1.
    - Terms: one per entry, in the shape of `p`.

    Args:
        gamma: The exponent, which is at least 0. A larger value gives less weight to samples that are already
            classified well.
        epsilon: A number that is added to `p`, and so subtracted from `1 - p`. By default nothing is added, and
            `q = 0` counts as the smallest normal floating-point number.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> round(float(lux.BinaryFocalLoss(gamma=2)([0.5], [1.0])), 4)  # log(2) / 4
        0.1733
    """

    gamma: float = checked(check_number, default=2.0, interval="[0, inf)")

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        epsilon = self.epsilon or 0
        p_one = p + epsilon
        p_zero = _complement(p) - epsilon
        q = t * p_one + (1 - t) * p_zero
        complement = t * p_zero + (1 - t) * p_one  # this is 1 - q, without the cancellation
        if self.epsilon is None:
            log_q = self._log(q)
        else:
            # A sigmoid that has rounded to 1 makes q negative for the target 0. Its logarithm must not be NaN.
            log_q = jnp.log(jnp.where(q <= 0, epsilon, q))
            complement = jnp.where(q <= 0, 1 - epsilon, complement)
        return -_focus(complement, self.gamma) * _log_near_one(log_q, complement)


class HingeLoss(Formula):
    """The hinge loss of a support vector machine, with the terms `max(0, 1 - p * t)`.

    - Prediction `p`: scores, in an array of any shape.
    - Target `t`: an array of the same shape, whose entries are -1 or 1.
    - Terms: one per entry, in the shape of `p`.

    Args:
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> lux.HingeLoss(reduction="none")([2.0, 0.5, 1.0], [1, 1, -1]).tolist()
        [0.0, 0.5, 2.0]
    """

    _filler = 1

    def _lux_checked(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        p, t = super()._lux_checked(p, t, dtype)
        fix = "If your targets are 0 and 1, pass `2 * t - 1`."
        valid = check_values(t, lambda t: t * t == 1, "targets of -1 and 1", fix)
        return p, poison(t, valid)

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return jnp.maximum(0, 1 - p * t)


class SquaredHingeLoss(HingeLoss, OfSquares):
    """The squared hinge loss, with the terms `max(0, 1 - p * t)²`.

    - Prediction `p`: scores, in an array of any shape.
    - Target `t`: an array of the same shape, whose entries are -1 or 1.
    - Terms: one per entry, in the shape of `p`.

    Args:
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> lux.SquaredHingeLoss(reduction="none")([2.0, 0.5, 1.0], [1, 1, -1]).tolist()
        [0.0, 0.25, 4.0]
    """

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return self._lux_roots(p, t) ** 2

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return super()._terms(p, t)


class SiameseContrastiveLoss(OfSquares):
    """The contrastive loss, with the terms `(1 - t) * p² + t * max(0, margin - p)²` (Hadsell et al., 2006).

    - Prediction `p`: the distance between the two embeddings of each pair, in an array of any shape.
    - Target `t`: an array of the same shape, with 0 for a similar pair and 1 for a dissimilar pair.
    - Terms: one per entry, in the shape of `p`.

    Args:
        margin: The distance beyond which a dissimilar pair has no loss.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> lux.SiameseContrastiveLoss(margin=2.0, reduction="none")([0.5, 0.5], [0, 1]).tolist()
        [0.25, 2.25]
    """

    margin: float = checked(check_number, default=1.0, interval="[0, inf)")

    def _lux_checked(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        p, t = super()._lux_checked(p, t, dtype)
        return p, _fractions(t, dtype)

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        distance = jnp.where((t == 1) & jnp.isinf(p), 0, p)
        # `1 - t` is multiplied first, so that a dissimilar pair gives 0 even if the squared distance would overflow.
        return (1 - t) * distance * distance + t * jnp.maximum(0, self.margin - p) ** 2

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        similar = weighted(jnp.sqrt(_complement(t)), p)
        dissimilar = jnp.sqrt(t) * jnp.maximum(0, self.margin - p)
        return jnp.hypot(jnp.abs(similar), jnp.abs(dissimilar))


class DiceCoeffLoss(Formula):
    """The Dice loss for segmentation, `1 - (2 * sum(p * t) + smooth) / (sum(p²) + sum(t²) + smooth)`.

    The sums are taken over all axes except the first (Milletari et al., 2016).

    - Prediction `p`: an array `(batch, ...)`, usually of probabilities.
    - Target `t`: an array of the same shape, usually of zeros and ones.
    - Terms: one per sample, `(batch,)`. An array with one axis counts as a single sample.

    Args:
        smooth: A number that is added to the numerator and the denominator, so that an all-zero sample has no 0 / 0.
        reduction: `"mean"` or `"sum"` combines the terms into a scalar. `"none"` returns the terms.

    Examples:
        >>> round(float(lux.DiceCoeffLoss(smooth=0)([[1.0, 1.0, 0.0]], [[0.0, 1.0, 1.0]])), 3)
        0.5
    """

    smooth: float = checked(check_number, default=1.0, interval="[0, inf)")

    _one_term_a_sample = True

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        gain = gain_of_each_sample(jnp.maximum(jnp.abs(p), jnp.abs(t)), least=math.sqrt(self.smooth))
        p, t = p * gain, t * gain
        # Since p² + t² = (p - t)² + 2 p t, the denominator is `mismatch + overlap`.
        mismatch = refined(sum_each_sample((p - t) ** 2), norm_of_each_sample(jax.lax.stop_gradient(p - t)) ** 2)
        overlap = 2 * sum_each_sample(p * t) + (math.sqrt(self.smooth) * gain.reshape(mismatch.shape)) ** 2
        total = mismatch + overlap
        # The two forms are equal. The form with the smaller quotient avoids cancellation in the value and the gradient.
        return jnp.where(mismatch < overlap, mismatch / total, 1 - overlap / total)
