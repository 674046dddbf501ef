"""How much of the error of an implicit backward step remains, once the stiff modes have damped it."""

from typing import Any

import jax
import jax.numpy as jnp

from luxpy.core.trees import Tree


def carried_on(
    field_at: Any, parameters: jax.Array, error: jax.Array, y: jax.Array, t: jax.Array, duration: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Propagate an error of the adjoint over `duration`. Return what is left, and what it adds to the gradient's error.

    An implicit step that is much longer than the time scale of a stiff mode has a large error in that mode. But the
    mode damps this error at once, and in doing so cancels its part of the gradient's error. So neither error is a
    reason for a shorter step. With the constant Jacobian `J = df/dy` and the adjoint's error `e`,

        v = integral of expm(s J^T) e over s from 0 to duration,
        the adjoint's error becomes    e + J^T v,
        the gradient's error gains     (df/dp)^T v.
    """
    transposed_jacobian = jax.jacfwd(field_at(parameters))(y, t).T
    integral = _integral_of_exponential(transposed_jacobian, error, duration)
    _, pull_back = jax.vjp(lambda parameters: field_at(parameters)(y, t), parameters)
    (correction,) = pull_back(integral)
    propagated = error + transposed_jacobian @ integral

    # An error that grows is left as it is, because the adjoint grows with it.
    is_damped = abs(propagated).max() < abs(error).max()
    return jnp.where(is_damped, propagated, error), jnp.where(is_damped, correction, 0)


def _integral_of_exponential(matrix: jax.Array, vector: jax.Array, length: jax.Array) -> jax.Array:
    """Return the integral of `expm(s * matrix) @ vector` over `s` from 0 to `length`, by scaling and squaring.

    Let `G(h) = expm(h * matrix) - I`, and let `V(h)` be the integral up to `h`. They are computed for a short `h`, and
    then doubled:

        G(2h) = 2 G + G G,      V(2h) = 2 V + G V.

    Storing `G` rather than the exponential keeps the digits of the slow modes, whose exponential is close to 1.
    """
    length_times_norm = length * abs(matrix).sum(axis=0).max()
    doublings = jnp.clip(jnp.ceil(jnp.log2(length_times_norm)) + 4, 0, 100)
    short = length / 2**doublings
    identity = jnp.eye(len(vector), dtype=vector.dtype)
    # The short step uses the trapezoidal rule, which neither damps an oscillation nor makes it grow.
    factor = short * jnp.linalg.inv(identity - short / 2 * matrix)

    def double(_: Any, carry: Tree) -> Tree:
        growth, integral = carry
        return 2 * growth + growth @ growth, 2 * integral + growth @ integral

    _, integral = jax.lax.fori_loop(0, doublings.astype(jnp.int32), double, (factor @ matrix, factor @ vector))
    return integral
