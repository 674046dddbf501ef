"""Error control that does not depend on units.

`atol` is in the units of the state, and says nothing of a derivative. So wherever a derivative is taken, each number
is held to a fraction of its own largest size over the solve. Those sizes are known only afterwards. So a first pass
measures them, along with its errors, and the pass is repeated with these sizes if the errors were too large.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import if_any
from luxpy.diffeq.method import Method

MAX_PASSES = 5
SLACK = 6  # a pass is repeated only if its errors exceed the tolerance by more than this factor
# An error within NOISE roundings of the largest number may be rounding noise, which no step size reduces. Such an error
# shortens the steps only until the span has between 128 and 1024 of them: more for a number further above the noise.
NOISE = 100
STEPS_FOR_NOISE = 128, 1024
LARGE_ARRAY = 16  # entries; see `above_rounding`


def relative_tolerance(method: Method, dtype: Any) -> float:
    """Return the error allowed in a step, as a fraction of a number's largest size."""
    return looseness(method, dtype) * _reachable(method, dtype)


def looseness(method: Method, dtype: Any) -> float:
    """Return that tolerance over the state's. With a factor of 20, most steps that suit the state need no cutting."""
    tolerance = _reachable(method, dtype)
    # At a kink, a step whose error in the state is `tolerance` has about its square root in the derivatives.
    factor = max(20, 0.5 / math.sqrt(tolerance)) if method.has_kinks else 20
    return max(1, min(factor, 1e-3 / tolerance))


def _reachable(method: Method, dtype: Any) -> float:
    return max(method.tolerance, float(jnp.finfo(dtype).eps))


def above_rounding(sizes: jax.Array, parameters: jax.Array, tolerance: float) -> jax.Array:
    """Return the sizes of a gradient by one array, raised until their tolerance is ten roundings of the largest.

    A large array, such as a layer's weights, nearly always has some entries with hardly any effect, as those of a
    saturated tanh. Their gradients are rounding noise, and to chase their digits would take a hundred times the steps.
    An entry counts as small only if it is so as a derivative by the parameter and by its logarithm, which has no units.
    """
    if sizes.size < LARGE_ARRAY:
        return sizes
    magnitudes = abs(parameters).astype(sizes.dtype)
    largest = jnp.minimum(sizes.max(), _divide((sizes * magnitudes).max(), magnitudes))
    rounding = float(jnp.finfo(parameters.dtype).eps)
    return jnp.maximum(sizes, min(1, 10 * rounding / tolerance) * largest)


class Gauge(NamedTuple):
    """The sizes and the errors of a vector's entries during one pass.

    Attributes:
        expected: The sizes that an earlier pass found. An entry with an infinite one does not limit the steps.
        sizes: The largest sizes so far.
        errors: The largest errors of a step so far.
    """

    expected: jax.Array
    sizes: jax.Array
    errors: jax.Array

    @classmethod
    def start(cls, expected: jax.Array) -> "Gauge":
        return cls(expected, jnp.zeros_like(expected), jnp.zeros_like(expected))

    def judge(
        self, sizes: jax.Array, errors: jax.Array, tolerance: Any, fraction: jax.Array, order: Any, scale: Any = 0
    ) -> tuple[jax.Array, "Gauge"]:
        """Return a step's error in units of the tolerance, and the gauge as it is if the step is kept.

        Args:
            sizes: The entries' sizes after the step.
            errors: Their errors in the step.
            tolerance: The error allowed, as a fraction of the size.
            fraction: The step's share of the span.
            order: The power of the step's length with which errors grow.
            scale: The size of other numbers whose rounding errors reach these.
        """
        sizes, errors = jnp.maximum(self.sizes, abs(sizes)), abs(errors)
        ratios = _divide(errors, tolerance * jnp.maximum(self.expected, sizes))
        ratio = _norm(ratios)

        def allowing_for_noise() -> tuple[jax.Array, jax.Array]:
            known = jnp.maximum(sizes, jnp.where(self.expected < jnp.inf, self.expected, 0))
            rounding = jnp.finfo(sizes.dtype).eps * jnp.maximum(known.max(), scale)
            is_faint = errors <= NOISE * rounding * fraction
            largest = jnp.where(is_faint & (ratios > 1), known, 0).max()
            length = fraction * jnp.clip(256 * _divide(largest, rounding), *STEPS_FOR_NOISE)  # 1 for the shortest step
            allowed = jnp.maximum(_norm(jnp.where(is_faint, 0, ratios)), jnp.minimum(ratio, length**order))
            is_excused = (ratio >= 1) & is_faint & (length <= 1.5)
            return jnp.where(ratio >= 1, allowed, ratio), jnp.where(is_excused, 0, errors)

        ratio, errors = if_any(ratio >= 1, allowing_for_noise, (ratio, errors))
        return ratio, Gauge(self.expected, sizes, jnp.maximum(self.errors, errors))

    def kept(self, new: "Gauge", is_kept: jax.Array, is_resolved: jax.Array) -> "Gauge":
        """Take in a step if it was kept. Its errors are left out if time has too few digits to reduce them."""
        sizes = jnp.where(is_kept, new.sizes, self.sizes)
        return Gauge(self.expected, sizes, jnp.where(is_kept & is_resolved, new.errors, self.errors))

    def verdict(self, tolerance: Any) -> tuple[jax.Array, jax.Array]:
        """Return whether the pass was accurate enough, and the sizes to expect in the next one."""
        is_accurate = _norm(_divide(self.errors, tolerance * self.sizes)) <= SLACK
        return is_accurate, jnp.where(self.sizes > 0, self.sizes, jnp.inf)


def _divide(errors: jax.Array, allowed: jax.Array) -> jax.Array:
    return errors / jnp.maximum(allowed, jnp.finfo(errors.dtype).tiny)


def _norm(ratios: jax.Array) -> jax.Array:
    """Return the mean 4-norm. In the RMS, one bad entry among a million could be 1000 times too large, and here 32."""
    squares = ratios**2
    return jnp.sqrt(jnp.sqrt(squares @ squares / ratios.size))


def until_accurate(attempt: Callable[[Tree, jax.Array], Tree], expected: Tree) -> tuple[Tree, jax.Array]:
    """Repeat a pass until its errors are small beside the sizes that it finds.

    Args:
        attempt: From the expected sizes, and whether this is a repeat, it gives a result, whether it succeeded, and
            its gauges' verdict.
        expected: The sizes for the first pass.

    Returns:
        The result of the last pass, and whether it was accurate. If a stricter pass fails, the one before it is made
        again, which takes less memory than to keep it.
    """
    attempt = jax.jit(attempt)  # so that it is traced once

    def again(carry: Tree) -> Tree:
        count, _, expected, fallback, _ = carry
        result, success, (is_accurate, found) = attempt(expected, count > 0)
        may_tighten = success & ~is_accurate & (count < MAX_PASSES)
        goes_back = ~success & (count > 0) & (count <= MAX_PASSES)
        following = jax.tree.map(lambda new, old: jnp.where(success, new, old), found, fallback)
        count = jnp.where(goes_back, MAX_PASSES + 1, count + 1)
        return count, may_tighten | goes_back, following, expected, (result, success & is_accurate)

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, expected, jnp.bool_(False))[0])
    return jax.lax.while_loop(
        lambda carry: carry[1], again, (0, True, expected, expected, (nothing, jnp.bool_(False)))
    )[-1]
