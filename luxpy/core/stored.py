"""Arrays that stay in their file, such as those of h5py and Zarr or a memory map, and reading some of their rows."""

import contextlib
import functools
import itertools
import math
import mmap
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from luxpy.backend.host import aligned_zeros
from luxpy.core.errors import DTypeError, RangeError, ShapeError
from luxpy.core.inputs import as_host_array, as_host_tree, is_number_list, is_stored, reading
from luxpy.core.samples import is_shared
from luxpy.core.trees import Tree

PIECE_BYTES = 2**24  # the most that one request asks a file for, unless a single row is larger
_WINDOW_BYTES = 2**26  # the most that is read ahead
_INDICES_A_REQUEST = 256  # the time that HDF5 takes grows with the square of this number
_LARGEST_PAGE = 2**21
_MAPPED_BYTES = 2**26  # of a memory map, before its pages are given back


class Stored:
    """An array of which only the rows that are asked for are read. To JAX it is a leaf.

    The rows are checked and converted as an array in memory is. The source needs to take only slices of its first axis.

    Attributes:
        chunk_rows: How many neighbouring rows the file keeps together, so that reading one costs as much as all.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        with reading(source):
            self.shape = tuple(map(int, source.shape))
            chunks = getattr(source, "chunks", None)
        has_chunks = isinstance(chunks, tuple | list) and chunks and isinstance(chunks[0], numbers.Integral)
        self.chunk_rows = max(1, min(int(chunks[0]), len(self))) if has_chunks and chunks else 1
        # A source may give another dtype than it declares, as netCDF does when it unpacks integers.
        first = self._slice(0, min(1, len(self)))
        self.dtype = as_host_array(first[:0]).dtype
        self.ndim, self.row_bytes = len(self.shape), max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        self.nbytes = len(self) * self.row_bytes

    def __len__(self) -> int:
        return self.shape[0]

    def whole(self) -> np.ndarray:
        """Return all the rows."""
        return self.between(0, len(self))

    def between(self, start: int, stop: int) -> np.ndarray:
        """Return the rows from `start` up to `stop`."""
        result, longest = np.empty((stop - start, *self.shape[1:]), self.dtype), self._longest(len(self))
        edges = [start, *range(start - start % longest + longest, stop, longest), stop]
        for first, end in itertools.pairwise(edges):
            block = self._slice(first, end)
            result[first - start : end - start] = self._checked(block)
            _release(block)
        return result

    def take(self, rows: np.ndarray, columns: np.ndarray | None = None, *, batch_size: int) -> np.ndarray:
        """Return rows, which may come in any order and more than once. Each is read once, in the order of the file.

        Args:
            rows: `(count,)`.
            columns: `(count, points)`, to keep only these entries of each row's first axis.
            batch_size: The source is asked for no more rows at a time than this, or than a chunk has.
        """
        shape = (len(rows), *self.shape[1:]) if columns is None else (*columns.shape, *self.shape[2:])
        result = aligned_zeros(shape, self.dtype)
        order = np.argsort(rows, kind="stable")
        in_order = rows[order]
        is_new = np.append(True, in_order[1:] != in_order[:-1])
        wanted, starts = in_order[is_new], [*np.flatnonzero(is_new).tolist(), len(rows)]
        for first, end, is_slice in self._requests(wanted, batch_size):
            span = slice(starts[first], starts[end])
            if is_slice:
                block, within = (
                    self._slice(int(wanted[first]), int(wanted[end - 1]) + 1),
                    in_order[span] - wanted[first],
                )
            else:
                block, within = self._scattered(wanted[first:end]), np.searchsorted(wanted[first:end], in_order[span])
            if columns is not None:
                values = block[within[:, None], columns[order[span]]]
            else:
                values = block if len(within) == len(block) == end - first else block[within]
            result[order[span]] = self._checked(values)
            _release(block)
        return result

    def _requests(self, wanted: np.ndarray, batch_size: int) -> Iterator[tuple[int, int, bool]]:
        """Cut increasing rows into groups. Yield where each starts and ends, and whether to read it as one slice."""
        is_mapped = isinstance(self._source, np.ndarray)
        if is_mapped:  # a slice of it costs nothing, and then each row brings in the pages that it lies on
            stride = abs(self._source.strides[0])
            brought_in = np.cumsum(np.minimum(np.diff(wanted, prepend=wanted[0]) * stride, stride + _LARGEST_PAGE))
            breaks = np.diff(brought_in // _MAPPED_BYTES) > 0
        else:
            is_apart = (np.diff(wanted) > 1) & (np.diff(wanted // self.chunk_rows) > 0)
            breaks = is_apart | (np.diff(wanted // self._longest(batch_size)) > 0)
        starts = [0, *(np.flatnonzero(breaks) + 1).tolist()]
        as_slices = is_mapped or 2 * len(starts) <= len(wanted)
        if not as_slices:
            starts = list(range(0, len(wanted), min(_INDICES_A_REQUEST, self._longest(batch_size))))
        for first, end in itertools.pairwise([*starts, len(wanted)]):
            yield first, end, as_slices or end == first + 1

    def _longest(self, asked: int) -> int:
        """Return the most rows for one request: whole chunks, if those are small enough."""
        rows = max(1, min(max(asked, self.chunk_rows), PIECE_BYTES // self.row_bytes))
        return rows - rows % self.chunk_rows or rows

    def _slice(self, start: int, stop: int) -> np.ndarray:
        with reading(self._source):
            return self._shaped(self._source[start:stop], stop - start)

    def _scattered(self, rows: np.ndarray) -> np.ndarray:
        with reading(self._source):
            if self._takes_indices:
                return self._shaped(self._source[rows], len(rows))
            parts = [self._shaped(self._source[row : row + 1], 1) for row in rows.tolist()]
        has_masks = any(isinstance(part, np.ma.MaskedArray) for part in parts)
        return np.ma.concatenate(parts) if has_masks else np.concatenate(parts)

    @functools.cached_property
    def _takes_indices(self) -> bool:
        """Tell whether the source takes an array of increasing indices, which is faster than a slice for each."""
        try:
            self._shaped(self._source[np.array([0, len(self) - 1])], 2)
        except Exception:  # a class that takes only slices may raise anything
            return False
        return True

    def _shaped(self, values: Any, rows: int) -> np.ndarray:
        block = np.asanyarray(values)
        if block.shape != (rows, *self.shape[1:]):
            raise ShapeError(
                f"expects shape {(rows, *self.shape[1:])} for {rows} rows of a {type(self._source).__name__} of shape "
                f"{self.shape}, but got {block.shape}. Check its `__getitem__`, and do not resize it while in use."
            )
        return block

    def _checked(self, values: np.ndarray) -> np.ndarray:
        is_ready = type(values) is np.ndarray and values.dtype == self.dtype and self.dtype.kind == "f"
        array = values if is_ready else as_host_array(values)
        if array.dtype != self.dtype:
            raise DTypeError(
                f"expects one dtype from a {type(self._source).__name__}, but got {self.dtype} and then {array.dtype}. "
                "Convert the rows in its `__getitem__`."
            )
        return array


def _release(view: np.ndarray) -> None:
    """Take the pages of a memory map that were just read out of this process. The system's file cache keeps them."""
    owner: Any = view
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    # The changes to a map of mode "c" are in those pages alone. Windows has no such call.
    is_shared_map = isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap) and owner.mode != "c"
    if not (is_shared_map and view.size and hasattr(mmap, "MADV_DONTNEED")):
        return
    origin = np.frombuffer(owner.base, np.uint8).ctypes.data
    low, high = (address - origin for address in np.lib.array_utils.byte_bounds(view))
    start = max(0, low - low % mmap.PAGESIZE - _LARGEST_PAGE)  # a read also maps the pages around it
    with contextlib.suppress(OSError):  # pages that are locked in memory stay there
        owner.base.madvise(mmap.MADV_DONTNEED, start, high + _LARGEST_PAGE - start)


def as_stored(value: Any) -> Any:
    """Return an array that is in a file as a `Stored`, and anything else as it is."""
    if not is_stored(value):
        return value
    with reading(value):
        has_rows = bool(value.shape) and 0 not in value.shape
    return Stored(value) if has_rows else as_host_array(value)


def as_stored_tree(tree: Tree) -> Tree:
    """Do what `as_host_tree` does, but leave in their files the arrays that are not `Shared`."""
    return as_host_tree(jax.tree.map(as_stored, tree, is_leaf=lambda node: is_shared(node) or is_number_list(node)))


def stored_in(tree: Tree) -> list[Stored]:
    """Return the arrays of a tree that are in files."""
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Stored)]


def in_memory(tree: Tree) -> Tree:
    """Read the whole of each array of a tree that is in a file."""
    return jax.tree.map(lambda leaf: leaf.whole() if isinstance(leaf, Stored) else leaf, tree)


def take(array: Any, rows: np.ndarray, columns: np.ndarray | None = None, *, batch_size: int) -> Any:
    """Do what `Stored.take` does, for an array in a file or in memory."""
    if isinstance(array, Stored):
        return array.take(rows, columns, batch_size=batch_size)
    return array[rows] if columns is None else array[rows[:, None], columns]


def rows_to_read_ahead(tree: Tree, *, shuffled: bool) -> int:
    """Return how many rows of a tree's arrays to read together, so that each chunk of a file serves several of them."""
    arrays = stored_in(tree)
    if not arrays:
        return 0
    count, leaves = len(arrays[0]), jax.tree.leaves(tree, is_leaf=is_shared)
    window = _WINDOW_BYTES * count // max(1, sum(leaf.nbytes for leaf in leaves if not is_shared(leaf)))
    chunk_rows = max(array.chunk_rows for array in arrays)
    if not shuffled:
        return min(window, chunk_rows)
    # A long read keeps the steps waiting, so it must at least halve the number of chunks that are read.
    return min(window, count) if chunk_rows > 1 and window * chunk_rows >= 2 * count else 0


class Cursor:
    """Reads slices in the order of the rows. It keeps the last chunks, so that each is decompressed once."""

    def __init__(self, array: Any) -> None:
        self._array, self._ahead = array, max(1, rows_to_read_ahead(array, shuffled=False))
        self._start, self._rows = 0, np.empty(0)
        self.ndim: int = array.ndim

    def __getitem__(self, window: tuple[slice, ...]) -> Any:
        if not isinstance(self._array, Stored):
            return self._array[window]
        start, stop, _ = window[0].indices(len(self._array))
        if start < self._start or stop > self._start + len(self._rows):
            self._rows = np.empty(0)  # the old rows are freed first
            end = min(stop + -stop % self._ahead, len(self._array))
            self._start, self._rows = start, self._array.between(start, end)
        return self._rows[start - self._start : stop - self._start, *window[1:]]


def pieces(array: Any, entries: int = 2**19) -> Iterator[tuple[int, Any]]:
    """Yield the first row and the values of each piece of an array. Where it is cut depends on its shape alone."""
    cursor, length = Cursor(array), max(1, entries // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), length):
        yield start, cursor[(slice(start, start + length),)]


@contextlib.contextmanager
def counted_from(start: int) -> Iterator[None]:
    """Say where a piece starts, in an error that names a position within it."""
    try:
        yield
    except RangeError as error:
        if start:
            error.args = (f"{error} That position is counted from row {start}.",)
        raise
