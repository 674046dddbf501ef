"""How `fit` and `minimize` divide their steps into compiled calls.

On a CPU a call is one `while_loop`, which runs for about a quarter of a second.

On a GPU the host drives every loop. If the length is data, as in `fit`'s loop on a CPU, the host waits for the device
after each step to read the loop's condition. So on a GPU the host counts the steps itself, and asks for them in blocks
of a fixed length, and for the rest one at a time. It then never waits. docs/gpu.md has the counts.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from luxpy.backend.programs import Program
from luxpy.training.tuning import is_light

T = TypeVar("T")
F = TypeVar("F")

BLOCK = 8  # shares the cost of a call from Python, and leaves few single steps at the end of a short epoch
_KEEP_THE_LOOP = {"skip-simplify-while-loops_trip-count-one": "true"}


def block_length(step: Program) -> int:
    """Return how many steps to make in a call. A heavy step hides the cost of a call, so it is compiled only once."""
    return BLOCK if is_light(step.code.jaxpr) else 1


class FixedLengths(Generic[F]):
    """The compiled loops that make any number of steps between them: one of a block's length, and one of a single step.

    Both are compiled at once, so that the number of steps never causes a compilation.
    """

    def __init__(self, compile_loop: Callable[[int], F], block: int) -> None:
        self._block, self._loops = block, {length: compile_loop(length) for length in {1, block}}

    def calls(self, steps: int) -> list[F]:
        """Return the loops to call, one after another, for exactly `steps` steps."""
        blocks, rest = divmod(steps, self._block)
        return [self._loops[self._block]] * blocks + [self._loops[1]] * rest


def repeat(step: Callable[[T], T], carry: T, length: int) -> T:
    """Apply `step` to `carry`, `length` times.

    A single step stays a loop too. It then compiles to the same kernels as a step within a block, so the bits of a
    result do not depend on how the steps were divided into calls.
    """
    _, carry = jax.lax.while_loop(
        lambda loop: loop[0] < length, lambda loop: (loop[0] + 1, step(loop[1])), (np.int32(0), carry)
    )
    return set_xla_metadata(carry, **_KEEP_THE_LOOP)  # this marks the operation that made the arrays


_SECONDS_A_CALL = 0.25  # long enough to hide the cost of a call, and short enough for the bar and for Ctrl-C


def steps_for_next_call(steps: int, seconds: float) -> int:
    """Return how many steps a compiled call should make, given how long the last one took."""
    return max(1, int(steps * _SECONDS_A_CALL / max(seconds, 1e-6)))
