"""Training on batches that come from Python: a list, a generator, or another library's data loader.

The data is read as in `for epoch in ...: for batch in data: ...`. So `iter(data)` is called once for each epoch, which
is also called a *pass*. Each pass is read to its end, and `len(data)` is used only for the progress bar.

Batches are read ahead of their steps, but never past an evaluation or the last step. Only a plain list is read ahead
past the end of an epoch.
"""

import collections
import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.backend.host import aligned_zeros
from luxpy.core.errors import ArgumentError, warn
from luxpy.core.trees import Tree
from luxpy.data.placement import Placement
from luxpy.training.compiling import Form, flatten
from luxpy.training.fit.batches import no_batches, read
from luxpy.training.fit.bookmarks import Bookmark, bookmark_of
from luxpy.training.fit.feeds import MAX_STEPS, Stacked
from luxpy.training.fit.sources import STREAMED_BYTES_A_CALL, Chunk, Part, Source, streamed_capacity
from luxpy.training.history import History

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

    def __init__(self, form: Form) -> None:
        self.form = form
        self.batch_bytes = form.nbytes
        self.height = streamed_capacity(self.batch_bytes)
        self.batches: list[list[Any]] = []

    def feed(self) -> Stacked:
        """Return the batches as one feed. NumPy arrays stay on the host."""
        leaves_across_batches = zip(*self.batches, strict=True)
        return Stacked([_stack(leaves, self.height) for leaves in leaves_across_batches], self.height)


class FromIterable(Source):
    """The source for an iterable. Batches of the same form are stacked and sent to the device together.

    `counts_epochs` tells whether `fit` got `epochs` and not `steps`, and `is_saved` whether it got a checkpoint.
    """

    def __init__(self, data: Any, placement: Placement, *, counts_epochs: bool, is_saved: bool) -> None:
        self._data = data
        self._placement = placement
        self._counts_epochs = counts_epochs
        self.has_epochs = counts_epochs or not isinstance(data, Iterator)
        self._pass: Iterator[Tree] | None = None  # the open pass, or None between two passes
        self._has_read = False  # whether any pass has given a batch
        self._pass_has_read = False  # whether the open pass has given a batch
        # The first step and the batches of the last two chunks, for the attribute `batches` of an error.
        self._recent: collections.deque[tuple[int, list[Tree]]] = collections.deque(maxlen=2)
        self._last_idle = time.perf_counter()
        self._is_list = type(data) is list  # `iter` of a list has no side effects, so a chunk may span several epochs
        self._bookmark = bookmark_of(data) if is_saved and isinstance(data, Iterator) else Bookmark()

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        chunk = Chunk()
        self._recent.append((step, chunk.batches))
        stacks: dict[Form, _Stack] = {}
        order: list[_Stack] = []  # the stack of each batch, in the order of the steps
        most = min(most, MAX_STEPS)
        most_epochs = most_epochs if self._is_list else 1
        bytes_left = 2 * STREAMED_BYTES_A_CALL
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
                    stack = stacks[form] = _Stack(form)
                stack.batches.append(leaves)
                order.append(stack)
                bytes_left -= stack.batch_bytes
                if bytes_left <= 0 or len(stack.batches) == stack.height or time.perf_counter() > deadline:
                    break
        except BaseException as error:  # the trainer raises it after the steps on the batches that were read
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
        if self._pass is None:
            self._pass = read(self._data)
            self._pass_has_read = False
        batch = next(self._pass, _END)
        if batch is not _END:
            self._has_read = self._pass_has_read = True
            self._bookmark.step = step + 1
        elif self._pass_has_read:
            self._pass = None
        elif self._has_read or isinstance(self._data, Iterator):
            raise ArgumentError(
                f"expects data for all the `epochs` or `steps` asked for, but it ran out after {step} steps of the "
                "run. An iterator can be read only once. To train for several epochs, pass a list or a DataLoader."
            )
        else:
            raise no_batches("data")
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

    def catch_up(self, history: History, given_step: int) -> None:
        saved_step = history._last_step
        # If the run passed in is the saved run, this call starts a new pass, as any new call of `fit` does. The
        # exception is a training by `steps` on data with a length, which continues in the middle of the saved pass.
        starts_new_pass = self._counts_epochs or not isinstance(self._data, Sized)
        if starts_new_pass and given_step == saved_step and given_step > history._epoch_start(given_step):
            history._add_epoch_ends([given_step])

        step = self._step_of_next_batch(history, given_step, saved_step)
        if step > saved_step:
            warn(
                f"fit resumes at step {saved_step}, but this iterator was already read up to step {step}, so the "
                "batches in between are skipped. Pass a new iterator that starts from the same batch as the original."
            )
        if self._bookmark.step is not None and step > max(given_step, history._epoch_start(step)):
            # The iterator is in the middle of a pass. Call only `next` on it, since `iter` might reset it.
            remaining = map(next, itertools.repeat(self._data))
            self._pass = read(remaining)
            self._pass_has_read = True

        # The earlier passes are read again, and not only counted, since a loader may reshuffle at each `iter`.
        history._forget_epoch_ends_after(step)
        while step < saved_step:
            if self._next(step) is _END:
                history._add_epoch_ends([step])
            else:
                step += 1

    def _step_of_next_batch(self, history: History, given_step: int, saved_step: int) -> int:
        """Return the step that the data's next batch belongs to, before anything is read in this call."""
        if isinstance(self._data, Iterator):
            return given_step if self._bookmark.step is None else self._bookmark.step
        # A sequence gives the same batches in every pass, so its completed passes need not be read again.
        return history._epoch_start(saved_step if isinstance(self._data, Sequence) else given_step)

    def expected_epoch(self) -> int | None:
        with contextlib.suppress(Exception):
            return len(self._data)
        return None

    def unused(self, step: int) -> Sequence[Tree]:
        unused = []
        for first_step, batches in self._recent:
            trained_on = max(0, step - first_step)
            unused.extend(batches[trained_on:])
        return unused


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
