"""Combining an objective's values on several validation batches into its value on one large batch.

The objective returns a loss, and scalars in its aux. Each of them may be a mean over samples, a mean over unmasked time
steps, a weighted mean, a sum, a maximum or a minimum. Each such rule for combining batches is called a *way*. The right
way can be found only by experiment: where the ways give different results, the objective is evaluated on the first
batch joined with another batch, and the ways that do not predict the result are discarded.

A weighted mean may use weights that are not in the batch, such as class weights. Two batches with the values `a` and
`b` and the weights 1 and `w` have the joined value `c = (a + w * b) / (1 + w)`. So the weight is
`w = (c - a) / (b - c)`.

Some batches cannot be joined, because their shapes differ or the model carries a state. They are then weighted by the
number of unmasked entries in their targets. The experiment then joins the first batch with a copy that has other
targets. If that fails too, or does not show a mean, there is a warning.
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

ROUNDING = 1e-4  # the relative tolerance for two float32 computations of the same value
NOISE = 0.1  # the relative tolerance for an objective with a key, which draws other random numbers for a joined batch

# A way is an integer. A way `i >= 0` is the mean that is weighted by entry `i` of each batch's `_weights_of`.
_SUM, _MAX, _MIN = -1, -2, -3
_UNWEIGHTED: dict[int, Callable[[list[float]], Any]] = {_SUM: sum, _MAX: np.max, _MIN: np.min}


class Totals:
    """Combines each of the objective's scalars over the batches seen so far.

    `numbers` has the scalars for the `first` batch, by name. `measure` returns the scalars for any other batch, or an
    empty dict if it cannot. `rounding` is the relative tolerance of the comparisons.
    """

    def __init__(
        self,
        measure: Callable[[Tree], dict[str, Any]],
        numbers: dict[str, Any],
        first: Tree,
        rounding: float = ROUNDING,
    ) -> None:
        self._measure = measure
        self._rounding = rounding
        batches = _Batches(measure, first)
        self._totals = {name: _Total(name, value, batches, rounding) for name, value in numbers.items()}

    def add(self, numbers: dict[str, Any], batch: Tree) -> None:
        """Add the next batch and its scalars. A name that this batch lacks is dropped from the results."""
        self._totals = {name: total for name, total in self._totals.items() if name in numbers}
        for batches in {total.batches for total in self._totals.values()}:
            batches.add(batch)
        from_here = _Batches(self._measure, batch)
        for name, total in self._totals.items():
            if total.has_no_weight_before(float(numbers[name]), batch):
                # Joining with a batch of weight zero would reveal nothing, so this batch becomes the first.
                self._totals[name] = _Total(name, numbers[name], from_here, self._rounding)
            else:
                total.add(float(numbers[name]), batch)

    def by_name(self) -> dict[str, float]:
        """Return each scalar for all batches together."""
        return {name: total.value() for name, total in self._totals.items()}


class _Batches:
    """The data that several scalars share: the first batch, each batch's weights, and the results for joined pairs."""

    def __init__(self, measure: Callable[[Tree], dict[str, Any]], first: Tree) -> None:
        self._measure = measure
        self.first = first
        self.weights: list[list[float]] = []
        self._joined: dict[int, dict[str, Any]] = {}

    def add(self, batch: Tree) -> None:
        if not self.weights:  # they are computed only now, since a single batch needs no weights
            self.weights.append(_weights_of(self.first))
        self.weights.append(_weights_of(batch))

    def joined_with_first(self, name: str, index: int, batch: Tree) -> float:
        """Return a scalar for the first batch joined with `batch`, which has the number `index`, or NaN on failure."""
        if index not in self._joined:
            pair = joined(jax.device_get([self.first, batch]))
            self._joined[index] = {} if pair is None else self._measure(pair)
        return float(self._joined[index].get(name, math.nan))

    def as_one(self, name: str, *batches: Tree) -> float:
        """Return a scalar for any batches joined together, or NaN on failure. The result is not cached."""
        whole = joined(jax.device_get(list(batches)))
        return math.nan if whole is None else float(self._measure(whole).get(name, math.nan))


