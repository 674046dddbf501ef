"""The loop that takes a problem from its start to its end with one solver.

An inner loop makes steps while the field is smooth. An outer loop passes the stops and the changes of the mode. A *row*
is the state at one saved time. Under `vmap`, both loops run until the last member is done, and a member that is done
changes nothing. JAX's own way of batching a loop would copy all rows at every step.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any

from luxpy.core.trees import Tree
from luxpy.diffeq.accuracy import Gauge
from luxpy.diffeq.checkpoints import Log, Record
from luxpy.diffeq.control import Control, Sizes, Trial, first_length
from luxpy.diffeq.crossings import Watch
from luxpy.diffeq.derivatives import constant, if_any, in_loop
from luxpy.diffeq.method import Method
from luxpy.diffeq.run import Problem, Report, Run, States
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.steppers import NEWTON, Step, is_at_stability_limit, is_implicit, stepper
from luxpy.diffeq.system import Rate, base_of, extended, order_of, shortest_step, state_of
from luxpy.diffeq.traced import with_forward_mode
from luxpy.diffeq.transitions import Crossing, through_crossing, through_stop

# "auto" gives up the explicit solver after STIFF_STEPS steps that stability has limited, each with more than
# AFFORDABLE_STEPS steps of its size still to come.
STIFF_STEPS = 25
AFFORDABLE_STEPS = 1000
FIRST_AFTER_SWITCH = 1e-3  # the fraction of `dtmax` to start with after a switch, if `dtmax` was limiting the steps
FREE_STEPS = 32  # this many steps before each stop or switch do not count towards `max_steps`
# The rounding noise of the field is estimated again after this many steps. A rejected step counts as four.
STEPS_PER_ESTIMATE = 16
STEPS_WITHOUT_NOISE = 256  # it is not estimated while the span takes fewer steps than this


class _Position(NamedTuple):
    """How far a solve has come.

    Attributes:
        t: The time.
        y: The state, followed by its sensitivities if there are any.
        remainder: What rounding has left out of `y`. The next step adds it, so that small changes add up.
        memory: What the solver keeps between steps.
        passed: The number of stops that have been passed.
        row: The number of saved times before `t`.
        ending: Why the solve has stopped, or `Ending.END` while it continues.
        steps: The number of steps that were tried.
        settled: The number of steps that counted towards `max_steps` at the last stop or switch.
        stiff_steps: The number of steps that stability has limited.
        age: The number of steps since the rounding noise was estimated.
    """

    t: jax.Array
    y: jax.Array
    remainder: jax.Array
    memory: Tree
    passed: jax.Array
    row: jax.Array
    ending: jax.Array
    steps: jax.Array
    settled: jax.Array
    stiff_steps: jax.Array
    age: jax.Array
    control: Control
    watch: Watch


class _Carry(NamedTuple):
    """The carry of both loops. The last of the `rows` receives what is not to be saved."""

    at: _Position
    rows: jax.Array | None
    log: Log | None


def march(problem: Problem, method: Method, expected: jax.Array, gauge: Gauge | None, *, records: bool) -> Run:
    """Solve a problem with one solver. For "auto" that is the explicit solver, which stops if it detects stiffness.

    `expected` has the expected sizes of the state's entries. With `records`, it keeps a log for the backward pass.
    """
    base = base_of(problem.system)
    loop = _Loop(problem, method, 0 if base.stops is None else len(base.stops), records, method.solver == "auto")
    y0 = constant(state_of(problem.system, problem.y0))
    mode = loop.base.mode_at(y0, problem.start)
    if method.dt is None:
        rate = Rate(loop.base, mode, base.window(jnp.int32(0)))(y0, problem.start)
        wanted = first_length(method, expected, rate, problem.end - problem.start, loop.solver.order)
    else:
        wanted = jnp.asarray(method.dt, y0.dtype)
    first = Record(problem.start, wanted, jnp.int32(0), mode, problem.y0)
    rows = None if problem.ts is None else jnp.zeros((len(problem.ts) + 1, problem.y0.size), y0.dtype)
    at, rows, log = loop.run(first, expected, gauge, jnp.int32(0), rows)

    # Nothing of a solve can be trusted if the errors of its unresolved steps matter.
    is_spoilt = (at.ending <= Ending.EVENT) & at.control.has_lost_accuracy(method)
    t, ending = jnp.where(is_spoilt, problem.start, at.t), jnp.where(is_spoilt, Ending.STEP_TOO_SHORT, at.ending)
    near = None if problem.event is None else at.watch.near
    report = Report(t, ending, at.steps, at.passed, near, at.watch.is_by_jump)
    states = States(jnp.where(is_spoilt, jnp.nan, at.y), None if rows is None else rows[:-1])
    atol = loop.atol_for_newton(at.control.sizes, jnp.zeros_like(y0), problem.end - problem.start)
    return Run(states, report, at.watch.mode, at.control, atol, log, is_stiff=jnp.bool_(False))


def replay(problem: Problem, method: Method, run: Run, first: Record, stops: jax.Array) -> tuple[Log, jax.Array]:
    """Repeat `run` from a checkpoint, up to the problem's end and through `stops` stops. Return its log and ending."""
    gauge = None if run.control.gauge is None else Gauge.start(run.control.gauge.expected)
    row = jnp.int32(0) if problem.ts is None else jnp.searchsorted(problem.ts, first.t).astype(jnp.int32)
    at, _, log = _Loop(problem, method, stops, True, False).run(first, run.control.sizes.expected, gauge, row, None)
    assert log is not None
    return log, at.ending


