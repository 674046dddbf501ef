"""A whole solve: from the user's times to a time that increases, and from the solver's states to the solution.

The solver steps between fixed times, so its derivative rules need to know only the system and the initial state. This
file adds the derivatives with respect to the span, the saved times and the time of an event.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from luxpy.diffeq.adjoint import with_adjoint
from luxpy.diffeq.control import Limits
from luxpy.diffeq.derivatives import constant, fixed_times, if_any, is_differentiated, spoil_derivatives
from luxpy.diffeq.method import Method
from luxpy.diffeq.run import Problem, Report, States
from luxpy.diffeq.sensitivities import with_sensitivities
from luxpy.diffeq.smoothness import has_many_kinks
from luxpy.diffeq.solution import Ending, Solution
from luxpy.diffeq.steppers import is_implicit, needs_earlier_steps
from luxpy.diffeq.system import System, shortest_step
from luxpy.diffeq.time_shifts import moved, shift_of, shift_of_root
from luxpy.diffeq.times import Times
from luxpy.diffeq.traced import TracedField, with_forward_mode

LEAST_STEPS = 10  # the default `dtmax` is at most the span divided by this number


class Functions(NamedTuple):
    """The user's functions, for a state that is one real vector. They close over nothing: every array is a leaf."""

    field: TracedField
    jump: TracedField | None
    event: TracedField | None


def integrate(functions: Functions, y0: jax.Array, times: Times, method: Method) -> Solution:
    """Solve a problem. The solution's `u` has shape `(time, y0.size)`, and its times count from `times.origin`."""
    method = method.for_state(y0).replace(has_kinks=has_many_kinks(functions.field, y0))
    # The backward pass takes each step alone. With fixed steps, no error control would make up for that.
    is_forward = method.gradient == "forward" or (method.dt is not None and needs_earlier_steps(method))
    if is_forward:
        functions = with_forward_mode(functions)
    if method.gradient == "backsolve":
        t0, t1, ts = fixed_times((times.t0, times.t1, times.ts))
        times = times._replace(t0=t0, t1=t1, ts=ts)

    system, start, end, ts = _increasing(functions, times, method)
    times_move = method.has_traced_times and is_differentiated(times)
    method, limits = _limits(functions, method, *constant((start, end, ts)))

    # The solve starts at a fixed time. Moving the state back to that time gives it the derivative -f * d(start).
    first = if_any(times_move, lambda: moved(system.rate, y0, constant(start), -shift_of(start)), y0)
    problem = Problem(system, first, *constant((start, end, ts, limits, functions.event)))
    states, report = (with_sensitivities if is_forward else with_adjoint)(problem, method=method)[:2]
    report = constant(report)
    ending = jnp.where(times.valid, report.ending, Ending.BAD_TIMES)
    success = ending <= Ending.EVENT

    inputs = eqx.filter((functions, y0, times), eqx.is_inexact_array)
    if ts is None:
        shift, last = _at_the_end(system, functions.event, states.last, report, shift_of(end), times_move)
        ys = jnp.where(success, last, jnp.nan)[None]
        t = times.t1
        if functions.event is not None:
            t = spoil_derivatives(
                jnp.where(ending == Ending.EVENT, system.direction * (report.t + shift), t), inputs, success
            )
        t = t[None]
    else:
        ys = jnp.where(times.valid, _rows(system, states, report, ts, times_move), jnp.nan)
        t = times.ts
    ys = spoil_derivatives(jnp.where(jnp.isfinite(ys), ys, jnp.nan), inputs, success)
    if ts is not None and functions.event is not None:  # the cotangent of a row after the event may be NaN
        ys = jnp.where(((ending == Ending.EVENT) & (ts > report.t))[:, None], jnp.nan, ys)
    return Solution(t, ys, success, report.steps, ending)


def _increasing(functions: Functions, times: Times, method: Method) -> tuple[System, Any, Any, Any]:
    """Return the system, the start, the end and the saved times, in a time that increases."""
    direction = jnp.where(times.t1 < times.t0, -1, 1).astype(times.t0.dtype)
    # Invalid times are all set to zero, so that the solve takes no step.
    given = times.t0, times.t1, times.ts, times.stops
    start, end, ts, stops = jax.tree.map(lambda t: jnp.where(times.valid, direction * t, 0), given)
    if ts is not None and stops is not None:
        ts = _on_stops(ts, stops, times.origin)
    mode_size = functions.field.mode_size if method.dt is None else 0
    jump_times = None if functions.jump is None else constant(times.given_stops)
    return (
        System(functions.field, functions.jump, stops, jump_times, direction, times.origin, mode_size),
        start,
        end,
        ts,
    )


