"""One step of a solver: Diffrax's own, or a form of it that is cheap to differentiate.

Every stepper here takes the state as one real vector. A Runge-Kutta step of size `h` with the Butcher tableau
`(a, b, c)` is

    k_i = h f(y0 + sum_j a_ij k_j, t0 + c_i h),      y1 = y0 + sum_i b_i k_i.

As in Diffrax, the increments `k_i` include the factor `h`. A stepper returns the change `y1 - y0` before it is rounded
to the digits of the state, so that the caller can add up changes that are smaller than that rounding error.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import constant
from luxpy.diffeq.method import Method
from luxpy.diffeq.system import Rate, WithSensitivities, extended

# Tsit5 is stable for real `h * eigenvalue` down to about -3.5, and on a stiff problem its step size stays near that.
STABILITY_LIMIT = 3.0

SMALL_STATE = 128  # up to this size, `step_and_pullback` takes the parameters' gradient for all stages in one batch
MAX_ITERATIONS = 10  # of Newton's method, for one implicit stage
NEWTON = 1e-2  # Newton's method stops when its error is below this fraction of the tolerance


class Step(NamedTuple):
    """The change of the state in one step, its estimated error, and the dense output, which interpolation needs."""

    change: jax.Array
    error: jax.Array
    dense: dict[str, Any]


def _call_field(t: Any, y: jax.Array, field_and_base: Any) -> jax.Array:
    field, base = field_and_base
    return field(base + y, t)


_TERM = diffrax.ODETerm(_call_field)


def stepper(method: Method, system: Any, *, differentiated: bool = False) -> "Stepper":
    """Return the stepper for `method`. `differentiated` says whether its steps will be differentiated."""
    solver = _diffrax_solver(method)
    if not _has_tableau(solver):
        return Stepper(solver, method)
    if isinstance(system, WithSensitivities) and solver.tableau.implicit:
        return _StepAndDerivatives(solver, method)
    if differentiated or _takes_tolerances(solver):
        return _Stages(solver, method)
    # Diffrax's default loop over the stages is built for reverse mode, which is not needed here.
    return Stepper(dataclasses.replace(solver, scan_kind="lax"), method)


def is_implicit(method: Method) -> bool:
    """Tell whether the solver is implicit, and therefore needs the field's Jacobian."""
    return isinstance(_innermost(method), diffrax.AbstractImplicitSolver)


def needs_earlier_steps(method: Method) -> bool:
    """Tell whether a step depends on more than its initial state, as in a multistep method."""
    solver = _innermost(method)
    if isinstance(solver, diffrax.AbstractRungeKutta):
        return False
    zero = jnp.zeros(())
    return solver.init(_TERM, zero, zero, zero, (lambda y, t: y, zero)) is not None


def step_and_pullback(
    solver: "Stepper",
    field_at: Callable[[jax.Array], Any],
    parameters: jax.Array,
    y0: jax.Array,
    t0: Any,
    t1: Any,
    atol: Any,
) -> tuple[Step, Any]:
    """Return `solver.alone(field_at(parameters), y0, t0, t1, atol)`, and its pullback.

    The pullback takes several cotangents of the step, stacked on a first axis. It returns the stacked cotangents of
    the parameters and of `y0`.
    """
    if not (isinstance(solver, _Stages) and y0.size <= SMALL_STATE and _can_batch(field_at, parameters, y0, t0)):

        def whole(parameters: jax.Array, y: jax.Array) -> Step:
            return solver.alone(field_at(parameters), y, t0, t1, atol)

        step, pull_back = jax.vjp(whole, parameters, y0)
        return step, lambda cotangents: jax.lax.map(pull_back, cotangents)

    # With a small state, the gradient with respect to the parameters would take most of each stage's time. So the
    # stages are differentiated with respect to `pushes`, which are zeros that are added to the slopes f_i. That gives
    # the cotangent of each slope. The gradient, sum_i (df_i/dp)^T cotangent_i, is then one batched VJP of the field.
    def pushed(y: jax.Array, pushes: jax.Array) -> Tree:
        return _pushed_step(solver, field_at(parameters), y, t0, t1, atol, pushes)

    pushes = jnp.zeros((solver.solver.tableau.num_stages, y0.size), y0.dtype)
    step, through_stages, (states, times) = jax.vjp(pushed, y0, pushes, has_aux=True)

    def pull_back_stack(cotangents: Tree) -> tuple[jax.Array, jax.Array]:
        by_state, by_slopes = jax.lax.map(through_stages, cotangents)
        return _by_parameters(field_at, parameters, states, times, by_slopes), by_state

    return step, pull_back_stack


