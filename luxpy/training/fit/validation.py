"""Measuring a run on held-out data, with the numbers that one big batch would give."""

import contextlib
import functools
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
from luxpy.training import seeds
from luxpy.training.compiling import Compiled
from luxpy.training.fit.batches import Kind, batch_size, drawing, kind_of, no_batches, read, size_in_bytes, takes_run
from luxpy.training.fit.joining import joined
from luxpy.training.fit.metrics import measured
from luxpy.training.fit.weighting import NOISE, ROUNDING, Totals
from luxpy.training.loader import as_batch
from luxpy.training.objective import check_scalar, evaluate, named_aux, split_batch, takes_key
from luxpy.training.placement import Placement
from luxpy.training.step import TrainState

Metrics = Mapping[str, Callable[[Any, Any], Any]]


class Validation:
    """Measures the loss, the metrics and the objective's scalar aux, in test mode and with the run's `eval_params`.

    The batches are read one at a time, and the model's state is carried from each to the next. Their predictions and
    targets are kept, so that a metric or a `Loss` sees them all at once.
    """

    def __init__(
        self, data: Any, objective: Any, metrics: Metrics | None, key: jax.Array, placement: Placement
    ) -> None:
        self._metrics, self._placement = _check_metrics(metrics), placement
        self._is_loss, self._is_random = isinstance(objective, Loss), takes_key(objective)
        if self._is_loss:
            self._metrics = {"loss": objective, **self._metrics}
        self._open = _opener(data, key, placement)
        # Opening a user's loader may have effects, so that waits for the first evaluation.
        self._can_look_ahead = kind_of(data, "validation") != Kind.ITERABLE or isinstance(data, list | Iterator)
        self._evaluations = 0
        self._sample_axis: int | None = None
        is_loss, has_metrics, metric_names = self._is_loss, bool(self._metrics), set(self._metrics)
        make_key = functools.partial(seeds.for_validation_objective, key)

        def on_batch(run: TrainState, batch: Tree) -> tuple[dict[str, Any], Any, list[Any]]:
            """Return the objective's numbers, the prediction, and those leaves of the state that have changed."""
            numbers, prediction, batch = {}, None, placement.split(batch)
            if has_metrics:
                prediction, state = run.model(split_batch(unshare(batch))[0], run.params, run.state)
            if not is_loss:
                loss, (state, aux) = evaluate(objective, run.model, run.params, run.state, batch, make_key)
                numbers = {name: value for name, value in _real_scalars(aux).items() if name not in metric_names}
                numbers["loss"] = loss
            pairs = zip(jax.tree.leaves(state), jax.tree.leaves(run.state), strict=True)
            return placement.gather((numbers, prediction, [None if new is old else new for new, old in pairs]))

        self._on_batch = Compiled(on_batch, placement)

    def check(self, run: TrainState) -> list[str] | None:
        """Trace the first batch, so that data which does not fit fails before the training rather than after it.

        Return the names that an evaluation will give, if they can be known yet.
        """
        if not self._can_look_ahead:
            return list(self._metrics) if self._is_loss else None
        if (first := next(self._open(run), no_batches)) is no_batches:
            raise no_batches("validation")
        numbers, prediction, _ = self._on_batch.program(_to_test(run), self._placement.as_argument(first)).code.outputs
        if self._is_loss:
            target = unshare(split_batch(first)[1])
            trace(lambda *pair: check_scalar(self._metrics["loss"](*pair)), prediction, target)
        return [*numbers, *self._metrics]

    def __call__(self, given: TrainState) -> tuple[dict[str, Any], dict[str, float]]:
        """Return the loss with the metrics, and the aux."""
        first = run = _to_test(given)

        def numbers_of_joined(batch: Tree) -> dict[str, Any]:
            """Return the objective's numbers for batches that were joined, if they can be compared with the parts'.

            They cannot be for a model that carries a state.
            """
            with contextlib.suppress(Exception):  # an objective need not accept a larger batch
                if run is first:
                    return self._on_batch(first, self._placement.as_argument(batch))[0]
            return {}

        totals, pairs = None, []
        for batch in self._open(given):
            numbers, prediction, changes = self._on_batch(run, self._placement.as_argument(batch))
            run = _with_changes(run, changes)
            if totals:
                totals.add(numbers, batch)
            elif not self._is_loss:
                totals = Totals(numbers_of_joined, numbers, batch, NOISE if self._is_random else ROUNDING)
            if self._metrics:
                pairs.append(jax.tree.map(_on_host, (prediction, split_batch(batch)[1])))
                if self._sample_axis is None and len(pairs) == 2:
                    self._sample_axis = self._find_sample_axis(run, batch, prediction)
        if not (totals or pairs):
            raise _empty_again() if self._evaluations else no_batches("validation")
        self._evaluations += 1
        aux = totals.by_name() if totals else {}
        values = {"loss": aux.pop("loss")} if totals else {}
        with tracing_afresh():
            return values | measured(self._metrics, pairs, self._placement, self._sample_axis or 0), aux

    def _find_sample_axis(self, run: TrainState, batch: Tree, prediction: Tree) -> int:
        """Return the axis of the prediction that has the samples. An ensemble's has the members before them.

        Where the shapes leave a doubt, the model is traced with twice the samples, to see which axis grows.
        """
        size, shapes = batch_size(batch), [np.shape(leaf) for leaf in jax.tree.leaves(prediction)]
        if not all(size in shape[1:] for shape in shapes):
            return 0
        with contextlib.suppress(Exception):  # a model need not accept a larger batch
            twice = self._placement.as_argument(joined(jax.device_get([batch, batch])))
            grown = jax.tree.leaves(self._on_batch.program(run, twice).code.outputs[1])
            changed = [np.not_equal(shape, leaf.shape) for shape, leaf in zip(shapes, grown, strict=True)]
            return min(int(np.argmax(axes)) for axes in changed)
        return 0


