"""Diffrax's solvers, wrapped to test for stiffness and to be differentiated cheaply.

All take the state as one real vector, and the field as Diffrax's `args`.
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

STABILITY_LIMIT = 3.0  # Tsit5 is stable for h * eigenvalue down to -3.5, and its steps hover about that when stiff
STIFF_STEPS = 25
AFFORDABLE_STEPS = 1000
SMALL_STATE = 128
MAX_ITERATIONS, NEWTON = 10, 1e-2  # Newton's iteration ends within this share of the tolerance


def _call_field(t: Any, y: jax.Array, field: Any) -> jax.Array:
    return field(y, t)


TERM = diffrax.ODETerm(_call_field)


def stepper(method: Method, field: Any, *, differentiated: bool = False) -> Any:
    """Return the solver that `method` names. With `differentiated`, derivatives will be taken through its steps."""
    solver = _diffrax_solver(method)
    if _has_tableau(solver):
        if isinstance(field, WithSensitivities) and solver.tableau.implicit:
            return _StepAndDerivatives(stepper(method, field.field, differentiated=True))
        if differentiated or _takes_tolerances(solver):
            return _Stages(solver, method)
        solver = dataclasses.replace(solver, scan_kind="lax")  # the default loop is made for reverse mode
    if _takes_tolerances(solver):  # `diffeqsolve` does not look inside a wrapper
        settings = method.rtol, method.atol, optimistix.max_norm
        solver = eqx.tree_at(lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm), solver, settings)
    return _Wrapped(solver)


def is_implicit(method: Method) -> bool:
    """Tell whether the solver finds its stages as roots, for which it needs the field's Jacobian."""
    solver = _diffrax_solver(method)
    while isinstance(solver, diffrax.AbstractWrappedSolver):
        solver = solver.solver
    return isinstance(solver, diffrax.AbstractImplicitSolver)


def one_step(solver: Any, field: Any, y0: jax.Array, t0: jax.Array, t1: jax.Array) -> tuple[jax.Array, jax.Array, Tree]:
    """Return the state after one step, its estimated error, and what the solver's interpolation needs."""
    state = solver.init(TERM, t0, t1, y0, field)
    return solver.step(TERM, t0, t1, y0, field, state, False)[:3]


def step_and_pullback(solver: Any, varied: Varied, y0: jax.Array, t0: jax.Array, t1: jax.Array) -> tuple[Tree, Any]:
    """Return `one_step`, and a function from a stack of its cotangents to those of the varied numbers and of `y0`."""
    if not (isinstance(solver, _Stages) and y0.size <= SMALL_STATE and _can_batch(varied, y0, t0)):
        outputs, pull_back = jax.vjp(
            lambda numbers, y: one_step(solver, varied.at(numbers), y, t0, t1), varied.point, y0
        )
        return outputs, lambda cotangents: jax.lax.map(pull_back, cotangents)

    # With a small state, the gradient by the params would take most of each stage's time. So it is taken afterwards,
    # for all the stages in one batch.
    def step(y: jax.Array, pushes: jax.Array) -> Tree:
        return solver.pushed_step(TERM, t0, t1, y, varied.at(varied.point), pushes)

    pushes = jnp.zeros((solver.solver.tableau.num_stages, y0.size), y0.dtype)
    outputs, through_stages, (states, times) = jax.vjp(step, y0, pushes, has_aux=True)

    def pull_back_stack(cotangents: Tree) -> tuple[jax.Array, jax.Array]:
        by_state, by_slopes = jax.lax.map(through_stages, cotangents)
        return _by_numbers(varied, states, times, by_slopes), by_state

    return outputs, pull_back_stack


def _by_numbers(varied: Varied, states: jax.Array, times: jax.Array, by_slopes: jax.Array) -> jax.Array:
    _, pull_back = jax.vjp(lambda numbers: jax.vmap(varied.at(numbers))(states, times), varied.point)
    return jax.vmap(pull_back)(by_slopes)[0]


def _can_batch(varied: Varied, y: jax.Array, t: jax.Array) -> bool:
    try:
        jax.eval_shape(lambda: _by_numbers(varied, y[None], t[None], y[None, None]))
    except (NotImplementedError, ValueError):  # a callback or a primitive need not work under vmap
        return False
    return True


def _diffrax_solver(method: Method) -> Any:
    if isinstance(method.solver, str):
        return diffrax.Kvaerno5() if method.solver == "kvaerno5" else diffrax.Tsit5()
    return method.solver


def _takes_tolerances(solver: Any) -> bool:
    """Tell whether a solver has Diffrax's default root finder, which leaves its tolerances to `diffeqsolve`."""
    return isinstance(solver, diffrax.AbstractImplicitSolver) and not isinstance(solver.root_finder.rtol, numbers.Real)


