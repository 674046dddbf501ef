"""The Jacobian of each sample in a batch."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.autodiff.mixing import Dependence
from luxpy.backend.leaves import is_concrete
from luxpy.backend.precision import in_full_precision
from luxpy.core.checks.inputs import as_array, is_layer_result
from luxpy.core.checks.values import poison
from luxpy.core.errors import DTypeError, ShapeError, StructureError, naming
from luxpy.core.layer import Layer
from luxpy.core.padded import where
from luxpy.core.trees import describe


@naming("batched_jacobian")
@in_full_precision
def batched_jacobian(f: Callable[[jax.Array], jax.Array], x: Any) -> jax.Array:
    """Return the Jacobian of each sample in a batch: `J[b, i, j] = d f(x)[b, i] / d x[b, j]`.

    It takes `min(in, out)` passes over the whole batch: in forward mode if `in < out`, and otherwise in reverse mode.
    A complex output always uses forward mode.

    `f` must treat its samples independently, which BatchNorm in train mode does not. Usually that can be proved while
    JAX traces `f`, at no cost. If not, it is tested with about `2 * log2(batch)` more passes. If the samples do affect
    each other, an eager call raises `StructureError`, and a call under `jax.jit` gives NaN.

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
    program, y = jax.make_jaxpr(lambda x: f(x), return_shape=True)(x)
    y = _check_output(y, x)
    is_proven = len(x) < 2 or Dependence(program, axes=1, outputs=1, order=1).keeps_rows_apart()
    in_size = math.prod(x.shape[1:])
    out_size = math.prod(y.shape[1:])

    # For a complex output, reverse mode would drop the imaginary part of the Jacobian.
    if in_size < out_size or jnp.issubdtype(y.dtype, jnp.complexfloating):
        _, pushforward = jax.linearize(f, x)
        columns = _apply_to_unit_vectors(pushforward, x, is_proven)
        return columns.reshape(in_size, len(x), out_size).transpose(1, 2, 0)

    _, pullback = jax.vjp(f, x)
    rows = _apply_to_unit_vectors(lambda cotangent: pullback(cotangent)[0], y, is_proven)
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


def _apply_to_unit_vectors(linear: Callable[[jax.Array], jax.Array], like: Any, is_proven: bool) -> jax.Array:
    """Apply a linear map to each unit vector of one sample's shape, and stack the results.

    `like` has the shape and dtype of the map's batched input. All samples get the same unit vector in the same pass,
    which is right only for independent samples. So their independence is tested unless it `is_proven`.
    """
    size = math.prod(like.shape[1:])
    units = jnp.eye(size, dtype=like.dtype).reshape(size, *like.shape[1:])
    result = jax.vmap(lambda unit: linear(jnp.broadcast_to(unit, like.shape)))(units)
    if is_proven:
        return result
    mixes = _mixes_samples(linear, like)
    if not is_concrete(mixes):
        return poison(result, ~mixes)
    if mixes:
        raise StructureError(
            "expects `f` to treat each sample alone, but its output for one sample depends on other samples. "
            "Put BatchNorm in test mode, or use `jax.jacobian` for the Jacobian of the whole batch."
        )
    return result


def _mixes_samples(linear: Callable[[jax.Array], jax.Array], like: Any) -> jax.Array:
    """Return whether a linear map takes a random input at some samples to an output at another sample.

    Two different sample numbers differ in at least one bit. So it is enough to try, for each bit, an input at the
    samples whose number has that bit set, and an input at the other samples.
    """
    count = like.shape[0]
    bits = np.arange((count - 1).bit_length())
    has_bit = (np.arange(count) >> bits[:, None]) & 1 == 1
    noise = jnp.asarray(np.random.default_rng(0).normal(size=like.shape), like.dtype)

    def leaks(is_moved: jax.Array) -> jax.Array:
        response = jnp.abs(linear(where(is_moved, noise)))
        # A dependence that cancels, such as that on the shift in `softmax(x - x.max())`, leaves only rounding errors.
        epsilon = min(jnp.finfo(response.dtype).eps, jnp.finfo(jnp.float32).eps)
        rounding = 100 * float(epsilon) * jnp.nanmax(response)
        return where(~is_moved, response > rounding).any()

    return jax.vmap(leaks)(jnp.concatenate([has_bit, ~has_bit])).any()
