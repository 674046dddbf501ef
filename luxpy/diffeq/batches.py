"""Solves a batch of samples for `NeuralODE`, either as one system or one sample at a time under `vmap`."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from luxpy.autodiff.dependence.splitting import can_split
from luxpy.core.errors import ShapeError
from luxpy.core.padded import Padded
from luxpy.core.trees import Tree
from luxpy.diffeq.field import Field, working_dtype
from luxpy.diffeq.method import Method
from luxpy.diffeq.problem import solve_checked
from luxpy.diffeq.times import Times


def solve_batch(
    field_of: Callable[[Tree], Field], u0: jax.Array, args: Tree, times: Times, method: Method, dtype: np.dtype
) -> jax.Array:
    """Return the solution of each sample, with shape `(batch, time, ...)`. `field_of(args)` is the batch's field.

    Solving the batch as one system gives the fastest gradient. But an implicit solver would need the Jacobian of the
    whole batch, and with separate times the system must be saved at the times of all samples. In those two cases each
    sample is solved alone, if tracing proves that the field gives it the same rate alone as in its batch.
    """

    def path(u0: jax.Array, args: Tree, times: Times) -> jax.Array:
        return solve_checked(field_of(args), u0, times, method, dtype).u

    def rate(samples: Tree, t: jax.Array) -> jax.Array:
        u, args = samples
        return field_of(args)(u, t)

    has_own_times = np.ndim(times.ts) > 1
    is_explicit = method.solver == "tsit5" or isinstance(method.solver, diffrax.AbstractERK)
    u = jax.ShapeDtypeStruct(u0.shape, jnp.promote_types(dtype, jnp.float32))
    t = jax.ShapeDtypeStruct((), working_dtype(dtype))
    if (has_own_times or not is_explicit) and can_split(rate, (u, args), t):
        times_axis: Any = 0 if has_own_times else None
        solve_each = jax.vmap(path, (0, 0, Times(t0=None, t1=None, ts=times_axis, valid=times_axis)))
        return solve_each(_one_by_one(u0), _one_by_one(args), times)[:, :, 0]
    if not has_own_times:
        return jnp.moveaxis(path(u0, args, times), 0, 1)

    # The coupled system is saved at the sorted times of all samples. Then each sample picks the rows of its own times.
    ts = jnp.ravel(times.ts)
    order = jnp.argsort(ts * jnp.sign(times.t1 - times.t0))
    rows = path(u0, args, times._replace(ts=ts[order], valid=jnp.all(times.valid)))
    row_of_time = jnp.argsort(order).reshape(times.ts.shape)
    return rows[row_of_time, jnp.arange(len(u0))[:, None]]


def _one_by_one(batch: Tree) -> Tree:
    """Insert an axis of length 1 after the batch axis, so that under `vmap` each sample is a batch of size 1."""
    return jax.tree.map(lambda leaf: leaf[:, None], batch)


def fill_padding(times: Padded, tspan: tuple[float, float]) -> jax.Array:
    """Replace each padding time by the last real time before it, or by the start of the span if there is none."""
    if times.values.ndim != 2:
        raise ShapeError(
            f"expects padded times of shape (batch, time), but got {times.values.shape}. "
            "Pass one row of times for each sample, without a feature axis."
        )
    real_indices = jnp.where(times.mask, jnp.arange(times.mask.shape[1]), -1)
    last_real = jax.lax.cummax(real_indices, axis=1)
    return jnp.where(last_real >= 0, jnp.take_along_axis(times.values, last_real.clip(0), axis=1), tspan[0])
