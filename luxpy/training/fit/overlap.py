"""Calling compiled code on a second thread, while this one makes the next data ready.

A call can block until the device has finished: on a GPU if the step holds an adaptive loop or the device's queue is
full, and on a CPU without asynchronous dispatch. The data is what stays on the user's thread, because a database cursor
or a setting of JAX belongs to one thread.
"""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

import jax

from luxpy.training.compiling import is_debugging

A = TypeVar("A")
B = TypeVar("B")

# A loader in pure Python holds the interpreter's lock, and would keep the other thread from starting its calls.
_HEAD_START_SECONDS = 5e-4


class Overlap:
    """A thread for one call of `fit`, which is started at its first use. Without `is_allowed` there is none."""

    def __init__(self, *, is_allowed: bool) -> None:
        # The modes for debugging trace as they run, which needs this thread's settings.
        self._is_allowed = is_allowed and not is_debugging()
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "luxpy-steps")

    def __call__(self, dispatch: Callable[[], A], meanwhile: Callable[[], B]) -> tuple[A, B]:
        """Return the results of `dispatch`, which only calls compiled code, and of `meanwhile`."""
        if not self._is_allowed:
            return dispatch(), meanwhile()
        has_x64 = jax.enable_x64.value

        def on_other_thread() -> A:
            with jax.enable_x64(has_x64):  # for the results of a step's callbacks into Python
                return dispatch()

        dispatched = self._pool.submit(on_other_thread)
        concurrent.futures.wait([dispatched], _HEAD_START_SECONDS)
        result = meanwhile()
        return dispatched.result(), result

    def close(self) -> None:
        """Wait for the thread to end."""
        self._pool.shutdown()
