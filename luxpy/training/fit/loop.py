"""The compiled calls of `fit`: compiling them, starting them, and reading their results."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.equality import Static
from luxpy.backend.programs import Program
from luxpy.training import optimizers
from luxpy.training.blocks import BLOCK, FixedLengths, block_length
from luxpy.training.compiling import Form, differs, executable, flatten, placed, snapshot
from luxpy.training.fit.advance import Record, advance, advance_by, checked_step, empty_record
from luxpy.training.fit.sources import Chunk, Part
from luxpy.training.placement import Placement
from luxpy.training.step import TrainState

Piece: TypeAlias = tuple[np.ndarray, dict[str, np.ndarray | None]]


class Attempt(NamedTuple):
    """Steps that the device has been told to make, and may still be making.

    Attributes:
        run: The run after them.
        parts: The parts that were started.
        records: The record of each of their feeds, by its id.
        params_are_finite: Tells that of `run`. An update only adds to the params, so they never become finite again.
    """

    run: TrainState
    parts: list[Part]
    records: dict[int, Record]
    params_are_finite: Callable[[], Any]

    def results(self) -> "Results":
        """Wait for the steps, and return what they measured, up to the first that was not healthy."""
        records = jax.tree.map(np.asarray, self.records)
        aux_shapes = {feed: jax.tree.map(lambda rows: rows.shape[1:], record.aux) for feed, record in records.items()}
        failures = {feed: np.flatnonzero(record.has_failed(slice(None))) for feed, record in records.items()}
        slices, is_healthy = [], bool(self.params_are_finite())
        for part in self.parts:
            failed = failures[id(part.feed)]
            has_failed = len(failed) > 0 and failed[0] < part.stop
            slices.append((id(part.feed), slice(part.start, failed[0] + 1 if has_failed else part.stop)))
            if has_failed:
                is_healthy = False
                break

        pieces = []
        for _, alike in itertools.groupby(slices, lambda entry: aux_shapes[entry[0]]):
            pieces.append(_joined([(records[feed], rows) for feed, rows in alike]))
        return Results(pieces, is_healthy)


def _joined(slices: list[tuple[Record, slice]]) -> Piece:
    """Return the given rows of some records, whose aux has one form, one after another."""
    aux = {
        name: None if first is None else np.concatenate([record.aux[name][rows] for record, rows in slices])
        for name, first in slices[0][0].aux.items()
    }
    return np.concatenate([record.loss[rows] for record, rows in slices]), aux


class Results(NamedTuple):
    """The losses and the aux, in pieces with one form of aux, and whether all steps were healthy."""

    pieces: list[Piece]
    is_healthy: bool

    @property
    def steps(self) -> int:
        return sum(len(loss) for loss, _ in self.pieces)

    def first(self, steps: int) -> list[Piece]:
        """Return the pieces for the first `steps` steps."""
        pieces = []
        for loss, aux in self.pieces:
            if steps > 0:
                pieces.append(
                    (loss[:steps], {name: rows if rows is None else rows[:steps] for name, rows in aux.items()})
                )
            steps -= len(loss)
        return pieces


class _AnyLength:
    """One compiled loop, which is told where to stop. It makes a part's steps in one call."""

    def __init__(self, run: list[Any], steps: list[Program], part: Part, placement: Placement) -> None:
        self.empty = placement.put(empty_record(steps, part.feed.capacity))
        self._constants = jax.tree.leaves(steps)
        arguments = run, steps, part.feed, self.empty, np.int32(0), placement
        self._advance = executable(advance, *arguments, tuned=placement.is_one_cpu())

    def __call__(self, run: list[Any], feed: list[Any], record: Record, part: Part) -> tuple[list[Any], Record]:
        return self._advance(run, [*self._constants, *feed, *jax.tree.leaves(record), np.int32(part.stop)])


class _InBlocks:
    """For a GPU: a loop of one step for each form of batch and, with `has_blocks`, a longer one for the first form."""

    def __init__(
        self, run: list[Any], steps: list[Program], part: Part, placement: Placement, *, has_blocks: bool
    ) -> None:
        self.empty = placement.put(empty_record(steps, part.feed.capacity))
        self._constants = [step.constants for step in steps]

        def compile_loop(form: int, length: int) -> Callable[..., Any]:
            arguments = run, steps[form], part.feed, self.empty, Static(form), Static(length), placement
            return executable(advance_by, *arguments)

        self._loops = [
            FixedLengths(functools.partial(compile_loop, form), block_length(step) if has_blocks and form == 0 else 1)
            for form, step in enumerate(steps)
        ]

    def __call__(self, run: list[Any], feed: list[Any], record: Record, part: Part) -> tuple[list[Any], Record]:
        for form, steps in part.stretches():
            for loop in self._loops[form].calls(steps):
                run, record = loop(run, [*self._constants[form], *feed, *jax.tree.leaves(record)])
        return run, record


