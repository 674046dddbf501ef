"""What every loss shares: its checks, its masks and its reduction."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.host import converted
from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.settings import check_choice, check_number
from luxpy.core.dtypes import is_half, widened
from luxpy.core.errors import LuxError, ShapeError, StructureError, naming
from luxpy.core.inputs import as_input
from luxpy.core.padded import Padded, common_mask, is_stepwise, where
from luxpy.core.trees import describe
from luxpy.core.value import Value, checked
from luxpy.kernels.ranges import gain_for
from luxpy.losses.arithmetic import is_zero, refined, refined_outside_training

Reduction: TypeAlias = Literal["mean", "sum", "none"]


# The slope of the logarithm at 0 is infinite. This one points the same way, and float16 can hold it.
_SLOPE_AT_ZERO = 1024.0


class Loss(Value):
    """A function `loss(prediction, target)`, which trains a model on batches `(x, target)`.

    `Loss(f)` makes one from your own function of those two. If `f` gives an array of terms, `reduction` turns them
    into their `"mean"` or `"sum"`, or with `"none"` leaves them.

    No loss broadcasts a prediction against a target. Either may be a `Padded`, whose masked entries then do not count.
    For that, mark your own function with `lux.stepwise`. It gets the mask's axes as `(batch, steps)`, and gives terms
    for each step. A function with no mark gets the `Padded` itself.

    Examples:
        >>> quartic = lux.Loss(lambda prediction, target: (prediction - target) ** 4)
        >>> float(quartic(jnp.array([1.0, 3.0]), jnp.array([1.0, 1.0])))
        8.0
    """

    _: KW_ONLY
    reduction: Reduction = checked(check_choice, default="mean", choices=("mean", "sum", "none"))

    def __init__(self, f: Callable[[Any, Any], Any], *, reduction: Reduction = "mean") -> None:
        if not callable(f) or isinstance(f, type):
            raise StructureError(f"expects a function of (prediction, target), but got {describe(f)}. Pass one.")
        self.f, self.reduction = f, reduction
        self.__post_init__()

    def __call__(self, prediction: Any, target: Any) -> jax.Array:
        with naming(type(self).__name__):
            return self._lux_value(prediction, target)

    def _lux_value(self, prediction: Any, target: Any) -> jax.Array:
        return _reduced(*self._lux_evaluate(prediction, target), self.reduction)

    def _lux_evaluate(self, prediction: Any, target: Any) -> tuple[jax.Array, jax.Array | None]:
        """Return the terms, and the mask over their leading axes of those that count."""
        prediction, target = as_input(prediction), as_input(target)
        is_masked = isinstance(prediction, Padded) or isinstance(target, Padded)
        if is_masked and is_stepwise(self.f):
            return _masked_terms(self.f, *_unpacked(prediction, target))
        _refuse_a_slip(prediction, target)
        try:
            terms = self.f(prediction, target)
        except (TypeError, AttributeError) as error:
            if not is_masked or isinstance(error, LuxError):
                raise
            raise StructureError(
                f"expects a function that takes a Padded, but it raised: {error}. If it treats each step or pixel "
                "alone, write `lux.Loss(lux.stepwise(f))`. Otherwise read `.values` and `.mask` in it."
            ) from error
        return as_array(terms, "an array from its function"), None


def _refuse_a_slip(p: Any, t: Any) -> None:
    """A user's function may want a target of another shape, such as labels. But axes of length 1 are always a slip."""
    if isinstance(p, jax.Array) and isinstance(t, jax.Array) and t.ndim and _squeezed(p.shape) == _squeezed(t.shape):
        check_same_shape(p, t)


