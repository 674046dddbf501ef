"""Feeds: the data for one compiled call of `fit`, and how each step picks its batch from that data on the device.

A feed holds the leaves of the user's batches in a flat list, so its pytree structure contains none of the user's
objects. For the same reason, `pick` returns a batch as a list of leaves.
"""

import dataclasses
from typing import Any

import jax

from luxpy.backend.programs import Program
from luxpy.training import seeds

MAX_STEPS = 2048  # the largest number of steps in one compiled call


class Feed:
    """A pytree that supplies the batches for up to `capacity` steps. The forms of its batches are numbered from 0."""

    @property
    def capacity(self) -> int:
        return MAX_STEPS

    def pick(self, form: int, index: Any, run: list[Any]) -> list[Any]:
        """Return the leaves of the batch at `index`, which has the given form. `run` is a train state's leaves."""
        raise NotImplementedError

    def form_at(self, index: Any) -> Any:
        """Return the number of the form that the batch at `index` has."""
        return 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OneBatch(Feed):
    """The same batch for every step."""

    leaves: list[Any]

    def pick(self, form: int, index: Any, run: list[Any]) -> list[Any]:
        return self.leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked(Feed):
    """Batches of one form, stacked on a new first axis of length `height`."""

    leaves: list[Any]
    height: int = dataclasses.field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        return self.height

    def pick(self, form: int, index: Any, run: list[Any]) -> list[Any]:
        return [leaf[index] for leaf in self.leaves]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Drawn(Feed):
    """A traced data function `draw(key, step, run)`, which makes the batch within each step."""

    draw: Program
    key: jax.Array
    takes_run: bool = dataclasses.field(metadata={"static": True})

    def pick(self, form: int, index: Any, run: list[Any]) -> list[Any]:
        step = run[-1]  # `step` is the last leaf of a train state
        key = seeds.for_data(self.key, step)
        batch = self.draw(key, step, run if self.takes_run else None)
        return jax.tree.leaves(batch)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table(Feed):
    """Arrays of samples, and the indices of the samples that each step takes.

    Form 0 is a full batch. Form 1 is the smaller last batch of an epoch.

    Attributes:
        leaves: The arrays. Unless an array is `Shared`, it has one row for each sample.
        rows: The indices of each step's samples, `(capacity, batch_size)`.
        is_short: Whether each step has the smaller batch, `(capacity,)`.
        is_shared: For each leaf, whether every batch gets the whole array.
        short_size: The size of the smaller batch, which uses only that many of its step's indices.
    """

    leaves: list[Any]
    rows: Any
    is_short: Any
    is_shared: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    short_size: int = dataclasses.field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        return len(self.rows)

    def pick(self, form: int, index: Any, run: list[Any]) -> list[Any]:
        rows = self.rows[index, : self.short_size] if form else self.rows[index]
        return [
            leaf if is_shared else leaf.at[rows].get(mode="promise_in_bounds")
            for leaf, is_shared in zip(self.leaves, self.is_shared, strict=True)
        ]

    def form_at(self, index: Any) -> Any:
        return self.is_short[index].astype(int)
