"""Calling compiled code on a second thread, while the user's thread reads the next batches.

A compiled call can block until the device has finished. On a GPU it does so if the step contains a loop of unknown
length, or if the device's queue is full. On a CPU it does so if asynchronous dispatch is off.

The data is read on the user's thread, because a database cursor or a setting of JAX belongs to one thread.
"""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

import jax

from luxpy.training.compiling import is_debugging

A = TypeVar("A")
B = TypeVar("B")

# A loader in pure Python holds the global interpreter lock. This wait lets the second thread start its calls first.
_HEAD_START_SECONDS = 5e-4


class StepThread:
    """The second thread of one call of `fit`. It starts at its first use, and only if `is_allowed`."""

    def __init__(self, *, is_allowed: bool) -> None:
        # In JAX's debugging modes a call also traces, which needs the settings of the user's thread.
        self._is_allowed = is_allowed and not is_debugging()
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "luxpy-steps")

    def __call__(self, dispatch: Callable[[], A], meanwhile: Callable[[], B]) -> tuple[A, B]:
        """Run `dispatch` on the second thread and `meanwhile` on this thread, and return both results."""
        if not self._is_allowed:
            return dispatch(), meanwhile()
        has_x64 = jax.enable_x64.value

        def on_other_thread() -> A:
            with jax.enable_x64(has_x64):  # it decides the dtypes that a `jax.pure_callback` in the step returns
                return dispatch()

        dispatched = self._pool.submit(on_other_thread)
        concurrent.futures.wait([dispatched], _HEAD_START_SECONDS)
        result = meanwhile()
        return dispatched.result(), result

    def close(self) -> None:
        """Wait for the thread to end."""
        self._pool.shutdown()
