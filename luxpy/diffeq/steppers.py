"""Wrappers around Diffrax's solvers that detect stiffness and make a step cheap to differentiate.

Every solver here takes the state as one real vector, and the field as Diffrax's `args`. A Runge-Kutta step of size
`h` with the Butcher tableau `(a, b, c)` is

    k_i = h f(y0 + sum_j a_ij k_j, t0 + c_i h),      y1 = y0 + sum_i b_i k_i.

As in Diffrax, the increments `k_i` include the factor `h`.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import Varied, constant
from luxpy.diffeq.fields import WithSensitivities
from luxpy.diffeq.method import Method

# The test for stiffness in `UntilStiff`. Tsit5 is stable for real `h * eigenvalue` down to about -3.5, and on a stiff
# problem its step size stays near that boundary.
STABILITY_LIMIT = 3.0
STIFF_STEPS = 25
AFFORDABLE_STEPS = 1000

SMALL_STATE = 128  # up to this size, `step_and_pullback` takes the parameters' gradient for all stages in one batch
MAX_ITERATIONS = 10  # of Newton's method, for one implicit stage
NEWTON = 1e-2  # Newton's method stops when its error is below this fraction of the tolerance


def _call_field(t: Any, y: jax.Array, field: Any) -> jax.Array:
    return field(y, t)


TERM = diffrax.ODETerm(_call_field)


def stepper(method: Method, field: Any, *, differentiated: bool = False) -> Any:
    """Return the wrapped solver for `method`. `differentiated` says whether its steps will be differentiated."""
    solver = _diffrax_solver(method)
    if _has_tableau(solver):
        if isinstance(field, WithSensitivities) and solver.tableau.implicit:
            return _StepAndDerivatives(stepper(method, field.field, differentiated=True))
        if differentiated or _takes_tolerances(solver):
            return _Stages(solver, method)
        # Diffrax's default loop over the stages is built for reverse mode, which is not needed here.
        solver = dataclasses.replace(solver, scan_kind="lax")
    if _takes_tolerances(solver):
        # `diffeqsolve` would set these, but it does not look inside a wrapper.
        settings = method.rtol, method.atol, optimistix.max_norm
        solver = eqx.tree_at(lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm), solver, settings)
    return _Wrapped(solver)


def is_implicit(method: Method) -> bool:
    """Tell whether the solver is implicit, and therefore needs the field's Jacobian."""
    solver = _diffrax_solver(method)
    while isinstance(solver, diffrax.AbstractWrappedSolver):
        solver = solver.solver
    return isinstance(solver, diffrax.AbstractImplicitSolver)


def one_step(solver: Any, field: Any, y0: jax.Array, t0: jax.Array, t1: jax.Array) -> tuple[jax.Array, jax.Array, Tree]:
    """Return the state after one step, its estimated error, and the dense output, which interpolation needs."""
    state = solver.init(TERM, t0, t1, y0, field)
    return solver.step(TERM, t0, t1, y0, field, state, False)[:3]


def step_and_pullback(solver: Any, varied: Varied, y0: jax.Array, t0: jax.Array, t1: jax.Array) -> tuple[Tree, Any]:
    """Return the outputs of `one_step`, and their pullback.

    The pullback takes several cotangents of the outputs, stacked on a first axis. It returns the stacked cotangents
    of the parameters, `varied.point`, and of `y0`.
    """
    batches_stages = isinstance(solver, _Stages) and y0.size <= SMALL_STATE and _can_batch(varied, y0, t0)
    if not batches_stages:
        outputs, pull_back = jax.vjp(
            lambda parameters, y: one_step(solver, varied.at(parameters), y, t0, t1), varied.point, y0
        )
        return outputs, lambda cotangents: jax.lax.map(pull_back, cotangents)

    # With a small state, the gradient with respect to the parameters would take most of each stage's time. So the
    # stages are differentiated with respect to `pushes`, which are zeros that are added to the slopes f_i. That gives
    # the cotangent of each slope. The gradient, sum_i (df_i/dp)^T cotangent_i, is then one batched VJP of the field.
    def step(y: jax.Array, pushes: jax.Array) -> Tree:
        return solver.pushed_step(TERM, t0, t1, y, varied.at(varied.point), pushes)

    pushes = jnp.zeros((solver.solver.tableau.num_stages, y0.size), y0.dtype)
    outputs, through_stages, (states, times) = jax.vjp(step, y0, pushes, has_aux=True)

    def pull_back_stack(cotangents: Tree) -> tuple[jax.Array, jax.Array]:
        by_state, by_slopes = jax.lax.map(through_stages, cotangents)
        return _by_numbers(varied, states, times, by_slopes), by_state

    return outputs, pull_back_stack


