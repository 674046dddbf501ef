"""The backward pass of reverse mode, with error control.

It goes back through the solver's steps, and pulls the adjoint a = dL/dy through each. A step also estimates its own
error, as the difference of two methods. Pulling `a` through that estimate gives the difference of their derivatives,
which is the step's error in `a` and in the gradient. A step in which that is too large is cut into shorter ones.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from luxpy.core.trees import Tree
from luxpy.diffeq.accuracy import Gauge, relative_tolerance, until_accurate
from luxpy.diffeq.control import error_ratio, next_length, shortest_step
from luxpy.diffeq.derivatives import Varied, as_real
from luxpy.diffeq.fields import Reversed, with_forward_mode
from luxpy.diffeq.method import Method
from luxpy.diffeq.piece import Piece, Run, States, if_any, march
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.steppers import TERM, is_implicit, one_step, stepper
from luxpy.diffeq.trail import Steps, Trail

DRIFT = 100  # a retraced state may be this many relative tolerances away from the saved one, and at most MAX_DRIFT
MAX_DRIFT = 1e-2


class _Point(NamedTuple):
    """How far the backward pass has come.

    Attributes:
        y: The state at `t`, if it is retraced.
        adjoint: The derivative of the loss by the state at `t`.
        gradient: The part of the gradient that comes from the times after `t`.
        total: The sum of the sizes of its terms, which is the scale of its errors.
        row: The number of saved times up to `t`.
        length: The longest step to try next.
        extra: The steps beyond those of the forward pass that were tried since the last saved time.
    """

    t: jax.Array
    y: jax.Array
    adjoint: jax.Array
    gradient: jax.Array
    total: jax.Array
    row: jax.Array
    length: jax.Array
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
        self.plain = stepper(method, piece.field)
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

        def attempt(expected: Tree) -> Tree:
            point = self._pass(expected, is_wanted)
            accurate, found = zip(*map(Gauge.verdict, point.gauges, self.tolerances), strict=True)
            return (point.gradient, point.adjoint), point.is_alive, (accurate[0] & accurate[1], found)

        expected = jnp.ones_like(self.piece.y0), jnp.full_like(self.tolerances[1], jnp.inf)
        (gradient, adjoint), _, is_accurate = until_accurate(attempt, expected)
        return gradient[: self.varied.point.size], adjoint, is_accurate

    def _padded(self, vector: jax.Array, filler: float = 0) -> jax.Array:
        """Bring a gradient to the state's dtype. An empty one gets an entry, so that it has a largest."""
        dtype = self.piece.y0.dtype
        return vector.astype(dtype) if vector.size else jnp.full(1, filler, dtype)

    def _pass(self, expected: Tree, is_wanted: jax.Array) -> _Point:
        piece, run = self.piece, self.run
        row = jnp.int32(0) if piece.ts is None else jnp.sum(piece.ts <= piece.end, dtype=jnp.int32)
        zero, whole = jnp.zeros_like(expected[1]), jnp.full_like(piece.end, jnp.inf)
        gauges = Gauge.start(expected[0])._replace(sizes=abs(self.cotangent.last)), Gauge.start(expected[1])
        last = run.states.last, self.cotangent.last
        point = _Point(piece.end, *last, zero, zero, row, whole, jnp.int32(0), is_wanted, gauges)

        def goes_on(point: _Point, until: jax.Array = piece.start) -> jax.Array:
            return point.is_alive & (point.t > until)

        if run.trail is None:
            return jax.lax.while_loop(goes_on, self._retrace, point)

        def through_recent_steps(carry: tuple[_Point, Trail]) -> tuple[_Point, Trail]:
            point, trail = carry
            earliest = trail.recent.times[:, 0].min()
            point = jax.lax.while_loop(lambda p: goes_on(p, earliest), lambda p: self._revisit(p, trail.recent), point)
            return if_any(goes_on(point), lambda: self._replay(point, trail), (point, trail))

        return jax.lax.while_loop(lambda carry: goes_on(carry[0]), through_recent_steps, (point, run.trail))[0]

    def _replay(self, point: _Point, trail: Any) -> tuple[_Point, Trail]:
        """Make the steps that lead up to the point again, from the last checkpoint before it."""
        start, first, y0 = trail.checkpoints.last_before(point.t)
        is_needed = point.is_alive & (point.t > self.piece.start)
        piece = self.piece._replace(y0=y0, start=jnp.where(is_needed, start, point.t), end=point.t)
        method = self.method.replace(solver="tsit5") if self.method.solver == "auto" else self.method
        gauge: Any = self.run.gauge
        run: Any = march(piece, method, first=first, expected=gauge.expected, records=True, saves=False)
        # From the very start, the new checkpoints cover all that is left, and more densely.
        is_first = start == self.piece.start
        checkpoints = jax.tree.map(lambda a, b: jnp.where(is_first, a, b), run.trail.checkpoints, trail.checkpoints)
        point = point._replace(is_alive=point.is_alive & (run.report.ending == Ending.END))
        return point, run.trail._replace(checkpoints=checkpoints)

    def _revisit(self, point: _Point, steps: Steps) -> _Point:
        """Go back over a step of the forward pass, or over its last part."""
        start, _, y0 = steps.last_before(point.t)
        t = self._start_of_step(point, start)
        is_whole = t == start

        def within_the_step() -> jax.Array:
            y, error, _ = one_step(self.plain, self.piece.field, y0, start, t)
            return jnp.where(is_whole, y0, jnp.where(jnp.isfinite(error), y, jnp.nan))

        new = self._step(point, t, if_any(~is_whole, within_the_step, y0), is_whole, 0)
        was_enough = (new.t == start) & (point.length == jnp.inf)
        return new._replace(length=jnp.where(was_enough, jnp.inf, new.length))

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

        y, error, _ = one_step(self.plain, Reversed(piece.field), point.y, -point.t, -t)
        gauge: Any = self.run.gauge
        scale = jnp.maximum(gauge.sizes, jnp.finfo(y.dtype).eps / self.tolerance * gauge.sizes.max())
        tiny = jnp.finfo(y.dtype).tiny
        relative = jnp.max(abs(error) / (self.tolerance * scale + tiny))
        ratio = jnp.maximum(error_ratio(method, y.size, point.y, y, error), relative)
        new = self._step(point, t, y, is_limited | (t == start), ratio)

        has_arrived = new.t == start
        has_drifted = jnp.any(abs(y - saved) > min(DRIFT * self.tolerance, MAX_DRIFT) * scale + tiny)
        y = jnp.where(has_arrived, saved, jnp.where(new.t == t, y, point.y))
        return new._replace(y=y, is_alive=new.is_alive & ~(has_arrived & has_drifted))

    def _start_of_step(self, point: _Point, start: jax.Array) -> jax.Array:
        """Cut the way from `start` to the point into equal steps, and return where the last one starts."""
        parts = jnp.ceil((point.t - start) / point.length)
        length = jnp.maximum((point.t - start) / parts, shortest_step(point.t))
        return jnp.where(parts <= 1, start, jnp.maximum(start, point.t - length))

    def _step(self, point: _Point, t: jax.Array, y: jax.Array, is_free: jax.Array, ratio: Any) -> _Point:
        """Try the step from the state `y` at `t` to the point, and return the point from which to go on."""

        def step(numbers: jax.Array, y: jax.Array) -> Tree:
            return one_step(self.solver, self.varied.at(numbers), y, t, point.t)

        (_, error, dense), pull_back = jax.vjp(step, self.varied.point, y)
        row, by_dense, weighted = self._saved_within(t, point, dense)
        nothing = jax.tree.map(jnp.zeros_like, (y, by_dense))
        cotangents = (point.adjoint, nothing[0], by_dense), (nothing[0], point.adjoint + weighted, nothing[1])
        by_numbers, by_state = jax.vmap(pull_back)(jax.tree.map(lambda *pair: jnp.stack(pair), *cotangents))
        (term, term_error), (adjoint, adjoint_error) = map(self._padded, by_numbers), by_state

        length, total = point.t - t, point.total + abs(term)
        share = length / (self.piece.end - self.piece.start), self.order
        first = point.gauges[0].judge(adjoint, adjoint_error, self.tolerances[0], *share)
        second = point.gauges[1].judge(total, term_error, self.tolerances[1], *share, scale=abs(adjoint) @ abs(y))
        ratio = jnp.maximum(ratio, jnp.maximum(first[0], second[0]))
        ratio = jnp.where(jnp.isnan(ratio) | ~jnp.isfinite(error).all(), jnp.inf, ratio)

        is_shortest = length <= 1.5 * shortest_step(point.t)
        is_kept = (ratio < 1) | (is_shortest & (ratio < jnp.inf))
        extra = point.extra + ~(is_kept & is_free)
        if self.method.solver != "auto":  # each saved time may start a fast transient in the adjoint
            extra = jnp.where(is_kept & (row < point.row), 0, extra)

        moved = point._replace(t=t, adjoint=adjoint, gradient=point.gradient + term, total=total, row=row)
        return jax.tree.map(lambda new, old: jnp.where(is_kept, new, old), moved, point)._replace(
            length=next_length(ratio, length, self.order),
            extra=extra,
            is_alive=(is_kept | ~is_shortest) & (extra <= self.method.max_steps),
            gauges=(
                point.gauges[0].kept(first[1], is_kept, ratio < 1),
                point.gauges[1].kept(second[1], is_kept, ratio < 1),
            ),
        )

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
