"""The Jacobian of each sample in a batch."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.inputs import as_array, is_layer_result
from luxpy.core.errors import DTypeError, ShapeError, StructureError, naming
from luxpy.core.layer import Layer
from luxpy.core.trees import describe


@naming("batched_jacobian")
def batched_jacobian(f: Callable[[jax.Array], jax.Array], x: Any) -> jax.Array:
    """Return each sample's Jacobian, `(batch, out, in)`, for an `f` from `(batch, in)` to `(batch, out)`.

    Further axes of the input or the output are flattened. It takes `min(in, out)` passes over the whole batch: in
    forward mode if `in < out`, and else in reverse mode. `f` must treat its samples independently, which BatchNorm
    in train mode does not. An eager call checks that; a compiled one cannot.

    Examples:
        >>> model = lux.MLP((3, 8, 2))
        >>> lux.batched_jacobian(lux.Stateful(model, *lux.setup(0, model)), jnp.ones((5, 3))).shape
        (5, 2, 3)
    """
    if isinstance(f, Layer) or not callable(f):
        raise StructureError(
            f"expects a function of x, but got {describe(f)}. For a model, pass lux.Stateful(model, params, state)."
        )
    x = as_array(x)
    x = x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)
    if x.ndim < 2:
        raise ShapeError(
            f"expects shape (batch, in), but got {x.shape}. Use `x[None]` for one sample, `x[:, None]` for one input."
        )
    y = _check_output(jax.eval_shape(lambda x: f(x), x), x)
    inputs, outputs = math.prod(x.shape[1:]), math.prod(y.shape[1:])
    if inputs < outputs or jnp.issubdtype(y.dtype, jnp.complexfloating):  # reverse mode would drop an imaginary part
        return _passes(jax.linearize(f, x)[1], x).reshape(inputs, len(x), outputs).transpose(1, 2, 0)
    pull = jax.vjp(f, x)[1]
    return _passes(lambda seed: pull(seed)[0], y).reshape(outputs, len(x), inputs).transpose(1, 0, 2)


def _check_output(y: Any, x: jax.Array) -> jax.ShapeDtypeStruct:
    if not isinstance(y, jax.ShapeDtypeStruct):
        fix = "Drop the state: `model(x, params, state)[0]`." if is_layer_result(y) else "Have it return one."
        raise StructureError(f"expects one array from `f`, but got {describe(y)}. {fix}")
    if y.shape[:1] != x.shape[:1]:
        raise ShapeError(f"expects shape ({len(x)}, out) from `f`, but got {y.shape}. Keep the batch axis first.")
    if not jnp.issubdtype(y.dtype, jnp.inexact):
        raise DTypeError(f"expects floats from `f`, but got {y.dtype}, which has no derivative. Have it return floats.")
    return y


def _passes(linear: Callable[[jax.Array], jax.Array], like: Any) -> jax.Array:
    """Apply a linear map to each unit vector, given to all samples at once."""
    size = math.prod(like.shape[1:])
    units = jnp.eye(size, dtype=like.dtype).reshape(size, *like.shape[1:])
    result = jax.vmap(lambda unit: linear(jnp.broadcast_to(unit, like.shape)))(units)
    if is_concrete(result):
        probe = np.random.default_rng(0).normal(size=like.shape)
        probe[1::2] = 0
        if (jnp.abs(linear(jnp.asarray(probe, like.dtype))[1::2]) > 0).any():
            raise StructureError(
                "expects an `f` that treats each sample alone, but got one whose output for a sample depends on "
                "others. Put BatchNorm in test mode, or use jax.jacobian for the Jacobian of the whole batch."
            )
    return result
