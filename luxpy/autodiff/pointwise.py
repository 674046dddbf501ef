"""Derivatives from one pass per point, for a model whose points the check cannot prove to be independent."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.autodiff.mixing import Dependence
from luxpy.autodiff.taylor import Jet
from luxpy.core.checks.values import poison


def point_by_point(differentiate: Callable[[Any], list[Jet]], dependence: Dependence) -> tuple[list[Jet], jax.Array]:
    """Differentiate with respect to one point at a time, and take each entry's derivative from the pass of its owner.

    This gives the diagonal blocks of the Jacobian, even if the model mixes points. But the owners are only a guess. If
    an entry's derivative is zero for its owner and nonzero for another point, the guess is taken to be wrong, and the
    derivative becomes NaN.

    Args:
        differentiate: Takes a mask of the points that get a tangent, and returns the jets of all outputs.
        dependence: The analysis of the first outputs. The remaining outputs get no derivatives.

    Returns:
        The jets of all outputs, and a boolean that is false if any derivative was set to NaN.
    """
    points = jnp.arange(math.prod(dependence.points))

    def one_pass(point: jax.Array) -> tuple[list[Any], list[Jet]]:
        """Return the values of all outputs, and the derivatives of the analysed outputs with respect to one point."""
        jets = differentiate(points.reshape(dependence.points) == point)
        values = [jet[()] for jet in jets]
        derivatives = []
        for jet in jets[: len(dependence.trails)]:
            derivatives.append({order: array for order, array in jet.items() if order})
        return values, derivatives

    try:
        values, passes = jax.vmap(one_pass, out_axes=(None, 0))(points)
    except NotImplementedError:  # an operation has no batching rule
        values, _ = one_pass(points[0])
        passes = jax.lax.map(lambda point: one_pass(point)[1], points)

    jets: list[Jet] = [{(): value} for value in values]
    is_all_valid = jnp.bool_(True)
    for jet, derivatives, trail in zip(jets, passes, dependence.trails, strict=False):
        if trail is None:
            continue
        is_owner = points.reshape(-1, *(1 for _ in trail.shape)) == trail.owners
        for order, by_each_point in derivatives.items():
            by_owner = jnp.where(is_owner, by_each_point, 0).sum(0)
            is_valid = (by_owner != 0) | ~(jnp.abs(by_each_point) > 0).any(0)
            jet[order] = poison(by_owner, is_valid)
            is_all_valid &= is_valid.all()
    return jets, is_all_valid
