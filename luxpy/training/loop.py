"""Many steps of training in one compiled call."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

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
    """What a call of `advance` did. Each step fills its batch's row of `loss` and of each `aux`.

    `failed_at` is the index of the batch whose step was not healthy, or -1. An aux that cannot be kept is None.
    """

    failed_at: Any
    loss: Any
    aux: dict[str, Any]


class Attempt(NamedTuple):
    """Steps that the device has been told to make, and may still be making.

    Attributes:
        run: The run after them.
        records: Each part that was started, with its record.
        params_are_finite: For `run`. An update only adds to the params, so they never become finite again.
        error: What tracing the part after these raised.
    """

    run: TrainState
    records: list[tuple[Part, Record]]
    params_are_finite: jax.Array
    error: Exception | None

    def results(self) -> "Results":
        """Wait for the steps, and return what they measured, up to the first that was not healthy."""
        pieces, is_healthy = [], bool(self.params_are_finite)
        for part, record in self.records:
            failed_at = int(record.failed_at)
            rows = slice(part.start, part.stop if failed_at < 0 else failed_at + 1)
            aux = {name: None if values is None else np.asarray(values)[rows] for name, values in record.aux.items()}
            pieces.append((np.asarray(record.loss)[rows], aux))
            if failed_at >= 0:
                return Results(pieces, is_healthy=False)
        return Results(pieces, is_healthy)


class Results(NamedTuple):
    """The losses and the aux of each compiled call, and whether all steps were healthy and left finite params."""

    pieces: list[tuple[np.ndarray, dict[str, np.ndarray | None]]]
    is_healthy: bool

    @property
    def steps(self) -> int:
        return sum(len(loss) for loss, _ in self.pieces)

    def first(self, steps: int) -> list[tuple[np.ndarray, dict[str, np.ndarray | None]]]:
        """Return the pieces for the first `steps` steps."""
        pieces = []
        for loss, aux in self.pieces:
            if steps > 0:
                pieces.append(
                    (loss[:steps], {name: rows if rows is None else rows[:steps] for name, rows in aux.items()})
                )
            steps -= len(loss)
        return pieces


class Loop:
    """The compiled loops of one call of `fit`. The step is traced once for each form of run and batch."""

    def __init__(self, objective: Any, placement: Placement) -> None:
        self.objective, self._placement = objective, placement
        self._steps: dict[tuple[Form, Form], Program] = {}
        self._helpers: dict[Form, tuple[Callable[..., Any], Callable[..., Any]]] = {}
        self._calls: dict[Form, dict[Any, tuple[Callable[..., Any], list[Any]]]] = {}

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
        calls, records, error = self._calls.setdefault(form, {}), [], None
        for part in chunk.parts:
            if steps == 0:
                break
            if part.steps > steps:
                part = part._replace(stop=part.start + steps)
            steps -= part.steps
            key, span = (part.forms, part.feed.capacity), np.array([part.start, part.stop], np.int32)
            if key not in calls:
                try:
                    calls[key] = self._compile(run, form, part, span)
                except Exception as caught:  # a batch that does not fit must not undo the steps before it
                    error = caught
                    break
            call, constants = calls[key]
            leaves, record = call(leaves, [*constants, *jax.tree.leaves(part.feed), span])
            records.append((part, record))
        after = form.structure.unflatten(leaves)
        return Attempt(after, records, all_finite([], jax.tree.leaves(after.params)), error)

    def is_outdated(self, run: TrainState) -> bool:
        """Tell whether the step would now trace to another program than the one that was trained with."""
        _, form = flatten(run)
        first = [(batch, step) for (of_run, batch), step in self._steps.items() if of_run == form][:1]
        return any(differs(step, self._trace(run, batch)) for batch, step in first)

    def _compile(self, run: TrainState, form: Form, part: Part, span: Any) -> tuple[Callable[..., Any], list[Any]]:
        for batch in part.forms:
            if (form, batch) not in self._steps:
                self._steps[form, batch] = self._trace(run, batch)
        steps = [placed(self._steps[form, batch], self._placement) for batch in part.forms]
        arguments = jax.tree.leaves(run), steps, part.feed, span, self._placement
        return executable(advance, *arguments, tuned=self._placement.is_one_cpu()), jax.tree.leaves(steps)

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


class _Carry(NamedTuple):
    run: list[Any]
    index: jax.Array  # type: ignore[assignment]
    is_healthy: jax.Array
    loss: Any
    aux: dict[str, Any]


def advance(
    run: list[Any], steps: list[Program], feed: Feed, span: jax.Array, placement: Placement
) -> tuple[list[Any], Record]:
    """Make a step for each batch of the feed from `span[0]` to `span[1]`, or stop after the first that is not healthy.

    `run` is the leaves of a train state, and `steps` has `checked_step` for each form of batch. The span is data, so
    one compiled function serves every length, and how a run is cut into calls cannot change its bits.
    """

    def one_step(form: int, carry: _Carry) -> _Carry:
        batch = feed.pick(form, carry.index, carry.run[-1])  # a train state's last leaf is its `step`
        run, loss, aux, is_healthy = steps[form](carry.run, batch)
        kept = {name: _write(rows, carry.index, aux.get(name)) for name, rows in carry.aux.items()}
        return _Carry(run, carry.index + 1, is_healthy, _write(carry.loss, carry.index, loss), kept)

    def goes_on(carry: _Carry) -> jax.Array:
        return (carry.index < span[1]) & carry.is_healthy

    def goes_on_with(form: int, carry: _Carry) -> jax.Array:
        return goes_on(carry) & (feed.form_at(carry.index) == form)

    def each_form_in_turn(carry: _Carry) -> _Carry:
        # A loop for each form, where a `cond` in one loop would copy the whole run at every step.
        for form in range(len(steps)):
            carry = jax.lax.while_loop(functools.partial(goes_on_with, form), functools.partial(one_step, form), carry)
        return carry

    _, losses, auxes, _ = zip(*(step.code.outputs for step in steps), strict=True)
    names = sorted(set().union(*auxes))
    rooms = {name: _room_for([aux.get(name) for aux in auxes], feed.capacity) for name in names}
    first = _Carry(run, span[0], jnp.ones((), bool), _room_for(list(losses), feed.capacity), rooms)
    last = jax.lax.while_loop(goes_on, functools.partial(one_step, 0) if len(steps) == 1 else each_form_in_turn, first)
    record = Record(jnp.where(last.is_healthy, -1, last.index - 1), last.loss, last.aux)
    return placement.pin(last.run), placement.gather(record)


def _room_for(values: list[jax.ShapeDtypeStruct | None], rows: int) -> jax.Array | None:
    """Make room for a value of every step, if it is small and has one shape for all batches."""
    first = values[0]
    if first is None or any(value is None or value.shape != first.shape for value in values):
        return None
    is_number = jnp.issubdtype(first.dtype, jnp.number) or first.dtype == bool
    if not is_number or math.prod(first.shape) > MAX_AUX_SIZE:
        return None
    return jnp.zeros((rows, *first.shape), first.dtype)


def _write(rows: jax.Array | None, index: jax.Array, value: Any) -> jax.Array | None:
    if rows is None:
        return None
    value = jnp.asarray(value, rows.dtype)
    return jax.lax.dynamic_update_index_in_dim(rows, value, index, 0, allow_negative_indices=False)


def _copy(_: list[Any], leaves: list[Any], placement: Placement) -> list[Any]:
    return placement.pin([jnp.copy(leaf) for leaf in leaves])


def _all_finite(_: list[Any], leaves: list[Any], placement: Placement) -> jax.Array:
    return placement.gather(optimizers.all_finite(leaves))
