"""The backward pass of reverse mode, with error control.

The pass goes backwards through the solver's steps and carries the adjoint `a = dL/dy`. For a step
`y1 = Phi(y0, p)`, it computes

    a0 = (dPhi/dy0)^T a1,      gradient += (dPhi/dp)^T a1.

A step also estimates its own error, `E(y0, p)`, as the difference between two methods of different order. Pulling the
adjoint back through `E` gives the difference between the derivatives of those two methods:

    error of a0 = (dE/dy0)^T a1,      error of the gradient = (dE/dp)^T a1.

A step in which these errors are too large is cut into shorter steps. If no step is cut, the result is the exact
gradient of the forward pass's steps.

Each step needs its initial state `y0`. With "checkpoint", that state comes from the `Trail` of the forward pass. With
"backsolve", the state is *retraced*: it is integrated backwards in time together with the adjoint.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from luxpy.core.trees import Tree
from luxpy.diffeq.accuracy import SLACK, Gauge, above_rounding, relative_tolerance, until_accurate
from luxpy.diffeq.control import Controller, error_ratio, next_length, shortest_step
from luxpy.diffeq.derivatives import Varied, as_real, if_any
from luxpy.diffeq.fields import Reversed, reads_time, with_forward_mode
from luxpy.diffeq.method import Method
from luxpy.diffeq.piece import Piece, Run, States
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.steppers import TERM, is_implicit, one_step, step_and_pullback, stepper
from luxpy.diffeq.trail import RECENT, Trail

# A retraced state may differ from the saved state by DRIFT times the relative tolerance, but at most by the fraction
# MAX_DRIFT of its size. A larger difference makes the gradient NaN.
DRIFT = 100
MAX_DRIFT = 1e-2
MAX_GROWTH = 3  # the largest factor by which the step size grows from one step to the next


class _Point(NamedTuple):
    """The state of the backward pass at the time `t`.

    Attributes:
        t: The time that the pass has gone back to.
        y: The state at `t`. It is updated only if the state is retraced.
        adjoint: The derivative of the loss with respect to the state at `t`.
        gradient: The part of the parameters' gradient that comes from the times after `t`.
        step: The index in the trail of the forward step that ends at `t` or contains `t`.
        step_end: The time at which that forward step ends.
        row: The number of saved times up to `t`. Their cotangents have not been added yet.
        length: The largest step size to try next.
        share: The fraction of the tolerance that the steps aim at. It is smaller in a repeated pass.
        extra: The number of steps that count towards `max_steps`, which are those that the forward pass did not need.
        is_alive: False if the pass has failed or its result is not wanted.
        gauges: The sizes and errors of the adjoint, and those of the gradient.
    """

    t: jax.Array
    y: jax.Array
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
    """The backward pass over one piece.

    Args:
        piece: The piece that was solved.
        mask: For each leaf of the piece's field, whether it is a parameter that is differentiated.
        run: The result of the forward pass. If it has no trail, the states are retraced.
        cotangent: The derivatives of the loss with respect to `run.states`, scaled so that the largest is 1.
        method: The settings. With "auto" the pass uses the explicit solver, and it runs out of steps sooner.
    """

    def __init__(self, piece: Piece, mask: tuple[bool, ...], run: Run, cotangent: States, method: Method) -> None:
        if is_implicit(method):
            piece = piece._replace(field=with_forward_mode(piece.field))
        self.piece = piece._replace(end=run.report.t, event=None, budget=jnp.int32(method.max_steps))
        self.run = run
        self.cotangent = cotangent
        self.method = method
        self.varied = Varied(piece.field, mask)
        self.solver = stepper(method, piece.field, differentiated=True)
        self.order = self.solver.error_order(TERM)

        # The adjoint has one tolerance. The gradient has a tolerance for each entry, because a float32 parameter in a
        # float64 solve has a gradient with only the digits of float32.
        dtype = piece.y0.dtype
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
            verdict = adjoint_is_accurate & gradient_is_accurate, (adjoint_sizes, gradient_sizes)
            return (point.gradient, point.adjoint), point.is_alive, verdict

        # The first pass expects an adjoint of the size of the cotangent, and knows nothing of the gradient's size.
        expected = jnp.ones_like(self.piece.y0), jnp.full_like(self.gradient_tolerances, jnp.inf)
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
        dtype = self.piece.y0.dtype
        return vector.astype(dtype) if vector.size else jnp.full(1, filler, dtype)

    def _pass(self, expected: Tree, is_repeat: jax.Array, is_wanted: jax.Array) -> _Point:
        """Go back once from the end of the piece to its start, with the given expected sizes."""
        point = self._final_point(expected, is_repeat, is_wanted)
        if self.run.trail is None:
            return jax.lax.while_loop(self._goes_on, self._retrace, point)

        def through_recent_steps(carry: tuple[_Point, Trail]) -> tuple[_Point, Trail]:
            # Go back through the steps that the trail holds. If the start is not reached, refill the trail.
            point, trail = carry
            oldest = jnp.maximum(trail.steps - RECENT, 0)
            point = jax.lax.while_loop(
                lambda point: point.is_alive & (point.step >= oldest), lambda point: self._revisit(point, trail), point
            )
            return if_any(self._goes_on(point), lambda: self._replay(point, trail), (point, trail))

        point, _ = jax.lax.while_loop(
            lambda carry: self._goes_on(carry[0]), through_recent_steps, (point, self.run.trail)
        )
        return point

    def _final_point(self, expected: Tree, is_repeat: jax.Array, is_wanted: jax.Array) -> _Point:
        """Return the point at the end of the piece, where a backward pass begins."""
        piece, run = self.piece, self.run
        adjoint_sizes, gradient_sizes = expected
        row = jnp.int32(0) if piece.ts is None else jnp.sum(piece.ts <= piece.end, dtype=jnp.int32)

        # If a step covers many periods of an input, its error estimate is sometimes small by chance. So where the
        # forward steps may be that long, the backward steps start short and then grow.
        starts_short = is_repeat | reads_time(piece.field.f)
        length = jnp.where(starts_short, 1e-3 * (piece.end - piece.start), jnp.inf)
        share = jnp.where(is_repeat & (not self.method.has_kinks), 0.1, 1).astype(length.dtype)

        adjoint_gauge = Gauge.start(adjoint_sizes)._replace(sizes=abs(self.cotangent.last))
        gradient_gauge = Gauge.start(gradient_sizes)
        return _Point(
            t=piece.end,
            y=run.states.last,
            adjoint=self.cotangent.last,
            gradient=jnp.zeros_like(gradient_sizes),
            step=jnp.int32(0) if run.trail is None else run.trail.steps - 1,
            step_end=piece.end,
            row=row,
            length=length,
            share=share,
            extra=jnp.int32(0),
            is_alive=is_wanted,
            gauges=(adjoint_gauge, gradient_gauge),
        )

    def _goes_on(self, point: _Point) -> jax.Array:
        return point.is_alive & (point.t > self.piece.start)

    def _replay(self, point: _Point, trail: Trail) -> tuple[_Point, Trail]:
        """Solve forwards again from the last checkpoint before the point, to record the steps that lead up to it."""
        field = self.piece.field
        gauge = cast(Gauge, self.run.gauge)
        start, wanted, y0 = trail.checkpoint_before(point.t)
        controller = Controller(self.piece, self.method, gauge.expected, records=True)

        def goes_on(carry: Tree) -> jax.Array:
            t0, _, _, progress = carry
            return point.is_alive & (t0 < point.t) & (progress.ending == Ending.END)

        def step(carry: Tree) -> Tree:
            t0, t1, y0, progress = carry
            t1 = jnp.minimum(t1, point.t)
            y1, error, _ = one_step(self.solver, field, y0, t0, t1)
            is_kept, t0, t1, _, progress, _ = controller.adapt_step_size(
                t0, t1, y0, y1, field, error, self.order, progress
            )
            return t0, t1, jnp.where(is_kept, y1, y0), progress

        end, progress = controller.init(TERM, start, point.t, y0, wanted, field, None, self.order)
        *_, progress = jax.lax.while_loop(goes_on, step, (start, end, y0, progress))

        # A replay from the start of the piece covers all the remaining time, so its denser checkpoints replace the old.
        new_trail = progress.trail
        checkpoints = jnp.where(start == self.piece.start, new_trail.checkpoints, trail.checkpoints)
        point = point._replace(step=new_trail.steps - 1, is_alive=point.is_alive & (progress.ending == Ending.END))
        return point, new_trail._replace(checkpoints=checkpoints)

    def _revisit(self, point: _Point, trail: Trail) -> _Point:
        """Try one backward step, which covers either a whole forward step or a part of one.

        The parts of a forward step have no inner loop. Under `vmap`, every member would have to wait in such a loop
        whenever one member cut a step.
        """
        start, _, y0 = trail.step(point.step)
        point = self._part(start, y0, point.step_end - start, point)
        has_arrived = point.t <= start
        return point._replace(step=point.step - has_arrived, step_end=jnp.where(has_arrived, start, point.step_end))

    def _part(self, start: jax.Array, y0: jax.Array, horizon: jax.Array, point: _Point) -> _Point:
        """Try one backward step within the forward step that has the length `horizon` and starts at `(start, y0)`."""
        t = self._start_of_step(point, start)
        is_whole = (t == start) & (point.t - start == horizon)

        def state_within_step() -> jax.Array:
            y, error, _ = one_step(self.solver, self.piece.field, y0, start, t)
            return jnp.where(t == start, y0, jnp.where(jnp.isfinite(error), y, jnp.nan))

        y = if_any(t > start, state_within_step, y0)
        new = self._step(point, t, y, is_free=is_whole, ratio=0, horizon=horizon)
        # The step size is stretched at the boundary of a forward step. So the preceding forward step is tried whole,
        # unless the parts of this step show that it would be rejected.
        stretch = jnp.where(is_whole, 4, 1.3)
        return new._replace(length=jnp.where(new.t == start, stretch, 1) * new.length)

    def _retrace(self, point: _Point) -> _Point:
        """Try one backward step of "backsolve", which integrates the state backwards too.

        At a saved time and at the start, the retraced state is compared with the saved state and then replaced by it.
        """
        piece, method = self.piece, self.method

        # The step may not cross `target`, which is the latest time before the point at which the state is known.
        target, saved = piece.start, piece.y0
        if piece.ts is not None:
            rows: Any = self.run.states.rows
            row = jnp.sum(piece.ts < point.t) - 1
            is_in_piece = (row >= 0) & (piece.ts[row] > target)
            target = jnp.where(is_in_piece, piece.ts[row], target)
            saved = jnp.where(is_in_piece, rows[row], saved)
        longest = jnp.inf if piece.limits.longest is None else piece.limits.longest
        is_limited = point.length > longest
        point = point._replace(length=jnp.minimum(point.length, longest))
        t = self._start_of_step(point, target)

        # The retraced state must meet the user's tolerances, and also be accurate relative to each entry's size. No
        # entry is asked to be more accurate than the rounding error of the largest entry.
        y, error, _ = one_step(self.solver, Reversed(piece.field), point.y, -point.t, -t)
        gauge = cast(Gauge, self.run.gauge)
        scale = jnp.maximum(gauge.sizes, jnp.finfo(y.dtype).eps / self.tolerance * gauge.sizes.max())
        tiny = jnp.finfo(y.dtype).tiny
        relative_ratio = jnp.max(abs(error) / (self.tolerance * scale + tiny))
        ratio = jnp.maximum(error_ratio(method, y.size, point.y, y, error), relative_ratio)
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
        (_, error, dense), pull_back = step_and_pullback(self.solver, self.varied, y, t, point.t)
        row, dense_cotangent, weighted_rows = self._saved_within(t, point, dense)

        # The step's outputs are (y1, error, dense). Two cotangents of them are pulled back together: the first gives
        # the adjoint and this step's term of the gradient, and the second gives the errors of both.
        zero_state, zero_dense = jax.tree.map(jnp.zeros_like, (y, dense_cotangent))
        for_values = point.adjoint, zero_state, dense_cotangent
        for_errors = zero_state, point.adjoint + weighted_rows, zero_dense
        cotangents = jax.tree.map(lambda *pair: jnp.stack(pair), for_values, for_errors)
        by_parameters, (new_adjoint, adjoint_error) = pull_back(cotangents)
        term, term_error = map(self._padded, by_parameters)

        # The field may have no derivative at the initial state, such as the norm of a velocity that is zero. The
        # gradient with respect to `y0` is then NaN. Error control ignores it, so the parameters keep their gradient.
        is_undefined = (t == self.piece.start) & ~jnp.isfinite(new_adjoint)
        adjoint = jnp.where(is_undefined, 0, new_adjoint)
        adjoint_error = jnp.where(is_undefined, 0, adjoint_error)
        if is_implicit(self.method):
            adjoint_error, term_error = self._carried_on(adjoint_error, term_error, y, t, horizon)

        adjoint_gauge, gradient_gauge = point.gauges
        length = point.t - t
        fraction = length / (self.piece.end - self.piece.start)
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
        return _Point(
            t=jnp.where(is_kept, t, point.t),
            y=point.y,
            step=point.step,
            step_end=point.step_end,
            adjoint=jnp.where(is_kept, new_adjoint, point.adjoint),
            gradient=jnp.where(is_kept, gradient, point.gradient),
            row=jnp.where(is_kept, row, point.row),
            length=jnp.minimum(wanted_length, MAX_GROWTH * point.length),
            share=point.share,
            extra=extra,
            is_alive=(is_kept | ~is_shortest) & (extra <= self.method.max_steps),
            gauges=(
                adjoint_gauge.kept(new_adjoint_gauge, is_kept, is_accurate),
                gradient_gauge.kept(new_gradient_gauge, is_kept, is_accurate),
            ),
        )

    def _carried_on(
        self, adjoint_error: jax.Array, term_error: jax.Array, y: jax.Array, t: jax.Array, horizon: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return what is left of a step's errors after the exact adjoint equation has propagated them over `horizon`.

        An implicit step that is much longer than the time scale of a stiff mode has a large error in that mode. But
        the mode damps this error at once, and in doing so cancels its part of the gradient's error. So neither error
        is a reason for a shorter step. With the constant Jacobian `J = df/dy` and the adjoint's error `e`,

            v = integral of expm(s J^T) e over s from 0 to horizon,
            the adjoint's error becomes    e + J^T v,
            the gradient's error gains     (df/dp)^T v.
        """
        transposed_jacobian = jax.jacfwd(self.piece.field)(y, t).T
        duration = jnp.minimum(horizon, t - self.piece.start)
        integral = _integral_of_exponential(transposed_jacobian, adjoint_error, duration)
        _, pull_back = jax.vjp(lambda parameters: self.varied.at(parameters)(y, t), self.varied.point)
        (correction,) = pull_back(integral)
        propagated = adjoint_error + transposed_jacobian @ integral

        # An error that grows is left as it is, because the adjoint grows with it.
        is_damped = abs(propagated).max() < abs(adjoint_error).max()
        adjoint_error = jnp.where(is_damped, propagated, adjoint_error)
        return adjoint_error, term_error + jnp.where(is_damped, self._padded(correction), 0)

    def _saved_within(self, t: jax.Array, point: _Point, dense: Tree) -> tuple[jax.Array, Tree, jax.Array]:
        """Pull the cotangents of the rows that are saved in `(t, point.t]` back through the solver's interpolation.

        Return the number of saved times up to `t`, the cotangent of the dense output, and a weighted sum of the rows'
        cotangents. That sum makes the rows count in the step's error estimate.
        """
        ts, rows = self.piece.ts, self.cotangent.rows
        initial = point.row, jax.tree.map(jnp.zeros_like, dense), jnp.zeros_like(point.adjoint)
        if ts is None or rows is None:
            return initial

        def has_row_in_step(carry: Tree) -> jax.Array:
            row, _, _ = carry
            return (row > 0) & (ts[row - 1] > t)

        def add_row(carry: Tree) -> Tree:
            row, dense_cotangent, weighted_rows = carry
            time, cotangent = ts[row - 1], rows[row - 1]

            def interpolate(dense: Tree) -> jax.Array:
                return self.solver.interpolation_cls(t0=t, t1=point.t, **dense).evaluate(time)

            _, pull_back = jax.vjp(interpolate, dense)
            (from_row,) = pull_back(cotangent)
            # A square root is no polynomial, so the weighted rows do not cancel if the loss is a finite difference.
            weight = jnp.sqrt((time - t) / (point.t - t))
            return row - 1, jax.tree.map(jnp.add, dense_cotangent, from_row), weighted_rows + weight * cotangent

        return jax.lax.while_loop(has_row_in_step, add_row, initial)


