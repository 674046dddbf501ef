"""Telling whether a field's Jacobian jumps at many places, as that of a ReLU network does.

The state is smooth enough there for the solver's usual tolerance. Its derivatives lose one order of accuracy, so the
same tolerance would cost them dozens of steps at each kink.
"""

from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from luxpy.backend.fingerprint import WITH_CUSTOM_RULES
from luxpy.backend.jaxprs import body_of
from luxpy.diffeq.traced import TracedField

SWITCHES = frozenset({"gt", "ge", "lt", "le", "max", "min", "abs", "sign", "clamp"})
MANY = 8
_MARK = 7919  # the length of a mapped axis, which shows in the shape of every value that depends on the state


def has_many_kinks(field: TracedField, y: jax.Array) -> bool:
    """Tell whether the field's derivative switches on many values that depend on the state."""

    def derivative(y: jax.Array, t: jax.Array) -> Any:
        return jax.vjp(lambda y: field(y, t), y)[1](y)

    states, t = jax.ShapeDtypeStruct((_MARK, *y.shape), y.dtype), jax.ShapeDtypeStruct((), y.dtype)
    try:
        program = jax.make_jaxpr(jax.vmap(derivative, (0, None)))(states, t)
    except Exception:  # a field need not have a gradient, or work under vmap
        return False
    return _switches(body_of(program)) >= MANY * _MARK


def _switches(jaxpr: Any) -> int:
    """Count the values that are switched on. A function with a custom rule is as smooth as that rule."""
    count = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in SWITCHES and _MARK in eqn.outvars[0].aval.shape:
            count += eqn.outvars[0].aval.size
        elif eqn.primitive.name not in WITH_CUSTOM_RULES:
            count += sum(map(_switches, jaxprs_in_params(eqn.params)))
    return count
