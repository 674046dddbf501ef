"""What every loss shares: its checks, its masks and its reduction."""

import functools
import operator
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal, TypeAlias

import jax
import jax.numpy as jnp

from luxpy.core.checks import check_choice, check_flag, check_number
from luxpy.core.errors import ShapeError, StructureError, naming
from luxpy.core.inputs import as_array, as_input
from luxpy.core.padded import Padded, where
from luxpy.core.trees import describe
from luxpy.core.value import Value

Reduction: TypeAlias = Literal["mean", "sum", "none"]

_SETTINGS = {"delta": "(0, inf)", "label_smoothing": "[0, 1]"} | dict.fromkeys(
    ("epsilon", "gamma", "margin", "smooth"), "[0, inf)"
)


class Loss(Value):
    """A function `loss(prediction, target)`, which trains a model on batches `(x, target)`.

    `Loss(f)` makes one from your own function of those two. If `f` gives an array of terms, `reduction` turns them
    into their `"mean"` or `"sum"`, or with `"none"` leaves them.

    No loss broadcasts a prediction against a target. For the built-in ones either may be a `Padded`, whose masked
    entries then do not count.

    Examples:
        >>> quartic = lux.Loss(lambda prediction, target: (prediction - target) ** 4)
        >>> float(quartic(jnp.array([1.0, 3.0]), jnp.array([1.0, 1.0])))
        8.0
    """

    _: KW_ONLY
    reduction: Reduction = "mean"

    def __init__(self, f: Callable[[Any, Any], Any], *, reduction: Reduction = "mean") -> None:
        if not callable(f) or isinstance(f, type):
            raise StructureError(f"expects a function of (prediction, target), but got {describe(f)}. Pass one.")
        self.f, self.reduction = f, reduction
        self.__post_init__()

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))

    def __call__(self, prediction: Any, target: Any) -> jax.Array:
        with naming(type(self).__name__):
            terms, mask = self._lux_evaluate(prediction, target)
        if mask is not None:
            terms = where(mask, terms)
        if self.reduction == "none":
            return terms
        if self.reduction == "sum":
            return terms.sum()
        if mask is None:
            return terms.mean()
        return terms.mean() * (mask.size / jnp.maximum(mask.sum(), 1)).astype(terms.dtype)

    def _lux_evaluate(self, prediction: Any, target: Any) -> tuple[jax.Array, jax.Array | None]:
        """Return the terms, and the mask over their leading axes of those that count."""
        prediction, target = as_input(prediction), as_input(target)
        are_arrays = isinstance(prediction, jax.Array) and isinstance(target, jax.Array)
        # Your function may want a target of another shape, such as labels. But axes of length 1 are always a slip.
        if are_arrays and target.ndim and _squeezed(prediction.shape) == _squeezed(target.shape):
            check_same_shape(prediction, target)
        return as_array(self.f(prediction, target), "an array from its function"), None


class Formula(Loss):
    """A built-in loss."""

    _: KW_ONLY
    reduction: Reduction = "mean"

    _one_term_a_sample: ClassVar[bool] = False
    _filler: ClassVar[int] = 0  # a valid target, to stand in masked places

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("logits", vars(self).get("logits", False))
        for name, interval in _SETTINGS.items():
            if vars(self).get(name) is not None:
                setattr(self, name, check_number(name, getattr(self, name), interval))

    def _terms(self, p: jax.Array, t: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _target(self, p: jax.Array, t: jax.Array) -> jax.Array:
        """Return the target in the prediction's shape."""
        if t.ndim == 0 and t.weak_type:  # a plain number, as in MSELoss()(residual, 0)
            return jnp.broadcast_to(t, p.shape)
        check_same_shape(p, t)
        return t

    def _lux_evaluate(self, prediction: Any, target: Any) -> tuple[jax.Array, jax.Array | None]:
        masks = [side.mask for side in (prediction, target) if isinstance(side, Padded)]
        p, t = (
            side.values if isinstance(side, Padded) else as_array(side, f"an array as the {name}")
            for name, side in (("prediction", prediction), ("target", target))
        )
        if p.size == 0:
            raise ShapeError(
                f"expects at least one sample, but got a prediction of shape {p.shape}. Skip empty batches."
            )
        mask = None
        if masks:
            t = t if p.shape[:2] == t.shape[:2] else Formula._target(self, p, t)
            mask = functools.reduce(operator.and_, masks)
            p, t = where(mask, p), where(mask, t, self._filler)
        dtype = jnp.result_type(p, t, 0.0)
        p = p.astype(dtype)
        terms = self._terms(p, self._target(p, t).astype(dtype))
        return terms, None if self._one_term_a_sample else mask


class WithEpsilon(Formula):
    """A loss that keeps its logarithms finite with `epsilon`, by default the dtype's machine epsilon."""

    _: KW_ONLY
    epsilon: float | None = None

    def _epsilon(self, like: jax.Array) -> float:
        return float(jnp.finfo(like.dtype).eps) if self.epsilon is None else self.epsilon

    def _log(self, x: jax.Array) -> jax.Array:
        return jnp.log(x + self._epsilon(x))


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
    raise ShapeError(
        f"expects a prediction and a target of one shape, but got {p.shape} and {t.shape}, which it will not "
        f"broadcast. {fix}"
    )


def sum_each_sample(terms: jax.Array) -> jax.Array:
    """Sum over all axes but the batch. An array with one axis is one sample."""
    return terms.sum(axis=tuple(range(1, terms.ndim)) or None)
