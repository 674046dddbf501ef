"""Checks of a solve's times: its span `tspan`, its saved times `saveat` and its stops `tstops`."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.settings import check_number
from luxpy.core.checks.values import check_values, postpone_check
from luxpy.core.dtypes import ENABLE_X64
from luxpy.core.errors import ArgumentError, DTypeError, ShapeError, StructureError
from luxpy.core.inputs import as_host_array
from luxpy.core.padded import Padded
from luxpy.core.trees import describe

# A dtype resolves a span that is this many times as long as the rounding error of its times. It takes more if single
# times within the span matter, as those of a pulse do, and less for the interval between two stops.
SPAN_RESOLUTION = 4000
INSTANT_RESOLUTION = 30_000
STOP_RESOLUTION = 100
_SHIFT_TIMES = f"Shift the times so that the span starts at 0, or pass float64 values and {ENABLE_X64}."


class Times(NamedTuple):
    """The checked times of a solve.

    Attributes:
        t0: The start of the span.
        t1: The end of the span.
        ts: The saved times, or None to save only the end.
        valid: Whether the traced times are finite, in order and within the span. Bad concrete times raise instead.
        stops: The times that no step crosses, or None.
        given_stops: The stops as they were given: not clipped to the span, and not counted from `origin`.
        origin: None, or the time from which all the others are counted.
    """

    t0: Any
    t1: Any
    ts: Any
    valid: Any
    stops: Any = None
    given_stops: Any = None
    origin: Any = None


def check_span(tspan: Any) -> tuple[Any, Any]:
    """Check that `tspan` holds two scalars, and return them."""
    is_sequence = isinstance(tspan, tuple | list) or np.ndim(tspan) == 1
    if not (is_sequence and len(tspan) == 2 and all(np.ndim(t) == 0 for t in tspan)):
        raise ArgumentError(
            f"expects `tspan` to be (start, end), but got {describe(tspan)}. "
            "Pass two numbers. Any times between them go in `saveat`."
        )
    return tspan[0], tspan[1]


def time_dtypes(tspan: Any, saveat: Any, tstops: Any = None) -> list[Any]:
    """Return the floating dtypes of the given times. Weakly typed numbers and a scalar `saveat` do not count."""
    span = check_span(tspan)
    saveat_is_array = np.ndim(_real("saveat", saveat)) > 0
    given = jax.tree.leaves([span, saveat if saveat_is_array else None, tstops])
    arrays = [as_host_array(t) for t in given if not isinstance(t, int | float) or isinstance(t, np.generic)]
    dtypes = [array.dtype for array in arrays if not getattr(array, "weak_type", False)]
    return [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]


def check_times(tspan: Any, saveat: Any, dtype: Any = np.float64, tstops: Any = None) -> Times:
    """Check the times of a solve that computes in `dtype`, and return them as arrays. `saveat` may have batch axes."""
    t0, t1 = (_real("tspan", t) for t in check_span(tspan))
    ts = _real("saveat", saveat)
    stops = _real("tstops", tstops)
    given_dtypes = time_dtypes(tspan, saveat, tstops)
    if not all(map(is_concrete, jax.tree.leaves((t0, t1, ts, stops)))):
        given_dtypes.append(dtype)
    t0, t1 = (np.asarray(t, float) if is_concrete(t) else t.astype(dtype) for t in (t0, t1))
    slack = _rounding_error(t0, t1, dtype, given_dtypes)

    # `check_values` raises for a bad concrete time, and returns a mask only for a traced time.
    masks = [check_values(t, _is_finite, "a finite `tspan`", "Pass two finite numbers.") for t in (t0, t1)]
    valid = math.prod(mask for mask in masks if mask is not None) == 1

    if ts is not None and ts.size == 0:
        raise ShapeError(
            "expects at least one time in `saveat`, but got none. Leave out `saveat` to save only the final state."
        )
    if ts is not None and ts.ndim == 0:
        ts = _grid(t0, t1, ts, slack)
    elif ts is not None:
        ts, in_order = _within_span("saveat", ts, t0, t1, dtype, slack)
        valid = valid & in_order

    if stops is None or stops.size == 0:
        return Times(t0, t1, ts, valid)
    if stops.ndim > 1:
        raise ShapeError(
            f"expects `tstops` to have one axis, but got shape {stops.shape}. "
            "For different stops in each sample, map `solve` over the samples with jax.vmap."
        )
    clipped, in_order = _within_span("tstops", stops.reshape(-1), t0, t1, dtype, slack)
    return Times(t0, t1, ts, valid & in_order, clipped, stops.reshape(-1))


def _rounding_error(t0: Any, t1: Any, dtype: Any, given_dtypes: list[Any]) -> Any:
    """Return by how much rounding may have moved a time. The last entry of arange(0, 0.4, 0.1) is above 0.3."""
    xp: Any = np if is_concrete(t0) and is_concrete(t1) else jnp
    with np.errstate(invalid="ignore"):  # an infinite span is reported by the caller
        largest, span = xp.maximum(abs(t0), abs(t1)), abs(t1 - t0)
        as_given = largest * max(float(jnp.finfo(kind).eps) for kind in [np.float64, *given_dtypes])
        return 2 * xp.maximum(as_given, float(jnp.finfo(dtype).eps) * xp.minimum(largest, 2 * span))


def is_far(times: Times) -> bool:
    """Tell whether the span is known, and further from zero than it is long."""
    if not (is_concrete(times.t0) and is_concrete(times.t1)):
        return False
    return abs(float(times.t0)) > abs(float(times.t1) - float(times.t0))


def check_resolution(times: Times, dtype: Any, least: int) -> None:
    """Raise if a span that is far from zero is shorter than `least` times the rounding error of its times."""
    if is_far(times):
        t0, t1 = float(times.t0), float(times.t1)
        if 0 < abs(t1 - t0) < least * float(jnp.finfo(dtype).eps) * max(abs(t0), abs(t1)):
            raise ArgumentError(
                f"expects a span whose times {jnp.dtype(dtype)} can tell apart, but got ({t0}, {t1}). {_SHIFT_TIMES}"
            )


def from_origin(times: Times, dtype: Any, *, reads_time: bool, has_switches: bool, jump_reads_time: bool) -> Times:
    """Count known times that are far from zero from the start of the span, so that `dtype` keeps their resolution.

    Raise if `dtype` cannot resolve times that are traced, or that the user's functions receive.
    """
    are_known = all(map(is_concrete, jax.tree.leaves(times)))
    if reads_time or not are_known:
        check_resolution(times, dtype, INSTANT_RESOLUTION if has_switches or not are_known else SPAN_RESOLUTION)
    if not are_known:
        return times
    if times.stops is not None and (reads_time or jump_reads_time):
        _check_stops(times, dtype, jump_reads_time=jump_reads_time)
    if not is_far(times):
        return times
    t0 = float(times.t0)
    start, end, ts, stops = jax.tree.map(lambda t: t - t0, (times.t0, times.t1, times.ts, times.stops))
    return times._replace(t0=start, t1=end, ts=ts, stops=stops, origin=times.t0)


def _check_stops(times: Times, dtype: Any, *, jump_reads_time: bool) -> None:
    """Raise if the user's functions could not tell two stops apart."""
    t0, t1, stops = float(times.t0), float(times.t1), np.unique(times.stops)
    gaps = np.diff(stops)
    rounding = float(jnp.finfo(dtype).eps) * max(abs(t0), abs(t1))
    are_blurred = abs(t0) > STOP_RESOLUTION * abs(t1 - t0) and (gaps < STOP_RESOLUTION * rounding).any()
    are_merged = jump_reads_time and len(np.unique(stops.astype(jnp.result_type(float)))) < len(stops)
    if are_blurred or are_merged:
        raise ArgumentError(
            f"expects `tstops` that {jnp.dtype(dtype)} can tell apart, because `f` or `jump` reads the time, but "
            f"two stops near {stops[gaps.argmin()]} are only {gaps.min():g} apart. {_SHIFT_TIMES}"
        )


