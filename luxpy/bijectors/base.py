"""The base class of bijectors, and the checks of their inputs and results."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp

from luxpy.core.calls import guarded, unguarded
from luxpy.core.checks.inputs import as_array
from luxpy.core.display import label
from luxpy.core.errors import DTypeError, ShapeError, StructureError, naming
from luxpy.core.layer import Layer
from luxpy.core.layout import layout
from luxpy.core.trees import Tree, describe

Pair: TypeAlias = tuple[jax.Array, jax.Array]
Result: TypeAlias = tuple[Pair, Tree]  # ((y, logdet), state)


class Bijector(Layer):
    """The base class of invertible layers that also compute `logdet = log |det dy/dx|` for each sample.

    - Input: a real array `(..., features)`. Integers are converted to floats, and a scalar counts as one feature.
    - Output: an array of the same shape. As for any layer, `b(x, params, state)` returns `(y, state)`.
    - Params: defined by the subclass, in `init_params`.
    - State: defined by the subclass, in `init_state`.

    A subclass defines `with_logabsdet_jacobian` and, if it has an inverse, `inverse_with_logabsdet_jacobian`. Both
    methods receive a floating-point array with at least one axis. Their arguments and results are checked, and their
    errors name the layer's path, as for the call of any layer. Test a subclass with `lux.testing.check_bijector`.

    Examples:
        >>> class Stretch(lux.bijectors.Bijector):
        ...     def init_params(self, key, dtype):
        ...         return {"log_scale": jnp.zeros((), dtype)}
        ...
        ...     def with_logabsdet_jacobian(self, x, params, state):
        ...         log_scale = jnp.broadcast_to(params["log_scale"], x.shape)
        ...         return (x * jnp.exp(log_scale), log_scale.sum(-1)), state
        ...
        ...     def inverse_with_logabsdet_jacobian(self, y, params, state):
        ...         return self.with_logabsdet_jacobian(y, {"log_scale": -params["log_scale"]}, state)
        >>> (y, logdet), state = Stretch().with_logabsdet_jacobian(jnp.ones((2, 3)), {"log_scale": jnp.array(0.5)}, {})
        >>> logdet.tolist()
        [1.5, 1.5]
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in ("with_logabsdet_jacobian", "inverse_with_logabsdet_jacobian"):
            method = getattr(cls, name)
            # An inherited method is wrapped already, unless it was inherited under the other method's name.
            if unguarded(method) is method or method.__name__ != name:
                type.__setattr__(cls, name, guarded(_checked(unguarded(method), name)))

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        (y, _), state = self.with_logabsdet_jacobian(x, params, state)
        return y, state

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        """Apply the bijector, and compute the log-determinant of its Jacobian.

        Args:
            x: A real array `(..., features)`.
            params: The bijector's params.
            state: The bijector's state.

        Returns:
            `((y, logdet), state)`. `y` has the shape of `x`, and `logdet = log |det dy/dx|` has the shape `(...)`.
        """
        raise StructureError(
            "expects its class to define `with_logabsdet_jacobian(self, x, params, state)`, but it does not. "
            "Add that method, and end it with `return (y, logdet), state`."
        )

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        """Apply the inverse of the bijector, and compute the log-determinant of the inverse's Jacobian.

        Args:
            y: A real array `(..., features)`.
            params: The bijector's params.
            state: The bijector's state.

        Returns:
            `((x, logdet), state)`. `x` has the shape of `y`, and `logdet = log |det dx/dy|` has the shape `(...)`. It
            is the negative of the forward map's log-determinant at `x`.
        """
        raise StructureError(
            "expects its class to define `inverse_with_logabsdet_jacobian(self, y, params, state)`, but it does "
            "not, so the bijector has no inverse. Add that method, and end it with `return (x, logdet), state`."
        )


