"""The size of the rounding errors in a vector field's result.

A rate such as `a * u - b * u` is only as accurate as its largest term, however small the difference is. So each value
gets a *magnitude*: the size of the largest number whose rounding error reaches it. This is a running error analysis
(Higham, Accuracy and Stability of Numerical Algorithms, section 3.3), for the typical error instead of a bound.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.backend.jaxprs import bind
from luxpy.diffeq.program.block import Block, Operation, Value, has_forward_mode


def magnitudes(block: Block, inputs: Sequence[Any]) -> list[jax.Array]:
    """Return the magnitude of each output of a block. Only a value that varies counts, since no other is noisy."""
    arrays: dict[Value, Any] = dict(zip(block.inputs, inputs, strict=True))
    sizes = {value: abs(arrays[value]) for value in block.inputs if value.varies}
    for operation in block.operations:
        given = [arrays.get(value, value.constant) for value in operation.inputs]
        with operation.eqn.ctx.manager:
            arrays.update(zip(operation.outputs, bind(operation.eqn, given), strict=True))
            varying = [value for value in operation.outputs if value.varies]
            sizes.update({value: abs(arrays[value]) for value in varying})
            if not varying or not has_forward_mode(operation):
                continue
            for position, source in enumerate(operation.inputs):
                if source in sizes:
                    passed_on = _passed_on(operation, given, position, sizes[source])
                    for value in varying:
                        sizes[value] = jnp.fmax(sizes[value], abs(passed_on[operation.outputs.index(value)]))
    return [sizes.get(value, jnp.zeros(value.aval.shape, value.aval.dtype)) for value in block.outputs]


def _passed_on(operation: Operation, inputs: list[Any], position: int, size: jax.Array) -> Sequence[Any]:
    """Return how much an operation's outputs change if one of its inputs changes by `size`."""
    if operation.name == "dot_general":
        # The errors of a sum of n products have random signs, so they add up to about sqrt(n) times one of them.
        (contracted, _), _ = operation.eqn.params["dimension_numbers"]
        count = math.prod(operation.inputs[0].aval.shape[axis] for axis in contracted)
        size = size / math.sqrt(max(count, 1))
        inputs = [jnp.abs(x).astype(jnp.result_type(x)) for x in inputs]

    def of_one_input(x: jax.Array) -> Sequence[Any]:
        return bind(operation.eqn, [*inputs[:position], x, *inputs[position + 1 :]])

    x = jnp.asarray(inputs[position])
    return jax.jvp(of_one_input, (x,), (size.astype(x.dtype),))[1]
