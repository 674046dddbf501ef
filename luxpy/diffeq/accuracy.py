"""Error control for derivatives, which does not depend on their units.

`atol` has the units of the state, so it says nothing about a derivative. Whenever a solve is differentiated, each entry
`x` of the state, the adjoint or a derivative must therefore also meet

    |error of x in one step| <= relative_tolerance * size,      where size = max |x| over the solve.

The sizes are known only after the solve. So a first *pass* measures the sizes and the errors, and the pass is repeated
with those sizes if its errors were too large.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import if_any
from luxpy.diffeq.method import Method

MAX_PASSES = 5  # the largest number of times that a pass is repeated with new sizes
SLACK = 6  # a pass is repeated only if its errors exceed the tolerance by more than this factor
# An error within NOISE rounding errors of the largest entry may be rounding noise, which shorter steps do not reduce.
# Such an error shortens the steps only until the span has between 128 and 1024 steps. The further the entry is above
# the noise, the more steps it gets.
NOISE = 100
STEPS_FOR_NOISE = 128, 1024
LARGE_ARRAY = 16  # `above_rounding` applies to an array with at least this many entries


def relative_tolerance(method: Method, dtype: Any) -> float:
    """Return the error that is allowed in one step, as a fraction of an entry's size."""
    return looseness(method, dtype) * _reachable(method, dtype)


def looseness(method: Method, dtype: Any) -> float:
    """Return the factor by which `relative_tolerance` is larger than the tolerance of the state.

    With the usual factor of 20, most steps that suit the state need no cutting. The factor is reduced, down to 1,
    where it would make the relative tolerance larger than 1e-3.
    """
    tolerance = _reachable(method, dtype)
    factor: float = 20
    if method.has_kinks:
        # A step across a kink has an error of order h^2 in the state, but of order h in the derivatives. So the
        # derivatives get the tolerance sqrt(tolerance) / 2.
        factor = max(factor, 0.5 / math.sqrt(tolerance))
    return max(1, min(factor, 1e-3 / tolerance))


def _reachable(method: Method, dtype: Any) -> float:
    """Return the user's tolerance, or the machine epsilon of `dtype` if that is larger."""
    return max(method.tolerance, float(jnp.finfo(dtype).eps))


def above_rounding(sizes: jax.Array, parameters: jax.Array, tolerance: float) -> jax.Array:
    """Raise the small sizes in the gradient of one array, so that no entry must be more accurate than rounding allows.

    A large array, such as a layer's weights, nearly always has entries with almost no effect, for example behind a
    saturated tanh. Their gradients are rounding noise, and resolving them would take about a hundred times the steps.
    So each entry may have an error of ten rounding errors of the largest entry.

    The entries are compared both as `dL/dp` and as `p * dL/dp`, which does not depend on the units of `p`. An entry
    counts as small only if it is small in both comparisons.
    """
    if sizes.size < LARGE_ARRAY:
        return sizes
    magnitudes = abs(parameters).astype(sizes.dtype)
    largest_plain = sizes.max()
    largest_scaled = _divide((sizes * magnitudes).max(), magnitudes)
    largest = jnp.minimum(largest_plain, largest_scaled)
    rounding = float(jnp.finfo(parameters.dtype).eps)
    return jnp.maximum(sizes, min(1, 10 * rounding / tolerance) * largest)