def _by_parameters(field_at: Any, parameters: jax.Array, states: Any, times: Any, by_slopes: jax.Array) -> jax.Array:
    """Pull a stack of cotangents of the stages' slopes back to the parameters, with all stages in one batch."""
    _, pull_back = jax.vjp(lambda parameters: jax.vmap(field_at(parameters))(states, times), parameters)
    return jax.vmap(pull_back)(by_slopes)[0]


def _can_batch(field_at: Any, parameters: jax.Array, y: jax.Array, t: jax.Array) -> bool:
    """Tell whether the field and its VJP work under `vmap`. A callback or a custom primitive may not."""
    try:
        jax.eval_shape(lambda: _by_parameters(field_at, parameters, y[None], t[None], y[None, None]))
    except (NotImplementedError, ValueError):
        return False
    return True


def _diffrax_solver(method: Method) -> Any:
    if isinstance(method.solver, str):
        return diffrax.Kvaerno5() if method.solver == "kvaerno5" else diffrax.Tsit5()
    return method.solver


def _innermost(method: Method) -> Any:
    solver = _diffrax_solver(method)
    while isinstance(solver, diffrax.AbstractWrappedSolver):
        solver = solver.solver
    return solver


def _takes_tolerances(solver: Any) -> bool:
    """Tell whether a solver has Diffrax's default root finder, which has no tolerances of its own."""
    return isinstance(solver, diffrax.AbstractImplicitSolver) and not isinstance(solver.root_finder.rtol, numbers.Real)


def _has_tableau(solver: Any) -> bool:
    """Tell whether the solver's step is fully described by a single Butcher tableau."""
    has_standard_step = type(solver).step is diffrax.AbstractRungeKutta.step
    return has_standard_step and isinstance(solver.tableau, diffrax.ButcherTableau)


class Stepper(eqx.Module):
    """Diffrax's own step. Its *memory* is what the solver keeps from one step for the next, such as the last slope."""

    solver: Any
    method: Method

    @property
    def order(self) -> Any:
        """The power of the step size with which the estimated error grows."""
        return self.solver.error_order(_TERM) or 1

    def start(self, field: Any, y: jax.Array, t: jax.Array) -> Tree:
        """Return the memory for a first step, or for a step after a discontinuity."""
        base = self._base(y)
        return jax.tree.map(jnp.asarray, self.solver.init(_TERM, t, t, y - base, (field, base)))

    def step(self, field: Any, y: jax.Array, t0: Any, t1: Any, atol: Any, memory: Tree) -> tuple[Step, Tree]:
        """Make a step, which is NaN if the solver fails. `atol` is the absolute tolerance for an implicit solver."""
        return _diffrax_step(self, field, y, t0, t1, atol, memory)

    def alone(self, field: Any, y: jax.Array, t0: Any, t1: Any, atol: Any) -> Step:
        """Make a step that follows no other."""
        return self.step(field, y, t0, t1, atol, self.start(field, y, t0))[0]

    def change_at(self, step: Step, t0: jax.Array, t1: jax.Array, t: jax.Array) -> jax.Array:
        """Return the change of the state from `t0` to a time within the step, by the solver's interpolation."""
        dense = dict(step.dense)
        start = dense.pop("start", 0)
        return self.solver.interpolation_cls(t0=t0, t1=t1, **dense).evaluate(t) - start

    def _base(self, y: jax.Array) -> jax.Array:
        """Return the point from which the solver measures the state. A Runge-Kutta method can take any."""
        is_runge_kutta = _has_tableau(self.solver) or type(self.solver) in (diffrax.Euler, diffrax.ImplicitEuler)
        return y if is_runge_kutta else jnp.zeros_like(y)


