"""Nonlinear least squares by the Levenberg-Marquardt method.

Throughout this package, r is the vector of all residuals, J is its Jacobian with respect to the params, and λ is the
damping. The residuals are scaled so that the loss is `r @ r`.

- `terms` checks the user's residual functions and data, and `packing` turns the params into one real vector.
- `jacobian` differentiates one term, and `problem` joins all terms into r and J.
- `system` solves for a step at a given λ, and `damping` chooses λ.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.backend import keys
from luxpy.backend.platforms import tracing_for
from luxpy.core.checks.settings import as_key, check_number, check_size
from luxpy.core.constancy import can_change
from luxpy.core.errors import DivergenceError, attach, naming, warn
from luxpy.core.trees import Tree
from luxpy.optimize.least_squares.damping import next_point
from luxpy.optimize.least_squares.problem import Point, Problem, norm
from luxpy.optimize.least_squares.system import System
from luxpy.optimize.least_squares.terms import read_terms
from luxpy.optimize.minimize import MinimizeResult, check_callback, refuse_changes
from luxpy.training import optimizers
from luxpy.training.callbacks import asks_to_stop
from luxpy.training.objective import FAILED_SOLVE

_DRAW_EVERY = 5  # The number of iterations after which a data function draws new samples.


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
    """Minimise `sum(mean(abs(residual(params, data)) ** 2) for residual, data in terms)` by Levenberg-Marquardt.

    Each iteration solves a linear system whose size is the number of parameters or the number of residuals, whichever
    is smaller. That size may be at most 16,000. An iteration costs far more than a step of Adam, but a small network
    can reach errors that are several orders of magnitude lower. Use float64 for such accuracy.

    Args:
        terms: A list or dict of pairs `(residual, data)`, one for each term of the loss.
            `data` is a pytree of arrays with the samples on the first axis. Wrap an array in `lux.Shared` if all
            samples need the whole of it. `data` can also be a function `data(key, params)` that returns such a pytree.
            That function is not compiled, and it is called for new samples at least every five iterations.
            `residual(params, batch)` gets the term's data as `batch`, and returns one real or complex array of shape
            `(samples, ...)`. The method is fastest if each row of that array depends only on its own sample.
        params: The initial params: a pytree of real or complex arrays, or a `ParamVector`.
        maxiters: The maximum number of updates.
        tolerance: The search stops when the Euclidean norm of the loss's gradient is below this number. `None` turns
            the test off.
        callback: A function `callback(params, loss)` that is called after each update. It can return `True` to stop
            the search. It must not change a value that a residual function reads. Each of those is traced after each
            call to check that. To skip that cost, pass `jax.jit(residual)`.
        seed: An integer or a random key, from which the keys for the data functions are derived.

    Returns:
        A `MinimizeResult`. With a data function, its `loss` and `grad_norm` are measured on samples that no update
            has used. The `stop_reason` `"stalled"` means that no step was found that lowers the loss. Without a
            `tolerance`, that is the usual way to end at a minimum.

    Raises:
        DivergenceError: The residuals or their derivatives are not finite. A trial step with such residuals is
            rejected without an error. Any exception during the search, including the `KeyboardInterrupt` from Ctrl-C,
            holds the latest params in its attribute `params`.
        ShapeError: There are more than 16,000 parameters and also more than 16,000 residuals.

    Examples:
        Fit an exponential decay to 20 measurements.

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
    check_callback(callback)
    problem = Problem(read_terms(terms), optimizers.checked_params(params))
    search = _Search(problem, as_key(seed))
    try:
        search.draw()
        reason = search.run(maxiters, tolerance, callback)
        search.draw()  # The reported loss is measured on samples that the params were not fitted to.
    except BaseException as error:
        attach(error, params=search.params())
        raise
    underflow_limit = 10 * math.sqrt(jnp.finfo(search.point.vector.dtype).tiny)
    if reason == "stalled" and 0 < search.point.norm < underflow_limit:
        warn(
            f"The residuals are about {search.point.norm:.0e}, which is so small that their squares underflow. "
            "least_squares may therefore have stalled before the minimum. Choose units in which the data is near 1."
        )
    return MinimizeResult(search.params(), search.point.norm**2, search.iterations, search.grad_norm, reason)


