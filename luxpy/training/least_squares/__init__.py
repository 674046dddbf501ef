"""Nonlinear least squares by the method of Levenberg and Marquardt."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from luxpy.backend import keys
from luxpy.backend.platforms import tracing_for
from luxpy.core.checks.settings import check_number, check_size
from luxpy.core.errors import DivergenceError, StructureError, naming
from luxpy.core.trees import Tree
from luxpy.training import optimizers
from luxpy.training.callbacks import asks_to_stop
from luxpy.training.least_squares.problem import Problem
from luxpy.training.least_squares.system import System
from luxpy.training.least_squares.terms import read_terms
from luxpy.training.minimize import MinimizeResult
from luxpy.training.objective import FAILED_SOLVE

import os
_DRAW_EVERY = int(os.environ.get("DRAW", 5))  # iterations
_MOST_CORRECTIONS = int(os.environ.get("CORR", 4))
_DOWN = float(os.environ.get("DOWN", 3))
_UP = float(os.environ.get("UP", 3))
_FIRST = float(os.environ.get("FIRST", 1e-1))
STATS = {"tries": 0, "evals": 0}


class _Point(NamedTuple):
    """Packed params with their residuals, and the norm of those."""

    vector: jax.Array
    residuals: jax.Array
    norm: float


@naming("least_squares")
def least_squares(
    terms: Sequence[Any] | Mapping[Any, Any],
    params: Tree,
    *,
    maxiters: int,
    tolerance: float | None = None,
    callback: Callable[[Tree, float], Any] | None = None,
    seed: int = 0,
) -> MinimizeResult:
    maxiters = check_size("maxiters", maxiters, least=0)
    tolerance = 0.0 if tolerance is None else check_number("tolerance", tolerance, "[0, inf)")
    key = keys.from_seed(check_size("seed", seed, least=0))
    params = optimizers.checked_params(params)
    problem = Problem(read_terms(terms), params)
    unpack, vector = problem.packing.unpack, problem.packing.start
    is_drawn = any(term.is_drawn for term in problem.terms)

    def result(reason: str) -> MinimizeResult:
        return MinimizeResult(unpack(point.vector), point.norm**2, iteration, grad_norm(), reason)

    def grad_norm() -> float:
        return 2 * _norm(problem.transposed_product(point.vector, point.residuals))

    def draw(vector: jax.Array) -> _Point:
        with tracing_for(gpu=problem.placement.is_gpu()):
            problem.draw(keys.fold_in(key, iteration), vector)
            residuals = problem.residuals(vector)
        return _Point(vector, residuals, _norm(residuals))

    iteration, damping = 0, None
    point = draw(vector)
    while True:
        if tolerance and grad_norm() < tolerance:
            return result("tolerance")
        if iteration == maxiters:
            return result("maxiters")
        if is_drawn and iteration and iteration % _DRAW_EVERY == 0:
            point = draw(point.vector)
        system = System(problem, point.vector)
        diagonal = np.asarray(system.matrix.diagonal(), np.float64)
        for damping in _dampings(_FIRST * diagonal.max() if damping is None else damping / _DOWN, diagonal):
            STATS["tries"] += 1
            STATS["damping"] = damping
            better = _best_trial(system, point, damping)
            if better.norm < point.norm:
                break
        else:
            return result("stalled")
        point, iteration = better, iteration + 1
        if callback is not None and asks_to_stop(callback, callback(unpack(point.vector), point.norm**2)):
            return result("callback")


def _dampings(first: float, diagonal: np.ndarray) -> Iterator[float]:
    damping, growth = first, _UP
    while damping < 1e6 * diagonal.sum():
        yield damping
        damping, growth = damping * growth, growth * 1.5


def _best_trial(system: System, point: _Point, damping: float) -> _Point:
    best = None
    for vector, residuals in itertools.islice(system.trials(point.residuals, damping), 1 + _MOST_CORRECTIONS):
        trial = _Point(vector, residuals, _norm(residuals))
        STATS["evals"] += 1
        if best is not None and not trial.norm < best.norm:
            break
        best = trial
    return best


def _norm(vector: jax.Array) -> float:
    return float(np.linalg.norm(np.asarray(vector, np.float64)))
