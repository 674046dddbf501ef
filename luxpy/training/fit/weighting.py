"""An objective's loss and scalar aux on one big batch, from their values on the parts.

Each of those numbers may be a mean over samples, a mean over real steps, a weighted mean or a sum, and only its
values tell which. So wherever those would differ, the objective is also evaluated on the first batch joined with
another.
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
_SUM = -1  # the way that adds the values up; every other way is an index into a batch's weights


class Totals:
    """The objective's numbers on the batches so far, by name.

    `measure` evaluates the objective on another batch, and gives an empty dict if it cannot.
    """

    def __init__(self, measure: Callable[[Tree], dict[str, Any]], numbers: dict[str, Any], first: Tree) -> None:
        self._batches = _Batches(measure, first)
        self._totals = {name: _Total(name, value, self._batches) for name, value in numbers.items()}

    def add(self, numbers: dict[str, Any], batch: Tree) -> None:
        """Note the next batch. A number that it lacks is dropped."""
        self._batches.add(batch)
        self._totals = {name: total for name, total in self._totals.items() if name in numbers}
        for name, total in self._totals.items():
            total.add(float(numbers[name]), batch)

    def by_name(self) -> dict[str, float]:
        """Return the numbers of all the batches as one."""
        return {name: total.value() for name, total in self._totals.items()}


class _Batches:
    """What all the numbers share: the first batch, every batch's weights, and the results for joined batches."""

    def __init__(self, measure: Callable[[Tree], dict[str, Any]], first: Tree) -> None:
        self._measure, self.first = measure, first
        self.weights: list[list[float]] = []
        self._joined: dict[int, dict[str, Any]] = {}

    def add(self, batch: Tree) -> None:
        self.weights = self.weights or [_weights_of(self.first)]
        self.weights.append(_weights_of(batch))

    def joined_with_first(self, name: str, index: int, batch: Tree) -> float:
        """Return a number for the first batch and the one at `index` as one, or NaN if there is none."""
        if index not in self._joined:
            pair = joined(jax.device_get([self.first, batch]))
            self._joined[index] = {} if pair is None else self._measure(pair)
        return float(self._joined[index].get(name, math.nan))


class _Total:
    """One number's value on each batch so far, and the ways to combine them that are still possible.

    It keeps the batch whose value differs most from that of the first.
    """

    def __init__(self, name: str, first_value: jax.Array, batches: _Batches) -> None:
        self._name, self._batches, self._values = name, batches, [float(first_value)]
        self._rounding = max(ROUNDING, 4 * float(jnp.finfo(jnp.result_type(first_value, 0.0)).eps))
        self._farthest = 0, batches.first
        self._ways: list[int] = []
        self._can_join = True

    @property
    def _weights(self) -> list[list[float]]:
        return self._batches.weights

    def add(self, value: float, batch: Tree) -> None:
        index = len(self._values)
        if index == 1:
            self._ways = [*range(len(self._weights[0])), _SUM]
        self._values.append(value)
        self._ways = [way for way in self._ways if way < len(self._weights[-1])]
        if self._distance(index) >= self._distance(self._farthest[0]):
            self._farthest = index, batch
        if self._disagree(self._ways, [0, index]):
            self._test(index, batch)

    def value(self) -> float:
        rows, first = list(range(len(self._values))), self._batches.first
        if len(rows) == 1:
            return self._values[0]
        self._test(*self._farthest)
        if not self._can_join:
            twice = self._batches.joined_with_first(self._name, 0, first)
            if self._values[0] and math.isclose(twice, 2 * self._values[0], rel_tol=self._rounding):
                return self._combined(_SUM, rows)
            targets = range(min(len(_targets(first)), *map(len, self._weights)))
            self._ways = [] if self._disagree(list(targets), rows) else [0]
        if not self._ways:
            what, it = ("loss", "the objective") if self._name == "loss" else (f"aux {self._name!r}", "it")
            warn(
                f"The validation {what} is a weighted mean over its batches. fit could not confirm that {it} is "
                "a mean or a sum over samples or steps, so one big batch may give another number. "
                "Pass `validation` as one batch."
            )
        return self._combined(self._ways[0] if self._ways else 0, rows)

    def _distance(self, index: int) -> float:
        return abs(self._values[index] - self._values[0])

    def _combined(self, way: int, rows: list[int]) -> float:
        if way == _SUM:
            return sum(self._values[row] for row in rows)
        weights = {row: self._weights[row][way] for row in rows}
        # A batch with no real step does not count, even if its own mean is NaN.
        total = sum(weight * self._values[row] for row, weight in weights.items() if weight)
        return total / (sum(weights.values()) or 1)

    def _tolerance(self, rows: list[int]) -> float:
        return self._rounding * max(abs(self._values[row]) for row in rows)

    def _disagree(self, ways: list[int], rows: list[int]) -> bool:
        results = [self._combined(way, rows) for way in ways]
        return len(results) > 1 and max(results) - min(results) > 2 * self._tolerance(rows)

    def _test(self, index: int, batch: Tree) -> None:
        """Keep the ways that give the objective's own number on the first batch and another one as one."""
        truth = self._batches.joined_with_first(self._name, index, batch) if self._can_join else math.nan
        self._can_join = math.isfinite(truth)
        if self._can_join:
            rows = [0, index]
            self._ways = [way for way in self._ways if abs(self._combined(way, rows) - truth) <= self._tolerance(rows)]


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