def _unpacked(prediction: Any, target: Any) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Return the prediction and the target as arrays, and the mask over their leading axes if either has one."""
    masks = [side.mask for side in (prediction, target) if isinstance(side, Padded)]
    p, t = (
        side.values if isinstance(side, Padded) else as_array(side, f"an array as the {name}")
        for name, side in (("prediction", prediction), ("target", target))
    )
    if p.size == 0:
        raise ShapeError(f"expects at least one sample, but got a prediction of shape {p.shape}. Skip empty batches.")
    if not masks:
        return p, t, None
    axes = max(mask.ndim for mask in masks)
    return p, t if p.shape[:axes] == t.shape[:axes] else _shaped_like(p, t), common_mask(masks)


def _masked_terms(f: Callable[..., Any], p: jax.Array, t: jax.Array, mask: Any) -> tuple[jax.Array, jax.Array]:
    """Return the terms of a `stepwise` function, which takes each sample's entries under the mask as its steps."""
    _refuse_a_slip(p, t)
    steps = mask.reshape(len(mask), -1)
    terms = f(*(Padded(side.reshape(steps.shape + side.shape[mask.ndim :]), mask=steps) for side in (p, t)))
    terms = as_array(terms.values if isinstance(terms, Padded) else terms, "an array from its function")
    # Half precision cannot count the pixels of an image.
    return widened(terms).reshape(mask.shape + terms.shape[2:]), mask


def _reduced(terms: jax.Array, mask: jax.Array | None, reduction: Reduction) -> jax.Array:
    if mask is not None:
        terms = where(mask, terms)
    if reduction == "none":
        return terms
    if reduction == "sum":
        return terms.sum()
    if mask is None:
        return terms.mean()
    terms_a_step = math.prod(terms.shape[mask.ndim :])
    return terms.sum() / (jnp.maximum(mask.sum(), 1).astype(terms.dtype) * terms_a_step)


class Operands(NamedTuple):
    """A checked prediction and target, of one shape and in float32 at least."""

    p: jax.Array
    t: jax.Array
    mask: jax.Array | None  # over the leading axes of the terms
    dtype: np.dtype  # of the result


