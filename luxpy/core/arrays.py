"""What layers that work on the trailing axes of floating arrays have in common."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.errors import ShapeError
from luxpy.core.inputs import as_array, not_empty, with_features


def inexact(x: jax.Array) -> np.dtype:
    """Return the dtype of an average of `x`: its own, or the default float for integers."""
    return jnp.result_type(x.dtype, float)


def as_inexact(x: Any) -> jax.Array:
    """Require one array, and make integers and booleans floating."""
    x = as_array(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(inexact(x))


def widened(x: jax.Array) -> jax.Array:
    """Return an array in float32 at least. Half precision is too coarse for sums, angles and variances."""
    return x.astype(jnp.promote_types(inexact(x), jnp.float32))


def is_half(dtype: Any) -> bool:
    """Tell whether a dtype is floating and narrower than float32."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def without_halves(tree: Any) -> Any:
    """Cast the half-precision arrays of a tree to float32, and leave all else."""
    return jax.tree.map(lambda leaf: widened(jnp.asarray(leaf)) if is_half(jax.typeof(leaf).dtype) else leaf, tree)


def largest(x: jax.Array, axes: Any) -> jax.Array:
    """Return the largest magnitude over `axes`, which stay with length 1. It has no derivative."""
    return jnp.abs(jax.lax.stop_gradient(x)).max(axes, keepdims=True)


def gain_for(size: jax.Array) -> jax.Array:
    """Return the power of two that brings `size` to between 1 and 2, or 1 for a size of 0.

    The square of a float32 number is lost below 1e-19 and overflows above 2e19, so values are multiplied by their
    gain before they are squared. A product with a power of two has no rounding error.
    """
    info = jnp.finfo(size.dtype)
    size = jnp.where(size > 0, jnp.clip(size, info.tiny, 1 / info.tiny), 1)
    exponent = jax.lax.bitcast_convert_type(size, f"int{info.bits}") >> info.nmant
    exponent_of_one = info.maxexp - 1
    return jax.lax.bitcast_convert_type((2 * exponent_of_one - exponent) << info.nmant, size.dtype)


def nan_if_infinite(divisor: jax.Array) -> jax.Array:
    """Turn a divisor that has overflowed into NaN. A division by infinity would give a plausible 0."""
    return jnp.where(jnp.isinf(divisor), jnp.nan, divisor)


def abs_squared(x: jax.Array) -> jax.Array:
    """Return |x|², whose derivative is right at 0 too."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2


def fits(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Tell whether `shape` broadcasts to `target` without enlarging it."""
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def with_trailing(x: Any, shape: tuple[int, ...], *, broadcast: bool = False) -> jax.Array:
    """Require one array whose last axes are `shape`. With `broadcast`, a 1 in `shape` matches any length."""
    x = as_array(x)
    if fits(shape, x.shape) if broadcast else x.shape[x.ndim - len(shape) :] == shape:
        return not_empty(x)
    if len(shape) == 1:
        return with_features(x, shape[0])
    raise ShapeError(
        f"expects trailing axes {'that fit' if broadcast else 'of shape'} {shape}, but got shape {x.shape}. "
        "Move those axes last, or change `shape`."
    )
