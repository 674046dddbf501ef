"""Find the programs that `fit` and `minimize` would call on a GPU, by running them on the CPU as if it were one."""

import collections
import contextlib
import dataclasses
import functools
from unittest import mock

import jax

from gpu_compile.deviceless import compile_for_h100
from luxpy.training import compiling

HELPERS = ("_copy", "_all_finite")  # `fit` calls each about four times a second, whatever a step costs


@dataclasses.dataclass
class Watched:
    """A function that luxpy has compiled, with its arguments, and how often it was called."""

    f: object
    donated: list
    arguments: tuple
    calls: int = 0

    @property
    def length(self):
        """The number of steps in a call of one of `fit`'s loops for a GPU."""
        *_, length, _ = self.arguments
        return length.value

    @functools.cached_property
    def for_h100(self):
        return compile_for_h100(self.f, self.donated, *self.arguments, donate=0)


@contextlib.contextmanager
def watching(*, is_gpu=True):
    """Yield a list that gains the programs that `fit` or `minimize` compiles. No call is cut short by the clock."""
    programs, executable = [], compiling.executable

    def watched_executable(f, donated, *arguments, **options):
        compiled, program = executable(f, donated, *arguments, **options), Watched(f, donated, arguments)
        if f.__name__ not in HELPERS:
            programs.append(program)

        def call(*given):
            program.calls += 1
            return compiled(*given)

        return call

    with (
        mock.patch("luxpy.data.placement.Placement.is_gpu", return_value=is_gpu),
        mock.patch("luxpy.training.compiling.executable", watched_executable),
        mock.patch("luxpy.training.fit.dispatch.executable", watched_executable),
        mock.patch("luxpy.training.blocks._SECONDS_A_CALL", 1e9),
        mock.patch("luxpy.data.iterable._SECONDS_A_READ", 1e9),
    ):
        yield programs


def counts_of_a_step(programs, steps):
    """Return the counts of all the calls of some programs, divided by the number of steps that they made."""
    total = collections.Counter()
    for program in filter(lambda program: program.calls, programs):
        total.update({name: program.calls * number for name, number in program.for_h100.counts.items()})
        total["calls"] += program.calls
    return collections.Counter({name: number / steps for name, number in total.items()})


def bytes_of_history(program):
    """Return the size of the rows in which one of `fit`'s loops records its steps. They go in, and come out."""
    _, _, record, *_ = program.arguments
    return 2 * sum(leaf.nbytes for leaf in jax.tree.leaves(record))
