"""Bijectors with closed forms and nothing to train."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.activations import log_sigmoid, logcosh, sigmoid, softplus
from luxpy.backend.leaves import is_concrete
from luxpy.bijectors.base import Bijector, Pair, Result
from luxpy.core.checks.inputs import with_features
from luxpy.core.checks.settings import check_number, check_shape
from luxpy.core.errors import ArgumentError
from luxpy.core.inputs import as_host_array
from luxpy.core.trees import Tree
from luxpy.core.value import checked

PerFeature: TypeAlias = float | Sequence[float] | Any  # or an array


def _check_constants(**given: Any) -> list[PerFeature]:
    """Require finite numbers, each one for all features or one a feature, and return them as floats and tuples."""
    constants: list[PerFeature] = []
    for name, value in given.items():
        if not all(map(is_concrete, jax.tree.leaves(value))):
            raise ArgumentError(
                f"expects a constant for `{name}`, but got a traced array. What should vary or train belongs in the "
                "params of a Bijector subclass."
            )
        array = as_host_array(value)
        if array.ndim > 1 or array.size == 0:
            raise ArgumentError(
                f"expects one number for `{name}`, or one a feature, but got shape {array.shape}. Give a flat sequence."
            )
        numbers = tuple(check_number(name, entry) for entry in array.ravel().tolist())
        constants.append(numbers if len(numbers) > 1 else numbers[0])
    if len(set(lengths := [len(entry) for entry in constants if isinstance(entry, tuple)])) > 1:
        raise ArgumentError(
            f"expects `{'` and `'.join(given)}` of one length, but got {lengths}. Give each one number a feature."
        )
    return constants


def _beside(x: jax.Array, *constants: Any) -> list[jax.Array]:
    """Return constants as arrays of the dtype and shape of `x`."""
    for constant in filter(np.ndim, constants):
        with_features(x, len(constant))
    return [jnp.broadcast_to(jnp.asarray(constant, x.dtype), x.shape) for constant in constants]


def _within(x: jax.Array, low: Any, high: Any, log_slopes: jax.Array) -> jax.Array:
    """Return the log slopes of a map from the open interval `(low, high)`, with -inf outside it. NaN stays NaN."""
    return jnp.where((x <= low) | (x >= high), -jnp.inf, log_slopes)


class _Diagonal(Bijector):
    """A map of each feature alone. `_forward` and `_inverse` give the values and the logarithms of |slope|."""

    def _forward(self, x: jax.Array, /) -> Pair:
        raise NotImplementedError

    def _inverse(self, y: jax.Array, /) -> Pair:
        raise NotImplementedError

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        y, log_slopes = self._forward(x)
        return (y, log_slopes.sum(-1)), state

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        x, log_slopes = self._inverse(y)
        return (x, log_slopes.sum(-1)), state


def _exp(x: jax.Array) -> Pair:
    return jnp.exp(x), x


def _log(x: jax.Array) -> Pair:
    y = jnp.log(x)
    return y, _within(x, 0, jnp.inf, -y)


class Identity(_Diagonal):
    """The bijector `y = x`. No params and no state."""

    def _forward(self, x: jax.Array) -> Pair:
        return x, jnp.zeros_like(x)

    _inverse = _forward


class Exp(_Diagonal):
    """The bijector `y = exp(x)`, onto the positive numbers. No params and no state."""

    _forward, _inverse = staticmethod(_exp), staticmethod(_log)


class Log(_Diagonal):
    """The bijector `y = log(x)`, from the positive numbers. No params and no state."""

    _forward, _inverse = staticmethod(_log), staticmethod(_exp)


class Softplus(_Diagonal):
    """The bijector `y = log(1 + exp(x))`, onto the positive numbers. No params and no state."""

    def _forward(self, x: jax.Array) -> Pair:
        return softplus(x), log_sigmoid(x)

    def _inverse(self, y: jax.Array) -> Pair:
        log_slopes = -jnp.log(-jnp.expm1(-y))
        return y - log_slopes, _within(y, 0, jnp.inf, log_slopes)


class Tanh(_Diagonal):
    """The bijector `y = tanh(x)`, onto (-1, 1). No params and no state."""

    def _forward(self, x: jax.Array) -> Pair:
        return jnp.tanh(x), -2 * logcosh(x)

    def _inverse(self, y: jax.Array) -> Pair:
        return jnp.arctanh(y), _within(y, -1, 1, -jnp.log1p(y) - jnp.log1p(-y))


class Sigmoid(_Diagonal):
    """The bijector `y = low + (high - low) * sigmoid(x)`, onto `(low, high)`. No params and no state.

    Each bound is one number for all features, or one a feature.
    """

    low: PerFeature = 0.0
    high: PerFeature = 1.0

    def __post_init__(self) -> None:
        self.low, self.high = _check_constants(low=self.low, high=self.high)
        if not np.all(np.less(self.low, self.high)):
            raise ArgumentError(f"expects `low` below `high`, but got {self.low} and {self.high}. Widen the interval.")

    def _forward(self, x: jax.Array) -> Pair:
        low, high = _beside(x, self.low, self.high)
        width = high - low
        # Measured from the nearer bound, y keeps its precision there and cannot be rounded past it.
        y = jnp.where(x > 0, high - width * sigmoid(-x), low + width * sigmoid(x))
        return y, jnp.log(width) - math.log(4) - 2 * logcosh(x / 2)

    def _inverse(self, y: jax.Array) -> Pair:
        low, high = _beside(y, self.low, self.high)
        below, above = jnp.log(y - low), jnp.log(high - y)
        return below - above, _within(y, low, high, jnp.log(high - low) - below - above)


class Affine(_Diagonal):
    """The bijector `y = shift + scale * x`. No params and no state: both are constants.

    Each is one number for all features, or one a feature. A scale may be negative, but not 0.
    """

    shift: PerFeature = 0.0
    scale: PerFeature = 1.0

    def __post_init__(self) -> None:
        self.shift, self.scale = _check_constants(shift=self.shift, scale=self.scale)
        if not np.all(self.scale):
            raise ArgumentError(
                f"expects a `scale` with no 0, which has no inverse, but got {self.scale}. "
                "The order is Affine(shift, scale)."
            )

    def _forward(self, x: jax.Array) -> Pair:
        shift, scale = _beside(x, self.shift, self.scale)
        return shift + scale * x, jnp.log(jnp.abs(scale))

    def _inverse(self, y: jax.Array) -> Pair:
        shift, scale = _beside(y, self.shift, self.scale)
        return (y - shift) / scale, -jnp.log(jnp.abs(scale))


class Permute(Bijector):
    """The bijector `y = x[..., order]`, where `order` has each feature's index once. No params and no state."""

    order: Sequence[int] | Any = checked(check_shape, least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.order or sorted(self.order) != list(range(len(self.order))):
            raise ArgumentError(
                f"expects an `order` with each feature's index once, but got {self.order}. Indices start at 0."
            )

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        return _reordered(x, np.array(self.order)), state

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        return _reordered(y, np.argsort(self.order)), state


def _reordered(x: jax.Array, order: np.ndarray) -> Pair:
    return with_features(x, len(order))[..., order], jnp.zeros(x.shape[:-1], x.dtype)
