"""The bijector contract."""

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
Result: TypeAlias = tuple[Pair, Tree]


class Bijector(Layer):
    """An invertible layer from `(..., features)` to the same shape, with the log-determinant of its Jacobian.

    `b(x, params, state)` gives `(y, state)`, as any layer does. A subclass defines `with_logabsdet_jacobian` and
    `inverse_with_logabsdet_jacobian`. Both get a floating array with at least one axis, and the checks and error paths
    of any layer's call. `luxpy.testing.check_bijector` tells whether they are right.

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
        >>> lux.testing.check_bijector(Stretch(), jnp.ones((5, 3)))
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in ("with_logabsdet_jacobian", "inverse_with_logabsdet_jacobian"):
            method = getattr(cls, name)
            if unguarded(method) is method or method.__name__ != name:
                type.__setattr__(cls, name, guarded(_checked(unguarded(method), name)))

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        (y, _), state = self.with_logabsdet_jacobian(x, params, state)
        return y, state

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        """Return `((y, logdet), state)`, where `logdet`, of shape `x.shape[:-1]`, is each sample's log |det dy/dx|."""
        raise StructureError(
            "expects its class to define `with_logabsdet_jacobian(self, x, params, state)`, but it does not. "
            "Add that method, and end it with `return (y, logdet), state`."
        )

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        """Return `((x, logdet), state)`, where `logdet` is log |det dx/dy|: minus that of the forward map at `x`."""
        raise StructureError(
            "expects its class to define `inverse_with_logabsdet_jacobian(self, y, params, state)`, but it has no "
            "inverse. Add that method, and end it with `return (x, logdet), state`."
        )


def _checked(method: Callable[..., Any], name: str) -> Callable[..., Result]:
    """Check what goes into one of a bijector's two methods, and what comes out."""

    @functools.wraps(method)
    def checked(self: Bijector, x: Any, /, *args: Any, **kwargs: Any) -> Result:
        given = as_real(x)
        x = given if given.ndim else given[None]  # a number is one feature
        match method(self, x, *args, **kwargs):
            case ((y, logdet), Mapping() as state):
                y, logdet = as_array(y, f"an array from `{name}`"), as_array(logdet, "an array as log-determinant")
            case other:
                raise StructureError(
                    f"expects `{name}` to return a pair and the state, but got {describe(other)}. "
                    "End it with `return (y, logdet), state`."
                )
        if y.shape != x.shape:
            raise ShapeError(
                f"expects `{name}` to keep its input's shape, {x.shape}, but got {y.shape}. Give one output a feature."
            )
        if logdet.shape != x.shape[:-1]:  # even a scalar, which may be a constant or a sum over the whole batch
            raise ShapeError(
                f"expects one log-determinant a sample from `{name}`, shape {x.shape[:-1]}, but got {logdet.shape}. "
                "Sum over the last axis only, or spread a constant with `jnp.full(x.shape[:-1], value)`."
            )
        return (y if given.ndim else y[0], logdet), state

    checked.__name__ = name  # a map that is its own inverse may have one function under both names
    return checked


def as_real(x: Any) -> jax.Array:
    """Require one array of real numbers, and make integers floating."""
    x = as_array(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise DTypeError(f"expects real numbers, but got {x.dtype}. Make the real and imaginary parts two features.")
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def accumulate(logdet: jax.Array, term: jax.Array) -> jax.Array:
    """Add a later term to a log-determinant.

    A log-determinant of -inf marks a sample outside a map's domain. It stays, whatever later steps make of that sample.
    """
    return jnp.where(jnp.isneginf(logdet), logdet, logdet + term)


def check_bijector_given(value: Any, name: str) -> Bijector:
    """Return `value` if it is a bijector, or a frozen or wrapped one, and raise if not."""
    if isinstance(value, Layer) and hasattr(value, "with_logabsdet_jacobian"):
        return cast(Bijector, value)
    if isinstance(value, type):
        fix = f"Call it to make one: {value.__name__}(...)."
    elif isinstance(value, Layer):
        fix = "Join bijectors with Compose, and put a network in a coupling as its conditioner."
    elif isinstance(value, tuple | list):
        fix = "Join several with Compose(*bijectors)."
    elif callable(value):
        fix = "Wrap a function in Elementwise(f, inverse)."
    else:
        fix = "Check the order of the arguments."
    found = label(value) if isinstance(value, Layer) else describe(value)
    raise StructureError(f"expects a bijector for `{name}`, but got {found}. {fix}")


@naming("with_logabsdet_jacobian")
def with_logabsdet_jacobian(b: Bijector, x: Any) -> Pair:
    """Return `(y, logdet)` from a bijector that has no params and no state.

    Examples:
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(lux.bijectors.Exp(), [[0.0, 0.0], [1.0, 2.0]])
        >>> logdet.tolist()
        [0.0, 3.0]
    """
    trees = layout(check_bijector_given(b, "b"), "params"), layout(b, "state")
    if jax.tree.leaves(trees):
        raise StructureError(
            f"expects a bijector with no params or state, but {label(b)} has some. "
            "Call `(y, logdet), state = b.with_logabsdet_jacobian(x, params, state)`."
        )
    return b.with_logabsdet_jacobian(x, *trees)[0]
