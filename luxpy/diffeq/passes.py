"""Solving a problem as often as it takes: again with the implicit solver, and again with better sizes."""

import jax
import jax.numpy as jnp

from luxpy.core.trees import Tree
from luxpy.diffeq.accuracy import Gauge, relative_tolerance, until_accurate
from luxpy.diffeq.control import expected_sizes
from luxpy.diffeq.derivatives import constant, if_any
from luxpy.diffeq.method import Method
from luxpy.diffeq.run import Problem, Run
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.stepping import march
from luxpy.diffeq.system import order_of, state_of


def solve_in_passes(
    problem: Problem, method: Method, *, has_adjoint: bool = False, records: bool = False
) -> tuple[Run, jax.Array]:
    """Solve a problem. Return the run, and whether its sensitivities are accurate.

    A pass is repeated if the sizes that it measures show that its tolerances were too loose. Under an `atol`, the state
    of a solve that `has_adjoint` is held to each entry's own size too, because its gradient needs that.
    """
    y0 = constant(state_of(problem.system, problem.y0))
    checks_sizes = method.atol is None
    has_gauge = order_of(problem.system) > 0 or (has_adjoint and not checks_sizes)
    if method.dt is not None or not (checks_sizes or has_gauge):
        return _with_either_solver(problem, method, expected_sizes(y0), None, records), jnp.bool_(True)

    def attempt(expected: Tree, _: jax.Array) -> Tree:
        sizes, gauge_sizes = expected
        run = _with_either_solver(problem, method, sizes, Gauge.start(gauge_sizes) if has_gauge else None, records)
        is_accurate = jnp.bool_(True)
        if checks_sizes:
            is_accurate, measured = run.control.sizes.verdict()
            sizes = jnp.where(is_accurate, sizes, measured)
        if run.control.gauge is not None:
            gauge_is_accurate, gauge_sizes = run.control.gauge.verdict(relative_tolerance(method, y0.dtype))
            is_accurate &= gauge_is_accurate
        return run, run.report.ending <= Ending.EVENT, (is_accurate, (sizes, gauge_sizes))

    unknown = jnp.full(problem.y0.shape, jnp.inf, y0.dtype) if has_gauge else None
    run, is_accurate = until_accurate(attempt, (expected_sizes(y0), unknown))
    if not checks_sizes:
        return run, is_accurate

    # If no pass could resolve the small entries, the solve has failed, and none of its rows can be trusted.
    has_failed = (run.report.ending <= Ending.EVENT) & ~run.control.sizes.verdict()[0]
    report = run.report._replace(
        t=jnp.where(has_failed, problem.start, run.report.t),
        ending=jnp.where(has_failed, Ending.MAX_STEPS, run.report.ending),
    )
    states = run.states._replace(last=jnp.where(has_failed, jnp.nan, run.states.last))
    return run._replace(states=states, report=report), is_accurate


def _with_either_solver(problem: Problem, method: Method, sizes: jax.Array, gauge: Gauge | None, records: bool) -> Run:
    """Make one pass. With "auto", the implicit solver starts again if the explicit one fails or detects stiffness."""
    explicit = march(problem, method, sizes, gauge, records=records)
    if method.solver != "auto":
        return explicit

    def implicit() -> Run:
        run = march(problem, method.replace(solver="kvaerno5"), sizes, gauge, records=records)
        # If the implicit solver fails earlier than the explicit solver ended, the explicit result is kept. Under vmap
        # that also protects a member that needed no second attempt. A run that stopped for stiffness is never kept.
        is_worse = (run.report.ending > Ending.EVENT) & (run.report.t < explicit.report.t)
        is_worse &= explicit.report.ending != Ending.SOLVER
        run = jax.tree.map(lambda old, new: jnp.where(is_worse, old, new), explicit, run)
        return run._replace(is_stiff=jnp.bool_(True))

    ending = explicit.report.ending
    return if_any((ending > Ending.EVENT) & (ending != Ending.CHATTERING), implicit, explicit)
