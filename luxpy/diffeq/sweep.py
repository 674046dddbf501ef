"""The backward pass of reverse mode, with error control.

It goes back through the solver's steps, and pulls the adjoint a = dL/dy through each. A step also estimates its own
error, as the difference of two methods. Pulling `a` through that estimate gives the difference of their derivatives,
which is the step's error in `a` and in the gradient. A step in which that is too large is cut into shorter ones.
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

DRIFT = 100  # a retraced state may be this many relative tolerances away from the saved one, and at most MAX_DRIFT
MAX_DRIFT = 1e-2
MAX_GROWTH = 3  # from one step to the next


class _Point(NamedTuple):
    """How far the backward pass has come.

    Attributes:
        y: The state at `t`, if it is retraced.
        adjoint: The derivative of the loss by the state at `t`.
        gradient: The part of the gradient that comes from the times after `t`.
        step: The number in the trail of the forward pass's step that ends at `t` or holds it.
        step_end: The time at which that step ends.
        row: The number of saved times up to `t`.
        length: The longest step to try next.
        share: The share of the tolerance that the steps aim at. It is smaller when a pass is repeated.
        extra: The steps beyond those of the forward pass that were tried since the last saved time.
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
        piece: The piece.
        mask: Which leaves of its field are differentiated.
        run: Its solution. With a trail the states come from that. Without one they are retraced backwards.
        cotangent: The derivatives of the loss by `run.states`, scaled so that the largest is 1.
        method: The settings. With "auto" the solver is the explicit one, and it gives up sooner.
    """

    def __init__(self, piece: Piece, mask: tuple[bool, ...], run: Run, cotangent: States, method: Method) -> None:
        if is_implicit(method):
            piece = piece._replace(field=with_forward_mode(piece.field))
        self.piece = piece._replace(end=run.report.t, event=None, budget=jnp.int32(method.max_steps))
        self.run, self.cotangent, self.method = run, cotangent, method
        self.varied = Varied(piece.field, mask)
        self.solver = stepper(method, piece.field, differentiated=True)
        self.order = self.solver.error_order(TERM)

        dtype = piece.y0.dtype
        self.tolerance = relative_tolerance(method, dtype)
        # The gradient by a parameter has no more digits than the parameter's own dtype.
        leaves = jax.tree.leaves(as_real(self.varied.leaves))
        by_leaf = [jnp.full(leaf.size, relative_tolerance(method, leaf.dtype), dtype) for leaf in leaves]
        self.tolerances = self.tolerance, self._padded(ravel_pytree(by_leaf)[0], self.tolerance)

    def gradients(self, is_wanted: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the gradients by the field's varied numbers and by the initial state, and whether they are good."""

        def attempt(expected: Tree, is_repeat: jax.Array) -> Tree:
            point = self._pass(expected, is_repeat, is_wanted)
            of_adjoint, of_gradient = point.gauges
            of_gradient = of_gradient._replace(sizes=self._above_rounding(of_gradient.sizes))
            accurate, found = zip(*map(Gauge.verdict, (of_adjoint, of_gradient), self.tolerances), strict=True)
            return (point.gradient, point.adjoint), point.is_alive, (accurate[0] & accurate[1], found)

        expected = jnp.ones_like(self.piece.y0), jnp.full_like(self.tolerances[1], jnp.inf)
        (gradient, adjoint), is_accurate = until_accurate(attempt, expected)
        return gradient[: self.varied.point.size], adjoint, is_accurate

    def _above_rounding(self, sizes: jax.Array) -> jax.Array:
        """Raise the sizes of the gradient's entries so that none is asked for more digits than its array has."""
        parts, start = [], 0
        for leaf in jax.tree.leaves(as_real(self.varied.leaves)):
            tolerance = relative_tolerance(self.method, leaf.dtype)
            parts.append(above_rounding(sizes[start : start + leaf.size], leaf.ravel(), tolerance))
            start += leaf.size
        return jnp.concatenate([*parts, sizes[start:]])

    def _padded(self, vector: jax.Array, filler: float = 0) -> jax.Array:
        """Bring a gradient to the state's dtype. An empty one gets an entry, so that it has a largest."""
        dtype = self.piece.y0.dtype
        return vector.astype(dtype) if vector.size else jnp.full(1, filler, dtype)

    def _pass(self, expected: Tree, is_repeat: jax.Array, is_wanted: jax.Array) -> _Point:
        piece, run = self.piece, self.run
        row = jnp.int32(0) if piece.ts is None else jnp.sum(piece.ts <= piece.end, dtype=jnp.int32)
        # In a step over many periods of an input, the error estimate is small now and then by chance. So where the
        # forward pass's steps may be such ones, the steps start short and grow.
        length = jnp.where(is_repeat | reads_time(piece.field.f), 1e-3 * (piece.end - piece.start), jnp.inf)
        share = jnp.where(is_repeat & (not self.method.has_kinks), 0.1, 1).astype(length.dtype)
        gauges = Gauge.start(expected[0])._replace(sizes=abs(self.cotangent.last)), Gauge.start(expected[1])
        last = run.states.last, self.cotangent.last, jnp.zeros_like(expected[1])
        step = jnp.int32(0) if run.trail is None else run.trail.steps - 1
        point = _Point(piece.end, *last, step, piece.end, row, length, share, jnp.int32(0), is_wanted, gauges)

        if run.trail is None:
            return jax.lax.while_loop(self._goes_on, self._retrace, point)

        def through_recent_steps(carry: tuple[_Point, Trail]) -> tuple[_Point, Trail]:
            point, trail = carry
            oldest = jnp.maximum(trail.steps - RECENT, 0)
            point = jax.lax.while_loop(
                lambda p: p.is_alive & (p.step >= oldest), lambda p: self._revisit(p, trail), point
            )
            return if_any(self._goes_on(point), lambda: self._replay(point, trail), (point, trail))

        return jax.lax.while_loop(lambda carry: self._goes_on(carry[0]), through_recent_steps, (point, run.trail))[0]

    def _goes_on(self, point: _Point) -> jax.Array:
        return point.is_alive & (point.t > self.piece.start)

    def _replay(self, point: _Point, trail: Trail) -> tuple[_Point, Trail]:
        """Make the steps that lead up to the point again, from the last checkpoint before it."""
        field, gauge = self.piece.field, cast(Gauge, self.run.gauge)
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
        # From the very start, the new checkpoints cover all that is left, and more densely.
        new, is_first = progress.trail, start == self.piece.start
        checkpoints = jnp.where(is_first, new.checkpoints, trail.checkpoints)
        point = point._replace(step=new.steps - 1, is_alive=point.is_alive & (progress.ending == Ending.END))
        return point, new._replace(checkpoints=checkpoints)

    def _revisit(self, point: _Point, trail: Trail) -> _Point:
        """Go back over a step of the forward pass, or over its last part.

        The parts have no loop of their own. Under `vmap`, all members would wait in it whenever one cuts a step.
        """
        start, _, y0 = trail.step(point.step)
        point = self._part(start, y0, point.step_end - start, point)
        has_arrived = point.t <= start
        return point._replace(step=point.step - has_arrived, step_end=jnp.where(has_arrived, start, point.step_end))

    def _part(self, start: jax.Array, y0: jax.Array, horizon: jax.Array, point: _Point) -> _Point:
        """Go back over all or the last part of what is left of the forward pass's step from `y0` at `start`."""
        t = self._start_of_step(point, start)
        is_whole = (t == start) & (point.t - start == horizon)

        def within_the_step() -> jax.Array:
            y, error, _ = one_step(self.solver, self.piece.field, y0, start, t)
            return jnp.where(t == start, y0, jnp.where(jnp.isfinite(error), y, jnp.nan))

        new = self._step(point, t, if_any(t > start, within_the_step, y0), is_whole, 0, horizon)
        # The next step of the forward pass is tried whole, unless the parts of this one show that it would fail.
        stretch = jnp.where(is_whole, 4, 1.3)
        return new._replace(length=jnp.where(new.t == start, stretch, 1) * new.length)

    def _retrace(self, point: _Point) -> _Point:
        """Go back by a step of the solver. At a saved time, compare with the saved state, and go on from that."""
        piece, method = self.piece, self.method
        start, saved = piece.start, piece.y0
        if piece.ts is not None:
            row = jnp.sum(piece.ts < point.t) - 1
            is_row = (row >= 0) & (piece.ts[row] > start)
            rows: Any = self.run.states.rows
            start, saved = jnp.where(is_row, piece.ts[row], start), jnp.where(is_row, rows[row], saved)
        longest = jnp.inf if piece.limits.longest is None else piece.limits.longest
        is_limited = point.length > longest
        point = point._replace(length=jnp.minimum(point.length, longest))
        t = self._start_of_step(point, start)

        y, error, _ = one_step(self.solver, Reversed(piece.field), point.y, -point.t, -t)
        gauge = cast(Gauge, self.run.gauge)
        scale = jnp.maximum(gauge.sizes, jnp.finfo(y.dtype).eps / self.tolerance * gauge.sizes.max())
        tiny = jnp.finfo(y.dtype).tiny
        relative = jnp.max(abs(error) / (self.tolerance * scale + tiny))
        ratio = jnp.maximum(error_ratio(method, y.size, point.y, y, error), relative)
        new = self._step(point, t, y, is_limited | (t == start), ratio, point.t - t)

        has_arrived = new.t == start
        has_drifted = jnp.any(abs(y - saved) > min(DRIFT * self.tolerance, MAX_DRIFT) * scale + tiny)
        y = jnp.where(has_arrived, saved, jnp.where(new.t == t, y, point.y))
        return new._replace(y=y, is_alive=new.is_alive & ~(has_arrived & has_drifted))

    def _start_of_step(self, point: _Point, start: jax.Array) -> jax.Array:
        """Cut the way from `start` to the point into equal steps, and return where the last one starts."""
        parts = jnp.ceil((point.t - start) / point.length)
        length = jnp.maximum((point.t - start) / parts, shortest_step(point.t))
        return jnp.where(parts <= 1, start, jnp.maximum(start, point.t - length))

    def _step(
        self, point: _Point, t: jax.Array, y: jax.Array, is_free: jax.Array, ratio: Any, horizon: jax.Array
    ) -> _Point:
        """Try the step from the state `y` at `t` to the point, and return the point from which to go on.

        Args:
            point: Where the step ends.
            t: Where it starts.
            y: The state there.
            is_free: Whether the forward pass needed such a step too.
            ratio: Any other error of the step, in units of its tolerance.
            horizon: A time over which the field's Jacobian changes little.
        """
        (_, error, dense), pull_back = step_and_pullback(self.solver, self.varied, y, t, point.t)
        row, by_dense, weighted = self._saved_within(t, point, dense)
        nothing = jax.tree.map(jnp.zeros_like, (y, by_dense))
        cotangents = (point.adjoint, nothing[0], by_dense), (nothing[0], point.adjoint + weighted, nothing[1])
        by_numbers, (adjoint, adjoint_error) = pull_back(jax.tree.map(lambda *pair: jnp.stack(pair), *cotangents))
        term, term_error = map(self._padded, by_numbers)
        # The field may have no derivative at the very start, as for the norm of a velocity that is zero. That spoils
        # the gradient by the initial state, but not the one by the parameters.
        new_value, is_undefined = adjoint, (t == self.piece.start) & ~jnp.isfinite(adjoint)
        adjoint, adjoint_error = jnp.where(is_undefined, 0, adjoint), jnp.where(is_undefined, 0, adjoint_error)
        if is_implicit(self.method):
            adjoint_error, term_error = self._carried_on(adjoint_error, term_error, y, t, horizon)

        length, (of_adjoint, of_gradient) = point.t - t, point.gauges
        step = length / (self.piece.end - self.piece.start), self.order
        gradient, scale = point.gradient + term, abs(adjoint) @ abs(y)
        adjoint_ratio, new_adjoint = of_adjoint.judge(adjoint, adjoint_error, point.share * self.tolerances[0], *step)
        term_ratio, new_gradient = of_gradient.judge(
            gradient, term_error, point.share * self.tolerances[1], *step, scale
        )
        ratio = jnp.maximum(ratio, jnp.maximum(adjoint_ratio, term_ratio))
        ratio = jnp.where(jnp.isnan(ratio) | ~jnp.isfinite(error).all(), jnp.inf, ratio)

        # Cutting a step of the forward pass doubles its cost, so that is not done for a small excess.
        is_accurate = ratio < jnp.where(is_free & (point.share == 1), SLACK - 1, 1)
        is_shortest = length <= 1.5 * shortest_step(point.t)
        is_kept = is_accurate | (is_shortest & (ratio < jnp.inf))
        extra = point.extra + ~(is_kept & is_free)
        if self.method.solver != "auto":  # each saved time may start a transient in the adjoint
            extra = jnp.where(is_kept & (row < point.row), 0, extra)

        following = next_length(jnp.where(is_accurate, jnp.minimum(ratio, 0.99), ratio), length, self.order)
        return _Point(
            t=jnp.where(is_kept, t, point.t),
            y=point.y,
            step=point.step,
            step_end=point.step_end,
            adjoint=jnp.where(is_kept, new_value, point.adjoint),
            gradient=jnp.where(is_kept, gradient, point.gradient),
            row=jnp.where(is_kept, row, point.row),
            length=jnp.minimum(following, MAX_GROWTH * point.length),
            share=point.share,
            extra=extra,
            is_alive=(is_kept | ~is_shortest) & (extra <= self.method.max_steps),
            gauges=(
                of_adjoint.kept(new_adjoint, is_kept, is_accurate),
                of_gradient.kept(new_gradient, is_kept, is_accurate),
            ),
        )

    def _carried_on(
        self, adjoint_error: jax.Array, term_error: jax.Array, y: jax.Array, t: jax.Array, horizon: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the errors at `t` as the exact adjoint equation would have carried them on over the horizon.

        A step far longer than a stiff mode's time has a large error in that mode. The mode damps it at once, and in
        doing so cancels its share of the gradient's error. Neither is then a reason for a shorter step.
        """
        jacobian = jax.jacfwd(self.piece.field)(y, t).T
        integral = _integral_of_exponential(jacobian, adjoint_error, jnp.minimum(horizon, t - self.piece.start))
        (more,) = jax.vjp(lambda numbers: self.varied.at(numbers)(y, t), self.varied.point)[1](integral)
        carried = adjoint_error + jacobian @ integral
        is_damped = abs(carried).max() < abs(adjoint_error).max()  # an error that grows does so with the adjoint
        return jnp.where(is_damped, carried, adjoint_error), term_error + jnp.where(is_damped, self._padded(more), 0)

    def _saved_within(self, t: jax.Array, point: _Point, dense: Tree) -> tuple[jax.Array, Tree, jax.Array]:
        """Pull back the cotangents of the rows saved between `t` and the point through the solver's interpolation.

        Return the number of earlier rows, the cotangent of `dense`, and a weighted sum of the rows' cotangents.
        """
        ts, rows = self.piece.ts, self.cotangent.rows
        first = point.row, jax.tree.map(jnp.zeros_like, dense), jnp.zeros_like(point.adjoint)
        if ts is None or rows is None:
            return first

        def add(carry: Tree) -> Tree:
            row, by_dense, weighted = carry
            time, cotangent = ts[row - 1], rows[row - 1]

            def interpolate(dense: Tree) -> jax.Array:
                return self.solver.interpolation_cls(t0=t, t1=point.t, **dense).evaluate(time)

            (more,) = jax.vjp(interpolate, dense)[1](cotangent)
            # With these weights the rows do not cancel when the loss is a difference of them, of any order.
            weight = jnp.sqrt((time - t) / (point.t - t))
            return row - 1, jax.tree.map(jnp.add, by_dense, more), weighted + weight * cotangent

        return jax.lax.while_loop(lambda carry: (carry[0] > 0) & (ts[carry[0] - 1] > t), add, first)


def _integral_of_exponential(matrix: jax.Array, vector: jax.Array, length: jax.Array) -> jax.Array:
    """Return the integral of `expm(s * matrix) @ vector` over s from 0 to `length`, by scaling and squaring."""
    doublings = jnp.clip(jnp.ceil(jnp.log2(length * abs(matrix).sum(axis=0).max())) + 4, 0, 100)
    short, identity = length / 2**doublings, jnp.eye(len(vector), dtype=vector.dtype)
    # The trapezoidal rule starts it, because that neither damps an oscillation nor makes it grow.
    factor = short * jnp.linalg.inv(identity - short / 2 * matrix)

    def double(_: Any, carry: Tree) -> Tree:
        growth, integral = carry  # `growth` is the exponential less the identity, which keeps the slow modes' digits
        return 2 * growth + growth @ growth, 2 * integral + growth @ integral

    return jax.lax.fori_loop(0, doublings.astype(jnp.int32), double, (factor @ matrix, factor @ vector))[1]