def _is_finite(t: Any) -> Any:
    return abs(t) < math.inf


def check_step(name: str, step: float | None, times: Times, dtype: Any) -> None:
    """Check that a step size is well above the rounding error of the time. Otherwise the solve would hardly advance."""
    if step is None or not (is_concrete(times.t0) and is_concrete(times.t1)):
        return
    largest_time = max(abs(float(times.t0)), abs(float(times.t1)))
    if step < 8 * float(jnp.finfo(dtype).eps) * largest_time:
        raise ArgumentError(
            f"expects a `{name}` that {jnp.dtype(dtype)} can add to a time of {largest_time:g}, but got {step:g}. "
            f"Pass a larger `{name}`, or pass float64 values and {ENABLE_X64}."
        )


def _within_span(name: str, ts: Any, t0: Any, t1: Any, dtype: Any, slack: Any) -> tuple[Any, Any]:
    """Check that times lie within the span and follow its direction.

    Return the times clipped to the span, and whether they passed. Concrete times that do not pass raise.
    """
    are_concrete = all(map(is_concrete, (t0, t1, ts)))
    xp: Any = np if are_concrete else jnp
    ts = xp.asarray(ts, float if are_concrete else dtype)
    low, high = xp.minimum(t0, t1), xp.maximum(t0, t1)
    previous = xp.concatenate([ts[..., :1], ts[..., :-1]], axis=-1)
    inside = (low - slack <= ts) & (ts <= high + slack)
    ordered = (ts - previous) * xp.sign(t1 - t0) >= 0
    if are_concrete:
        check_values(ts, lambda _: inside, f"`{name}` to lie within `tspan`", "Widen the span, or remove that time.")
        check_values(ts, lambda _: ordered, f"`{name}` to be ordered in the direction of `tspan`", "Sort the times.")
    else:
        postpone_check(name)
    clipped = xp.where(ts < low, low, xp.where(ts > high, high, ts))
    return clipped, (inside & ordered).all(axis=-1)


