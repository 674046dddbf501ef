"""Detects a field with many kinks, such as a ReLU network.

At a *kink* the field is continuous but its Jacobian jumps. The state is still smooth enough for the usual tolerance.
But its derivatives lose one order of accuracy, so the same tolerance would cost them dozens of steps at each kink.
"""

from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from luxpy.backend.fingerprint import WITH_CUSTOM_RULES
from luxpy.backend.jaxprs import body_of
from luxpy.diffeq.traced import TracedField

KINKS = frozenset({"gt", "ge", "lt", "le", "max", "min", "abs", "sign", "clamp"})  # primitives that can make a kink
MANY = 8
# The field is traced under `vmap`, over a batch of states of this unusual size. So a value depends on the state if
# this number is in its shape.
_MARK = 7919


def has_many_kinks(field: TracedField, y: jax.Array) -> bool:
    """Tell whether the field's VJP applies one of `KINKS` to at least `MANY` numbers that depend on the state."""

    def derivative(y: jax.Array, t: jax.Array) -> Any:
        _, pull_back = jax.vjp(lambda y: field(y, t), y)
        return pull_back(y)

    states = jax.ShapeDtypeStruct((_MARK, *y.shape), y.dtype)
    t = jax.ShapeDtypeStruct((), y.dtype)
    try:
        program = jax.make_jaxpr(jax.vmap(derivative, (0, None)))(states, t)
    except Exception:  # a field need not have a gradient, or work under vmap
        return False
    return _kinks(body_of(program)) >= MANY * _MARK


def _kinks(jaxpr: Any) -> int:
    """Count the entries that the `KINKS` in a jaxpr compute from the state.

    The body of a function with a custom derivative rule is skipped, because the rule decides how smooth the function
    is. For example, softplus uses `max` but has a smooth derivative.
    """
    count = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in KINKS and _MARK in eqn.outvars[0].aval.shape:
            count += eqn.outvars[0].aval.size
        elif eqn.primitive.name not in WITH_CUSTOM_RULES:
            count += sum(map(_kinks, jaxprs_in_params(eqn.params)))
    return count
