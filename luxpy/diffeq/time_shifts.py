"""Derivatives with respect to times: the ends of the span, saved times, stops, switches and an event.

The solver steps between fixed times. A time that is differentiated is written as `t + shift`, where `t` is fixed and
the *shift* has the value zero but carries the derivatives. One Runge-Kutta step of length `shift` leaves the value of
the state unchanged, and adds `f(y, t) * d(shift)` to its derivative. The same step gives the higher derivatives.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The classical Runge-Kutta method. It has order 4, so the first four derivatives with respect to a time are exact.
_NODES = np.array([0, 0.5, 0.5, 1])
_WEIGHTS = np.array([1, 2, 2, 1]) / 6


def shift_of(t: jax.Array) -> jax.Array:
    """Return an array whose value is zero and whose derivatives are those of `t`."""
    return t - jax.lax.stop_gradient(t)


def moved(field: Any, y: jax.Array, t: jax.Array, shift: jax.Array, *, is_linear: bool = False) -> jax.Array:
    """Return the state at `t + shift` from the state `y` at `t`, for a shift whose value is zero.

    With `is_linear`, only the first derivatives are right, which takes much less code.
    """
    if is_linear:
        return y + shift * jax.lax.stop_gradient(field(y, t))

    def stage(carry: tuple[jax.Array, jax.Array], coefficients: jax.Array) -> tuple[Any, None]:
        total, k = carry
        node, weight = coefficients
        k = shift * field(y + node * k, t + node * shift)
        return (total + weight * k, k), None

    coefficients = jnp.asarray(np.stack([_NODES, _WEIGHTS], axis=1), y.dtype)
    (total, _), _ = jax.lax.scan(stage, (y, jnp.zeros_like(y)), coefficients)
    return total


def shift_of_root(
    field: Any, g: Any, y: jax.Array, t: jax.Array, slope: jax.Array, *, is_linear: bool = False
) -> jax.Array:
    """Return the shift of the time that keeps `g(y, t)` at zero. `g` is an event function or the margin of a switch.

    By the implicit function theorem, a change `dg` at a fixed time moves the root of `g(y(t), t)` by

        dt = -dg / slope,   where   slope = (dg/dy) f + dg/dt.

    That is one Newton iteration with a constant slope. Each further iteration makes one more order of derivatives
    exact, so four iterations match the order of `moved`. With an infinite `slope`, the root does not move.
    """
    factor = jax.lax.stop_gradient(jnp.where(slope == 0, 1, 1 / slope))
    if is_linear:
        return -factor * shift_of(g(y, t))

    def improve(shift: jax.Array, _: None) -> tuple[jax.Array, None]:
        change = shift_of(g(moved(field, y, t, shift), t + shift))
        return shift - factor * jnp.where(factor == 0, 0, change), None

    shift, _ = jax.lax.scan(improve, jnp.zeros_like(t), length=len(_NODES))
    return shift
