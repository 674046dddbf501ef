"""Telling a minimum from a place where the loss is merely flat, and leaving such a place.

The loss is flat at a maximum, at a saddle, and on a plateau, such as that of `exp(-t / tau)` with a far too large
`tau`. The Jacobian shows no way on from there, so other orders of magnitude are tried for the params concerned.
"""

import itertools
import math

import numpy as np

from luxpy.optimize.least_squares.bounds import Bounds
from luxpy.optimize.least_squares.jacobian import Jacobian
from luxpy.optimize.least_squares.problem import Point
from luxpy.optimize.least_squares.scales import FEW_PARAMS, Scales

_FACTORS = np.outer(10.0 ** np.array(sorted(range(-24, 25), key=abs)), [1, -1]).ravel()  # the nearest come first
_MOST_ALONE = 4  # Up to this many params are also tried one at a time.
_LEAST_GAIN = 1e-5  # A jump must lower the loss by this fraction, which is more than rounding can.


def unsettled(jacobian: Jacobian, weights: np.ndarray, scales: Scales, is_free: np.ndarray, limit: float) -> np.ndarray:
    """Tell for each parameter whether the linear model asks it to move further, whatever the units are.

    That is so if the Gauss-Newton step moves it by more than `limit` times its scale, and changes the residuals by more
    than `limit` times their norm. With many params each is stepped alone, since a network always has joint directions
    that are nearly flat.
    """
    gradient = is_free * (weights @ jacobian.gradients)
    norms = np.sqrt(weights @ jacobian.column_squares)
    least_change = limit * math.sqrt(jacobian.point.loss(weights))
    if len(gradient) > FEW_PARAMS:
        effects = scales.typical(scales.values * norms)
        return abs(gradient) * scales.values > effects * np.maximum(limit * effects, least_change)

    units = np.divide(is_free, norms, out=np.zeros_like(norms), where=norms > 0)
    gram = sum(weight * rows.T @ rows for term, weight in enumerate(weights) for rows in jacobian.host_rows(term))
    rounding = max(1e-13, (100 * np.finfo(jacobian.point.vector.dtype).eps) ** 2)
    step = units * (np.linalg.pinv(units * gram * units[:, None], rounding, hermitian=True) @ (units * gradient))
    return (abs(step) > limit * scales.values) & (step @ gradient > least_change**2)


def best_jump(jacobian: Jacobian, weights: np.ndarray, bounds: Bounds, is_suspect: np.ndarray) -> Point | None:
    """Multiply the present and the initial values of the suspects by ±10ⁿ. Return the best point, if it is better."""
    start = jacobian.point
    suspects = np.flatnonzero(is_suspect)
    choices = [suspects] if len(suspects) else []
    if 1 < len(suspects) <= _MOST_ALONE:
        choices += list(suspects[:, None])

    best, to_beat = None, start.loss(weights) * (1 - _LEAST_GAIN)
    for chosen in choices:
        bases = np.unique([start.vector[chosen], jacobian.samples.problem.packing.start[chosen]], axis=0)
        for factor, base in itertools.product(_FACTORS, bases):
            vector = start.vector.astype(np.float64)
            vector[chosen] = factor * np.where(base == 0, 1, base)
            vector = bounds.clip(vector)
            if np.isfinite(vector).all() and (point := jacobian.samples.at(vector)).loss(weights) < to_beat:
                best, to_beat = point, point.loss(weights) * (1 - _LEAST_GAIN)
    return best
