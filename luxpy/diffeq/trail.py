"""The states that a solve records for its backward pass, in a fixed amount of memory."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

RECENT = 128  # the number of latest steps that are stored
CHECKPOINTS = 31  # odd, so that 31 consecutive multiples of any power of two are all different modulo 31


class Trail(NamedTuple):
    """The latest steps of a solve, and checkpoints from which the earlier steps can be computed again.

    Each step is stored as one row: its start time, the step size that error control wanted, and its initial state.

    Attributes:
        recent: A ring buffer, in which step `i` has the row `i % RECENT`.
        checkpoints: Steps that are spread evenly over the solve. Whenever the rows are full, the spacing doubles, and
            the new checkpoints overwrite every second old one. The last row receives the steps that are no checkpoints.
        steps: The number of steps that were kept.
    """

    recent: jax.Array
    checkpoints: jax.Array
    steps: jax.Array

    @classmethod
    def start(cls, t0: jax.Array, length: jax.Array, y0: jax.Array) -> "Trail":
        """Return a trail with no steps, whose only checkpoint is the first step to try."""
        row = _row(t0, length, y0)
        checkpoints = jnp.broadcast_to(row, (CHECKPOINTS + 1, row.size))
        return cls(jnp.zeros((RECENT, row.size), row.dtype), checkpoints, jnp.int32(0))

    def record(self, t0: jax.Array, length: jax.Array, y0: jax.Array, is_kept: jax.Array) -> "Trail":
        """Store a step. If the step was rejected, the next attempt overwrites it."""
        count = self.steps.astype(jnp.uint32)
        spacing = 1 << (32 - jax.lax.clz(count // CHECKPOINTS))  # the least power of two above count / CHECKPOINTS
        is_checkpoint = (count & (spacing - 1)) == 0  # count is a multiple of the spacing
        slot = jnp.where(is_checkpoint, count % CHECKPOINTS, CHECKPOINTS)
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, update=_row(t0, length, y0), axis=0)
        recent = write(self.recent, index=count % RECENT)
        checkpoints = write(self.checkpoints, index=slot)
        return Trail(recent, checkpoints, self.steps + is_kept)

    def step(self, index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the start time, the wanted step size and the initial state of a recent step."""
        row = jax.lax.dynamic_index_in_dim(self.recent, index.astype(jnp.uint32) % RECENT, keepdims=False)
        return row[0], row[1], row[2:]

    def checkpoint_before(self, t: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the start time, the wanted step size and the initial state of the latest checkpoint before `t`."""
        starts = self.checkpoints[:, 0]
        row = self.checkpoints[jnp.argmax(jnp.where(starts < t, starts, -jnp.inf))]
        return row[0], row[1], row[2:]


def _row(t0: jax.Array, length: jax.Array, y0: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.stack([t0, length]), y0])
