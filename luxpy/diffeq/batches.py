"""Solves a batch of samples for `NeuralODE`, either as one system or one sample at a time under `vmap`."""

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
    """Return the solution of each sample, with shape `(batch, time, ...)`. `field_of(args)` is the batch's field.

    Solving the batch as one system gives the fastest gradient. But an implicit solver would need the Jacobian of the
    whole batch, and with separate times the system must be saved at the times of all samples. In those two cases each
    sample is solved alone, unless the field couples the samples.
    """

    def path(u0: jax.Array, args: Tree, times: Times) -> jax.Array:
        return solve_checked(field_of(args), u0, times, method, dtype).u

    def rate(t: jax.Array, u: jax.Array, args: Tree = args) -> jax.Array:
        return field_of(args)(u, t)

    probes = _times_to_probe(times, working_dtype(dtype))
    has_own_times = np.ndim(times.ts) > 1
    is_explicit = method.solver == "tsit5" or isinstance(method.solver, diffrax.AbstractERK)
    prefers_separate_solves = has_own_times or not is_explicit
    u = u0.astype(jnp.promote_types(dtype, jnp.float32))

    if prefers_separate_solves and not couples_rows(functools.partial(rate, probes[0]), u):
        times_axis: Any = 0 if has_own_times else None
        solve_each = jax.vmap(path, (0, 0, Times(t0=None, t1=None, ts=times_axis, valid=times_axis)))
        paths = solve_each(one_by_one(u0), one_by_one(args), times)[:, :, 0]
        final_states = paths[:, -1].astype(u.dtype)
        return poison(paths, _check_alone(rate, probes, [u, final_states], args))
    if not has_own_times:
        return jnp.moveaxis(path(u0, args, times), 0, 1)

    # The coupled system is saved at the sorted times of all samples. Then each sample picks the rows of its own times.
    ts = jnp.ravel(times.ts)
    order = jnp.argsort(ts * jnp.sign(times.t1 - times.t0))
    rows = path(u0, args, times._replace(ts=ts[order], valid=jnp.all(times.valid)))
    row_of_time = jnp.argsort(order).reshape(times.ts.shape)
    return rows[row_of_time, jnp.arange(len(u0))[:, None]]


def one_by_one(batch: Tree) -> Tree:
    """Insert an axis of length 1 after the batch axis, so that under `vmap` each sample is a batch of size 1."""
    return jax.tree.map(lambda leaf: leaf[:, None], batch)


def couples_rows(f: Callable[[jax.Array], Tree], u: jax.Array) -> bool:
    """Tell from the jaxpr of `f` whether any row of `f(u)` depends on a different row of `u`."""
    if len(u) <= 1:
        return False
    dependence = Dependence(jax.make_jaxpr(f)(u), axes=1, outputs=1, order=0)
    return dependence.fault() is not None


def _times_to_probe(times: Times, dtype: np.dtype) -> jax.Array:
    """Return the times at which `_check_alone` evaluates the field: 16 across the span, and one in each piece."""
    start, end = (jnp.asarray(t, dtype) for t in (times.t0, times.t1))
    # Multiples of the golden ratio are unevenly spaced, so they are unlikely to all miss a periodic input.
    fractions = (np.arange(16) * 0.618 % 1).astype(dtype)
    spread = start + (end - start) * fractions
    stops = jnp.asarray([] if times.stops is None else times.stops, dtype)
    edges = jnp.hstack([start, stops, end])
    midpoints = (edges[:-1] + edges[1:]) / 2
    return constant(jnp.concatenate([spread, midpoints]))


def _check_alone(
    rate: Callable[..., jax.Array], probes: jax.Array, batches: list[jax.Array], args: Tree
) -> jax.Array | None:
    """Check that the field gives each sample the same `du/dt` alone as in its batch.

    A field that does not couple the samples can still depend on a sample's position in the batch, or on the batch
    size. Concrete values that differ raise an error. For traced values, the result says whether they agree.
    """

    def both_ways(u: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        together = rate(t, u)
        alone = jax.vmap(functools.partial(rate, t))(*one_by_one((u, args)))[:, 0]
        return together, alone

    agree = jnp.bool_(True)
    for u in constant(batches):
        together, alone = constant(jax.vmap(both_ways, (None, 0))(u, probes))
        size = sum(jnp.where(jnp.isfinite(x), abs(x), 0).max() for x in (together, u))
        tolerance = jnp.finfo(together.dtype).eps ** (1 / 3)
        differs = abs(together - alone) > tolerance * size  # false for the NaN of a failed sample
        agree &= ~differs.any()
    if not is_concrete(agree):
        return agree
    if not agree:
        raise StructureError(
            "expects a vector field that gives each sample the same rate alone as in its batch, but the rates differ. "
            "The field may depend on a sample's position in the batch, or on the batch size. Pass the values that "
            'differ between samples in `args`, or use the same times for all samples with solver="tsit5".'
        )
    return None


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
