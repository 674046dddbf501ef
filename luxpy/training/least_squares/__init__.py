"""Nonlinear least squares by the method of Levenberg and Marquardt."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.backend import keys
from luxpy.backend.platforms import tracing_for
from luxpy.core.checks.settings import as_key, check_number, check_size
from luxpy.core.errors import DivergenceError, StructureError, attach, naming, warn
from luxpy.core.trees import Tree, describe
from luxpy.training import optimizers
from luxpy.training.callbacks import asks_to_stop
from luxpy.training.least_squares.damping import next_point
from luxpy.training.least_squares.problem import Point, Problem, norm
from luxpy.training.least_squares.system import System
from luxpy.training.least_squares.terms import read_terms
from luxpy.training.minimize import MinimizeResult
from luxpy.training.objective import FAILED_SOLVE

_DRAW_EVERY = 5  # iterations


@naming("least_squares")
def least_squares(
    terms: Sequence[Any] | Mapping[Any, Any],
    params: Tree,
    *,
    maxiters: int,
    tolerance: float | None = None,
    callback: Callable[[Tree, float], Any] | None = None,
    seed: Any = 0,
) -> MinimizeResult:
    """Minimise a sum of mean squares by the Levenberg-Marquardt method.

    Each iteration solves a linear system as large as the number of params or of residuals, whichever is smaller. That
    number may be up to 16,000. An iteration costs far more than a step of Adam, but a small network reaches errors that
    are several digits lower. Use float64 for that.

    Args:
        terms: A list or dict of pairs `(residual, data)`. The loss is the sum of the terms' mean squares.
            `residual(params, batch)` returns one array, with a row for each sample of the batch. Each row should depend
            on its own sample alone. `data` is a tree of arrays with the samples on axis 0, apart from `Shared` ones.
            It can also be a function `data(key, params)` that returns such a tree. That is called again after every
            five iterations, and is not compiled.
        params: Where to start: any tree of real or complex arrays, or a ParamVector.
        maxiters: The most updates to make.
        tolerance: Stop when the gradient's norm is below this.
        callback: Called as `callback(params, loss)` after each update. It stops the search by returning True.
        seed: Decides the keys that the data functions get.

    Returns:
        A `MinimizeResult`. For a data function, its loss and gradient are those on a new draw. The reason `"stalled"`
        means that no step lowers the loss. That is the usual end at a minimum if there is no `tolerance`.

    Raises:
        DivergenceError: The residuals or their derivatives are not finite. Those of a trial step may be. Any error
            during the search, Ctrl-C included, has the last params as `.params`.
        ShapeError: There are more than 16,000 params and also more than 16,000 residuals.

    Examples:
        >>> def misfit(params, batch):
        ...     t, measured = batch
        ...     return params["start"] * jnp.exp(-params["rate"] * t) - measured
        >>> t = np.linspace(0, 1, 20)
        >>> result = lux.least_squares([(misfit, (t, 3 * np.exp(-2 * t)))], {"start": 1.0, "rate": 1.0}, maxiters=50)
        >>> round(float(result.params["start"]), 4), round(float(result.params["rate"]), 4)
        (3.0, 2.0)
    """
    maxiters = check_size("maxiters", maxiters, least=0)
    tolerance = 0.0 if tolerance is None else check_number("tolerance", tolerance, "[0, inf)")
    if callback is not None and not callable(callback):
        raise StructureError(f"expects a function for `callback`, but got {describe(callback)}. Pass one, or None.")
    search = _Search(Problem(read_terms(terms), optimizers.checked_params(params)), as_key(seed))
    try:
        search.draw()
        reason = search.run(maxiters, tolerance, callback)
        search.draw()
    except BaseException as error:
        attach(error, params=search.params())
        raise
    if callback is not None and any(functions.is_outdated() for functions in search.problem.functions):
        warn(
            "What a residual function closes over has changed during this call of least_squares, which has kept the "
            "old value. Return such a value from a data function, as a lux.Shared array, or make one call for each."
        )
    if reason == "stalled" and 0 < search.point.norm < 10 * math.sqrt(jnp.finfo(search.point.vector.dtype).tiny):
        warn(
            f"The residuals are near {search.point.norm:.0e}, where their squares underflow. So least_squares may "
            "have stalled before the minimum. Choose units in which the data is near 1."
        )
    return MinimizeResult(search.params(), search.point.norm**2, search.iterations, search.grad_norm, reason)


class _Search:
    """A call of `least_squares` under way."""

    def __init__(self, problem: Problem, key: jax.Array) -> None:
        self.problem, self._key = problem, key
        self.iterations, self._drawn_at = 0, -1
        self.point = Point(problem.packing.start, problem.packing.start[:0], math.nan)

    def params(self) -> Tree:
        return self.problem.packing.unpack(self.point.vector)

    def run(self, maxiters: int, tolerance: float, callback: Callable[[Tree, float], Any] | None) -> str:
        """Make iterations, and return the reason to stop."""
        damping = None
        while True:
            # A network may fit a few samples exactly. So only new ones can show that the search is at its end.
            if self.grad_norm < tolerance or self.iterations >= self._drawn_at + _DRAW_EVERY:
                self.draw()
            if self.grad_norm < tolerance:
                return "tolerance"
            if self.iterations == maxiters:
                return "maxiters"
            with tracing_for(gpu=self.problem.placement.is_gpu()):
                system = System(self.problem, self.point, self._gradient)
            if not system.is_finite():
                raise self._diverged("squares of the residuals' derivatives", "Scale the params and the residuals.")
            found = next_point(system, damping)
            if found is None:
                if not self.draw():
                    return "stalled"
                continue
            point, damping = found
            self.iterations += 1
            self._move_to(point)
            if callback is not None and asks_to_stop(callback, callback(self.params(), point.norm**2)):
                return "callback"

    def draw(self) -> bool:
        """Get new samples if there are any to get, and tell whether there were."""
        is_drawn = any(term.is_drawn for term in self.problem.terms)
        if self._drawn_at == self.iterations or (self._drawn_at >= 0 and not is_drawn):
            return False
        with tracing_for(gpu=self.problem.placement.is_gpu()):
            self.problem.draw(keys.fold_in(self._key, self.iterations), self.point.vector)
            self._drawn_at = self.iterations
            self._move_to(self.problem.at(self.point.vector))
        return True

    def _move_to(self, point: Point) -> None:
        self.point = point
        if not math.isfinite(point.norm):
            name = self.problem.first_term_not_finite(point.residuals)
            raise self._diverged(f"residuals from {name}", f"Look for NaN in its data and the params. {FAILED_SOLVE}")
        self._gradient = self.problem.transposed_product(point.vector, point.residuals)  # half of the loss's
        self.grad_norm = 2 * norm(self._gradient)
        if not math.isfinite(self.grad_norm):
            fix = "Look for a square root, a norm or a logarithm at 0."
            raise self._diverged("derivatives of the residuals", fix)

    def _diverged(self, what: str, fix: str) -> DivergenceError:
        error = DivergenceError(f"expects finite {what}, but got NaN or infinity at iteration {self.iterations}. {fix}")
        error.step = self.iterations
        return error
