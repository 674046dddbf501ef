"""Training on data that stays on the host or in its files, and goes to the device a few batches at a time."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from luxpy.backend.host import aligned_zeros
from luxpy.core.samples import map_samples, sample_arrays
from luxpy.core.stored import PIECE_BYTES, rows_to_read_ahead, stored_in
from luxpy.core.trees import Tree
from luxpy.training import seeds
from luxpy.training.compiling import flatten
from luxpy.training.fit.feeds import MAX_STEPS, Stacked
from luxpy.training.fit.sources import Chunk, FromLoader, Part, Source, streamed_capacity
from luxpy.training.loader import DataLoader
from luxpy.training.placement import Placement

_INDICES_DRAWN_AT_ONCE = 2**20


class _Window:
    """The results of `make(step, count)` for some steps in a row, which are handed out a few steps at a time.

    Each array that is not `Shared` has `rows` rows for each step.
    """

    def __init__(self, make: Callable[[int, int], Tree], rows: int = 1) -> None:
        self._make, self._rows = make, rows
        self._steps, self._arrays = range(0), None

    def take(self, step: int, most: int, ahead: int) -> tuple[int, Tree]:
        """Return a number of steps up to `most`, and their arrays. A new window has at least `ahead` steps."""
        if step not in self._steps:
            self._steps, self._arrays = range(0), None  # the old arrays are freed first
            count = max(most, ahead)
            self._arrays, self._steps = self._make(step, count), range(step, step + count)
        steps, first = min(most, self._steps.stop - step), step - self._steps.start
        if steps == len(self._steps):
            return steps, self._arrays
        # A view would keep the whole window alive for as long as the device works on it.
        rows = slice(first * self._rows, (first + steps) * self._rows)
        return steps, map_samples(lambda array: _with_length(array[rows], steps * self._rows, copy=True), self._arrays)


def _with_length(array: Any, length: int, *, copy: bool = False) -> Any:
    """Return an array with zeros after its last row, since the compiled loop takes one shape."""
    if len(array) == length and not copy:
        return array
    if isinstance(array, jax.Array):
        return array[np.minimum(np.arange(length), len(array) - 1)]
    longer = aligned_zeros((length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


class FromFiles(FromLoader):
    """A DataLoader with arrays in files."""

    _bytes_a_call = PIECE_BYTES  # each read of a file has a fixed cost

    def __init__(self, loader: DataLoader, placement: Placement) -> None:
        super().__init__(loader, placement)
        arrays = self._arrays
        self._window = _Window(lambda step, count: loader._read(arrays, loader._rows(step, count)), loader.batch_size)

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        loader, length = self._loader, self._capacity * self._loader.batch_size
        ahead = min(loader._batches_ahead(loader._shuffle), len(loader) - step % len(loader))
        steps, arrays = self._window.take(step, min(most, self._capacity), ahead)
        rows = np.arange(length, dtype=np.int32).reshape(self._capacity, -1)
        return self._chunk(map_samples(lambda array: _with_length(array, length), arrays), rows, step, steps)


def loader_source(loader: DataLoader, placement: Placement) -> Source:
    """Return the source for a DataLoader."""
    return FromFiles(loader, placement) if stored_in(loader._arrays) else FromLoader(loader, placement)


@runtime_checkable
class Streamable(Protocol):
    """A data function that can work in two parts: JAX draws indices, and the host then reads their samples."""

    def _lux_streamed(self) -> Tree | None:
        """Return the arrays with a row for each sample, or None if the function is to be compiled into the step."""

    def _lux_draw(self) -> Callable[[jax.Array], list[jax.Array]]:
        """Return the function from a key to one batch's indices, of which the first are its rows. It is hashable."""

    def _lux_read(self, indices: list[np.ndarray]) -> Tree:
        """Return the batches for the indices of several draws. Indices and batches are stacked on a first axis."""

    def _lux_batch(self) -> Tree:
        """Return the shapes and dtypes of a batch."""


def is_streamed(data: Any) -> bool:
    """Tell whether the host must read the batches of a data function."""
    return isinstance(data, Streamable) and data._lux_streamed() is not None


class FromDraws(Source):
    """A `Streamable`. Each step gets the batch that it would get if the function were compiled into it."""

    def __init__(self, data: Streamable, key: jax.Array, placement: Placement) -> None:
        self._placement, self._key, self._draw = placement, key, data._lux_draw()
        _, self._form = flatten(data._lux_batch())
        self._capacity = streamed_capacity(self._form.nbytes)
        sizes = [indices.size for indices in jax.eval_shape(self._draw, key)]
        arrays = sample_arrays(data._lux_streamed())
        self._ahead = min(MAX_STEPS, rows_to_read_ahead(arrays, shuffled=True) // sizes[0])
        # A draw waits for the steps that the device is making, so it is made for many steps at once.
        self._drawn_at_once = max(self._capacity, self._ahead, min(MAX_STEPS, _INDICES_DRAWN_AT_ONCE // sum(sizes)))
        self._indices, self._batches = _Window(self._draw_from), _Window(self._read)
        self._data = data

    def reads_ahead(self) -> bool:
        return True

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        steps, batches = self._batches.take(step, min(most, self._capacity), self._ahead)
        feed = Stacked([_with_length(leaf, self._capacity) for leaf in jax.tree.leaves(batches)], self._capacity)
        return Chunk([Part(self._placement.put(feed), (self._form,), 0, steps)])

    def _read(self, step: int, count: int) -> Tree:
        parts, end = [], step + count
        while step < end:
            steps, indices = self._indices.take(step, end - step, self._drawn_at_once)
            parts.append(indices)
            step += steps
        return self._data._lux_read([np.concatenate(column) for column in zip(*parts, strict=True)])

    def _draw_from(self, step: int, count: int) -> list[np.ndarray]:
        with jax.set_mesh(None):  # every host draws for itself
            return jax.device_get(_draws(self._draw, self._key, np.arange(step, step + count, dtype=np.int32)))


@functools.partial(jax.jit, static_argnums=0)
def _draws(draw: Any, key: jax.Array, steps: jax.Array) -> list[jax.Array]:
    # Under `vmap`, some generators would give other numbers than they give to a single step.
    return jax.lax.map(lambda step: draw(seeds.for_data(key, step)), steps)
