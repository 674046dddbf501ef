"""Cutting arrays into batches."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from luxpy.core.checks.settings import check_flag, check_size
from luxpy.core.errors import ArgumentError, ShapeError, StructureError, naming
from luxpy.core.inputs import as_host_array, as_host_tree, is_number_list
from luxpy.core.samples import is_shared, map_samples, unshare
from luxpy.core.stored import as_stored_tree, in_memory, rows_to_read_ahead, stored_in, take
from luxpy.core.trees import Tree, describe, dotted

_INDICES_SHUFFLED_AT_ONCE = 2**15
_MANY_SAMPLES = 2**20


class DataLoader:
    """Cuts arrays along their first axis into batches of the same structure.

    Iterated by hand, it gives one epoch, and the next one on the next pass. `fit` takes the same batches in the same
    order, but picks them by `run.step` alone, and cuts them on the device.

    Args:
        arrays: An array, or a tuple or dict of them, nested in any way. Each batch gets a `Shared` one whole.
            An array in a file (HDF5, Zarr, a memory map, or anything with `shape`, `dtype` and `__getitem__`) is read
            as its batches are needed, so the file must stay open.
        batch_size: By default all the samples.
        shuffle: Draw a new order for each epoch.
        drop_last: Leave out a last batch that is smaller than the others.
        seed: Decides the orders.
        stream: For `fit`: True keeps the data on the host and sends it ahead a few batches at a time, and False puts
            it all on the device. By default it is streamed if it is too large, or in files. False reads files now.

    Examples:
        >>> loader = lux.DataLoader((np.ones((10, 3)), np.ones(10)), batch_size=4)
        >>> [x.shape for x, target in loader]
        [(4, 3), (4, 3), (2, 3)]
    """

    @naming("DataLoader")
    def __init__(
        self,
        arrays: Tree,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        stream: bool | None = None,
    ) -> None:
        if isinstance(arrays, list) and arrays and not is_number_list(arrays):
            raise StructureError(
                f"expects a tuple of arrays, but got {describe(arrays)}, which could be several arrays or the "
                "samples of one. Write (x, target), or stack the samples with np.stack."
            )
        arrays = as_stored_tree(_as_tree(arrays))
        self._arrays = jax.tree.map(_stacked, arrays, is_leaf=lambda node: isinstance(node, list))
        self._samples = _sample_count(self._arrays)
        size = self._samples if batch_size is None else check_size("batch_size", batch_size)
        if check_flag("drop_last", drop_last) and size > self._samples:
            raise ArgumentError(
                f"expects at least one whole batch with `drop_last`, but got {self._samples} samples for a "
                f"`batch_size` of {size}. Lower it."
            )
        self.batch_size = min(size, self._samples)
        self._short_size = 0 if drop_last else self._samples % self.batch_size
        self._shuffle = check_flag("shuffle", shuffle)
        self._seed = check_size("seed", seed, least=0)
        self._stream = None if stream is None else check_flag("stream", stream)
        if self._stream is False:
            self._arrays = in_memory(self._arrays)
        elif stored_in(self._arrays):
            self._stream = True
        self._passes = 0
        self._orders: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        return self._samples // self.batch_size + bool(self._short_size)

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        return map(unshare, self._epoch(self._passes - 1))

    def __repr__(self) -> str:
        return f"DataLoader({self._samples} samples, {len(self)} batches of up to {self.batch_size})"

    def _lux_settings(self) -> str:
        """Return all that decides which samples a step gets."""
        return str([self._samples, self.batch_size, len(self), self._seed if self._shuffle else None])

    def _epoch(self, epoch: int | None) -> Iterator[Tree]:
        """Yield an epoch's batches, or for None the batches in the data's own order."""
        if stored_in(self._arrays):
            yield from self._epoch_from_files(epoch)
            return
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            rows: Any = slice(start, start + self.batch_size)
            if self._shuffle and epoch is not None:
                rows = self._rows(epoch * len(self) + start // self.batch_size, 1)[0, : self._samples - start]
            yield map_samples(lambda array, rows=rows: array[rows], self._arrays)  # type: ignore[misc]

    def _epoch_from_files(self, epoch: int | None) -> Iterator[Tree]:
        size, together = self.batch_size, self._batches_ahead(self._shuffle and epoch is not None)
        for first in range(0, len(self), together):
            start, count = first * size, min(together, len(self) - first)
            rows = (
                np.arange(start, start + count * size)
                if epoch is None
                else self._rows(epoch * len(self) + first, count)
            )
            window = self._read(self._arrays, rows.ravel()[: self._samples - start])
            for offset in range(0, count * size, size):
                # A batch is copied, or it would keep all the others alive.
                batch = map_samples(operator.itemgetter(slice(offset, offset + size)), window)
                batch = map_samples(operator.methodcaller("copy"), batch) if count > 1 else batch
                yield batch
            del window

    def _batches_ahead(self, shuffled: bool) -> int:
        """Return how many batches to read from the files together."""
        return max(1, rows_to_read_ahead(self._arrays, shuffled=shuffled) // self.batch_size)

    @naming("DataLoader")
    def _read(self, arrays: Tree, rows: np.ndarray) -> Tree:
        """Return some rows of this loader's arrays, one after another."""
        return map_samples(lambda array: take(array, rows.ravel(), batch_size=self.batch_size), arrays)

    def _rows(self, step: int, count: int) -> np.ndarray:
        """Return the rows of `count` batches from `step` on. A short batch is filled up by repeating its last row."""
        epochs, batches = np.divmod(np.arange(step, step + count), len(self))
        places = np.minimum(batches[:, None] * self.batch_size + np.arange(self.batch_size), self._samples - 1)
        if not self._shuffle:
            return places
        # Short epochs are shuffled many at a time, as starting a generator for each would take longer than the steps.
        together = max(1, _INDICES_SHUFFLED_AT_ONCE // self._samples)
        groups, within = np.divmod(epochs, together)
        for group in range(groups[0], groups[-1] + 1):
            if self._orders is None or self._orders[0] != group:
                self._orders = None  # the old order is freed first
                self._orders = group, _shuffled(self._samples, together, [self._seed, group])
            chosen = groups == group
            places[chosen] = self._orders[1][within[chosen, None], places[chosen]]
        return places


def _shuffled(samples: int, epochs: int, seed: list[int]) -> np.ndarray:
    """Return an order for each of some epochs. It does not depend on the dtype, which is narrow if memory matters."""
    dtype = np.uint32 if _MANY_SAMPLES < samples < 2**32 else np.int64
    orders = np.arange(samples, dtype=dtype)[None]
    orders = orders.repeat(epochs, axis=0) if epochs > 1 else orders
    return np.random.default_rng(seed).permuted(orders, axis=1, out=orders)


def as_batch(data: Any) -> Tree:
    """Return one batch as a tree of arrays."""
    return as_host_tree(_as_tree(data))


def _as_tree(data: Any) -> Tree:
    """JAX cannot see into a mapping such as an open .npz or HDF5 file."""
    return dict(data) if isinstance(data, Mapping) and not is_pytree(data) else data


def is_pytree(value: Any) -> bool:
    """Tell whether JAX can see into a value."""
    return jax.tree_util.is_tree_node(type(value))


def _stacked(node: Any) -> Any:
    return as_host_array(in_memory(node)) if isinstance(node, list) else node


def _sample_count(arrays: Tree) -> int:
    nodes = jax.tree.leaves_with_path(arrays, is_leaf=is_shared)
    shapes: dict[str, tuple[int, ...]] = {
        dotted(path): getattr(node, "shape", ()) for path, node in nodes if not is_shared(node)
    }
    if strange := [node for _, node in nodes if hasattr(node, "keys")]:
        raise StructureError(
            f"expects arrays, but got {describe(strange[0])}. Pass the arrays in it, as in `(group['x'], group['y'])`."
        )
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or () in lengths:
        found = ", ".join(f"{shape} at [{name}]" if name else str(shape) for name, shape in shapes.items())
        raise ShapeError(
            f"expects arrays with one length on their first axis, but got {found or 'none'}. Put the samples first "
            "in each, and mark what every batch needs whole, such as query points, with lux.Shared."
        )
    if lengths == {(0,)}:
        raise ShapeError("expects at least one sample, but got arrays of length 0. Check how they were cut.")
    return next(iter(shapes.values()))[0]
