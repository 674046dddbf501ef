"""An objective's loss on one big batch, from its losses on the parts.

An objective may be a mean over samples, a mean over real steps, a weighted mean or a sum, and only its results tell
which. So wherever those would differ, it is also evaluated on the first batch joined with another.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_key
from luxpy.core.errors import warn
from luxpy.core.padded import Padded
from luxpy.core.trees import Tree
from luxpy.training.fit.batches import batch_size
from luxpy.training.fit.joining import joined, sample_nodes, shape_of

ROUNDING = 1e-4  # two ways to the same number agree to this in float32
_SUM = -1  # the way that adds the losses up; every other way is an index into a batch's weights


class Losses:
    """The losses of the batches so far, and the ways to combine them that are still possible.

    It keeps two batches: the first, and the one whose loss differs most from that. `loss_of` evaluates the objective on
    another batch, and gives NaN if it cannot.
    """

    def __init__(self, loss_of: Callable[[Tree], float], first_loss: jax.Array, first_batch: Tree) -> None:
        self._loss_of, self._losses = loss_of, [float(first_loss)]
        self._rounding = max(ROUNDING, 4 * float(jnp.finfo(first_loss.dtype).eps))
        self._first, self._farthest = first_batch, (0, first_batch)
        self._weights: list[list[float]] = []
        self._ways: list[int] = []
        self._can_join = True

    def add(self, loss: jax.Array, batch: Tree) -> None:
        """Note the next batch."""
        if not self._weights:
            self._weights = [_weights_of(self._first)]
            self._ways = [*range(len(self._weights[0])), _SUM]
        index = len(self._losses)
        self._losses.append(float(loss))
        self._weights.append(_weights_of(batch))
        self._ways = [way for way in self._ways if way < len(self._weights[-1])]
        if self._distance(index) >= self._distance(self._farthest[0]):
            self._farthest = index, batch
        if self._disagree(self._ways, [0, index]):
            self._test(index, batch)

    def total(self) -> float:
        """Return the loss of all the batches as one."""
        rows = list(range(len(self._losses)))
        if len(rows) == 1:
            return self._losses[0]
        self._test(*self._farthest)
        if not self._can_join:
            twice = self._loss_of_joined(self._first)
            if self._losses[0] and math.isclose(twice, 2 * self._losses[0], rel_tol=self._rounding):
                return self._combined(_SUM, rows)
            targets = range(min(len(_targets(self._first)), *map(len, self._weights)))
            self._ways = [] if self._disagree(list(targets), rows) else [0]
        if not self._ways:
            warn(
                "The validation loss is a weighted mean over its batches. fit could not confirm that the objective is "
                "a mean or a sum over samples or steps, so one big batch may give another number. "
                "Pass `validation` as one batch."
            )
        return self._combined(self._ways[0] if self._ways else 0, rows)

    def _distance(self, index: int) -> float:
        return abs(self._losses[index] - self._losses[0])

    def _combined(self, way: int, rows: list[int]) -> float:
        if way == _SUM:
            return sum(self._losses[row] for row in rows)
        weights = {row: self._weights[row][way] for row in rows}
        # A batch with no real step does not count, even if its own mean is NaN.
        total = sum(weight * self._losses[row] for row, weight in weights.items() if weight)
        return total / (sum(weights.values()) or 1)

    def _tolerance(self, rows: list[int]) -> float:
        return self._rounding * max(abs(self._losses[row]) for row in rows)

    def _disagree(self, ways: list[int], rows: list[int]) -> bool:
        results = [self._combined(way, rows) for way in ways]
        return len(results) > 1 and max(results) - min(results) > 2 * self._tolerance(rows)

    def _test(self, index: int, batch: Tree) -> None:
        """Keep the ways that give the objective's own loss on the first batch and another one as one."""
        truth = self._loss_of_joined(batch) if self._can_join else math.nan
        self._can_join = math.isfinite(truth)
        if self._can_join:
            rows = [0, index]
            self._ways = [way for way in self._ways if abs(self._combined(way, rows) - truth) <= self._tolerance(rows)]

    def _loss_of_joined(self, batch: Tree) -> float:
        pair = joined(jax.device_get([self._first, batch]))
        return math.nan if pair is None else self._loss_of(pair)


def _targets(batch: Tree) -> list[Any]:
    """Return the arrays that may be a batch's target, the most likely first."""
    after_the_input = sample_nodes(batch[1:]) if isinstance(batch, tuple | list) else []
    return after_the_input or sorted(sample_nodes(batch), key=lambda node: len(shape_of(node)))


def _weights_of(batch: Tree) -> list[float]:
    """Return what a batch may be weighted by, the most likely first.

    Those are the real entries of its target, its samples, and the sum of each array that may be a mask or weights.
    """
    nodes = jax.device_get(sample_nodes(batch))
    masks = [node.mask for node in nodes if isinstance(node, Padded)]
    arrays = [node for node in nodes if not (isinstance(node, Padded) or is_key(node) or np.iscomplexobj(node))]

    def real_entries(node: Any) -> int:
        shape = shape_of(node)
        own = [node.mask] if isinstance(node, Padded) else [mask for mask in masks if mask.shape == shape[:2]]
        return int(np.sum(own[0])) * math.prod(shape[2:]) if own else math.prod(shape)

    sums = [float(np.sum(array, dtype=np.float64)) for array in masks + arrays]
    return [*map(real_entries, _targets(batch)), batch_size(batch), *sums]
