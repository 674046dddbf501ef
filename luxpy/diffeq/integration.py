"""A whole solve, as a scan over its pieces.

The stops cut the span into *pieces*, and the *edges* are the ends of the pieces: `t0`, the stops and `t1`. Each
iteration applies the jump at the start of a piece and then solves the piece between fixed times. So the derivative
rules of a piece need to know only its field and its initial state. JAX differentiates the jumps and the scan, and
`moving.py` adds the derivatives with respect to times.

All times are multiplied by `direction`, which is 1 or -1, so that time increases. A *row* is the state at one saved
time.
"""

import functools
from typing import Any, NamedTuple, cast

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from luxpy.core.errors import warn
from luxpy.core.trees import Tree, describe
from luxpy.diffeq.adjoint import with_adjoint
from luxpy.diffeq.control import Limits, shortest_step
from luxpy.diffeq.derivatives import by_jacobian, constant, fixed_times, if_any, is_differentiated, spoil_derivatives
from luxpy.diffeq.fields import Rate, reads_time, with_forward_mode
from luxpy.diffeq.kinks import has_many_kinks
from luxpy.diffeq.method import Method
from luxpy.diffeq.moving import moved, shift_of, shift_of_event
from luxpy.diffeq.piece import Piece, Report, States, advance
from luxpy.diffeq.sensitivities import with_sensitivities
from luxpy.diffeq.solution import Ending, Solution
from luxpy.diffeq.times import Times
from luxpy.diffeq.traced import TracedField
from luxpy.diffeq.trail import RECENT

LEAST_STEPS = 10  # the default `dtmax` is at most the span divided by this number


class Problem(NamedTuple):
    """An initial value problem for one real vector. Its functions close over nothing: every traced value is a leaf."""

    field: TracedField
    y0: jax.Array
    times: Times
    jump: TracedField | None
    event: TracedField | None


class _Event(NamedTuple):
    """The user's event function, written in a time that always increases."""

    f: TracedField
    direction: jax.Array

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return self.f(y, self.direction * t)


class _Reached(NamedTuple):
    """The carry of the scan over the pieces.

    Attributes:
        t: The time that the solve has reached.
        y: The state at `t`, before any jump there.
        rows: The states at the saved times, or None without `saveat`. A row that has not been reached is NaN.
        sign: The sign of the event function, or 0 if that function has been zero so far.
        ending: Why the solve has stopped, or `Ending.END` while it continues.
        steps: The number of steps that were tried.
        counted: How many of those steps count towards `max_steps`.
    """

    t: jax.Array
    y: jax.Array
    rows: Any
    sign: jax.Array
    ending: jax.Array
    steps: jax.Array
    counted: jax.Array


@jax.jit  # a `TracedField` is compared by its jaxpr, so this cache cannot hide a change in the user's code
def integrate(problem: Problem, method: Method) -> Solution:
    """Solve a problem. The solution's `u` has shape `(time, y0.size)`."""
    method = method.for_state(problem.y0).replace(has_kinks=has_many_kinks(problem.field, problem.y0))
    if method.gradient == "forward":
        problem = with_forward_mode(problem)
    times = problem.times
    if method.gradient == "backsolve":
        t0, t1, ts = fixed_times((times.t0, times.t1, times.ts))
        problem = problem._replace(times=times._replace(t0=t0, t1=t1, ts=ts))

    solve = functools.partial(_solve, method)
    if method.gradient == "forward" and (method.dt is not None or times.stops is not None):
        # Fixed steps use Diffrax's ForwardMode, which reverse mode cannot differentiate. Stops use a scan, in which
        # JAX keeps a custom rule for first derivatives only. A Jacobian of the whole solve avoids both limits.
        (t, ys), (ending, steps) = by_jacobian(problem, f=solve, jacobian=jax.jacfwd)
    else:
        (t, ys), (ending, steps) = solve(problem)

    success = ending <= Ending.EVENT
    inputs = eqx.filter(problem, eqx.is_inexact_array)
    ys = spoil_derivatives(ys, inputs, success)
    if times.ts is None:
        if problem.event is None:
            final_time = times.t1
        else:
            final_time = jnp.where(ending == Ending.EVENT, t, times.t1)
            final_time = spoil_derivatives(final_time, inputs, success)
        return Solution(final_time[None], ys, success, steps, ending)
    if problem.event is not None:
        is_after_event = (ending == Ending.EVENT) & ((times.ts - t) * (times.t1 - times.t0) > 0)
        ys = jnp.where(is_after_event[:, None], jnp.nan, ys)
    return Solution(times.ts, ys, success, steps, ending)


