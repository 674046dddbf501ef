"""A whole solve: piece by piece between the stops, with a jump at each."""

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

LEAST_STEPS = 10  # by default, for a field that reads the time


class Problem(NamedTuple):
    """An initial value problem for one real vector. Whatever is traced is a leaf: the functions close over nothing."""

    field: TracedField
    y0: jax.Array
    times: Times
    jump: TracedField | None
    event: TracedField | None


class _Event(NamedTuple):
    """The user's event in a time that increases."""

    f: TracedField
    direction: jax.Array

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return self.f(y, self.direction * t)


class _Reached(NamedTuple):
    """How far a solve has come. `sign` is that of the event's function."""

    t: jax.Array
    y: jax.Array
    rows: Any
    sign: jax.Array
    ending: jax.Array
    steps: jax.Array
    counted: jax.Array


@jax.jit  # a field is compared by its traced program, so this cache is never out of date
def integrate(problem: Problem, method: Method) -> Solution:
    """Solve a problem. The solution's `u` has one vector for each saved time."""
    method = method.for_state(problem.y0).replace(has_kinks=has_many_kinks(problem.field, problem.y0))
    if method.gradient == "forward":
        problem = with_forward_mode(problem)
    times = problem.times
    if method.gradient == "backsolve":
        t0, t1, ts = fixed_times((times.t0, times.t1, times.ts))
        problem = problem._replace(times=times._replace(t0=t0, t1=t1, ts=ts))
    solve = functools.partial(_solve, method)
    if method.gradient == "forward" and (method.dt is not None or times.stops is not None):
        # Only forward mode works on Diffrax's ForwardMode, and within a scan JAX keeps a rule for first order only.
        (t, ys), (ending, steps) = by_jacobian(problem, f=solve, jacobian=jax.jacfwd)
    else:
        (t, ys), (ending, steps) = solve(problem)

    success = ending <= Ending.EVENT
    inputs = eqx.filter(problem, eqx.is_inexact_array)
    ys = spoil_derivatives(ys, inputs, success)
    if times.ts is None:
        if problem.event is None:
            t = times.t1
        else:
            t = spoil_derivatives(jnp.where(ending == Ending.EVENT, t, times.t1), inputs, success)
        return Solution(t[None], ys, success, steps, ending)
    if problem.event is not None:
        is_late = (ending == Ending.EVENT) & ((times.ts - t) * (times.t1 - times.t0) > 0)
        ys = jnp.where(is_late[:, None], jnp.nan, ys)
    return Solution(times.ts, ys, success, steps, ending)


def _solve(method: Method, problem: Problem) -> Tree:
    """Return the last time and the saved states, and apart from them the ending and the number of steps."""
    times, y0 = problem.times, problem.y0
    direction = jnp.where(times.t1 < times.t0, -1, 1).astype(y0.dtype)
    stops = jnp.zeros(0, y0.dtype) if times.stops is None else times.stops
    edges = direction * jnp.concatenate([times.t0[None], stops, times.t1[None]])
    edges = jnp.where(times.valid, edges, 0)
    ts = None if times.ts is None else _on_stops(jnp.where(times.valid, direction * times.ts, 0), edges[1:-1])
    times_move = method.has_traced_times and is_differentiated(times)
    one_piece = functools.partial(_one_piece, problem, method, direction, edges, ts, times_move)

    ending = jnp.where(times.valid, Ending.END, Ending.BAD_TIMES).astype(jnp.int32)
    rows = None if ts is None else jnp.full((len(ts), y0.size), jnp.nan, y0.dtype)
    reached = _Reached(edges[0], y0, rows, jnp.zeros((), y0.dtype), ending, jnp.int32(0), jnp.int32(0))
    if times.stops is None:
        reached = one_piece(reached, 0)
    else:
        reached, _ = jax.lax.scan(lambda *step: (one_piece(*step), None), reached, jnp.arange(len(edges) - 1))

    rows = reached.rows if ts is not None else jnp.where(reached.ending <= Ending.EVENT, reached.y, jnp.nan)[None]
    return (direction * reached.t, jnp.where(jnp.isfinite(rows), rows, jnp.nan)), (reached.ending, reached.steps)


