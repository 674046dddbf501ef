"""A JAX primitive that multiplies a tangent by the derivative (the slope) of an activation.

For the backward pass, JAX stores the known inputs of each linear operation. If the slope were computed by ordinary
operations, JAX would store the slope. This primitive takes the activation's output instead, so JAX stores that output,
and the backward pass computes the slope from it.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Formula: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

_times_slope = Primitive("times_slope")


def times_slope(formula: Formula, y: jax.Array, tangent: jax.Array) -> jax.Array:
    """Return `formula(y, tangent)`. The formula must multiply `tangent` by an elementwise function of `y`."""
    return _times_slope.bind(y, tangent, formula=formula)


def _plain(y: jax.Array, tangent: jax.Array, *, formula: Formula) -> jax.Array:
    return formula(y, tangent)


def _along_y(d_y: jax.Array, y: jax.Array, tangent: jax.Array, *, formula: Formula) -> jax.Array:
    """The JVP rule with respect to `y`, which higher derivatives need."""
    return jax.jvp(lambda y: formula(y, tangent), (y,), (d_y,))[1]


def _along_tangent(d_tangent: jax.Array, y: jax.Array, tangent: jax.Array, *, formula: Formula) -> jax.Array:
    """The JVP rule with respect to `tangent`, in which the primitive is linear."""
    return times_slope(formula, y, d_tangent)


def _transposed(cotangent: Any, y: jax.Array, tangent: Any, *, formula: Formula) -> tuple[None, Any]:
    """The transpose rule. An elementwise product is its own transpose."""
    if isinstance(cotangent, ad.Zero):
        return None, None
    return None, formula(y, cotangent)


def _batched(arrays: Any, axes: Any, *, formula: Formula) -> tuple[jax.Array, int]:
    """The rule for `vmap`."""
    y, tangent = jax.vmap(lambda *pair: pair, in_axes=tuple(axes))(*arrays)  # both get the batch as their first axis
    return times_slope(formula, y, tangent), 0


_times_slope.def_impl(_plain)
_times_slope.def_abstract_eval(lambda y, tangent, *, formula: tangent)
mlir.register_lowering(_times_slope, mlir.lower_fun(_plain, multiple_results=False))
ad.defjvp(_times_slope, _along_y, _along_tangent)
ad.primitive_transposes[_times_slope] = _transposed
batching.primitive_batchers[_times_slope] = _batched
