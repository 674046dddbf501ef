"""Refusing integer arithmetic that overflows. NumPy would compute `x**3` in 64 bits, and JAX may have 32, or 8.

Each integer operation on the data and the constants is repeated in floating point, on the actual values. A result that
has wrapped around differs from that by about the whole range of its dtype. Loops and branches are not entered.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from luxpy.backend.jaxprs import all_equations, bind, body_of
from luxpy.backend.programs import Program
from luxpy.core.errors import DTypeError
from luxpy.core.trees import Tree
from luxpy.training.compiling import Compiled

_ELEMENTWISE = {"add", "sub", "mul", "neg", "abs", "square", "integer_pow"}
_ARITHMETIC = _ELEMENTWISE | {"reduce_sum", "reduce_prod", "cumsum", "cumprod", "dot_general"}


class _Known(NamedTuple):
    """An array that does not depend on the params, and which of its entries an overflow has spoilt, if any can have."""

    value: Any
    is_spoilt: Any = None


class OverflowCheck:
    """Checks the batches of the term `name`, whose residuals are `program(vector, batch)`."""

    def __init__(self, name: str, program: Program) -> None:
        self._name = name
        self._is_needed = any(map(_is_arithmetic, all_equations(program.code.jaxpr)))

        def flags(batch: Tree) -> list[jax.Array]:
            found: list[jax.Array] = []
            _follow(
                program.code.jaxpr, [*map(_Known, program.constants), None, *map(_Known, jax.tree.leaves(batch))], found
            )
            return found

        self._flags = Compiled(flags)

    def __call__(self, batch: Tree) -> None:
        if self._is_needed and self._flags.program(batch).code.outputs and any(self._flags(batch)):
            raise DTypeError(
                f"expects arithmetic that cannot overflow, but the function of {self._name} computes integers that do "
                "not fit their dtype. Convert the data to floating point, as in `x.astype(float)`."
            )


def _is_arithmetic(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ARITHMETIC and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.integer)  # type: ignore[attr-defined]


def _follow(program: Any, inputs: Sequence[_Known | None], flags: list[Any]) -> list[_Known | None]:
    """Evaluate the part of a jaxpr whose inputs are known. Add to `flags` what is spoilt when it leaves that part."""
    jaxpr = body_of(program)
    constants = map(_Known, getattr(program, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> _Known | None:
        return _Known(atom.val) if isinstance(atom, Literal) else values.get(atom)

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        known = [operand for operand in operands if operand is not None]
        is_random = eqn.primitive.name.startswith("random_")  # random numbers are made by overflowing
        if eqn.primitive.name == "jit":
            values.update(zip(eqn.outvars, _follow(eqn.params["jaxpr"], operands, flags), strict=True))
        elif eqn.effects or is_random or len(known) < len(operands):
            flags += [operand.is_spoilt.any() for operand in known if operand.is_spoilt is not None]
        else:
            results = bind(eqn, [operand.value for operand in known])
            is_spoilt = _spoilt(eqn, known, results[0] if results else None)
            values.update({var: _Known(result, is_spoilt) for var, result in zip(eqn.outvars, results, strict=True)})
    return list(map(read, jaxpr.outvars))


def _spoilt(eqn: JaxprEqn, operands: list[_Known], result: Any) -> Any:
    """Return which entries of an operation's result an overflow has spoilt, or None if none can have."""
    name = eqn.primitive.name
    masks = [operand.is_spoilt for operand in operands if operand.is_spoilt is not None]
    if name == "select_n" and masks:  # An overflow may be discarded, as JAX does in `2**n` and in `index + length`.
        which, *cases = (
            jnp.broadcast_to(False if x.is_spoilt is None else x.is_spoilt, result.shape) for x in operands
        )
        return which | jax.lax.select_n(operands[0].value, *cases)
    if name not in _ELEMENTWISE:
        masks = [mask.any() for mask in masks]
    if _is_arithmetic(eqn):
        floats = [jnp.asarray(operand.value).astype(jnp.float32) for operand in operands]
        dtypes = {key: None for key in ("preferred_element_type", "out_dtype") if key in eqn.params}
        (exact,) = bind(eqn.replace(params=eqn.params | dtypes), floats)
        masks.append(abs(exact - result.astype(jnp.float32)) > jnp.iinfo(result.dtype).max / 2)
    return functools.reduce(jnp.logical_or, masks) if masks else None