class _Search:
    """The mutable state of one call of `least_squares`.

    Attributes:
        problem: The terms, with their current samples.
        iterations: The number of updates so far.
        point: The current params and their residuals.
        grad_norm: The norm of the loss's gradient at `point`. The first `draw` sets it.
    """

    def __init__(self, problem: Problem, key: jax.Array) -> None:
        self.problem = problem
        self._key = key
        self.iterations = 0
        self._drawn_at = -1  # The iteration of the latest draw, or -1 before the first draw.
        start = problem.packing.start
        self.point = Point(vector=start, residuals=start[:0], norm=math.nan)

    def params(self) -> Tree:
        """Return the current params as a pytree."""
        return self.problem.packing.unpack(self.point.vector)

    def run(self, maxiters: int, tolerance: float, callback: Callable[[Tree, float], Any] | None) -> str:
        """Iterate until the search ends, and return the `stop_reason`."""
        damping = None
        while True:
            # A network may fit a few samples exactly, so convergence and stalling must be confirmed on new samples.
            if self.grad_norm < tolerance or self.iterations >= self._drawn_at + _DRAW_EVERY:
                self.draw()
            if self.grad_norm < tolerance:
                return "tolerance"
            if self.iterations == maxiters:
                return "maxiters"
            with tracing_for(gpu=self.problem.placement.is_gpu()):
                system = System(self.problem, self.point, self._gradient)
            if not system.is_finite():
                fix = "Choose units in which the params and the residuals are near 1."
                raise self._diverged("squares of the residuals' derivatives", fix)
            found = next_point(system, damping)
            if found is None:
                if not self.draw():
                    return "stalled"
                continue
            point, damping = found
            self.iterations += 1
            self._move_to(point)
            if callback is not None:
                pairs = zip(self.problem.terms, self.problem.functions, strict=True)
                watches = [functions.watch for term, functions in pairs if can_change(term.residual)]
                if asks_to_stop(callback(self.params(), point.norm**2)):
                    return "callback"
                refuse_changes(watches, self.params())

    def draw(self) -> bool:
        """Draw new samples, evaluate the current params on them, and return True.

        Return False instead if this iteration has already drawn, or if all data is fixed and has already been read.
        """
        if self._drawn_at == self.iterations:
            return False
        has_data_function = any(term.is_drawn for term in self.problem.terms)
        if self._drawn_at >= 0 and not has_data_function:
            return False
        with tracing_for(gpu=self.problem.placement.is_gpu()):
            self.problem.draw(keys.fold_in(self._key, self.iterations), self.point.vector)
            self._drawn_at = self.iterations
            self._move_to(self.problem.at(self.point.vector))
        return True

    def _move_to(self, point: Point) -> None:
        """Make `point` the current point, and compute the gradient there. Raise if either is not finite."""
        self.point = point
        if not math.isfinite(point.norm):
            name = self.problem.first_term_not_finite(point.residuals)
            fix = f"Check that term's data and the params for NaN. {FAILED_SOLVE}"
            raise self._diverged(f"residuals from {name}", fix)
        # This is Jᵀ r. The gradient of the loss `r @ r` is twice as large.
        self._gradient = self.problem.transposed_product(point.vector, point.residuals)
        self.grad_norm = 2 * norm(self._gradient)
        if not math.isfinite(self.grad_norm):
            fix = "Check whether a residual function takes a square root, a norm or a logarithm of 0."
            raise self._diverged("derivatives of the residuals", fix)

    def _diverged(self, what: str, fix: str) -> DivergenceError:
        error = DivergenceError(f"expects finite {what}, but got NaN or infinity at iteration {self.iterations}. {fix}")
        error.step = self.iterations
        return error
