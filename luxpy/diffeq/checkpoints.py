"""The states that a solve records for its backward pass, in a fixed amount of memory."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

RECENT = 128  # the number of latest records that are stored
CHECKPOINTS = 31  # odd, so that 31 consecutive multiples of any power of two are all different modulo 31
# The backward pass repeats the solve from a checkpoint, which gives denser checkpoints for that stretch, and so on.
# With this many levels, its time is proportional to the number of steps up to about a million.
LEVELS = 3


class Record(NamedTuple):
    """The point from which a step starts, or the point just before a stop or a change of the mode.

    Attributes:
        t: The time.
        wanted: The step size that error control wanted there.
        passed: The number of stops that have been passed.
        mode: The results of the switches.
        y: The state.
    """

    t: jax.Array
    wanted: jax.Array
    passed: jax.Array
    mode: jax.Array
    y: jax.Array

    def as_row(self) -> jax.Array:
        return jnp.concatenate([jnp.stack([self.t, self.wanted, self.passed.astype(self.t.dtype)]), self.mode, self.y])

    @classmethod
    def from_row(cls, row: jax.Array, mode_size: int) -> "Record":
        return cls(row[0], row[1], row[2].astype(jnp.int32), row[3 : 3 + mode_size], row[3 + mode_size :])


class Log(NamedTuple):
    """The latest records of a solve, and checkpoints from which the earlier ones can be computed again.

    The last row of both arrays receives what is not to be stored.

    Attributes:
        recent: A ring buffer, in which record `i` has the row `i % RECENT`.
        checkpoints: Records that are spread evenly over the solve. Whenever the rows are full, the spacing doubles, and
            the new checkpoints overwrite every second old one.
        length: The number of records so far.
    """

    recent: jax.Array
    checkpoints: jax.Array
    length: jax.Array

    @classmethod
    def start(cls, first: Record) -> "Log":
        """Return a log with no records, whose only checkpoint is the start."""
        row = first.as_row()
        checkpoints = jnp.broadcast_to(row, (CHECKPOINTS + 1, row.size))
        return cls(jnp.zeros((RECENT + 1, row.size), row.dtype), checkpoints, jnp.int32(0))

    def append(self, record: Record, is_wanted: jax.Array) -> "Log":
        count = self.length.astype(jnp.uint32)
        spacing = 1 << (32 - jax.lax.clz(count // CHECKPOINTS))  # the least power of two above count / CHECKPOINTS
        is_checkpoint = is_wanted & ((count & (spacing - 1)) == 0)  # count is a multiple of the spacing
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, update=record.as_row(), axis=0)
        recent = write(self.recent, index=jnp.where(is_wanted, count % RECENT, RECENT))
        checkpoints = write(self.checkpoints, index=jnp.where(is_checkpoint, count % CHECKPOINTS, CHECKPOINTS))
        return Log(recent, checkpoints, self.length + is_wanted)

    def row(self, index: jax.Array) -> jax.Array:
        """Return the row of a recent record."""
        return jax.lax.dynamic_index_in_dim(self.recent, index.astype(jnp.uint32) % RECENT, keepdims=False)


def latest_before(levels: jax.Array, t: jax.Array, passed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the row of the latest checkpoint before a point, and its level. `levels` stacks arrays of checkpoints."""
    rows = levels[:, :CHECKPOINTS].reshape(-1, levels.shape[-1])
    times = jnp.where((rows[:, 0] < t) | (rows[:, 2] < passed), rows[:, 0], -jnp.inf)
    index = jnp.argmax(jnp.where(times == times.max(), rows[:, 2], -1))
    return rows[index], index // CHECKPOINTS
