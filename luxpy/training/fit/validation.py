"""Measuring a run on held-out data.

The aim is that data in several batches gives the same values as one large batch. For a `Loss` and for metrics,
metrics.py joins the predictions. For a user's objective, weighting.py combines the values of the batches.
"""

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
from luxpy.data.loader import as_batch
from luxpy.data.placement import Placement
from luxpy.losses.base import Loss
from luxpy.training import seeds
from luxpy.training.compiling import Compiled
from luxpy.training.fit.batches import Kind, batch_size, drawing, kind_of, no_batches, read, size_in_bytes, takes_run
from luxpy.training.fit.joining import joined
from luxpy.training.fit.metrics import measured
from luxpy.training.fit.weighting import NOISE, ROUNDING, Totals
from luxpy.training.objective import check_scalar, evaluate, named_aux, split_batch, takes_key
from luxpy.training.step import TrainState

Metrics = Mapping[str, Callable[[Any, Any], Any]]


class Validation:
    """Measures the loss, the metrics and the objective's scalar aux, in test mode and with the run's `eval_params`.

    The batches are read one at a time, and the model's state is carried from each batch to the next. The predictions
    and targets are kept, so that a metric sees all of them at once. An objective that is a `Loss` is treated as the
    metric `"loss"`.
    """

    def __init__(
        self, data: Any, objective: Any, metrics: Metrics | None, key: jax.Array, placement: Placement
    ) -> None:
        self._metrics = _check_metrics(metrics)
        self._placement = placement
        self._is_loss = isinstance(objective, Loss)
        self._is_random = takes_key(objective)
        if self._is_loss:
            self._metrics = {"loss": objective, **self._metrics}
        self._open = _opener(data, key, placement)
        # Calling `iter` on a user's loader may have side effects, so `check` must not read from such a loader.
        self._can_look_ahead = kind_of(data, "validation") != Kind.ITERABLE or isinstance(data, list | Iterator)
        self._evaluations = 0
        self._sample_axis: int | None = None

        # `on_batch` uses these and not `self`, which would make a reference cycle that keeps the data in memory.
        is_loss = self._is_loss
        metric_names = set(self._metrics)
        make_key = functools.partial(seeds.for_validation_objective, key)

        def on_batch(run: TrainState, batch: Tree) -> tuple[dict[str, Any], Any, list[Any]]:
            """Return the objective's scalars by name, the prediction, and the leaves of the new state.

            A leaf that the model has passed through is None.
            """
            batch = placement.split(batch)
            numbers = {}
            prediction = None
            if metric_names:
                x, _ = split_batch(unshare(batch))
                prediction, state = run.model(x, run.params, run.state)
            if not is_loss:
                loss, (state, aux) = evaluate(objective, run.model, run.params, run.state, batch, make_key)
                numbers = {name: value for name, value in _real_scalars(aux).items() if name not in metric_names}
                numbers["loss"] = loss
            pairs = zip(jax.tree.leaves(state), jax.tree.leaves(run.state), strict=True)
            changes = [None if new is old else new for new, old in pairs]
            return placement.gather((numbers, prediction, changes))

        self._on_batch = Compiled(on_batch, placement)

    def check(self, run: TrainState) -> list[str] | None:
        """Trace the first batch, so that unsuitable data raises an error before the training starts.

        Return the names that an evaluation will give, or None if they are not known yet.
        """
        if not self._can_look_ahead:
            return list(self._metrics) if self._is_loss else None
        missing = object()
        first = next(self._open(run), missing)
        if first is missing:
            raise no_batches("validation")
        program = self._on_batch.program(_to_test(run), self._placement.as_argument(first))
        numbers, prediction, _ = program.code.outputs
        if self._is_loss:
            _, target = split_batch(first)
            trace(lambda *pair: check_scalar(self._metrics["loss"](*pair)), prediction, unshare(target))
        return [*numbers, *self._metrics]

    def __call__(self, given: TrainState) -> tuple[dict[str, Any], dict[str, float]]:
        """Return two dicts: the loss together with the metrics, and the objective's scalar aux."""
        initial = _to_test(given)
        run = initial  # `run` stays this very object for as long as no batch changes the model's state

        def numbers_of_joined(batch: Tree) -> dict[str, Any]:
            """Return the objective's scalars for joined batches, or an empty dict if they are not available.

            Once a batch has changed the model's state, they cannot be compared with those of the separate batches.
            """
            with contextlib.suppress(Exception):  # the objective may reject a larger batch
                if run is initial:
                    numbers, _, _ = self._on_batch(initial, self._placement.as_argument(batch))
                    return numbers
            return {}

        totals = None  # for a user's objective
        pairs = []  # `(prediction, target)` of each batch, for the metrics
        for batch in self._open(given):
            numbers, prediction, changes = self._on_batch(run, self._placement.as_argument(batch))
            run = _with_changes(run, changes)
            if totals:
                totals.add(numbers, batch)
            elif not self._is_loss:
                totals = Totals(numbers_of_joined, numbers, batch, NOISE if self._is_random else ROUNDING)
            if self._metrics:
                _, target = split_batch(batch)
                pairs.append(jax.tree.map(_on_host, (prediction, target)))
                if self._sample_axis is None and len(pairs) == 2:  # a single batch needs no joining
                    self._sample_axis = self._find_sample_axis(run, batch, prediction)
        if not (totals or pairs):
            raise _empty_again() if self._evaluations else no_batches("validation")
        self._evaluations += 1

        values = {}
        aux = {}
        if totals:
            aux = totals.by_name()
            values["loss"] = aux.pop("loss")
        with tracing_afresh():
            metric_values = measured(self._metrics, pairs, self._placement, self._sample_axis or 0)
        return values | metric_values, aux

    def _find_sample_axis(self, run: TrainState, batch: Tree, prediction: Tree) -> int:
        """Return the axis of the prediction that has the samples. For an ensemble it comes after the axis of members.

        If a later axis has the batch's size, the model is traced with twice the samples to see which axis grows.
        """
        size = batch_size(batch)
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(prediction)]
        if not all(size in shape[1:] for shape in shapes):
            return 0
        with contextlib.suppress(Exception):  # the model may reject a larger batch
            doubled = self._placement.as_argument(joined(jax.device_get([batch, batch])))
            _, doubled_prediction, _ = self._on_batch.program(run, doubled).code.outputs
            first_grown_axes = []
            for shape, leaf in zip(shapes, jax.tree.leaves(doubled_prediction), strict=True):
                has_grown = np.not_equal(shape, leaf.shape)
                first_grown_axes.append(int(np.argmax(has_grown)))
            return min(first_grown_axes)
        return 0


