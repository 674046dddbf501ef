"""Ending a step where a switch or the event function changes, and noticing a switch that chatters.

A step holds the mode fixed, so it is smooth even beyond a switch. If the search finds a change in a step, the step is
made again, to end just beyond the change. Its interpolant is then accurate at the change, and the step is cut there.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from luxpy.diffeq.search import search
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.system import System, just_after, shortest_step
from luxpy.diffeq.traced import TracedField

NEAR_THE_END = 0.01  # a step is cut at a change that lies within this fraction of its length from its end
# A switch chatters if the solution heads straight back after crossing it. The solve fails once this many more
# crossings have done so than have not, or after MOST_CROSSINGS crossings of any kind.
MOST_RETURNS = 32
MOST_CROSSINGS = 10_000_000


class Watch(NamedTuple):
    """What a solve knows about its switches and its event.

    Attributes:
        mode: The results at which the switches are held.
        sign: The sign of the event function, or 0 if that function has been zero so far.
        stride: The length of the search's strides.
        aim: The time at which the next step must end at the latest, because a change lies just before it.
        is_pending: Whether the solve has arrived at a change of the mode, and has yet to pass it.
        near: The state just before the last change.
        lead: How long after the present time a pending change takes effect. It is 0 unless no step can reach it.
        flipped: For each entry of the mode, whether the last crossing passed its threshold, until the next step.
        returns: The number of crossings after which the solution headed back, less the number of other crossings.
        crossings: The number of crossings so far.
        is_by_jump: Whether the last jump changed the sign of the event function.
    """

    mode: jax.Array
    sign: jax.Array
    stride: jax.Array
    aim: jax.Array
    is_pending: jax.Array
    near: jax.Array
    lead: jax.Array
    flipped: jax.Array
    returns: jax.Array
    crossings: jax.Array
    is_by_jump: jax.Array

    @classmethod
    def start(cls, mode: jax.Array, y: jax.Array, t: jax.Array) -> "Watch":
        zero, infinity, no = jnp.zeros_like(t), jnp.full_like(t, jnp.inf), jnp.bool_(False)
        return cls(mode, zero, infinity, infinity, no, y, zero, mode != mode, jnp.int32(0), jnp.int32(0), no)

    @property
    def chatters(self) -> jax.Array:
        return (self.returns > MOST_RETURNS) | (self.crossings > MOST_CROSSINGS)

    def along_step(
        self,
        system: System,
        event: TracedField | None,
        state_at: Callable[[jax.Array], jax.Array],
        span: tuple[jax.Array, jax.Array],
    ) -> tuple[jax.Array, jax.Array, "Watch"]:
        """Search a step. Return the time up to which it is kept, why the solve ends there if it does, and the watch.

        An empty `span` stands for a step that error control has rejected.
        """
        t0, t1 = span
        found = search(system, event, state_at, span, self.mode, self.sign, self.stride)
        is_found = found.first_changed < jnp.inf
        # The switches are read just after each time. The new mode starts only there, as its formula may be 0/0 before.
        at = jnp.where(is_found & ~found.is_event, just_after(found.first_changed), found.first_changed)
        is_cut = is_found & (t1 - at <= jnp.maximum(NEAR_THE_END * (t1 - t0), 2 * shortest_step(t1)))
        is_kept = (t1 > t0) & (is_cut | ~is_found)

        is_first_step = (t1 > t0) & self.flipped.any()
        heads_back = (self.flipped & found.is_approaching).any()
        watch = self._replace(
            sign=jnp.where(is_kept, found.sign, self.sign),
            stride=found.stride,
            aim=jnp.where(is_kept, jnp.inf, jnp.where(is_found, at + NEAR_THE_END / 2 * (at - t0), self.aim)),
            is_pending=is_cut & ~found.is_event,
            near=jnp.where(is_cut, state_at(found.last_same), self.near),
            flipped=jnp.where(is_cut, found.has_changed, self.flipped & (t1 == t0)),
            returns=jnp.maximum(self.returns + is_first_step * jnp.where(heads_back, 1, -1), 0).astype(jnp.int32),
        )
        ending = jnp.where(is_cut & found.is_event, Ending.EVENT, Ending.END)
        ending = jnp.where(jnp.isnan(found.sign), Ending.NOT_FINITE, ending)
        return jnp.where(is_kept, jnp.minimum(at, t1), t0), ending, watch

    def crossed(self, system: System, y: jax.Array, t: jax.Array) -> "Watch":
        """Return the watch after the pending change of the mode."""
        mode = system.mode_at(y, t + self.lead)
        return self._replace(
            mode=mode,
            is_pending=jnp.bool_(False),
            lead=jnp.zeros_like(t),
            flipped=self.flipped & (mode != self.mode),
            crossings=self.crossings + 1,
        )

    def after_jump(
        self,
        system: System,
        event: TracedField | None,
        before: jax.Array,
        y: jax.Array,
        t: jax.Array,
        can_end: jax.Array,
    ) -> "Watch":
        """Return the watch after a jump from `before` to `y`, which ends the solve if it changes the event's sign."""
        mode = jnp.where((y == before).all(), self.mode, system.mode_at(y, t))
        watch = self._replace(mode=mode, flipped=jnp.zeros_like(self.flipped))
        if event is None:
            return watch
        sign = jnp.sign(event(y, system.users_time(t)))
        return watch._replace(sign=sign, is_by_jump=can_end & (self.sign != 0) & (self.sign * sign <= 0))

    def nudged(self, system: System, y: jax.Array, t: jax.Array) -> tuple["Watch", jax.Array]:
        """Look a few of the shortest steps ahead. Return the watch with any change there pending, and the way there."""
        lead = 8 * shortest_step(t)
        nudge = lead * system.rate(y, t, self.mode)
        has_changed = system.read_switches(y + nudge, t + lead, self.mode).results != self.mode
        is_pending = has_changed.any() & jnp.isfinite(nudge).all()
        return self._replace(is_pending=is_pending, near=y, lead=lead, flipped=has_changed), nudge
