"""Reverse mode for one piece: the `custom_vjp` rule that connects a solve to its backward pass in `sweep.py`.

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
from luxpy.diffeq.derivatives import Varied, constant, differentiated_as, if_any
from luxpy.diffeq.method import Method
from luxpy.diffeq.piece import Piece, Report, Run, States, advance, advance_accurately
from luxpy.diffeq.sensitivities import with_sensitivities
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.sweep import Sweep
from luxpy.diffeq.trail import Trail


@eqx.filter_custom_vjp
def with_adjoint(piece: Piece, *, method: Method) -> tuple[States, Report]:
    """Solve a piece, with a reverse-mode gradient whose error is controlled."""
    run = advance(piece, method)
    return run.states, run.report


@with_adjoint.def_fwd
@in_full_precision
def _forward(perturbed: Any, piece: Piece, *, method: Method) -> Tree:
    def solve(piece: Piece) -> tuple[States, Run]:
        # The flag of accuracy is ignored. If the entries below `atol` cannot be made accurate, the run still meets
        # the user's tolerances.
        run, _ = advance_accurately(piece, method, records=method.gradient == "checkpoint")
        return run.states, run

    states, run = differentiated_as(piece, f=solve, substitute=functools.partial(_states, method))
    return (states, run.report), run


@with_adjoint.def_bwd
@in_full_precision
def _backward(run: Run, cotangents: Tree, perturbed: Any, piece: Piece, *, method: Method) -> Tree:
    mask = tuple(jax.tree.leaves(perturbed.field))
    # Equinox passes None for a cotangent that is zero.
    cotangent = eqx.combine(cotangents[0], jax.tree.map(jnp.zeros_like, run.states))

    def by_sweep(inputs: Tree) -> Tree:
        return _gradients(mask, method, *inputs), None

    def by_sensitivities(inputs: Tree) -> Tree:
        piece, _, cotangent = inputs
        varied = Varied(piece.field, mask)

        def solve(parameters: jax.Array, y0: jax.Array) -> States:
            return _states(method, piece._replace(field=varied.at(parameters), y0=y0))

        _, pull_back = jax.vjp(solve, varied.point, piece.y0)
        return pull_back(cotangent)

    (by_parameters, by_state), _ = differentiated_as((piece, run, cotangent), f=by_sweep, substitute=by_sensitivities)

    # The VJP of flattening restores the leaves, and follows JAX's convention for the gradient of a complex leaf.
    varied = Varied(piece.field, mask)
    _, unflatten = jax.vjp(varied.flatten, varied.leaves)
    (by_field,) = unflatten(by_parameters)
    return jax.tree.map(lambda _: None, piece)._replace(field=by_field, y0=by_state)


def _states(method: Method, piece: Piece) -> States:
    """Return the states of a piece, with derivatives from forward sensitivities."""
    fixed = constant(piece)._replace(field=piece.field, y0=piece.y0)
    return with_sensitivities(fixed, method=method)[0]


def _gradients(
    mask: tuple[bool, ...], method: Method, piece: Piece, run: Run, cotangent: States
) -> tuple[jax.Array, jax.Array]:
    """Return the gradients with respect to the field's parameters and the initial state, or NaN if not accurate."""
    if cotangent.rows is not None and piece.ts is not None:
        is_saved = (piece.start < piece.ts) & (piece.ts <= run.report.t)
        cotangent = cotangent._replace(rows=jnp.where(is_saved[:, None], cotangent.rows, 0))

    # The gradient is linear in the cotangent. So the cotangent is scaled to a largest entry of 1 and the gradient is
    # scaled back at the end, which makes the steps independent of the units of the loss.
    largest = jnp.stack([abs(leaf).max() for leaf in jax.tree.leaves(cotangent)]).max()
    cotangent = jax.tree.map(lambda leaf: leaf / jnp.where(largest > 0, largest, 1), cotangent)
    is_wanted = (run.report.ending <= Ending.EVENT) & (largest > 0) & (largest < jnp.inf)

    method = _backward_method(method)
    result = first_result = Sweep(piece, mask, run, cotangent, method).gradients(is_wanted & ~run.is_stiff)
    _, _, first_is_good = first_result

    def with_implicit_solver() -> Tree:
        # Only a trail of the implicit solver can be used here. Stiff dynamics cannot be integrated backwards, and the
        # explicit solver's steps do not end at the saved times. An empty trail makes the sweep solve the piece again.
        trail = Trail.start(piece.start, 1e-6 * (run.report.t - piece.start), piece.y0)
        if run.trail is not None:
            trail = jax.tree.map(lambda recorded, empty: jnp.where(run.is_stiff, recorded, empty), run.trail, trail)
        sweep = Sweep(piece, mask, run._replace(trail=trail), cotangent, method.replace(solver="kvaerno5"))
        second_result = sweep.gradients(is_wanted & ~first_is_good)
        return jax.tree.map(lambda first, second: jnp.where(first_is_good, first, second), first_result, second_result)

    # With "auto", the forward pass may have been stiff. The adjoint equation can also be stiff on its own.
    if method.solver == "auto":
        result = if_any(is_wanted & ~first_is_good, with_implicit_solver, first_result)
    by_parameters, by_state, is_good = result
    is_good |= largest == 0
    dtype = Varied(piece.field, mask).point.dtype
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