def _solve(method: Method, problem: Problem) -> Tree:
    """Solve all pieces. Return `(last time, saved states)`, which have derivatives, and `(ending, steps)`."""
    times, y0 = problem.times, problem.y0
    direction = jnp.where(times.t1 < times.t0, -1, 1).astype(y0.dtype)
    stops = jnp.zeros(0, y0.dtype) if times.stops is None else times.stops

    # Invalid times are all set to zero, so that every piece is empty.
    edges = direction * jnp.concatenate([times.t0[None], stops, times.t1[None]])
    edges = jnp.where(times.valid, edges, 0)
    ts = None
    if times.ts is not None:
        ts = jnp.where(times.valid, direction * times.ts, 0)
        ts = _on_stops(ts, edges[1:-1])
    times_move = method.has_traced_times and is_differentiated(times)
    one_piece = functools.partial(_one_piece, problem, method, direction, edges, ts, times_move)

    ending = jnp.where(times.valid, Ending.END, Ending.BAD_TIMES).astype(jnp.int32)
    rows = None if ts is None else jnp.full((len(ts), y0.size), jnp.nan, y0.dtype)
    reached = _Reached(
        t=edges[0],
        y=y0,
        rows=rows,
        sign=jnp.zeros((), y0.dtype),
        ending=ending,
        steps=jnp.int32(0),
        counted=jnp.int32(0),
    )
    if times.stops is None:
        reached = one_piece(reached, 0)
    else:
        indices = jnp.arange(len(edges) - 1)
        reached, _ = jax.lax.scan(lambda before, index: (one_piece(before, index), None), reached, indices)

    saved = reached.rows
    if ts is None:
        saved = jnp.where(reached.ending <= Ending.EVENT, reached.y, jnp.nan)[None]
    last_time = direction * reached.t
    saved = jnp.where(jnp.isfinite(saved), saved, jnp.nan)
    return (last_time, saved), (reached.ending, reached.steps)


def _on_stops(ts: jax.Array, stops: jax.Array) -> jax.Array:
    """Move each saved time that is a rounding error before a stop onto that stop, and keep its derivatives.

    For example, 3 * 0.7 is just below 2.1. Its row must hold the state after a jump at 2.1.
    """
    if not stops.size:
        return ts
    values, stops = constant((ts, stops))
    stops_passed = jnp.searchsorted(stops, values + shortest_step(values), side="right", method="compare_all")
    snapped = jnp.where(stops_passed > 0, jnp.maximum(values, stops[stops_passed - 1]), values)
    return snapped + shift_of(ts)


def _one_piece(
    problem: Problem,
    method: Method,
    direction: jax.Array,
    edges: jax.Array,
    ts: jax.Array | None,
    times_move: jax.Array | bool,
    before: _Reached,
    index: Any,
) -> _Reached:
    """Apply the jump at the start of piece `index`, and solve the piece.

    Once the solve has ended, the remaining pieces have length zero. `times_move` says whether a derivative is being
    taken with respect to any time.
    """
    is_last = index == len(edges) - 2
    is_running = before.ending == Ending.END

    # Every piece but the first starts at a stop, where the state jumps.
    y = before.y
    if problem.jump is not None:
        y = jax.lax.cond(is_running & (index > 0), problem.jump.__call__, lambda y, _: y, y, direction * before.t)
    ending = jnp.where(is_running & ~jnp.isfinite(y).all(), Ending.NOT_FINITE, before.ending)

    # The jump itself can change the sign of the event function, which ends the solve.
    event = None if problem.event is None else _Event(problem.event, direction)
    sign = before.sign
    if event is not None:
        sign = jnp.sign(constant(event(y, before.t)))
        jump_crosses = (before.t > edges[0]) & (before.sign != 0) & (before.sign * sign <= 0)
        ending = jnp.where((ending == Ending.END) & jump_crosses, Ending.EVENT, ending)
    end = jnp.where(ending == Ending.END, edges[index + 1], before.t)

    # The piece starts at a fixed time. Moving the state back to that time gives it the derivative -f * d(start).
    field = Rate(problem.field, direction, _window(constant(edges), index))
    start = constant(before.t)
    y0 = if_any(times_move, lambda: moved(field, y, before.t, -shift_of(before.t)), y)
    limits = _limits(problem, method, edges, ts)
    budget = method.max_steps - before.counted
    not_differentiated = constant((start, end, ts, limits, event, sign, budget))
    states, report = _solve_piece(Piece(field, y0, *not_differentiated), method)

    # The piece also ends at a fixed time. `shift` carries the derivatives of the true end: a stop, `t1` or the event.
    is_event = event is not None and report.ending == Ending.EVENT
    shift = shift_of(end)
    near = states.last
    if event is not None:
        # The field may be discontinuous at the event, so it is evaluated at the state just before the event.
        near = jnp.where(is_event, constant(report.near) + shift_of(near), near)
        find_shift = functools.partial(shift_of_event, field, event, near, report.t, jnp.asarray(is_event))
        shift = jnp.where(is_event, if_any(is_event, find_shift, shift), shift)

    def moved_last() -> jax.Array:
        return constant(states.last) + shift_of(moved(field, near, report.t, shift))

    # Under vmap, `if_any` moves the state of every member if one member needs it. `where` undoes that for the others.
    last = jnp.where(times_move | is_event, if_any(times_move | is_event, moved_last, states.last), states.last)
    if event is not None:
        # An event function that was zero at the start may have a sign by now, which the next jump can change.
        sign = jnp.where(sign == 0, jnp.sign(constant(event(states.last, report.t))), sign)
    ending = jnp.where(ending == Ending.END, report.ending, ending)

    rows = before.rows
    if ts is not None:
        # A saved time at a stop belongs to the piece after the stop, so that its row is the state after the jump.
        is_final = is_last | (ending == Ending.EVENT)
        in_piece = is_running & (start <= ts) & ((ts < report.t) | (is_final & (ts == report.t)))
        new_rows = jnp.where((in_piece & (ts > start))[:, None], cast(jax.Array, states.rows), y0)
        new_rows = jnp.where((ts == report.t)[:, None], states.last, new_rows)
        row_times = jnp.where(in_piece, constant(ts), start)
        row_shifts = jnp.where(in_piece, shift_of(ts), 0)

        def moved_rows() -> jax.Array:
            return jax.lax.map(lambda row: moved(field, *row), (new_rows, row_times, row_shifts))

        new_rows = if_any(times_move, moved_rows, new_rows)
        rows = jnp.where(in_piece[:, None], new_rows, rows)

    steps = before.steps + report.steps
    counted = before.counted + report.counted
    return _Reached(report.t + shift, last, rows, sign, ending, steps, counted)


