"""An objective's loss and scalar aux on one big batch, from their values on the parts.

Each of those numbers may be a mean over samples, a mean over real steps, a weighted mean, a sum or an extreme.
Only its values tell which. So wherever those would differ, the objective is also evaluated on the first batch
joined with another.

A weighted mean may have weights that no array of the batch holds, such as one for each class. The number of a joined
pair lies between the two batches' own, and its place there gives the ratio of their weights.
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
NOISE = 0.1  # and to this, if the objective draws other random numbers for a joined batch
_SUM, _MAX, _MIN = -1, -2, -3  # ways to combine the values; every other way is an index into a batch's weights
_UNWEIGHTED: dict[int, Callable[[list[float]], Any]] = {_SUM: sum, _MAX: np.max, _MIN: np.min}


class Totals:
    """The objective's numbers on the batches so far, by name.

    `measure` evaluates the objective on another batch, and gives an empty dict if it cannot.
    """

    def __init__(
        self,
        measure: Callable[[Tree], dict[str, Any]],
        numbers: dict[str, Any],
        first: Tree,
        rounding: float = ROUNDING,
    ) -> None:
        self._measure, self._rounding, batches = measure, rounding, _Batches(measure, first)
        self._totals = {name: _Total(name, value, batches, rounding) for name, value in numbers.items()}

    def add(self, numbers: dict[str, Any], batch: Tree) -> None:
        """Note the next batch. A number that it lacks is dropped."""
        self._totals = {name: total for name, total in self._totals.items() if name in numbers}
        for batches in {total.batches for total in self._totals.values()}:
            batches.add(batch)
        from_here = _Batches(self._measure, batch)
        for name, total in self._totals.items():
            if total.has_no_weight_before(float(numbers[name]), batch):  # such a first batch would show nothing
                self._totals[name] = _Total(name, numbers[name], from_here, self._rounding)
            else:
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

    def as_one(self, name: str, *batches: Tree) -> float:
        """Return a number for any batches as one, or NaN if there is none."""
        whole = joined(jax.device_get(list(batches)))
        return math.nan if whole is None else float(self._measure(whole).get(name, math.nan))


class _Total:
    """One number's value on each batch so far, and the ways to combine them that are still possible.

    It keeps the batch whose value differs most from that of the first.
    """

    def __init__(self, name: str, first_value: jax.Array, batches: _Batches, rounding: float) -> None:
        self._name, self.batches, self._values = name, batches, [float(first_value)]
        # A float64 number may come from a float32 model.
        self._epsilon = float(max(jnp.finfo(jnp.result_type(first_value, 0.0)).eps, jnp.finfo(jnp.float32).eps))
        self._rounding = max(rounding, 4 * self._epsilon)
        self._farthest = 0, batches.first
        self._ways: list[int] = []
        self._can_join = self._all_alike = True
        self._pairs: dict[int, float] = {}  # the number of each batch that was joined with the first
        self._has_labels = self._labels_may_weigh = False

    @property
    def _weights(self) -> list[list[float]]:
        return self.batches.weights

    def has_no_weight_before(self, value: float, batch: Tree) -> bool:
        """Tell whether the batches before this next one count for nothing, as when all their entries are masked."""
        first, index = self._values[0], len(self._values)
        if not (self._all_alike and (first == 0 or math.isnan(first))):  # a mean of nothing is one of these two
            return False
        if index == 1 and self._weights[0][0] == 0:
            return True
        if value == 0 or math.isnan(value):
            return False
        together = self.batches.joined_with_first(self._name, index, batch)
        return math.isclose(together, value, rel_tol=4 * self._epsilon)

    def add(self, value: float, batch: Tree) -> None:
        index = len(self._values)
        if index == 1:
            self._ways = [*range(len(self._weights[0])), *_UNWEIGHTED]
            self._has_labels = any(map(_may_be_labels, _targets(self.batches.first)))
        self._values.append(value)
        self._all_alike &= np.array_equal(value, self._values[0], equal_nan=True)
        self._ways = [way for way in self._ways if way < len(self._weights[-1])]
        if self._distance(index) >= self._distance(self._farthest[0]):
            self._farthest = index, batch
        # Under class weights, a way that was right for the batches so far can be wrong for the next.
        if self._has_labels or not self._ways or self._disagree(self._ways, [0, index]):
            self._test(index, batch)
        if self._has_labels and not (self._can_join or self._labels_may_weigh):
            self._labels_may_weigh = self._weighs_otherwise(batch)

    def value(self) -> float:
        rows, first = list(range(len(self._values))), self.batches.first
        if len(rows) == 1:
            return self._values[0]
        self._test(*self._farthest)
        if not self._can_join:
            twice = self.batches.joined_with_first(self._name, 0, first)
            if self._values[0] and math.isclose(twice, 2 * self._values[0], rel_tol=self._rounding):
                return self._combined(_SUM, rows)
            targets = range(min(len(_targets(first)), *map(len, self._weights)))
            is_unclear = self._disagree(list(targets), rows) or self._labels_may_weigh or 0 not in self._ways
            self._ways = [] if is_unclear else [0]
        elif not self._ways and (mean := self._measured_mean()) is not None:
            return mean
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
        if way in _UNWEIGHTED:
            return float(_UNWEIGHTED[way]([self._values[row] for row in rows]))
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
        if index in self._pairs:
            return
        truth = self.batches.joined_with_first(self._name, index, batch) if self._can_join else math.nan
        self._can_join = math.isfinite(truth)
        if self._can_join:
            rows, self._pairs[index] = [0, index], truth
            self._ways = [way for way in self._ways if abs(self._combined(way, rows) - truth) <= self._tolerance(rows)]

    def _measured_mean(self) -> float | None:
        """Return the mean with the weights that the joined pairs show, or None if that may be wrong."""
        rows = list(range(len(self._values)))
        if len(self._pairs) < len(rows) - 1 or not all(map(math.isfinite, self._values)):
            return None
        losses, pairs = np.array(self._values), np.array([self._pairs[row] for row in rows[1:]])
        first, others, tolerance = losses[0], losses[1:], self._tolerance(rows)
        noise = 2 * self._epsilon * np.maximum(abs(first), np.abs(others))  # of the loss of a pair
        # Two batches with one loss do not show their weights. Those are guessed, and may be wrong by all of their size.
        gaps = others - pairs
        is_seen = np.abs(gaps) > noise
        if np.any(~is_seen & (np.abs(others - first) > tolerance)):
            return None  # the first batch has no weight to compare with
        gaps = np.where(is_seen, gaps, 1)
        weights = np.append(1, np.where(is_seen, (pairs - first) / gaps, 1))
        doubts = np.append(0, np.where(is_seen, (1 + np.abs(weights[1:])) * noise / np.abs(gaps), 1))
        if np.any(weights < -doubts) or weights.sum() <= 0:
            return None
        mean = weights @ losses / weights.sum()
        if doubts @ np.abs(losses - mean) > tolerance * weights.sum():
            return None
        # Any pair has some ratio. Only a weighted mean keeps that ratio when the first batch is taken twice.
        index, batch = self._farthest
        expected = (2 * first + weights[index] * losses[index]) / (2 + weights[index])
        found = self.batches.as_one(self._name, self.batches.first, self.batches.first, batch)
        return float(mean) if abs(found - expected) <= tolerance / 10 else None

    def _weighs_otherwise(self, batch: Tree) -> bool:
        """Tell whether the first batch may get another weight if it has the labels of one that it cannot join."""
        first, batch = jax.device_get([self.batches.first, batch])
        leaves, structure = jax.tree.flatten(first)
        for own, other in zip(_targets(first), _targets(batch), strict=False):
            if _may_be_labels(own) and (labels := _real_values(other)).size:
                array = own.values if isinstance(own, Padded) else own
                leaves = [np.resize(labels, array.shape) if leaf is array else leaf for leaf in leaves]
        changed = jax.tree.unflatten(structure, leaves)
        values = self._values[0], self.batches.as_one(self._name, changed)
        together = self.batches.as_one(self._name, first, changed)
        return not abs(together - sum(values) / 2) <= self._rounding * max(map(abs, values))


def _targets(batch: Tree) -> list[Any]:
    """Return the arrays that may be a batch's target, the most likely first."""
    after_the_input = sample_nodes(batch[1:]) if isinstance(batch, tuple | list) else []
    return after_the_input or sorted(sample_nodes(batch), key=lambda node: len(shape_of(node)))


