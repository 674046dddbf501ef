"""The protocol through which `fit` and its validation read every kind of data.

Each kind of data has one file in this package, which defines its `Source` and its `Feed`:

- A *source* is on the host. It knows how many steps an epoch has, and which arrays to keep on the device.
- A *feed* is a pytree on the device, from which a compiled loop picks the batch of each step.
- A *chunk* is what a source gives for the steps between two checks of the results by the host.
- A *part* is a range of batches in one feed. A chunk consists of parts.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from luxpy.backend.forms import Form
from luxpy.core.trees import Tree

MAX_STEPS = 2048  # the largest number of steps in one compiled call


class Feed:
    """A pytree that supplies the batches for up to `capacity` steps. The forms of its batches are numbered from 0.

    It holds the leaves of the user's batches in a flat list, so its pytree structure contains none of the user's
    objects. For the same reason, `pick` returns a batch as a list of leaves.
    """

    @property
    def capacity(self) -> int:
        return MAX_STEPS

    def pick(self, form: int, index: Any, run: list[Any]) -> list[Any]:
        """Return the leaves of the batch at `index`, which has the given form. `run` is a train state's leaves."""
        raise NotImplementedError

    def form_at(self, index: Any) -> Any:
        """Return the number of the form that the batch at `index` has."""
        return 0


class Part(NamedTuple):
    """Consecutive steps that take their batches from one feed.

    Attributes:
        feed: The feed.
        forms: The forms that its batches can have.
        start: The index in the feed of the first batch.
        stop: The index after the last batch.
        form_numbers: For each batch of the feed, the index of its form in `forms`. None means the first form for all.
            It is the host's copy of what `feed.form_at` gives on the device.
    """

    feed: Feed
    forms: tuple[Form, ...]
    start: int
    stop: int
    form_numbers: np.ndarray | None = None

    @property
    def steps(self) -> int:
        return self.stop - self.start

    def stretches(self) -> list[tuple[int, int]]:
        """Return `(form number, number of steps)` for each group of consecutive batches of the same form."""
        if self.form_numbers is None:
            return [(0, self.steps)]
        numbers = self.form_numbers[self.start : self.stop].tolist()
        return [(form, len(list(group))) for form, group in itertools.groupby(numbers)]


@dataclasses.dataclass
class Chunk:
    """The data for the steps that run before the host next checks their results.

    Attributes:
        parts: The parts, in the order of their steps.
        epoch_ends: For an iterable, the number of this chunk's steps that come before the end of each epoch in it.
        batches: For an iterable, the batches as they were read.
        error: The exception that reading the data raised after the last of these batches, if any.
    """

    parts: list[Part] = dataclasses.field(default_factory=list)
    epoch_ends: list[int] = dataclasses.field(default_factory=list)
    batches: list[Tree] = dataclasses.field(default_factory=list)
    error: BaseException | None = None

    @property
    def steps(self) -> int:
        return sum(part.steps for part in self.parts)

    def first_parts(self, steps: int) -> Iterator[Part]:
        """Yield the parts of the first `steps` steps."""
        for part in self.parts:
            if steps > 0:
                yield part if part.steps <= steps else part._replace(stop=part.start + steps)
            steps -= part.steps

    def batch(self, index: int, run: Tree) -> Tree:
        """Return the batch of step `index` of this chunk. `run` is the run before that step."""
        if self.batches:
            return self.batches[index]
        (part,) = self.parts
        form = int(part.feed.form_at(index))
        leaves = part.feed.pick(form, index, jax.tree.leaves(run))
        return part.forms[form].structure.unflatten(leaves)


class Description(NamedTuple):
    """What tells one data set from another. A checkpoint compares the entries that both descriptions have.

    Attributes:
        form: The form of the first batch.
        settings: Facts by name that are the same on every machine, such as the number of samples.
        checksums: Checksums by name, which may vary with the processor and the packages' versions.
    """

    form: Form
    settings: dict[str, str]
    checksums: dict[str, int]


class Source:
    """The data of one call of `fit`, for training or for validation. A kind of data defines the first three methods.

    Attributes:
        epoch: The number of steps in an epoch, or None if it is not known in advance.
        has_epochs: Whether the data comes in passes, so that the end of an epoch is the default time to evaluate.
        can_look_ahead: Whether an extra call of `validation_batches` is sure to have no side effect.
    """

    epoch: int | None = None
    has_epochs = False
    can_look_ahead = True

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        """Return the data for at most `most` steps, beginning at `run.step == step`.

        If `epoch` is None, the chunk also ends when `most_epochs` passes have ended.
        """
        raise NotImplementedError

    def validation_batches(self, run: Tree) -> Iterable[Tree]:
        """Return the batches of one evaluation of `run`, without shuffling. `Shared` arrays keep their mark."""
        raise NotImplementedError

    def describe(self, run: Any) -> Description:
        """Describe the data that a training from `run` gets."""
        raise NotImplementedError

    def follow(self, run: Tree) -> None:
        """Note the run that the next steps start from. It is called before the first step, and after the callbacks."""

    def refresh(self) -> None:
        """Note that a user's callback has run, which may have changed any value."""

    def note_idle_device(self) -> None:
        """Note that the device will be idle during the next `take`."""

    def reads_ahead(self) -> bool:
        """Tell whether to take the next chunk while the steps on the current chunk run."""
        return False

    def expected_epoch(self) -> int | None:
        """Return the likely number of steps in an epoch. Only the progress bar uses it."""
        return self.epoch

    # The remaining methods matter only for data whose next batch depends on what has been read, and not on the step.

    def bind(self, checkpoint: str, step: int, *, resumes: bool) -> None:
        """Note the path of the training's checkpoint, and the step of the run that was passed to `fit`."""

    def catch_up(self, epoch_starts: list[int], given_step: int, saved_step: int, *, may_skip: bool) -> list[int]:
        """Move to the batch for `saved_step`, and return the corrected steps at which the passes so far began.

        `given_step` is the step of the run that was passed to `fit`. If the data is already past that batch, raise an
        error, unless `may_skip` is true.
        """
        return epoch_starts

    def unused(self, step: int) -> Sequence[Tree]:
        """Return the batches that were read for `step` and later steps, and that cannot be read again."""
        return []
