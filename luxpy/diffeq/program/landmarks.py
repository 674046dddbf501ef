"""Values of a program whose change of sign warns of something that the ends of a step do not show.

A *turn* is the argument of an `abs` or a square, or the difference under a `max`, a `min` or a comparison. A margin
that is flat elsewhere has its peak or its kink where a turn is zero, as `exp(-(t - 7)**2) - 0.5` has at 7.

A *pole* is a zero of a divisor such as `K + u`. With a small `K`, the rate `u / (K + u)` is nearly 1 on both sides of
the pole, so a step across it would seem accurate.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.diffeq.program.block import Block, Operation, Value, needed_for
from luxpy.diffeq.program.continuity import COMPARISONS
from luxpy.diffeq.program.switches import Interpreter, mode_size

_POLYNOMIAL = {
    *("add", "sub", "mul", "div", "neg", "integer_pow", "square", "reduce_sum", "convert_element_type"),
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "reshape", "slice", "split", "squeeze", "unstack"),
}
_PROBE = Interpreter(lambda held, own: own, is_probe=True)


def turns(block: Block, inputs: Sequence[Any], *, has_comparisons: bool) -> list[jax.Array]:
    """Return the turns of a block. Its comparisons count only with `has_comparisons`."""
    found = []
    for operation in block.operations:
        is_turn = _is_even(operation) or operation.name in ("max", "min", *(COMPARISONS if has_comparisons else ()))
        if is_turn and operation.is_real_and_varies:
            found.append(list(dict.fromkeys(operation.inputs)))
    arrays = iter(_evaluated(block, [value for operands in found for value in operands], inputs))
    return [next(arrays) if len(operands) == 1 else next(arrays) - next(arrays) for operands in found]


def _is_even(operation: Operation) -> bool:
    if operation.name == "integer_pow":
        return operation.eqn.params["y"] % 2 == 0
    return operation.name in ("abs", "square", "cosh") or (operation.name == "mul" and len(set(operation.inputs)) == 1)


def divisors(block: Block, inputs: Sequence[Any]) -> list[jax.Array]:
    """Return the divisors of a block that are sums of products of the state's entries, and of the parameters."""
    is_polynomial = dict.fromkeys(block.inputs, True)
    sums: set[Value] = set()
    found = []
    for operation in block.operations:
        passes_on = operation.name in _POLYNOMIAL and all(
            is_polynomial.get(x) or not x.varies for x in operation.inputs
        )
        is_polynomial.update(dict.fromkeys(operation.outputs, passes_on))
        if passes_on and (operation.name in ("add", "sub") or not sums.isdisjoint(operation.inputs)):
            sums.update(value for value in operation.outputs if value.varies and value.reads_state)
        if operation.name == "div" and operation.is_real_and_varies and operation.inputs[1] in sums:
            found.append(operation.inputs[1])
    return _evaluated(block, found, inputs)


def _evaluated(block: Block, values: list[Value], inputs: Sequence[Any]) -> list[Any]:
    if not values:
        return []
    part = Block(block.inputs, needed_for(block.operations, values, []), values)
    return _PROBE.run(part, inputs, jnp.zeros(mode_size(part), inputs[-1].dtype))[0]


def signs_of(arrays: Sequence[jax.Array]) -> jax.Array:
    """Return for every entry of the arrays whether it is positive, in one vector."""
    return jnp.concatenate([jnp.zeros(0, bool), *(jnp.ravel(array > 0) for array in arrays)])
