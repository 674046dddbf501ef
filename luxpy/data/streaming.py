"""Helpers for *streamed* data, which stays on the host and goes to the device a few batches at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from luxpy.backend.host import aligned_zeros
from luxpy.core.samples import map_samples
from luxpy.core.trees import Tree
from luxpy.data.placement import Placement
from luxpy.data.protocol import Feed

# The limits on the streamed data of one compiled call.
BYTES_A_CALL = 2**22
_BATCHES_A_CALL = 128
# The host waits for the device after each call. So a GPU gets several large batches at once, up to a number of bytes.
_LEAST_ON_A_GPU = 8
_MOST_BYTES_ON_A_GPU = 2**28


def streamed_capacity(batch_bytes: int, placement: Placement, bytes_a_call: int = BYTES_A_CALL) -> int:
    """Return how many batches of `batch_bytes` bytes each are sent to the device together."""
    batch_bytes = max(1, batch_bytes)
    least = min(_LEAST_ON_A_GPU, _MOST_BYTES_ON_A_GPU // batch_bytes) if placement.is_gpu() else 1
    return min(_BATCHES_A_CALL, max(1, least, bytes_a_call // batch_bytes))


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


class ReadAhead:
    """A buffer that holds the arrays for a range of steps, and hands them out a few steps at a time.

    Each array that is not `Shared` has `rows` rows for each step.
    """

    def __init__(self, rows: int = 1) -> None:
        self._rows = rows
        self._steps = range(0)
        self._arrays: Tree = None

    def take(self, read: Callable[[int, int], Tree], step: int, most: int, ahead: int) -> tuple[int, Tree]:
        """Return a number of steps up to `most`, and the arrays for that many steps beginning at `step`.

        If `step` is not in the buffer, `read(step, count)` refills the buffer with at least `ahead` steps.
        """
        if step not in self._steps:
            self._steps = range(0)
            self._arrays = None  # free the old arrays before making the new arrays
            count = max(most, ahead)
            self._arrays = read(step, count)
            self._steps = range(step, step + count)
        steps = min(most, self._steps.stop - step)
        if steps == len(self._steps):
            return steps, self._arrays

        # The rows are copied, since a view would keep the whole buffer in memory while the device works on it.
        first_row = (step - self._steps.start) * self._rows
        length = steps * self._rows
        rows = slice(first_row, first_row + length)
        return steps, map_samples(lambda array: with_length(array[rows], length, copy=True), self._arrays)


def with_length(array: Any, length: int, *, copy: bool = False) -> Any:
    """Extend an array to `length` rows, since the compiled loop takes one shape. No step reads the extra rows."""
    if len(array) == length and not copy:
        return array
    if isinstance(array, jax.Array):
        return array[np.minimum(np.arange(length), len(array) - 1)]
    longer = aligned_zeros((length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer
