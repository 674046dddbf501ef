"""Training on batches that come from Python: a list, a generator, or another library's data loader.

The data is read as in `for epoch in ...: for batch in data: ...`. So `iter(data)` is called once for each epoch, which
is also called a *pass*. Each pass is read to its end, and `len(data)` is used only for the progress bar.

Batches are read ahead of their steps, but never past an evaluation or the last step. Only a plain list is read ahead
past the end of an epoch.
"""

import bisect
import collections
import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.forms import Form, flatten
from luxpy.backend.host import aligned_zeros
from luxpy.core.errors import ArgumentError, CheckpointError, ShapeError
from luxpy.core.trees import Tree
from luxpy.data import bookmarks
from luxpy.data.batch import as_batch, kept
from luxpy.data.checksums import checksum
from luxpy.data.placement import Placement
from luxpy.data.protocol import MAX_STEPS, Chunk, Description, Part, Source
from luxpy.data.streaming import BYTES_A_CALL, Stacked, streamed_capacity

# NumPy arrays of these dtypes need no check and no conversion.
_READY = frozenset(map(np.dtype, ["float32", "float64", "int32", "uint8", "bool"]))
_END = object()  # marks the end of a pass

# The time spent reading one chunk is limited. The device is idle during the first read after an evaluation or an epoch,
# so that read is short. But each chunk also has a fixed cost, so later reads grow: they may take a share of the time
# since the device was last idle, up to a maximum.
_SECONDS_A_READ = 0.01
_MOST_SECONDS_A_READ = 0.1
_SHARE_A_READ = 1 / 6


class _Stack:
    """The batches of one form in a chunk.

    They are stacked into arrays with `height` rows. The height depends only on the form and not on the number of
    batches, so that each form needs only one compiled loop.
    """

    def __init__(self, form: Form, placement: Placement) -> None:
        self.form = form
        self.batch_bytes = form.nbytes
        self.height = streamed_capacity(self.batch_bytes, placement)
        self.batches: list[list[Any]] = []

    def feed(self) -> Stacked:
        """Return the batches as one feed. NumPy arrays stay on the host."""
        leaves_across_batches = zip(*self.batches, strict=True)
        return Stacked([_stack(leaves, self.height) for leaves in leaves_across_batches], self.height)


class IterableSource(Source):
    """The source for an iterable. Batches of the same form are stacked and sent to the device together.

    `counts_epochs` tells whether `fit` got `epochs` and not `steps`.
    """

    def __init__(self, data: Any, placement: Placement, *, counts_epochs: bool = False) -> None:
        self._data = data
        self._placement = placement
        self._counts_epochs = counts_epochs
        self.has_epochs = counts_epochs or not isinstance(data, Iterator)
        self.can_look_ahead = isinstance(data, list | Iterator)
        self._kept: list[Tree] | None = None  # the batches of an iterator that is the validation data
        self._peeked: list[Tree] = []  # the first batch, if `describe` has read it
        self._pass: Iterator[Tree] | None = None  # the open pass, or None between two passes
        self._has_read = False  # whether any pass has given a batch
        self._pass_has_read = False  # whether the open pass has given a batch
        # The first step and the batches of the last two chunks, for the attribute `batches` of an error.
        self._recent: collections.deque[tuple[int, list[Tree]]] = collections.deque(maxlen=2)
        self._last_idle = time.perf_counter()
        self._is_list = type(data) is list  # `iter` of a list has no side effects, so a chunk may span several epochs
        self._bookmark = bookmarks.bookmark_of(data)
        self._checkpoint = ""
        self._bookmarked_step: int | None = None  # the step of the next batch, if this training has read the iterator

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        chunk = Chunk()
        self._recent.append((step, chunk.batches))
        stacks: dict[Form, _Stack] = {}
        order: list[_Stack] = []  # the stack of each batch, in the order of the steps
        most = min(most, MAX_STEPS)
        most_epochs = most_epochs if self._is_list else 1
        bytes_read = 0
        # Several hosts must all read the same number of batches, so their clocks cannot decide it.
        deadline = self._deadline() if self._placement.is_one_host() else math.inf
        try:
            while len(order) < most and len(chunk.epoch_ends) < most_epochs:
                batch = self._next(step + len(order))
                if batch is _END:
                    chunk.epoch_ends.append(len(order))
                    continue
                chunk.batches.append(batch)
                leaves, form = flatten(batch)
                stack = stacks.get(form)
                if stack is None:
                    stack = stacks[form] = _Stack(form, self._placement)
                stack.batches.append(leaves)
                order.append(stack)
                bytes_read += stack.batch_bytes
                is_large = bytes_read >= max(2 * BYTES_A_CALL, stack.height * stack.batch_bytes)
                if is_large or len(stack.batches) == stack.height or time.perf_counter() > deadline:
                    break
        except BaseException as error:  # `fit` raises it after the steps on the batches that were read
            chunk.error = error
        chunk.parts = self._parts(order)
        return chunk

    def _deadline(self) -> float:
        """Return the time at which to stop reading batches for this chunk."""
        now = time.perf_counter()
        seconds = min(_SHARE_A_READ * (now - self._last_idle), _MOST_SECONDS_A_READ)
        return now + max(_SECONDS_A_READ, seconds)

    def note_idle_device(self) -> None:
        self._last_idle = time.perf_counter()

    def reads_ahead(self) -> bool:
        return self._is_list or self._pass is not None

    def _next(self, step: int) -> Tree:
        """Return the batch for `step`, or `_END` once at the end of each pass."""
        if self._peeked:
            return self._peeked.pop()
        if self._pass is None:
            self._pass = _read(self._data)
            self._pass_has_read = False
        batch = next(self._pass, _END)
        if batch is not _END:
            self._has_read = self._pass_has_read = True
            self._bookmark.read += 1
        elif self._pass_has_read:
            self._pass = None
        elif self._has_read or isinstance(self._data, Iterator):
            raise ArgumentError(
                f"expects data for all the `epochs` or `steps` asked for, but it ran out after {step} steps of the "
                "run. An iterator can be read only once. To train for several epochs, pass a list or a DataLoader."
            )
        else:
            raise ShapeError("expects at least one batch in `data`, but got none. Pass an iterable that is not empty.")
        return batch

    def _parts(self, order: list[_Stack]) -> list[Part]:
        """Send the stacks to the device, and return one part for each group of consecutive batches of the same form."""
        used = dict.fromkeys(order, 0)
        feeds = {stack: self._placement.put(stack.feed()) for stack in used}
        parts = []
        for stack, group in itertools.groupby(order):
            start = used[stack]
            used[stack] += len(list(group))
            parts.append(Part(feeds[stack], (stack.form,), start, used[stack]))
        return parts

    def validation_batches(self, run: Tree) -> Iterable[Tree]:
        if not isinstance(self._data, Iterator):
            return _read(self._data)
        if self._kept is None:
            self._kept = kept(list(_read(self._data)), self._placement)
        return self._kept

    def describe(self, run: Any) -> Description:
        """Describe all the batches if they are in memory, and otherwise the first batch, which is kept for its step."""
        if self._bookmarked_step is not None:
            return self._bookmark.descriptions[self._checkpoint]
        in_memory = self._data if self._is_list else self._kept
        if in_memory:
            name = "all batches"
            first = as_batch(in_memory[0])
            total = checksum([checksum(as_batch(batch)) for batch in in_memory])
        else:
            # The data may continue from call to call, so only the first batches for the same step can be compared.
            name = f"batch for step {run.step}"
            first = self._next(int(run.step))
            self._peeked.append(first)
            total = checksum(first)
        _, form = flatten(first)
        description = Description(form, {"kind": "iterable", f"shapes of {name}": form.shapes}, {name: total})
        self._bookmark.descriptions[self._checkpoint] = description
        return description

    def bind(self, checkpoint: str, step: int, *, resumes: bool) -> None:
        if not isinstance(self._data, Iterator):
            return
        bookmark = self._bookmark
        bookmarks.keep(self._data, bookmark)
        self._checkpoint = checkpoint
        if resumes and checkpoint in bookmark.descriptions:
            self._bookmarked_step = bookmark.offsets[checkpoint] + bookmark.read
        else:
            bookmark.offsets[checkpoint] = step - bookmark.read

    def catch_up(self, epoch_starts: list[int], given_step: int, saved_step: int, *, may_skip: bool) -> list[int]:
        starts = list(epoch_starts)

        def epoch_start(step: int) -> int:
            return starts[bisect.bisect_right(starts, step) - 1]

        # If the run passed in is the saved run, this call starts a new pass, as any new call of `fit` does. The
        # exception is a training by `steps` on data with a length, which continues in the middle of the saved pass.
        starts_new_pass = self._counts_epochs or not isinstance(self._data, Sized)
        if starts_new_pass and given_step == saved_step and given_step > epoch_start(given_step):
            starts.append(given_step)

        if self._bookmarked_step is not None:
            step = self._bookmarked_step
            if step > max(given_step, epoch_start(step)):
                # The iterator is in the middle of a pass. Call only `next` on it, since `iter` might reset it.
                self._pass = _read(map(next, itertools.repeat(self._data)))
                self._pass_has_read = True
        elif isinstance(self._data, Iterator):
            step = given_step
        else:  # A sequence gives the same batches in every pass, so its completed passes need not be read again.
            step = epoch_start(saved_step if isinstance(self._data, Sequence) else given_step)

        if step > saved_step:
            if not may_skip:
                raise CheckpointError(
                    f"expects an iterator that can give the batch for step {saved_step}, where the checkpoint ends, "
                    f"but this one was already read up to step {step}. Pass a new iterator that starts from the same "
                    'batch as the original, or pass `resume="anyway"` to skip the batches in between.'
                )
            self._bookmark.offsets[self._checkpoint] -= step - saved_step

        # The earlier passes are read again, and not only counted, since a loader may reshuffle at each `iter`.
        del starts[bisect.bisect_right(starts, step) :]
        while step < saved_step:
            if self._next(step) is _END:
                starts.append(step)
            else:
                step += 1
        return starts

    def expected_epoch(self) -> int | None:
        with contextlib.suppress(Exception):
            return len(self._data)
        return None

    def unused(self, step: int) -> Sequence[Tree]:
        unused = list(self._peeked)
        for first_step, batches in self._recent:
            trained_on = max(0, step - first_step)
            unused.extend(batches[trained_on:])
        return unused


def _read(batches: Iterable[Any]) -> Iterator[Tree]:
    """Yield the batches of one pass over an iterable. NumPy arrays are copied, since a loader may reuse its buffers."""
    for batch in batches:
        leaves, structure = jax.tree.flatten(batch)
        if not all(type(leaf) is np.ndarray and leaf.dtype in _READY for leaf in leaves):
            leaves, structure = jax.tree.flatten(as_batch(batch))
        copies = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        yield jax.tree.unflatten(structure, copies)


def _stack(leaves: tuple[Any, ...], height: int) -> Any:
    """Stack arrays of one shape into an array with `height` rows. No step reads the extra rows."""
    if isinstance(leaves[0], jax.Array):
        filler = leaves[-1:] * (height - len(leaves))
        return _stack_on_device(leaves + filler)
    like = jax.typeof(leaves[0])
    # On a CPU, JAX uses aligned memory without copying it, so the unused rows cost nothing.
    stack = aligned_zeros((height, *like.shape), like.dtype)
    stack[: len(leaves)] = leaves
    return stack


_stack_on_device = jax.jit(jnp.stack)
