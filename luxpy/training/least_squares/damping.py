"""Choosing the damping λ of a Levenberg-Marquardt step. A large λ gives a short step along the gradient."""

import itertools
from collections.abc import Iterator

import numpy as np

from luxpy.training.least_squares.problem import Point
from luxpy.training.least_squares.system import System

_FIRST = 0.1  # times the matrix's largest entry
_FACTOR = 3.0  # by which λ falls after a good step, and first rises after a bad one
_FACTOR_IF_LINEAR = 30.0
_MOST_CORRECTIONS = 4


def next_point(system: System, damping: float | None) -> tuple[Point, float] | None:
    """Return a point with a lower loss, and the damping to try first from there. Return None if there is none."""
    start, diagonal = system.point, np.asarray(system.matrix.diagonal(), np.float64)
    for tried in _dampings(_FIRST * diagonal.max() if damping is None else damping, diagonal):
        plain, best = _plain_and_best(system, tried)
        gain = start.norm - best.norm
        if gain > 0:
            is_linear = plain.norm - best.norm < 1e-3 * gain  # the corrections found nothing to correct
            return best, tried / (_FACTOR_IF_LINEAR if is_linear else _FACTOR)
    return None


def _dampings(first: float, diagonal: np.ndarray) -> Iterator[float]:
    """Yield ever larger dampings, and then ever smaller ones.

    The smaller ones are for params whose effect is very weak, as it is in unsuitable units. A large λ moves those so
    little that the gain is lost in rounding.
    """
    if not diagonal.any():
        return
    least, most = 1e-6 * diagonal[diagonal > 0].min(), 1e6 * diagonal.sum()
    first = min(max(first, 1e-30 * least, np.finfo(float).tiny), most)
    damping, factor = first, _FACTOR
    while damping <= most:
        yield damping
        damping, factor = damping * factor, factor * 1.5
    damping = first / 100
    while damping > least:
        yield damping
        damping /= 100


def _plain_and_best(system: System, damping: float) -> tuple[Point, Point]:
    """Return the point after a plain step, and the point after as many corrections as lower the loss."""
    trials = system.trials(float(damping))  # a NumPy scalar would make a float32 system float64
    plain = best = next(trials)
    if np.isfinite(plain.norm):
        for trial in itertools.islice(trials, _MOST_CORRECTIONS):
            if not trial.norm < best.norm:
                break
            best = trial
    return plain, best