class _Total:
    """One scalar's value on each batch so far, and the ways to combine these values that are still possible."""

    def __init__(self, name: str, first_value: jax.Array, batches: _Batches, rounding: float) -> None:
        self._name = name
        self.batches = batches
        self._values = [float(first_value)]
        # A float64 value may come from a float32 model, so the precision is never taken to be better than float32's.
        dtype = jnp.result_type(first_value, 0.0)
        self._epsilon = float(max(jnp.finfo(dtype).eps, jnp.finfo(jnp.float32).eps))
        self._rounding = max(rounding, 4 * self._epsilon)
        self._is_random = rounding == NOISE
        # The index and the batch whose value differs most from the first value. It tells the ways apart best.
        self._farthest = 0, batches.first
        self._ways: list[int] = []
        self._can_join = True  # whether every joined pair so far has given a finite value
        self._all_alike = True  # whether all batches so far have the same value
        self._pairs: dict[int, float] = {}  # the value of the first batch joined with each other batch, by its index
        self._has_labels = False  # whether the target may hold class labels
        self._may_not_be_mean = False  # for batches that cannot be joined: whether the test for a plain mean failed

    @property
    def _weights(self) -> list[list[float]]:
        return self.batches.weights

    def has_no_weight_before(self, value: float, batch: Tree) -> bool:
        """Tell whether the batches so far have weight zero, as when all their entries are masked.

        `batch` is the next batch, and `value` is its value.
        """
        first = self._values[0]
        index = len(self._values)
        may_be_empty_mean = first == 0 or math.isnan(first)
        if not (self._all_alike and may_be_empty_mean):
            return False
        if index == 1 and self._weights[0][0] == 0:
            return True
        if value == 0 or math.isnan(value):
            return False
        together = self.batches.joined_with_first(self._name, index, batch)
        return math.isclose(together, value, rel_tol=4 * self._epsilon)

    def add(self, value: float, batch: Tree) -> None:
        """Add the next batch's value, and test the remaining ways on that batch if necessary."""
        index = len(self._values)
        if index == 1:
            self._ways = [*range(len(self._weights[0])), *_UNWEIGHTED]
            self._has_labels = any(map(_may_be_labels, _targets(self.batches.first)))
        self._values.append(value)
        self._all_alike &= np.array_equal(value, self._values[0], equal_nan=True)
        self._ways = [way for way in self._ways if way < len(self._weights[-1])]
        farthest_index, _ = self._farthest
        if self._distance(index) >= self._distance(farthest_index):
            self._farthest = index, batch
        # With labels every batch is tested, since under class weights a way may be right for some batches only.
        if self._has_labels or not self._ways or self._disagree(self._ways, [0, index]):
            self._test(index, batch)
        if self._has_labels and not (self._can_join or self._may_not_be_mean):
            self._may_not_be_mean = not self._is_plain_mean(batch)

    def value(self) -> float:
        """Return the value for all batches together. Warn if no way fits the evidence."""
        rows = list(range(len(self._values)))
        if len(rows) == 1:
            return self._values[0]
        self._test(*self._farthest)

        if not self._can_join:
            # A batch can usually still be joined with itself. A sum then doubles.
            first = self.batches.first
            doubled = self.batches.joined_with_first(self._name, 0, first)
            if self._values[0] and math.isclose(doubled, 2 * self._values[0], rel_tol=self._rounding):
                return self._combined(_SUM, rows)
            # Otherwise assume way 0, the mean over the entries of the likeliest target, unless that is doubtful.
            target_count = min(len(_targets(first)), *map(len, self._weights))
            targets_disagree = self._disagree(list(range(target_count)), rows)
            _, farthest_batch = self._farthest
            if not (self._may_not_be_mean or self._is_random):  # random numbers would often fail this test
                self._may_not_be_mean = not self._is_plain_mean(farthest_batch)
            is_unclear = targets_disagree or self._may_not_be_mean or 0 not in self._ways
            self._ways = [] if is_unclear else [0]
        elif not self._ways:
            mean = self._measured_mean()
            if mean is not None:
                return mean

        if self._ways:
            return self._combined(self._ways[0], rows)
        what = "loss" if self._name == "loss" else f"aux {self._name!r}"
        warn(
            f"The validation {what} is a weighted mean of its values on the batches. fit could not confirm that the "
            "objective computes it as a mean or a sum over samples or time steps, so one large batch may give a "
            "different value. Pass `validation` as one batch."
        )
        return self._combined(0, rows)

    def _distance(self, index: int) -> float:
        """Return how much a batch's value differs from that of the first batch."""
        return abs(self._values[index] - self._values[0])

    def _combined(self, way: int, rows: list[int]) -> float:
        """Combine, in the given way, the values of the batches whose indices are `rows`."""
        if way in _UNWEIGHTED:
            return float(_UNWEIGHTED[way]([self._values[row] for row in rows]))
        weights = {row: self._weights[row][way] for row in rows}
        # A batch of weight zero is left out, since its mean may be NaN.
        total = sum(weight * self._values[row] for row, weight in weights.items() if weight)
        return total / (sum(weights.values()) or 1)

    def _tolerance(self, rows: list[int]) -> float:
        """Return the absolute tolerance for a value that combines these batches."""
        return self._rounding * max(abs(self._values[row]) for row in rows)

    def _disagree(self, ways: list[int], rows: list[int]) -> bool:
        """Tell whether the ways give clearly different results for these batches."""
        results = [self._combined(way, rows) for way in ways]
        return len(results) > 1 and max(results) - min(results) > 2 * self._tolerance(rows)

    def _test(self, index: int, batch: Tree) -> None:
        """Keep only the ways that predict the objective's value on the first batch joined with batch `index`."""
        if index in self._pairs:
            return
        truth = self.batches.joined_with_first(self._name, index, batch) if self._can_join else math.nan
        self._can_join = math.isfinite(truth)
        if self._can_join:
            self._pairs[index] = truth
            rows = [0, index]
            self._ways = [way for way in self._ways if abs(self._combined(way, rows) - truth) <= self._tolerance(rows)]

    def _measured_mean(self) -> float | None:
        """Return the mean with the weights that the joined pairs imply, or None if that mean may be wrong.

        The first batch has the weight 1. The formula for the other weights is in this module's docstring.
        """
        rows = list(range(len(self._values)))
        has_every_pair = len(self._pairs) >= len(rows) - 1
        if not has_every_pair or not all(map(math.isfinite, self._values)):
            return None
        values = np.array(self._values)
        first = values[0]
        others = values[1:]
        pairs = np.array([self._pairs[row] for row in rows[1:]])
        tolerance = self._tolerance(rows)

        # A weight can be measured only if its denominator is larger than the rounding error in the pair's value.
        noise = 2 * self._epsilon * np.maximum(abs(first), np.abs(others))
        denominators = others - pairs
        is_measured = np.abs(denominators) > noise
        if np.any(~is_measured & (np.abs(others - first) > tolerance)):
            return None  # the first batch has almost no weight, so it cannot serve as the unit
        # A batch with the same value as the first batch does not reveal its weight. It gets the weight 1 ± 1.
        denominators = np.where(is_measured, denominators, 1)
        other_weights = np.where(is_measured, (pairs - first) / denominators, 1)
        other_errors = np.where(is_measured, (1 + np.abs(other_weights)) * noise / np.abs(denominators), 1)
        weights = np.append(1, other_weights)
        errors = np.append(0, other_errors)
        if np.any(weights < -errors) or weights.sum() <= 0:
            return None

        mean = weights @ values / weights.sum()
        if errors @ np.abs(values - mean) > tolerance * weights.sum():
            return None  # the errors in the weights could move the mean by more than the tolerance

        # The formula gives some weight for any objective. To confirm that the objective is a weighted mean, predict its
        # value on a joined batch that holds the first batch twice.
        index, batch = self._farthest
        expected = (2 * first + weights[index] * values[index]) / (2 + weights[index])
        found = self.batches.as_one(self._name, self.batches.first, self.batches.first, batch)
        return float(mean) if abs(found - expected) <= tolerance / 10 else None

    def _is_plain_mean(self, batch: Tree) -> bool:
        """Test for a mean with equal weights, when `batch` cannot be joined with the first batch.

        A copy of the first batch gets the targets of `batch`, and is joined with the original. The joined value must be
        the plain mean of the two values. It is not for class weights, a maximum or a root mean square. If other targets
        do not change the value, as in a residual loss, the copy gets the inputs of `batch` too.
        """
        first, batch = jax.device_get([self.batches.first, batch])
        for nodes_of in (_targets, sample_nodes):
            copy = _refilled(first, nodes_of(first), nodes_of(batch))
            values = self._values[0], self.batches.as_one(self._name, copy)
            tolerance = self._rounding * max(map(abs, values))
            if abs(values[0] - values[1]) <= tolerance:
                continue  # every way gives the same result for this pair
            together = self.batches.as_one(self._name, first, copy)
            return abs(together - sum(values) / 2) <= tolerance  # False for NaN, when a join has failed
        return True