def _by_numbers(varied: Varied, states: jax.Array, times: jax.Array, by_slopes: jax.Array) -> jax.Array:
    """Pull a stack of cotangents of the stages' slopes back to the parameters, with all stages in one batch."""
    _, pull_back = jax.vjp(lambda parameters: jax.vmap(varied.at(parameters))(states, times), varied.point)
    return jax.vmap(pull_back)(by_slopes)[0]


def _can_batch(varied: Varied, y: jax.Array, t: jax.Array) -> bool:
    """Tell whether the field and its VJP work under `vmap`. A callback or a custom primitive may not."""
    try:
        jax.eval_shape(lambda: _by_numbers(varied, y[None], t[None], y[None, None]))
    except (NotImplementedError, ValueError):
        return False
    return True


def _diffrax_solver(method: Method) -> Any:
    if isinstance(method.solver, str):
        return diffrax.Kvaerno5() if method.solver == "kvaerno5" else diffrax.Tsit5()
    return method.solver


def _takes_tolerances(solver: Any) -> bool:
    """Tell whether a solver has Diffrax's default root finder, which takes its tolerances from `diffeqsolve`."""
    return isinstance(solver, diffrax.AbstractImplicitSolver) and not isinstance(solver.root_finder.rtol, numbers.Real)


def _has_tableau(solver: Any) -> bool:
    """Tell whether the solver's step is fully described by a single Butcher tableau."""
    has_standard_step = type(solver).step is diffrax.AbstractRungeKutta.step
    return has_standard_step and isinstance(solver.tableau, diffrax.ButcherTableau)


class _Wrapped(diffrax.AbstractAdaptiveSolver):
    """A solver whose step is traced once, although `diffeqsolve` calls it several times."""

    solver: Any

    @property
    def term_structure(self) -> Any:  # type: ignore[override]
        return self.solver.term_structure

    @property
    def interpolation_cls(self) -> Any:  # type: ignore[override]
        return self.solver.interpolation_cls

    def order(self, terms: Tree) -> int | None:
        return self.solver.order(terms)

    def error_order(self, terms: Tree) -> Any:
        return self.solver.error_order(terms)

    def func(self, terms: Tree, t0: Any, y0: Any, args: Tree) -> Any:
        return terms.vf(t0, y0, args)

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree) -> Tree:
        return jax.tree.map(jnp.asarray, self.solver.init(terms, t0, t1, y0, args))

    def step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, solver_state: Tree, made_jump: Any) -> Tree:
        return _step(self.solver, terms, t0, t1, y0, args, solver_state)


@eqx.filter_jit
def _step(solver: Any, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, state: Tree) -> Tree:
    return solver.step(terms, t0, t1, y0, args, state, False)


class UntilStiff(_Wrapped):
    """Tsit5 with a test for stiffness. It stops when stability rather than accuracy limits its step size.

    The last two stages are at the same time. With their states `Y6` and `Y7`, the dominant eigenvalue is estimated by

        |h * eigenvalue| = |k7 - k6| / |Y7 - Y6|

    (Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.2). A step counts as stiff if that
    estimate exceeds `STABILITY_LIMIT`, and more than `AFFORDABLE_STEPS` steps of its size are still to come. The solver
    stops after `STIFF_STEPS` stiff steps.
    """

    end: jax.Array

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree) -> Tree:
        return self.solver.init(terms, t0, t1, y0, args), jnp.int32(0)

    def step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, solver_state: Tree, made_jump: Any) -> Tree:
        state, stiff_steps = solver_state
        y1, error, dense, state, result = self.solver.step(terms, t0, t1, y0, args, state, made_jump)
        k = jax.lax.stop_gradient(dense["k"])

        # Y7 - Y6 = sum_j (a_7j - a_6j) k_j
        a = _coefficients(diffrax.Tsit5.tableau)
        weights = (a[-1] - a[-2]).tolist()
        state_difference = sum(weight * stage for weight, stage in zip(weights, k, strict=True))
        is_at_limit = jnp.sum((k[-1] - k[-2]) ** 2 - (STABILITY_LIMIT * state_difference) ** 2) > 0
        is_far_from_end = self.end - t1 > AFFORDABLE_STEPS * (t1 - t0)
        stiff_steps += is_at_limit & is_far_from_end

        result = diffrax.RESULTS.where(stiff_steps >= STIFF_STEPS, diffrax.RESULTS.max_steps_reached, result)
        return y1, error, dense, (state, stiff_steps), result


