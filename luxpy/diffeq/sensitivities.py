"""Forward mode for one piece, by the forward sensitivity equations.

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
from luxpy.diffeq.fields import WithSensitivities, with_forward_mode
from luxpy.diffeq.method import Method
from luxpy.diffeq.piece import Piece, Report, States, advance, advance_accurately


@eqx.filter_custom_jvp
def with_sensitivities(piece: Piece, *, method: Method) -> tuple[States, Report, jax.Array]:
    """Solve a piece, with derivatives of any order in both modes. Also return whether the result is accurate."""
    if isinstance(piece.field, WithSensitivities):
        run, is_accurate = advance_accurately(piece, method)
        return run.states, run.report, is_accurate
    run = advance(piece, method)
    return run.states, run.report, jnp.bool_(True)


@with_sensitivities.def_jvp
@in_full_precision
def _with_sensitivities_jvp(primals: Tree, tangents: Tree, *, method: Method) -> Tree:
    (piece,) = primals
    (tangent,) = tangents
    size, dtype = piece.y0.size, piece.y0.dtype

    # At the start, dy/dp = 0 and dy/dy0 = I. Only the inputs that have a tangent get sensitivities.
    mask = mask_of(piece.field, tangent.field)
    by_field = jnp.zeros((Varied(piece.field, mask).point.size, size), dtype)
    by_state = jnp.eye(0 if tangent.y0 is None else size, size, dtype=dtype)
    if by_field.size == 0 and by_state.size == 0:
        outputs = with_sensitivities(piece, method=method)
        return outputs, no_tangents(outputs)

    # The extended system is solved by `with_sensitivities` itself, so this rule also gives the higher derivatives.
    field = WithSensitivities(with_forward_mode(piece.field), mask, size)
    z0 = jnp.concatenate([piece.y0, by_field.ravel(), by_state.ravel()])
    extended, report, is_accurate = with_sensitivities(piece._replace(field=field, y0=z0), method=method)

    def jacobian(z: jax.Array) -> Any:
        sensitivities = z[..., size:].reshape(*z.shape[:-1], -1, size)
        return poison(sensitivities.swapaxes(-1, -2), is_accurate)

    states = jax.tree.map(lambda z: z[..., :size], extended)
    state_tangents = apply_jacobian(jax.tree.map(jacobian, extended), (tangent.field, tangent.y0), states)
    return (states, report, is_accurate), (state_tangents, no_tangents(report), None)
