"""Forward mode: the derivatives are solved for beside the state, so the error control sees each of them."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from luxpy.core.checks.values import poison
from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import Varied, apply_jacobian, mask_of, no_tangents
from luxpy.diffeq.fields import WithSensitivities, with_forward_mode
from luxpy.diffeq.method import Method
from luxpy.diffeq.piece import Piece, Report, States, advance, advance_accurately


@eqx.filter_custom_jvp
def with_sensitivities(piece: Piece, *, method: Method) -> tuple[States, Report, jax.Array]:
    """Solve a piece, differentiably in both modes and to any order. Also return whether it is accurate."""
    if isinstance(piece.field, WithSensitivities):
        run, is_accurate = advance_accurately(piece, method)
        return run.states, run.report, is_accurate
    run = advance(piece, method)
    return run.states, run.report, jnp.bool_(True)


@with_sensitivities.def_jvp
def _with_sensitivities_jvp(primals: Tree, tangents: Tree, *, method: Method) -> Tree:
    (piece,), (tangent,) = primals, tangents
    size, dtype = piece.y0.size, piece.y0.dtype
    mask = mask_of(piece.field, tangent.field)
    by_field = jnp.zeros((Varied(piece.field, mask).point.size, size), dtype)
    by_state = jnp.eye(0 if tangent.y0 is None else size, size, dtype=dtype)
    if not (by_field.size or by_state.size):
        outputs = with_sensitivities(piece, method=method)
        return outputs, no_tangents(outputs)

    field = WithSensitivities(with_forward_mode(piece.field), mask, size)
    z0 = jnp.concatenate([piece.y0, by_field.ravel(), by_state.ravel()])
    both, report, is_accurate = with_sensitivities(piece._replace(field=field, y0=z0), method=method)

    def jacobian(z: jax.Array) -> Any:
        return poison(z[..., size:].reshape(*z.shape[:-1], -1, size).swapaxes(-1, -2), is_accurate)

    states = jax.tree.map(lambda z: z[..., :size], both)
    moved = apply_jacobian(jax.tree.map(jacobian, both), (tangent.field, tangent.y0), states)
    return (states, report, is_accurate), (moved, no_tangents(report), None)