def _real(name: str, times: Any) -> Any:
    """Convert the argument `name` to an array of real numbers. Every argument but `tspan` may be None."""
    if times is None and name != "tspan":
        return None
    if isinstance(times, Padded):
        raise StructureError(
            f"expects an array for `{name}`, but got a Padded. To give several solves equally many times, fill up "
            "each list of times with the end of the span, and use jax.vmap."
        )
    array = as_host_array(times)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise DTypeError(f"expects real numbers for `{name}`, but got {array.dtype}. Pass floats or integers.")
    return array


def _grid(t0: Any, t1: Any, step: Any, slack: Any) -> np.ndarray:
    """Return the times `t0, t0 ± step, t0 ± 2 step, ...` that come before `t1`, followed by `t1`."""
    if not all(map(is_concrete, (t0, t1, step))):
        raise ArgumentError(
            "expects `tspan` and `saveat` to be concrete when `saveat` is a step, because they set the shape of the "
            "result, but got a traced value. Pass an array of times as `saveat`, such as jnp.linspace(t0, t1, 11)."
        )
    if jnp.issubdtype(step.dtype, jnp.floating):
        slack = max(slack, 2 * float(jnp.finfo(step.dtype).eps) * abs(t1 - t0))
    step = check_number("saveat", step, "(0, inf)")
    # A grid point within rounding error of the end is left out, so that the end does not appear twice.
    count = math.ceil((abs(t1 - t0) - slack) / step)
    return np.append(t0 + np.sign(t1 - t0) * step * np.arange(count), t1)