@eqx.filter_jit  # so that the solve and its backward pass share one trace
def _diffrax_step(stepper: Stepper, field: Any, y: jax.Array, t0: Any, t1: Any, atol: Any, memory: Tree) -> Tree:
    solver, rtol = stepper.solver, stepper.method.rtol
    if _takes_tolerances(solver):
        settings = rtol, atol + rtol * abs(constant(y)), optimistix.max_norm
        solver = eqx.tree_at(lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm), solver, settings)
    base = stepper._base(y)
    start = jnp.zeros_like(y) if base is y else y
    end, error, dense, memory, result = solver.step(_TERM, t0, t1, start, (field, base), memory, False)
    change = jnp.where(result == diffrax.RESULTS.successful, end - start, jnp.nan)
    return Step(change, jnp.zeros_like(y) if error is None else error, dense | {"start": start}), memory


def is_at_stability_limit(step: Step, sizes: jax.Array) -> jax.Array:
    """Tell whether stability rather than accuracy limits a step of Tsit5. `sizes` has the size of each entry.

    The last two stages are at the same time. With their states `Y6` and `Y7`, the dominant eigenvalue is estimated by

        |h * eigenvalue| = |k7 - k6| / |Y7 - Y6|

    (Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.2).
    """
    k = step.dense["k"][:, : sizes.size] / sizes
    a = _coefficients(diffrax.Tsit5.tableau)
    weights = (a[-1] - a[-2]).tolist()  # Y7 - Y6 = sum_j (a_7j - a_6j) k_j
    state_difference = sum(weight * stage for weight, stage in zip(weights, k, strict=True))
    return jnp.sum((k[-1] - k[-2]) ** 2 - (STABILITY_LIMIT * state_difference) ** 2) > 0


class _Stages(Stepper):
    """A Runge-Kutta step written as a scan over the rows of its tableau.

    It replaces Diffrax's own step for three reasons:

    - The derivative of a scan compiles much faster than the derivative of Diffrax's loop.
    - Diffrax's derivative of an implicit stage has a host callback, which raises on any NaN. Here
      `jax.lax.custom_root` applies the implicit function theorem without a callback.
    - Diffrax's root finder applies the tolerances to the slope, which float32 cannot reach on a stiff problem.
    """

    def start(self, field: Any, y: jax.Array, t: jax.Array) -> None:
        return None

    def step(self, field: Any, y: jax.Array, t0: Any, t1: Any, atol: Any, memory: Tree) -> tuple[Step, Tree]:
        return _pushed_step(self, field, y, t0, t1, atol, None)[0], None


@eqx.filter_jit
def _pushed_step(stepper: _Stages, field: Any, y0: jax.Array, t0: Any, t1: Any, atol: Any, pushes: Any) -> Tree:
    """Make a step, and return it with the states and the times of its stages.

    `pushes` holds zeros that are added to the slopes, so that `step_and_pullback` can get the slopes' cotangents.
    """
    tableau = stepper.solver.tableau
    length = t1 - t0
    a = jnp.asarray(_coefficients(tableau), y0.dtype)
    c = jnp.asarray(np.append(tableau.c1, tableau.c), y0.dtype)
    times = jnp.where(c == 1, t1, t0 + c * length)  # t0 + length may not round to t1
    find_root = _newton(field, t0, length, y0, tableau, atol, stepper.method.rtol) if tableau.implicit else None

    def stage(ks: jax.Array, given: Tree) -> tuple[jax.Array, None]:
        # The rows of `ks` from i onwards are still zero, so `row @ ks` sums over the earlier stages.
        i, row, t, push = given

        def increment(y: jax.Array) -> jax.Array:
            return length * (field(y, t) + (0 if push is None else push))

        def residual(k: jax.Array) -> jax.Array:
            return k - increment(y0 + row @ ks + row[i] * k)

        if find_root is None:
            k = increment(y0 + row @ ks)
        else:
            guess = jnp.asarray(_predictors(tableau), y0.dtype)[i] @ ks
            k = jax.lax.custom_root(residual, guess, lambda f, k: find_root(f, k, row[i] == 0), _solve_linear)
        return jax.lax.dynamic_update_index_in_dim(ks, k, i, 0), None

    ks = jnp.zeros((len(c), *y0.shape), y0.dtype)
    ks, _ = jax.lax.scan(stage, ks, (jnp.arange(len(c), dtype=jnp.uint32), a, times, pushes))
    change, error = jnp.asarray(np.stack([tableau.b_sol, tableau.b_error]), y0.dtype) @ ks
    return Step(change, error, {"y0": jnp.zeros_like(y0), "y1": change, "k": ks}), (y0 + a @ ks, times)