class Formula(Loss):
    """A built-in loss. It computes in float32 at least, and rounds only its result to the dtype of the inputs."""

    _: KW_ONLY
    reduction: Reduction = "mean"

    _one_term_a_sample: ClassVar[bool] = False
    _lux_sums_over_classes: ClassVar[bool] = False
    _filler: ClassVar[int] = 0  # a valid target, to stand in masked places

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _lux_checked(self, p: jax.Array, t: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        """Return the two in the prediction's shape and dtype. They were given with the rounding errors of `dtype`."""
        return p, converted(_shaped_like(p, t), p.dtype)

    def _lux_result(self, operands: Operands) -> jax.Array:
        return _reduced(self._terms(operands.p, operands.t), operands.mask, self.reduction)

    def _lux_value(self, prediction: Any, target: Any) -> jax.Array:
        p, t, mask, dtype = self._lux_operands(prediction, target)
        # Outside a transform, one compiled call is quicker than the many small operations of a careful formula.
        compute = _compiled_result if is_concrete(p) and is_concrete(t) else _rounded_result
        return compute(self, p, t, mask, dtype)

    def _lux_operands(self, prediction: Any, target: Any) -> Operands:
        p, t, mask = _unpacked(prediction, target)
        if mask is not None:
            p, t, mask = self._lux_masked(p, t, mask)
        dtype = jnp.result_type(p, t, 0.0)
        p, t = self._lux_checked(p.astype(jnp.promote_types(dtype, jnp.float32)), t, dtype)
        return Operands(p, t, mask, dtype)

    def _lux_masked(self, p: jax.Array, t: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the two with harmless numbers in the masked places, and the mask of the terms."""
        if self._lux_sums_over_classes and mask.ndim == p.ndim:
            raise ShapeError(
                f"expects a mask without the axis of classes, {p.shape[:-1]}, but got {mask.shape}. "
                "Mask whole rows. To rule out a class, set its logit to -inf."
            )
        p, t = where(mask, p), where(mask, t, self._filler)
        if not self._one_term_a_sample:
            return p, t, mask
        # A sample with no real entry does not count. Ones keep its term and its gradient finite until it is left out.
        has_entries = mask.any() if p.ndim == 1 else mask.any(axis=tuple(range(1, mask.ndim)))
        return where(has_entries, p, 1), where(has_entries, t, 1), has_entries


def _rounded_result(loss: Formula, p: jax.Array, t: jax.Array, mask: jax.Array | None, dtype: np.dtype) -> jax.Array:
    result = loss._lux_result(Operands(p, t, mask, dtype))
    return result.astype(dtype) if is_half(dtype) else result


_compiled_result = jax.jit(_rounded_result, static_argnames=("loss", "dtype"))


class OfSquares(Formula):
    """A loss whose terms are squares, which can leave the range of float32 although their mean or sum does not."""

    def _lux_roots(self, p: jax.Array, t: jax.Array) -> jax.Array:
        """Return numbers whose squares are the terms, without squaring anything."""
        raise NotImplementedError

    def _lux_result(self, operands: Operands) -> jax.Array:
        plain = super()._lux_result(operands)
        if self.reduction == "none":
            return plain
        p, t = jax.lax.stop_gradient((operands.p, operands.t))
        exact = _reduced_squares(self._lux_roots(p, t), operands.mask, jax.lax.stop_gradient(plain), self.reduction)
        if self.reduction == "mean" and not is_half(operands.dtype):
            # The plain mean is infinite, or off by less than the smallest normal number. Its gradient is right.
            return refined_outside_training(plain, exact)
        return refined(plain, exact)


@functools.partial(jax.jit, static_argnums=3)
def _reduced_squares(roots: jax.Array, mask: jax.Array | None, plain: jax.Array, reduction: Reduction) -> jax.Array:
    """Return the `plain` reduction of the squares if it is far from both ends of the range, or else a scaled one."""
    roots = roots if mask is None else where(mask, roots)
    gain = gain_for(jnp.abs(roots).max())
    scaled = (jnp.sqrt(_reduced((roots * gain) ** 2, mask, reduction)) / gain) ** 2
    is_near_an_end = (plain < math.sqrt(jnp.finfo(plain.dtype).tiny)) | jnp.isinf(plain)
    return jnp.where(is_near_an_end, scaled, plain)


class WithEpsilon(Formula):
    """A loss that takes logarithms. It adds `epsilon` to their arguments or, without one, guards only against 0."""

    _: KW_ONLY
    epsilon: float | None = checked(check_number, default=None, interval="[0, inf)")

    def _log(self, x: jax.Array) -> jax.Array:
        if self.epsilon is not None:
            return jnp.log(x + self.epsilon)
        # A zero counts as the smallest normal number, so that no better prediction has a larger loss.
        at_zero = math.log(jnp.finfo(x.dtype).tiny) + _SLOPE_AT_ZERO * (x - jax.lax.stop_gradient(x))
        zero = is_zero(x)
        return jnp.where(zero, at_zero, jnp.log(jnp.where(zero, 1, x)))


def _shaped_like(p: jax.Array, t: jax.Array) -> jax.Array:
    if t.ndim == 0 and t.weak_type:  # a plain number, as in MSELoss()(residual, 0)
        return jnp.broadcast_to(t, p.shape)
    check_same_shape(p, t)
    return t


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def check_same_shape(p: jax.Array, t: jax.Array) -> None:
    """Require a prediction and a target of one shape."""
    if p.shape == t.shape:
        return
    if p.shape == (*t.shape, 1):
        fix = "Use `target[..., None]`, or drop the prediction's last axis."
    elif t.shape == (*p.shape, 1):
        fix = "Use `target[..., 0]`."
    else:
        fix = "Match the model's last layer to the target."
        if t.ndim and p.shape[1:] == t.shape:
            fix += " If axis 0 has the members of an ensemble, train with `ensemble.each(loss)`."
    raise ShapeError(
        f"expects a prediction and a target of one shape, but got {p.shape} and {t.shape}, which it will not "
        f"broadcast. {fix}"
    )
