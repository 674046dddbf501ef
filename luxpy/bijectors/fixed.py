"""Bijectors that have a closed form and no params."""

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
    """Check settings that are one finite number, or one per feature. Return each as a float or a tuple of floats."""
    constants: list[PerFeature] = []
    for name, value in given.items():
        if not all(map(is_concrete, jax.tree.leaves(value))):
            raise ArgumentError(
                f"expects a constant for `{name}`, but got a traced array. To train or vary this value, "
                "write a subclass of Bijector that has it in its params."
            )
        array = as_host_array(value)
        if array.ndim > 1 or array.size == 0:
            raise ArgumentError(
                f"expects one number for `{name}`, or one per feature, but got shape {array.shape}. "
                "Pass a number or a flat sequence."
            )
        numbers = tuple(check_number(name, entry) for entry in array.ravel().tolist())
        constants.append(numbers if len(numbers) > 1 else numbers[0])
    lengths = [len(constant) for constant in constants if isinstance(constant, tuple)]
    if len(set(lengths)) > 1:
        names = " and ".join(f"`{name}`" for name in given)
        raise ArgumentError(
            f"expects {names} to have the same length, but got {lengths}. Pass one number per feature for both."
        )
    return constants


def _broadcast_like(x: jax.Array, *constants: Any) -> list[jax.Array]:
    """Return the constants as arrays with the dtype and shape of `x`, after checking the number of features."""
    for constant in constants:
        if np.ndim(constant) > 0:
            with_features(x, len(constant))
    return [jnp.broadcast_to(jnp.asarray(constant, x.dtype), x.shape) for constant in constants]


def _within(x: jax.Array, low: Any, high: Any, log_slopes: jax.Array) -> jax.Array:
    """Return `log_slopes`, with -inf where `x` is outside the open interval `(low, high)`. NaN in `x` is kept."""
    return jnp.where((x <= low) | (x >= high), -jnp.inf, log_slopes)


class _Diagonal(Bijector):
    """A bijector with a diagonal Jacobian. `_forward` and `_inverse` return the values and `log |dy/dx|` per entry."""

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
    """The bijector `y = x`. Use it in `Stacked` for the features that should not change.

    - Input: an array `(..., features)`.
    - Output: an array of the same shape.
    - Params: none.
    - State: none.

    Examples:
        >>> b = lux.bijectors.Identity()
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(b, [1.0, 2.0])
        >>> y.tolist(), logdet.tolist()
        ([1.0, 2.0], 0.0)
    """

    def _forward(self, x: jax.Array) -> Pair:
        return x, jnp.zeros_like(x)

    _inverse = _forward


class Exp(_Diagonal):
    """The bijector `y = exp(x)`, from the real numbers to the positive numbers.

    - Input: an array `(..., features)`.
    - Output: an array of the same shape.
    - Params: none.
    - State: none.

    Examples:
        >>> b = lux.bijectors.Exp()
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(b, [0.0, 1.0])
        >>> [round(value, 3) for value in y.tolist()], logdet.tolist()
        ([1.0, 2.718], 1.0)
    """

    _forward = staticmethod(_exp)
    _inverse = staticmethod(_log)


class Log(_Diagonal):
    """The bijector `y = log(x)`, from the positive numbers to the real numbers.

    - Input: an array `(..., features)`. The log-determinant is -inf for a sample with an entry that is not positive.
    - Output: an array of the same shape.
    - Params: none.
    - State: none.

    Examples:
        >>> b = lux.bijectors.Log()
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(b, [[2.0], [-1.0]])
        >>> [round(value, 3) for value in logdet.tolist()]
        [-0.693, -inf]
    """

    _forward = staticmethod(_log)
    _inverse = staticmethod(_exp)


class Softplus(_Diagonal):
    """The bijector `y = log(1 + exp(x))`, from the real numbers to the positive numbers.

    - Input: an array `(..., features)`.
    - Output: an array of the same shape.
    - Params: none.
    - State: none.

    Examples:
        >>> b = lux.bijectors.Softplus()
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(b, [0.0, 20.0])
        >>> [round(value, 3) for value in y.tolist()]
        [0.693, 20.0]
    """

    def _forward(self, x: jax.Array) -> Pair:
        return softplus(x), log_sigmoid(x)

    def _inverse(self, y: jax.Array) -> Pair:
        # x = log(exp(y) - 1) = y + log(1 - exp(-y)), and the second form does not overflow.
        log_slopes = -jnp.log(-jnp.expm1(-y))
        return y - log_slopes, _within(y, 0, jnp.inf, log_slopes)


