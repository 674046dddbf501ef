"""Refusing integer data whose arithmetic can overflow. NumPy would compute `x**3` in 64 bits, and JAX may have 32.

The smallest and the largest value of each integer array are followed through the traced program. A result of any
operation that is not listed here is not followed.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from luxpy.backend.jaxprs import body_of, shape_of
from luxpy.backend.programs import Program
from luxpy.core.errors import DTypeError
from luxpy.core.trees import Tree

_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "max": max,
    "min": min,
    "square": lambda x: x * x,
}
# These only select from their first input, or rearrange it.
_SELECTIONS = {
    *("broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "gather", "reduce_max", "reduce_min"),
    *("reshape", "rev", "slice", "sort", "split", "squeeze", "transpose", "unstack"),
}


class _Range(NamedTuple):
    low: int
    high: int
    is_from_data: bool


def refuse_overflow(name: str, program: Program, batch: Tree) -> None:
    """Raise if an integer that `program(vector, batch)` computes from the batch of the term `name` may overflow."""
    data = [_range_of(leaf, is_data=True) for leaf in jax.tree.leaves(batch)]
    if any(data):
        constants = [_range_of(constant, is_data=False) for constant in program.constants]
        _follow(name, program.code.jaxpr, [*constants, None, *data])


def _is_integer(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.integer)


def _range_of(array: Any, *, is_data: bool) -> _Range | None:
    if isinstance(array, jax.Ref) or not (_is_integer(array) and np.size(array)):
        return None
    return _Range(int(np.asarray(array).min()), int(np.asarray(array).max()), is_data)


def _follow(name: str, program: Any, inputs: Sequence[_Range | None]) -> list[_Range | None]:
    """Return the ranges of a jaxpr's outputs. `inputs` ends with the ranges of its inputs."""
    jaxpr = body_of(program)
    ranges = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))

    def read(atom: Any) -> _Range | None:
        return _range_of(np.asarray(atom.val), is_data=False) if isinstance(atom, Literal) else ranges.get(atom)

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if not any(operands):
            continue
        bodies = [eqn.params[key] for key in ("jaxpr", "call_jaxpr", "body_jaxpr") if key in eqn.params]
        for body in (*bodies, *eqn.params.get("branches", ())):
            results = _follow(name, body, operands)
            if eqn.primitive.name == "jit":
                ranges.update(zip(eqn.outvars, results, strict=True))
        if eqn.outvars and _is_integer(eqn.outvars[0].aval) and (values := _extremes(eqn, operands)):
            result = _Range(min(values), max(values), any(each.is_from_data for each in operands if each))
            ranges.update(dict.fromkeys(eqn.outvars, _checked(name, eqn, result)))
    return list(map(read, jaxpr.outvars))


def _extremes(eqn: JaxprEqn, operands: list[_Range | None]) -> list[int]:
    """Return values among which are the smallest and the largest result of an operation, or none if it is unknown."""
    kind = eqn.primitive.name
    # Zero is an extreme of an even power, so it is listed if it lies within the range.
    ends = [[] if each is None else [each.low, each.high, min(max(0, each.low), each.high)] for each in operands]
    if kind in _SELECTIONS:
        return ends[0]
    if kind in ("concatenate", "stack", "select_n"):
        return list(itertools.chain(*ends))
    if kind in _ARITHMETIC:
        return list(itertools.starmap(_ARITHMETIC[kind], itertools.product(*ends)))
    if kind == "integer_pow":
        return [end ** eqn.params["y"] for end in ends[0]]

    shape = shape_of(eqn.invars[0])
    if kind == "reduce_sum":
        return [end * math.prod(shape[axis] for axis in eqn.params["axes"]) for end in ends[0]]
    if kind == "cumsum":
        return [end * count for end in ends[0] for count in (1, shape[eqn.params["axis"]])]
    if kind == "dot_general":
        (axes, _), _ = eqn.params["dimension_numbers"]
        return [left * right * math.prod(shape[axis] for axis in axes) for left, right in itertools.product(*ends)]
    return []


def _checked(name: str, eqn: JaxprEqn, result: _Range) -> _Range | None:
    dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    limits = jnp.iinfo(dtype)
    if limits.min <= result.low and result.high <= limits.max:
        return result
    if not result.is_from_data or eqn.primitive.name in _SELECTIONS:  # JAX itself casts indices to unsigned types
        return None
    raise DTypeError(
        f"expects arithmetic that cannot overflow, but the function of {name} computes integers from {result.low} to "
        f"{result.high} from its data, in {dtype}. Convert the data to floating point, as in `x.astype(float)`."
    )
