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
from luxpy.diffeq.derivatives import constant
from luxpy.diffeq.fields import WithSensitivities
from luxpy.diffeq.method import Method

STABILITY_LIMIT = 3.0  # Tsit5 is stable for h * eigenvalue down to -3.5, and its steps hover about that when stiff
STIFF_STEPS = 25
AFFORDABLE_STEPS = 1000


def _call_field(t: Any, y: jax.Array, field: Any) -> jax.Array:
    return field(y, t)


TERM = diffrax.ODETerm(_call_field)


def stepper(method: Method, field: Any, *, differentiated: bool = False) -> Any:
    """Return the solver that `method` names. With `differentiated`, derivatives will be taken through its steps."""
    solver = _diffrax_solver(method)
    has_tableau = _has_tableau(solver)
    if isinstance(field, WithSensitivities) and has_tableau and is_implicit(method):
        return _StepAndDerivatives(stepper(method, field.field, differentiated=True))
    return _Stages(solver) if differentiated and has_tableau else _Wrapped(solver)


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


def _diffrax_solver(method: Method) -> Any:
    if method.solver == "kvaerno5":
        return diffrax.Kvaerno5(root_finder=Chord(method.rtol, method.atol))
    if isinstance(method.solver, str):
        return diffrax.Tsit5()
    solver = method.solver
    if isinstance(solver, diffrax.AbstractImplicitSolver) and not isinstance(solver.root_finder.rtol, numbers.Real):
        # By default the root finder leaves its tolerances to `diffeqsolve`, which does not look inside a wrapper.
        is_chord = isinstance(solver.root_finder, diffrax.VeryChord)
        if is_chord and isinstance(solver, diffrax.AbstractRungeKutta):
            return eqx.tree_at(lambda solver: solver.root_finder, solver, Chord(method.rtol, method.atol))
        settings = method.rtol, method.atol, optimistix.max_norm
        return eqx.tree_at(lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm), solver, settings)
    return solver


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
    if _has_tableau(solver):
        solver = dataclasses.replace(solver, scan_kind="lax")  # the default loop is made for reverse mode
        if solver.tableau.implicit and isinstance(solver.root_finder, Chord):
            finder = solver.root_finder.for_step(y0, (t1 - t0) * solver.tableau.a_diagonal[-1].item())
            solver = dataclasses.replace(solver, root_finder=finder)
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

    Diffrax finds the implicit stages, and the implicit function theorem differentiates them. Diffrax's own rule for
    that calls the host, to raise there on any NaN.
    """

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree) -> None:
        return None

    def step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, solver_state: Tree, made_jump: Any) -> Tree:
        tableau = self.solver.tableau
        a = jnp.asarray(_coefficients(tableau), y0.dtype)
        c = jnp.asarray(np.append(tableau.c1, tableau.c), y0.dtype)
        result: Any = diffrax.RESULTS.successful
        if tableau.implicit:
            inputs = constant((terms, t0, t1, y0, args))
            _, _, found, _, result = _step(self.solver, *inputs, _Wrapped(self.solver).init(*inputs))

        def stage(ks: jax.Array, i: jax.Array) -> tuple[jax.Array, None]:
            def slope(y: jax.Array) -> jax.Array:
                t = jnp.where(c[i] == 1, t1, t0 + c[i] * (t1 - t0))
                return terms.vf_prod(t, y, args, terms.contr(t0, t1))

            y = y0 + a[i] @ ks
            if not tableau.implicit:
                return ks.at[i].set(slope(y)), None
            k = jax.lax.custom_root(lambda k: k - slope(y + a[i, i] * k), found["k"][i], lambda _, k: k, _solve_linear)
            return ks.at[i].set(k), None

        ks, _ = jax.lax.scan(stage, jnp.zeros((len(c), *y0.shape), y0.dtype), jnp.arange(len(c)))
        y1 = y0 + jnp.asarray(tableau.b_sol, y0.dtype) @ ks
        error = jnp.where(diffrax.is_okay(result), jnp.asarray(tableau.b_error, y0.dtype) @ ks, jnp.inf)
        return y1, error, {"y0": y0, "y1": y1, "k": ks}, None, result


class _StepAndDerivatives(_Wrapped):
    """Steps a state and its sensitivities by differentiating the state's step.

    That is the same method as a step of the whole system, but an implicit solver needs only the state's Jacobian.
    """

    def init(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree) -> None:
        return None

    def step(self, terms: Tree, t0: Any, t1: Any, y0: Any, args: Tree, solver_state: Tree, made_jump: Any) -> Tree:
        def step(field: Callable[..., jax.Array], y: jax.Array) -> Tree:
            y1, error, dense, _, result = self.solver.step(terms, t0, t1, y, field, None, made_jump)
            return (y1, error, dense), result

        (y1, error, dense), result = args.extend(step, y0)
        return y1, error, dense, None, result


class Chord(diffrax.VeryChord):
    """Finds a stage's slope, judged by how far it moves the state, and stops at the state's rounding error.

    Held to the tolerances themselves, a stiff slope never converges in float32: its noise is far above them.
    """

    weights: Any = 1.0
    floor: float = 0.0

    def step(self, fn: Any, y: Any, args: Tree, options: Any, state: Any, tags: Any) -> Tree:
        y, state, aux = super().step(fn, y, args, options, state, tags)
        return y, eqx.tree_at(lambda state: state.diffsize, state, abs(state.diff * self.weights).max()), aux

    def terminate(self, fn: Any, y: Any, args: Tree, options: Any, state: Any, tags: Any) -> Tree:
        done, result = super().terminate(fn, y, args, options, state, tags)
        settled = (state.step >= 2) & (state.diffsize < self.floor)
        return done | settled, optimistix.RESULTS.where(settled, optimistix.RESULTS.successful, result)

    def for_step(self, y0: jax.Array, size: jax.Array) -> "Chord":
        """Return the root finder for a step that adds `size` times the slope to `y0`."""
        weights = jax.lax.stop_gradient(size / (self.atol + self.rtol * abs(y0)))
        rounding = 2 * float(jnp.finfo(y0.dtype).eps)
        return Chord(self.rtol, self.atol, weights=weights, floor=rounding / max(self.rtol, 2 * rounding))


def _coefficients(tableau: Any) -> np.ndarray:
    """Return a Butcher tableau's square matrix."""
    matrix = np.diag(tableau.a_diagonal if tableau.implicit else np.zeros(tableau.num_stages))
    for i, row in enumerate(tableau.a_lower, start=1):
        matrix[i, :i] = row
    return matrix


def _solve_linear(operator: Any, vector: jax.Array) -> jax.Array:
    return jnp.linalg.solve(jax.jacfwd(operator)(jnp.zeros(vector.shape, vector.dtype)), vector)
