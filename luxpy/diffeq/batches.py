"""Solving a batch of samples, as one system or each by itself, with the same result."""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from luxpy.autodiff.mixing import Dependence
from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.values import poison
from luxpy.core.errors import ShapeError, StructureError
from luxpy.core.padded import Padded
from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import constant
from luxpy.diffeq.method import Method
from luxpy.diffeq.problem import Field, solve_checked, working_dtype
from luxpy.diffeq.times import Times


def solve_batch(
    field_of: Callable[[Tree], Field], u0: jax.Array, args: Tree, times: Times, method: Method, dtype: np.dtype
) -> jax.Array:
    """Return the paths, `(batch, time, ...)`, of the field that `field_of(args)` gives for a batch."""

    def path(u0: jax.Array, args: Tree, times: Times) -> jax.Array:
        return solve_checked(field_of(args), u0, times, method, dtype).u

    def rate(t: jax.Array, u: jax.Array, args: Tree = args) -> jax.Array:
        return field_of(args)(u, t)

    probes = _times_to_probe(times, working_dtype(dtype))

    # One system has the fastest gradient, but an implicit solver would need its whole Jacobian.
    has_own_times = np.ndim(times.ts) > 1
    is_explicit = method.solver == "tsit5" or isinstance(method.solver, diffrax.AbstractERK)
    u = u0.astype(jnp.promote_types(dtype, jnp.float32))
    if (has_own_times or not is_explicit) and not couples_rows(functools.partial(rate, probes[0]), u):
        axis: Any = 0 if has_own_times else None
        each = jax.vmap(path, (0, 0, Times(None, None, axis, axis)))
        paths = each(one_by_one(u0), one_by_one(args), times)[:, :, 0]
        return poison(paths, _check_alone(rate, probes, [u, paths[:, -1].astype(u.dtype)], args))
    if not has_own_times:
        return jnp.moveaxis(path(u0, args, times), 0, 1)

    # The system is saved at the times of all samples, and each sample takes its own.
    ts = jnp.ravel(times.ts)
    order = jnp.argsort(ts * jnp.sign(times.t1 - times.t0))
    rows = path(u0, args, times._replace(ts=ts[order], valid=jnp.all(times.valid)))
    return rows[jnp.argsort(order).reshape(times.ts.shape), jnp.arange(len(u0))[:, None]]


def one_by_one(batch: Tree) -> Tree:
    """Make each sample a batch of one, to be mapped over."""
    return jax.tree.map(lambda leaf: leaf[:, None], batch)


def couples_rows(f: Callable[[jax.Array], Tree], u: jax.Array) -> bool:
    """Tell whether a row of `f(u)` depends on another row of `u`."""
    return len(u) > 1 and Dependence(jax.make_jaxpr(f)(u), axes=1, outputs=1, order=0).fault() is not None


def _times_to_probe(times: Times, dtype: np.dtype) -> jax.Array:
    """Return times all over the span, at uneven distances, and one between each two stops."""
    start, end = (jnp.asarray(t, dtype) for t in (times.t0, times.t1))
    spread = start + (end - start) * (np.arange(16) * 0.618 % 1).astype(dtype)
    edges = jnp.hstack([start, jnp.asarray([] if times.stops is None else times.stops, dtype), end])
    return constant(jnp.concatenate([spread, (edges[:-1] + edges[1:]) / 2]))


def _check_alone(
    rate: Callable[..., jax.Array], probes: jax.Array, batches: list[jax.Array], args: Tree
) -> jax.Array | None:
    """Require that a sample alone has the rate that it has in its batch. For traced values, return whether it has.

    Without any coupling, a field can still read a sample's position in the batch, or the batch's size.
    """

    def both_ways(u: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return rate(t, u), jax.vmap(functools.partial(rate, t))(*one_by_one((u, args)))[:, 0]

    agree = jnp.bool_(True)
    for u in constant(batches):
        together, alone = constant(jax.vmap(both_ways, (None, 0))(u, probes))
        size = sum(jnp.where(jnp.isfinite(x), abs(x), 0).max() for x in (together, u))
        agree &= ~(abs(together - alone) > jnp.finfo(together.dtype).eps ** (1 / 3) * size).any()
    if not is_concrete(agree):
        return agree
    if not agree:
        raise StructureError(
            "expects a field that gives a sample the same rate alone as in its batch, but the rates differ. "
            'Pass what differs between samples in `args`, or use shared times and solver="tsit5".'
        )
    return None


def fill_padding(times: Padded, tspan: tuple[float, float]) -> jax.Array:
    """Return the times with each masked one replaced by the real one before it, or by the start of the span."""
    if times.values.ndim != 2:
        raise ShapeError(f"expects padded times of shape (batch, time), but got {times.values.shape}. Drop the rest.")
    last_real = jax.lax.cummax(jnp.where(times.mask, jnp.arange(times.mask.shape[1]), -1), axis=1)
    return jnp.where(last_real >= 0, jnp.take_along_axis(times.values, last_real.clip(0), axis=1), tspan[0])