def _has_tableau(solver: Any) -> bool:
    """Tell whether one Butcher tableau says all that the solver's step does."""
    keeps_the_step = type(solver).step is diffrax.AbstractRungeKutta.step
    return keeps_the_step and isinstance(solver.tableau, diffrax.ButcherTableau)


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
    """Tsit5, which gives up once stability, rather than accuracy, keeps its steps short, with many still to go.

    The last two stages are at one time, so their difference estimates the largest eigenvalue: Hairer and Wanner,
    Solving Ordinary Differential Equations II, section IV.2.
    """

    end: jax.Array

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree) -> Tree:
        return self.solver.init(terms, t0, t1, y0, args), jnp.int32(0)

    def step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, solver_state: Tree, made_jump: Any) -> Tree:
        state, count = solver_state
        y1, error, dense, state, result = self.solver.step(terms, t0, t1, y0, args, state, made_jump)
        k = jax.lax.stop_gradient(dense["k"])
        weights = np.diff(_coefficients(diffrax.Tsit5.tableau)[-2:], axis=0)[0].tolist()
        apart = sum(weight * stage for weight, stage in zip(weights, k, strict=True))
        limited = jnp.sum((k[-1] - k[-2]) ** 2 - (STABILITY_LIMIT * apart) ** 2) > 0
        count += limited & (self.end - t1 > AFFORDABLE_STEPS * (t1 - t0))
        result = diffrax.RESULTS.where(count >= STIFF_STEPS, diffrax.RESULTS.max_steps_reached, result)
        return y1, error, dense, (state, count), result


class _Stages(_Wrapped):
    """A Runge-Kutta step as a scan over its tableau, whose derivative compiles far sooner than that of Diffrax's loop.

    The implicit function theorem differentiates the implicit stages. Diffrax's own rule for that calls the host, to
    raise there on any NaN. And its root finder holds a stiff slope to the tolerances, which float32 cannot reach.
    """

    method: Method

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree) -> None:
        return None

    def step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, solver_state: Tree, made_jump: Any) -> Tree:
        return *_pushed_step(self, terms, t0, t1, y0, args, None)[0], None, diffrax.RESULTS.successful

    def pushed_step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, pushes: jax.Array | None) -> Tree:
        """Make a step with `pushes`, which are zeros, added to the slopes. Also return each stage's state and time."""
        tableau, length = self.solver.tableau, t1 - t0
        a, c = (jnp.asarray(x, y0.dtype) for x in (_coefficients(tableau), np.append(tableau.c1, tableau.c)))
        times = jnp.where(c == 1, t1, t0 + c * length)
        find_root = _newton(terms, t0, length, y0, args, tableau, self.method) if tableau.implicit else None

        def stage(ks: jax.Array, given: Tree) -> tuple[jax.Array, None]:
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
        return (y0 + change, error, {"y0": y0, "y1": y0 + change, "k": ks}), (y0 + a @ ks, times)


_pushed_step = eqx.filter_jit(_Stages.pushed_step)


class _StepAndDerivatives(_Wrapped):
    """Steps a state and its sensitivities by differentiating the state's step.

    That is the same method as a step of the whole system, but an implicit solver needs only the state's Jacobian.
    """

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree) -> None:
        return None

    def step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, solver_state: Tree, made_jump: Any) -> Tree:
        def step(field: Callable[..., jax.Array], y: jax.Array) -> Tree:
            return self.solver.step(terms, t0, t1, y, field, None, made_jump)[:3]

        return *args.extend(step, y0), None, diffrax.RESULTS.successful


def _coefficients(tableau: Any) -> np.ndarray:
    """Return a Butcher tableau's square matrix."""
    matrix = np.diag(tableau.a_diagonal if tableau.implicit else np.zeros(tableau.num_stages))
    for i, row in enumerate(tableau.a_lower, start=1):
        matrix[i, :i] = row
    return matrix


def _predictors(tableau: Any) -> np.ndarray:
    """Return the weights with which the earlier stages give a first guess of each implicit one."""
    matrix = np.zeros((tableau.num_stages,) * 2)
    for i, row in enumerate(tableau.a_predictor, start=1):
        matrix[i, :i] = row
    return matrix


def _newton(terms: Tree, t0: Any, length: Any, y0: jax.Array, args: Tree, tableau: Any, method: Method) -> Any:
    """Return the simplified Newton iteration for the stages of a step. A stage that does not converge is NaN.

    It uses one Jacobian for the whole step: Hairer and Wanner, Solving Ordinary Differential Equations II, IV.8.
    """
    terms, t0, length, y0, args = constant((terms, t0, length, y0, args))
    weight = tableau.a_diagonal[-1].item()
    jacobian = jax.jacfwd(lambda y: terms.vf(t0, y, args))(y0)
    factors = jax.scipy.linalg.lu_factor(jnp.eye(y0.size, dtype=y0.dtype) - weight * length * jacobian)
    rounding = 4 * jnp.finfo(y0.dtype).eps

    def find_root(residual: Callable[[jax.Array], jax.Array], guess: jax.Array, is_explicit: jax.Array) -> jax.Array:
        def iterate(carry: Tree) -> Tree:
            count, k, last, _ = carry
            excess = residual(k)
            change = jnp.where(is_explicit, excess, jax.scipy.linalg.lu_solve(factors, excess))
            size = abs(y0) + weight * abs(k)
            moved = (weight * abs(change) / (NEWTON * (method.atol + method.rtol * size) + rounding * size)).max()
            is_done = is_explicit | ((count > 0) & (moved * jnp.minimum(1, 2 * moved / (last + 1)) < 1))
            return jnp.where(moved <= 2 * last, count + 1, MAX_ITERATIONS), k - change, moved, is_done

        first = 0, guess, jnp.full((), jnp.inf, y0.dtype), False
        _, k, _, is_done = jax.lax.while_loop(lambda c: ~c[-1] & (c[0] < MAX_ITERATIONS), iterate, first)
        return jnp.where(is_done, k, jnp.nan)

    return find_root


def _solve_linear(operator: Any, vector: jax.Array) -> jax.Array:
    return jnp.linalg.solve(jax.jacfwd(operator)(jnp.zeros(vector.shape, vector.dtype)), vector)
