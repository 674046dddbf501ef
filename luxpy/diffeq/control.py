"""The choice of each step: its error, the limits on its length, and the search for an event."""

from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from luxpy.core.trees import Tree
from luxpy.diffeq.accuracy import Gauge, looseness, relative_tolerance
from luxpy.diffeq.derivatives import constant
from luxpy.diffeq.fields import state_size
from luxpy.diffeq.method import Method
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.steppers import is_implicit
from luxpy.diffeq.trail import Trail

# At a discontinuity even the shortest step that time's digits allow may miss the tolerance. This many such steps in a
# row are kept, and further ones while their errors fall. On the way into a singularity the errors rise instead.
UNRESOLVED_STEPS = 2


class Limits(NamedTuple):
    """The limits on a step that do not come from its error.

    Attributes:
        longest: A length that no step exceeds, or None.
        edges: Increasing times, or None. No step is longer than the interval between them that it starts in, and
            none jumps over a whole interval.
    """

    longest: jax.Array | None
    edges: jax.Array | None

    def furthest(self, t: jax.Array, landings: jax.Array | None) -> jax.Array:
        """Return the latest end of a step from `t` that does not pass any of `landings`."""
        end = jnp.full_like(t, jnp.inf) if self.longest is None else t + self.longest
        if self.edges is not None:
            before, after = jnp.where(self.edges <= t, self.edges, -jnp.inf).max(), _next(self.edges, t)
            end = jnp.minimum(end, jnp.minimum(t + (after - before), _next(self.edges, after)))
        return end if landings is None else jnp.minimum(end, _next(landings, t))


def _next(times: jax.Array, t: jax.Array) -> jax.Array:
    return jnp.where(times > t, times, jnp.inf).min()


def shortest_step(t: jax.Array) -> jax.Array:
    """Return the shortest step at `t` that is worth trying: two to four units in the last place."""
    info = jnp.finfo(t.dtype)
    return 2 * info.eps * abs(t) + info.tiny / info.eps


def next_length(ratio: jax.Array, length: jax.Array, order: Any) -> jax.Array:
    """Return the length to try after a step whose error was `ratio` times the tolerance."""
    controller, zero = diffrax.PIDController(rtol=0, atol=1, norm=abs), jnp.zeros_like(length)
    _, state = controller.init(None, zero, length, zero, length, None, None, order)  # type: ignore[arg-type]
    _, start, end, *_ = controller.adapt_step_size(-length, zero, zero, zero, None, ratio, order, state)
    return jnp.asarray(end - start)


def error_ratio(method: Method, size: int, y0: jax.Array, y1: jax.Array, error: jax.Array) -> jax.Array:
    """Return a step's error in units of the user's tolerances. The first `size` entries are the state."""
    scaled = abs(error) / (method.atol + method.rtol * jnp.maximum(abs(y0), abs(y1)))
    ratio = scaled[:size].max() if method.strict else _rms(scaled[:size])
    if size == scaled.size:
        return ratio
    return jnp.maximum(ratio, _rms(scaled[size:]) / (looseness(method, y0.dtype) if method.has_kinks else 1))


def _rms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(x**2))


class Progress(NamedTuple):
    """What the controller carries from step to step.

    Attributes:
        ending: Why the solve has stopped, or `Ending.END` while it goes on.
        counted: The steps that count against `max_steps`.
        wanted: The length that the error control asks for, which a limit may cut.
        unresolved: The number of steps in a row that were kept although they missed the tolerance.
        ratio: The error of the last step that was kept.
        sign: The sign that the event's function has had, or 0 if it has been zero so far.
        crossed: A time at which that function had the other sign, or infinity.
        near: With an event, the state at the start of the last step, which lies just before the event.
    """

    ending: jax.Array
    counted: jax.Array
    wanted: jax.Array
    unresolved: jax.Array
    ratio: jax.Array
    sign: jax.Array
    crossed: jax.Array
    gauge: Gauge | None
    trail: Trail | None
    near: jax.Array | None = None


