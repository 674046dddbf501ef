"""Forward mode, by the forward sensitivity equations.

The sensitivities `dy/dp` and `dy/dy0` are integrated together with the state, so error control sees each of them. The
JVP is the product of that Jacobian with the tangents. JAX can transpose a product, so reverse mode works too.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from luxpy.backend.precision import in_full_precision
from luxpy.core.checks.values import poison
from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import Varied, apply_jacobian, mask_of, no_tangents
from luxpy.diffeq.method import Method
from luxpy.diffeq.passes import solve_in_passes
from luxpy.diffeq.run import Problem, Report, States
from luxpy.diffeq.system import WithSensitivities, with_moving_stops
from luxpy.diffeq.traced import with_forward_mode


@eqx.filter_custom_jvp
def with_sensitivities(problem: Problem, *, method: Method) -> tuple[States, Report, jax.Array]:
    """Solve a problem, with derivatives of any order in both modes. Also return whether the result is accurate."""
    run, is_accurate = solve_in_passes(problem, method)
    return run.states, run.report, is_accurate


@with_sensitivities.def_jvp
@in_full_precision
def _with_sensitivities_jvp(primals: Tree, tangents: Tree, *, method: Method) -> Tree:
    (problem,) = primals
    (tangent,) = tangents
    size, dtype = problem.y0.size, problem.y0.dtype

    # At the start, dy/dp = 0 and dy/dy0 = I. Only the inputs that have a tangent get sensitivities.
    mask = mask_of(problem.system, tangent.system)
    by_system = jnp.zeros((Varied(problem.system, mask).point.size, size), dtype)
    by_state = jnp.eye(0 if tangent.y0 is None else size, size, dtype=dtype)
    if by_system.size == 0 and by_state.size == 0:
        outputs = with_sensitivities(problem, method=method)
        return outputs, no_tangents(outputs)

    # The extended system is solved by `with_sensitivities` itself, so this rule also gives the higher derivatives.
    system = WithSensitivities(with_moving_stops(with_forward_mode(problem.system), mask), mask, size)
    z0 = jnp.concatenate([problem.y0, by_system.ravel(), by_state.ravel()])
    extended, report, is_accurate = with_sensitivities(problem._replace(system=system, y0=z0), method=method)

    def jacobian(z: jax.Array) -> Any:
        sensitivities = z[..., size:].reshape(*z.shape[:-1], -1, size)
        return poison(sensitivities.swapaxes(-1, -2), is_accurate)

    states = jax.tree.map(lambda z: z[..., :size], extended)
    state_tangents = apply_jacobian(jax.tree.map(jacobian, extended), (tangent.system, tangent.y0), states)
    return (states, report, is_accurate), (state_tangents, no_tangents(report), None)
