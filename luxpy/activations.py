"""The activation functions.

Each function takes an array or a `Padded`, and returns the same kind of object. The shape does not change, except in
`glu`, which halves one axis.
"""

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
    """Let a function `f(x, axis)` accept a `Padded`, provided that `axis` is neither the batch nor the time axis."""
    on_steps = stepwise(f)

    @functools.wraps(f)
    def call(x: Any, axis: Any = -1) -> Any:
        if isinstance(x, Padded):
            includes_batch_or_time = axis is None or np.any(np.mod(axis, x.values.ndim) < 2)
            if includes_batch_or_time:
                raise ShapeError(
                    f"{f.__name__} expects a feature axis of the padded values, whose shape is {x.values.shape}, but "
                    f"got axis={axis}, which holds the batch or the time. Pass an axis after the first two. If the "
                    "values have only two axes, add a feature axis first."
                )
        return on_steps(x, axis)

    return cast(F, call)


def identity(x: Any) -> Any:
    """The identity function. As a layer's activation, it is the same as `None`.

    Args:
        x: Any object.

    Returns:
        `x` itself.

    Examples:
        >>> lux.identity(jnp.array([-1.0, 2.0])).tolist()
        [-1.0, 2.0]
    """
    return x


@_elementwise
def relu(x: Any) -> jax.Array:
    """The rectified linear unit `max(x, 0)`. Its derivative at 0 is taken to be 0.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> lux.relu(jnp.array([-1.0, 0.0, 2.0])).tolist()
        [0.0, 0.0, 2.0]
    """
    return jax.nn.relu(as_array(x))


@_elementwise
def relu6(x: Any) -> jax.Array:
    """The rectified linear unit with an upper limit, `min(max(x, 0), 6)`.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> lux.relu6(jnp.array([-1.0, 2.0, 8.0])).tolist()
        [0.0, 2.0, 6.0]
    """
    return jax.nn.relu6(as_array(x))


@_elementwise
def leaky_relu(x: Any, negative_slope: Any = 0.01) -> jax.Array:
    """The leaky rectified linear unit: `x` for `x >= 0`, and `negative_slope * x` otherwise.

    Args:
        x: An array of any shape, or a `Padded`.
        negative_slope: The slope for negative inputs. To set it in a layer, pass
            `functools.partial(lux.leaky_relu, negative_slope=0.2)` as the activation.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> lux.leaky_relu(jnp.array([-2.0, 0.0, 2.0]), negative_slope=0.25).tolist()
        [-0.5, 0.0, 2.0]
    """
    return jax.nn.leaky_relu(as_array(x), negative_slope)


@_elementwise
def elu(x: Any, alpha: Any = 1.0) -> jax.Array:
    """The exponential linear unit: `x` for `x > 0`, and `alpha * (exp(x) - 1)` otherwise (Clevert et al., 2016).

    Args:
        x: An array of any shape, or a `Padded`.
        alpha: The output tends to `-alpha` for large negative inputs.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.elu(-1.0)), 4)
        -0.6321
    """
    return jax.nn.elu(as_array(x), alpha)


@_elementwise
def celu(x: Any, alpha: Any = 1.0) -> jax.Array:
    """A variant of `elu`: `x` for `x > 0`, and `alpha * (exp(x / alpha) - 1)` otherwise (Barron, 2017).

    Its derivative is continuous at 0 for every `alpha`.

    Args:
        x: An array of any shape, or a `Padded`.
        alpha: The output tends to `-alpha` for large negative inputs. It must not be 0.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.celu(-1.0, alpha=2.0)), 4)
        -0.7869
    """
    return alpha * elu(as_array(x) / alpha)


SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@_elementwise
def selu(x: Any) -> jax.Array:
    """The scaled exponential linear unit, about `1.0507 * elu(x, alpha=1.6733)` (Klambauer et al., 2017).

    The constants are chosen so that a standard normal input gives an output with mean 0 and variance 1.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.selu(1.0)), 4)
        1.0507
    """
    return jax.nn.selu(as_array(x))


@_elementwise
def gelu(x: Any) -> jax.Array:
    """The tanh approximation of the Gaussian error linear unit `gelu_erf` (Hendrycks and Gimpel, 2016).

    The formula is `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.gelu(1.0)), 4)
        0.8412
    """
    x = as_inexact(x)
    # Beyond 30 the tanh is exactly 1 or -1, so clipping changes nothing. It keeps the cube finite in float16.
    clipped = jnp.clip(x, -30, 30)
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (clipped + 0.044715 * clipped**3)))


