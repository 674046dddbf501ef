"""Reverse mode: the `custom_vjp` rule that connects a solve to its backward pass in `sweep.py`.

The steps of the two passes do not control the error of second derivatives. So if the gradient is itself
differentiated, as in `jax.hessian`, both passes take their derivatives from the rule in `sensitivities.py`.
"""

import functools
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from luxpy.backend.precision import in_full_precision
from luxpy.core.checks.values import poison
from luxpy.core.trees import Tree
from luxpy.diffeq.checkpoints import Log, Record
from luxpy.diffeq.derivatives import Varied, constant, differentiated_as, if_any
from luxpy.diffeq.method import Method
from luxpy.diffeq.passes import solve_in_passes
from luxpy.diffeq.run import Problem, Report, Run, States
from luxpy.diffeq.sensitivities import with_sensitivities
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.sweep import Sweep


@eqx.filter_custom_vjp
def with_adjoint(problem: Problem, *, method: Method) -> tuple[States, Report]:
    """Solve a problem, with a reverse-mode gradient whose error is controlled."""
    run, _ = solve_in_passes(problem, method)
    return run.states, run.report


@with_adjoint.def_fwd
@in_full_precision
def _forward(perturbed: Any, problem: Problem, *, method: Method) -> Tree:
    def solve(problem: Problem) -> tuple[States, Run]:
        # The flag of accuracy is ignored. If the entries below `atol` cannot be made accurate, the run still meets
        # the user's tolerances.
        run, _ = solve_in_passes(problem, method, has_adjoint=True, records=_needs_log(problem, method))
        return run.states, run

    states, run = differentiated_as(problem, f=solve, substitute=functools.partial(_states, method))
    return (states, run.report), run


def _needs_log(problem: Problem, method: Method) -> bool:
    """Tell whether the backward pass reads recorded states. It cannot retrace fixed steps, stops or switches."""
    system = problem.system
    return method.gradient == "checkpoint" or method.dt is not None or system.stops is not None or system.mode_size > 0


@with_adjoint.def_bwd
@in_full_precision
def _backward(run: Run, cotangents: Tree, perturbed: Any, problem: Problem, *, method: Method) -> Tree:
    mask = tuple(jax.tree.leaves(perturbed.system))
    # Equinox passes None for a cotangent that is zero.
    cotangent = eqx.combine(cotangents[0], jax.tree.map(jnp.zeros_like, run.states))

    def by_sweep(inputs: Tree) -> Tree:
        return _gradients(mask, method, *inputs), None

    def by_sensitivities(inputs: Tree) -> Tree:
        problem, _, cotangent = inputs
        varied = Varied(problem.system, mask)

        def solve(parameters: jax.Array, y0: jax.Array) -> States:
            return _states(method, problem._replace(system=varied.at(parameters), y0=y0))

        _, pull_back = jax.vjp(solve, varied.point, problem.y0)
        return pull_back(cotangent)

    (by_parameters, by_state), _ = differentiated_as((problem, run, cotangent), f=by_sweep, substitute=by_sensitivities)

    # The VJP of flattening restores the leaves, and follows JAX's convention for the gradient of a complex leaf.
    varied = Varied(problem.system, mask)
    _, unflatten = jax.vjp(varied.flatten, varied.leaves)
    (by_system,) = unflatten(by_parameters)
    return jax.tree.map(lambda _: None, problem)._replace(system=by_system, y0=by_state)


def _states(method: Method, problem: Problem) -> States:
    """Return the states of a problem, with derivatives from forward sensitivities."""
    fixed = constant(problem)._replace(system=problem.system, y0=problem.y0)
    return with_sensitivities(fixed, method=method)[0]


def _gradients(
    mask: tuple[bool, ...], method: Method, problem: Problem, run: Run, cotangent: States
) -> tuple[jax.Array, jax.Array]:
    """Return the gradients with respect to the field's parameters and the initial state, or NaN if not accurate."""
    if cotangent.rows is not None and problem.ts is not None:
        is_saved = problem.ts < run.report.t
        cotangent = cotangent._replace(rows=jnp.where(is_saved[:, None], cotangent.rows, 0))

    # The gradient is linear in the cotangent. So the cotangent is scaled to a largest entry of 1 and the gradient is
    # scaled back at the end, which makes the steps independent of the units of the loss.
    largest = jnp.stack([abs(leaf).max() for leaf in jax.tree.leaves(cotangent)]).max()
    cotangent = jax.tree.map(lambda leaf: leaf / jnp.where(largest > 0, largest, 1), cotangent)
    is_wanted = (run.report.ending <= Ending.EVENT) & (largest > 0) & (largest < jnp.inf)

    method = _backward_method(method)
    result = first_result = Sweep(problem, mask, run, cotangent, method).gradients(is_wanted & ~run.is_stiff)
    _, _, first_is_good = first_result

    def with_implicit_solver() -> Tree:
        # Only a log of the implicit solver can be used here. Stiff dynamics cannot be integrated backwards, and the
        # explicit solver's steps do not end at the saved times. An empty log makes the sweep solve the problem again.
        mode = problem.system.mode_at(problem.y0, problem.start)
        wanted = 1e-6 * (run.report.t - problem.start)
        log = Log.start(Record(problem.start, wanted, jnp.int32(0), mode, problem.y0))
        if run.log is not None:
            log = jax.tree.map(lambda recorded, empty: jnp.where(run.is_stiff, recorded, empty), run.log, log)
        sweep = Sweep(problem, mask, run._replace(log=log), cotangent, method.replace(solver="kvaerno5"))
        second_result = sweep.gradients(is_wanted & ~first_is_good)
        return jax.tree.map(lambda first, second: jnp.where(first_is_good, first, second), first_result, second_result)

    # With "auto", the forward pass may have been stiff. The adjoint equation can also be stiff on its own.
    if method.solver == "auto":
        result = if_any(is_wanted & ~first_is_good, with_implicit_solver, first_result)
    by_parameters, by_state, is_good = result
    is_good |= largest == 0
    dtype = Varied(problem.system, mask).point.dtype
    return poison(largest * by_parameters, is_good).astype(dtype), poison(largest * by_state, is_good)


def _backward_method(method: Method) -> Method:
    """Return the settings of the backward pass. A `diffrax.BacksolveAdjoint` can override some of them."""
    if not isinstance(method.sensealg, diffrax.BacksolveAdjoint):
        return method
    given = method.sensealg.kwargs
    changes: dict[str, Any] = {}
    if isinstance(given.get("solver"), diffrax.AbstractAdaptiveSolver):
        changes["solver"] = given["solver"]
    if given.get("max_steps") is not None:
        changes["max_steps"] = given["max_steps"]
    controller = given.get("stepsize_controller")
    if isinstance(controller, diffrax.AbstractAdaptiveStepSizeController):
        changes["rtol"] = controller.rtol
        changes["atol"] = controller.atol
    return method.replace(**changes)
