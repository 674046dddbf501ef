"""The search for the first time in a step at which a switch or the event function changes.

The search goes along the step's interpolant, and reads the margins and their slopes. It takes shorter strides where a
margin bends so much that it might dip below zero and return unseen, and around each turn (`program/landmarks.py`). Once
it has seen a change, it narrows the change down to neighbouring floating-point times, by Newton's method and by
bisection in turn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from luxpy.diffeq.system import System, just_after
from luxpy.diffeq.traced import TracedField

LEAST_STRIDES = 2  # in each step
AROUND_A_TURN = 2**-12  # a stride across a turn is at most this fraction of the step


class _Probe(NamedTuple):
    """What is watched at one time. The last entry of each vector is the event function, if there is one.

    Attributes:
        t: The time.
        results: The result of each switch, and the sign of the event function.
        values: The margin of each switch, and the value of the event function.
        slopes: The derivatives of `values` along the solution.
        turns: For each turn, whether it is positive.
    """

    t: jax.Array
    results: jax.Array
    values: jax.Array
    slopes: jax.Array
    turns: jax.Array


class Finding(NamedTuple):
    """The result of a search.

    Attributes:
        last_same: The last time at which nothing has changed.
        first_changed: The first time at which something has, or infinity if nothing changes in the step.
        has_changed: For each entry of the mode, whether it has changed by then.
        is_event: Whether the event function has changed its sign by then.
        sign: The sign of the event function at `last_same`, or 0 if it has been zero so far. It is NaN if the value is.
        is_approaching: For each entry of the mode, whether its margin falls at the start of the step.
        stride: The length of the stride with which to continue in the next step.
    """

    last_same: jax.Array
    first_changed: jax.Array
    has_changed: jax.Array
    is_event: jax.Array
    sign: jax.Array
    is_approaching: jax.Array
    stride: jax.Array


class _Walk(NamedTuple):
    """The carry of the search's loop. `low` is the probe at `found.last_same`."""

    found: Finding
    low: _Probe
    probes: jax.Array


def search(
    system: System,
    event: TracedField | None,
    state_at: Callable[[jax.Array], jax.Array],
    span: tuple[jax.Array, jax.Array],
    mode: jax.Array,
    sign: jax.Array,
    stride: jax.Array,
) -> Finding:
    """Search the step that covers `span`, whose interpolant is `state_at`. `sign` and `stride` are the last step's."""
    t0, t1 = span
    size = mode.size

    def probe(t: jax.Array) -> _Probe:
        def read(t: jax.Array) -> tuple[jax.Array, jax.Array]:
            y = state_at(t)
            results, values = system.read_switches(y, t, mode)
            if event is None:
                return values, results
            value = event.probe(y, system.users_time(just_after(t)))
            return jnp.append(values, value), jnp.append(results, jnp.sign(value))

        values, slopes, results = jax.jvp(read, (t,), (jnp.ones_like(t),), has_aux=True)
        y, time = state_at(t), system.users_time(just_after(t))
        turns = [system.f.signs_of_turns(y, time) if size else jnp.zeros(0, bool)]
        turns += [] if event is None else [event.signs_of_turns(y, time, is_event=True)]
        return _Probe(t, results, values, slopes, jnp.concatenate(turns))

    def resolution(t: jax.Array) -> jax.Array:
        return jnp.maximum(just_after(t) - t, jnp.finfo(t.dtype).eps / 4 * (t1 - t0))

    def goes_on(walk: _Walk) -> jax.Array:
        low, high = walk.found.last_same, walk.found.first_changed
        return (low < t1) & (high > low + resolution(low))

    def advance(walk: _Walk) -> _Walk:
        found, low, probes = walk
        # The signs turn the event function into a margin. While it has no sign, it cannot change one.
        signs = jnp.ones_like(low.values).at[size:].set(found.sign)
        held = jnp.append(mode, found.sign)[: len(signs)]
        least = low.t + resolution(low.t)
        t = jnp.where(probes == 0, t0, jnp.minimum(jnp.maximum(_next_time(walk, signs), least), t1))
        high = probe(t)

        # A margin that passes through zero has not changed until it is negative. Otherwise a field that tests both
        # `u < 1` and `u > 1` would be caught in between.
        is_passing = (high.values == 0) & (abs(high.slopes) > 0)
        has_changed = (high.results != held) & (abs(signs) > 0) & ~is_passing & (probes > 0)
        bend = _bend(low, high, signs)
        passes_turn = (high.turns != low.turns).any() & (t - low.t > AROUND_A_TURN * (t1 - t0))
        is_unclear = ((bend > 1) | passes_turn) & (t > least) & (probes > 0)
        is_change = has_changed.any()
        is_clear = ~is_change & ~is_unclear

        stride = jnp.where(is_unclear, (t - low.t) / 2, found.stride)
        stride = jnp.where(is_clear & (bend < 1 / 4), jnp.maximum(stride, 2 * (t - low.t)), stride)
        sign = found.sign
        if event is not None:
            sign = jnp.where((is_clear & (sign == 0)) | jnp.isnan(high.values[-1]), high.results[-1], sign)
        found = Finding(
            last_same=jnp.where(is_clear, t, low.t),
            first_changed=jnp.where(is_change, t, found.first_changed),
            has_changed=jnp.where(is_change, has_changed[:size], found.has_changed),
            is_event=jnp.where(is_change, has_changed[size:].any(), found.is_event),
            sign=sign,
            is_approaching=jnp.where(probes == 0, high.slopes[:size] < 0, found.is_approaching),
            stride=jnp.minimum(stride, (t1 - t0) / LEAST_STRIDES),
        )
        return _Walk(found, jax.tree.map(lambda new, old: jnp.where(is_clear, new, old), high, low), probes + 1)

    nothing = jnp.zeros(size, bool)
    no_probe = jax.tree.map(jnp.zeros_like, jax.eval_shape(probe, t0))._replace(t=t0)
    start = Finding(t0, jnp.full_like(t0, jnp.inf), nothing, jnp.bool_(False), sign, nothing, stride)
    return jax.lax.while_loop(goes_on, advance, _Walk(start, no_probe, jnp.int32(0))).found


def _next_time(walk: _Walk, signs: jax.Array) -> jax.Array:
    """Return the time to probe next: one stride further, or nearer if a change has been seen."""
    found, low, probes = walk
    margins, slopes = signs * low.values, signs * low.slopes
    by_newton = jnp.where((slopes < 0) & (margins >= 0), margins / -slopes, jnp.inf).min()
    gap = found.first_changed - low.t
    # Newton's method tends to land on the root itself, which must then be approached from just before it.
    by_newton = jnp.where(by_newton < 1.5 * gap, jnp.minimum(by_newton, gap * 1023 / 1024), jnp.inf)
    uses_newton = (probes % 3 != 0) & (by_newton < jnp.inf) & (gap < jnp.inf)
    t = low.t + jnp.minimum(found.stride, jnp.where(uses_newton, by_newton, gap / 2))
    return jnp.minimum(t, jnp.nextafter(found.first_changed, -jnp.inf))


def _bend(low: _Probe, high: _Probe, signs: Any) -> jax.Array:
    """Return the most by which a margin between two probes may differ from a straight line, relative to its size."""
    width = high.t - low.t
    by_slopes = width * abs(high.slopes - low.slopes)
    by_values = abs(high.values - low.values - width * (high.slopes + low.slopes) / 2)
    size = jnp.maximum(signs * low.values, signs * high.values)
    bends = jnp.maximum(by_slopes, by_values) / size
    return jnp.where((size > 0) & jnp.isfinite(bends), bends, 0).max()
