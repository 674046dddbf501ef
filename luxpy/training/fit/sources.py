"""Sources, which divide the `data` argument of `fit` into chunks on the host.

This file has the sources for one batch, a data function and a `DataLoader` in memory. streams.py has the sources for
data in files, and iterables.py has the source for other iterables.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from luxpy.backend.programs import Program
from luxpy.core.samples import is_shared, map_samples, sample_arrays
from luxpy.core.trees import Tree
from luxpy.data.loader import DataLoader, as_batch
from luxpy.data.placement import Placement
from luxpy.training.compiling import Form, differs, flatten, placed, snapshot
from luxpy.training.fit.batches import batch_size, drawing, size_in_bytes, takes_run
from luxpy.training.fit.feeds import MAX_STEPS, Drawn, Feed, OneBatch, Table
from luxpy.training.history import History
from luxpy.training.step import TrainState

# Data is *streamed* if it stays on the host and goes to the device a few batches at a time. These two limits apply to
# the streamed data of one compiled call.
STREAMED_BYTES_A_CALL = 2**22
_STREAMED_BATCHES_A_CALL = 128
# For data that is already on the device, each call gets about this many indices of samples.
_ROWS_A_CALL = 2**16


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

    def batch(self, index: int, run: TrainState) -> Tree:
        """Return the batch of step `index` of this chunk. `run` is the run before that step."""
        if self.batches:
            return self.batches[index]
        (part,) = self.parts
        form = int(part.feed.form_at(index))
        leaves = part.feed.pick(form, index, jax.tree.leaves(run))
        return part.forms[form].structure.unflatten(leaves)


class Source:
    """The base class for the training data of `fit`. A subclass must define `take`.

    Attributes:
        epoch: The number of steps in an epoch, or None if it is not known in advance.
        has_epochs: Whether the data comes in passes, so that the end of an epoch is the default time to evaluate.
    """

    epoch: int | None = None
    has_epochs = False

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        """Return the data for at most `most` steps, beginning at `run.step == step`.

        For an iterable, the chunk also ends when `most_epochs` passes have ended.
        """
        raise NotImplementedError

    def follow(self, run: TrainState) -> None:
        """Adapt to the run that the next steps start from, whose model or optimizer a callback may have replaced."""

    def note_idle_device(self) -> None:
        """Note that the device will be idle during the next `take`."""

    def reads_ahead(self) -> bool:
        """Tell whether to take the next chunk while the steps on the current chunk run."""
        return False

    def catch_up(self, history: History, given_step: int) -> None:
        """Skip the batches that a resumed training has used since `given_step`, the step of the run passed to `fit`."""

    def expected_epoch(self) -> int | None:
        """Return the likely number of steps in an epoch. Only the progress bar uses it."""
        return self.epoch

    def is_outdated(self) -> bool:
        """Tell whether tracing a data function again gives a different program from the program in use."""
        return False

    def unused(self, step: int) -> Sequence[Tree]:
        """Return the batches that were read from an iterable for `step` and later steps."""
        return []


class FromBatch(Source):
    """The source for one batch, which every step uses."""

    epoch = 1

    def __init__(self, data: Any, placement: Placement) -> None:
        batch = as_batch(data)
        placement.check_batch_size(batch_size(batch))
        leaves, self._form = flatten(batch)
        self._feed = OneBatch(placement.put(leaves))

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        return Chunk([Part(self._feed, (self._form,), 0, min(most, MAX_STEPS))])


class FromFunction(Source):
    """The source for a data function, which is compiled into the step."""

    def __init__(self, data: Any, key: jax.Array, run: TrainState, placement: Placement) -> None:
        self._takes_run = takes_run(data)
        self._function = drawing(data, placement)
        self._key = key
        self._placement = placement
        # The traced function, its feed and the form of its batches, by the form of its arguments.
        self._traced: dict[Form, tuple[Program, Drawn, Form]] = {}
        self._use(run)

    def follow(self, run: TrainState) -> None:
        if self._takes_run:
            self._use(run)

    def _use(self, run: TrainState) -> None:
        """Select the traced function for this form of run, and trace it first if the form is new."""
        _, self._arguments = flatten((self._key, run.step, run if self._takes_run else None))
        if self._arguments not in self._traced:
            draw = self._trace()
            feed = Drawn(placed(draw, self._placement), self._placement.put(self._key), self._takes_run)
            _, batch_form = flatten(draw.code.outputs)
            self._traced[self._arguments] = draw, feed, batch_form
        self._draw, self._feed, self._form = self._traced[self._arguments]

    def _trace(self) -> Program:
        return snapshot(self._function, *self._arguments.example())

    def is_outdated(self) -> bool:
        return differs(self._draw, self._trace())

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        return Chunk([Part(self._feed, (self._form,), 0, min(most, MAX_STEPS))])


class FromLoader(Source):
    """The source for a `DataLoader`. The host computes the indices of each batch from `run.step`.

    If the arrays are on the device, only those indices are sent to it. If the arrays are streamed, the host gathers the
    samples for each chunk and sends them too.
    """

    has_epochs = True
    _bytes_a_call = STREAMED_BYTES_A_CALL

    def __init__(self, loader: DataLoader, placement: Placement) -> None:
        self._loader = loader
        self._placement = placement
        self.epoch = len(loader)
        placement.check_batch_size(loader.batch_size)
        if loader._stream is None:
            self._streams = size_in_bytes(loader._arrays) > placement.room()
        else:
            self._streams = loader._stream

        if self._streams:
            batch_bytes = size_in_bytes(sample_arrays(loader._arrays)) // len(loader)
            self._capacity = streamed_capacity(batch_bytes, self._bytes_a_call)
            # Every step needs the `Shared` arrays, so they go to the device once.
            self._arrays = jax.tree.map(
                lambda node: placement.put(node) if is_shared(node) else node, loader._arrays, is_leaf=is_shared
            )
        else:
            self._capacity = min(MAX_STEPS, max(8, _ROWS_A_CALL // loader.batch_size))
            self._arrays = placement.put(loader._arrays)

        all_true = jax.tree.map(lambda _: True, self._arrays)
        true_where_shared = map_samples(lambda _: False, all_true)
        self._is_shared = tuple(jax.tree.leaves(true_where_shared))
        batch_sizes = [loader.batch_size, loader._short_size] if loader._short_size else [loader.batch_size]
        self._forms = tuple(self._form_of(size) for size in batch_sizes)

    def _form_of(self, size: int) -> Form:
        """Return the form of a batch with `size` samples."""

        def batch_of(array: Any) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct((size, *array.shape[1:]), dtype)

        _, form = flatten(map_samples(batch_of, self._arrays))
        return form

    def reads_ahead(self) -> bool:
        return True

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        loader = self._loader
        arrays = self._arrays
        steps = min(most, self._capacity)
        # The indices always have `capacity` rows, so that one compiled loop serves any number of steps.
        rows = np.zeros((self._capacity, loader.batch_size), np.int64 if self._streams else np.int32)
        rows[:steps] = loader._rows(step, steps)
        if self._streams:
            arrays = map_samples(lambda array: array[rows.ravel()], arrays)
            rows = np.arange(rows.size, dtype=np.int32).reshape(rows.shape)
        return self._chunk(arrays, rows, step, steps)

    def _chunk(self, arrays: Tree, rows: np.ndarray, step: int, steps: int) -> Chunk:
        """Put a table of samples on the device, for `steps` steps beginning at `step`."""
        loader = self._loader
        ends_epoch = np.arange(step + 1, step + 1 + self._capacity) % len(loader) == 0
        is_short = ends_epoch & bool(loader._short_size)
        table = Table(jax.tree.leaves(arrays), rows, is_short, self._is_shared, loader._short_size)
        return Chunk([Part(self._placement.put(table), self._forms, 0, steps, is_short.astype(int))])


def streamed_capacity(batch_bytes: int, bytes_a_call: int = STREAMED_BYTES_A_CALL) -> int:
    """Return how many batches of `batch_bytes` bytes each are sent to the device together."""
    batches_that_fit = bytes_a_call // max(1, batch_bytes)
    return min(_STREAMED_BATCHES_A_CALL, max(1, batches_that_fit))