def _refilled(batch: Tree, nodes: list[Any], sources: list[Any]) -> Tree:
    """Return a copy of a batch in which each of `nodes` keeps its shape, but holds the values of its source."""
    leaves, structure = jax.tree.flatten(batch)
    for node, source in zip(nodes, sources, strict=False):
        if is_key(node) or shape_of(node)[0] != batch_size(batch):  # such as a grid that all samples share
            continue
        values = _real_values(source)
        if values.size:
            array = node.values if isinstance(node, Padded) else node
            leaves = [np.resize(values, array.shape) if leaf is array else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, leaves)


def _targets(batch: Tree) -> list[Any]:
    """Return the nodes that may be a batch's target, the most likely first.

    In a tuple or list, they are the nodes after the input. Otherwise they are all nodes, those with fewer axes first.
    """
    after_the_input = sample_nodes(batch[1:]) if isinstance(batch, tuple | list) else []
    return after_the_input or sorted(sample_nodes(batch), key=lambda node: len(shape_of(node)))


def _real_values(node: Any) -> np.ndarray:
    """Return the unmasked values of a `Padded`, or all the values of an array."""
    node = jax.device_get(node)
    return np.asarray(node.values)[node.mask] if isinstance(node, Padded) else np.asarray(node)


def _may_be_labels(node: Any) -> bool:
    """Tell whether a target holds only whole numbers, as labels and one-hot rows do."""
    if is_key(node):
        return False
    values = _real_values(node)
    if np.iscomplexobj(values):
        return False
    return bool(np.all(values.astype(np.float64).round() == values))


