"""How `fit` and `minimize` divide their steps into compiled calls.

On a CPU, each call is one `while_loop`. Its number of steps is an argument, chosen so that the call takes about a
quarter of a second.

On a GPU, XLA runs the control flow of a loop on the host. If the number of steps is an argument, the host must wait for
the device after every step to read the loop's condition. To avoid that wait, the number of steps is fixed at compile
time. A "block" is a compiled loop of `BLOCK` steps, and the steps that do not fill a block run one per call.
docs/gpu.md counts the waits in the compiled programs.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from luxpy.backend.programs import Program
from luxpy.training.tuning import is_light

T = TypeVar("T")
F = TypeVar("F")

# Long enough to spread the overhead of a call from Python, and short enough to leave few single steps in a short epoch.
BLOCK = 8
_KEEP_THE_LOOP = {"skip-simplify-while-loops_trip-count-one": "true"}  # XLA would inline a loop of one iteration
# Long enough to hide the overhead of a call, and short enough for the progress bar and Ctrl-C to respond.
_SECONDS_A_CALL = 0.25


def block_length(step: Program) -> int:
    """Return the number of steps per call on a GPU.

    An expensive step hides the overhead of a call. It gets a length of 1, which saves compiling a second loop.
    """
    return BLOCK if is_light(step.code.jaxpr) else 1


class FixedLengths(Generic[F]):
    """Two compiled loops that together run any number of steps: a loop of `block` steps and a loop of one step.

    Both are compiled in advance, so that no number of steps causes a further compilation.
    """

    def __init__(self, compile_loop: Callable[[int], F], block: int) -> None:
        self._block = block
        self._loops = {length: compile_loop(length) for length in {1, block}}

    def calls(self, steps: int) -> list[F]:
        """Return the loops that run exactly `steps` steps when they are called in order."""
        blocks, rest = divmod(steps, self._block)
        return [self._loops[self._block]] * blocks + [self._loops[1]] * rest


def repeat(step: Callable[[T], T], carry: T, length: int) -> T:
    """Apply `step` to `carry` `length` times, in a `while_loop`.

    The loop is kept even for one step, so that XLA compiles a single step to the same kernels as a step in a block.
    The rounding of the result then does not depend on how the steps were divided into calls.
    """

    def is_unfinished(counted: tuple[Any, T]) -> Any:
        count, _ = counted
        return count < length

    def counted_step(counted: tuple[Any, T]) -> tuple[Any, T]:
        count, carry = counted
        return count + 1, step(carry)

    _, carry = jax.lax.while_loop(is_unfinished, counted_step, (np.int32(0), carry))
    # The metadata is attached to the operation that produced `carry`, which is the loop.
    return set_xla_metadata(carry, **_KEEP_THE_LOOP)


def steps_for_next_call(steps: int, seconds: float) -> int:
    """Return the number of steps for the next call, given that the last call ran `steps` steps in `seconds`."""
    return max(1, int(steps * _SECONDS_A_CALL / max(seconds, 1e-6)))
