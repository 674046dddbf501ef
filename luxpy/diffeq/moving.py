"""Derivatives by times.

A piece is solved between fixed times. A time that is differentiated is that fixed time plus a shift whose value is
zero. Following the field for the length of that shift changes no value, and gives the state its derivatives by time.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The classical Runge-Kutta method, with which the first four derivatives by a time are exact.
_NODES, _WEIGHTS = np.array([0, 0.5, 0.5, 1]), np.array([1, 2, 2, 1]) / 6


def shift_of(t: jax.Array) -> jax.Array:
    """Return zero, with the derivatives of `t`."""
    return t - jax.lax.stop_gradient(t)


def moved(field: Any, y: jax.Array, t: jax.Array, shift: jax.Array) -> jax.Array:
    """Return the state at `t + shift` from the state `y` at `t`, for a shift whose value is zero."""

    def stage(carry: tuple[jax.Array, jax.Array], coefficients: jax.Array) -> tuple[Any, None]:
        (total, k), (node, weight) = carry, coefficients
        k = shift * field(y + node * k, t + node * shift)
        return (total + weight * k, k), None

    coefficients = jnp.asarray(np.stack([_NODES, _WEIGHTS], axis=1), y.dtype)
    return jax.lax.scan(stage, (y, jnp.zeros_like(y)), coefficients)[0][0]


def shift_of_event(field: Any, event: Any, y: jax.Array, t: jax.Array, is_event: jax.Array) -> jax.Array:
    """Return the shift that keeps `event` at its root. Each iteration makes one more derivative of it exact."""

    def along_the_solution(shift: jax.Array) -> jax.Array:
        return event(moved(field, y, t, shift), t + shift)

    by_state, by_time = jax.grad(event, (0, 1))(y, t)
    slope = jax.lax.stop_gradient(jnp.where(is_event, by_state @ field(y, t) + by_time, 1))

    def improve(shift: jax.Array, _: None) -> tuple[jax.Array, None]:
        change = jnp.where(is_event, shift_of(along_the_solution(shift)), 0)
        return shift - change * jnp.where(slope == 0, 1, 1 / slope), None

    return jax.lax.scan(improve, jnp.zeros_like(t), length=len(_NODES))[0]
