"""Derivatives with one pass for each point, for a model in which the check cannot prove the points apart."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.autodiff.mixing import Dependence
from luxpy.autodiff.taylor import Jet
from luxpy.core.checks.values import poison


def point_by_point(differentiate: Callable[[Any], list[Jet]], dependence: Dependence) -> tuple[list[Jet], jax.Array]:
    """Move one point at a time, and take each entry from its own point's pass. That is right even if points mix.

    Which point is an entry's own is a guess. An entry that moves with other points, but not with that one, is NaN.

    Args:
        differentiate: Gives the jets of all outputs, from a mask of the points that move.
        dependence: The owners of the first few outputs. The others get no derivatives.

    Returns:
        The jets, and whether no entry had to be made NaN.
    """
    numbers = jnp.arange(math.prod(dependence.points))

    def move(point: jax.Array) -> tuple[list[Any], list[Jet]]:
        jets = differentiate(numbers.reshape(dependence.points) == point)
        slopes = [{order: jet[order] for order in jet if order} for jet in jets[: len(dependence.trails)]]
        return [jet[()] for jet in jets], slopes

    try:
        values, passes = jax.vmap(move, out_axes=(None, 0))(numbers)
    except NotImplementedError:  # an operation has no rule for `vmap`
        values, passes = move(numbers[0])[0], jax.lax.map(lambda point: move(point)[1], numbers)

    jets: list[Jet] = [{(): value} for value in values]
    is_right = jnp.bool_(True)
    for jet, slopes, trail in zip(jets, passes, dependence.trails, strict=False):
        if trail is None:
            continue
        is_own = numbers.reshape(-1, *(1 for _ in trail.shape)) == trail.owners
        for order, slope in slopes.items():
            own = jnp.where(is_own, slope, 0).sum(0)
            valid = (own != 0) | ~(jnp.abs(slope) > 0).any(0)
            jet[order] = poison(own, valid)
            is_right &= valid.all()
    return jets, is_right