def _integral_of_exponential(matrix: jax.Array, vector: jax.Array, length: jax.Array) -> jax.Array:
    """Return the integral of `expm(s * matrix) @ vector` over `s` from 0 to `length`, by scaling and squaring.

    Let `G(h) = expm(h * matrix) - I`, and let `V(h)` be the integral up to `h`. They are computed for a short `h`, and
    then doubled:

        G(2h) = 2 G + G G,      V(2h) = 2 V + G V.

    Storing `G` rather than the exponential keeps the digits of the slow modes, whose exponential is close to 1.
    """
    length_times_norm = length * abs(matrix).sum(axis=0).max()
    doublings = jnp.clip(jnp.ceil(jnp.log2(length_times_norm)) + 4, 0, 100)
    short = length / 2**doublings
    identity = jnp.eye(len(vector), dtype=vector.dtype)
    # The short step uses the trapezoidal rule, which neither damps an oscillation nor makes it grow.
    factor = short * jnp.linalg.inv(identity - short / 2 * matrix)

    def double(_: Any, carry: Tree) -> Tree:
        growth, integral = carry
        return 2 * growth + growth @ growth, 2 * integral + growth @ integral

    _, integral = jax.lax.fori_loop(0, doublings.astype(jnp.int32), double, (factor @ matrix, factor @ vector))
    return integral
