"""The data of one compiled call of `fit`, and how each of its steps picks a batch from it, on the device.

A feed is a pytree of arrays, with nothing of the user's in its structure. So a batch is picked as a list of leaves.
"""

import dataclasses
from typing import Any

import jax

from luxpy.backend.programs import Program
from luxpy.training import seeds

MAX_STEPS = 2048


class Feed:
    """A pytree from which up to `capacity` steps take their batches. The batches may come in several forms."""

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
    """A traced function `draw(key, step)` or `draw(key, step, run)` that makes each step's batch."""

    draw: Program
    key: jax.Array
    takes_run: bool = dataclasses.field(metadata={"static": True})

    def pick(self, form: int, index: Any, run: list[Any]) -> list[Any]:
        step = run[-1]  # a train state's last leaf
        return jax.tree.leaves(self.draw(seeds.for_data(self.key, step), step, run if self.takes_run else None))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table(Feed):
    """Samples, and the rows of them that each step takes.

    A step that `is_short` takes only its first `short_size` rows, which is the second form. A leaf that `is_shared` is
    taken whole.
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