def _real_scalars(aux: Tree) -> dict[str, Any]:
    """Return the entries of an aux that are real scalars, by name."""
    scalars = {name: jnp.asarray(leaf) for name, leaf in named_aux(aux).items() if np.ndim(leaf) == 0}
    return {name: leaf for name, leaf in scalars.items() if not (is_key(leaf) or jnp.iscomplexobj(leaf))}


def _empty_again() -> ArgumentError:
    return ArgumentError(
        "expects `validation` to give its batches at every evaluation, but it is empty the second time. "
        "Pass a list of batches, or pass `iter(validation)`: fit keeps the batches of an iterator."
    )


def _opener(data: Any, key: jax.Array, placement: Placement) -> Callable[[TrainState], Iterator[Tree]]:
    """Return a function that takes a run and starts a pass over the validation data.

    Batches that are made only once are kept, on the device if there is room.
    """
    match kind_of(data, "validation"):
        case Kind.ONE_BATCH:
            kept = [as_batch(data)]
        case Kind.FUNCTION:  # it gives one batch, from the same key and step at every evaluation
            key = seeds.for_validation_data(key)
            step = jnp.zeros((), jnp.int32)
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
    """Convert a JAX array to NumPy, unless it is a key or weakly typed.

    A weakly typed array comes from a Python number. A loss broadcasts such a target, but would reject a NumPy array.
    """
    if isinstance(leaf, jax.Array) and not is_key(leaf) and not leaf.weak_type:
        return np.asarray(leaf)
    return leaf


def _to_test(run: TrainState) -> TrainState:
    """Return the run as validation uses it: with its `eval_params`, in test mode, and without the optimizer's state."""
    return run.replace(params=run.eval_params, state=testmode(run.state), opt_state=None)


def _with_changes(run: TrainState, changes: list[Any]) -> TrainState:
    """Return the run with the changed leaves of its state, or the same object if no value in the state has changed."""
    pairs = list(zip(jax.tree.leaves(run.state), changes, strict=True))
    if all(new is None or np.array_equal(numbers_of(old), numbers_of(new)) for old, new in pairs):
        return run
    leaves = [old if new is None else new for old, new in pairs]
    return run.replace(state=structure_of(run.state).unflatten(leaves))


def _check_metrics(metrics: Any) -> Metrics:
    """Require a dict of functions. None stands for an empty dict."""
    if metrics is None:
        return {}
    has_functions = isinstance(metrics, Mapping) and all(
        callable(metric) and not isinstance(metric, type) for metric in metrics.values()
    )
    if not has_functions or "loss" in metrics:
        raise StructureError(
            "expects `metrics` to be a dict of functions f(prediction, target), without the name 'loss', but got "
            f"{describe(metrics)}. Pass a dict such as {{'error': lux.RelativeL2Loss()}}."
        )
    return metrics
