"""Training on batches that come from Python: a list, a generator, or another library's loader.

It is read as by `for epoch in ...: for batch in data: ...`. So it is opened once an epoch and read to its end, and its
`len` decides nothing. Batches are read ahead, but never past the end of an epoch, an evaluation or the last step.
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
from luxpy.training.compiling import Form, flatten
from luxpy.training.fit.batches import no_batches, read
from luxpy.training.fit.bookmarks import Bookmark, bookmark_of
from luxpy.training.fit.feeds import MAX_STEPS, Stacked
from luxpy.training.fit.sources import STREAMED_BYTES_A_CALL, Chunk, Part, Source, streamed_capacity
from luxpy.training.history import History
from luxpy.training.placement import Placement

_END = object()
# The device is idle during the first read after an evaluation or an epoch, so a slow loader starts with small chunks.
# Each chunk has a fixed cost too, so later ones may take a share of the time since then.
_SECONDS_A_READ = 0.01
_MOST_SECONDS_A_READ = 0.1
_SHARE_A_READ = 1 / 6


class _Stack:
    """The batches of one form in a chunk. Its height depends on the form alone, so one loop serves any number."""

    def __init__(self, form: Form) -> None:
        self.form, self.batch_bytes = form, form.nbytes
        self.height = streamed_capacity(self.batch_bytes)
        self.batches: list[list[Any]] = []

    def feed(self) -> Stacked:
        """Return the batches as one feed, on the host."""
        return Stacked([_stack(leaves, self.height) for leaves in zip(*self.batches, strict=True)], self.height)


class FromIterable(Source):
    """Batches from Python. Those of one form are stacked, and sent to the device together."""

    def __init__(self, data: Any, placement: Placement, *, counts_epochs: bool, is_saved: bool) -> None:
        self._data, self._placement = data, placement
        self.has_epochs = counts_epochs or not isinstance(data, Iterator)
        self._pass: Iterator[Tree] | None = None
        self._has_read, self._pass_has_read = False, False
        self._recent: collections.deque[tuple[int, list[Tree]]] = collections.deque(maxlen=2)
        self._counts_epochs, self._last_idle = counts_epochs, time.perf_counter()
        self._is_list = type(data) is list  # opening it has no effects, so its epochs may run into each other
        self._bookmark = bookmark_of(data) if is_saved and isinstance(data, Iterator) else Bookmark()

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        chunk = Chunk()
        self._recent.append((step, chunk.batches))
        stacks: dict[Form, _Stack] = {}
        order: list[_Stack] = []
        most, bytes_left, is_full = min(most, MAX_STEPS), 2 * STREAMED_BYTES_A_CALL, False
        most_epochs = most_epochs if self._is_list else 1
        deadline = self._deadline() if self._placement.is_one_host() else math.inf
        try:
            while len(order) < most and len(chunk.epoch_ends) < most_epochs and not is_full:
                if (batch := self._next(step + len(order))) is _END:
                    chunk.epoch_ends.append(len(order))
                    continue
                chunk.batches.append(batch)
                leaves, form = flatten(batch)
                stack = stacks.get(form) or stacks.setdefault(form, _Stack(form))
                stack.batches.append(leaves)
                order.append(stack)
                bytes_left -= stack.batch_bytes
                is_full = bytes_left <= 0 or len(stack.batches) == stack.height or time.perf_counter() > deadline
        except BaseException as error:  # the steps before it are made first
            chunk.error = error
        chunk.parts = self._parts(order)
        return chunk

    def _deadline(self) -> float:
        now = time.perf_counter()
        return now + max(_SECONDS_A_READ, min(_SHARE_A_READ * (now - self._last_idle), _MOST_SECONDS_A_READ))

    def note_idle_device(self) -> None:
        self._last_idle = time.perf_counter()

    def reads_ahead(self) -> bool:
        return self._is_list or self._pass is not None

    def _next(self, step: int) -> Tree:
        """Return the batch for `step`, or `_END` once at the end of each pass."""
        if self._pass is None:
            self._pass, self._pass_has_read = read(self._data), False
        if (batch := next(self._pass, _END)) is not _END:
            self._has_read = self._pass_has_read = True
            self._bookmark.step = step + 1
        elif self._pass_has_read:
            self._pass = None
        elif self._has_read or isinstance(self._data, Iterator):
            raise ArgumentError(
                f"expects data for all the `epochs` or `steps` asked for, but it ran out after {step} steps of the "
                "run. An iterator can be read only once: pass a list or a DataLoader."
            )
        else:
            raise no_batches("data")
        return batch

    def _parts(self, order: list[_Stack]) -> list[Part]:
        """Return one part for each run of neighbours with one form."""
        parts, used = [], dict.fromkeys(order, 0)
        feeds = {stack: self._placement.put(stack.feed()) for stack in used}
        for stack, neighbours in itertools.groupby(order):
            start = used[stack]
            used[stack] += len(list(neighbours))
            parts.append(Part(feeds[stack], (stack.form,), start, used[stack]))
        return parts

    def catch_up(self, history: History, given_step: int) -> None:
        saved_step = history._last_step
        # A new call opens the data anew. Only a training by steps goes on within the epoch of a list or a sized loader.
        opens_anew = self._counts_epochs or not isinstance(self._data, Sized)
        if opens_anew and given_step == saved_step > history._epoch_start(given_step):
            history._add_epoch_ends([given_step])
        step = self._step_of_next_batch(history, given_step, saved_step)
        if step > saved_step:
            warn(
                f"fit resumes at step {saved_step}, but this iterator was already read up to step {step}, so the "
                "batches between are left out. Pass a new iterator, which starts where the first one did."
            )
        if self._bookmark.step is not None and step > max(given_step, history._epoch_start(step)):
            # It is in the middle of its pass, and opening it again might reset it.
            rest = map(next, itertools.repeat(self._data))
            self._pass, self._pass_has_read = read(rest), True
        # The passes are made again, and not only counted, since a loader may shuffle itself each time it is opened.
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
        # A list is the same in every pass, so its earlier passes need not be made again.
        return history._epoch_start(saved_step if isinstance(self._data, Sequence) else given_step)

    def expected_epoch(self) -> int | None:
        with contextlib.suppress(Exception):
            return len(self._data)
        return None

    def unused(self, step: int) -> Sequence[Tree]:
        return [batch for first, batches in self._recent for batch in batches[max(0, step - first) :]]


def _stack(leaves: tuple[Any, ...], height: int) -> Any:
    if isinstance(leaves[0], jax.Array):
        return _stack_on_device(leaves + leaves[-1:] * (height - len(leaves)))
    like = jax.typeof(leaves[0])
    stack = aligned_zeros((height, *like.shape), like.dtype)  # it is not copied, so its empty rows cost nothing
    stack[: len(leaves)] = leaves
    return stack


_stack_on_device = jax.jit(jnp.stack)
