"""The sources of information about an *opaque* operation, for which the check has no rule.

There are three: the program of its derivative, the program of its body, and the shapes of its inputs and outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from luxpy.autodiff.owners import NOBODY, SEVERAL, Owners, Shape, across, is_mixed, join, leading
from luxpy.autodiff.taylor import bind, is_inexact
from luxpy.backend.jaxprs import body_of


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


def guess_from_shapes(inputs: Sequence[tuple[Owners, Shape]], shape: Shape) -> Owners:
    """Guess the owners of an output of this shape, from the owners and shapes of the operation's inputs.

    If some inputs have the output's shape, the operation is assumed to be elementwise in them. Otherwise it is assumed
    to keep each input's leading axes as far as their sizes match the output's, and to work across the other axes.
    """
    same_shaped = [owners for owners, input_shape in inputs if input_shape == shape]
    if same_shaped:
        return join(*same_shaped)
    guesses = [leading(owners, _count_equal_axes(input_shape, shape), len(shape)) for owners, input_shape in inputs]
    return join(*guesses)


def _count_equal_axes(first: Shape, second: Shape) -> int:
    """Count the leading axes on which two shapes agree."""
    count = 0
    for first_size, second_size in zip(first, second, strict=False):
        if first_size != second_size:
            break
        count += 1
    return count


def filled(guess: Owners) -> Owners:
    """Give an owner to every entry of a guess, because an opaque operation may move a dependence to any entry.

    An entry without an owner takes the owner of its row, if the row has exactly one. Otherwise it becomes `SEVERAL`.
    """
    for axis in reversed(range(guess.ndim)):
        row_owners = across(guess, [axis])
        if not is_mixed(row_owners):
            guess = row_owners
    return np.where(guess == NOBODY, np.int32(SEVERAL), guess)
