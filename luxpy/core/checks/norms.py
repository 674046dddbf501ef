"""Checks of the settings and inputs of the normalization layers and kernels."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.inputs import as_inexact
from luxpy.core.checks.settings import check_number, check_shape
from luxpy.core.checks.values import check_values, poison
from luxpy.core.dtypes import is_half
from luxpy.core.errors import ArgumentError, DTypeError, ShapeError

_MOST_LAG = 1e-3  # the largest relative error of a running statistic that is accepted


def _refuse_if_too_coarse(dtype: np.dtype, momentum: float) -> None:
    """Raise if running statistics of this dtype can stop changing before they reach the right value.

    An update adds `momentum * (new - old)`, and rounding loses it if it is below `eps / 2 * old`. So the statistic can
    stall at a relative error, the lag, of `eps / (2 * momentum)`.
    """
    if momentum == 0:
        return
    lag = float(jnp.finfo(dtype).eps) / (2 * momentum)
    if lag <= _MOST_LAG and not is_half(dtype):
        return
    if is_half(dtype):
        fix = "Keep them in float32 with `state = lux.f32(state)`. The dtype of the layer's output will not change."
    else:
        fix = "Use a larger momentum, or a wider dtype for the state."
    raise DTypeError(
        f"expects running statistics that can follow small updates, but they are stored in {dtype}. With a momentum of "
        f"{momentum:g}, they could stall up to {min(lag, 1):.1%} from the right value. {fix}"
    )


def check_epsilon(value: Any, name: str = "epsilon") -> float:
    """Require a finite number that is not negative, since it is added to a variance."""
    return check_number(name, value, "[0, inf)")


def check_normalized_shape(shape: Any, *, center: bool) -> tuple[int, ...]:
    """Require the sizes of the trailing axes to normalize over.

    With `center` the mean is subtracted, so a shape that holds a single value would always give 0.
    """
    shape = check_shape("shape", shape)
    if not shape or (center and math.prod(shape) == 1):
        raise ArgumentError(
            f"expects a `shape` that holds more than one value, but got {shape}. Normalizing a single value discards "
            "its size. Pass the sizes of the input's last axes, such as the number of features."
        )
    return shape


def per_feature(shape: tuple[int, ...], **arrays: Any) -> list[Any]:
    """Require each named array to be None or to have this `shape`. Return them in order, as floating arrays."""
    checked = [None if array is None else as_inexact(array) for array in arrays.values()]
    for name, array in zip(arrays, checked, strict=True):
        if array is not None and array.shape != shape:
            raise ShapeError(
                f"expects `{name}` of shape {shape}, like the input's last axes, but got {array.shape}. "
                "Pass one entry per feature, and put the features on the input's last axes."
            )
    return checked


def with_channels(x: Any, least_axes: int) -> jax.Array:
    """Require an array `(batch, ..., channels)` with at least `least_axes` axes and no empty axis. Make it floating."""
    x = as_inexact(x)
    expected = f"expects shape (batch, ..., channels), but got {x.shape}."
    if x.ndim < least_axes:
        raise ShapeError(
            f"{expected} Pass an array with {least_axes} axes or more. "
            "For a single sample, add the batch axis with `x[None]`."
        )
    if 0 in x.shape:
        raise ShapeError(f"{expected} Its axis {x.shape.index(0)} is empty. Pass at least one entry on every axis.")
    return x


def _check_count(count: int, x: jax.Array, unit: str, fix: str) -> None:
    """Require more than one value in each mean and variance. `unit` names the set of values, as in "per group"."""
    if count == 1:
        raise ShapeError(
            f"expects more than one value {unit} to compute a mean and a variance, but got shape {x.shape}. "
            f"A single value would always be normalized to 0. {fix}"
        )


def check_channel_statistics(x: jax.Array, running: tuple[Any, Any], *, per_sample: bool, momentum: float) -> None:
    """Require enough values to compute each channel's statistics, and raise if the `running` statistics can stall."""
    if per_sample:
        count = math.prod(x.shape[1:-1])
        fix = "If the input has no spatial extent, use LayerNorm or GroupNorm."
        _check_count(count, x, "per channel in each sample", fix)
    else:
        count = math.prod(x.shape[:-1])
        alternative = "track running statistics" if running[0] is None else "predict with `lux.testmode(state)`"
        fix = f"Use larger batches (`drop_last=True` drops a short last batch), or {alternative}."
        _check_count(count, x, "per channel", fix)
    for dtype in {jnp.result_type(statistic) for statistic in running if statistic is not None}:
        _refuse_if_too_coarse(dtype, momentum)


def check_group_statistics(x: jax.Array, groups: int) -> None:
    """Require more than one value in each group of a sample."""
    _check_count(math.prod(x.shape[1:]) // groups, x, "per group", "Use fewer groups.")


def with_real_steps(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Require more than one value per channel at the real (unpadded) steps, where the mask is true.

    A traced mask cannot be read while tracing. Then the result is `x`, or NaN if there are too few values.
    """
    count = mask.sum() * math.prod(x.shape[2:-1])
    expected = "more than one real value per channel, not counting padding, to compute a mean and a variance"
    valid = check_values(count, lambda count: count > 1, expected, "Use larger batches.")
    return poison(x, valid)