def real_samples(batch: Tree) -> int:
    """Return the number of samples that have at least one unmasked entry in every `Padded` of the batch."""
    masks = [np.asarray(node.mask) for node in sample_nodes(batch) if isinstance(node, Padded)]
    if not masks or len({len(mask) for mask in masks}) > 1:
        return batch_size(batch)
    has_entries = [mask.reshape(len(mask), -1).any(axis=1) for mask in masks]
    return int(np.all(has_entries, axis=0).sum())


def _weights_of(batch: Tree) -> list[float]:
    """Return the candidates for a batch's weight in a mean, the most likely first.

    They are, in this order:

    - the number of unmasked entries in each possible target;
    - the number of samples, with and without those that are completely masked;
    - the sum of each mask and each array, since an array may itself be a mask or hold weights;
    - the number of entries in each array that are not NaN.
    """
    nodes = jax.device_get(sample_nodes(batch))
    masks = [node.mask for node in nodes if isinstance(node, Padded)]
    arrays = [node for node in nodes if not (isinstance(node, Padded) or is_key(node) or np.iscomplexobj(node))]

    def real_entries(node: Any) -> int:
        shape = shape_of(node)
        mask: jax.Array | None
        if isinstance(node, Padded):
            mask = node.mask
        else:  # a plain array is taken to share the first mask that matches its leading axes
            mask = next((mask for mask in masks if mask.shape == shape[: mask.ndim]), None)
        if mask is None:
            return math.prod(shape)
        return int(np.sum(mask)) * math.prod(shape[mask.ndim :])

    sums = [float(np.sum(array, dtype=np.float64)) for array in masks + arrays]
    not_nan_counts = [int(np.count_nonzero(array == array)) for array in arrays]
    target_entries = [real_entries(target) for target in _targets(batch)]
    return [*target_entries, batch_size(batch), real_samples(batch), *sums, *not_nan_counts]
