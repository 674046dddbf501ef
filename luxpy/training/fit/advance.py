"""The device's side of `fit`: the loops that make many steps in one compiled call."""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.equality import Static
from luxpy.backend.platforms import tracing_for
from luxpy.backend.programs import Program
from luxpy.core.trees import Tree
from luxpy.training import optimizers
from luxpy.training.blocks import repeat
from luxpy.training.fit.feeds import Feed
from luxpy.training.history import MAX_AUX_SIZE
from luxpy.training.objective import named_aux
from luxpy.training.placement import Placement
from luxpy.training.step import TrainState, step_with


class Record(NamedTuple):
    """What the steps on one feed have done. Each fills its batch's row of `outcomes` and of each `aux`.

    Attributes:
        used: The number of the feed's batches that have had their step.
        outcomes: The loss, and 1 if the step was not healthy or else 0. Two arrays would cost a GPU two kernels.
        aux: An aux that cannot be kept is None.
    """

    used: Any
    outcomes: Any
    aux: dict[str, Any]

    @property
    def loss(self) -> Any:
        return self.outcomes[:, 0]

    def has_failed(self, rows: Any) -> Any:
        """Tell whether the steps of these rows were made, and were not healthy."""
        return self.outcomes[rows, 1] != 0


_Carry: TypeAlias = tuple[list[Any], Record]


def checked_step(
    objective: Any, placement: Placement, run: TrainState, batch: Tree, seed: jax.Array | None = None
) -> tuple[Any, ...]:
    """Make a step. Return the leaves of the new run, the loss, the aux by name, and whether the step was healthy."""
    with tracing_for(gpu=placement.is_gpu()):
        after, loss, aux = step_with(run, objective, placement.split(batch), seed)
    # An optimizer that skips bad batches is left to do so. If it gives up, the params show that.
    checks = [] if optimizers.skips_bad_gradients(run.opt_state) else [jnp.isfinite(loss)]
    for old, new in zip(jax.tree.leaves(run.state), jax.tree.leaves(after.state), strict=True):
        if new is not old and jnp.issubdtype(new.dtype, jnp.inexact):
            checks.append(stays_finite(old, new))
    is_healthy = functools.reduce(jnp.logical_and, checks) if checks else jnp.ones((), bool)
    return jax.tree.leaves(placement.pin(after)), loss, named_aux(aux), is_healthy


def stays_finite(old: jax.Array, new: jax.Array) -> jax.Array:
    """Tell whether every entry that was finite still is. A mask of -inf in the state is no divergence."""
    return (jnp.isfinite(new) | ~jnp.isfinite(old)).all()


def advance(
    run: list[Any], steps: list[Program], feed: Feed, record: Record, stop: Any, placement: Placement
) -> _Carry:
    """Make a step for each of the feed's next batches up to `stop`, or end after the first that is not healthy.

    `run` is the leaves of a train state, and `steps` has `checked_step` for each form of batch. The count is data, so
    one compiled function serves every length, and how a run is cut into calls cannot change its bits.
    """

    def goes_on(carry: _Carry) -> jax.Array:
        _, record = carry
        return (record.used < stop) & ~record.has_failed(jnp.maximum(record.used - 1, 0))

    def goes_on_with(form: int, carry: _Carry) -> jax.Array:
        return goes_on(carry) & (feed.form_at(carry[1].used) == form)

    def each_form_in_turn(carry: _Carry) -> _Carry:
        # A loop for each form, where a `cond` in one loop would copy the whole run at every step.
        for form, body in enumerate(bodies):
            carry = jax.lax.while_loop(functools.partial(goes_on_with, form), body, carry)
        return carry

    bodies = [functools.partial(_one_step, step, feed, form) for form, step in enumerate(steps)]
    run, record = jax.lax.while_loop(goes_on, bodies[0] if len(steps) == 1 else each_form_in_turn, (run, record))
    return placement.pin(run), placement.gather(record)


def advance_by(
    run: list[Any], step: Program, feed: Feed, record: Record, form: Static, length: Static, placement: Placement
) -> _Carry:
    """Make `length` steps, on batches of one form. It goes on after a step that is not healthy, and only records it."""
    run, record = repeat(functools.partial(_one_step, step, feed, form.value), (run, record), length.value)
    return placement.pin(run), placement.gather(record)


def _one_step(step: Program, feed: Feed, form: int, carry: _Carry) -> _Carry:
    run, record = carry
    batch = feed.pick(form, record.used, run)
    run, loss, aux, is_healthy = step(run, batch)
    outcomes = _write(record.outcomes, record.used, jnp.stack([loss, (~is_healthy).astype(loss.dtype)]))
    kept = {name: _write(rows, record.used, aux.get(name)) for name, rows in record.aux.items()}
    return run, Record(record.used + 1, outcomes, kept)


def empty_record(steps: list[Program], rows: int) -> Record:
    """Return the record before the first step, with room for the results of `rows` steps."""
    _, losses, auxes, _ = zip(*(step.code.outputs for step in steps), strict=True)
    rooms = {name: _room_for([aux.get(name) for aux in auxes], rows) for name in set().union(*auxes)}
    return Record(np.int32(0), np.zeros((rows, 2), losses[0].dtype), rooms)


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
