"""Measuring a run on held-out data, with the numbers that one big batch would give."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_key, numbers_of
from luxpy.backend.programs import trace, tracing_afresh
from luxpy.core.errors import ArgumentError, StructureError
from luxpy.core.modes import testmode
from luxpy.core.samples import unshare
from luxpy.core.trees import Tree, describe, structure_of
from luxpy.losses.base import Loss
from luxpy.training.compiling import Compiled
from luxpy.training.fit.batches import Kind, drawing, kind_of, no_batches, read, size_in_bytes
from luxpy.training.fit.metrics import measured
from luxpy.training.fit.weighting import Losses
from luxpy.training.loader import as_batch
from luxpy.training.objective import check_scalar, evaluate, split_batch
from luxpy.training.placement import Placement
from luxpy.training.step import TrainState

Metrics = Mapping[str, Callable[[Any, Any], Any]]


class Validation:
    """Measures the loss and the metrics in test mode.

    The batches are read one at a time, and the model's state is carried from each to the next. Their predictions and
    targets are kept, so that a metric or a `Loss` sees them all at once.
    """

    def __init__(
        self, data: Any, objective: Any, metrics: Metrics | None, key: jax.Array, placement: Placement
    ) -> None:
        self._metrics, self._placement = _check_metrics(metrics), placement
        self._is_loss = isinstance(objective, Loss)
        if self._is_loss:
            self._metrics = {"loss": objective, **self._metrics}
        self._open = _opener(data, key, placement)
        # Opening a user's loader may have effects, so that waits for the first evaluation.
        self._can_look_ahead = kind_of(data, "validation") != Kind.ITERABLE or isinstance(data, list | Iterator)
        self._evaluations = 0
        is_loss, has_metrics = self._is_loss, bool(self._metrics)

        def on_batch(run: TrainState, batch: Tree) -> tuple[Any, Any, list[Any]]:
            """Return the objective's loss, the prediction, and those leaves of the state that have changed."""
            loss, prediction, batch = None, None, placement.split(batch)
            if has_metrics:
                prediction, state = run.model(split_batch(unshare(batch))[0], run.params, run.state)
            if not is_loss:
                loss, (state, _) = evaluate(objective, run.model, run.params, run.state, batch)
            pairs = zip(jax.tree.leaves(state), jax.tree.leaves(run.state), strict=True)
            return placement.gather((loss, prediction, [None if new is old else new for new, old in pairs]))

        self._on_batch = Compiled(on_batch, placement)

    def check(self, run: TrainState) -> None:
        """Trace the first batch, so that data which does not fit fails before the training rather than after it."""
        if not self._can_look_ahead:
            return
        if (first := next(self._open(), no_batches)) is no_batches:
            raise no_batches("validation")
        prediction = self._on_batch.program(_to_test(run), self._placement.as_argument(first)).code.outputs[1]
        if self._is_loss:
            target = unshare(split_batch(first)[1])
            trace(lambda *pair: check_scalar(self._metrics["loss"](*pair)), prediction, target)

    def __call__(self, run: TrainState) -> dict[str, Any]:
        first = run = _to_test(run)

        def loss_of(batch: Tree) -> float:
            """Return the loss of batches that were joined. Those of a model that carries a state cannot be."""
            with contextlib.suppress(Exception):  # an objective need not accept a larger batch
                if run is first:
                    return float(self._on_batch(first, self._placement.as_argument(batch))[0])
            return math.nan

        losses, pairs = None, []
        for batch in self._open():
            loss, prediction, changes = self._on_batch(run, self._placement.as_argument(batch))
            run = _with_changes(run, changes)
            if losses:
                losses.add(loss, batch)
            elif not self._is_loss:
                losses = Losses(loss_of, loss, batch)
            if self._metrics:
                pairs.append(jax.tree.map(_on_host, (prediction, split_batch(batch)[1])))
        if not (losses or pairs):
            raise _empty_again() if self._evaluations else no_batches("validation")
        self._evaluations += 1
        with tracing_afresh():
            return ({"loss": losses.total()} if losses else {}) | measured(self._metrics, pairs, self._placement)


def _empty_again() -> ArgumentError:
    return ArgumentError(
        "expects `validation` to give its batches at every evaluation, but it is empty the second time. "
        "Pass a list of them, or `iter(validation)`, whose batches are kept."
    )


def _opener(data: Any, key: jax.Array, placement: Placement) -> Callable[[], Iterator[Tree]]:
    """Return the function that starts a pass over the data."""
    match kind_of(data, "validation"):
        case Kind.ONE_BATCH:
            kept = [as_batch(data)]
        case Kind.FUNCTION:  # one draw, the same at each evaluation, with a key that no training step has
            key, step = jax.random.fold_in(key, 2**32 - 1), jnp.zeros((), jnp.int32)
            with tracing_afresh():
                kept = [drawing(data, placement)(jax.random.fold_in(key, step), step)]
        case Kind.LOADER if data._stream is not False:
            return lambda: data._epoch(None)
        case Kind.LOADER:
            kept = list(data._epoch(None))
        case Kind.ITERABLE if isinstance(data, Iterator):
            kept = list(read(data))
        case _:
            return lambda: read(data)
    if size_in_bytes(kept) <= placement.room():
        kept = jax.tree.map(lambda leaf: placement.put(leaf) if np.ndim(leaf) else leaf, kept)
    return lambda: iter(kept)


def _on_host(leaf: Any) -> Any:
    """Return an array in NumPy. A plain number stays as it is, since a loss takes only that as the target of all."""
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and not is_key(leaf) and not leaf.weak_type else leaf


def _to_test(run: TrainState) -> TrainState:
    return run.replace(state=testmode(run.state), opt_state=None)


def _with_changes(run: TrainState, changes: list[Any]) -> TrainState:
    """Return the run with its new state, or the very same run if no number in it has changed."""
    pairs = list(zip(jax.tree.leaves(run.state), changes, strict=True))
    if all(new is None or np.array_equal(numbers_of(old), numbers_of(new)) for old, new in pairs):
        return run
    leaves = [old if new is None else new for old, new in pairs]
    return run.replace(state=structure_of(run.state).unflatten(leaves))


def _check_metrics(metrics: Any) -> Metrics:
    metrics = {} if metrics is None else metrics
    is_function = (
        [callable(f) and not isinstance(f, type) for f in metrics.values()] if isinstance(metrics, Mapping) else [False]
    )
    if not all(is_function) or "loss" in metrics:
        raise StructureError(
            f"expects `metrics` to be a dict of functions f(prediction, target), none named 'loss', but got "
            f"{describe(metrics)}. Write it as {{'error': lux.RelativeL2Loss()}}."
        )
    return metrics