def _window(edges: jax.Array, index: Any) -> tuple[jax.Array, jax.Array] | None:
    """Return the interval in which a piece evaluates the field, or None if there are no stops.

    The interval ends just inside each stop, so it does not matter whether the field tests `t < stop` or `t <= stop`.
    For a piece that is too short for such margins, the interval is the piece's midpoint.
    """
    if len(edges) == 2:
        return None
    start, end = edges[index], edges[index + 1]
    low = jnp.where(index > 0, start + shortest_step(start), -jnp.inf)
    high = jnp.where(index < len(edges) - 2, end - shortest_step(end), jnp.inf)
    middle = (start + end) / 2
    return jnp.where(low > high, middle, low), jnp.where(low > high, middle, high)


def _limits(problem: Problem, method: Method, edges: jax.Array, ts: jax.Array | None) -> Limits:
    """Return the limits on the step size: `dtmax` if it is given, or else the default limits.

    Error control cannot see a short input between the stages of a step, or two sign changes of the event function
    within a step. So there are default limits if the field depends on the time or there is an event.
    """
    if method.dtmax == jnp.inf:
        return Limits(None, None)
    if method.dtmax is not None:
        return Limits(jnp.asarray(method.dtmax, edges.dtype), None)
    if not reads_time(problem.field) and problem.event is None:
        return Limits(None, None)
    intervals = None if ts is None else jnp.concatenate([edges[:1], ts, edges[-1:]])
    return Limits((edges[-1] - edges[0]) / LEAST_STEPS, intervals)


def _solve_piece(piece: Piece, method: Method) -> tuple[States, Report]:
    """Solve one piece with the derivative rule that `sensealg` asks for."""
    if method.dt is None and method.gradient == "forward":
        return with_sensitivities(piece, method=method)[:2]
    if method.dt is None and method.gradient is not None:
        return with_adjoint(piece, method=method)

    # Diffrax differentiates the remaining cases: fixed steps, which have no error to control, and its other adjoints.
    adjoint: diffrax.AbstractAdjoint
    if method.gradient == "forward":
        adjoint = diffrax.ForwardMode()
    elif method.gradient is not None:
        adjoint = diffrax.RecursiveCheckpointAdjoint(RECENT)
    else:
        adjoint = method.sensealg
    # ImplicitAdjoint differentiates a steady state and not the steps, so its accuracy does not depend on their size.
    if method.dt is None and not isinstance(adjoint, diffrax.ImplicitAdjoint):
        piece = _warn_of_no_control(piece, name=describe(adjoint))
    run = advance(piece, method, adjoint=adjoint)
    return run.states, run.report


@eqx.filter_custom_jvp
def _warn_of_no_control(piece: Piece, *, name: str) -> Piece:
    """Return `piece` unchanged, and warn only if it is differentiated."""
    return piece


@_warn_of_no_control.def_jvp
def _warn_of_no_control_jvp(primals: Tree, tangents: Tree, *, name: str) -> Tree:
    warn(
        f"solve does not control the error of a derivative with {name} as `sensealg`. The derivative may be very "
        'inaccurate where the state hardly changes. Pass sensealg="checkpoint" or "forward".'
    )
    return primals[0], tangents[0]
