"""The states that a solve keeps for its backward pass, in a fixed amount of memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

RECENT = 64
CHECKPOINTS = 31  # odd, so that the multiples of any power of two fall into different slots


class Steps(NamedTuple):
    """Some steps of a solve, in no order: their starts and ends, `(steps, 2)`, and the states at their starts."""

    times: jax.Array
    states: jax.Array

    @classmethod
    def none(cls, count: int, y: jax.Array) -> "Steps":
        return cls(jnp.full((count, 2), jnp.inf, y.dtype), jnp.zeros((count, *y.shape), y.dtype))

    def put(self, slot: jax.Array | int, t0: jax.Array, t1: jax.Array, y0: jax.Array) -> "Steps":
        new = Steps(jnp.stack([t0, t1]), y0)
        return jax.tree.map(lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, slot, 0), self, new)

    def last_before(self, t: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the start, the end and the initial state of the latest step that starts before `t`."""
        starts = self.times[:, 0]
        slot = jnp.argmax(jnp.where(starts < t, starts, -jnp.inf))
        return starts[slot], self.times[slot, 1], self.states[slot]


class Trail(NamedTuple):
    """The latest steps of a solve, and checkpoints from which the earlier ones can be made again.

    The checkpoints are evenly spread over the steps. Whenever they fill their slots, their spacing doubles, and the
    new ones overwrite every second old one.
    """

    recent: Steps
    checkpoints: Steps
    count: jax.Array
    spacing: jax.Array

    @classmethod
    def start(cls, t0: jax.Array, t1: jax.Array, y0: jax.Array) -> "Trail":
        """Return a trail whose only checkpoint is the first step to try."""
        checkpoints = Steps.none(CHECKPOINTS + 1, y0).put(0, t0, t1, y0)
        return cls(Steps.none(RECENT, y0), checkpoints, jnp.int32(0), jnp.int32(1))

    def record(self, t0: jax.Array, t1: jax.Array, y0: jax.Array, is_kept: jax.Array) -> "Trail":
        """Add a step. If it was rejected, the next try overwrites it."""
        spacing = jnp.where(self.count >= CHECKPOINTS * self.spacing, 2 * self.spacing, self.spacing)
        slot = jnp.where(self.count % spacing == 0, self.count % CHECKPOINTS, CHECKPOINTS)  # the last slot is spare
        recent = self.recent.put(self.count % RECENT, t0, t1, y0)
        return Trail(recent, self.checkpoints.put(slot, t0, t1, y0), self.count + is_kept, spacing)