def _on_stops(ts: jax.Array, stops: jax.Array) -> jax.Array:
    """Move a saved time that is within rounding error before a stop onto it, as 3 * 0.7 is before 2.1."""
    if not stops.size:
        return ts
    values, stops = constant((ts, stops))
    passed = jnp.searchsorted(stops, values + shortest_step(values), side="right", method="compare_all")
    return jnp.where(passed > 0, jnp.maximum(values, stops[passed - 1]), values) + shift_of(ts)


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
    """Jump at the start of piece `index`, and solve it. Once the solve has ended, the pieces are empty."""
    is_last, goes_on = index == len(edges) - 2, before.ending == Ending.END
    y = before.y
    if problem.jump is not None:
        y = jax.lax.cond(goes_on & (index > 0), problem.jump.__call__, lambda y, _: y, y, direction * before.t)
    ending = jnp.where(goes_on & ~jnp.isfinite(y).all(), Ending.NOT_FINITE, before.ending)

    event, sign = None if problem.event is None else _Event(problem.event, direction), before.sign
    if event is not None:
        sign = jnp.sign(constant(event(y, before.t)))
        crosses = (before.t > edges[0]) & (before.sign != 0) & (before.sign * sign <= 0)  # in the jump
        ending = jnp.where((ending == Ending.END) & crosses, Ending.EVENT, ending)
    end = jnp.where(ending == Ending.END, edges[index + 1], before.t)

    field = Rate(problem.field, direction, _window(constant(edges), index))
    start = constant(before.t)
    y0 = if_any(times_move, lambda: moved(field, y, before.t, -shift_of(before.t)), y)
    limits = _limits(problem, method, edges, ts)
    fixed = constant((start, end, ts, limits, event, sign, method.max_steps - before.counted))
    states, report = _solve_piece(Piece(field, y0, *fixed), method)

    is_event, shift = event is not None and report.ending == Ending.EVENT, shift_of(end)
    near = states.last
    if event is not None:  # the field may switch at the event, so it is read just before
        near = jnp.where(is_event, constant(report.near) + shift_of(near), near)
        find_shift = functools.partial(shift_of_event, field, event, near, report.t, jnp.asarray(is_event))
        shift = jnp.where(is_event, if_any(is_event, find_shift, shift), shift)

    def moved_last() -> jax.Array:
        return constant(states.last) + shift_of(moved(field, near, report.t, shift))

    # Under vmap, `if_any` gives every member the moved state if one needs it.
    last = jnp.where(times_move | is_event, if_any(times_move | is_event, moved_last, states.last), states.last)
    if event is not None:  # a function that was zero at the start has a sign by now, which the next jump may change
        sign = jnp.where(sign == 0, jnp.sign(constant(event(states.last, report.t))), sign)
    ending = jnp.where(ending == Ending.END, report.ending, ending)

    rows = before.rows
    if ts is not None:
        # A time that is saved at a stop belongs to the piece after it, so it has the state after the jump.
        is_final = is_last | (ending == Ending.EVENT)
        is_own = goes_on & (start <= ts) & ((ts < report.t) | (is_final & (ts == report.t)))
        new = jnp.where((is_own & (ts > start))[:, None], cast(jax.Array, states.rows), y0)
        new = jnp.where((ts == report.t)[:, None], states.last, new)
        at = jnp.where(is_own, constant(ts), start), jnp.where(is_own, shift_of(ts), 0)
        new = if_any(times_move, lambda: jax.lax.map(lambda row: moved(field, *row), (new, *at)), new)
        rows = jnp.where(is_own[:, None], new, rows)
    steps, counted = before.steps + report.steps, before.counted + report.counted
    return _Reached(report.t + shift, last, rows, sign, ending, steps, counted)


def _window(edges: jax.Array, index: Any) -> tuple[jax.Array, jax.Array] | None:
    """Return the times between which a piece reads the field: a little within its stops, on whichever side it jumps."""
    if len(edges) == 2:
        return None
    start, end = edges[index], edges[index + 1]
    low = jnp.where(index > 0, start + shortest_step(start), -jnp.inf)
    high = jnp.where(index < len(edges) - 2, end - shortest_step(end), jnp.inf)
    middle = (start + end) / 2
    return jnp.where(low > high, middle, low), jnp.where(low > high, middle, high)


def _limits(problem: Problem, method: Method, edges: jax.Array, ts: jax.Array | None) -> Limits:
    """Return `dtmax`, or its default. Error control cannot see an input, or a sign change, between a step's stages."""
    if method.dtmax is not None:
        return Limits(None if method.dtmax == jnp.inf else jnp.asarray(method.dtmax, edges.dtype), None)
    if not (reads_time(problem.field) or problem.event is not None):
        return Limits(None, None)
    intervals = None if ts is None else jnp.concatenate([edges[:1], ts, edges[-1:]])
    return Limits((edges[-1] - edges[0]) / LEAST_STEPS, intervals)


def _solve_piece(piece: Piece, method: Method) -> tuple[States, Report]:
    if method.dt is None and method.gradient == "forward":
        return with_sensitivities(piece, method=method)[:2]
    if method.dt is None and method.gradient is not None:
        return with_adjoint(piece, method=method)

    # Fixed steps have no error control, so their exact derivative is the right one. Diffrax takes it.
    adjoint: diffrax.AbstractAdjoint
    if method.gradient == "forward":
        adjoint = diffrax.ForwardMode()
    elif method.gradient is not None:
        adjoint = diffrax.RecursiveCheckpointAdjoint(RECENT)
    else:
        adjoint = method.sensealg
    if method.dt is None and not isinstance(adjoint, diffrax.ImplicitAdjoint):
        piece = _warn_of_no_control(piece, name=describe(adjoint))
    run = advance(piece, method, adjoint=adjoint)
    return run.states, run.report


@eqx.filter_custom_jvp
def _warn_of_no_control(piece: Piece, *, name: str) -> Piece:
    return piece


@_warn_of_no_control.def_jvp
def _warn_of_no_control_jvp(primals: Tree, tangents: Tree, *, name: str) -> Tree:
    warn(
        f"solve does not control the error of a derivative with {name} as `sensealg`, so it may be far off where the "
        'state is at rest. Pass sensealg="checkpoint" or "forward".'
    )
    return primals[0], tangents[0]