_Call: TypeAlias = _AnyLength | _InBlocks


class Loop:
    """The compiled loops of one call of `fit`. The step is traced once for each form of run and batch."""

    def __init__(self, objective: Any, seed: jax.Array, placement: Placement) -> None:
        self.objective, self.seed, self._placement = objective, seed, placement
        self._steps: dict[tuple[Form, Form], Program] = {}
        self._helpers: dict[Form, tuple[Callable[..., Any], Callable[..., Any]]] = {}
        self._calls: dict[Any, _Call] = {}

    def start(self, run: TrainState, chunk: Chunk, steps: int) -> Attempt:
        """Start the first `steps` steps of a chunk."""
        dispatch, _ = self.prepare(run, chunk, steps)
        return dispatch()

    def prepare(self, run: TrainState, chunk: Chunk, steps: int) -> tuple[Callable[[], Attempt], Exception | None]:
        """Trace and compile what `start` needs, and return a function that only calls compiled code.

        If a batch cannot be traced, its error is returned too, and the function makes the steps before it.
        """
        leaves, form = flatten(run)
        if form not in self._helpers:
            self._helpers[form] = (
                executable(_copy, [], leaves, self._placement),
                _finite_check(jax.tree.leaves(run.params), self._placement),
            )
        copy, all_finite = self._helpers[form]
        leaves = copy([], leaves)  # from here on each call reuses the memory of the one before
        parts, error = [], None
        ready: dict[int, tuple[_Call, list[Any]]] = {}
        for part in chunk.first_parts(steps):  # where shapes alternate, this runs at every step
            if id(part.feed) not in ready:
                try:
                    ready[id(part.feed)] = self._call(run, form, part), jax.tree.leaves(part.feed)
                except Exception as caught:
                    error = caught
                    break
            parts.append(part)

        def dispatch(leaves: list[Any]) -> Attempt:
            records = {feed: call.empty for feed, (call, _) in ready.items()}
            for part in parts:
                feed = id(part.feed)
                call, arrays = ready[feed]
                leaves, records[feed] = call(leaves, arrays, records[feed], part)
            after = form.structure.unflatten(leaves)
            return Attempt(after, parts, records, functools.partial(all_finite, jax.tree.leaves(after.params)))

        return functools.partial(dispatch, leaves), error

    def is_outdated(self, run: TrainState) -> bool:
        """Tell whether the step would now trace to another program than the one that was trained with."""
        _, form = flatten(run)
        first = [(batch, step) for (of_run, batch), step in self._steps.items() if of_run == form][:1]
        return any(differs(step, self._trace(run, batch)) for batch, step in first)

    def _call(self, run: TrainState, form: Form, part: Part) -> _Call:
        key = form, part.forms, part.feed.capacity
        if key not in self._calls:
            for batch in part.forms:
                if (form, batch) not in self._steps:
                    self._steps[form, batch] = self._trace(run, batch)
            steps = [placed(self._steps[form, batch], self._placement) for batch in part.forms]
            arguments = jax.tree.leaves(run), steps, part, self._placement
            if self._placement.is_gpu():
                # Blocks cost a second compilation, which the rarer shapes of an iterable would not repay. On a mesh
                # XLA rearranges a longer loop around its transfers, so its bits might differ from a single step's.
                is_usual = part.forms[0] == next(iter(self._steps))[1]
                has_blocks = is_usual and part.feed.capacity >= BLOCK and self._placement.mesh is None
                self._calls[key] = _InBlocks(*arguments, has_blocks=has_blocks)
            else:
                self._calls[key] = _AnyLength(*arguments)
        return self._calls[key]

    def _trace(self, run: TrainState, batch: Form) -> Program:
        step = functools.partial(checked_step, self.objective, self._placement, seed=self.seed)
        return snapshot(step, run, batch.example())


def _copy(_: list[Any], leaves: list[Any], placement: Placement) -> list[Any]:
    return placement.pin([jnp.copy(leaf) for leaf in leaves])


def _finite_check(params: list[Any], placement: Placement) -> Callable[[list[Any]], Any]:
    """Return the function that tells whether params like these are all finite."""
    if placement.is_one_cpu():  # NumPy reads them where they lie, so nothing has to be compiled
        return lambda leaves: all(np.isfinite(leaf).all() for leaf in leaves)
    return functools.partial(executable(_all_finite, [], params, placement), [])


def _all_finite(_: list[Any], leaves: list[Any], placement: Placement) -> jax.Array:
    return placement.gather(optimizers.all_finite(leaves))