class Tanh(_Diagonal):
    """The bijector `y = tanh(x)`, from the real numbers to the interval `(-1, 1)`.

    - Input: an array `(..., features)`.
    - Output: an array of the same shape.
    - Params: none.
    - State: none.

    Examples:
        >>> b = lux.bijectors.Tanh()
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(b, [20.0])
        >>> round(float(y[0]), 3), round(float(logdet), 2)  # the log-determinant stays finite where y rounds to 1
        (1.0, -38.61)
    """

    def _forward(self, x: jax.Array) -> Pair:
        # tanh'(x) = 1 / cosh(x)**2. The usual form, 1 - tanh(x)**2, would round to 0 for large x.
        return jnp.tanh(x), -2 * logcosh(x)

    def _inverse(self, y: jax.Array) -> Pair:
        return jnp.arctanh(y), _within(y, -1, 1, -jnp.log1p(y) - jnp.log1p(-y))


class Sigmoid(_Diagonal):
    """The bijector `y = low + (high - low) * sigmoid(x)`, from the real numbers to the interval `(low, high)`.

    - Input: an array `(..., features)`.
    - Output: an array of the same shape.
    - Params: none.
    - State: none.

    Args:
        low: The lower bound, as one number for all features or one number per feature.
        high: The upper bound, in the same form. It must be greater than `low`.

    Examples:
        >>> b = lux.bijectors.Sigmoid(low=0, high=[1, 10])
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(b, [0.0, 0.0])
        >>> y.tolist()
        [0.5, 5.0]
    """

    low: PerFeature = 0.0
    high: PerFeature = 1.0

    def __post_init__(self) -> None:
        self.low, self.high = _check_constants(low=self.low, high=self.high)
        if not np.all(np.less(self.low, self.high)):
            raise ArgumentError(
                f"expects `low` below `high`, but got {self.low} and {self.high}. The order is Sigmoid(low, high)."
            )

    def _forward(self, x: jax.Array) -> Pair:
        low, high = _broadcast_like(x, self.low, self.high)
        width = high - low
        # y is computed from the nearer bound, so that it is accurate there and rounding cannot move it past the bound.
        y = jnp.where(x > 0, high - width * sigmoid(-x), low + width * sigmoid(x))
        # sigmoid'(x) = 1 / (4 cosh(x / 2)**2)
        return y, jnp.log(width) - math.log(4) - 2 * logcosh(x / 2)

    def _inverse(self, y: jax.Array) -> Pair:
        low, high = _broadcast_like(y, self.low, self.high)
        log_below, log_above = jnp.log(y - low), jnp.log(high - y)
        x = log_below - log_above
        log_slopes = jnp.log(high - low) - log_below - log_above
        return x, _within(y, low, high, log_slopes)


class Affine(_Diagonal):
    """The bijector `y = shift + scale * x`, with a constant shift and scale.

    - Input: an array `(..., features)`.
    - Output: an array of the same shape.
    - Params: none.
    - State: none.

    Args:
        shift: One number for all features, or one number per feature.
        scale: One number for all features, or one number per feature. A scale may be negative, but not 0.

    Examples:
        >>> b = lux.bijectors.Affine(shift=1, scale=[2, -3])
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(b, [1.0, 1.0])
        >>> y.tolist(), round(float(logdet), 3)  # log 6
        ([3.0, -2.0], 1.792)
    """

    shift: PerFeature = 0.0
    scale: PerFeature = 1.0

    def __post_init__(self) -> None:
        self.shift, self.scale = _check_constants(shift=self.shift, scale=self.scale)
        if not np.all(self.scale):
            raise ArgumentError(
                f"expects a nonzero `scale`, but got {self.scale}. A scale of 0 has no inverse. "
                "The order is Affine(shift, scale)."
            )

    def _forward(self, x: jax.Array) -> Pair:
        shift, scale = _broadcast_like(x, self.shift, self.scale)
        return shift + scale * x, jnp.log(jnp.abs(scale))

    def _inverse(self, y: jax.Array) -> Pair:
        shift, scale = _broadcast_like(y, self.shift, self.scale)
        return (y - shift) / scale, -jnp.log(jnp.abs(scale))


class Permute(Bijector):
    """The bijector `y = x[..., order]`, which reorders the features. Its log-determinant is 0.

    - Input: an array `(..., len(order))`.
    - Output: an array of the same shape.
    - Params: none.
    - State: none.

    Args:
        order: A permutation of `0, 1, ..., features - 1`.

    Examples:
        >>> b = lux.bijectors.Permute([2, 0, 1])
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(b, [10.0, 20.0, 30.0])
        >>> y.tolist()
        [30.0, 10.0, 20.0]
    """

    order: Sequence[int] | Any = checked(check_shape, least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.order or sorted(self.order) != list(range(len(self.order))):
            raise ArgumentError(
                f"expects an `order` that contains each feature's index once, but got {self.order}. Indices start at 0."
            )

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        return _reordered(x, np.array(self.order)), state

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        return _reordered(y, np.argsort(self.order)), state


def _reordered(x: jax.Array, order: np.ndarray) -> Pair:
    return with_features(x, len(order))[..., order], jnp.zeros(x.shape[:-1], x.dtype)
