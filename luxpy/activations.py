"""The activation functions. Each maps an array or a `Padded` to one of the same shape, but for `glu`."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.inputs import as_array, as_inexact
from luxpy.core.checks.settings import check_choice
from luxpy.core.errors import ArgumentError, ShapeError
from luxpy.core.layer import Layer
from luxpy.core.padded import Padded, stepwise
from luxpy.core.trees import describe

Activation: TypeAlias = Callable[[jax.Array], jax.Array]
ActivationLike: TypeAlias = Activation | str | None

F = TypeVar("F", bound=Callable[..., Any])

_elementwise = stepwise(scalar_steps=True)


def _along_features(f: F) -> F:
    """Let a function of `(x, axis)` take a `Padded`, as long as it stays within each step."""
    on_steps = stepwise(f)

    @functools.wraps(f)
    def call(x: Any, axis: Any = -1) -> Any:
        if isinstance(x, Padded) and (axis is None or np.any(np.mod(axis, x.values.ndim) < 2)):
            raise ShapeError(
                f"{f.__name__} expects an axis of features of the padded values {x.values.shape}, but got the axis "
                f"{axis}, which holds the batch or the time. Give the values an axis of features, and pass that one."
            )
        return on_steps(x, axis)

    return cast(F, call)


def identity(x: Any) -> Any:
    """Return x."""
    return x


@_elementwise
def relu(x: Any) -> jax.Array:
    """Return max(x, 0). The derivative at 0 is 0."""
    return jax.nn.relu(as_array(x))


@_elementwise
def relu6(x: Any) -> jax.Array:
    """Return x clipped to [0, 6]."""
    return jax.nn.relu6(as_array(x))


@_elementwise
def leaky_relu(x: Any, negative_slope: Any = 0.01) -> jax.Array:
    """Return x where it is positive, and `negative_slope * x` elsewhere."""
    return jax.nn.leaky_relu(as_array(x), negative_slope)


@_elementwise
def elu(x: Any, alpha: Any = 1.0) -> jax.Array:
    """Return x where it is positive, and `alpha * (exp(x) - 1)` elsewhere (Clevert et al., 2016)."""
    return jax.nn.elu(as_array(x), alpha)


@_elementwise
def celu(x: Any, alpha: Any = 1.0) -> jax.Array:
    """Return x where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere (Barron, 2017)."""
    return alpha * elu(as_array(x) / alpha)


SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@_elementwise
def selu(x: Any) -> jax.Array:
    """Return the scaled `elu` that keeps activations at mean 0 and variance 1 (Klambauer et al., 2017)."""
    return jax.nn.selu(as_array(x))


@_elementwise
def gelu(x: Any) -> jax.Array:
    """Return the tanh approximation of `gelu_erf` (Hendrycks and Gimpel, 2016)."""
    x = as_inexact(x)
    limit = jnp.full_like(x, 30)  # an array, since `jax.experimental.jet` cannot clip to a scalar
    near = jnp.clip(x, -limit, limit)  # the tanh is exactly 1 out there, and the cube would overflow float16
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (near + 0.044715 * near**3)))


@_elementwise
def gelu_erf(x: Any) -> jax.Array:
    """Return x times the standard normal distribution function of x."""
    return jax.nn.gelu(as_array(x), approximate=False)


@_elementwise
def sigmoid(x: Any) -> jax.Array:
    """Return 1 / (1 + exp(-x))."""
    return jax.nn.sigmoid(as_inexact(x))


@_elementwise
def log_sigmoid(x: Any) -> jax.Array:
    """Return log(sigmoid(x)), without underflow."""
    return jax.nn.log_sigmoid(as_array(x))


@_elementwise
def hard_sigmoid(x: Any) -> jax.Array:
    """Return (x + 3) / 6 clipped to [0, 1]."""
    return jax.nn.hard_sigmoid(as_array(x))


@_elementwise
def tanh(x: Any) -> jax.Array:
    """Return the hyperbolic tangent."""
    return jnp.tanh(as_array(x))


@_elementwise
def hard_tanh(x: Any) -> jax.Array:
    """Return x clipped to [-1, 1]."""
    return jax.nn.hard_tanh(as_array(x))


@_elementwise
def swish(x: Any) -> jax.Array:
    """Return x * sigmoid(x), also known as SiLU."""
    return jax.nn.silu(as_inexact(x))


@_elementwise
def hard_swish(x: Any) -> jax.Array:
    """Return x * hard_sigmoid(x)."""
    return jax.nn.hard_silu(as_inexact(x))


@_elementwise
def softplus(x: Any) -> jax.Array:
    """Return log(1 + exp(x)), without overflow."""
    return jax.nn.softplus(as_array(x))


@_elementwise
def softsign(x: Any) -> jax.Array:
    """Return x / (1 + |x|)."""
    return jax.nn.soft_sign(as_array(x))


@_elementwise
def softshrink(x: Any, threshold: Any = 0.5) -> jax.Array:
    """Return x moved towards 0 by `threshold`, and 0 where it is nearer than that."""
    x = as_array(x)
    return x - jnp.clip(x, -threshold, threshold)


@_elementwise
def tanhshrink(x: Any) -> jax.Array:
    """Return x - tanh(x)."""
    x = as_array(x)
    return x - jnp.tanh(x)


@_elementwise
def trelu(x: Any, threshold: Any = 1.0) -> jax.Array:
    """Return x where it is above `threshold`, and 0 elsewhere."""
    x = as_array(x)
    return jnp.where(x <= threshold, 0, x)  # this way round, NaN stays NaN


@_elementwise
def mish(x: Any) -> jax.Array:
    """Return x * tanh(softplus(x)) (Misra, 2019)."""
    return jax.nn.mish(as_array(x))


@_elementwise
def lisht(x: Any) -> jax.Array:
    """Return x * tanh(x) (Roy et al., 2019)."""
    x = as_array(x)
    return x * jnp.tanh(x)


@_elementwise
def logcosh(x: Any) -> jax.Array:
    """Return log(cosh(x)), without overflow, and without cancellation near 0."""
    x = as_inexact(x)
    is_small = jnp.abs(x) < 1
    small = jnp.log1p(2 * jnp.sinh(jnp.where(is_small, x, 0) / 2) ** 2)
    return jnp.where(is_small, small, jnp.logaddexp(x, -x) - math.log(2))


@_along_features
def softmax(x: Any, axis: int = -1) -> jax.Array:
    """Return exp(x), scaled to sum to 1 along `axis`."""
    return jax.nn.softmax(as_inexact(x), axis)


@_along_features
def log_softmax(x: Any, axis: int = -1) -> jax.Array:
    """Return log(softmax(x)), without underflow."""
    return jax.nn.log_softmax(as_inexact(x), axis)


@_along_features
def glu(x: Any, axis: int = -1) -> jax.Array:
    """Return the first half of `axis` times the sigmoid of the second (Dauphin et al., 2017)."""
    x = as_inexact(x)
    if x.ndim == 0 or x.shape[axis] % 2:
        raise ShapeError(
            f"glu expects an even size on axis {axis}, but got shape {x.shape}. Double the width before it."
        )
    return jax.nn.glu(x, axis)


BY_NAME: dict[str, Activation] = {
    f.__name__: f
    for f in (
        *(identity, relu, relu6, leaky_relu, elu, celu, selu, gelu, gelu_erf, sigmoid, log_sigmoid, hard_sigmoid),
        *(tanh, hard_tanh, swish, hard_swish, softplus, softsign, softshrink, tanhshrink, trelu, mish, lisht),
        *(logcosh, softmax, log_softmax, glu),
    )
}
_OURS_FOR_JAX = {id(getattr(jax.nn, name)): f for name, f in BY_NAME.items() if hasattr(jax.nn, name)} | {
    id(jax.nn.soft_sign): softsign,
    id(jax.lax.tanh): tanh,
    id(jax.lax.logistic): sigmoid,
}


def resolve(value: ActivationLike, name: str = "activation") -> Activation | None:
    """Return the one function that stands for all spellings of an activation, or None for the identity."""
    if isinstance(value, str):
        value = BY_NAME[check_choice(name, value, BY_NAME)]
    elif value is not None and (isinstance(value, type | Layer) or not callable(value)):
        raise ArgumentError(
            f"expects a function, a name or None for `{name}`, but got {describe(value)}. "
            "Pass one such as lux.relu, without calling it; a layer goes after this one in a Chain."
        )
    value = _OURS_FOR_JAX.get(id(value), value)
    return None if value is identity else value
