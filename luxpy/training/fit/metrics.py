"""Computing each metric on all the validation data, from the predictions for its batches."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from luxpy.core.errors import warn
from luxpy.core.samples import unshare
from luxpy.core.trees import Tree
from luxpy.data.placement import Placement
from luxpy.losses.base import Formula, Loss
from luxpy.training.fit.batches import batch_size
from luxpy.training.fit.joining import joined, steps_as_samples
from luxpy.training.fit.weighting import ROUNDING, real_samples


def measured(
    metrics: Mapping[str, Any], pairs: list[Tree], placement: Placement, sample_axis: int = 0
) -> dict[str, np.ndarray]:
    """Return the value of each metric on all batches together. `pairs` has `(prediction, target)` for each batch.

    The predictions have their samples on `sample_axis`, which is not 0 for an ensemble.
    """
    if sample_axis:  # batches are joined along axis 0, but a metric must see the model's own order of axes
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

    # Sequences or grids of unequal size cannot be joined as they are. They can be joined if each time step or point is
    # made a sample. That is valid for a metric that gives the same value for each batch before and after the reshaping.
    reshaped = steps_as_samples(pairs) or []
    all_steps = joined(reshaped) if reshaped else None
    values = {}
    for name, metric in metrics.items():
        batch_values = [value_of(metric, pair) for pair in pairs]
        if all_steps is not None:
            with contextlib.suppress(Exception):  # the metric may reject the reshaped arrays
                reshaped_values = [value_of(metric, pair) for pair in reshaped]
                if np.allclose(reshaped_values, batch_values, rtol=ROUNDING, atol=0):
                    values[name] = value_of(metric, all_steps)
                    continue
        if isinstance(metric, Loss) and metric.reduction == "sum":
            values[name] = np.sum(batch_values, axis=0)
            continue

        # Any other metric is treated as a mean over samples. That is known to be right only for a built-in loss.
        count_samples = real_samples if isinstance(metric, Formula) else batch_size
        counts = [count_samples(pair) for pair in pairs]
        values[name] = np.average(batch_values, axis=0, weights=counts if any(counts) else None)
        if not isinstance(metric, Formula):
            warn(
                f"The validation batches cannot be joined into one batch, so {name!r} is averaged over the batches, "
                "weighted by their numbers of samples. That is right only if it is a mean over samples. Pass batches "
                "whose samples have the same shape, or pad them with lux.Padded."
            )
    return values


def _moved(tree: Tree, source: int, destination: int) -> Tree:
    """Move one axis of every array in a pytree."""
    return jax.tree.map(lambda leaf: np.moveaxis(leaf, source, destination), tree)


def _on_moved(metric: Any, sample_axis: int, prediction: Tree, target: Tree) -> Any:
    """Call a metric after moving the prediction's samples from axis 0 back to `sample_axis`."""
    return metric(_moved(prediction, 0, sample_axis), target)