class Controller(diffrax.AbstractStepSizeController):
    """Chooses the steps of one piece, in a time that increases. Nothing in it is differentiated.

    Attributes:
        piece: The `Piece` that is solved.
        expected: The sizes for a `Gauge`, or None to go by the user's tolerances alone.
        records: Whether to keep a `Trail`.
    """

    piece: Any
    method: Method
    expected: jax.Array | None
    records: bool = eqx.field(static=True)

    def wrap(self, direction: Any) -> "Controller":
        return self

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, dt0: Any, args: Tree, func: Any, error_order: Any) -> Tree:
        method, (t0, y0, args) = self.method, constant((t0, y0, args))
        if method.dt is not None:
            wanted = jnp.asarray(method.dt, t0.dtype)
        elif dt0 is not None:
            wanted = dt0
        else:
            controller = diffrax.PIDController(method.rtol, method.atol, norm=_rms)
            end, _ = controller.init(terms, t0, t1, y0, None, args, func, error_order)
            wanted = jnp.where(end > t0, end - t0, 0)

        gauge = None if self.expected is None else Gauge.start(self.expected)._replace(sizes=abs(y0))
        none, never = jnp.int32(0), jnp.full_like(t0, jnp.inf)
        progress = Progress(jnp.int32(Ending.END), none, wanted, none, never, self.piece.sign, never, gauge, None)
        if self.piece.event is not None:
            progress = progress._replace(near=y0[: state_size(self.piece.field, y0)])
        end = self._end_of_step(t0, progress)
        return end, progress._replace(trail=Trail.start(t0, wanted, y0) if self.records else None)

    def adapt_step_size(
        self, t0: Any, t1: Any, y0: Any, y1_candidate: Any, args: Tree, y_error: Any, error_order: Any, progress: Any
    ) -> Tree:
        t0, t1, y0, y1, error, progress = constant((t0, t1, y0, y1_candidate, y_error, progress))
        gauge, wanted = progress.gauge, progress.wanted
        if self.method.dt is None:
            is_kept, progress = self._control_error(t0, t1, y0, y1, error, error_order, progress)
        else:
            is_kept = jnp.isfinite(y1).all()
            progress = progress._replace(ending=jnp.where(is_kept, progress.ending, Ending.NOT_FINITE))
        if self.piece.event is not None:
            is_kept, progress = self._search_event(t0, t1, y1, is_kept, progress)
            progress = progress._replace(near=y0[: progress.near.size])
        if gauge is not None:
            progress = progress._replace(gauge=gauge.kept(progress.gauge, is_kept, progress.unresolved == 0))
        if progress.trail is not None:
            progress = progress._replace(trail=progress.trail.record(t0, wanted, y0, is_kept))

        t = jnp.where(is_kept, t1, t0)
        goes_on = progress.ending == Ending.END
        result = diffrax.RESULTS.where(goes_on, diffrax.RESULTS.successful, diffrax.RESULTS.event_occurred)
        return is_kept, t, self._end_of_step(t, progress), False, progress, result

    def _control_error(
        self, t0: Any, t1: Any, y0: Any, y1: Any, error: Any, order: Any, progress: Progress
    ) -> tuple[jax.Array, Progress]:
        piece, length, gauge = self.piece, t1 - t0, progress.gauge
        ratio = error_ratio(self.method, state_size(piece.field, y0), y0, y1, error)
        if gauge is not None:
            tolerance = relative_tolerance(self.method, y0.dtype)
            relative, gauge = gauge.judge(y1, error, tolerance, length / (piece.end - piece.start), order)
            ratio = jnp.maximum(ratio, relative)
        ratio = jnp.where(jnp.isnan(ratio), jnp.inf, ratio)  # a trial step that overflows gives inf / inf

        is_shortest = length <= 1.5 * shortest_step(t0)
        may_pass = (ratio < jnp.inf) & ((progress.unresolved < UNRESOLVED_STEPS) | (ratio < progress.ratio / 2))
        is_kept = (ratio < 1) | (is_shortest & may_pass)
        ending = jnp.where(is_shortest & ~is_kept, Ending.STEP_TOO_SHORT, progress.ending)

        was_cut = (ratio < 1) & (t1 < t0 + progress.wanted)
        is_growing = next_length(ratio, length, order) > 9 * length  # as the first steps after each stop are
        counted = progress.counted + ~(was_cut | is_growing)
        ending = jnp.where(counted > piece.budget, Ending.MAX_STEPS, ending)
        is_kept &= counted <= piece.budget

        wanted = next_length(ratio, length, order)
        return is_kept, progress._replace(
            ending=ending,
            counted=counted,
            wanted=jnp.where(was_cut, jnp.maximum(wanted, progress.wanted), wanted),
            unresolved=jnp.where(ratio < 1, 0, progress.unresolved + is_kept),
            ratio=jnp.where(is_kept, ratio, progress.ratio),
            gauge=gauge,
        )

    def _search_event(
        self, t0: Any, t1: Any, y1: Any, is_kept: jax.Array, progress: Progress
    ) -> tuple[jax.Array, Progress]:
        """Bisect a step in which the event's function changes sign, so that the event ends a step of the solver."""
        piece = self.piece
        value = piece.event(y1[: state_size(piece.field, y1)], t1)
        crosses = is_kept & (progress.sign != 0) & (progress.sign * value <= 0)
        precision = 1e-3 * self.method.tolerance * (t1 - piece.start)
        is_found = crosses & (t1 - t0 <= jnp.maximum(precision, 1.5 * shortest_step(t0)))
        ending = jnp.where(is_found, Ending.EVENT, progress.ending)
        ending = jnp.where(is_kept & jnp.isnan(value), Ending.NOT_FINITE, ending)
        is_kept &= is_found | ~crosses

        # Shorter steps may reach `crossed` with the old sign. Then the search starts again.
        crossed = jnp.where(crosses, t1, jnp.where(is_kept & (t1 >= progress.crossed), jnp.inf, progress.crossed))
        sign = jnp.where(is_kept & (progress.sign == 0), jnp.sign(value), progress.sign)
        return is_kept, progress._replace(ending=ending, sign=sign, crossed=crossed)

    def _end_of_step(self, t: jax.Array, progress: Progress) -> jax.Array:
        piece, dt = self.piece, self.method.dt
        if dt is None:
            # An implicit solver's interpolation is far less accurate than its steps, so they end at the saved times.
            landings = piece.ts if is_implicit(self.method) else None
            end = jnp.minimum(t + progress.wanted, piece.limits.furthest(t, landings))
        else:  # counted from the start, so that rounding errors do not add up
            end = piece.start + (jnp.round((t - piece.start) / dt) + 1) * dt
        if piece.event is not None:
            end = jnp.minimum(end, t + (progress.crossed - t) / 2)
        return jnp.maximum(end, t + shortest_step(t))
