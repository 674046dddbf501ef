"""Telling a minimum from a place where the loss is merely flat, and leaving such a place.

The loss is flat at a maximum, at a saddle, and on a plateau, such as that of `exp(-t / tau)` with a far too large
`tau`. The Jacobian shows no way on from there, so other orders of magnitude are tried for the params concerned.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from luxpy.optimize.least_squares.bounds import Bounds
from luxpy.optimize.least_squares.jacobian import Jacobian
from luxpy.optimize.least_squares.problem import Point
from luxpy.optimize.least_squares.scales import FEW_PARAMS, Scales

_FACTORS = 10.0 ** np.array(sorted(range(-24, 25), key=abs))  # the nearest come first
_FRACTIONS = np.array([0.01, -0.01, 0.1, -0.1, 0.5, -0.5])  # of the params' sizes, along a direction without effect
_MOST_ALONE = 16  # Up to this many params are also tried one at a time.
_LEAST_GAIN = 1e-5  # A jump must lower the loss by this fraction, which is more than rounding can.


class Surroundings:
    """What the Jacobian shows around its point. Only the params that are free may move."""

    def __init__(self, jacobian: Jacobian, weights: np.ndarray, scales: Scales, is_free: np.ndarray) -> None:
        self._jacobian, self._weights, self._scales, self._is_free = jacobian, weights, scales, is_free
        self._vector = jacobian.point.vector.astype(np.float64)
        self._loss = jacobian.point.loss(weights)
        self._norms = np.sqrt(weights @ jacobian.column_squares)
        self._sizes = np.maximum(scales.values, abs(self._vector))

    def is_minimum(self, limit: float) -> bool:
        """Tell whether the linear model confirms a minimum. See `_unsettled` for `limit`."""
        is_free = self._is_free & ~self._scales.has_faded(self._vector, self._norms)
        return not self._unsettled(is_free, limit).any()

    def is_level(self) -> bool:
        """Tell whether no parameter has any effect, although the loss is not zero."""
        return self._loss > 0 and not self._norms.any()

    def best_jump(self, bounds: Bounds, limit: float) -> Point | None:
        """Return the best of the points that are tried on a flat loss, or None if none lowers the loss."""
        if self._loss == 0:
            return None
        # A parameter changes its sign only if nothing else helps.
        for vectors in self._magnitudes(limit, 1), self._asymmetries(), self._magnitudes(limit, -1):
            best, to_beat = None, self._loss * (1 - _LEAST_GAIN)
            for vector in filter(lambda vector: np.isfinite(vector).all(), map(bounds.clip, vectors)):
                point = self._jacobian.samples.at(vector)
                if point.loss(self._weights) < to_beat:
                    best, to_beat = point, point.loss(self._weights) * (1 - _LEAST_GAIN)
            if best is not None:
                return best
        return None

    def _magnitudes(self, limit: float, sign: int) -> Iterator[np.ndarray]:
        """Yield the params with the present or the initial values of the suspects times `sign` and a power of 10."""
        suspects = np.flatnonzero(self._unsettled(self._is_free, limit) | (self._norms == 0))
        choices = [suspects] if len(suspects) else []
        if 1 < len(suspects) <= _MOST_ALONE:
            choices += list(suspects[:, None])
        if len(suspects) < len(self._vector) <= FEW_PARAMS and choices:
            choices.append(np.arange(len(self._vector)))
        for chosen in choices:
            bases = np.unique([self._vector[chosen], self._jacobian.samples.problem.packing.start[chosen]], axis=0)
            for factor, base in itertools.product(_FACTORS, bases):
                vector = self._vector.copy()
                vector[chosen] = sign * factor * np.where(base == 0, 1, base)
                yield vector

    def _asymmetries(self) -> Iterator[np.ndarray]:
        """Yield moves that have no effect at first, such as those that separate two equal parts of a model."""
        if len(self._vector) <= FEW_PARAMS:
            _, _, without_effect = self._directions(self._is_free)
            for direction, fraction in itertools.product(without_effect.T, _FRACTIONS):
                if direction.any():
                    relative = np.divide(direction, self._sizes, out=np.zeros_like(direction), where=direction != 0)
                    yield self._vector + fraction * direction / abs(relative).max()

    def _unsettled(self, is_free: np.ndarray, limit: float) -> np.ndarray:
        """Tell for each parameter whether the linear model asks it to move further, whatever the units are.

        That is so if the Gauss-Newton step moves it by more than `limit` times its size, and changes the residuals by
        more than `limit` times their norm. With many params each is stepped alone, since a network always has joint
        directions that are nearly flat.
        """
        gradient = is_free * (self._weights @ self._jacobian.gradients)
        least_change = limit * math.sqrt(self._loss)
        if len(gradient) > FEW_PARAMS:
            return abs(gradient) > self._norms * np.maximum(limit * self._sizes * self._norms, least_change)
        curvatures, directions, _ = self._directions(is_free)
        step = directions @ (gradient @ directions / curvatures)
        return (abs(step) > limit * self._sizes) & (step @ gradient > least_change**2)

    def _directions(self, is_free: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Diagonalise JᵀJ. Return its values above rounding, their directions, and the other directions."""
        pieces = (
            (weight, rows) for term, weight in enumerate(self._weights) for rows in self._jacobian.host_rows(term)
        )
        gram = sum(weight * rows.T @ rows for weight, rows in pieces)
        units = np.divide(is_free, self._norms, out=np.zeros_like(self._norms), where=self._norms > 0)
        values, directions = np.linalg.eigh(units * gram * units[:, None])
        is_seen = values > max(1e-13, (100 * np.finfo(self._jacobian.point.vector.dtype).eps) ** 2) * values[-1]
        directions *= units[:, None]
        return values[is_seen], directions[:, is_seen], directions[:, ~is_seen]
