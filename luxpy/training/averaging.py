"""One number for all the validation data, from what was measured on its batches."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.errors import warn
from luxpy.core.inputs import unshare
from luxpy.core.padded import Padded
from luxpy.core.trees import Tree
from luxpy.training.batches import batch_size
from luxpy.training.joining import joined, sample_nodes, shape_of, steps_as_samples
from luxpy.training.losses.base import Formula, Loss
from luxpy.training.placement import Placement

_ROUNDING = 1e-4  # two ways to the same number agree to this in float32


def measured(metrics: Mapping[str, Any], pairs: list[Tree], placement: Placement) -> dict[str, np.ndarray]:
    """Return each metric of all the `(prediction, target)` of the batches."""

    def value_of(metric: Any, pair: Tree) -> np.ndarray:
        return np.asarray(metric(*placement.put(unshare(pair))), np.float64)

    if not metrics:
        return {}
    whole = pairs[0] if len(pairs) == 1 else joined(pairs)
    if whole is not None:
        whole = placement.put(whole)
        return {name: value_of(metric, whole) for name, metric in metrics.items()}

    # Sequences or grids of unequal size make no single array. They do as a list of steps, and that gives a metric's
    # value if the metric gives the same for each batch in both forms. Otherwise it is taken as a mean over samples.
    by_step = steps_as_samples(pairs)
    whole, values = by_step and joined(by_step), {}
    for name, metric in metrics.items():
        parts = [value_of(metric, pair) for pair in pairs]
        with contextlib.suppress(Exception):  # a metric need not accept that form
            if whole and np.allclose([value_of(metric, pair) for pair in by_step or ()], parts, _ROUNDING, 0):
                values[name] = value_of(metric, whole)
                continue
        if isinstance(metric, Loss) and metric.reduction == "sum":
            values[name] = np.sum(parts, axis=0)
            continue
        values[name] = np.average(parts, axis=0, weights=list(map(batch_size, pairs)))
        if not isinstance(metric, Formula):
            warn(
                f"The validation batches cannot be joined into one, so {name!r} is the mean of their values, weighted "
                "by their numbers of samples. That is right only for a mean over samples. Give the batches one shape, "
                "or pad them with lux.Padded."
            )
    return values


class Losses:
    """An objective's loss on each batch, and from those its loss on one big batch.

    An objective may be a mean over samples, a mean over real steps or a sum. To find out which, it is also evaluated on
    two of the batches joined. Only those two are kept.
    """

    def __init__(self) -> None:
        self._losses: list[float] = []
        self._counts: list[list[int]] = []
        self._pair: dict[int, Tree] = {}
        self._tolerance = _ROUNDING

    def add(self, loss: jax.Array, batch: Tree) -> None:
        """Note the next batch."""
        self._losses.append(float(loss))
        self._tolerance = max(self._tolerance, 4 * float(jnp.finfo(loss.dtype).eps))
        self._counts.append(_counts(batch))
        index = len(self._losses) - 1
        if index < 2:
            self._pair[index] = batch
        elif self._tells_apart(index) > self._tells_apart(max(self._pair)):
            self._pair = {0: self._pair[0], index: batch}

    def _tells_apart(self, index: int) -> float:
        """Return how much the ways to weigh a batch against the first one differ in their results."""
        shares = [b / max(1, a + b) for a, b in zip(self._counts[0], self._counts[index], strict=False)]
        return (max(shares) - min(shares)) * abs(self._losses[index] - self._losses[0])

    def total(self, loss_of: Callable[[Tree], float] | None) -> np.ndarray:
        """Return the loss of all the batches. `loss_of` is None for a model that carries a state between batches."""
        losses = np.array(self._losses)
        ways = [np.array(counts) for counts in zip(*self._counts, strict=False)]

        def combined(weights: np.ndarray | None, rows: Any = slice(None)) -> np.ndarray:
            if weights is None:
                return losses[rows].sum()
            counted = weights[rows] > 0  # the mean over a batch with no real step may be NaN
            return (losses[rows] * weights[rows])[counted].sum() / max(1, weights[rows].sum())

        chosen: np.ndarray | None = ways[0]
        if math.isfinite(truth := self._loss_of_the_pair(loss_of)):
            errors = [(abs(combined(way, list(self._pair)) - truth), way) for way in [*ways, None]]
            rounding = _ROUNDING / 100 * abs(truth)
            error, chosen = min(errors, key=lambda entry: max(entry[0], rounding))  # of equally good ones, the first
            if error > self._tolerance * abs(losses[list(self._pair)]).sum():
                chosen = ways[0]
                warn(
                    "The validation loss is a weighted mean over its batches, but the objective is no mean or sum over "
                    "samples or steps, so one big batch would give another number. Pass `validation` as one batch."
                )
        return combined(chosen)

    def _loss_of_the_pair(self, loss_of: Callable[[Tree], float] | None) -> float:
        """Return the loss of the two kept batches as one, or NaN if that cannot be had."""
        with contextlib.suppress(Exception):  # an objective need not accept a larger batch
            if loss_of and len(self._pair) == 2:
                pair = joined(jax.device_get(list(self._pair.values())))
                return math.nan if pair is None else loss_of(pair)
        return math.nan


def _counts(batch: Tree) -> list[int]:
    """Return what a batch might be weighted by, the most likely first: its target's real entries."""
    nodes = sample_nodes(batch)
    if not nodes:
        return [1]
    masks = [np.asarray(node.mask) for node in nodes if isinstance(node, Padded)]
    targets = sample_nodes(batch[-1]) if isinstance(batch, tuple | list) else []
    target = min(targets or nodes, key=lambda node: len(shape_of(node)))
    shape = shape_of(target)
    own = [target.mask] if isinstance(target, Padded) else [mask for mask in masks if mask.shape == shape[:2]]
    entries = int(np.sum(own[0])) * math.prod(shape[2:]) if own else math.prod(shape)
    return [entries, batch_size(batch), *(int(mask.sum()) for mask in masks)]
