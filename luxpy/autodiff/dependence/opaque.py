"""The programs through which an *opaque* operation, one that has no rule, is analysed: its derivative and its body."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from luxpy.backend.jaxprs import bind, body_of, is_inexact


def trace_derivative(eqn: JaxprEqn, moving: Sequence[bool]) -> Any:
    """Return the program of an operation's `jax.jvp`, or None if it cannot be traced.

    `moving` marks the inputs that have a tangent. The program takes all inputs, followed by those tangents. It returns
    the floating outputs, followed by their tangents.
    """
    moving_indices = [index for index, is_moving in enumerate(moving) if is_moving]

    def derivative(values: list[Any], tangents: list[Any]) -> Any:
        def operation(*primals: Any) -> list[Any]:
            inputs = list(values)
            for index, primal in zip(moving_indices, primals, strict=True):
                inputs[index] = primal
            outputs = bind(eqn, inputs)
            return [output for output, var in zip(outputs, eqn.outvars, strict=True) if is_inexact(var.aval)]

        return jax.jvp(operation, [values[index] for index in moving_indices], tangents)

    input_types = [var.aval for var in eqn.invars]
    tangent_types = [input_types[index] for index in moving_indices]
    return _trace(eqn, derivative, input_types, tangent_types)


def trace_body(eqn: JaxprEqn) -> Any:
    """Return a program that computes an operation from other operations, or None if it is not written in JAX."""

    def body(values: list[Any]) -> Any:
        if eqn.primitive.name == "call_hi_primitive":  # `jax.checkpoint` is such an operation under `jax_remat3`
            (primitive,) = eqn.params.values()
            return primitive.expand(*jax.tree.unflatten(primitive.in_tree, values))
        return eqn.primitive.impl(*values, **eqn.params)

    program = _trace(eqn, body, [var.aval for var in eqn.invars])
    if program is None or len(body_of(program).outvars) != len(eqn.outvars):
        return None
    return None if _calls_itself(program, eqn) else program


def _calls_itself(program: Any, eqn: JaxprEqn) -> bool:
    """Return whether a traced body only applies the same primitive again, as it does for XLA's own operations."""
    if len(body_of(program).eqns) != 1:
        return False
    (only_eqn,) = body_of(program).eqns
    if only_eqn.primitive.name == "jit":
        return _calls_itself(only_eqn.params["jaxpr"], eqn)
    return only_eqn.primitive is eqn.primitive


def _trace(eqn: JaxprEqn, f: Callable[..., Any], *types: Any) -> Any:
    """Trace `f` under the JAX configuration that `eqn` was traced with. Return None if that fails."""
    try:
        with eqn.ctx.manager:
            return jax.make_jaxpr(f)(*types)
    except Exception:  # another library's primitive may raise anything, and the caller has a fallback
        return None
