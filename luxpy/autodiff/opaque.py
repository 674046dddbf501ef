"""What can be learnt about an operation for which the check has no rule: its derivative, its body and its shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from luxpy.autodiff.owners import NOBODY, SEVERAL, Owners, Shape, across, is_mixed, join, leading
from luxpy.autodiff.taylor import bind, is_inexact
from luxpy.backend.jaxprs import body_of


def trace_derivative(eqn: JaxprEqn, moving: Sequence[bool]) -> Any:
    """Return the program of an operation's `jax.jvp`, or None if it has none.

    It takes the inputs, and then a tangent for each that is `moving`. It returns the floating outputs, and then their
    tangents.
    """
    places = [at for at, moves in enumerate(moving) if moves]

    def derivative(values: list[Any], tangents: list[Any]) -> Any:
        def operation(*moved: Any) -> list[Any]:
            inputs = dict(enumerate(values)) | dict(zip(places, moved, strict=True))
            outputs = zip(bind(eqn, list(inputs.values())), eqn.outvars, strict=True)
            return [value for value, var in outputs if is_inexact(var.aval)]

        return jax.jvp(operation, [values[at] for at in places], tangents)

    types = [var.aval for var in eqn.invars]
    return _trace(eqn, derivative, types, [types[at] for at in places])


def trace_body(eqn: JaxprEqn) -> Any:
    """Return a program of other operations that computes this one, or None if it is not written in JAX."""

    def body(values: list[Any]) -> Any:
        if eqn.primitive.name == "call_hi_primitive":  # as `jax.checkpoint` is, with `jax_remat3`
            (primitive,) = eqn.params.values()
            return primitive.expand(*jax.tree.unflatten(primitive.in_tree, values))
        return eqn.primitive.impl(*values, **eqn.params)

    program = _trace(eqn, body, [var.aval for var in eqn.invars])
    if program is None or len(body_of(program).outvars) != len(eqn.outvars):
        return None
    return None if _calls_itself(program, eqn) else program


def _calls_itself(program: Any, eqn: JaxprEqn) -> bool:
    """Tell whether a body is just the operation again, as it is for those that XLA runs."""
    if len(body_of(program).eqns) != 1:
        return False
    (only,) = body_of(program).eqns
    if only.primitive.name == "jit":
        return _calls_itself(only.params["jaxpr"], eqn)
    return only.primitive is eqn.primitive


def _trace(eqn: JaxprEqn, f: Callable[..., Any], *types: Any) -> Any:
    try:
        with eqn.ctx.manager:
            return jax.make_jaxpr(f)(*types)
    except Exception:  # another library's code may raise anything, and the caller then assumes less
        return None


def guess_from_shapes(inputs: Sequence[tuple[Owners, Shape]], shape: Shape) -> Owners:
    """Guess an output's owners: the operation keeps the leading axes that have the same size before and after."""
    alike = [owners for owners, before in inputs if before == shape]
    if alike:
        return join(*alike)

    def shared_axes(before: Shape) -> int:
        equal = [a == b for a, b in zip(before, shape, strict=False)]
        return [*equal, False].index(False)

    return join(*(leading(owners, shared_axes(before), len(shape)) for owners, before in inputs))


def filled(guess: Owners) -> Owners:
    """Give every entry of a guess an owner, since the operation may have moved a dependence there.

    An entry takes the owner of its row, if that row has just one. Otherwise it counts as mixed.
    """
    for axis in reversed(range(guess.ndim)):
        if not is_mixed(row := across(guess, [axis])):
            guess = row
    return np.where(guess == NOBODY, np.int32(SEVERAL), guess)
