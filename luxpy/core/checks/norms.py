"""Checks of the normalizations' settings and inputs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.inputs import as_inexact
from luxpy.core.checks.settings import check_number, check_shape
from luxpy.core.checks.values import check_values, poison
from luxpy.core.dtypes import is_half
from luxpy.core.errors import ArgumentError, ShapeError, warn

_MOST_LAG = 1e-3  # how far a running statistic may stay from its goal, relative to its size, without a warning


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


def check_epsilon(value: Any, name: str = "epsilon") -> float:
    """Require what can be added to a variance."""
    return check_number(name, value, "[0, inf)")


def check_normalized_shape(shape: Any, *, center: bool) -> tuple[int, ...]:
    """Require trailing axes that leave something to normalize."""
    shape = check_shape("shape", shape)
    if not shape or (center and math.prod(shape) == 1):
        raise ArgumentError(
            f"expects a `shape` that holds more than one value, but got {shape}, so the input would be lost. "
            "Give the sizes of the last axes, such as the number of features."
        )
    return shape


def per_feature(shape: tuple[int, ...], **arrays: Any) -> list[Any]:
    """Require each array to be None or of `shape`."""
    checked = [None if array is None else as_inexact(array) for array in arrays.values()]
    for name, array in zip(arrays, checked, strict=True):
        if array is not None and array.shape != shape:
            raise ShapeError(
                f"expects `{name}` of shape {shape}, like the input's last axes, but got {array.shape}. "
                "Give one entry a feature, and put the features last."
            )
    return checked


def with_channels(x: Any, least_axes: int) -> jax.Array:
    """Require a floating `(batch, ..., channels)` with that many axes or more, none of them empty."""
    x = as_inexact(x)
    expected = f"expects shape (batch, ..., channels), but got {x.shape}."
    if x.ndim < least_axes:
        raise ShapeError(f"{expected} Give it {least_axes} axes or more; for one sample, add the first with `x[None]`.")
    if 0 in x.shape:
        raise ShapeError(f"{expected} Its axis {x.shape.index(0)} is empty: give it at least one entry.")
    return x


def _check_count(count: int, x: jax.Array, unit: str, fix: str) -> None:
    """Require more than one value to take statistics of."""
    if count == 1:
        raise ShapeError(
            f"expects more than one value {unit} to take statistics of, but got shape {x.shape}, "
            f"so the input would be lost. {fix}"
        )


def check_channel_statistics(x: jax.Array, running: tuple[Any, Any], *, per_sample: bool, momentum: float) -> None:
    """Require an input that has statistics of its own, and warn if the `running` ones could not follow them."""
    count = math.prod(x.shape[per_sample:-1])
    if per_sample:
        _check_count(count, x, "in a sample's channel", "Use LayerNorm or GroupNorm on features with no extent.")
    else:
        other = "track running statistics" if running[0] is None else "predict with `lux.testmode(state)`"
        _check_count(count, x, "a channel", f"Use larger batches (`drop_last=True` drops a short one), or {other}.")
    for dtype in {jnp.result_type(statistic) for statistic in running if statistic is not None}:
        _warn_if_too_coarse(dtype, momentum)


def check_group_statistics(x: jax.Array, groups: int) -> None:
    """Require more than one value in each group of a sample."""
    _check_count(math.prod(x.shape[1:]) // groups, x, "a group", "Use fewer groups.")


def with_real_steps(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Require more than one value a channel at the steps where the mask is true."""
    count = mask.sum() * math.prod(x.shape[2:-1])
    expected = "more than one real value a channel to take statistics of"
    return poison(x, check_values(count, lambda count: count > 1, expected, "Use larger batches."))
