"""The iteration of `least_squares`: when to draw samples, when to step, and when to stop."""

from collections.abc import Iterator

import jax
import numpy as np

from luxpy.backend import keys
from luxpy.core.errors import ShapeError
from luxpy.optimize.least_squares.bounds import Bounds
from luxpy.optimize.least_squares.damping import next_point
from luxpy.optimize.least_squares.finiteness import check_derivatives, check_residuals
from luxpy.optimize.least_squares.flats import Surroundings
from luxpy.optimize.least_squares.jacobian import Jacobian
from luxpy.optimize.least_squares.problem import Point, Problem
from luxpy.optimize.least_squares.scales import Scales
from luxpy.optimize.least_squares.system import System

MAX_SIDE = 16_000  # The maximum side of the matrix that is factored. At this size it takes 2 GB in float64.
_RENEW_EVERY = 5  # The number of iterations after which the samples, the automatic weights and the scales are renewed.
# A minimum is confirmed to within the loose limit. A `tolerance` asks for a tighter one.
_LOOSE, _TIGHT = 1e-2, 1e-6
_HELD_OUT = 2**32 - 1  # folded into the key of a draw, for the samples on which the losses are shown


class Search:
    """The mutable state of one call of `least_squares`. `weights` is None for automatic weights.

    Attributes:
        vector: The current params.
        iterations: The number of updates so far.
        samples: The samples that the updates use.
        point: The residuals of `samples` at `vector`.
        weights: The current weight of each term.
        reason: Why the search has stopped.
    """

    def __init__(self, problem: Problem, weights: np.ndarray | None, bounds: Bounds, key: jax.Array) -> None:
        self._problem, self._bounds, self._key = problem, bounds, key
        self._is_drawn = any(term.is_drawn for term in problem.terms)
        self._is_balanced = weights is None
        self._scales = Scales(problem.packing)
        self._damping: float | None = None
        self._drawn_at = self._renewed_at = -1
        self.vector = bounds.clip(problem.packing.start)
        self.iterations = 0
        self.weights = np.zeros(0) if weights is None else weights
        self.reason = "callback"

    def updates(self, maxiters: int, tolerance: float) -> Iterator[None]:
        """Make one update for each item. If the search ends by itself, set `reason`."""
        self._renew()
        while True:
            if self.iterations >= self._renewed_at + _RENEW_EVERY and self.iterations < maxiters:
                self._renew()
            # A network may fit a few samples exactly, so convergence and stalling must be confirmed on new samples.
            is_converged = self._is_converged(tolerance) and (not self._renew() or self._is_converged(tolerance))
            point = None
            if not is_converged and self.iterations < maxiters:
                point = self._step()
                if point is None and self._renew():
                    continue
            if point is None and (is_converged or self.iterations < maxiters):
                point = self._jump()
                if point is None:
                    self.reason = self._reason_to_end(tolerance)
                    return
            if point is None or self.iterations == maxiters:
                self.reason = "maxiters"
                return
            self.iterations += 1
            self._move_to(point)
            yield

    def shown_point(self) -> Point:
        """Return the residuals at the current params, on samples that no update uses if the samples are drawn."""
        return self._held_out.at(self.vector) if self._is_drawn else self.point

    def draw(self) -> None:
        """Draw new samples and evaluate the params on them, unless the samples are fixed or no update has used them."""
        if self._drawn_at == self.iterations or (self._drawn_at >= 0 and not self._is_drawn):
            return
        self.samples = self._problem.draw(keys.fold_in(self._key, self.iterations), self.vector)
        self._drawn_at = self.iterations
        _check_size(self.samples.size, len(self.vector))
        self._move_to(self.samples.at(self.vector))

    def grad_norm(self) -> float:
        """Return the norm of the loss's gradient, without the params that a bound holds."""
        return 2 * float(np.linalg.norm(self._gradient()))

    def _move_to(self, point: Point) -> None:
        self.point, self.vector = point, point.vector
        self._jacobian: Jacobian | None = None
        check_residuals(self.samples, point, f" at iteration {self.iterations}")
        self._scales.grow_to(point.vector)

    def _linearised(self) -> Jacobian:
        """Return the Jacobian at the current point."""
        if self._jacobian is None:
            jacobian = Jacobian(self.samples, self.point)
            # A root has no derivative at a bound of 0, so the search stays just inside such a bound.
            is_singular = ~np.isfinite(jacobian.gradients).all(axis=0)
            sizes = np.where(self._scales.values > 0, self._scales.values, 1)
            self._bounds.move_inwards(self.vector, is_singular * sizes * np.finfo(self.vector.dtype).eps * 4)
            inside = self._bounds.clip(self.vector)
            if (inside != self.vector).any():
                self._move_to(self.samples.at(inside))
                jacobian = Jacobian(self.samples, self.point)
            check_derivatives(jacobian, f" at iteration {self.iterations}")
            self._jacobian = jacobian
        return self._jacobian

    def _renew(self) -> bool:
        """Renew the samples, the automatic weights and the scales. Return False if this iteration has done that."""
        if self._renewed_at == self.iterations:
            return False
        self._renewed_at = self.iterations
        self.draw()
        if self._is_drawn:  # also if no loss is shown, so that a callback or a progress bar changes no result
            key = keys.fold_in(keys.fold_in(self._key, self.iterations), _HELD_OUT)
            self._held_out = self._problem.draw(key, self.vector)
        if self._is_balanced:
            self.weights = self._scales.balanced_weights(self._linearised(), self.weights if self.iterations else None)
        self._scales.measure(self._linearised(), self.weights)
        return True

    def _gradient(self) -> np.ndarray:
        """Return Jᵀ r, which is half the gradient of the loss, with zeros for the params that a bound holds."""
        gradient = self.weights @ self._linearised().gradients
        return np.where(self._is_held(), 0, gradient)

    def _is_held(self) -> np.ndarray:
        gradient = self.weights @ self._linearised().gradients
        return self._bounds.holds(self.vector, gradient)

    def _surroundings(self) -> Surroundings:
        return Surroundings(self._linearised(), self.weights, self._scales, ~self._is_held())

    def _is_converged(self, tolerance: float) -> bool:
        """Tell whether the gradient is below the tolerance, and not just because of small units or a plateau."""
        if tolerance == 0 or self.grad_norm() >= tolerance:
            return False
        return self._surroundings().is_minimum(min(max(tolerance, _TIGHT), _LOOSE))

    def _step(self) -> Point | None:
        """Return the point after a Levenberg-Marquardt step, or None if no step lowers the loss."""
        scales = np.where(self._is_held(), 0, self._scales.values)
        system = System(self._linearised(), self.weights, scales, self._scales.largest_effect, self._bounds)
        found = next_point(system, self._damping)
        if found is None:
            return None
        point, self._damping = found
        return point

    def _jump(self) -> Point | None:
        """Return a better point for the params on which the loss is flat, or None if none is found."""
        point = self._surroundings().best_jump(self._bounds, _LOOSE)
        if point is not None:  # The old scales and the old damping belong to another order of magnitude.
            self._scales, self._damping = Scales(self._problem.packing), None
            self._renewed_at = self.iterations + 1 - _RENEW_EVERY
        return point

    def _reason_to_end(self, tolerance: float) -> str:
        surroundings = self._surroundings()
        if surroundings.is_level() or not surroundings.is_minimum(_LOOSE):
            return "stuck"
        return "tolerance" if self.grad_norm() < tolerance else "stalled"


def _check_size(residual_count: int, param_count: int) -> None:
    side = min(residual_count, param_count)
    if side > MAX_SIDE:
        raise ShapeError(
            f"expects at most {MAX_SIDE:,} params or at most {MAX_SIDE:,} residuals, but got {param_count:,} params "
            f"and {residual_count:,} residuals. The linear system would take {8 * side**2 / 1e9:,.0f} GB. Use a "
            "smaller network, or a data function that draws fewer samples at a time. For a problem of this size, use "
            "`fit` or `minimize`."
        )
