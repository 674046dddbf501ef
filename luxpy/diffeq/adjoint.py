"""Reverse mode: the rule that joins a solve to its backward pass."""

import functools
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from luxpy.core.checks.values import poison
from luxpy.core.dtypes import full_precision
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
    """Solve a piece, differentiably in reverse mode. Derivatives of its gradient come from forward mode."""
    run = advance(piece, method)
    return run.states, run.report


@with_adjoint.def_fwd
def _forward(perturbed: Any, piece: Piece, *, method: Method) -> Tree:
    def solve(piece: Piece) -> tuple[States, Run]:
        # If the entries below `atol` cannot be made accurate, the run still meets the user's tolerances.
        run, _ = advance_accurately(piece, method, records=method.gradient == "checkpoint")
        return run.states, run

    states, run = differentiated_as(piece, f=solve, substitute=functools.partial(_states, method))
    return (states, run.report), run


@with_adjoint.def_bwd
def _backward(run: Run, cotangents: Tree, perturbed: Any, piece: Piece, *, method: Method) -> Tree:
    mask = tuple(jax.tree.leaves(perturbed.field))
    cotangent = eqx.combine(cotangents[0], jax.tree.map(jnp.zeros_like, run.states))  # Equinox gives None for a zero

    def by_sweep(inputs: Tree) -> Tree:
        with full_precision():
            return _gradients(mask, method, *inputs), None

    def by_sensitivities(inputs: Tree) -> Tree:
        piece, _, cotangent = inputs
        varied = Varied(piece.field, mask)

        def solve(numbers: jax.Array, y0: jax.Array) -> States:
            return _states(method, piece._replace(field=varied.at(numbers), y0=y0))

        return jax.vjp(solve, varied.point, piece.y0)[1](cotangent)

    (by_numbers, by_state), _ = differentiated_as((piece, run, cotangent), f=by_sweep, substitute=by_sensitivities)
    varied = Varied(piece.field, mask)
    (by_field,) = jax.vjp(varied.flatten, varied.leaves)[1](by_numbers)
    return jax.tree.map(lambda _: None, piece)._replace(field=by_field, y0=by_state)


def _states(method: Method, piece: Piece) -> States:
    fixed = constant(piece)._replace(field=piece.field, y0=piece.y0)
    return with_sensitivities(fixed, method=method)[0]


def _gradients(
    mask: tuple[bool, ...], method: Method, piece: Piece, run: Run, cotangent: States
) -> tuple[jax.Array, jax.Array]:
    """Return the gradients by the field's varied numbers and by the initial state, or NaN if they are not accurate."""
    if cotangent.rows is not None and piece.ts is not None:
        is_saved = (piece.start < piece.ts) & (piece.ts <= run.report.t)
        cotangent = cotangent._replace(rows=jnp.where(is_saved[:, None], cotangent.rows, 0))
    largest = jnp.stack([abs(leaf).max() for leaf in jax.tree.leaves(cotangent)]).max()
    cotangent = jax.tree.map(lambda leaf: leaf / jnp.where(largest > 0, largest, 1), cotangent)
    is_wanted = (run.report.ending <= Ending.EVENT) & (largest > 0) & (largest < jnp.inf)

    method = _backward_method(method)
    explicit = Sweep(piece, mask, run, cotangent, method).gradients(is_wanted & ~run.is_stiff)

    def implicit() -> Tree:
        # Stiff dynamics cannot be retraced, and the explicit solver's steps do not end at the saved times.
        trail = Trail.start(piece.start, 1e-6 * (run.report.t - piece.start), piece.y0)
        if run.trail is not None:
            trail = jax.tree.map(lambda old, new: jnp.where(run.is_stiff, old, new), run.trail, trail)
        sweep = Sweep(piece, mask, run._replace(trail=trail), cotangent, method.replace(solver="kvaerno5"))
        result = sweep.gradients(is_wanted & ~explicit[-1])
        return jax.tree.map(lambda old, new: jnp.where(explicit[-1], old, new), explicit, result)

    result = if_any(is_wanted & ~explicit[-1], implicit, explicit) if method.solver == "auto" else explicit
    by_numbers, by_state, is_good = result
    is_good |= largest == 0
    dtype = Varied(piece.field, mask).point.dtype
    return poison(largest * by_numbers, is_good).astype(dtype), poison(largest * by_state, is_good)


def _backward_method(method: Method) -> Method:
    """Take over the settings that a `diffrax.BacksolveAdjoint` has for the backward pass."""
    if not isinstance(method.sensealg, diffrax.BacksolveAdjoint):
        return method
    given = method.sensealg.kwargs
    changes = {name: given[name] for name in ("solver", "max_steps") if given.get(name) is not None}
    if isinstance(controller := given.get("stepsize_controller"), diffrax.AbstractAdaptiveStepSizeController):
        changes |= {"rtol": controller.rtol, "atol": controller.atol}
    if not isinstance(changes.get("solver"), diffrax.AbstractAdaptiveSolver):
        changes.pop("solver", None)
    return method.replace(**changes)
