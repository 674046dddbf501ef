"""Derivatives from one pass per point, for a model whose points the analysis cannot prove to be independent."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.autodiff.taylor import Jet
from luxpy.core.checks.values import poison
from luxpy.core.trees import Tree


def point_axes_in(f: Callable[[Any], Tree], y: jax.Array) -> list[int] | None:
    """Return for each array of `f(y)` where the axes of the points start, or None if an array does not have them.

    If several axes have the right lengths, `f` is traced with more points, to see which of them grow.
    """

    def candidates(points: tuple[int, ...]) -> list[set[int]]:
        outputs = jax.tree.leaves(jax.eval_shape(f, jax.ShapeDtypeStruct((*points, y.shape[-1]), y.dtype)))
        return [{at for at in range(leaf.ndim) if leaf.shape[at : at + len(points)] == points} for leaf in outputs]

    points = y.shape[:-1]
    found = candidates(points)
    if any(len(starts) > 1 for starts in found):
        found = list(map(set.intersection, found, candidates((*points[:-1], points[-1] + 1))))
    return [min(starts) for starts in found] if all(len(starts) == 1 for starts in found) else None


def point_by_point(
    differentiate: Callable[[Any], list[Jet]], points: tuple[int, ...], first_axes: list[int]
) -> tuple[list[Jet], jax.Array]:
    """Differentiate with respect to one point at a time, and take each entry's derivative from its own point's pass.

    This gives the diagonal blocks of the Jacobian, even if the model mixes points. If an entry's derivative is zero for
    its own point and nonzero for another, the model has reordered the points, and the derivative becomes NaN.

    Args:
        differentiate: Takes a mask of the points that get a tangent, and returns the jets of all outputs.
        points: The shape of the axes that enumerate the points.
        first_axes: Where those axes start in each of the first outputs. The remaining outputs get no derivatives.

    Returns:
        The jets of all outputs, and a boolean that is false if any derivative was set to NaN.
    """
    numbers = jnp.arange(math.prod(points))

    def one_pass(point: jax.Array) -> tuple[list[Any], list[Jet]]:
        """Return the values of all outputs, and the derivatives of the first outputs with respect to one point."""
        jets = differentiate(numbers.reshape(points) == point)
        values = [jet[()] for jet in jets]
        derivatives = []
        for jet in jets[: len(first_axes)]:
            derivatives.append({order: array for order, array in jet.items() if order})
        return values, derivatives

    try:
        values, passes = jax.vmap(one_pass, out_axes=(None, 0))(numbers)
    except NotImplementedError:  # an operation has no batching rule
        values, _ = one_pass(numbers[0])
        passes = jax.lax.map(lambda point: one_pass(point)[1], numbers)

    jets: list[Jet] = [{(): value} for value in values]
    is_all_valid = jnp.bool_(True)
    for jet, derivatives, first_axis in zip(jets, passes, first_axes, strict=False):
        ndim = jnp.ndim(jet[()])
        own_point = numbers.reshape(points + (1,) * (ndim - first_axis - len(points)))
        is_own = numbers.reshape(-1, *(1,) * ndim) == own_point
        for order, by_each_point in derivatives.items():
            by_own_point = jnp.where(is_own, by_each_point, 0).sum(0)
            is_valid = (by_own_point != 0) | ~(jnp.abs(by_each_point) > 0).any(0)
            jet[order] = poison(by_own_point, is_valid)
            is_all_valid &= is_valid.all()
    return jets, is_all_valid
