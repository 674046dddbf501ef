"""Many steps of training in one compiled call."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.programs import Program
from luxpy.core.trees import Tree, named_leaves
from luxpy.training import optimizers
from luxpy.training.compiling import Form, differs, executable, flatten, placed, snapshot
from luxpy.training.feeds import Feed
from luxpy.training.history import MAX_AUX_SIZE
from luxpy.training.placement import Placement
from luxpy.training.sources import Chunk, Part
from luxpy.training.step import TrainState, step_with

_SECONDS_A_CALL = 0.25  # long enough to hide the cost of a call, and short enough for the bar and for Ctrl-C


def steps_for_next_call(steps: int, seconds: float) -> int:
    """Return how many steps a compiled call should make, given how long the last one took."""
    return max(1, int(steps * _SECONDS_A_CALL / max(seconds, 1e-6)))


class Record(NamedTuple):
    """What the steps on one feed have done. Each fills its batch's row of `loss` and of each `aux`.

    Attributes:
        used: The number of the feed's batches that have had their step.
        is_healthy: False if the last of those steps was not. No step follows it.
        aux: An aux that cannot be kept is None.
    """

    used: Any
    is_healthy: Any
    loss: Any
    aux: dict[str, Any]


Piece: TypeAlias = tuple[np.ndarray, dict[str, np.ndarray | None]]


class Attempt(NamedTuple):
    """Steps that the device has been told to make, and may still be making.

    Attributes:
        run: The run after them.
        parts: The parts that were started.
        records: The record of each of their feeds, by its id.
        params_are_finite: For `run`. An update only adds to the params, so they never become finite again.
        error: What tracing the part after these raised.
    """

    run: TrainState
    parts: list[Part]
    records: dict[int, Record]
    params_are_finite: jax.Array
    error: Exception | None

    def results(self) -> "Results":
        """Wait for the steps, and return what they measured, up to the first that was not healthy."""
        records = jax.tree.map(np.asarray, self.records)
        aux_shapes = {feed: jax.tree.map(lambda rows: rows.shape[1:], record.aux) for feed, record in records.items()}
        slices, is_healthy = [], bool(self.params_are_finite)
        for part in self.parts:
            record = records[id(part.feed)]
            has_failed = not record.is_healthy and record.used <= part.stop
            slices.append((id(part.feed), slice(part.start, record.used if has_failed else part.stop)))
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


class _Call(NamedTuple):
    """`advance`, compiled, with the constants of its steps and the record that a new feed starts with."""

    advance: Callable[..., Any]
    constants: list[Any]
    empty: Record


class Loop:
    """The compiled loops of one call of `fit`. The step is traced once for each form of run and batch."""

    def __init__(self, objective: Any, placement: Placement) -> None:
        self.objective, self._placement = objective, placement
        self._steps: dict[tuple[Form, Form], Program] = {}
        self._helpers: dict[Form, tuple[Callable[..., Any], Callable[..., Any]]] = {}
        self._calls: dict[Any, _Call] = {}

    def start(self, run: TrainState, chunk: Chunk, steps: int) -> Attempt:
        """Start the first `steps` steps of a chunk, without waiting for them."""
        leaves, form = flatten(run)
        if form not in self._helpers:
            self._helpers[form] = (
                executable(_copy, [], leaves, self._placement),
                executable(_all_finite, [], jax.tree.leaves(run.params), self._placement),
            )
        copy, all_finite = self._helpers[form]
        leaves = copy([], leaves)  # from here on each call reuses the memory of the one before
        parts, error = [], None
        records: dict[int, Record] = {}
        ready: dict[int, tuple[Callable[..., Any], list[Any]]] = {}
        for part in chunk.parts:  # where shapes alternate, this runs at every step
            if steps == 0:
                break
            if part.steps > steps:
                part = part._replace(stop=part.start + steps)
            steps, feed = steps - part.steps, id(part.feed)
            if feed not in ready:
                try:
                    call = self._call(run, form, part)
                except Exception as caught:  # a batch that does not fit must not undo the steps before it
                    error = caught
                    break
                ready[feed], records[feed] = (call.advance, call.constants + jax.tree.leaves(part.feed)), call.empty
            compiled, inputs = ready[feed]
            leaves, records[feed] = compiled(leaves, inputs + jax.tree.leaves(records[feed]) + [np.int32(part.stop)])
            parts.append(part)
        after = form.structure.unflatten(leaves)
        return Attempt(after, parts, records, all_finite([], jax.tree.leaves(after.params)), error)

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
            empty = self._placement.put(empty_record(steps, part.feed.capacity))
            arguments = jax.tree.leaves(run), steps, part.feed, empty, np.int32(0), self._placement
            compiled = executable(advance, *arguments, tuned=self._placement.is_one_cpu())
            self._calls[key] = _Call(compiled, jax.tree.leaves(steps), empty)
        return self._calls[key]

    def _trace(self, run: TrainState, batch: Form) -> Program:
        return snapshot(functools.partial(checked_step, self.objective, self._placement), run, batch.example())


def checked_step(objective: Any, placement: Placement, run: TrainState, batch: Tree) -> tuple[Any, ...]:
    """Make a step. Return the leaves of the new run, the loss, the aux by name, and whether the step was healthy."""
    after, loss, aux = step_with(run, objective, placement.split(batch))
    # An optimizer that skips bad batches is left to do so. If it gives up, the params show that.
    checks = [] if optimizers.skips_bad_gradients(run.opt_state) else [jnp.isfinite(loss)]
    for old, new in zip(jax.tree.leaves(run.state), jax.tree.leaves(after.state), strict=True):
        if new is not old and jnp.issubdtype(new.dtype, jnp.inexact):
            checks.append(stays_finite(old, new))
    is_healthy = functools.reduce(jnp.logical_and, checks) if checks else jnp.ones((), bool)
    named = {name or "aux": leaf for name, leaf in named_leaves(aux).items()}
    return jax.tree.leaves(placement.pin(after)), loss, named, is_healthy


def stays_finite(old: jax.Array, new: jax.Array) -> jax.Array:
    """Tell whether every entry that was finite still is. A mask of -inf in the state is no divergence."""
    return (jnp.isfinite(new) | ~jnp.isfinite(old)).all()


_Carry: TypeAlias = tuple[list[Any], Record]


def advance(
    run: list[Any], steps: list[Program], feed: Feed, record: Record, stop: Any, placement: Placement
) -> _Carry:
    """Make a step for each of the feed's next batches up to `stop`, or end after the first that is not healthy.

    `run` is the leaves of a train state, and `steps` has `checked_step` for each form of batch. The count is data, so
    one compiled function serves every length, and how a run is cut into calls cannot change its bits.
    """

    def one_step(form: int, carry: _Carry) -> _Carry:
        run, record = carry
        batch = feed.pick(form, record.used, run[-1])  # a train state's last leaf is its `step`
        run, loss, aux, is_healthy = steps[form](run, batch)
        kept = {name: _write(rows, record.used, aux.get(name)) for name, rows in record.aux.items()}
        return run, Record(record.used + 1, is_healthy, _write(record.loss, record.used, loss), kept)

    def goes_on(carry: _Carry) -> jax.Array:
        return (carry[1].used < stop) & carry[1].is_healthy

    def goes_on_with(form: int, carry: _Carry) -> jax.Array:
        return goes_on(carry) & (feed.form_at(carry[1].used) == form)

    def each_form_in_turn(carry: _Carry) -> _Carry:
        # A loop for each form, where a `cond` in one loop would copy the whole run at every step.
        for form in range(len(steps)):
            carry = jax.lax.while_loop(functools.partial(goes_on_with, form), functools.partial(one_step, form), carry)
        return carry

    body = functools.partial(one_step, 0) if len(steps) == 1 else each_form_in_turn
    run, record = jax.lax.while_loop(goes_on, body, (run, record))
    return placement.pin(run), placement.gather(record)


def empty_record(steps: list[Program], rows: int) -> Record:
    """Return the record before the first step, with room for the results of `rows` steps."""
    _, losses, auxes, _ = zip(*(step.code.outputs for step in steps), strict=True)
    rooms = {name: _room_for([aux.get(name) for aux in auxes], rows) for name in set().union(*auxes)}
    return Record(np.int32(0), np.True_, _room_for(list(losses), rows), rooms)


def _room_for(values: list[jax.ShapeDtypeStruct | None], rows: int) -> np.ndarray | None:
    """Make room for a value of every step, if it is small and has one shape for all batches."""
    first = values[0]
    if first is None or any(value is None or value.shape != first.shape for value in values):
        return None
    is_number = jnp.issubdtype(first.dtype, jnp.number) or first.dtype == bool
    if not is_number or math.prod(first.shape) > MAX_AUX_SIZE:
        return None
    return np.zeros((rows, *first.shape), first.dtype)


def _write(rows: jax.Array | None, index: jax.Array, value: Any) -> jax.Array | None:
    if rows is None:
        return None
    value = jnp.asarray(value, rows.dtype)
    return jax.lax.dynamic_update_index_in_dim(rows, value, index, 0, allow_negative_indices=False)


def _copy(_: list[Any], leaves: list[Any], placement: Placement) -> list[Any]:
    return placement.pin([jnp.copy(leaf) for leaf in leaves])


def _all_finite(_: list[Any], leaves: list[Any], placement: Placement) -> jax.Array:
    return placement.gather(optimizers.all_finite(leaves))