def _checked(method: Callable[..., Any], name: str) -> Callable[..., Result]:
    """Wrap the forward or inverse method of a bijector in checks of its input and its result."""

    @functools.wraps(method)
    def checked(self: Bijector, x: Any, /, *args: Any, **kwargs: Any) -> Result:
        given = as_real(x)
        x = given if given.ndim else given[None]  # a scalar counts as one feature
        match method(self, x, *args, **kwargs):
            case ((y, logdet), Mapping() as state):
                y = as_array(y, f"an array from `{name}`")
                logdet = as_array(logdet, "an array as the log-determinant")
            case other:
                raise StructureError(
                    f"expects `{name}` to return a pair and the state, but got {describe(other)}. "
                    "End it with `return (y, logdet), state`."
                )
        if y.shape != x.shape:
            raise ShapeError(
                f"expects `{name}` to keep its input's shape, {x.shape}, but got {y.shape}. "
                "Return one output per input feature."
            )
        # A scalar is not broadcast, because it may be a sum over the whole batch and not a constant.
        if logdet.shape != x.shape[:-1]:
            raise ShapeError(
                f"expects one log-determinant per sample from `{name}`, with shape {x.shape[:-1]}, but got "
                f"{logdet.shape}. Sum over the last axis only, or broadcast a constant with "
                "`jnp.full(x.shape[:-1], value)`."
            )
        return (y if given.ndim else y[0], logdet), state

    checked.__name__ = name  # a bijector that is its own inverse may use the same function for both methods
    return checked


def as_real(x: Any) -> jax.Array:
    """Return `x` as a real floating-point array. Integers are converted, and complex numbers raise an error."""
    x = as_array(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise DTypeError(
            f"expects real numbers, but got {x.dtype}. Pass the real and imaginary parts as separate features."
        )
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def accumulate(logdet: jax.Array, term: jax.Array) -> jax.Array:
    """Return `logdet + term`, but keep -inf where `logdet` is -inf.

    A log-determinant of -inf marks a sample outside the domain of a bijector. Later bijectors receive NaN for that
    sample, and their terms must not turn the -inf into NaN.
    """
    return jnp.where(jnp.isneginf(logdet), logdet, logdet + term)


def check_bijector_given(value: Any, name: str) -> Bijector:
    """Return `value` if it is a bijector, which may be frozen or wrapped. Otherwise raise `StructureError`."""
    if isinstance(value, Layer) and hasattr(value, "with_logabsdet_jacobian"):
        return cast(Bijector, value)
    if isinstance(value, type):
        fix = f"Call it to create an instance: {value.__name__}(...)."
    elif isinstance(value, Layer):
        fix = "Join bijectors with Compose. To use a neural network, pass it to a coupling layer as the conditioner."
    elif isinstance(value, tuple | list):
        fix = "Join several bijectors with Compose(*bijectors)."
    elif callable(value):
        fix = "Wrap a function in Elementwise(f, inverse)."
    else:
        fix = "Check the order of the arguments."
    found = label(value) if isinstance(value, Layer) else describe(value)
    raise StructureError(f"expects a bijector for `{name}`, but got {found}. {fix}")


@naming("with_logabsdet_jacobian")
def with_logabsdet_jacobian(b: Bijector, x: Any) -> Pair:
    """Apply a bijector that has no params and no state, and compute the log-determinant of its Jacobian.

    For any other bijector, use the method `b.with_logabsdet_jacobian(x, params, state)`.

    Args:
        b: A bijector without params and state.
        x: A real array `(..., features)`.

    Returns:
        `(y, logdet)`. `y` has the shape of `x`, and `logdet = log |det dy/dx|` has the shape `(...)`.

    Examples:
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(lux.bijectors.Exp(), [[0.0, 0.0], [1.0, 2.0]])
        >>> logdet.tolist()
        [0.0, 3.0]
    """
    b = check_bijector_given(b, "b")
    params, state = layout(b, "params"), layout(b, "state")
    if jax.tree.leaves((params, state)):
        raise StructureError(
            f"expects a bijector with no params or state, but {label(b)} has params or state. "
            "Call `(y, logdet), state = b.with_logabsdet_jacobian(x, params, state)`."
        )
    (y, logdet), _ = b.with_logabsdet_jacobian(x, params, state)
    return y, logdet