class _Stages(_Wrapped):
    """A Runge-Kutta step written as a scan over the rows of its tableau.

    It replaces Diffrax's own step for three reasons:

    - The derivative of a scan compiles much faster than the derivative of Diffrax's loop.
    - Diffrax's derivative of an implicit stage has a host callback, which raises on any NaN. Here
      `jax.lax.custom_root` applies the implicit function theorem without a callback.
    - Diffrax's root finder applies the tolerances to the slope, which float32 cannot reach on a stiff problem.
    """

    method: Method

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree) -> None:
        return None

    def step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, solver_state: Tree, made_jump: Any) -> Tree:
        (y1, error, dense), _ = _pushed_step(self, terms, t0, t1, y0, args, None)
        return y1, error, dense, None, diffrax.RESULTS.successful

    def pushed_step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, pushes: jax.Array | None) -> Tree:
        """Make a step, and return `(y1, error, dense)` and the states and the times of the stages.

        `pushes` holds zeros that are added to the slopes, so that `step_and_pullback` can get the slopes' cotangents.
        """
        tableau = self.solver.tableau
        length = t1 - t0
        a = jnp.asarray(_coefficients(tableau), y0.dtype)
        c = jnp.asarray(np.append(tableau.c1, tableau.c), y0.dtype)
        times = jnp.where(c == 1, t1, t0 + c * length)  # t0 + length may not round to t1
        find_root = _newton(terms, t0, length, y0, args, tableau, self.method) if tableau.implicit else None

        def stage(ks: jax.Array, given: Tree) -> tuple[jax.Array, None]:
            # The rows of `ks` from i onwards are still zero, so `row @ ks` sums over the earlier stages.
            i, row, t, push = given

            def increment(y: jax.Array) -> jax.Array:
                return length * (terms.vf(t, y, args) + (0 if push is None else push))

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
        y1 = y0 + change
        dense = {"y0": y0, "y1": y0 + change, "k": ks}
        stage_states = y0 + a @ ks
        return (y1, error, dense), (stage_states, times)


_pushed_step = eqx.filter_jit(_Stages.pushed_step)


class _StepAndDerivatives(_Wrapped):
    """Steps a state together with its sensitivities, by differentiating the step of the state.

    For a Runge-Kutta method the result equals a step of the whole system. But an implicit solver then factorizes only
    the Jacobian of the state, and not the much larger Jacobian of the whole system.
    """

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree) -> None:
        return None

    def step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, solver_state: Tree, made_jump: Any) -> Tree:
        def step(field: Callable[..., jax.Array], y: jax.Array) -> Tree:
            return self.solver.step(terms, t0, t1, y, field, None, made_jump)[:3]

        y1, error, dense = args.extend(step, y0)
        return y1, error, dense, None, diffrax.RESULTS.successful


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


def _newton(terms: Tree, t0: Any, length: Any, y0: jax.Array, args: Tree, tableau: Any, method: Method) -> Any:
    """Return a function that solves for an implicit stage by the simplified Newton method.

    With the Jacobian `J` at the start of the step and the tableau's diagonal entry `gamma`, the iteration is

        k <- k - (I - gamma h J)^-1 residual(k).

    One LU factorization serves all stages of the step (Hairer and Wanner, Solving Ordinary Differential Equations II,
    section IV.8). A stage that does not converge is NaN, so the controller rejects the step.
    """
    terms, t0, length, y0, args = constant((terms, t0, length, y0, args))
    gamma = tableau.a_diagonal[-1].item()
    jacobian = jax.jacfwd(lambda y: terms.vf(t0, y, args))(y0)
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
            size = abs(y0) + gamma * abs(k)
            state_change = gamma * abs(change)
            allowed = NEWTON * (method.atol + method.rtol * size) + rounding * size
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
