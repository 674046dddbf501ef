"""The scales that make the search independent of units: one for each parameter, and the automatic weights.

A step is damped in units of each parameter's *scale*, which is about its size. The weights of a layer share one scale,
because a weight that happens to be near zero must move as freely as the others. A parameter's *effect* is its scale
times the norm of its column of J: how much the residuals change if it changes by its own size.
"""

import numpy as np

from luxpy.optimize.least_squares.jacobian import Jacobian
from luxpy.optimize.least_squares.packing import Packing, real_size

FEW_PARAMS = 16  # Up to this many params in all, each has a scale of its own. Otherwise each array shares one.
_MOST_SPREAD = 1e3  # An entry whose column is further than this from the median of its array has other units.
# A scale that followed its parameter without limit would let it run away ever faster, or saturate a network's units.
_MOST_GROWTH, _MOST_GROWTH_IF_SHARED = 100, 3
_FADED = 1e-2


class Scales:
    """The scales of the params. They follow the largest sizes so far, so that a parameter can pass through zero."""

    def __init__(self, packing: Packing) -> None:
        count = len(packing.start)
        lengths = [1] * count if count <= FEW_PARAMS else [real_size(array) for array in packing.arrays.values()]
        self._growth = _MOST_GROWTH if count <= FEW_PARAMS else _MOST_GROWTH_IF_SHARED
        self._ends = np.cumsum(lengths)
        self._groups = np.repeat(np.arange(len(lengths)), lengths)
        self._largest = np.zeros(count)
        self._limits = np.full(count, np.inf)
        self._norms = np.zeros(count)  # the largest norm of each column so far
        self._units = np.ones(count)  # the unit of each entry, relative to the others of its array

    @property
    def values(self) -> np.ndarray:
        """The scale of each parameter. It is 0 as long as a parameter is zero and has had no effect."""
        return self._units * self.typical(self._largest / self._units)

    @property
    def largest_effect(self) -> float:
        """The largest effect that a parameter has had."""
        return float((self.values * self._norms).max())

    def typical(self, numbers: np.ndarray) -> np.ndarray:
        """Return for each parameter the root mean square of `numbers` over all params that share its scale."""
        squares = np.bincount(self._groups, np.square(numbers))
        return np.sqrt(squares[self._groups] / np.bincount(self._groups)[self._groups])

    def grow_to(self, vector: np.ndarray) -> None:
        """Take the sizes of these params into account."""
        self._largest = np.maximum(self._largest, np.minimum(abs(vector), self._limits))

    def measure(self, jacobian: Jacobian, weights: np.ndarray) -> None:
        """Take the columns of J into account. They show the units of params whose own values do not."""
        self.grow_to(jacobian.point.vector)
        self._norms = np.maximum(self._norms, np.sqrt(weights @ jacobian.column_squares))
        for norms, units in zip(np.split(self._norms, self._ends), np.split(self._units, self._ends), strict=True):
            if norms.any():
                ratios = norms[norms > 0] / np.median(norms[norms > 0])
                units[norms > 0] = np.clip(ratios, 1 / _MOST_SPREAD, _MOST_SPREAD) / ratios

        # A parameter that starts at zero gets the scale that gives it the effect of the others.
        effects = self.values * self._norms
        wanted = np.sqrt(np.mean(effects[effects > 0] ** 2) if effects.any() else jacobian.point.loss(weights))
        norms = self.typical(self._norms * self._units)
        is_unknown = (self.values == 0) & (norms > 0)
        self._largest[is_unknown] = wanted * self._units[is_unknown] / norms[is_unknown]
        self._limits = np.where(np.isinf(self._limits) & (self.values > 0), self._growth * self.values, self._limits)

    def has_faded(self, vector: np.ndarray, norms: np.ndarray) -> np.ndarray:
        """Tell for each parameter whether it has gone to zero together with its column, as b does in `a + b**2`."""
        return (abs(vector) < _FADED * self.values) & (norms < _FADED * self._norms)

    def balanced_weights(self, jacobian: Jacobian, previous: np.ndarray | None) -> np.ndarray:
        """Return the weights with which the rows of each term's Jacobian, in scaled params, have a mean square of 1."""
        losses = jacobian.point.losses
        weights = 1 / np.where(losses > 0, losses, np.inf) if previous is None else previous.copy()
        self.measure(jacobian, weights)
        if previous is None:
            self._norms[:] = 0  # They were measured with weights of another size.
        squares = jacobian.column_squares @ self.values**2
        return np.divide(1, squares, out=weights, where=squares > 0)