def _real_values(node: Any) -> np.ndarray:
    node = jax.device_get(node)
    return np.asarray(node.values)[node.mask] if isinstance(node, Padded) else np.asarray(node)


def _may_be_labels(node: Any) -> bool:
    """Tell whether a target holds only whole numbers, as labels and one-hot rows do."""
    if is_key(node) or np.iscomplexobj(values := _real_values(node)):
        return False
    return bool(np.all(values.astype(np.float64).round() == values))


def real_samples(batch: Tree) -> int:
    """Return the number of samples in which every mask of the batch leaves some entry."""
    masks = [np.asarray(node.mask) for node in sample_nodes(batch) if isinstance(node, Padded)]
    if not masks or len({len(mask) for mask in masks}) > 1:
        return batch_size(batch)
    return int(np.all([mask.reshape(len(mask), -1).any(axis=1) for mask in masks], axis=0).sum())


def _weights_of(batch: Tree) -> list[float]:
    """Return what a batch may be weighted by, the most likely first.

    Those are the real entries of its target, its samples with and without the empty ones, the sum of each array
    that may be a mask or weights, and the number of each array's entries that are not NaN.
    """
    nodes = jax.device_get(sample_nodes(batch))
    masks = [node.mask for node in nodes if isinstance(node, Padded)]
    arrays = [node for node in nodes if not (isinstance(node, Padded) or is_key(node) or np.iscomplexobj(node))]

    def real_entries(node: Any) -> int:
        shape = shape_of(node)
        own = [node.mask] if isinstance(node, Padded) else [mask for mask in masks if mask.shape == shape[: mask.ndim]]
        return int(np.sum(own[0])) * math.prod(shape[own[0].ndim :]) if own else math.prod(shape)

    sums = [float(np.sum(array, dtype=np.float64)) for array in masks + arrays]
    known = [int(np.count_nonzero(array == array)) for array in arrays]
    return [*map(real_entries, _targets(batch)), batch_size(batch), real_samples(batch), *sums, *known]
