"""Batch, instance, group and layer normalization. Channels are last, and statistics use at least float32."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.activations import ActivationLike
from luxpy.core.dtypes import widened
from luxpy.core.padded import where
from luxpy.kernels.fused import fuse
from luxpy.kernels.ranges import abs_squared, gain_for, largest, nan_if_infinite


class _Standardized(NamedTuple):
    """An array `y` with mean 0 and variance 1, and its original statistics, whose reduced axes have length 1."""

    y: jax.Array
    inverse_std: jax.Array  # 1 / sqrt(variance + epsilon)
    mean: jax.Array
    variance: jax.Array


def _top(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Return the maximum over `axes`. The real and imaginary parts of a complex array are treated separately."""
    if jnp.iscomplexobj(x):
        return jax.lax.complex(_top(x.real, axes), _top(x.imag, axes))
    return x.max(axes, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _standardized(x: jax.Array, axes: tuple[int, ...], center: bool, epsilon: float) -> _Standardized:
    """Standardize `x` over `axes`. Without `center`, only divide it by its root mean square.

    This is the corrected two-pass algorithm (Chan, Golub and LeVeque, 1983), which stays accurate when the mean is much
    larger than the standard deviation.
    """
    if center:
        # The first pass measures from the maximum, so that a constant array gives deviations of exactly 0.
        # The result does not depend on this reference value, so it needs no gradient.
        top = _top(jax.lax.stop_gradient(x), axes)
        gap = (top - x).mean(axes, keepdims=True)
        rough_mean = top - gap
        # The second pass finds the rounding error of the first. Subtracting the two parts separately keeps the digits
        # that their sum would lose.
        correction = (x - rough_mean).mean(axes, keepdims=True)
        mean = rough_mean + correction
        deviation = x - rough_mean - correction
        gain = gain_for(jnp.abs(jax.lax.stop_gradient(gap)))  # no deviation exceeds the gap times the number of values
    else:
        gain = gain_for(largest(x, axes))
        mean = jnp.zeros(gain.shape, x.dtype)
        deviation = x
    std = jnp.sqrt(abs_squared(deviation * gain).mean(axes, keepdims=True)) / gain
    inverse_std = 1 / nan_if_infinite(jnp.hypot(std, math.sqrt(epsilon)))
    return _Standardized(deviation * inverse_std, inverse_std, mean, std**2)


@_standardized.defjvp
def _standardized_jvp(
    axes: tuple[int, ...], center: bool, epsilon: float, primals: Any, tangents: Any
) -> tuple[_Standardized, _Standardized]:
    """Differentiate by hand. Automatic differentiation would form `std ** 3`, which overflows float32 near 1e13."""
    (x,), (d_x,) = primals, tangents
    result = _standardized(x, axes, center, epsilon)
    y, inverse_std = result.y, result.inverse_std
    d_mean = d_x.mean(axes, keepdims=True) if center else jnp.zeros_like(result.mean)
    d_std = (y.conj() * d_x).real.mean(axes, keepdims=True)  # the mean of y is 0, so `d_mean` adds nothing here
    d_y = (d_x - d_mean - y * d_std) * inverse_std
    d_inverse_std = -(d_std * inverse_std) * inverse_std
    d_variance = 2 * d_std / inverse_std
    return result, _Standardized(d_y, d_inverse_std, d_mean, d_variance)


def _output_dtype(x: jax.Array, scale: jax.Array | None) -> np.dtype:
    return x.dtype if scale is None else jnp.result_type(x, scale)


def _scaled(y: jax.Array, scale: jax.Array | None, *, dtype: np.dtype) -> jax.Array:
    if scale is not None:
        y = y * jax.lax.broadcast_to_rank(widened(scale), y.ndim)
    return y.astype(dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _over_axes(x: jax.Array, axes: tuple[int, ...], epsilon: float) -> _Standardized:
    return _standardized(widened(x), axes, True, epsilon)


@functools.partial(jax.jit, static_argnums=2)
def _over_real_steps(x: jax.Array, mask: jax.Array, epsilon: float) -> _Standardized:
    """Standardize each channel of `x (batch, time, ...)` over the steps at which `mask` is true."""
    x = widened(x)
    axes = tuple(range(x.ndim - 1))
    real_fraction = mask.mean(dtype=jnp.finfo(x.dtype).dtype)

    def masked_mean(values: jax.Array) -> jax.Array:
        return where(mask, values).mean(axes, keepdims=True) / real_fraction

    rough_mean = jax.lax.stop_gradient(masked_mean(x))
    correction = masked_mean(x - rough_mean)
    # Set the masked deviations to 0, and divide the others by sqrt(real_fraction). The mean square over all steps then
    # equals the variance of the real steps.
    stretch = jax.lax.rsqrt(real_fraction)
    deviation = where(mask, x - rough_mean - correction)
    result = _standardized(stretch * deviation, axes, False, epsilon)
    return result._replace(y=result.y / stretch, mean=rough_mean + correction)


def _over_groups(x: jax.Array, scale: jax.Array | None, *, groups: int, epsilon: float) -> jax.Array:
    grouped = x.reshape(*x.shape[:-1], groups, -1)
    axes = (*range(1, x.ndim - 1), x.ndim)  # the spatial axes, and the channels within a group
    y = _standardized(widened(grouped), axes, True, epsilon).y
    return _scaled(y.reshape(x.shape), scale, dtype=_output_dtype(x, scale))


def _over_trailing(x: jax.Array, scale: jax.Array | None, *, rank: int, center: bool, epsilon: float) -> jax.Array:
    axes = tuple(range(x.ndim - rank, x.ndim))
    y = _standardized(widened(x), axes, center, epsilon).y
    return _scaled(y, scale, dtype=_output_dtype(x, scale))


def _by_running(x: jax.Array, scale: jax.Array | None, running: tuple[Any, Any], *, epsilon: float) -> jax.Array:
    """Normalize with the running mean and variance, as in test mode."""
    mean, variance = (jax.lax.broadcast_to_rank(widened(jax.lax.stop_gradient(part)), x.ndim) for part in running)
    y = (widened(x) - mean) * jax.lax.rsqrt(nan_if_infinite(variance) + epsilon)
    return _scaled(y, scale, dtype=_output_dtype(x, scale))


@functools.partial(jax.jit, static_argnums=3)
def _tracked(running: tuple[Any, Any], batch: tuple[Any, Any], correction: Any, momentum: float) -> tuple[Any, Any]:
    """Move the running mean and variance towards those of the batch. `correction` makes its variance unbiased."""

    def update(old: jax.Array, new: jax.Array) -> jax.Array:
        new = new.mean(tuple(range(new.ndim - 1)))  # instance normalization has one value per sample
        return jax.lax.stop_gradient((1 - momentum) * widened(old) + momentum * new).astype(old.dtype)

    return update(running[0], batch[0]), update(running[1], batch[1] * correction)


def normalize_channels(
    x: jax.Array,
    affine: tuple[Any, Any],
    running: tuple[Any, Any],
    activation: ActivationLike,
    *,
    per_sample: bool,
    training: bool,
    momentum: float,
    epsilon: float,
    mask: jax.Array | None = None,
) -> tuple[jax.Array, Any, Any]:
    """Compute `batch_norm` of a floating `x`, or `instance_norm` if `per_sample` is true.

    `affine` is `(scale, bias)`, and `running` is `(mean, variance)`. A `mask (batch, time)` is true at the steps that
    count in the batch's statistics. The result is `(y, running mean, running variance)`.
    """
    scale, bias = affine
    mean, variance = running
    if not training and mean is not None:
        return fuse(activation, _by_running, (x, scale, running), bias, epsilon=epsilon), mean, variance

    first_axis = 1 if per_sample else 0
    axes = tuple(range(first_axis, x.ndim - 1))
    count: Any
    if mask is None:
        batch = _over_axes(x, axes, epsilon)
        count = math.prod(x.shape[axis] for axis in axes)
    else:
        batch = _over_real_steps(x, mask, epsilon)
        count = mask.sum(dtype=jnp.float32) * math.prod(x.shape[2:-1])
    if mean is not None:
        mean, variance = _tracked(running, (batch.mean, batch.variance), count / (count - 1), momentum)
    y = fuse(activation, _scaled, (batch.y, scale), bias, dtype=_output_dtype(x, scale))
    return y, mean, variance


def normalize_groups(
    x: jax.Array, scale: Any, bias: Any, activation: ActivationLike, *, groups: int, epsilon: float
) -> jax.Array:
    """Compute `group_norm` of a floating `x`."""
    return fuse(activation, _over_groups, (x, scale), bias, groups=groups, epsilon=epsilon)


def normalize_trailing(
    x: jax.Array, scale: Any, bias: Any, activation: ActivationLike, *, rank: int, center: bool, epsilon: float
) -> jax.Array:
    """Compute `layer_norm` over the last `rank` axes of a floating `x`, or RMS normalization without `center`."""
    return fuse(activation, _over_trailing, (x, scale), bias, rank=rank, center=center, epsilon=epsilon)