class _StepAndDerivatives(_Stages):
    """Steps a state together with its sensitivities, by differentiating the step of the state.

    For a Runge-Kutta method the result equals a step of the whole system. But an implicit solver then factorizes only
    the Jacobian of the state, and not the much larger Jacobian of the whole system.
    """

    def step(self, field: Any, y: jax.Array, t0: Any, t1: Any, atol: Any, memory: Tree) -> tuple[Step, Tree]:
        def of_state(system: Any, y: jax.Array) -> Step:
            return _pushed_step(self, Rate(system, field.mode, field.window), y, t0, t1, atol, None)[0]

        return extended(of_state, field.system, y), None


def _coefficients(tableau: Any) -> np.ndarray:
    """Return the square matrix `a` of a Butcher tableau."""
    matrix = np.diag(tableau.a_diagonal if tableau.implicit else np.zeros(tableau.num_stages))
    for i, row in enumerate(tableau.a_lower, start=1):
        matrix[i, :i] = row
    return matrix


def _predictors(tableau: Any) -> np.ndarray:
    """Return the matrix whose row i combines the earlier stages into a first guess of the implicit stage i."""
    matrix = np.zeros((tableau.num_stages, tableau.num_stages))
    for i, row in enumerate(tableau.a_predictor, start=1):
        matrix[i, :i] = row
    return matrix


def _newton(field: Any, t0: Any, length: Any, y0: jax.Array, tableau: Any, atol: Any, rtol: float) -> Any:
    """Return a function that solves for an implicit stage by the simplified Newton method.

    With the Jacobian `J` at the start of the step and the tableau's diagonal entry `gamma`, the iteration is

        k <- k - (I - gamma h J)^-1 residual(k).

    One LU factorization serves all stages of the step (Hairer and Wanner, Solving Ordinary Differential Equations II,
    section IV.8). A stage that does not converge is NaN, so the controller rejects the step.
    """
    field, t0, length, y0, atol = constant((field, t0, length, y0, atol))
    gamma = tableau.a_diagonal[-1].item()
    jacobian = jax.jacfwd(field)(y0, t0)
    factors = jax.scipy.linalg.lu_factor(jnp.eye(y0.size, dtype=y0.dtype) - gamma * length * jacobian)
    rounding = 4 * jnp.finfo(y0.dtype).eps

    def find_root(residual: Callable[[jax.Array], jax.Array], guess: jax.Array, is_explicit: jax.Array) -> jax.Array:
        def continues(carry: Tree) -> jax.Array:
            count, _, _, is_done = carry
            return ~is_done & (count < MAX_ITERATIONS)

        def iterate(carry: Tree) -> Tree:
            count, k, last_norm, _ = carry
            excess = residual(k)
            change = jnp.where(is_explicit, excess, jax.scipy.linalg.lu_solve(factors, excess))

            # The change of the stage's state, in units of the accuracy that is asked of the iteration.
            # `k` counts as a size only if it nearly solves the equation. A far too large `k`, at which the Jacobian is
            # much smaller than at the start, also changes little.
            size = abs(y0) + jnp.where(abs(excess) < abs(k) / 10, gamma * abs(k), 0)
            state_change = gamma * abs(change)
            allowed = NEWTON * (atol + rtol * size) + rounding * size + jnp.finfo(y0.dtype).tiny
            norm = (state_change / allowed).max()

            # The error that remains is about `norm` times the rate of convergence, `norm / last_norm`.
            has_converged = (count > 0) & (norm * jnp.minimum(1, 2 * norm / (last_norm + 1)) < 1)
            is_done = is_explicit | has_converged
            count = jnp.where(norm <= 2 * last_norm, count + 1, MAX_ITERATIONS)  # give up if the iteration diverges
            return count, k - change, norm, is_done

        initial = 0, guess, jnp.full((), jnp.inf, y0.dtype), False
        _, k, _, is_done = jax.lax.while_loop(continues, iterate, initial)
        return jnp.where(is_done, k, jnp.nan)

    return find_root


def _solve_linear(operator: Any, vector: jax.Array) -> jax.Array:
    """Solve `operator(x) = vector` for a linear function `operator`, by building its dense matrix."""
    matrix = jax.jacfwd(operator)(jnp.zeros(vector.shape, vector.dtype))
    return jnp.linalg.solve(matrix, vector)
