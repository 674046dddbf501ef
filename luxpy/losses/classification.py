"""Losses for classes. In the formulas p is the prediction and t the target."""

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

_AS_PROBABILITIES = "End the model with sigmoid or softmax or, for a cross-entropy, pass `logits=True`."


def _in_unit_range(values: jax.Array, dtype: np.dtype, what: str, fix: str) -> jax.Array:
    slack = 4 * float(jnp.finfo(dtype).eps)  # a softmax may round to just above 1
    valid = check_values(values, lambda v: ~((v < 0) | (v > 1 + slack)), f"{what} from 0 to 1", fix)
    return poison(values, valid)


def _fractions(t: jax.Array, dtype: np.dtype) -> jax.Array:
    return _in_unit_range(t, dtype, "targets", "Code two classes as 0 and 1, and more as one-hot rows.")


class _OfProbabilities(WithEpsilon):
    """A loss whose target is probabilities. So is the prediction, unless the loss takes logits."""

    def _lux_takes_logits(self) -> bool:
        return False

    def _target(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> jax.Array:
        return _fractions(super()._lux_checked(p, t, dtype)[1], dtype)

    def _lux_checked(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        t = self._target(p, t, dtype)
        if not self._lux_takes_logits():
            p = _in_unit_range(p, dtype, "predicted probabilities", _AS_PROBABILITIES)
        return p, t


class _OverClasses(_OfProbabilities):
    """A loss whose classes are the last axis, and whose target may be labels."""

    _lux_sums_over_classes = True

    def _target(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> jax.Array:
        if jnp.iscomplexobj(p):
            raise DTypeError(f"expects real numbers, but got {dtype}. Pass the real part, or the absolute value.")
        classes = p.shape[-1] if p.ndim else 1
        if classes < 2:
            raise ShapeError(
                f"expects two or more classes on the last axis, but got shape {p.shape}. "
                "For one output, use BinaryCrossEntropyLoss."
            )
        if t.shape == p.shape:
            return _fractions(t.astype(p.dtype), dtype)
        if t.shape != p.shape[:-1]:
            raise ShapeError(
                f"expects labels of shape {p.shape[:-1]} or probabilities of shape {p.shape}, but got {t.shape}. "
                "Put the prediction's classes on its last axis, and give labels no such axis."
            )
        t = widened(t) if jnp.issubdtype(t.dtype, jnp.floating) else t.astype(int)
        expected, fix = f"whole labels from 0 to {classes - 1}", "Labels start at 0, and each needs an output."
        valid = check_values(t, lambda label: (label >= 0) & (label < classes) & (label % 1 == 0), expected, fix)
        return poison((t.astype(int)[..., None] == jnp.arange(classes)).astype(p.dtype), valid)


def _smoothed(t: jax.Array, smoothing: float, classes: int) -> jax.Array:
    return t * (1 - smoothing) + smoothing / classes if smoothing else t


def _cross_entropy(log_p: jax.Array, t: jax.Array) -> jax.Array:
    """Return -sum(t log p), where a class ruled out by a logit of -inf costs nothing unless it is the target."""
    return -weighted(t, log_p).sum(axis=-1)


def _log_softmax(logits: jax.Array) -> jax.Array:
    """Return the logarithm of the softmax. A class whose logit is +inf is certain, and two such classes give NaN."""
    top = jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True)
    shifted = refined(logits - top, jnp.where(jnp.isposinf(logits), 0, jax.lax.stop_gradient(logits) - top))
    total = jnp.exp(shifted).sum(axis=-1, keepdims=True)
    is_undefined = jnp.isposinf(top) & (total > 1)
    plain = shifted - jnp.where(is_undefined, jnp.nan, jnp.log(total))
    return refined_outside_training(plain, _exact_log_softmax(jax.lax.stop_gradient(logits)))


@jax.jit
def _exact_log_softmax(logits: jax.Array) -> jax.Array:
    """Return the logarithm of the softmax with all its digits, also for a probability that rounds to 1."""
    is_top = jnp.arange(logits.shape[-1]) == jnp.argmax(logits, axis=-1, keepdims=True)
    top = jnp.where(is_top, logits, 0).sum(axis=-1, keepdims=True)
    shifted = jnp.where(is_top, 0, logits - top)
    # The top class adds exactly 1 to the sum. Left out, it does not round the small shares of the others away.
    others = jnp.where(is_top, 0, jnp.exp(shifted)).sum(axis=-1, keepdims=True)
    return shifted - jnp.log1p(others)


def _complement(p: jax.Array) -> jax.Array:
    """Return `1 - p`, but not below 0."""
    return jnp.where(p > 1, 0, 1 - p)  # the selection also keeps the compiler from folding an epsilon into the 1


def _log_near_one(log_q: jax.Array, complement: jax.Array) -> jax.Array:
    """Return `log_q`, but for q near 1 take it from `complement = 1 - q`, which has digits that q has lost."""
    is_near = complement < 0.5
    return jnp.where(is_near, jnp.log1p(-jnp.where(is_near, complement, 0)), log_q)


def _check_class_weights(name: str, value: Any) -> tuple[float, ...]:
    """Require a row of known, finite weights, of which none is negative and at least one is positive."""
    weights = None if isinstance(value, Mapping) else as_host_array(value)
    if weights is None or weights.ndim != 1 or np.iscomplexobj(weights):
        raise ArgumentError(
            f"expects one real number for each class in `{name}`, but got {describe(value)}. "
            "Pass a list in the order of the labels, such as [1.0, 5.0]."
        )
    if not is_concrete(weights):
        raise ArgumentError(f"expects known numbers for `{name}`, but got traced ones. Make the loss outside jit.")
    weights = np.asarray(weights, np.float64)
    fix = "Give a class that has no samples the weight 0."
    check_values(weights, lambda w: (w >= 0) & (w < np.inf), f"finite `{name}` that are not negative", fix)
    if not weights.any():
        raise ArgumentError(f"expects a positive number among the `{name}`, but got none. Let some class count.")
    return tuple(weights.tolist())


class CrossEntropyLoss(_OverClasses):
    """The cross-entropy `-sum(t * log(p))` over the last axis.

    The target is probabilities in the prediction's shape, or labels from 0 with one axis fewer.

    Args:
        logits: True if the model gives raw scores, which is the more stable way, and False if it ends with softmax.
        label_smoothing: Trains towards `t * (1 - s) + s / classes`.
        weights: One weight w for each class, which makes the terms `-sum(w * t * log(p))`. Their mean is a weighted
            one: it divides by the sum of `w * t` before smoothing, which for labels is the sum of their weights. It is
            0 if that sum is 0.
        epsilon: Added to probabilities before the logarithm. By default nothing is added, and a probability of 0
            counts as the smallest normal number.

    Examples:
        >>> loss = lux.CrossEntropyLoss(logits=False, weights=[1, 3])
        >>> round(float(loss([[1.0, 0.0], [0.5, 0.5]], [0, 1]) / np.log(2)), 4)
        0.75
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
        weights = np.asarray(self.weights)
        if len(weights) != t.shape[-1]:
            raise ShapeError(
                f"expects {t.shape[-1]} `weights` for a prediction of shape {t.shape}, but got {len(weights)}. "
                "Pass one weight for each class, and put the classes on the last axis."
            )
        if self.reduction == "mean":  # it depends only on the ratios, which every dtype can hold
            weights = weights / weights.max()
        return t * jnp.asarray(weights, t.dtype).reshape((1,) * (t.ndim - 1) + (-1,))

    def _lux_result(self, operands: Operands) -> jax.Array:
        if self.weights is None or self.reduction != "mean":
            return super()._lux_result(operands)
        terms, shares = self._terms(operands.p, operands.t), self._lux_weighted(operands.t)
        if operands.mask is not None:
            terms, shares = where(operands.mask, terms), where(operands.mask, shares)
        total = shares.sum()
        return terms.sum() / jnp.where(total == 0, jnp.inf, total)


class BinaryCrossEntropyLoss(_OfProbabilities):
    """The cross-entropy of two classes, `-t * log(p) - (1 - t) * log(1 - p)`, for targets from 0 to 1.

    Args:
        logits: True if the model gives raw scores, which is the more stable way, and False if it ends with sigmoid.
        label_smoothing: Trains towards `t * (1 - s) + s / 2`.
        epsilon: Added to probabilities before the logarithm. By default nothing is added, and a probability of 0
            counts as the smallest normal number.
    """

    _: KW_ONLY
    logits: bool = checked(check_flag)
    label_smoothing: float = checked(check_number, default=0.0, interval="[0, 1]")

    def _lux_takes_logits(self) -> bool:
        return self.logits

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        # The weight of the second class is smoothed by itself, since `1 - t` would lose the digits of a small one.
        yes, no = _smoothed(t, self.label_smoothing, 2), _smoothed(1 - t, self.label_smoothing, 2)
        if self.logits:
            log_yes, log_no = jax.nn.log_sigmoid(p), jax.nn.log_sigmoid(-p)
        else:
            log_yes, log_no = self._log(p), _log_near_one(self._log(_complement(p)), p - (self.epsilon or 0))
        return -weighted(yes, log_yes) - weighted(no, log_no)


class KLDivergenceLoss(_OverClasses):
    """The Kullback-Leibler divergence `sum(t * log(t / p))` over the last axis, for probabilities p.

    As in Lux.jl, `label_smoothing` changes only the t that multiplies `log(p)`.
    """

    label_smoothing: float = checked(check_number, default=0.0, interval="[0, 1]")

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        log_p, epsilon = self._log(p), self.epsilon or 0
        positive_t = jnp.where(t == 0, 1, t)
        ratio = log_ratio(log_p - jnp.log(positive_t), p - positive_t + epsilon, jnp.minimum(p + epsilon, positive_t))
        divergence = _cross_entropy(ratio, t)
        if not self.label_smoothing:
            return divergence
        return divergence + _cross_entropy(log_p, self.label_smoothing * (1 / p.shape[-1] - t))


def _focus(complement: jax.Array, gamma: float) -> jax.Array:
    """Return `complement ** gamma`. An epsilon can make the base negative, where a fractional power would be NaN."""
    is_sure = complement <= 0
    return jnp.where(is_sure, 0.0**gamma, jnp.where(is_sure, 1, complement) ** gamma)


class FocalLoss(_OverClasses):
    """The focal loss of Lin et al. (2017), `-sum(t * (1 - p)^gamma * log(p))` over the last axis.

    The prediction is probabilities. The target is probabilities too, or labels with one axis fewer.
    """

    gamma: float = checked(check_number, default=2.0, interval="[0, inf)")

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        focus = _focus(_complement(p) - (self.epsilon or 0), self.gamma)
        return _cross_entropy(focus * self._log(p), t)


class BinaryFocalLoss(_OfProbabilities):
    """The focal loss for two classes, `-(1 - q)^gamma * log(q)`, where q is the probability given to the target."""

    gamma: float = checked(check_number, default=2.0, interval="[0, inf)")

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        epsilon = self.epsilon or 0
        yes, no = p + epsilon, _complement(p) - epsilon
        q, complement = t * yes + (1 - t) * no, t * no + (1 - t) * yes
        # A saturated sigmoid must not give NaN.
        if self.epsilon is None:
            log_q = self._log(q)
        else:
            log_q, complement = jnp.log(jnp.where(q <= 0, epsilon, q)), jnp.where(q <= 0, 1 - epsilon, complement)
        return -_focus(complement, self.gamma) * _log_near_one(log_q, complement)


class HingeLoss(Formula):
    """The hinge loss `max(0, 1 - p * t)`, for targets of -1 and 1."""

    _filler = 1

    def _lux_checked(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        p, t = super()._lux_checked(p, t, dtype)
        valid = check_values(t, lambda t: t * t == 1, "targets of -1 and 1", "Turn 0 and 1 into them with `2 * t - 1`.")
        return p, poison(t, valid)

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return jnp.maximum(0, 1 - p * t)


class SquaredHingeLoss(HingeLoss, OfSquares):
    """The squared hinge loss `max(0, 1 - p * t)²`, for targets of -1 and 1."""

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return self._lux_roots(p, t) ** 2

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        return super()._terms(p, t)


class SiameseContrastiveLoss(OfSquares):
    """The contrastive loss of Hadsell et al. (2006), `(1 - t) * p² + t * max(0, margin - p)²`.

    p is the distance between two embeddings, and t is 1 for a pair that should be apart and 0 for one that should not.
    """

    margin: float = checked(check_number, default=1.0, interval="[0, inf)")

    def _lux_checked(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        p, t = super()._lux_checked(p, t, dtype)
        return p, _fractions(t, dtype)

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        distance = jnp.where((t == 1) & jnp.isinf(p), 0, p)
        # The weight comes first: a pair that should be apart costs nothing, even if the square would overflow.
        return (1 - t) * distance * distance + t * jnp.maximum(0, self.margin - p) ** 2

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        together, apart = weighted(jnp.sqrt(_complement(t)), p), jnp.sqrt(t) * jnp.maximum(0, self.margin - p)
        return jnp.hypot(jnp.abs(together), jnp.abs(apart))


class DiceCoeffLoss(Formula):
    """Each sample's `1 - (2 * sum(p * t) + smooth) / (sum(p²) + sum(t²) + smooth)` (Milletari et al., 2016).

    The sums run over all axes but the first. An array with one axis is one sample.
    """

    smooth: float = checked(check_number, default=1.0, interval="[0, inf)")

    _one_term_a_sample = True

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        gain = gain_of_each_sample(jnp.maximum(jnp.abs(p), jnp.abs(t)), least=math.sqrt(self.smooth))
        p, t = p * gain, t * gain
        # The denominator is the sum of these two parts, since p² + t² = (p - t)² + 2 p t.
        mismatch = refined(sum_each_sample((p - t) ** 2), norm_of_each_sample(jax.lax.stop_gradient(p - t)) ** 2)
        overlap = 2 * sum_each_sample(p * t) + (math.sqrt(self.smooth) * gain.reshape(mismatch.shape)) ** 2
        total = mismatch + overlap
        # Both forms are equal. The one with the smaller quotient has no cancellation, in its value or its gradient.
        return jnp.where(mismatch < overlap, mismatch / total, 1 - overlap / total)
