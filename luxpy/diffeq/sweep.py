"""The backward pass of reverse mode, with error control.

The pass goes backwards through the solver's steps and carries the adjoint `a = dL/dy`. For a step
`y1 = Phi(y0, p)`, it computes

    a0 = (dPhi/dy0)^T a1,      gradient += (dPhi/dp)^T a1.

A step also estimates its own error, `E(y0, p)`, as the difference between two methods of different order. Pulling the
adjoint back through `E` gives the difference between the derivatives of those two methods:

    error of a0 = (dE/dy0)^T a1,      error of the gradient = (dE/dp)^T a1.

A step in which these errors are too large is cut into shorter steps. If no step is cut, the result is the exact
gradient of the forward pass's steps.

Each step needs its initial state `y0`. With "checkpoint", that state comes from the `Log` of the forward pass. With
"backsolve", the state is *retraced*: it is integrated backwards in time together with the adjoint.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from luxpy.core.trees import Tree
from luxpy.diffeq.accuracy import SLACK, Gauge, above_rounding, relative_tolerance, until_accurate
from luxpy.diffeq.checkpoints import LEVELS, RECENT, Log, Record, latest_before
from luxpy.diffeq.control import error_ratio, next_length
from luxpy.diffeq.derivatives import Varied, as_real, if_any
from luxpy.diffeq.method import Method
from luxpy.diffeq.run import Problem, Run, States
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.steppers import Step, is_implicit, step_and_pullback, stepper
from luxpy.diffeq.stepping import replay
from luxpy.diffeq.stiff_errors import carried_on
from luxpy.diffeq.system import Rate, Reversed, shortest_step, with_moving_stops
from luxpy.diffeq.traced import with_forward_mode
from luxpy.diffeq.transitions import Crossing, pull_back_crossing, pull_back_stop

# A retraced state may differ from the saved state by DRIFT times the relative tolerance, but at most by the fraction
# MAX_DRIFT of its size. A larger difference makes the gradient NaN.
DRIFT = 100
MAX_DRIFT = 1e-2
MAX_GROWTH = 3  # the largest factor by which the step size grows from one step to the next


class _Point(NamedTuple):
    """The state of the backward pass at the time `t`.

    Attributes:
        t: The time that the pass has gone back to.
        y: The state at `t`. Within a recorded step, it is still the state at that step's end.
        mode: The mode at `t`.
        passed: The number of stops that the pass still has to go back through.
        adjoint: The derivative of the loss with respect to the state at `t`.
        gradient: The part of the parameters' gradient that comes from the times after `t`.
        step: The index in the log of the forward step that ends at `t` or contains `t`.
        step_end: The time at which that forward step ends.
        row: The number of saved times before `t`. Their cotangents have not been added yet.
        length: The largest step size to try next.
        share: The fraction of the tolerance that the steps aim at. It is smaller in a repeated pass.
        extra: The number of steps that count towards `max_steps`, which are those that the forward pass did not need.
        is_alive: False if the pass has failed or its result is not wanted.
        gauges: The sizes and errors of the adjoint, and those of the gradient.
    """

    t: jax.Array
    y: jax.Array
    mode: jax.Array
    passed: jax.Array
    adjoint: jax.Array
    gradient: jax.Array
    step: jax.Array
    step_end: jax.Array
    row: jax.Array
    length: jax.Array
    share: jax.Array
    extra: jax.Array
    is_alive: jax.Array
    gauges: tuple[Gauge, Gauge]


class Sweep:
    """The backward pass over a solve.

    Args:
        problem: The problem that was solved.
        mask: For each leaf of the problem's system, whether it is a parameter that is differentiated.
        run: The result of the forward pass. If it has no log, the states are retraced.
        cotangent: The derivatives of the loss with respect to `run.states`, scaled so that the largest is 1.
        method: The settings. With "auto" the pass uses the explicit solver, and it runs out of steps sooner.
    """

    def __init__(self, problem: Problem, mask: tuple[bool, ...], run: Run, cotangent: States, method: Method) -> None:
        system = with_moving_stops(with_forward_mode(problem.system) if is_implicit(method) else problem.system, mask)
        self.problem = problem._replace(system=system, end=run.report.t, event=None)
        self.run = run
        self.cotangent = cotangent
        self.method = method
        self.varied = Varied(system, mask)
        self.solver = stepper(method, system, differentiated=True)
        self.order = self.solver.order

        # The adjoint has one tolerance. The gradient has a tolerance for each entry, because a float32 parameter in a
        # float64 solve has a gradient with only the digits of float32.
        dtype = problem.y0.dtype
        self.tolerance = relative_tolerance(method, dtype)
        leaves = jax.tree.leaves(as_real(self.varied.leaves))
        by_leaf = [jnp.full(leaf.size, relative_tolerance(method, leaf.dtype), dtype) for leaf in leaves]
        self.gradient_tolerances = self._padded(ravel_pytree(by_leaf)[0], self.tolerance)

    def gradients(self, is_wanted: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the gradients with respect to the parameters and the initial state, and whether they are accurate.

        If `is_wanted` is false, no step is taken and the result is marked as not accurate.
        """

        def attempt(expected: Tree, is_repeat: jax.Array) -> Tree:
            point = self._pass(expected, is_repeat, is_wanted)
            adjoint_gauge, gradient_gauge = point.gauges
            gradient_gauge = gradient_gauge._replace(sizes=self._above_rounding(gradient_gauge.sizes))
            adjoint_is_accurate, adjoint_sizes = adjoint_gauge.verdict(self.tolerance)
            gradient_is_accurate, gradient_sizes = gradient_gauge.verdict(self.gradient_tolerances)
            verdict = (
                (adjoint_is_accurate & gradient_is_accurate) | (self.method.dt is not None),
                (adjoint_sizes, gradient_sizes),
            )
            return (point.gradient, point.adjoint), point.is_alive, verdict

        # The first pass expects an adjoint of the size of the cotangent, and knows nothing of the gradient's size.
        expected = jnp.ones_like(self.problem.y0), jnp.full_like(self.gradient_tolerances, jnp.inf)
        (gradient, adjoint), is_accurate = until_accurate(attempt, expected)
        return gradient[: self.varied.point.size], adjoint, is_accurate

    def _above_rounding(self, sizes: jax.Array) -> jax.Array:
        """Apply `above_rounding` to the sizes of the gradient, separately for each array of parameters."""
        parts = []
        start = 0
        for leaf in jax.tree.leaves(as_real(self.varied.leaves)):
            tolerance = relative_tolerance(self.method, leaf.dtype)
            parts.append(above_rounding(sizes[start : start + leaf.size], leaf.ravel(), tolerance))
            start += leaf.size
        return jnp.concatenate([*parts, sizes[start:]])

    def _padded(self, vector: jax.Array, filler: float = 0) -> jax.Array:
        """Cast a gradient to the state's dtype. An empty gradient gets one entry, so that its maximum is defined."""
        dtype = self.problem.y0.dtype
        return vector.astype(dtype) if vector.size else jnp.full(1, filler, dtype)

    def _pass(self, expected: Tree, is_repeat: jax.Array, is_wanted: jax.Array) -> _Point:
        """Go back once from the end of the problem to its start, with the given expected sizes."""
        point = self._final_point(expected, is_repeat, is_wanted)
        if self.run.log is None:
            return jax.lax.while_loop(self._goes_on, self._retrace, point)

        def through_recent_records(carry: Tree) -> Tree:
            # Go back through the records that the log holds. If the start is not reached, refill the log.
            point, log, levels = carry
            oldest = jnp.maximum(log.length - RECENT, 0)
            point = jax.lax.while_loop(
                lambda point: point.is_alive & (point.step >= oldest), lambda point: self._revisit(point, log), point
            )
            return if_any(self._goes_on(point), lambda: self._replay(point, levels), (point, log, levels))

        levels = jnp.stack([self.run.log.checkpoints] * LEVELS)
        carry = point, self.run.log, levels
        return jax.lax.while_loop(lambda carry: self._goes_on(carry[0]), through_recent_records, carry)[0]

    def _final_point(self, expected: Tree, is_repeat: jax.Array, is_wanted: jax.Array) -> _Point:
        """Return the point at the end of the problem, where a backward pass begins."""
        problem, run = self.problem, self.run
        adjoint_sizes, gradient_sizes = expected
        row = jnp.int32(0) if problem.ts is None else jnp.sum(problem.ts < problem.end, dtype=jnp.int32)

        # If a step covers many periods of an input, its error estimate is sometimes small by chance. So where the
        # forward steps may be that long, the backward steps start short and then grow.
        starts_short = (is_repeat | problem.system.f.reads_time) & (self.method.dt is None)
        length = jnp.where(starts_short, 1e-3 * (problem.end - problem.start), jnp.inf)
        share = jnp.where(is_repeat & (not self.method.has_kinks), 0.1, 1).astype(length.dtype)

        adjoint_gauge = Gauge.start(adjoint_sizes)._replace(sizes=abs(self.cotangent.last))
        gradient_gauge = Gauge.start(gradient_sizes)
        return _Point(
            t=problem.end,
            y=run.states.last,
            mode=run.mode,
            passed=run.report.passed,
            adjoint=self.cotangent.last,
            gradient=jnp.zeros_like(gradient_sizes),
            step=jnp.int32(0) if run.log is None else run.log.length - 1,
            step_end=problem.end,
            row=row,
            length=length,
            share=share,
            extra=jnp.int32(0),
            is_alive=is_wanted,
            gauges=(adjoint_gauge, gradient_gauge),
        )

    def _goes_on(self, point: _Point) -> jax.Array:
        return point.is_alive & ((point.t > self.problem.start) | (point.passed > 0))

    def _field(self, point: _Point, parameters: jax.Array | None = None) -> Rate:
        """Return the field just before a point, for the given parameters or else those of the problem."""
        system = self.problem.system if parameters is None else self.varied.at(parameters)
        return Rate(system, point.mode, self.problem.system.window(point.passed))

    def _replay(self, point: _Point, levels: jax.Array) -> tuple[_Point, Log, jax.Array]:
        """Solve forwards again from the last checkpoint before the point, to record the steps that lead up to it."""
        row, level = latest_before(levels, point.t, point.passed)
        first = Record.from_row(row, point.mode.size)
        is_wanted = self._goes_on(point)
        until = self.problem._replace(end=jnp.where(is_wanted, point.t, first.t))
        log, ending = replay(until, self.method, self.run, first, jnp.where(is_wanted, point.passed, 0))
        point = point._replace(step=log.length - 1, is_alive=point.is_alive & (ending == Ending.END))
        return point, log, levels.at[jnp.minimum(level + 1, LEVELS - 1)].set(log.checkpoints)

    def _revisit(self, point: _Point, log: Log) -> _Point:
        """Go back through a stop or a change of the mode, or try a step that covers all or part of a recorded step.

        The parts of a forward step have no inner loop. Under `vmap`, every member would have to wait in such a loop
        whenever one member cut a step.
        """
        record = Record.from_row(log.row(point.step), point.mode.size)
        system = self.problem.system
        if system.stops is None and not system.mode_size:
            point = self._part(record.t, record.y, point.step_end - record.t, point)
        else:
            point = self._through_transition(point, record)
            has_length = record.t < point.t
            stepped = if_any(
                has_length, lambda: self._part(record.t, record.y, point.step_end - record.t, point), point
            )
            point = jax.tree.map(lambda new, old: jnp.where(has_length, new, old), stepped, point)
        has_arrived = point.t <= record.t
        return point._replace(
            y=jnp.where(has_arrived, record.y, point.y),
            step=point.step - has_arrived,
            step_end=jnp.where(has_arrived, record.t, point.step_end),
        )

    def _through_transition(self, point: _Point, record: Record) -> _Point:
        """Pull the adjoint back through the stop or the change of the mode between a record and the point, if any.

        A change of the mode usually has a record of its own. But a replay can cross a switch a little earlier or later
        than the first solve did, so any difference of the modes counts as one.
        """
        is_stop = record.passed < point.passed
        is_crossing = ~is_stop & (record.mode != point.mode).any()
        unchanged = jnp.zeros_like(self.varied.point), point.adjoint
        result = unchanged
        if self.problem.system.stops is not None:
            modes = record.mode, point.mode
            at_stop = functools.partial(pull_back_stop, self.varied, point.adjoint, record.y, record.passed, modes)
            result = jax.tree.map(functools.partial(jnp.where, is_stop), if_any(is_stop, at_stop, unchanged), result)
        if point.mode.size:
            near = jnp.where(record.t == point.t, record.y, point.y)
            crossing = Crossing(point.t, near, point.y, record.mode, point.mode)
            at_switch = functools.partial(pull_back_crossing, self.varied, point.adjoint, crossing)
            crossed = if_any(is_crossing, at_switch, unchanged)
            result = jax.tree.map(functools.partial(jnp.where, is_crossing), crossed, result)
        term, adjoint = result
        return point._replace(
            adjoint=adjoint,
            gradient=point.gradient + self._padded(term),
            mode=record.mode,
            passed=record.passed,
            extra=jnp.where(is_stop | is_crossing, 0, point.extra),
        )

    def _part(self, start: jax.Array, y0: jax.Array, horizon: jax.Array, point: _Point) -> _Point:
        """Try one backward step within the forward step that has the length `horizon` and starts at `(start, y0)`."""
        if self.method.dt is not None:
            row, (adjoint,), (term,), _ = self._pulled_back(point, start, y0)
            return point._replace(t=start, adjoint=adjoint, gradient=point.gradient + self._padded(term), row=row)

        t = self._start_of_step(point, start)
        is_whole = (t == start) & (point.t - start == horizon)

        def state_within_step() -> jax.Array:
            step = self.solver.alone(self._field(point), y0, start, t, self.run.atol)
            return jnp.where(t == start, y0, jnp.where(jnp.isfinite(step.error), y0 + step.change, jnp.nan))

        y = if_any(t > start, state_within_step, y0)
        new = self._step(point, t, y, is_free=is_whole, ratio=0, horizon=horizon)
        # The step size is stretched at the boundary of a forward step. So the preceding forward step is tried whole,
        # unless the parts of this step show that it would be rejected.
        stretch = jnp.where(is_whole, 4, 1.3)
        length = jnp.where(new.t == start, stretch, 1) * new.length
        # A forward step that a stop or a switch has shortened is no reason for shorter steps before it.
        return new._replace(length=jnp.where(is_whole & (new.t == start), jnp.maximum(length, point.length), length))

    def _retrace(self, point: _Point) -> _Point:
        """Try one backward step of "backsolve", which integrates the state backwards too.

        At a saved time and at the start, the retraced state is compared with the saved state and then replaced by it.
        """
        problem, method = self.problem, self.method

        # The step may not cross `target`, which is the latest time before the point at which the state is known.
        target, saved = problem.start, problem.y0
        if problem.ts is not None:
            rows: Any = self.run.states.rows
            row = point.row - 1
            is_after_start = (row >= 0) & (problem.ts[row] > target)
            target = jnp.where(is_after_start, problem.ts[row], target)
            saved = jnp.where(is_after_start, rows[row], saved)
        longest = jnp.inf if problem.limits.longest is None else problem.limits.longest
        is_limited = point.length > longest
        point = point._replace(length=jnp.minimum(point.length, longest))
        t = self._start_of_step(point, target)

        # The retraced state must meet the user's tolerances, and also be accurate relative to each entry's size. No
        # entry is asked to be more accurate than the rounding error of the largest entry.
        change, error, _ = self.solver.alone(Reversed(self._field(point)), point.y, -point.t, -t, self.run.atol)
        y = point.y + change
        largest = self.run.control.sizes.largest
        scale = jnp.maximum(largest, jnp.finfo(y.dtype).eps / self.tolerance * largest.max())
        tiny = jnp.finfo(y.dtype).tiny
        relative_ratio = jnp.max(abs(error) / (self.tolerance * scale + tiny))
        atol = method.atol or method.size_tolerance * scale + tiny
        ratio = jnp.maximum(error_ratio(method, atol, y.size, point.y, y, error), relative_ratio)
        new = self._step(point, t, y, is_free=is_limited | (t == target), ratio=ratio, horizon=point.t - t)

        has_arrived = new.t == target
        allowed_drift = min(DRIFT * self.tolerance, MAX_DRIFT)
        has_drifted = jnp.any(abs(y - saved) > allowed_drift * scale + tiny)
        was_kept = new.t == t
        y = jnp.where(was_kept, y, point.y)
        y = jnp.where(has_arrived, saved, y)
        return new._replace(y=y, is_alive=new.is_alive & ~(has_arrived & has_drifted))

    def _start_of_step(self, point: _Point, start: jax.Array) -> jax.Array:
        """Divide `[start, point.t]` into equal steps no longer than `point.length`, and return the last one's start."""
        parts = jnp.ceil((point.t - start) / point.length)
        length = jnp.maximum((point.t - start) / parts, shortest_step(point.t))
        return jnp.where(parts <= 1, start, jnp.maximum(start, point.t - length))

    def _step(
        self, point: _Point, t: jax.Array, y: jax.Array, is_free: jax.Array, ratio: Any, horizon: jax.Array
    ) -> _Point:
        """Pull the adjoint back through the step from `(t, y)` to the point, and keep or reject that step.

        Args:
            point: The point at which the step ends.
            t: The time at which the step starts.
            y: The state at `t`.
            is_free: Whether the forward pass also needed such a step. If so, it does not count towards `max_steps`.
            ratio: The error of a retraced state divided by its tolerance, or 0.
            horizon: A length of time over which the field's Jacobian changes little.

        Returns:
            The point at `t` if the step is kept, or else the old point with a smaller step size.
        """
        row, (new_adjoint, adjoint_error), by_parameters, error = self._pulled_back(point, t, y)
        term, term_error = map(self._padded, by_parameters)

        # The field may have no derivative at the initial state, such as the angle of a velocity that is zero. The
        # gradient with respect to `y0` is then NaN. Error control ignores it, so the parameters keep their gradient.
        is_undefined = (t == self.problem.start) & ~jnp.isfinite(new_adjoint)
        adjoint = jnp.where(is_undefined, 0, new_adjoint)
        adjoint_error = jnp.where(is_undefined, 0, adjoint_error)
        if is_implicit(self.method):
            field_at = functools.partial(self._field, point)
            duration = jnp.minimum(horizon, t - self.problem.start)
            adjoint_error, correction = carried_on(field_at, self.varied.point, adjoint_error, y, t, duration)
            term_error += self._padded(correction)

        adjoint_gauge, gradient_gauge = point.gauges
        length = point.t - t
        fraction = length / (self.problem.end - self.problem.start)
        gradient = point.gradient + term
        loss_scale = abs(adjoint) @ abs(y)  # times eps, this is how much rounding the state changes the loss
        adjoint_ratio, new_adjoint_gauge = adjoint_gauge.judge(
            adjoint, adjoint_error, point.share * self.tolerance, fraction, self.order
        )
        gradient_ratio, new_gradient_gauge = gradient_gauge.judge(
            gradient, term_error, point.share * self.gradient_tolerances, fraction, self.order, loss_scale
        )
        ratio = jnp.maximum(ratio, jnp.maximum(adjoint_ratio, gradient_ratio))
        ratio = jnp.where(jnp.isnan(ratio) | ~jnp.isfinite(error).all(), jnp.inf, ratio)

        # Cutting a forward step at least doubles its cost. So such a step may exceed the tolerance by a factor that
        # is just too small to cause a repeated pass.
        is_accurate = ratio < jnp.where(is_free & (point.share == 1), SLACK - 1, 1)
        is_shortest = length <= 1.5 * shortest_step(point.t)
        is_kept = is_accurate | (is_shortest & (ratio < jnp.inf))

        is_counted = ~(is_kept & is_free)
        extra = point.extra + is_counted
        if self.method.solver != "auto":
            # The adjoint jumps at each saved time, which may start a fast transient. So the count starts again there.
            # With "auto" it does not, so that a stiff adjoint soon passes to the implicit solver.
            extra = jnp.where(is_kept & (row < point.row), 0, extra)

        # A step that was accepted with a ratio above 1 must not make the next step shorter.
        capped_ratio = jnp.where(is_accurate, jnp.minimum(ratio, 0.99), ratio)
        wanted_length = next_length(capped_ratio, length, self.order)
        return point._replace(
            t=jnp.where(is_kept, t, point.t),
            adjoint=jnp.where(is_kept, new_adjoint, point.adjoint),
            gradient=jnp.where(is_kept, gradient, point.gradient),
            row=jnp.where(is_kept, row, point.row),
            length=jnp.minimum(wanted_length, MAX_GROWTH * point.length),
            extra=extra,
            is_alive=(is_kept | ~is_shortest) & (extra <= self.method.max_steps),
            gauges=(
                adjoint_gauge.kept(new_adjoint_gauge, is_kept, is_accurate),
                gradient_gauge.kept(new_gradient_gauge, is_kept, is_accurate),
            ),
        )

    def _pulled_back(self, point: _Point, t: jax.Array, y: jax.Array) -> tuple[jax.Array, Any, Any, jax.Array]:
        """Pull the adjoint and the saved rows' cotangents back through the step from `(t, y)` to the point.

        Returns:
            The number of saved times before `t`, the new adjoint, this step's term of the gradient, and the estimated
            error of the step. With adaptive steps, the adjoint and the term are each stacked with their own error.
        """
        field_at = functools.partial(self._field, point)
        step, pull_back = step_and_pullback(self.solver, field_at, self.varied.point, y, t, point.t, self.run.atol)
        row, by_rows, plain_rows, weighted_rows = self._saved_within(t, point, step)
        cotangents = [by_rows._replace(change=by_rows.change + point.adjoint)]
        if self.method.dt is None:
            cotangents.append(jax.tree.map(jnp.zeros_like, step)._replace(error=point.adjoint + weighted_rows))
        by_parameters, by_state = pull_back(jax.tree.map(lambda *parts: jnp.stack(parts), *cotangents))
        # The step gives only the change of the state, to which the state itself is added.
        return row, [by_state[0] + point.adjoint + plain_rows, *by_state[1:]], by_parameters, step.error

    def _saved_within(self, t: jax.Array, point: _Point, step: Step) -> tuple[jax.Array, Step, jax.Array, jax.Array]:
        """Pull the cotangents of the rows that are saved in `[t, point.t)` back through the solver's interpolation.

        Return the number of saved times before `t`, the cotangent of the step, the sum of the rows' cotangents, and a
        weighted sum of them. That last sum makes the rows count in the step's error estimate.
        """
        ts, rows = self.problem.ts, self.cotangent.rows
        zero = jnp.zeros_like(point.adjoint)
        initial = point.row, jax.tree.map(jnp.zeros_like, step), zero, zero
        if ts is None or rows is None:
            return initial

        def has_row_in_step(carry: Tree) -> jax.Array:
            row = carry[0]
            return (row > 0) & (ts[row - 1] >= t)

        def add_row(carry: Tree) -> Tree:
            row, by_rows, plain_rows, weighted_rows = carry
            time, cotangent = ts[row - 1], rows[row - 1]
            _, pull_back = jax.vjp(lambda step: self.solver.change_at(step, t, point.t, time), step)
            by_rows = jax.tree.map(jnp.add, by_rows, pull_back(cotangent)[0])
            # A square root is no polynomial, so the weighted rows do not cancel if the loss is a finite difference.
            weight = jnp.sqrt((time - t) / (point.t - t))
            return row - 1, by_rows, plain_rows + cotangent, weighted_rows + weight * cotangent

        return jax.lax.while_loop(has_row_in_step, add_row, initial)