class Gauge(NamedTuple):
    """The sizes and the errors of a vector's entries, as measured during one pass.

    Attributes:
        expected: The sizes that an earlier pass found. An entry with an infinite size does not limit the steps.
        sizes: The largest magnitude of each entry so far.
        errors: The largest error of each entry in any step so far.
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
        """Return a step's error divided by the tolerance, and the gauge that results if the step is kept.

        Args:
            sizes: The entries' values after the step.
            errors: The entries' estimated errors in the step.
            tolerance: The allowed error, as a fraction of the size.
            fraction: The step size divided by the length of the span.
            order: The power of the step size with which the errors grow.
            scale: The size of other numbers whose rounding errors affect these entries.
        """
        sizes = jnp.maximum(self.sizes, abs(sizes))
        errors = abs(errors)
        ratios = _divide(errors, tolerance * jnp.maximum(self.expected, sizes))
        ratio = _norm(ratios)

        def allowing_for_noise() -> tuple[jax.Array, jax.Array]:
            # An error is faint if it is so small that it may be rounding noise.
            known_sizes = jnp.maximum(sizes, jnp.where(self.expected < jnp.inf, self.expected, 0))
            rounding = jnp.finfo(sizes.dtype).eps * jnp.maximum(known_sizes.max(), scale)
            is_faint = errors <= NOISE * rounding * fraction

            # The largest entry that fails with a faint error sets the number of steps that faint errors may ask for.
            # `relative_length` is the step size in units of one such step.
            largest = jnp.where(is_faint & (ratios > 1), known_sizes, 0).max()
            step_count = jnp.clip(256 * _divide(largest, rounding), *STEPS_FOR_NOISE)
            relative_length = fraction * step_count

            # The faint errors count as at most relative_length ** order, which falls to 1 at that step size. Near that
            # size they are not recorded either, so they do not cause another pass.
            clear_ratio = _norm(jnp.where(is_faint, 0, ratios))
            reduced_ratio = jnp.maximum(clear_ratio, jnp.minimum(ratio, relative_length**order))
            is_excused = (ratio >= 1) & is_faint & (relative_length <= 1.5)
            return jnp.where(ratio >= 1, reduced_ratio, ratio), jnp.where(is_excused, 0, errors)

        ratio, errors = if_any(ratio >= 1, allowing_for_noise, (ratio, errors))
        return ratio, Gauge(self.expected, sizes, jnp.maximum(self.errors, errors))

    def kept(self, new: Any, is_kept: jax.Array, is_resolved: jax.Array) -> "Gauge":
        """Return the gauge `new` if its step was kept, or else this gauge.

        The errors of an unresolved step are left out. That step was as short as floating point allows, so another
        pass could not reduce them.
        """
        sizes = jnp.where(is_kept, new.sizes, self.sizes)
        errors = jnp.where(is_kept & is_resolved, new.errors, self.errors)
        return Gauge(self.expected, sizes, errors)

    def verdict(self, tolerance: Any) -> tuple[jax.Array, jax.Array]:
        """Return whether the pass was accurate enough, and the sizes to expect in the next one."""
        is_accurate = _norm(_divide(self.errors, tolerance * self.sizes)) <= SLACK
        return is_accurate, jnp.where(self.sizes > 0, self.sizes, jnp.inf)


def _divide(errors: jax.Array, allowed: jax.Array) -> jax.Array:
    """Divide by numbers that may be zero, so that 0 / 0 is 0."""
    return errors / jnp.maximum(allowed, jnp.finfo(errors.dtype).tiny)


def _norm(ratios: jax.Array) -> jax.Array:
    """Return `mean(ratios ** 4) ** (1 / 4)`.

    The RMS would allow one entry among a million to be 1000 times too large. This norm allows a factor of 32.
    """
    squares = ratios**2
    return jnp.sqrt(jnp.sqrt(squares @ squares / ratios.size))


def until_accurate(attempt: Callable[[Tree, jax.Array], Tree], expected: Tree) -> tuple[Tree, jax.Array]:
    """Repeat a pass until its errors are small compared with the sizes that it measures.

    If a repeated pass fails, for example by running out of steps, the previous pass is run again and its result is
    returned. That takes less memory than keeping the previous result.

    Args:
        attempt: The pass, `attempt(expected, is_repeat) -> (result, success, verdict)`. The verdict is that of
            `Gauge.verdict`.
        expected: The expected sizes for the first pass.

    Returns:
        The result of the last pass, and whether that result is accurate.
    """
    attempt = jax.jit(attempt)  # so that `eval_shape` and the loop share one trace

    def needs_pass(carry: Tree) -> jax.Array:
        _, runs_again, *_ = carry
        return runs_again

    def run_pass(carry: Tree) -> Tree:
        count, _, expected, previous_expected, _ = carry
        result, success, (is_accurate, measured) = attempt(expected, count > 0)
        may_tighten = success & ~is_accurate & (count < MAX_PASSES)
        goes_back = ~success & (count > 0) & (count <= MAX_PASSES)
        next_expected = jax.tree.map(lambda new, old: jnp.where(success, new, old), measured, previous_expected)
        count = jnp.where(goes_back, MAX_PASSES + 1, count + 1)  # the pass after going back is the last
        return count, may_tighten | goes_back, next_expected, expected, (result, success & is_accurate)

    result_shapes, _, _ = jax.eval_shape(attempt, expected, jnp.bool_(False))
    no_result = jax.tree.map(jnp.zeros_like, result_shapes)
    initial = 0, True, expected, expected, (no_result, jnp.bool_(False))
    *_, outcome = jax.lax.while_loop(needs_pass, run_pass, initial)
    return outcome
