"""The loops that run on the device, and make many training steps in one compiled call."""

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
from luxpy.data.placement import Placement
from luxpy.data.protocol import Feed
from luxpy.training import optimizers
from luxpy.training.blocks import repeat
from luxpy.training.history import MAX_AUX_SIZE
from luxpy.training.objective import named_aux
from luxpy.training.step import TrainState, step_with


class Record(NamedTuple):
    """The results of the steps on one feed. The step on batch `i` fills row `i` of `outcomes` and of each `aux` array.

    Attributes:
        used: The number of the feed's batches that have been trained on.
        outcomes: An array `(rows, 2)`. Column 0 is the loss. Column 1 is 1 if the step was not healthy, or else 0.
            They share an array because writing to two arrays would take two kernels on a GPU.
        aux: An array `(rows, ...)` for each entry of the objective's aux, or None for an entry that cannot be stored.
    """

    used: Any
    outcomes: Any
    aux: dict[str, Any]

    @property
    def loss(self) -> Any:
        return self.outcomes[:, 0]

    def has_failed(self, rows: Any) -> Any:
        """Tell for each of these rows whether its step was made and was not healthy."""
        return self.outcomes[rows, 1] != 0


_Carry: TypeAlias = tuple[list[Any], Record]  # the leaves of the run, and the results so far


def checked_step(
    objective: Any, placement: Placement, run: TrainState, batch: Tree, seed: jax.Array | None = None
) -> tuple[Any, ...]:
    """Make one step. Return the leaves of the new run, the loss, the aux by name, and whether the step was healthy.

    The params are not checked here. The host checks them once after each chunk, which is cheaper.
    """
    with tracing_for(gpu=placement.is_gpu()):
        after, loss, aux = step_with(run, objective, placement.split(batch), seed)
    checks = []
    # Some optimizers skip a batch whose gradient is not finite. If such an optimizer gives up, the params become NaN.
    if not optimizers.skips_bad_gradients(run.opt_state):
        checks.append(jnp.isfinite(loss))
    for old, new in zip(jax.tree.leaves(run.state), jax.tree.leaves(after.state), strict=True):
        if new is not old and jnp.issubdtype(new.dtype, jnp.inexact):
            checks.append(stays_finite(old, new))
    is_healthy = functools.reduce(jnp.logical_and, checks) if checks else jnp.ones((), bool)
    return jax.tree.leaves(placement.pin(after)), loss, named_aux(aux), is_healthy


def stays_finite(old: jax.Array, new: jax.Array) -> jax.Array:
    """Tell whether every finite entry of `old` is finite in `new`. So a state may hold a constant mask of -inf."""
    return (jnp.isfinite(new) | ~jnp.isfinite(old)).all()


def advance(
    run: list[Any], steps: list[Program], feed: Feed, record: Record, stop: Any, placement: Placement
) -> _Carry:
    """Train on the feed's batches from `record.used` up to `stop`. End early after a step that is not healthy.

    `run` is the leaves of a train state, and `steps` has the traced `checked_step` for each form of batch. `stop` is a
    traced value, so one compiled program serves any number of steps. The results are therefore the same, bit for bit,
    however a training is divided into calls.
    """

    def goes_on(carry: _Carry) -> jax.Array:
        _, record = carry
        has_batches = record.used < stop
        last_row = jnp.maximum(record.used - 1, 0)
        return has_batches & ~record.has_failed(last_row)

    def goes_on_with(form: int, carry: _Carry) -> jax.Array:
        _, record = carry
        return goes_on(carry) & (feed.form_at(record.used) == form)

    def each_form_in_turn(carry: _Carry) -> _Carry:
        # Each form has its own inner loop. With a `cond` in a single loop, XLA would copy the run at every step.
        for form, body in enumerate(bodies):
            carry = jax.lax.while_loop(functools.partial(goes_on_with, form), body, carry)
        return carry

    bodies = [functools.partial(_one_step, step, feed, form) for form, step in enumerate(steps)]
    outer_body = bodies[0] if len(steps) == 1 else each_form_in_turn
    run, record = jax.lax.while_loop(goes_on, outer_body, (run, record))
    return placement.pin(run), placement.gather(record)


def advance_by(
    run: list[Any], step: Program, feed: Feed, record: Record, form: Static, length: Static, placement: Placement
) -> _Carry:
    """Make exactly `length` steps on batches of one form. A step that is not healthy is recorded, but stops nothing.

    This is the loop for a GPU, where a loop of unknown length would wait for the host at every step.
    """
    body = functools.partial(_one_step, step, feed, form.value)
    run, record = repeat(body, (run, record), length.value)
    return placement.pin(run), placement.gather(record)


def _one_step(step: Program, feed: Feed, form: int, carry: _Carry) -> _Carry:
    """Train on the feed's next batch, and write the results into the record."""
    run, record = carry
    batch = feed.pick(form, record.used, run)
    run, loss, aux, is_healthy = step(run, batch)
    has_failed = (~is_healthy).astype(loss.dtype)
    outcomes = _write(record.outcomes, record.used, jnp.stack([loss, has_failed]))
    aux_rows = {name: _write(rows, record.used, aux.get(name)) for name, rows in record.aux.items()}
    return run, Record(record.used + 1, outcomes, aux_rows)


def empty_record(steps: list[Program], rows: int) -> Record:
    """Return a record of zeros for the results of `rows` steps."""
    outputs = [step.code.outputs for step in steps]
    aux_of_each_form = [aux for _, _, aux, _ in outputs]
    aux_rows = {}
    for name in set().union(*aux_of_each_form):
        aux_rows[name] = _room_for([aux.get(name) for aux in aux_of_each_form], rows)
    _, loss, _, _ = outputs[0]
    return Record(np.int32(0), np.zeros((rows, 2), loss.dtype), aux_rows)


def _room_for(values: list[jax.ShapeDtypeStruct | None], rows: int) -> np.ndarray | None:
    """Return zeros for `rows` values of one aux entry, given its shape and dtype for each form of batch.

    Return None if the entry cannot be stored: it must be a small array of numbers with the same shape for every form.
    """
    first = values[0]
    if first is None or any(value is None or value.shape != first.shape for value in values):
        return None
    is_number = jnp.issubdtype(first.dtype, jnp.number) or first.dtype == bool
    if not is_number or math.prod(first.shape) > MAX_AUX_SIZE:
        return None
    return np.zeros((rows, *first.shape), first.dtype)


def _write(rows: jax.Array | None, index: jax.Array, value: Any) -> jax.Array | None:
    """Return `rows` with `value` in row `index`. An aux that is not stored stays None."""
    if rows is None:
        return None
    value = jnp.asarray(value, rows.dtype)
    return jax.lax.dynamic_update_index_in_dim(rows, value, index, 0, allow_negative_indices=False)
