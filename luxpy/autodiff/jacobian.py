"""The Jacobian of each sample in a batch."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from luxpy.autodiff.dependence.outline import outline
from luxpy.autodiff.dependence.verdict import matching_axes
from luxpy.backend.precision import in_full_precision
from luxpy.core.checks.inputs import as_array, is_layer_result
from luxpy.core.errors import DTypeError, ShapeError, StructureError, naming
from luxpy.core.layer import Layer
from luxpy.core.trees import describe

_Linear: TypeAlias = Callable[[jax.Array], jax.Array]


@naming("batched_jacobian")
@in_full_precision
def batched_jacobian(f: Callable[[jax.Array], jax.Array], x: Any) -> jax.Array:
    """Return the Jacobian of each sample in a batch: `J[b, i, j] = d f(x)[b, i] / d x[b, j]`.

    It takes `min(in, out)` passes over the whole batch: in forward mode if `in < out`, and otherwise in reverse mode.
    A complex output always uses forward mode.

    That holds if tracing proves that `f` treats its samples independently. Otherwise, as for BatchNorm in train mode,
    each sample needs passes of its own, so the call takes `batch` times as long.

    Args:
        f: A function from an array `(batch, in)` to an array `(batch, out)`. For a model, pass
            `lux.Stateful(model, params, state)`.
        x: The inputs, `(batch, in)`. Integers are converted to floats.

    Returns:
        An array `(batch, out, in)`. If the input or the output has more axes, they are flattened into `in` or `out`.

    Examples:
        >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
        >>> lux.batched_jacobian(lambda x: x**2, x).tolist()
        [[[2.0, 0.0], [0.0, 4.0]], [[6.0, 0.0], [0.0, 8.0]]]
    """
    if isinstance(f, Layer) or not callable(f):
        raise StructureError(
            f"expects a function of x, but got {describe(f)}. For a model, pass lux.Stateful(model, params, state)."
        )
    x = as_array(x)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x.astype(float)
    if x.ndim < 2:
        raise ShapeError(
            f"expects `x` of shape (batch, in), but got shape {x.shape}. "
            "Pass `x[None]` for a single sample, or `x[:, None]` for samples with one feature."
        )
    y = _check_output(jax.eval_shape(lambda x: f(x), x), x)
    in_size = math.prod(x.shape[1:])
    out_size = math.prod(y.shape[1:])

    def pushforward_at(x: jax.Array) -> _Linear:
        return jax.linearize(f, x)[1]

    def pullback_at(x: jax.Array) -> _Linear:
        _, pullback = jax.vjp(f, x)
        return lambda cotangent: pullback(cotangent)[0]

    # For a complex output, reverse mode would drop the imaginary part of the Jacobian.
    if in_size < out_size or jnp.issubdtype(y.dtype, jnp.complexfloating):
        columns = _apply_to_unit_vectors(pushforward_at, x, x)
        return columns.reshape(in_size, len(x), out_size).transpose(1, 2, 0)
    rows = _apply_to_unit_vectors(pullback_at, x, y)
    return rows.reshape(out_size, len(x), in_size).transpose(1, 0, 2)


def _check_output(y: Any, x: jax.Array) -> jax.ShapeDtypeStruct:
    """Check that the abstract output of `f` is one floating array with the batch size of `x`, and return it."""
    if not isinstance(y, jax.ShapeDtypeStruct):
        if is_layer_result(y):
            fix = "Drop the state: return `model(x, params, state)[0]`."
        else:
            fix = "Pass a function that returns a single array."
        raise StructureError(f"expects one array from `f`, but got {describe(y)}. {fix}")
    if y.shape[:1] != x.shape[:1]:
        raise ShapeError(
            f"expects an output of shape ({len(x)}, out) from `f`, but got shape {y.shape}. Keep the batch axis first."
        )
    if not jnp.issubdtype(y.dtype, jnp.inexact):
        raise DTypeError(
            f"expects a floating output from `f`, but got {y.dtype}, which has no derivative. "
            "Pass a function that returns floats."
        )
    return y


def _apply_to_unit_vectors(linear_at: Callable[[jax.Array], _Linear], x: jax.Array, like: Any) -> jax.Array:
    """Apply the linear map `linear_at(x)` to each unit vector of each sample, and stack that sample's results.

    `like` has the shape and dtype of the map's batched input. Independent samples get a unit vector in the same pass.
    """
    size = math.prod(like.shape[1:])
    units = jnp.eye(size, dtype=like.dtype).reshape(size, *like.shape[1:])
    linear = linear_at(x)
    if len(x) < 2 or matching_axes(outline(lambda vector, x: linear_at(x)(vector), like, x), 0, 0) <= {0}:
        return jax.vmap(lambda unit: linear(jnp.broadcast_to(unit, like.shape)))(units)

    def of_sample(index: jax.Array) -> jax.Array:
        zeros = jnp.zeros(like.shape, like.dtype)
        return jax.vmap(lambda unit: linear(zeros.at[index].set(unit))[index])(units)

    return jax.lax.map(of_sample, jnp.arange(len(x))).swapaxes(0, 1)