def _real_scalars(aux: Tree) -> dict[str, Any]:
    scalars = {name: jnp.asarray(leaf) for name, leaf in named_aux(aux).items() if np.ndim(leaf) == 0}
    return {name: leaf for name, leaf in scalars.items() if not (is_key(leaf) or jnp.iscomplexobj(leaf))}


def _empty_again() -> ArgumentError:
    return ArgumentError(
        "expects `validation` to give its batches at every evaluation, but it is empty the second time. "
        "Pass a list of them, or `iter(validation)`, whose batches are kept."
    )


def _opener(data: Any, key: jax.Array, placement: Placement) -> Callable[[TrainState], Iterator[Tree]]:
    """Return the function that starts a pass over the data, for a run."""
    match kind_of(data, "validation"):
        case Kind.ONE_BATCH:
            kept = [as_batch(data)]
        case Kind.FUNCTION:  # its key and step are the same at each evaluation
            key, step = seeds.for_validation_data(key), jnp.zeros((), jnp.int32)
            if takes_run(data):
                draw = Compiled(drawing(data, placement), placement)
                return lambda run: iter([draw(*placement.put((key, step)), run)])
            with tracing_afresh():
                kept = [drawing(data, placement)(key, step, None)]
        case Kind.LOADER if data._stream is not False:
            return lambda _: data._epoch(None)
        case Kind.LOADER:
            kept = list(data._epoch(None))
        case Kind.ITERABLE if isinstance(data, Iterator):
            kept = list(read(data))
        case _:
            return lambda _: read(data)
    if size_in_bytes(kept) <= placement.room():
        kept = jax.tree.map(lambda leaf: placement.put(leaf) if np.ndim(leaf) else leaf, kept)
    return lambda _: iter(kept)


def _on_host(leaf: Any) -> Any:
    """Return an array in NumPy. A plain number stays as it is, since a loss takes only that as the target of all."""
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and not is_key(leaf) and not leaf.weak_type else leaf


def _to_test(run: TrainState) -> TrainState:
    return run.replace(params=run.eval_params, state=testmode(run.state), opt_state=None)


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
