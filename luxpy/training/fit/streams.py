"""Sources for a `DataLoader` with arrays in files, and for a data function whose samples the host must read."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from luxpy.backend.host import aligned_zeros
from luxpy.core.samples import map_samples, sample_arrays
from luxpy.core.trees import Tree
from luxpy.data.files import PIECE_BYTES, rows_to_read_ahead, stored_in
from luxpy.data.loader import DataLoader
from luxpy.data.placement import Placement
from luxpy.training import seeds
from luxpy.training.compiling import flatten
from luxpy.training.fit.feeds import MAX_STEPS, Stacked
from luxpy.training.fit.sources import Chunk, FromLoader, Part, Source, streamed_capacity

_INDICES_DRAWN_AT_ONCE = 2**20


class _Window:
    """A buffer that holds the arrays for a range of steps, and hands them out a few steps at a time.

    `make(step, count)` returns the arrays for `count` steps beginning at `step`. Each array that is not `Shared` has
    `rows` rows for each step.
    """

    def __init__(self, make: Callable[[int, int], Tree], rows: int = 1) -> None:
        self._make = make
        self._rows = rows
        self._steps = range(0)
        self._arrays: Tree = None

    def take(self, step: int, most: int, ahead: int) -> tuple[int, Tree]:
        """Return a number of steps up to `most`, and the arrays for that many steps beginning at `step`.

        If `step` is not in the buffer, the buffer is refilled with at least `ahead` steps.
        """
        if step not in self._steps:
            self._steps = range(0)
            self._arrays = None  # free the old arrays before making the new arrays
            count = max(most, ahead)
            self._arrays = self._make(step, count)
            self._steps = range(step, step + count)
        steps = min(most, self._steps.stop - step)
        if steps == len(self._steps):
            return steps, self._arrays

        # The rows are copied, since a view would keep the whole buffer in memory while the device works on it.
        first_row = (step - self._steps.start) * self._rows
        length = steps * self._rows
        rows = slice(first_row, first_row + length)
        return steps, map_samples(lambda array: _with_length(array[rows], length, copy=True), self._arrays)


def _with_length(array: Any, length: int, *, copy: bool = False) -> Any:
    """Extend an array to `length` rows, since the compiled loop takes one shape. No step reads the extra rows."""
    if len(array) == length and not copy:
        return array
    if isinstance(array, jax.Array):
        return array[np.minimum(np.arange(length), len(array) - 1)]
    longer = aligned_zeros((length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


class FromFiles(FromLoader):
    """The source for a `DataLoader` that has arrays in files."""

    _bytes_a_call = PIECE_BYTES  # larger than for arrays in memory, since each read of a file has a fixed cost

    def __init__(self, loader: DataLoader, placement: Placement) -> None:
        super().__init__(loader, placement)
        arrays = self._arrays
        self._window = _Window(lambda step, count: loader._read(arrays, loader._rows(step, count)), loader.batch_size)

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        loader = self._loader
        left_in_epoch = len(loader) - step % len(loader)
        ahead = min(loader._batches_ahead(loader._shuffle), left_in_epoch)
        steps, arrays = self._window.take(step, min(most, self._capacity), ahead)
        # The samples were read in the order of the steps, so the indices simply count up.
        length = self._capacity * loader.batch_size
        rows = np.arange(length, dtype=np.int32).reshape(self._capacity, -1)
        arrays = map_samples(lambda array: _with_length(array, length), arrays)
        return self._chunk(arrays, rows, step, steps)


def loader_source(loader: DataLoader, placement: Placement) -> Source:
    """Return the source for a DataLoader."""
    return FromFiles(loader, placement) if stored_in(loader._arrays) else FromLoader(loader, placement)


@runtime_checkable
class Streamable(Protocol):
    """A data function, such as `OperatorBatches`, that can run in two stages.

    First JAX draws random indices. Then the host reads the samples at those indices.
    """

    def _lux_streamed(self) -> Tree | None:
        """Return the arrays with a row for each sample, or None if the function should be compiled into the step."""

    def _lux_draw(self) -> Callable[[jax.Array], list[jax.Array]]:
        """Return a hashable function from a key to one batch's arrays of indices. The first array selects the rows."""

    def _lux_read(self, indices: list[np.ndarray]) -> Tree:
        """Return the batches for several draws. The indices and the batches are stacked on a new first axis."""

    def _lux_batch(self) -> Tree:
        """Return the shapes and dtypes of a batch."""


def is_streamed(data: Any) -> bool:
    """Tell whether the host must read the batches of a data function."""
    return isinstance(data, Streamable) and data._lux_streamed() is not None


class FromDraws(Source):
    """The source for a `Streamable`. Each step gets the same batch as if the function were compiled into the step."""

    def __init__(self, data: Streamable, key: jax.Array, placement: Placement) -> None:
        self._data = data
        self._key = key
        self._placement = placement
        self._draw = data._lux_draw()
        _, self._form = flatten(data._lux_batch())
        self._capacity = streamed_capacity(self._form.nbytes)

        index_counts = [indices.size for indices in jax.eval_shape(self._draw, key)]
        rows_per_batch = index_counts[0]
        rows_ahead = rows_to_read_ahead(sample_arrays(data._lux_streamed()), shuffled=True)
        self._ahead = min(MAX_STEPS, rows_ahead // rows_per_batch)
        # Drawing indices waits for the steps that the device is making, so it is done for many steps at once.
        steps_that_fit = min(MAX_STEPS, _INDICES_DRAWN_AT_ONCE // sum(index_counts))
        self._drawn_at_once = max(self._capacity, self._ahead, steps_that_fit)
        self._indices = _Window(self._draw_from)
        self._batches = _Window(self._read)

    def reads_ahead(self) -> bool:
        return True

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        steps, batches = self._batches.take(step, min(most, self._capacity), self._ahead)
        feed = Stacked([_with_length(leaf, self._capacity) for leaf in jax.tree.leaves(batches)], self._capacity)
        return Chunk([Part(self._placement.put(feed), (self._form,), 0, steps)])

    def _read(self, step: int, count: int) -> Tree:
        """Read the batches for `count` steps beginning at `step`."""
        parts = []
        end = step + count
        while step < end:
            steps, indices = self._indices.take(step, end - step, self._drawn_at_once)
            parts.append(indices)
            step += steps
        return self._data._lux_read([np.concatenate(column) for column in zip(*parts, strict=True)])

    def _draw_from(self, step: int, count: int) -> list[np.ndarray]:
        """Draw the indices for `count` steps beginning at `step`."""
        with jax.set_mesh(None):  # each host draws all the indices on its own
            return jax.device_get(_draws(self._draw, self._key, np.arange(step, step + count, dtype=np.int32)))


@functools.partial(jax.jit, static_argnums=0)
def _draws(draw: Any, key: jax.Array, steps: jax.Array) -> list[jax.Array]:
    # `vmap` is avoided, since some random generators give different numbers under it than for a single key.
    return jax.lax.map(lambda step: draw(seeds.for_data(key, step)), steps)
