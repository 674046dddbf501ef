"""The normalizations. Channels are the last axis, and statistics are taken in float32 at least."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.arrays import (
    abs_squared,
    as_inexact,
    gain_for,
    is_half,
    largest,
    nan_if_infinite,
    widened,
    with_trailing,
)
from luxpy.core.checks import check_flag, check_groups, check_number, check_shape
from luxpy.core.errors import ArgumentError, ShapeError, naming, warn
from luxpy.kernels.activations import ActivationLike
from luxpy.kernels.fused import fuse

_MOST_LAG = 1e-3  # how far a running statistic may stay from its goal, relative to its size, without a warning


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


@functools.partial(jax.jit, static_argnums=(2, 3))
def _tracked(running: tuple[Any, Any], batch: tuple[Any, Any], count: int, momentum: float) -> tuple[Any, Any]:
    """Move the running mean and variance towards those of the batch."""

    def update(old: jax.Array, new: jax.Array) -> jax.Array:
        new = new.mean(tuple(range(new.ndim - 1)))
        return jax.lax.stop_gradient((1 - momentum) * widened(old) + momentum * new).astype(old.dtype)

    return update(running[0], batch[0]), update(running[1], batch[1] * (count / (count - 1)))


def _warn_if_too_coarse(dtype: np.dtype, momentum: float) -> None:
    """Warn if running statistics of this dtype can stall. An update below half a rounding step is lost."""
    if momentum == 0:
        return
    lag = float(jnp.finfo(dtype).eps) / (2 * momentum)
    if lag <= _MOST_LAG and not is_half(dtype):
        return
    overflow = ", and a variance above 65504 overflows" if dtype == jnp.float16 else ""
    if is_half(dtype):
        fix = "Keep them in float32 with `state = lux.f32(state)`. The norm's output keeps its dtype."
    else:
        fix = "Use a larger momentum, or a wider dtype for the state."
    warn(
        f"The running statistics of a norm are stored in {dtype}, which rounds small updates away. With a momentum "
        f"of {momentum:g} they can stall up to {min(lag, 1):.1%} from the right value{overflow}. {fix}"
    )


def check_epsilon(epsilon: Any) -> float:
    """Require what can be added to a variance."""
    return check_number("epsilon", epsilon, "[0, inf)")


def check_normalized_shape(shape: Any, *, center: bool) -> tuple[int, ...]:
    """Require trailing axes that leave something to normalize."""
    shape = check_shape("shape", shape)
    if not shape or (center and math.prod(shape) == 1):
        raise ArgumentError(
            f"expects a `shape` that holds more than one value, but got {shape}, so the input would be lost. "
            "Give the sizes of the last axes, such as the number of features."
        )
    return shape


def _per_feature(shape: tuple[int, ...], **arrays: Any) -> list[Any]:
    """Require each array to be None or of `shape`."""
    checked = [None if array is None else as_inexact(array) for array in arrays.values()]
    for name, array in zip(arrays, checked, strict=True):
        if array is not None and array.shape != shape:
            raise ShapeError(
                f"expects `{name}` of shape {shape}, like the input's last axes, but got {array.shape}. "
                "Give one entry a feature, and put the features last."
            )
    return checked


def _batch(x: Any, least_axes: int) -> jax.Array:
    x = as_inexact(x)
    expected = f"expects shape (batch, ..., channels), but got {x.shape}."
    if x.ndim < least_axes:
        raise ShapeError(f"{expected} Give it {least_axes} axes or more; for one sample, add the first with `x[None]`.")
    if 0 in x.shape:
        raise ShapeError(f"{expected} Its axis {x.shape.index(0)} is empty: give it at least one entry.")
    return x


def _check_count(count: int, x: jax.Array, unit: str, fix: str) -> None:
    if count == 1:
        raise ShapeError(
            f"expects more than one value {unit} to take statistics of, but got shape {x.shape}, "
            f"so the input would be lost. {fix}"
        )


def normalize_channels(
    x: Any,
    affine: tuple[Any, Any],
    running: tuple[Any, Any],
    activation: ActivationLike,
    *,
    per_sample: bool,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[jax.Array, Any, Any]:
    """Do `batch_norm`, or with `per_sample` `instance_norm`, leaving the subject of errors to the caller."""
    x = _batch(x, 3 if per_sample else 1)
    momentum, epsilon = check_number("momentum", momentum, "[0, 1]"), check_epsilon(epsilon)
    scale, bias, mean, variance = _per_feature(
        x.shape[-1:], scale=affine[0], bias=affine[1], running_mean=running[0], running_var=running[1]
    )
    if (mean is None) != (variance is None):
        raise ArgumentError("expects both `running_mean` and `running_var` or neither, but got one. Give the other.")

    if not check_flag("training", training) and mean is not None:
        return fuse(activation, _by_running, (x, scale, (mean, variance)), bias, epsilon=epsilon), mean, variance

    axes = tuple(range(per_sample, x.ndim - 1))
    count = math.prod(x.shape[axis] for axis in axes)
    if per_sample:
        _check_count(count, x, "in a sample's channel", "Use LayerNorm or GroupNorm on features with no extent.")
    else:
        other = "track running statistics" if mean is None else "predict with `lux.testmode(state)`"
        _check_count(count, x, "a channel", f"Use larger batches (`drop_last=True` drops a short one), or {other}.")
    batch = _over_axes(x, axes, epsilon)
    if mean is not None:
        for dtype in {mean.dtype, variance.dtype}:
            _warn_if_too_coarse(dtype, momentum)
        mean, variance = _tracked((mean, variance), (batch.mean, batch.variance), count, momentum)
    return fuse(activation, _scaled, (batch.y, scale), bias, dtype=_output_dtype(x, scale)), mean, variance


def normalize_groups(
    x: Any, scale: Any, bias: Any, activation: ActivationLike, *, groups: int, epsilon: float
) -> jax.Array:
    """Do `group_norm`, leaving the subject of errors to the caller."""
    x = _batch(x, 2)
    groups = check_groups(groups, channels=x.shape[-1])
    _check_count(math.prod(x.shape[1:]) // groups, x, "a group", "Use fewer groups.")
    scale, bias = _per_feature(x.shape[-1:], scale=scale, bias=bias)
    return fuse(activation, _over_groups, (x, scale), bias, groups=groups, epsilon=check_epsilon(epsilon))


def normalize_trailing(
    x: Any, scale: Any, bias: Any, activation: ActivationLike, *, shape: Any, center: bool, epsilon: float
) -> jax.Array:
    """Do `layer_norm`, or without `center` divide by the root mean square."""
    shape, epsilon = check_normalized_shape(shape, center=center), check_epsilon(epsilon)
    x = as_inexact(with_trailing(x, shape))
    scale, bias = _per_feature(shape, scale=scale, bias=bias)
    return fuse(activation, _over_trailing, (x, scale), bias, rank=len(shape), center=center, epsilon=epsilon)


@naming("batch_norm")
def batch_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    *,
    activation: ActivationLike = None,
    training: bool = True,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
) -> tuple[jax.Array, Any, Any]:
    """Normalize each channel of `x (batch, ..., channels)` over all other axes (Ioffe and Szegedy, 2015).

    Returns `(y, running_mean, running_var)`, with `y = activation((x - mean) / sqrt(var + epsilon) * scale + bias)`.
    The four arrays after `x` are each `(channels,)` or None.

    In training, or with no running statistics, `mean` and `var` are the input's own. Training moves each running
    statistic by `momentum` towards the batch's, with the unbiased variance. They keep their dtype, and no gradient
    flows through them. Training warns if that dtype is too coarse for the momentum, as half precision is.

    Examples:
        >>> y, mean, var = lux.kernels.batch_norm([[1.0], [3.0]], None, None, [0.0], [1.0], momentum=0.5, epsilon=0)
        >>> y.round(3).tolist(), mean.tolist(), var.tolist()
        ([[-1.0], [1.0]], [1.0], [1.5])
    """
    options: dict[str, Any] = {"training": training, "momentum": momentum, "epsilon": epsilon}
    return normalize_channels(x, (scale, bias), (running_mean, running_var), activation, per_sample=False, **options)


@naming("instance_norm")
def instance_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    *,
    activation: ActivationLike = None,
    training: bool = True,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
) -> tuple[jax.Array, Any, Any]:
    """Normalize each sample's channels of `x (batch, *space, channels)` over space (Ulyanov et al., 2016).

    Arguments and results are those of `batch_norm`. The running statistics follow the mean of the samples' own.
    """
    options: dict[str, Any] = {"training": training, "momentum": momentum, "epsilon": epsilon}
    return normalize_channels(x, (scale, bias), (running_mean, running_var), activation, per_sample=True, **options)


@naming("group_norm")
def group_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    *,
    groups: int,
    activation: ActivationLike = None,
    epsilon: float = 1e-5,
) -> jax.Array:
    """Normalize each sample of `x (batch, ..., channels)` within `groups` runs of channels (Wu and He, 2018).

    Returns `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`; `scale` and `bias` are `(channels,)` or None.
    """
    return normalize_groups(x, scale, bias, activation, groups=groups, epsilon=epsilon)


@naming("layer_norm")
def layer_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    *,
    shape: int | tuple[int, ...] | None = None,
    activation: ActivationLike = None,
    epsilon: float = 1e-5,
) -> jax.Array:
    """Normalize `x (..., *shape)` over its trailing `shape`, by default the last axis (Ba et al., 2016).

    Returns `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`; `scale` and `bias` are of `shape`, or None.
    """
    x = as_inexact(x)
    shape = x.shape[-1:] if shape is None else shape
    return normalize_trailing(x, scale, bias, activation, shape=shape, center=True, epsilon=epsilon)
