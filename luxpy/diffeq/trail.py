"""The states that a solve keeps for its backward pass, in a fixed amount of memory."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

RECENT = 128
CHECKPOINTS = 31  # odd, so that the multiples of any power of two fall into different slots


class Trail(NamedTuple):
    """The latest steps of a solve, and checkpoints from which the earlier ones can be made again.

    A row holds a step's start, the length that the error control wanted for it, and its initial state. Step i is in
    row `i % RECENT` of `recent`. The checkpoints are evenly spread over the steps. Whenever they fill their rows, their
    spacing doubles, and the new ones overwrite every second old one.
    """

    recent: jax.Array
    checkpoints: jax.Array
    steps: jax.Array

    @classmethod
    def start(cls, t0: jax.Array, length: jax.Array, y0: jax.Array) -> "Trail":
        """Return a trail whose only checkpoint is the first step to try."""
        row = _row(t0, length, y0)
        checkpoints = jnp.broadcast_to(row, (CHECKPOINTS + 1, row.size))
        return cls(jnp.zeros((RECENT, row.size), row.dtype), checkpoints, jnp.int32(0))

    def record(self, t0: jax.Array, length: jax.Array, y0: jax.Array, is_kept: jax.Array) -> "Trail":
        """Add a step. If it was rejected, the next try overwrites it."""
        count = self.steps.astype(jnp.uint32)
        spacing = 1 << (32 - jax.lax.clz(count // CHECKPOINTS))  # the least power of two above count / CHECKPOINTS
        slot = jnp.where(count & (spacing - 1) == 0, count % CHECKPOINTS, CHECKPOINTS)  # the last row is spare
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, update=_row(t0, length, y0), axis=0)
        return Trail(put(self.recent, index=count % RECENT), put(self.checkpoints, index=slot), self.steps + is_kept)

    def step(self, index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the start, the wanted length and the initial state of one of the recent steps."""
        row = jax.lax.dynamic_index_in_dim(self.recent, index.astype(jnp.uint32) % RECENT, keepdims=False)
        return row[0], row[1], row[2:]

    def checkpoint_before(self, t: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the same for the latest checkpoint that starts before `t`."""
        starts = self.checkpoints[:, 0]
        row = self.checkpoints[jnp.argmax(jnp.where(starts < t, starts, -jnp.inf))]
        return row[0], row[1], row[2:]


def _row(t0: jax.Array, length: jax.Array, y0: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.stack([t0, length]), y0])
