"""Measuring a `Loss` and the metrics. The model runs batch by batch, and its predictions are joined."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from luxpy.backend.leaves import is_key
from luxpy.backend.programs import trace, tracing_afresh
from luxpy.core.errors import StructureError
from luxpy.core.samples import Shared, map_samples, unshare
from luxpy.core.trees import Tree, describe, structure_of
from luxpy.data.placement import Placement
from luxpy.losses.base import Loss, call_with_target
from luxpy.training.fit.batchwise import Batchwise
from luxpy.training.fit.joining import (
    CannotJoin,
    Combine,
    combined,
    is_node,
    joined,
    sample_count,
    sample_shapes,
    shape_of,
    undeclared,
)
from luxpy.training.objective import check_scalar, split_batch
from luxpy.training.step import TrainState

Metrics: TypeAlias = Mapping[str, Callable[[Any, Any], Any]]


def check_metrics(metrics: Any) -> Metrics:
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


class MetricValues:
    """The value of each metric on all validation batches. An objective that is a `Loss` is the metric `"loss"`."""

    def __init__(self, metrics: Metrics, combine: Combine, placement: Placement) -> None:
        self._metrics = metrics
        self._combine = combine
        self._placement = placement
        self.model = Batchwise(_predict, placement)
        self.must_join = not all(combine.rule(name) or _adds_up(metric) for name, metric in metrics.items())

    def start(self, run: TrainState, *, is_rehearsal: bool) -> None:
        """Begin an evaluation."""
        self.model.start(run, is_rehearsal=is_rehearsal)
        self._is_rehearsal = is_rehearsal
        self._pairs: list[tuple[Tree, Tree]] = []
        self._counts: list[int] = []
        self._axes: list[int | None] = []

    @property
    def compares_outputs(self) -> bool:
        """Whether the last evaluation joined an output without samples, which only its real values can decide."""
        return self.must_join and None in self._axes

    def add(self, batch: Tree) -> None:
        """Keep the prediction and the target of the next batch."""
        x, target = split_batch(batch)
        self._pairs.append(jax.tree.map(_on_host, (self.model(x), target)))
        shapes = sample_shapes(target) or sample_shapes(x)
        self._counts.append(shapes[0][0] if shapes else 1)
        if len(self._pairs) == 2:  # a single batch needs no joining
            self._axes = self._sample_axes(x, self._counts[-1])

    def finish(self) -> dict[str, Any]:
        """Return the values by name. In a rehearsal they are None."""
        pairs, self._pairs = self._pairs, []
        whole = None
        try:
            whole = self._joined(pairs)
        except CannotJoin as reason:
            names = [name for name, f in self._metrics.items() if not (self._combine.rule(name) or _adds_up(f))]
            if names:
                raise undeclared(names, reason) from None
        if self._is_rehearsal:
            if "loss" in self._metrics:
                trace(lambda *pair: check_scalar(call_with_target(self._metrics["loss"], *pair)), *unshare(pairs[0]))
            return dict.fromkeys(self._metrics)

        values = {}
        whole = self._placement.put(unshare(whole))
        with tracing_afresh():
            for name, metric in self._metrics.items():
                if whole is None or name in self._combine.by_name:
                    values[name] = self._batch_by_batch(name, pairs)
                else:
                    values[name] = np.asarray(call_with_target(metric, *whole), np.float64)
        return values

    def _batch_by_batch(self, name: str, pairs: list[tuple[Tree, Tree]]) -> np.ndarray:
        """Return a metric's value from its values on the batches."""
        metric: Any = self._metrics[name]
        is_exact = _adds_up(metric) and name not in self._combine.by_name
        values, weights = [], []
        for pair, count in zip(pairs, self._counts, strict=True):
            pair = self._placement.put(unshare(pair))
            values.append(call_with_target(metric, *pair))
            weights.append(metric._lux_divisor(*pair) if is_exact else count)
        rule = metric.reduction if is_exact else self._combine.rule(name)
        return combined(rule, values, weights if any(weights) else self._counts)

    def _joined(self, pairs: list[tuple[Tree, Tree]]) -> tuple[Tree, Tree]:
        """Return the prediction and the target for all samples, or raise `CannotJoin`."""
        if len(pairs) == 1:
            return pairs[0]
        predictions, targets = zip(*pairs, strict=True)
        for target in targets:
            sample_count(target)  # an array that lacks its `Shared` mark must not be concatenated
        structure = structure_of(predictions[1], is_node)
        if any(structure_of(prediction, is_node) != structure for prediction in predictions):
            raise CannotJoin("the predictions differ in their structure")

        columns = zip(*map(structure.flatten_up_to, predictions), strict=True)
        nodes = [_joined_along(axis, column) for axis, column in zip(self._axes, columns, strict=True)]
        return structure.unflatten(nodes), joined(targets)

    def _sample_axes(self, x: Tree, count: int) -> list[int | None]:
        """Return the axis of samples for each node of the prediction, or None for a node that has no such axis.

        It is the first axis that grows if the model is traced with one more sample. For an ensemble, that is axis 1.
        """

        def with_one_more(leaf: Any) -> Any:
            if np.shape(leaf)[:1] != (count,):
                return leaf
            return jax.ShapeDtypeStruct((count + 1, *leaf.shape[1:]), jax.typeof(leaf).dtype)

        def shapes_for(x: Tree) -> list[tuple[int, ...]]:
            return list(map(shape_of, jax.tree.leaves(self.model.shapes(x), is_leaf=is_node)))

        shapes = shapes_for(x)
        try:
            pairs = zip(shapes, shapes_for(map_samples(with_one_more, x)), strict=True)
            grown = [np.flatnonzero(np.not_equal(shape, longer)) for shape, longer in pairs]
        except Exception:  # a model that is built for a fixed number of samples may raise any error
            grown = []
        if not any(map(len, grown)):  # then every output follows luxpy's rule, which puts the samples first
            return [0 if shape else None for shape in shapes]
        return [int(axes[0]) if len(axes) else None for axes in grown]


def _predict(run: TrainState, x: Tree) -> tuple[Tree, Tree]:
    return run.model(unshare(x), run.params, run.state)


def _adds_up(metric: Any) -> bool:
    return isinstance(metric, Loss) and metric._lux_adds_up()


def _joined_along(axis: int | None, column: tuple[Any, ...]) -> Any:
    """Join the nodes of one column along `axis`. If `axis` is None, they must all be equal."""
    if axis is None:
        try:
            return unshare(joined([Shared(node) for node in column]))
        except CannotJoin:
            raise CannotJoin("an output of the model has no axis of samples, and differs between them") from None
    if axis == 0:
        return joined(column)
    whole = joined([_moved(node, axis, 0) for node in column])
    return _moved(whole, 0, axis)


def _moved(node: Any, source: int, destination: int) -> Any:
    return jax.tree.map(lambda leaf: np.moveaxis(leaf, source, destination), node)


def _on_host(leaf: Any) -> Any:
    """Convert a JAX array to NumPy, unless it is a key or weakly typed.

    A weakly typed array comes from a Python number. A loss broadcasts such a target, but would reject a NumPy array.
    """
    if isinstance(leaf, jax.Array) and not is_key(leaf) and not leaf.weak_type:
        return np.asarray(leaf)
    return leaf
