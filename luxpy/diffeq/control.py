"""The step size controller: error control, limits on the step size, and the search for an event.

A step's *ratio* is its estimated error divided by the tolerance. A step is accepted, or *kept*, if its ratio is
below 1.
"""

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

# At a discontinuity, even the shortest step that floating point allows may miss the tolerance. Such a step is called
# unresolved. This many unresolved steps in a row are kept, and more are kept while each one halves the error. Near a
# singularity the errors grow instead, so the solve fails there.
UNRESOLVED_STEPS = 2


class Limits(NamedTuple):
    """The limits on the step size that do not come from error control.

    Attributes:
        longest: The largest step size, or None.
        edges: Increasing times that divide the span into intervals, or None. A step is no longer than the interval
            in which it starts, and it ends in the next interval at the latest.
    """

    longest: jax.Array | None
    edges: jax.Array | None

    def furthest(self, t: jax.Array, landings: jax.Array | None) -> jax.Array:
        """Return the latest time at which a step from `t` may end. The step may not cross a time in `landings`."""
        end = jnp.full_like(t, jnp.inf) if self.longest is None else t + self.longest
        if self.edges is not None:
            previous_edge = jnp.where(self.edges <= t, self.edges, -jnp.inf).max()
            next_edge = _next(self.edges, t)
            one_interval_later = t + (next_edge - previous_edge)
            end = jnp.minimum(end, jnp.minimum(one_interval_later, _next(self.edges, next_edge)))
        if landings is not None:
            end = jnp.minimum(end, _next(landings, t))
        return end


def _next(times: jax.Array, t: jax.Array) -> jax.Array:
    """Return the first of `times` after `t`, or infinity if there is none."""
    return jnp.where(times > t, times, jnp.inf).min()


def shortest_step(t: jax.Array) -> jax.Array:
    """Return the shortest step that is worth trying at `t`: two to four units in the last place of `t`."""
    info = jnp.finfo(t.dtype)
    return 2 * info.eps * abs(t) + info.tiny / info.eps


def next_length(ratio: jax.Array, length: jax.Array, order: Any) -> jax.Array:
    """Return the step size to try after a step of size `length` whose error was `ratio` times the tolerance.

    The rule is Diffrax's: `length * 0.9 * ratio ** (-1 / order)`, with the factor between 0.2 and 10. With `rtol=0`
    and `atol=1`, its controller takes `ratio` as the scaled error.
    """
    controller = diffrax.PIDController(rtol=0, atol=1, norm=abs)
    zero = jnp.zeros_like(length)
    _, state = controller.init(None, zero, length, zero, length, None, None, order)  # type: ignore[arg-type]
    _, start, end, *_ = controller.adapt_step_size(-length, zero, zero, zero, None, ratio, order, state)
    return jnp.asarray(end - start)


def error_ratio(method: Method, size: int, y0: jax.Array, y1: jax.Array, error: jax.Array) -> jax.Array:
    """Return the norm of `error / (atol + rtol * |y|)` for a step from `y0` to `y1`.

    The first `size` entries are the state, and the others are sensitivities. The two groups have separate norms, so
    that many accurate sensitivities cannot hide an error in the state.
    """
    scaled = abs(error) / (method.atol + method.rtol * jnp.maximum(abs(y0), abs(y1)))
    state_ratio = scaled[:size].max() if method.strict else _rms(scaled[:size])
    if size == scaled.size:
        return state_ratio
    allowance = looseness(method, y0.dtype) if method.has_kinks else 1
    return jnp.maximum(state_ratio, _rms(scaled[size:]) / allowance)


def _rms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(x**2))