def _on_stops(ts: jax.Array, stops: jax.Array, origin: jax.Array | None) -> jax.Array:
    """Move each saved time that is a rounding error before a stop onto that stop, and keep its derivatives.

    For example, 3 * 0.7 is just below 2.1. Its row must hold the state after a jump at 2.1.
    """
    values, stops = constant((ts, stops))
    rounding = shortest_step(values) + (0 if origin is None else 2 * 2.0**-52 * abs(origin))
    stops_passed = jnp.searchsorted(stops, values + rounding, side="right")
    snapped = jnp.where(stops_passed > 0, jnp.maximum(values, stops[stops_passed - 1]), values)
    return snapped + shift_of(ts)


def _limits(functions: Functions, method: Method, start: Any, end: Any, ts: Any) -> tuple[Method, Limits]:
    """Return the limits on the step size: `dtmax` if it is given, or else the default limits.

    Error control cannot see a short and smooth input between the stages of a step. So there are default limits if the
    field depends on the time. They also keep the search for an event within steps of a modest length.
    """
    longest = None
    if method.dtmax is not None:
        longest = None if method.dtmax == jnp.inf else jnp.asarray(method.dtmax, start.dtype)
    elif functions.field.reads_time or functions.event is not None:
        longest = (end - start) / LEAST_STEPS
        method = method.replace(limits_by_interval=True)
    may_be_implicit = method.solver == "auto" or is_implicit(method)
    if ts is None or not (method.limits_by_interval or may_be_implicit):
        return method, Limits(longest)
    edges = jnp.concatenate([start[None], ts, end[None], jnp.full(1, jnp.inf, ts.dtype)])
    return method, Limits(longest, edges, jnp.searchsorted(edges, edges, side="right").astype(jnp.int32))


def _at_the_end(
    system: System, event: TracedField | None, last: jax.Array, report: Report, shift: jax.Array, times_move: Any
) -> tuple[jax.Array, jax.Array]:
    """Return the shift of the time at which the solve ends, and the state there. `shift` is that of the span's end."""
    t, near = report.t, last
    if system.stops is not None:
        t += system.resolution(t)  # the end may be a stop, which has been passed
    is_event: Any = False
    if event is not None and report.near is not None:
        is_event = report.ending == Ending.EVENT
        # The field may be discontinuous at the event, so it is evaluated at the state just before the event.
        is_within_step = is_event & ~report.is_by_jump
        near = jnp.where(is_within_step, report.near + shift_of(last), last)
        t = jnp.where(is_within_step, report.t - system.resolution(report.t), t)

        def g(y: jax.Array, t: jax.Array) -> jax.Array:
            return event(y, system.users_time(t))

        def shift_of_event() -> jax.Array:
            by_state, by_time = jax.grad(g, (0, 1))(near, t)
            slope = jnp.where(is_within_step, by_state @ system.rate(near, t) + by_time, jnp.inf)
            return shift_of_root(system.rate, g, near, t, slope)

        if system.stops is not None:
            shift = jnp.where(report.is_by_jump, shift_of(system.stops[report.passed - 1]), shift)
        shift = jnp.where(is_within_step, if_any(is_within_step, shift_of_event, shift), shift)

    def moved_last() -> jax.Array:
        return constant(last) + shift_of(moved(system.rate, near, t, shift))

    # Under vmap, `if_any` moves the state of every member if one member needs it. `where` undoes that for the others.
    return shift, jnp.where(times_move | is_event, if_any(times_move | is_event, moved_last, last), last)


def _rows(system: System, states: States, report: Report, ts: jax.Array, times_move: Any) -> jax.Array:
    """Return the state at each saved time, or NaN if the solve has not reached that time."""
    values = constant(ts)
    is_reached = values <= report.t
    rows = jnp.where((values < report.t)[:, None], states.rows, states.last)  # type: ignore[arg-type]
    row_times = jnp.minimum(values, report.t)
    if system.stops is not None:
        row_times += system.resolution(row_times)  # a row at a stop is the state after the stop

    def moved_rows() -> jax.Array:
        shifts = jnp.where(is_reached, shift_of(ts), 0)
        return jax.lax.map(lambda row: moved(system.rate, *row), (rows, row_times, shifts))

    return jnp.where(is_reached[:, None], if_any(times_move, moved_rows, rows), jnp.nan)
