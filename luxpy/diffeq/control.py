"""Error control: the tolerance of each entry of the state, and the choice of the step size.

A step's *ratio* is its estimated error divided by the tolerance. A step is accepted, or *kept*, if its ratio is
below 1.

Without an `atol`, each entry is measured against its own size. An entry that keeps its sign, such as a concentration,
has its present size, down to `DEEPEST` times its largest size. An entry that changes its sign has its largest size.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from luxpy.diffeq.accuracy import Gauge, looseness, relative_tolerance
from luxpy.diffeq.method import Method
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.system import shortest_step

DEEPEST = 1e-15
FLOOR = 1e-6  # Until an entry has grown to this fraction of its expected size, it is measured against that fraction.
# An entry that starts at zero is resolved down to this fraction of the largest entry. Without such a limit, the far
# cells of a discretised PDE would be followed down to the smallest floating-point number.
NEGLIGIBLE = 1e-24
# Rounding noise excuses an error of at most this fraction of a real entry. Near a pole it would excuse anything.
MOST_NOISE = 1e-4

# At a kink, or where an entry starts to grow from zero, even the shortest step that floating point allows may miss the
# tolerance. Such a step is called unresolved. This many in a row are kept, and more while each one halves the error.
# The solve fails if their errors add up to more than MOST_LOST times the tolerance for an entry's largest size.
UNRESOLVED_STEPS = 256
MOST_LOST = 100


class Sizes(NamedTuple):
    """What is known about the size of each entry of the state.

    Attributes:
        expected: The size that is assumed until the entry has grown beyond it.
        largest: The largest magnitude so far.
        changes_sign: Whether the entry has changed its sign so far.
        is_real: Whether the entry has ever been far larger than what rounding noise could have added up to.
        noise: The rounding error of the entry's rate, if that matters for the step size, and otherwise 0.
        damping: The rate at which the entry forgets an error, if a step may be too long to ignore that.
    """

    expected: jax.Array
    largest: jax.Array
    changes_sign: jax.Array
    is_real: jax.Array
    noise: jax.Array
    damping: jax.Array

    @classmethod
    def start(cls, expected: jax.Array, y: jax.Array) -> "Sizes":
        no, zero = jnp.zeros(y.shape, bool), jnp.zeros_like(y)
        return cls(expected, abs(y), no, no, zero, zero)

    def after(self, y0: jax.Array, y1: jax.Array) -> "Sizes":
        """Return the sizes after a step from `y0` to `y1`."""
        changes_sign = self.changes_sign | ((y0 > 0) & (y1 < 0)) | ((y0 < 0) & (y1 > 0))
        return self._replace(largest=jnp.maximum(self.largest, abs(y1)), changes_sign=changes_sign)

    def noise_in(self, length: jax.Array) -> jax.Array:
        """Return how much of the estimated error of a step may be rounding noise."""
        noise = 2 * length * self.noise / (1 + length * self.damping)
        return jnp.where(self.is_real, jnp.minimum(noise, MOST_NOISE * self.largest), noise)

    def atol(self, method: Method, present: jax.Array) -> Any:
        """Return the absolute tolerance of each entry, given its present size."""
        if method.atol is not None:
            return method.atol
        # `rtol` also allows for the present size. With a quarter here, a state near 1 is as accurate as with atol=1e-6.
        own_size = jnp.where(self.changes_sign, self.largest, present / 4)
        floor = FLOOR * self.expected
        size = own_size + jnp.where(self.largest < floor, floor, DEEPEST * self.largest)
        return method.size_tolerance * size + jnp.finfo(size.dtype).tiny

    def verdict(self) -> tuple[jax.Array, jax.Array]:
        """Return whether no entry has stayed below its floor, and the sizes to expect if the solve is repeated."""
        measured = jnp.maximum(self.largest, NEGLIGIBLE * self.largest.max())
        is_below_floor = (self.largest > 0) & (measured < FLOOR * self.expected)
        return ~is_below_floor.any(), measured


def expected_sizes(y0: jax.Array) -> jax.Array:
    """Return the sizes to expect at first. For an entry that is zero they are a guess, which `Sizes.verdict` checks."""
    largest = abs(y0).max()
    return jnp.where(y0 != 0, abs(y0), jnp.where(largest > 0, largest, 1))


def error_ratio(method: Method, atol: Any, size: int, z0: jax.Array, z1: jax.Array, error: jax.Array) -> jax.Array:
    """Return the norm of `error / (atol + rtol * |z|)` for a step from `z0` to `z1`.

    The first `size` entries are the state, and the others are sensitivities. The two groups have separate norms, so
    that many accurate sensitivities cannot hide an error in the state.
    """
    relative = method.rtol * jnp.maximum(abs(z0), abs(z1))
    scaled = abs(error[:size]) / (atol + relative[:size])
    state_ratio = scaled.max() if method.strict else _rms(scaled)
    if size == error.size:
        return state_ratio
    # This only keeps the first pass from going astray. A `Gauge` holds each sensitivity to its own size.
    scaled = abs(error[size:]) / ((method.atol or method.size_tolerance) + relative[size:])
    return jnp.maximum(state_ratio, _rms(scaled) / (looseness(method, z0.dtype) if method.has_kinks else 1))


def _rms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(x**2))


def first_length(method: Method, sizes: jax.Array, rate: jax.Array, span: jax.Array, order: Any) -> jax.Array:
    """Return the size of the first step to try: a part of the time in which the state would change by its own size."""
    if method.atol is not None:
        sizes = sizes + method.atol / method.tolerance
    own_time = 1 / _rms(rate / sizes)
    return method.tolerance ** (1 / order) * jnp.fmin(own_time, span / 10)


def next_length(ratio: jax.Array, length: jax.Array, order: Any) -> jax.Array:
    """Return the step size to try after a step of size `length` whose error was `ratio` times the tolerance."""
    factor = 0.9 * ratio ** (-1 / order)
    return length * jnp.where(ratio < 1, jnp.clip(factor, 1, 10), jnp.clip(factor, 0.2, 0.9))


class Trial(NamedTuple):
    """A step from `z0` at `t0` to `z1` at `t1`, its estimated error, and whether it has crossed a pole of the field."""

    t0: jax.Array
    t1: jax.Array
    z0: jax.Array
    z1: jax.Array
    error: jax.Array
    crosses_pole: jax.Array


class Control(NamedTuple):
    """The state of error control, which it carries from step to step.

    Attributes:
        wanted: The step size that error control asks for. A limit may make the actual step shorter.
        counted: The number of steps that count towards `max_steps`.
        unresolved: The number of steps in a row that were kept although they missed the tolerance.
        ratio: The ratio of the last step that was kept.
        lost: For each entry, the sum of the errors of all unresolved steps.
        sizes: The sizes of the state's entries.
        gauge: The sizes and errors of all entries so far, or None if they are not needed for a derivative.
    """

    wanted: jax.Array
    counted: jax.Array
    unresolved: jax.Array
    ratio: jax.Array
    lost: jax.Array
    sizes: Sizes
    gauge: Gauge | None

    @classmethod
    def start(cls, wanted: jax.Array, sizes: Sizes, gauge: Gauge | None) -> "Control":
        zero = jnp.int32(0)
        return cls(wanted, zero, zero, jnp.full_like(wanted, jnp.inf), jnp.zeros_like(sizes.largest), sizes, gauge)

    def judge(
        self, method: Method, trial: Trial, order: Any, whole: jax.Array
    ) -> tuple[jax.Array, jax.Array, "Control"]:
        """Judge a step in a solve that lasts for the time `whole`.

        Returns:
            Whether the step may be kept, why the solve fails or else `Ending.END`, and the control after the step.
        """
        t0, t1, z0, z1, error, crosses_pole = trial
        length = t1 - t0
        size = self.lost.size
        y0, y1 = z0[:size], z1[:size]
        sizes, gauge = self.sizes.after(y0, y1), self.gauge
        atol = sizes.atol(method, jnp.maximum(abs(y0), abs(y1)))
        if method.atol is None:
            atol += sizes.noise_in(length)
        ratio = error_ratio(method, atol, size, z0, z1, error)
        if gauge is not None:
            relative_ratio, gauge = gauge.judge(z1, error, relative_tolerance(method, z0.dtype), length / whole, order)
            ratio = jnp.maximum(ratio, relative_ratio)
        # A trial step that overflows has an infinite size, which would excuse any error.
        ratio = jnp.where(jnp.isnan(ratio) | ~jnp.isfinite(sizes.largest.max()), jnp.inf, ratio)

        # A step that cannot be shortened is either kept as unresolved or ends the solve.
        is_shortest = length <= 1.5 * shortest_step(t0)
        ratio = jnp.where(crosses_pole & ~is_shortest, jnp.maximum(ratio, 2.0**order), ratio)
        may_be_unresolved = (ratio < jnp.inf) & ((self.unresolved < UNRESOLVED_STEPS) | (ratio < self.ratio / 2))
        is_kept = (ratio < 1) | (is_shortest & may_be_unresolved)
        ending = jnp.where(is_shortest & ~is_kept, Ending.STEP_TOO_SHORT, Ending.END)

        # Two kinds of step do not count towards `max_steps`: an accurate step that a limit has shortened, and a step
        # after which the size grows at nearly the largest rate.
        wanted = next_length(ratio, length, order)
        was_limited = (ratio < 1) & (t1 < t0 + self.wanted)
        counted = self.counted + ~(was_limited | (wanted > 9 * length))
        is_over_budget = counted > method.max_steps
        is_kept &= ~is_over_budget

        control = Control(
            # A step that was short only because of a limit is no reason to ask for shorter steps.
            wanted=jnp.where(was_limited, jnp.maximum(wanted, self.wanted), wanted),
            counted=counted,
            unresolved=jnp.where(ratio < 1, 0, self.unresolved + is_kept),
            ratio=jnp.where(is_kept, ratio, self.ratio),
            lost=self.lost + jnp.where(is_kept & (ratio >= 1), abs(error[:size]), 0),
            sizes=sizes,
            gauge=gauge,
        )
        return is_kept, jnp.where(is_over_budget, Ending.MAX_STEPS, ending), control

    def kept(self, new: "Control", is_kept: jax.Array) -> "Control":
        """Return the control `new`, but with the old sizes if its step was not kept."""
        sizes = jax.tree.map(
            lambda new, old: new if new is old else jnp.where(is_kept, new, old), new.sizes, self.sizes
        )
        gauge = None if self.gauge is None else self.gauge.kept(new.gauge, is_kept, new.unresolved == 0)
        return new._replace(sizes=sizes, gauge=gauge)

    def has_lost_accuracy(self, method: Method) -> jax.Array:
        """Tell whether the unresolved steps have made errors that matter."""
        largest = self.sizes.largest
        allowed = method.tolerance * jnp.maximum(largest, NEGLIGIBLE * largest.max()) + (method.atol or 0)
        return (self.lost > MOST_LOST * allowed).any()


class Limits(NamedTuple):
    """The limits on the step size that do not come from error control.

    Attributes:
        longest: The largest step size, or None.
        edges: The start, the saved times, the end and infinity. None if no limit depends on the saved times.
        following: For each of the edges, the index of the next larger one.
    """

    longest: jax.Array | None
    edges: jax.Array | None = None
    following: jax.Array | None = None

    def furthest(self, t: jax.Array, row: jax.Array, *, by_interval: bool, lands: bool) -> jax.Array:
        """Return the latest time at which a step from `t` may end. `row` saved times come before `t`.

        With `by_interval`, a step is no longer than the interval between saved times in which it starts, and it ends in
        the next interval at the latest. With `lands`, it crosses no saved time.
        """
        end = jnp.full_like(t, jnp.inf) if self.longest is None else t + self.longest
        if self.edges is None or self.following is None:
            return end
        index = jnp.where(self.edges[row + 1] > t, row + 1, self.following[row + 1])
        if by_interval:
            one_interval_later = t + (self.edges[index] - self.edges[index - 1])
            end = jnp.minimum(end, jnp.minimum(one_interval_later, self.edges[self.following[index]]))
        return jnp.minimum(end, self.edges[index]) if lands else end