class Progress(NamedTuple):
    """The state of the controller, which it carries from step to step.

    Attributes:
        ending: Why the solve has stopped, or `Ending.END` while it continues.
        counted: The number of steps that count towards `max_steps`.
        wanted: The step size that error control asks for. A limit may make the actual step shorter.
        unresolved: The number of steps in a row that were kept although they missed the tolerance.
        ratio: The ratio of the last step that was kept.
        sign: The sign of the event function, or 0 if that function has been zero so far.
        crossed: A time at which the event function had the opposite sign, or infinity. The event lies before it.
        gauge: The sizes and errors of the entries so far, or None if only the user's tolerances apply.
        trail: The states that are recorded for the backward pass, or None.
        near: The state at the start of the last step, which is just before any event. None without an event function.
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
    """Chooses the steps of one piece, in a time that increases. The choice is not differentiated.

    Attributes:
        piece: The `Piece` that is solved.
        method: The settings of the solve.
        expected: The expected sizes for a `Gauge`, or None to apply only the user's tolerances.
        records: Whether to record a `Trail` for the backward pass.
    """

    piece: Any
    method: Method
    expected: jax.Array | None
    records: bool = eqx.field(static=True)

    def wrap(self, direction: Any) -> "Controller":
        return self

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, dt0: Any, args: Tree, func: Any, error_order: Any) -> Tree:
        """Return the end of the first step, and the initial `Progress`."""
        method = self.method
        t0, y0, args = constant((t0, y0, args))
        if method.dt is not None:
            wanted = jnp.asarray(method.dt, t0.dtype)
        elif dt0 is not None:
            wanted = dt0
        else:  # Diffrax estimates a first step size from the field
            controller = diffrax.PIDController(method.rtol, method.atol, norm=_rms)
            end, _ = controller.init(terms, t0, t1, y0, None, args, func, error_order)
            wanted = jnp.where(end > t0, end - t0, 0)

        gauge = None
        if self.expected is not None:
            gauge = Gauge.start(self.expected)._replace(sizes=abs(y0))
        zero = jnp.int32(0)
        infinity = jnp.full_like(t0, jnp.inf)
        progress = Progress(
            ending=jnp.int32(Ending.END),
            counted=zero,
            wanted=wanted,
            unresolved=zero,
            ratio=infinity,
            sign=self.piece.sign,
            crossed=infinity,
            gauge=gauge,
            trail=None,
        )
        if self.piece.event is not None:
            progress = progress._replace(near=y0[: state_size(self.piece.field, y0)])
        end = self._end_of_step(t0, progress)
        if self.records:
            progress = progress._replace(trail=Trail.start(t0, wanted, y0))
        return end, progress

    def adapt_step_size(
        self, t0: Any, t1: Any, y0: Any, y1_candidate: Any, args: Tree, y_error: Any, error_order: Any, progress: Any
    ) -> Tree:
        """Keep or reject the step from `t0` to `t1`, and choose the next step."""
        t0, t1, y0, y1, error, progress = constant((t0, t1, y0, y1_candidate, y_error, progress))
        gauge_before, wanted_before = progress.gauge, progress.wanted
        if self.method.dt is None:
            is_kept, progress = self._control_error(t0, t1, y0, y1, error, error_order, progress)
        else:
            is_kept = jnp.isfinite(y1).all()
            progress = progress._replace(ending=jnp.where(is_kept, progress.ending, Ending.NOT_FINITE))
        if self.piece.event is not None:
            is_kept, progress = self._search_event(t0, t1, y1, is_kept, progress)
            progress = progress._replace(near=y0[: progress.near.size])
        if gauge_before is not None:
            progress = progress._replace(gauge=gauge_before.kept(progress.gauge, is_kept, progress.unresolved == 0))
        if progress.trail is not None:
            progress = progress._replace(trail=progress.trail.record(t0, wanted_before, y0, is_kept))

        t = jnp.where(is_kept, t1, t0)
        # Any result but `successful` stops Diffrax's loop. The true reason is in `progress.ending`.
        is_running = progress.ending == Ending.END
        result = diffrax.RESULTS.where(is_running, diffrax.RESULTS.successful, diffrax.RESULTS.event_occurred)
        return is_kept, t, self._end_of_step(t, progress), False, progress, result

    def _control_error(
        self, t0: Any, t1: Any, y0: Any, y1: Any, error: Any, order: Any, progress: Progress
    ) -> tuple[jax.Array, Progress]:
        """Return whether the step's error allows it to be kept, and the progress with the next step size."""
        piece, gauge = self.piece, progress.gauge
        length = t1 - t0
        ratio = error_ratio(self.method, state_size(piece.field, y0), y0, y1, error)
        if gauge is not None:
            tolerance = relative_tolerance(self.method, y0.dtype)
            fraction = length / (piece.end - piece.start)
            relative_ratio, gauge = gauge.judge(y1, error, tolerance, fraction, order)
            ratio = jnp.maximum(ratio, relative_ratio)
        ratio = jnp.where(jnp.isnan(ratio), jnp.inf, ratio)  # a trial step that overflows gives inf / inf

        # A step that cannot be shortened is either kept as unresolved or ends the solve.
        is_shortest = length <= 1.5 * shortest_step(t0)
        may_be_unresolved = (ratio < jnp.inf) & (
            (progress.unresolved < UNRESOLVED_STEPS) | (ratio < progress.ratio / 2)
        )
        is_kept = (ratio < 1) | (is_shortest & may_be_unresolved)
        ending = jnp.where(is_shortest & ~is_kept, Ending.STEP_TOO_SHORT, progress.ending)

        # Two kinds of step do not count towards `max_steps`: an accurate step that a limit has shortened, and a step
        # after which the size grows at nearly the largest rate, as it does in the first steps after each stop.
        was_limited = (ratio < 1) & (t1 < t0 + progress.wanted)
        is_growing = next_length(ratio, length, order) > 9 * length
        is_counted = ~(was_limited | is_growing)
        counted = progress.counted + is_counted
        ending = jnp.where(counted > piece.budget, Ending.MAX_STEPS, ending)
        is_kept &= counted <= piece.budget

        # A step that was short only because of a limit is no reason to ask for shorter steps.
        wanted = next_length(ratio, length, order)
        wanted = jnp.where(was_limited, jnp.maximum(wanted, progress.wanted), wanted)
        return is_kept, progress._replace(
            ending=ending,
            counted=counted,
            wanted=wanted,
            unresolved=jnp.where(ratio < 1, 0, progress.unresolved + is_kept),
            ratio=jnp.where(is_kept, ratio, progress.ratio),
            gauge=gauge,
        )

    def _search_event(
        self, t0: Any, t1: Any, y1: Any, is_kept: jax.Array, progress: Progress
    ) -> tuple[jax.Array, Progress]:
        """Locate an event by bisection. Return whether the step is kept, and the new progress.

        A step in which the event function changes sign is rejected, and its end is stored in `crossed`. Each later
        step goes at most halfway to `crossed`. The event is found when a step with a sign change is short enough. So
        the event is the end of a real step, which every method of differentiation can handle.
        """
        piece = self.piece
        value = piece.event(y1[: state_size(piece.field, y1)], t1)
        crosses = is_kept & (progress.sign != 0) & (progress.sign * value <= 0)
        precision = 1e-3 * self.method.tolerance * (t1 - piece.start)
        is_found = crosses & (t1 - t0 <= jnp.maximum(precision, 1.5 * shortest_step(t0)))
        ending = jnp.where(is_found, Ending.EVENT, progress.ending)
        ending = jnp.where(is_kept & jnp.isnan(value), Ending.NOT_FINITE, ending)
        is_kept &= is_found | ~crosses

        # Shorter steps give a slightly different solution, which may reach `crossed` without a sign change. In that
        # case the bracket is dropped and the search starts again.
        has_passed = is_kept & (t1 >= progress.crossed)
        crossed = jnp.where(has_passed, jnp.inf, progress.crossed)
        crossed = jnp.where(crosses, t1, crossed)
        sign = jnp.where(is_kept & (progress.sign == 0), jnp.sign(value), progress.sign)
        return is_kept, progress._replace(ending=ending, sign=sign, crossed=crossed)

    def _end_of_step(self, t: jax.Array, progress: Progress) -> jax.Array:
        """Return the time at which the step from `t` ends. Diffrax clips it to the end of the piece."""
        piece, dt = self.piece, self.method.dt
        if dt is None:
            # An implicit solver's interpolation is far less accurate than its steps, so its steps end at saved times.
            landings = piece.ts if is_implicit(self.method) else None
            end = jnp.minimum(t + progress.wanted, piece.limits.furthest(t, landings))
        else:
            # Fixed steps are counted from the start of the piece, so that rounding errors do not accumulate.
            steps_done = jnp.round((t - piece.start) / dt)
            end = piece.start + (steps_done + 1) * dt
        if piece.event is not None:
            end = jnp.minimum(end, t + (progress.crossed - t) / 2)
        return jnp.maximum(end, t + shortest_step(t))
