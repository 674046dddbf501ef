"""The proof that a field is continuous across a comparison or a `sign`, as it is in `leaky_relu`.

The program is evaluated symbolically at the threshold, once for each side of it. Numbers are folded, and any other
result is a term: the name of its operation with the terms of its inputs. The field is continuous if both sides give the
same terms before any operation combines different entries.
"""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete, is_key
from luxpy.diffeq.program.block import Block, Operation, Value

# For each comparison, the sign of `first - second` at which it is true.
COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1, "lt_to": -1, "le_to": -1}

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "gt", "ge", "lt", "le", "eq", "ne")},
    **{name: getattr(np, name) for name in ("abs", "sqrt", "square", "exp", "expm1", "log", "log1p", "tanh", "sin")},
    "div": np.divide,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "sign": np.sign,
    "and": np.minimum,
    "or": np.maximum,
    "not": lambda a: 1 - a,
}


def is_continuous(block: Block, switch: Operation) -> bool:
    """Tell whether it is proven that the outputs of a block do not jump where a comparison or a `sign` changes."""
    terms = _Terms()
    plain = terms.of_all(block)
    operand = plain[switch.inputs[0]]
    threshold = plain[switch.inputs[1]] if len(switch.inputs) > 1 else 0.0
    if isinstance(operand, float):
        operand, threshold = threshold, operand

    def at_threshold(value: Value) -> Hashable:
        return threshold if plain[value] == operand else plain[value]

    below: dict[Value, Hashable] = {value: at_threshold(value) for value in plain}
    above = dict(below)
    for operation in block.operations:
        if not _is_elementwise(operation):
            if any(below[value] != above[value] for value in operation.inputs):
                return False
            continue
        (output,) = operation.outputs
        if plain[output] == operand:
            continue
        compared = [plain[value] for value in operation.inputs] + [0.0] * (operation.name == "sign")
        is_this_switch = operation.name in (*COMPARISONS, "sign") and set(compared) == {operand, threshold}
        for side, found in (-1, below), (1, above):
            if is_this_switch:
                sign = side if compared[0] == operand else -side
                found[output] = float(sign if operation.name == "sign" else sign == COMPARISONS[operation.name])
            else:
                found[output] = terms.of(operation, [found[value] for value in operation.inputs], side)
    return all(below[value] == above[value] for value in block.outputs)


def _is_elementwise(operation: Operation) -> bool:
    """Tell whether each entry of the result depends on the same entry of the inputs, or on a single number."""
    name = operation.name
    if name == "broadcast_in_dim":
        return math.prod(operation.inputs[0].aval.shape) == 1
    is_integer = any(jnp.issubdtype(value.aval.dtype, jnp.integer) for value in operation.outputs)
    return not is_integer and name in (*_ELEMENTWISE, "integer_pow", "select_n", "convert_element_type")


class _Terms:
    """Makes terms. A number is a float, and any other term is a text that is equal only for equal values."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._steady: set[Hashable] = set()  # the terms that depend on no varying input

    def _named(self, *parts: Hashable) -> str:
        return self._names.setdefault(parts, f"term {len(self._names)}")

    def of_all(self, block: Block) -> dict[Value, Hashable]:
        """Return the term of each value of a block. Two values that are computed in the same way get the same term."""
        terms: dict[Value, Hashable] = {}

        def term(value: Value) -> Hashable:
            if value not in terms:
                constant = value.constant
                is_number = constant is not None and is_concrete(constant) and not is_key(constant)
                is_number = is_number and np.size(constant) == 1 and np.isrealobj(constant)
                terms[value] = float(np.asarray(constant).item()) if is_number else self._named(value)
            return terms[value]

        steady = {value for value in block.inputs if not value.varies}
        for operation in block.operations:
            inputs = list(map(term, operation.inputs))
            for position, output in enumerate(operation.outputs):
                if _is_elementwise(operation):
                    terms[output] = self.of(operation, inputs, 0)
                elif operation.name in ("slice", "squeeze", "reshape", "broadcast_in_dim", "dynamic_slice", "unstack"):
                    terms[output] = self._named(operation.name, repr(operation.eqn.params), position, *inputs)
                else:
                    term(output)
            if steady.issuperset(value for value in operation.inputs if value.constant is None):
                steady.update(operation.outputs)
        for output in block.outputs:
            term(output)
        self._steady = {terms[value] for value in terms if value in steady or value.constant is not None}
        return terms

    def of(self, operation: Operation, inputs: list[Any], side: int) -> Hashable:
        """Return the term of an elementwise operation's result, on one side of a threshold."""
        name, first = operation.name, inputs[0]
        is_to_boolean = operation.outputs[0].aval.dtype == bool
        if name == "broadcast_in_dim" or (name == "convert_element_type" and not is_to_boolean):
            return first
        if name == "select_n" and isinstance(first, float):
            return inputs[1 + int(first)]
        # Another test that ties at the threshold may have a different result on each side.
        is_tie = (is_to_boolean and len(inputs) == 2 and first == inputs[1]) or (name == "sign" and first == 0)
        if is_tie and name not in ("and", "or"):
            return self._named(operation, side)
        if all(isinstance(term, float) for term in inputs) and name in (*_ELEMENTWISE, "integer_pow"):
            with np.errstate(all="ignore"):
                exponent = operation.eqn.params.get("y", 1)
                number = np.power(first, exponent) if name == "integer_pow" else _ELEMENTWISE[name](*inputs)
            if not np.isnan(number):
                return float(number)
        # A factor that varies may be infinite at the threshold, and a divisor that varies may be zero there.
        is_regular = all(term in self._steady or (isinstance(term, float) and math.isfinite(term)) for term in inputs)
        if is_regular and ((name == "mul" and 0 in inputs) or (name == "div" and first == 0 and inputs[1] != 0)):
            return 0.0
        if name == "sub" and first == inputs[1]:
            return 0.0
        if name in ("add", "mul") and (name == "mul") in inputs:  # adding 0, or multiplying by 1
            return inputs[1] if first == (name == "mul") else first
        if name == "sub" and inputs[1] == 0:
            return first
        return self._named(name, operation.eqn.params.get("y"), *inputs)
