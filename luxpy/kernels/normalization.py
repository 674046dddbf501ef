"""The normalizations. Channels are the last axis, and statistics are taken in float32 at least."""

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
    """An array brought to mean 0 and variance 1. The statistics keep the axes that they were taken over."""

    y: jax.Array
    inverse_std: jax.Array  # with epsilon in it
    mean: jax.Array
    variance: jax.Array


def _top(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    if jnp.iscomplexobj(x):
        return jax.lax.complex(_top(x.real, axes), _top(x.imag, axes))
    return x.max(axes, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _standardized(x: jax.Array, axes: tuple[int, ...], center: bool, epsilon: float) -> _Standardized:
    """The corrected two-pass algorithm (Chan, Golub and LeVeque, 1983), which a large mean does not upset."""
    if center:
        # Measured from its top, a constant array is exactly 0. Any other constant gives the same function of x.
        top = _top(jax.lax.stop_gradient(x), axes)
        gap = (top - x).mean(axes, keepdims=True)
        # The mean is `shift + rest`. Kept apart, the two hold digits that their sum would lose.
        shift = top - gap
        rest = (x - shift).mean(axes, keepdims=True)
        mean, deviation = shift + rest, x - shift - rest
        gain = gain_for(jnp.abs(jax.lax.stop_gradient(gap)))  # no deviation exceeds the gap times the count
    else:
        gain = gain_for(largest(x, axes))
        mean, deviation = jnp.zeros(gain.shape, x.dtype), x
    std = jnp.sqrt(abs_squared(deviation * gain).mean(axes, keepdims=True)) / gain
    inverse_std = 1 / nan_if_infinite(jnp.hypot(std, math.sqrt(epsilon)))
    return _Standardized(deviation * inverse_std, inverse_std, mean, std**2)


@_standardized.defjvp
def _standardized_jvp(
    axes: tuple[int, ...], center: bool, epsilon: float, primals: Any, tangents: Any
) -> tuple[_Standardized, _Standardized]:
    """Automatic differentiation would divide by the cube of the deviation, which float32 loses from 1e13 on."""
    (x,), (d_x,) = primals, tangents
    result = _standardized(x, axes, center, epsilon)
    y, inverse_std = result.y, result.inverse_std
    d_mean = d_x.mean(axes, keepdims=True) if center else jnp.zeros_like(result.mean)
    d_std = (y.conj() * d_x).real.mean(axes, keepdims=True)  # the mean of y is 0, so `d_mean` adds nothing here
    d_y = (d_x - d_mean - y * d_std) * inverse_std
    return result, _Standardized(d_y, -(d_std * inverse_std) * inverse_std, d_mean, 2 * d_std / inverse_std)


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
    x, axes = widened(x), tuple(range(x.ndim - 1))
    share = mask.mean(dtype=jnp.finfo(x.dtype).dtype)

    def mean(values: jax.Array) -> jax.Array:
        return where(mask, values).mean(axes, keepdims=True) / share

    shift = jax.lax.stop_gradient(mean(x))
    rest = mean(x - shift)
    # With zeros at the masked steps and the others stretched, the mean square of all steps is the real ones' variance.
    stretch = jax.lax.rsqrt(share)
    result = _standardized(stretch * where(mask, x - shift - rest), axes, False, epsilon)
    return result._replace(y=result.y / stretch, mean=shift + rest)


def _over_groups(x: jax.Array, scale: jax.Array | None, *, groups: int, epsilon: float) -> jax.Array:
    grouped = x.reshape(*x.shape[:-1], groups, -1)
    y = _standardized(widened(grouped), (*range(1, x.ndim - 1), x.ndim), True, epsilon).y
    return _scaled(y.reshape(x.shape), scale, dtype=_output_dtype(x, scale))


def _over_trailing(x: jax.Array, scale: jax.Array | None, *, rank: int, center: bool, epsilon: float) -> jax.Array:
    y = _standardized(widened(x), tuple(range(x.ndim - rank, x.ndim)), center, epsilon).y
    return _scaled(y, scale, dtype=_output_dtype(x, scale))


def _by_running(x: jax.Array, scale: jax.Array | None, running: tuple[Any, Any], *, epsilon: float) -> jax.Array:
    mean, variance = (jax.lax.broadcast_to_rank(widened(jax.lax.stop_gradient(part)), x.ndim) for part in running)
    y = (widened(x) - mean) * jax.lax.rsqrt(nan_if_infinite(variance) + epsilon)
    return _scaled(y, scale, dtype=_output_dtype(x, scale))


@functools.partial(jax.jit, static_argnums=3)
def _tracked(running: tuple[Any, Any], batch: tuple[Any, Any], correction: Any, momentum: float) -> tuple[Any, Any]:
    """Move the running mean and variance towards those of the batch. `correction` makes its variance unbiased."""

    def update(old: jax.Array, new: jax.Array) -> jax.Array:
        new = new.mean(tuple(range(new.ndim - 1)))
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
    """Do `batch_norm`, or with `per_sample` `instance_norm`, on a floating `x`.

    A `mask (batch, time)` tells which steps count in the statistics of a batch.
    """
    (scale, bias), (mean, variance) = affine, running
    if not training and mean is not None:
        return fuse(activation, _by_running, (x, scale, running), bias, epsilon=epsilon), mean, variance

    axes = tuple(range(per_sample, x.ndim - 1))
    count: Any
    if mask is None:
        batch, count = _over_axes(x, axes, epsilon), math.prod(x.shape[axis] for axis in axes)
    else:
        batch, count = _over_real_steps(x, mask, epsilon), mask.sum(dtype=jnp.float32) * math.prod(x.shape[2:-1])
    if mean is not None:
        mean, variance = _tracked(running, (batch.mean, batch.variance), count / (count - 1), momentum)
    return fuse(activation, _scaled, (batch.y, scale), bias, dtype=_output_dtype(x, scale)), mean, variance


def normalize_groups(
    x: jax.Array, scale: Any, bias: Any, activation: ActivationLike, *, groups: int, epsilon: float
) -> jax.Array:
    """Do `group_norm` on a floating `x`."""
    return fuse(activation, _over_groups, (x, scale), bias, groups=groups, epsilon=epsilon)


def normalize_trailing(
    x: jax.Array, scale: Any, bias: Any, activation: ActivationLike, *, rank: int, center: bool, epsilon: float
) -> jax.Array:
    """Do `layer_norm` over the last `rank` axes of a floating `x`. Without `center`, divide by the root mean square."""
    return fuse(activation, _over_trailing, (x, scale), bias, rank=rank, center=center, epsilon=epsilon)
