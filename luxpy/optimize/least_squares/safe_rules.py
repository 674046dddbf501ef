"""Derivatives of quotients and powers that stay finite where JAX's own do not.

JAX differentiates `x / y` as `-x dy / y²`. In float32 that square overflows or underflows if `y` is beyond 1e±19, as
a density or an energy in SI units is. The derivative is then zero or infinite, although the quotient is near 1.

A power `(x / K)**n` with n < 1 has an infinite slope at a sample with x = 0. The base is 0 there whatever K is, so the
derivative is 0, but JAX makes it NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from luxpy.backend.jaxprs import all_equations, bind, body_of, is_inexact
from luxpy.backend.programs import Program
from luxpy.core.trees import Tree


def with_safe_rules(program: Program, *arguments: Tree) -> Sequence[Any]:
    """Run a program, and return the leaves of its result. Operations inside loops keep JAX's own derivative."""
    if program.code.eager or not _needs_rules(program.code.jaxpr):
        return jax.tree.leaves(program(*arguments))
    return _run(program.code.jaxpr, [*program.constants, *jax.tree.leaves(arguments)])


def _is_quotient(eqn: Any) -> bool:
    if eqn.primitive.name != "div" or isinstance(eqn.invars[1], Literal) or not is_inexact(eqn.invars[1].aval):
        return False
    return jnp.finfo(eqn.invars[1].aval.dtype).bits < 64


def _needs_rules(program: Any) -> bool:
    return any(_is_quotient(eqn) or eqn.primitive.name == "pow" for eqn in all_equations(program))


def _run(program: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    jaxpr = body_of(program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if _is_quotient(eqn):
            results: Sequence[Any] = [_divide(*operands)]
        elif eqn.primitive.name == "pow":
            results = [_power(*operands)]
        elif eqn.primitive.name == "jit" and _needs_rules(eqn.params["jaxpr"]):
            results = _run(eqn.params["jaxpr"], operands)
        else:
            results = bind(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """Return `x / y`, after dividing both by the constant that makes the denominator 1."""
    unit = jax.lax.stop_gradient(jnp.where(jnp.isfinite(y) & (y != 0), y, 1))
    # XLA would rewrite `(x / unit) / (y / unit)` with the product `y * unit`, which has the same trouble as the square.
    numerator, denominator = jax.lax.optimization_barrier((x / unit, y / unit))
    return numerator / denominator


def _power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """Return `base**exponent`, which counts as constant where the base is 0 and the slope is infinite."""
    is_singular = (base == 0) & (jnp.real(exponent) < 1)
    regular = jax.lax.pow(jnp.where(is_singular, jnp.ones_like(base), base), exponent)
    return jnp.where(is_singular, jax.lax.stop_gradient(jax.lax.pow(base, exponent)), regular)
