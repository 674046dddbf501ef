"""The host's side of `fit`'s data: each kind of `data` argument, cut into feeds for the compiled loop."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from luxpy.backend.programs import Program
from luxpy.core.samples import is_shared, map_samples, sample_arrays
from luxpy.core.trees import Tree
from luxpy.training.compiling import Form, differs, flatten, placed, snapshot
from luxpy.training.fit.batches import batch_size, drawing, size_in_bytes, takes_run
from luxpy.training.fit.feeds import MAX_STEPS, Drawn, Feed, OneBatch, Table
from luxpy.training.history import History
from luxpy.training.loader import DataLoader, as_batch
from luxpy.training.placement import Placement
from luxpy.training.step import TrainState

STREAMED_BYTES_A_CALL = 2**22
_STREAMED_BATCHES_A_CALL = 128
_ROWS_A_CALL = 2**16


class Part(NamedTuple):
    """Steps that take the batches from `start` to `stop` of a feed.

    Attributes:
        form_numbers: If there are several `forms`, the number of each batch's. The feed has the same on the device.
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
        """Return the number of the form and the count of steps, for each run of neighbours with one form."""
        if self.form_numbers is None:
            return [(0, self.steps)]
        numbers = self.form_numbers[self.start : self.stop].tolist()
        return [(form, len(list(neighbours))) for form, neighbours in itertools.groupby(numbers)]


@dataclasses.dataclass
class Chunk:
    """The data for the steps that run before the host next looks at their results.

    Attributes:
        parts: The steps, in order.
        epoch_ends: For an iterable, after how many of these steps each pass over it ended.
        batches: For an iterable, the batches as they were read.
        error: What the data raised after the last of these steps.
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
        """Return the batch of one of these steps, which starts from `run`."""
        if self.batches:
            return self.batches[index]
        (part,) = self.parts
        form = int(part.feed.form_at(index))
        return part.forms[form].structure.unflatten(part.feed.pick(form, index, jax.tree.leaves(run)))


class Source:
    """Data for `fit`.

    Attributes:
        epoch: The number of steps in an epoch, where luxpy itself decides it.
        has_epochs: Whether the data comes in passes, so that an epoch is a natural time to evaluate.
    """

    epoch: int | None = None
    has_epochs = False

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        """Return the data for up to `most` steps, the first of which is `step` of the run.

        An iterable stops earlier if `most_epochs` passes over it have ended.
        """
        raise NotImplementedError

    def follow(self, run: TrainState) -> None:
        """Learn of the run that the next steps start from. A callback may have given it another model or optimizer."""

    def note_idle_device(self) -> None:
        """Learn that no steps will run during the next `take`."""

    def reads_ahead(self) -> bool:
        """Tell whether the next chunk should be made ready while the steps on the last one run."""
        return False

    def catch_up(self, history: History, given_step: int) -> None:
        """Pass over the batches that a resumed run has had since `given_step`, the step of the run passed in."""

    def expected_epoch(self) -> int | None:
        """Return the likely number of steps in an epoch, for the progress bar alone."""
        return self.epoch

    def is_outdated(self) -> bool:
        """Tell whether a data function would now trace to another program than the one that was trained with."""
        return False

    def unused(self, step: int) -> Sequence[Tree]:
        """Return the batches that were read from Python for `step` and later."""
        return []


class FromBatch(Source):
    """One batch for every step."""

    epoch = 1

    def __init__(self, data: Any, placement: Placement) -> None:
        batch = as_batch(data)
        placement.check_batch_size(batch_size(batch))
        leaves, self._form = flatten(batch)
        self._feed = OneBatch(placement.put(leaves))

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        return Chunk([Part(self._feed, (self._form,), 0, min(most, MAX_STEPS))])


class FromFunction(Source):
    """A function that draws each batch within the compiled step."""

    def __init__(self, data: Any, key: jax.Array, run: TrainState, placement: Placement) -> None:
        self._takes_run, self._function = takes_run(data), drawing(data, placement)
        self._key, self._placement = key, placement
        self._traced: dict[Form, tuple[Program, Drawn, Form]] = {}
        self._use(run)

    def follow(self, run: TrainState) -> None:
        if self._takes_run:
            self._use(run)

    def _use(self, run: TrainState) -> None:
        _, self._arguments = flatten((self._key, run.step, run if self._takes_run else None))
        if self._arguments not in self._traced:
            draw = self._trace()
            feed = Drawn(placed(draw, self._placement), self._placement.put(self._key), self._takes_run)
            self._traced[self._arguments] = draw, feed, flatten(draw.code.outputs)[1]
        self._draw, self._feed, self._form = self._traced[self._arguments]

    def _trace(self) -> Program:
        return snapshot(self._function, *self._arguments.example())

    def is_outdated(self) -> bool:
        return differs(self._draw, self._trace())

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        return Chunk([Part(self._feed, (self._form,), 0, min(most, MAX_STEPS))])


class FromLoader(Source):
    """A DataLoader, whose batches are cut on the device, in the order that `run.step` decides."""

    has_epochs = True
    _bytes_a_call = STREAMED_BYTES_A_CALL

    def __init__(self, loader: DataLoader, placement: Placement) -> None:
        self._loader, self._placement, self.epoch = loader, placement, len(loader)
        placement.check_batch_size(loader.batch_size)
        self._streams = size_in_bytes(loader._arrays) > placement.room() if loader._stream is None else loader._stream
        if self._streams:
            batch_bytes = size_in_bytes(sample_arrays(loader._arrays)) // len(loader)
            self._capacity = streamed_capacity(batch_bytes, self._bytes_a_call)
            self._arrays = jax.tree.map(
                lambda node: placement.put(node) if is_shared(node) else node, loader._arrays, is_leaf=is_shared
            )
        else:
            self._capacity = min(MAX_STEPS, max(8, _ROWS_A_CALL // loader.batch_size))
            self._arrays = placement.put(loader._arrays)
        whole = map_samples(lambda _: False, jax.tree.map(lambda _: True, self._arrays))
        self._is_shared = tuple(jax.tree.leaves(whole))
        self._forms = tuple(self._form_of(size) for size in (loader.batch_size, loader._short_size) if size)

    def _form_of(self, size: int) -> Form:
        def batch_of(array: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype, True))

        return flatten(map_samples(batch_of, self._arrays))[1]

    def reads_ahead(self) -> bool:
        return True

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        loader, steps, arrays = self._loader, min(most, self._capacity), self._arrays
        rows = np.zeros((self._capacity, loader.batch_size), np.int64 if self._streams else np.int32)
        rows[:steps] = loader._rows(step, steps)
        if self._streams:
            arrays = map_samples(lambda array: array[rows.ravel()], arrays)
            rows = np.arange(rows.size, dtype=np.int32).reshape(rows.shape)
        return self._chunk(arrays, rows, step, steps)

    def _chunk(self, arrays: Tree, rows: np.ndarray, step: int, steps: int) -> Chunk:
        loader = self._loader
        is_last = np.arange(step + 1, step + 1 + self._capacity) % len(loader) == 0
        is_short = is_last & bool(loader._short_size)
        table = Table(jax.tree.leaves(arrays), rows, is_short, self._is_shared, loader._short_size)
        return Chunk([Part(self._placement.put(table), self._forms, 0, steps, is_short.astype(int))])


def streamed_capacity(batch_bytes: int, bytes_a_call: int = STREAMED_BYTES_A_CALL) -> int:
    """Return how many batches of a size go to the device together."""
    return min(_STREAMED_BATCHES_A_CALL, max(1, bytes_a_call // max(1, batch_bytes)))
