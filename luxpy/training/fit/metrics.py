"""A metric of all the validation data, from the predictions for its batches."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from luxpy.core.errors import warn
from luxpy.core.samples import unshare
from luxpy.core.trees import Tree
from luxpy.losses.base import Formula, Loss
from luxpy.training.fit.batches import batch_size
from luxpy.training.fit.joining import joined, steps_as_samples
from luxpy.training.fit.weighting import ROUNDING, real_samples
from luxpy.training.placement import Placement


def measured(
    metrics: Mapping[str, Any], pairs: list[Tree], placement: Placement, sample_axis: int = 0
) -> dict[str, np.ndarray]:
    """Return each metric of all the `(prediction, target)` of the batches.

    The predictions have their samples on `sample_axis`.
    """
    if sample_axis:  # batches are joined along axis 0, and a metric sees the model's own order of axes
        pairs = [(_moved(prediction, sample_axis, 0), target) for prediction, target in pairs]
        metrics = {name: functools.partial(_on_moved, metric, sample_axis) for name, metric in metrics.items()}

    def value_of(metric: Any, pair: Tree) -> np.ndarray:
        return np.asarray(metric(*placement.put(unshare(pair))), np.float64)

    if not metrics:
        return {}
    whole = pairs[0] if len(pairs) == 1 else joined(pairs)
    if whole is not None:
        whole = placement.put(unshare(whole))
        return {name: np.asarray(metric(*whole), np.float64) for name, metric in metrics.items()}

    # Sequences or grids of unequal size make no single array. They do as a list of steps, and that gives a metric's
    # value if the metric gives the same for each batch in both forms. Otherwise it is taken as a mean over samples.
    by_step = steps_as_samples(pairs)
    whole, values = by_step and joined(by_step), {}
    for name, metric in metrics.items():
        parts = [value_of(metric, pair) for pair in pairs]
        with contextlib.suppress(Exception):  # a metric need not accept that form
            if whole and np.allclose([value_of(metric, pair) for pair in by_step or ()], parts, ROUNDING, 0):
                values[name] = value_of(metric, whole)
                continue
        if isinstance(metric, Loss) and metric.reduction == "sum":
            values[name] = np.sum(parts, axis=0)
            continue
        counts = list(map(real_samples if isinstance(metric, Formula) else batch_size, pairs))
        values[name] = np.average(parts, axis=0, weights=counts if any(counts) else None)
        if not isinstance(metric, Formula):
            warn(
                f"The validation batches cannot be joined into one, so {name!r} is the mean of their values, weighted "
                "by their numbers of samples. That is right only for a mean over samples. Give the batches one shape, "
                "or pad them with lux.Padded."
            )
    return values


def _moved(tree: Tree, source: int, destination: int) -> Tree:
    return jax.tree.map(lambda leaf: np.moveaxis(leaf, source, destination), tree)


def _on_moved(metric: Any, sample_axis: int, prediction: Tree, target: Tree) -> Any:
    return metric(_moved(prediction, 0, sample_axis), target)