@_elementwise
def gelu_erf(x: Any) -> jax.Array:
    """The exact Gaussian error linear unit `x / 2 * (1 + erf(x / sqrt(2)))`.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.gelu_erf(1.0)), 4)
        0.8413
    """
    return jax.nn.gelu(as_array(x), approximate=False)


@_elementwise
def sigmoid(x: Any) -> jax.Array:
    """The logistic function `1 / (1 + exp(-x))`, whose values lie between 0 and 1.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.sigmoid(0.0)), 4)
        0.5
    """
    return jax.nn.sigmoid(as_inexact(x))


@_elementwise
def log_sigmoid(x: Any) -> jax.Array:
    """The function `log(sigmoid(x))`. It stays accurate where `sigmoid(x)` would underflow to 0.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.log_sigmoid(-200.0)), 4)
        -200.0
    """
    return jax.nn.log_sigmoid(as_array(x))


@_elementwise
def hard_sigmoid(x: Any) -> jax.Array:
    """The piecewise linear approximation of the sigmoid, `clip((x + 3) / 6, 0, 1)`.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.hard_sigmoid(1.5)), 4)
        0.75
    """
    return jax.nn.hard_sigmoid(as_array(x))


@_elementwise
def tanh(x: Any) -> jax.Array:
    """The hyperbolic tangent, whose values lie between -1 and 1.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.tanh(1.0)), 4)
        0.7616
    """
    return jnp.tanh(as_array(x))


@_elementwise
def hard_tanh(x: Any) -> jax.Array:
    """The piecewise linear approximation of tanh, `clip(x, -1, 1)`.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> lux.hard_tanh(jnp.array([-3.0, 0.5, 3.0])).tolist()
        [-1.0, 0.5, 1.0]
    """
    return jax.nn.hard_tanh(as_array(x))


@_elementwise
def swish(x: Any) -> jax.Array:
    """The function `x * sigmoid(x)`, which is also known as SiLU.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.swish(1.0)), 4)
        0.7311
    """
    return jax.nn.silu(as_inexact(x))


@_elementwise
def hard_swish(x: Any) -> jax.Array:
    """The function `x * hard_sigmoid(x)`, an approximation of `swish` that needs no exponential.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.hard_swish(1.5)), 4)
        1.125
    """
    return jax.nn.hard_silu(as_inexact(x))


@_elementwise
def softplus(x: Any) -> jax.Array:
    """The smooth, positive function `log(1 + exp(x))`. It stays accurate where `exp(x)` would overflow.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.softplus(0.0)), 4)
        0.6931
    """
    return jax.nn.softplus(as_array(x))


@_elementwise
def softsign(x: Any) -> jax.Array:
    """The function `x / (1 + |x|)`, whose values lie between -1 and 1.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.softsign(3.0)), 4)
        0.75
    """
    return jax.nn.soft_sign(as_array(x))


@_elementwise
def softshrink(x: Any, threshold: Any = 0.5) -> jax.Array:
    """The soft thresholding function `sign(x) * max(|x| - threshold, 0)`.

    Args:
        x: An array of any shape, or a `Padded`.
        threshold: The distance by which each input moves towards 0. Inputs that are closer to 0 than this give 0.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> lux.softshrink(jnp.array([-2.0, 0.25, 2.0])).tolist()
        [-1.5, 0.0, 1.5]
    """
    x = as_array(x)
    return x - jnp.clip(x, -threshold, threshold)


@_elementwise
def tanhshrink(x: Any) -> jax.Array:
    """The function `x - tanh(x)`.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.tanhshrink(1.0)), 4)
        0.2384
    """
    x = as_array(x)
    return x - jnp.tanh(x)


@_elementwise
def trelu(x: Any, threshold: Any = 1.0) -> jax.Array:
    """The thresholded rectified linear unit: `x` for `x > threshold`, and 0 otherwise.

    Args:
        x: An array of any shape, or a `Padded`.
        threshold: The largest input that gives 0.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> lux.trelu(jnp.array([0.5, 1.0, 2.0])).tolist()
        [0.0, 0.0, 2.0]
    """
    x = as_array(x)
    return jnp.where(x <= threshold, 0, x)  # a test for `x > threshold` would turn NaN into 0


@_elementwise
def mish(x: Any) -> jax.Array:
    """The function `x * tanh(softplus(x))` (Misra, 2019).

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.mish(1.0)), 4)
        0.8651
    """
    return jax.nn.mish(as_array(x))