def _where(condition: jax.Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda new, old: new if new is old else jnp.where(condition, new, old), new, old)


@dataclasses.dataclass
class _Loop:
    """The two loops. They end at the end of the problem, and pass no more than `stop_count` stops."""

    problem: Problem
    method: Method
    stop_count: Any
    records: bool
    detects_stiffness: bool

    def __post_init__(self) -> None:
        self.system = with_forward_mode(self.problem.system) if is_implicit(self.method) else self.problem.system
        self.base = constant(base_of(self.system))
        self.solver = stepper(self.method, self.system, differentiated=self.records)
        self.is_watching = self.base.mode_size > 0 or self.problem.event is not None
        self.estimates_noise = self.method.atol is None and self.method.dt is None
        self.is_linear = order_of(self.system) < 2

    def run(self, first: Record, expected: jax.Array, gauge: Gauge | None, row: jax.Array, rows: Any) -> _Carry:
        y = self._state(first.y)
        zero = jnp.int32(0)
        if gauge is not None:
            gauge = gauge._replace(sizes=abs(constant(first.y)))
        at = _Position(
            t=first.t,
            y=first.y,
            remainder=jnp.zeros_like(first.y),
            memory=self.solver.start(self._field(first.mode, first.passed), first.y, first.t),
            passed=first.passed,
            row=row,
            ending=jnp.where(jnp.isfinite(y).all(), Ending.END, Ending.NOT_FINITE).astype(jnp.int32),
            steps=zero,
            settled=zero,
            stiff_steps=zero,
            age=zero,
            control=Control.start(first.wanted, Sizes.start(expected, y), gauge),
            watch=Watch.start(first.mode, y, first.t),
        )
        carry = _Carry(at, rows, Log.start(first) if self.records else None)
        return jax.lax.while_loop(lambda carry: unvmap_any(self._is_unfinished(carry.at)), self._stretch, carry)

    def _state(self, z: jax.Array) -> jax.Array:
        return constant(state_of(self.system, z))

    def _field(self, mode: jax.Array, passed: jax.Array) -> Rate:
        return Rate(self.system, mode, self.base.window(passed))

    def _is_at_stop(self, at: _Position) -> jax.Array:
        return (at.passed < self.stop_count) & (self.base.next_stop(at.passed) <= at.t)

    def _is_unfinished(self, at: _Position) -> jax.Array:
        return (at.ending == Ending.END) & ((at.t < self.problem.end) | at.watch.is_pending | self._is_at_stop(at))

    def _can_step(self, at: _Position) -> jax.Array:
        is_smooth = ~at.watch.is_pending & ~self._is_at_stop(at)
        return (at.ending == Ending.END) & (at.t < self.problem.end) & is_smooth & ~self._needs_estimate(at)

    def _needs_estimate(self, at: _Position) -> jax.Array:
        """Tell whether to estimate the rounding noise: if it may be what keeps the steps short, or was so before."""
        if not self.estimates_noise:
            return jnp.bool_(False)
        is_slow = at.control.wanted * STEPS_WITHOUT_NOISE < self.problem.end - self.problem.start
        return (at.age >= STEPS_PER_ESTIMATE) & (is_slow | at.control.sizes.noise.any())

    def _stretch(self, carry: _Carry) -> _Carry:
        """Pass a change of the mode and a stop, if they are due, and then make steps while the field is smooth."""
        at, rows, log = carry

        def through(transition: Any, is_due: jax.Array, y: jax.Array) -> tuple[_Position, Any]:
            is_due &= at.ending == Ending.END
            record = Record(at.t, at.control.wanted, at.passed, at.watch.mode, y)
            after = if_any(is_due, lambda: _where(is_due, self._restarted(transition(at)), at), at)
            return after, None if log is None else log.append(record, is_due)

        if self.base.mode_size:
            at, log = through(self._cross, at.watch.is_pending, at.watch.near)
        if self.base.stops is not None:
            at, log = through(self._stop, self._is_at_stop(at), at.y)
        if self.estimates_noise:
            is_due = self._needs_estimate(at)
            sizes = if_any(is_due, lambda: _where(is_due, self._with_noise(at), at.control.sizes), at.control.sizes)
            at = at._replace(age=jnp.where(is_due, 0, at.age), control=at.control._replace(sizes=sizes))

        carry = _Carry(at, rows, log)
        carry = jax.lax.while_loop(lambda carry: unvmap_any(self._can_step(carry.at)), self._attempt, carry)
        return carry._replace(at=self._rescued(carry.at)) if self.base.mode_size else carry

    def _restarted(self, at: _Position) -> _Position:
        """Prepare the first step after a stop or a change of the mode."""
        counted = jnp.maximum(at.settled, at.control.counted - FREE_STEPS)
        control = at.control._replace(counted=counted, unresolved=jnp.int32(0))
        memory = self.solver.start(self._field(at.watch.mode, at.passed), at.y, at.t)
        return at._replace(memory=memory, control=control, settled=counted)

    def _cross(self, at: _Position) -> _Position:
        y = self._state(at.y)
        watch = at.watch.crossed(self.base, y, at.t)
        crossing = Crossing(at.t, at.watch.near, y, at.watch.mode, watch.mode)
        z = at.y
        if order_of(self.system):
            z = extended(
                functools.partial(through_crossing, crossing=crossing, is_linear=self.is_linear), self.system, z
            )
        wanted, longest = at.control.wanted, self.problem.limits.longest
        if longest is not None:  # Error control has seen nothing so far, but the switch may start a short pulse.
            wanted = jnp.where(wanted >= longest, FIRST_AFTER_SWITCH * longest, wanted)
        ending = jnp.where(watch.chatters, Ending.CHATTERING, at.ending)
        return at._replace(y=z, watch=watch, ending=ending, control=at.control._replace(wanted=wanted))

    def _stop(self, at: _Position) -> _Position:
        before = self._state(at.y)
        z = y = self.base.jumped(before, at.passed)
        watch = at.watch.after_jump(self.base, self.problem.event, before, y, at.t, at.t > self.problem.start)
        if order_of(self.system):
            modes = at.watch.mode, watch.mode
            jump = functools.partial(through_stop, index=at.passed, modes=modes, is_linear=self.is_linear)
            z = extended(jump, self.system, at.y)
        ending = jnp.where(
            jnp.isfinite(y).all(), jnp.where(watch.is_by_jump, Ending.EVENT, at.ending), Ending.NOT_FINITE
        )
        sizes = at.control.sizes
        control = at.control._replace(sizes=sizes._replace(largest=jnp.maximum(sizes.largest, abs(y))))
        remainder = jnp.where(z == at.y, at.remainder, 0)
        return at._replace(y=z, remainder=remainder, passed=at.passed + 1, watch=watch, ending=ending, control=control)

    def _rescued(self, at: _Position) -> _Position:
        """Cross a switch that no step can reach, because the held mode is NaN beyond it."""
        is_stuck = at.ending == Ending.STEP_TOO_SHORT

        def rescue() -> _Position:
            watch, nudge = at.watch.nudged(self.base, self._state(at.y), at.t)
            control = at.control._replace(wanted=1000 * shortest_step(at.t))
            freed = at._replace(y=at.y.at[: nudge.size].add(nudge), watch=watch, ending=jnp.int32(Ending.END))
            return _where(is_stuck & watch.is_pending, freed._replace(control=control), at)

        return if_any(is_stuck, rescue, at)

    def _with_noise(self, at: _Position) -> Sizes:
        """Return the sizes, with the rounding noise of each entry whose error estimate that noise may dominate."""
        y, sizes = self._state(at.y), at.control.sizes
        noise = self.base.f.rounding_errors(y, self.base.users_time(at.t))
        is_real = (noise > 0) & (abs(y) > 100 * noise * (at.t - self.problem.start))
        sizes = sizes._replace(noise=noise, is_real=sizes.is_real | is_real)
        if is_implicit(self.method):
            jacobian = jax.jacfwd(self.base.rate)(y, at.t, at.watch.mode)
            sizes = sizes._replace(damping=jnp.nan_to_num(abs(jacobian.diagonal())))
        matters = sizes.noise_in(at.control.wanted) > sizes.atol(self.method, abs(y)) + self.method.rtol * abs(y)
        return sizes._replace(noise=jnp.where(matters, sizes.noise, 0))

    def atol_for_newton(self, sizes: Sizes, y: jax.Array, length: jax.Array) -> jax.Array:
        if self.method.dt is not None:  # a fixed step cannot be shortened, so its iteration must be able to converge
            return self.method.size_tolerance * jnp.maximum(sizes.expected, sizes.largest)
        return sizes.atol(self.method, abs(y)) + sizes.noise_in(length) / NEWTON

    def _end_of_step(self, at: _Position) -> jax.Array:
        t, dt, problem = at.t, self.method.dt, self.problem
        target = jnp.minimum(
            problem.end, jnp.where(at.passed < self.stop_count, self.base.next_stop(at.passed), jnp.inf)
        )
        if dt is None:
            # An implicit solver's interpolation is far less accurate than its steps, so its steps end at saved times.
            options = {"by_interval": self.method.limits_by_interval, "lands": is_implicit(self.method)}
            end = jnp.minimum(t + at.control.wanted, problem.limits.furthest(t, at.row, **options))
        else:
            # Fixed steps are counted from the last stop, so that rounding errors do not accumulate.
            anchor = jnp.where(at.passed > 0, self.base.next_stop(at.passed - 1), problem.start)
            end = anchor + jnp.round((t - anchor) / dt) * dt
            end = jnp.where(end > t + shortest_step(t), end, anchor + (jnp.round((t - anchor) / dt) + 1) * dt)
            end = jnp.where(end > target - 2 * shortest_step(target), target, end)
        return jnp.minimum(jnp.maximum(jnp.minimum(end, at.watch.aim), t + shortest_step(t)), target)

    def _attempt(self, carry: _Carry) -> _Carry:
        """Try one step, and keep all of it, or the part before a switch or an event, or nothing."""
        at, rows, log = carry
        is_active = in_loop(self._can_step(at))
        t0, t1 = at.t, self._end_of_step(at)
        atol = self.atol_for_newton(at.control.sizes, self._state(at.y), t1 - t0)
        step, memory = self.solver.step(self._field(at.watch.mode, at.passed), at.y, t0, t1, atol, at.memory)
        is_kept, ending, control = self._judged(at, step, t1)
        is_kept &= is_active

        def change_at(t: jax.Array) -> jax.Array:
            return self.solver.change_at(step, t0, t1, t) + at.remainder

        t, change, watch = t1, step.change + at.remainder, at.watch
        if self.is_watching:

            def state_at(t: jax.Array) -> jax.Array:
                return state_of(self.system, constant(at.y) + change_at(t))

            searched = t0, jnp.where(is_kept, t1, t0)
            t, found_ending, watch = watch.along_step(self.base, self.problem.event, state_at, searched)
            is_kept &= t > t0
            ending = jnp.where(is_kept, found_ending, ending)
            change = jnp.where(watch.is_pending | (ending == Ending.EVENT), change_at(t), change)

        y = at.y + change
        stiff_steps = at.stiff_steps
        if self.detects_stiffness:
            sizes = control.sizes
            is_stiff = is_at_stability_limit(constant(step), jnp.maximum(sizes.expected, sizes.largest))
            stiff_steps += is_kept & is_stiff & (self.problem.end - t1 > AFFORDABLE_STEPS * (t1 - t0))
            ending = jnp.where(stiff_steps >= STIFF_STEPS, Ending.SOLVER, ending)

        row, rows = self._saved(at, rows, jnp.where(is_kept, t, t0), change_at)
        moved = at._replace(t=t, y=y, remainder=constant(change - (y - at.y)), memory=memory)
        new = _where(is_kept, moved, at)._replace(
            ending=ending,
            steps=at.steps + 1,
            stiff_steps=stiff_steps,
            age=at.age + jnp.where(is_kept, 1, 4),
            control=at.control.kept(control, is_kept),
            watch=watch,
        )
        if log is not None:
            log = log.append(Record(t0, at.control.wanted, at.passed, at.watch.mode, at.y), is_kept)
        return _Carry(_where(is_active, new, at)._replace(row=row), rows, log)

    def _judged(self, at: _Position, step: Step, t1: jax.Array) -> tuple[jax.Array, jax.Array, Control]:
        """Return whether a step may be kept, why the solve fails or else `Ending.END`, and the control after it."""
        z0, z1, error = constant((at.y, at.y + step.change, step.error))
        if self.method.dt is None:
            whole = self.problem.end - self.problem.start
            time = self.base.users_time(t1)
            before, after = (self.base.f.signs_of_divisors(self._state(z), time) for z in (z0, z1))
            trial = Trial(at.t, t1, z0, z1, error, crosses_pole=(before != after).any())
            return at.control.judge(self.method, trial, self.solver.order, whole)
        is_finite = jnp.isfinite(z1).all()
        failure = Ending.SOLVER if is_implicit(self.method) else Ending.NOT_FINITE
        sizes = at.control.sizes.after(self._state(z0), self._state(z1))
        return is_finite, jnp.where(is_finite, Ending.END, failure), at.control._replace(sizes=sizes)

    def _saved(self, at: _Position, rows: Any, until: jax.Array, change_at: Any) -> tuple[jax.Array, Any]:
        """Save the rows from the position up to just before `until`. Return the number of rows so far, and the rows."""
        ts = self.problem.ts
        if ts is None:
            return at.row, rows

        def is_due(row: jax.Array) -> jax.Array:
            return (row < len(ts)) & (ts[row] < until)

        def save(carry: Tree) -> Tree:
            row, rows = carry
            is_active = in_loop(is_due(row))
            if rows is not None:
                index = jnp.where(is_active, row, len(ts)).astype(jnp.uint32)
                rows = jax.lax.dynamic_update_index_in_dim(rows, at.y + change_at(ts[row]), index, 0)
            return row + is_active, rows

        return jax.lax.while_loop(lambda carry: unvmap_any(is_due(carry[0])), save, (at.row, rows))
