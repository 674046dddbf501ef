"""The span of a solve, the times at which it is saved, and its stops."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.settings import check_number
from luxpy.core.checks.values import check_values
from luxpy.core.dtypes import ENABLE_X64
from luxpy.core.errors import ArgumentError, DTypeError, ShapeError
from luxpy.core.inputs import as_host_array
from luxpy.core.trees import describe


class Times(NamedTuple):
    """The span, the times to save at or None for the end, whether the traced times are valid, and the stops or None."""

    t0: Any
    t1: Any
    ts: Any
    valid: Any
    stops: Any = None


def check_span(tspan: Any) -> tuple[Any, Any]:
    """Require a start and an end."""
    is_sequence = isinstance(tspan, tuple | list) or np.ndim(tspan) == 1
    if not (is_sequence and len(tspan) == 2 and all(np.ndim(t) == 0 for t in tspan)):
        raise ArgumentError(
            f"expects `tspan` to be (start, end), but got {describe(tspan)}. Times in between go in `saveat`."
        )
    return tspan[0], tspan[1]


def time_dtypes(tspan: Any, saveat: Any, tstops: Any = None) -> list[Any]:
    """Return the floating dtypes that the times were given in. Python's numbers, and a step, have none."""
    given = jax.tree.leaves([check_span(tspan), saveat if np.ndim(_real("saveat", saveat)) else None, tstops])
    firm = [t.dtype for t in given if hasattr(t, "dtype") and not getattr(t, "weak_type", False)]
    return [dtype for dtype in firm if jnp.issubdtype(dtype, jnp.floating)]


def check_times(tspan: Any, saveat: Any, dtype: Any = np.float64, tstops: Any = None) -> Times:
    """Return the times in one form, for a solve in `dtype`. `saveat` may have leading axes."""
    t0, t1 = (_real("tspan", t) for t in check_span(tspan))
    ts, stops = _real("saveat", saveat), _real("tstops", tstops)
    rounding = max(float(jnp.finfo(kind).eps) for kind in [dtype, *time_dtypes(tspan, saveat, tstops)])
    t0, t1 = (np.asarray(t, float) if is_concrete(t) else t.astype(dtype) for t in (t0, t1))
    finite = [check_values(t, lambda t: abs(t) < math.inf, "a finite `tspan`", "Give two numbers.") for t in (t0, t1)]
    valid = math.prod(mask for mask in finite if mask is not None) == 1
    if is_concrete(t0) and is_concrete(t1):
        _check_resolution(float(t0), float(t1), dtype)

    if ts is not None and ts.size == 0:
        raise ShapeError("expects at least one time in `saveat`, but got none. Leave it out to get the end alone.")
    if ts is not None and ts.ndim == 0:
        ts = _grid(t0, t1, ts, rounding)
    elif ts is not None:
        ts, in_order = _within_span("saveat", ts, t0, t1, dtype, rounding)
        valid = valid & in_order

    if stops is None or stops.size == 0:
        return Times(t0, t1, ts, valid)
    if stops.ndim > 1:
        raise ShapeError(
            f"expects `tstops` to have one axis, but got shape {stops.shape}. "
            "For different stops in each sample, map `solve` over the samples with jax.vmap."
        )
    stops, in_order = _within_span("tstops", stops.reshape(-1), t0, t1, dtype, rounding)
    return Times(t0, t1, ts, valid & in_order, stops)


def check_step(name: str, step: float | None, times: Times, dtype: Any) -> None:
    """Require a step that is long enough to move the time. Otherwise the solve would take almost for ever."""
    if step is not None and is_concrete(times.t0) and is_concrete(times.t1):
        latest = max(abs(float(times.t0)), abs(float(times.t1)))
        if step < 8 * float(jnp.finfo(dtype).eps) * latest:
            raise ArgumentError(
                f"expects a `{name}` that {jnp.dtype(dtype)} can add to a time of {latest:g}, but got {step:g}. "
                f"Pass a longer step, or give float64 values and {ENABLE_X64}."
            )


def _within_span(name: str, ts: Any, t0: Any, t1: Any, dtype: Any, rounding: float) -> tuple[Any, Any]:
    """Require times within the span and in its order. Return them, and whether traced ones are."""
    xp: Any = np if all(map(is_concrete, (t0, t1, ts))) else jnp
    ts = xp.asarray(ts, float if xp is np else dtype)
    low, high = xp.minimum(t0, t1), xp.maximum(t0, t1)
    slack = 2 * rounding * xp.maximum(abs(t0), abs(t1))  # the last of arange(0, 0.4, 0.1) is above 0.3
    before = xp.concatenate([ts[..., :1], ts[..., :-1]], axis=-1)
    inside, ordered = (low - slack <= ts) & (ts <= high + slack), (ts - before) * xp.sign(t1 - t0) >= 0
    if xp is np:
        check_values(ts, lambda _: inside, f"`{name}` to lie within `tspan`", "Widen the span, or drop that time.")
        check_values(ts, lambda _: ordered, f"`{name}` to run the way `tspan` does", "Sort it.")
    return xp.where(ts < low, low, xp.where(ts > high, high, ts)), (inside & ordered).all(axis=-1)


def _real(name: str, times: Any) -> Any:
    if times is None and name != "tspan":
        return None
    array = as_host_array(times)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise DTypeError(f"expects real numbers for `{name}`, but got {array.dtype}. Convert them.")
    return array


def _check_resolution(t0: float, t1: float, dtype: Any) -> None:
    if 0 < abs(t1 - t0) < 1000 * float(jnp.finfo(dtype).eps) * max(abs(t0), abs(t1)):
        raise ArgumentError(
            f"expects a span whose times {jnp.dtype(dtype)} can tell apart, but got ({t0}, {t1}). "
            f"Count time from the start of the span, or give float64 values and {ENABLE_X64}."
        )


def _grid(t0: Any, t1: Any, step: Any, rounding: float) -> np.ndarray:
    """Return the times a step apart from the start, and the end."""
    if not all(map(is_concrete, (t0, t1, step))):
        raise ArgumentError(
            "expects `tspan` and the step to be concrete when `saveat` is a step, as they set the result's shape, "
            "but got a traced one. Give an array of times, such as jnp.linspace(t0, t1, 11)."
        )
    if jnp.issubdtype(step.dtype, jnp.floating):
        rounding = max(rounding, float(jnp.finfo(step.dtype).eps))
    step = check_number("saveat", step, "(0, inf)")
    count = math.ceil((abs(t1 - t0) - 2 * rounding * max(abs(t0), abs(t1))) / step)
    return np.append(t0 + np.sign(t1 - t0) * step * np.arange(count), t1)