@_elementwise
def lisht(x: Any) -> jax.Array:
    """The linearly scaled hyperbolic tangent `x * tanh(x)` (Roy et al., 2019).

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.lisht(-1.0)), 4)
        0.7616
    """
    x = as_array(x)
    return x * jnp.tanh(x)


@_elementwise
def logcosh(x: Any) -> jax.Array:
    """The function `log(cosh(x))`. It stays accurate near 0, and where `cosh(x)` would overflow.

    Args:
        x: An array of any shape, or a `Padded`.

    Returns:
        The activations, in the shape of `x`.

    Examples:
        >>> round(float(lux.logcosh(1.0)), 4)
        0.4338
    """
    x = as_inexact(x)
    is_small = jnp.abs(x) < 1
    # cosh(x) = 1 + 2 sinh(x / 2)², so log1p avoids the rounding of cosh(x) to 1. The inner `where` keeps sinh finite.
    near_zero = jnp.log1p(2 * jnp.sinh(jnp.where(is_small, x, 0) / 2) ** 2)
    elsewhere = jnp.logaddexp(x, -x) - math.log(2)
    return jnp.where(is_small, near_zero, elsewhere)


@_along_features
def softmax(x: Any, axis: int = -1) -> jax.Array:
    """The function `exp(x) / sum(exp(x))`, which turns logits into probabilities.

    Args:
        x: An array with at least one axis, or a `Padded`.
        axis: The axis to sum over. For a `Padded`, it must not be the batch axis or the time axis.

    Returns:
        The probabilities, in the shape of `x`. They sum to 1 along `axis`.

    Examples:
        >>> lux.softmax(jnp.array([3.0, 3.0])).tolist()
        [0.5, 0.5]
    """
    return jax.nn.softmax(as_inexact(x), axis)


@_along_features
def log_softmax(x: Any, axis: int = -1) -> jax.Array:
    """The function `log(softmax(x))`. It stays accurate where a probability would underflow to 0.

    Args:
        x: An array with at least one axis, or a `Padded`.
        axis: The axis to sum over. For a `Padded`, it must not be the batch axis or the time axis.

    Returns:
        The logarithms of the probabilities, in the shape of `x`.

    Examples:
        >>> lux.log_softmax(jnp.array([0.0, -200.0])).tolist()
        [0.0, -200.0]
    """
    return jax.nn.log_softmax(as_inexact(x), axis)


@_along_features
def glu(x: Any, axis: int = -1) -> jax.Array:
    """The gated linear unit `a * sigmoid(b)`, where `a` and `b` are the halves of `x` (Dauphin et al., 2017).

    Args:
        x: An array with at least one axis, or a `Padded`.
        axis: The axis to split, whose size must be even. For a `Padded`, it must not be the batch or the time axis.

    Returns:
        An array like `x`, with half as many entries along `axis`.

    Examples:
        >>> lux.glu(jnp.array([2.0, 6.0, 0.0, 0.0])).tolist()
        [1.0, 3.0]
    """
    x = as_inexact(x)
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(
            f"glu expects an input that has the axis {axis}, but got shape {x.shape}. Pass the axis of the features."
        )
    if x.shape[axis] % 2:
        raise ShapeError(
            f"glu expects an even size on axis {axis}, but got shape {x.shape}. "
            "It splits that axis into two halves, so double the number of features that it receives."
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

# Maps the `id` of an activation function of JAX to the equivalent function of luxpy.
_OURS_FOR_JAX = {id(getattr(jax.nn, name)): f for name, f in BY_NAME.items() if hasattr(jax.nn, name)}
_OURS_FOR_JAX |= {
    id(jax.nn.soft_sign): softsign,
    id(jax.lax.tanh): tanh,
    id(jax.lax.logistic): sigmoid,
}


def resolve(value: ActivationLike, name: str = "activation") -> Activation | None:
    """Convert an activation to its standard form: a function, or None for the identity.

    `"tanh"`, `jnp.tanh` and `jax.nn.tanh` all become `lux.tanh`, so layers that were built with them compare equal.
    A function that luxpy does not know is returned unchanged.
    """
    if isinstance(value, str):
        value = BY_NAME[check_choice(name, value, BY_NAME)]
    elif value is not None and (isinstance(value, type | Layer) or not callable(value)):
        raise ArgumentError(
            f"expects a function, a name or None for `{name}`, but got {describe(value)}. "
            "Pass a function such as lux.relu, without calling it. To apply a layer, put it next in a Chain."
        )
    value = _OURS_FOR_JAX.get(id(value), value)
    return None if value is identity else value
