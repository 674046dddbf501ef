"""A scan over time that is unrolled for a GPU, and not for a CPU.

On a GPU, the host launches each iteration of a loop, and one time step of a cell is little work compared with a launch.
So each iteration makes several time steps, which XLA records as one CUDA graph. On a CPU, unrolling would only lengthen
the compilation.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from luxpy.backend.jaxprs import all_equations, body_of, has_loop
from luxpy.core.trees import Tree

Step: TypeAlias = Callable[[Tree, Tree], tuple[Tree, Tree]]

# The numbers of time steps per iteration to choose from, in order of preference. Ten steps would halve the launches
# again, but take 2.5 times as long to compile as a loop that is not unrolled.
_STEPS_A_PASS = 5, 4, 6

# A step with more operations is not unrolled: its launch matters little, and it is slow to compile. An LSTM's step has
# about 50 operations.
_MOST_OPERATIONS = 400


def scan_in_time(step: Step, carry: Tree, inputs: Tree, *, reverse: bool) -> tuple[Tree, Tree]:
    """Return `jax.lax.scan(step, carry, inputs, reverse=reverse)`."""
    step = jax.jit(step)  # all platforms then share one trace of the step and of its derivatives
    first_input = jax.tree.map(lambda array: array[0], inputs)
    jaxpr = body_of(step.trace(carry, first_input).jaxpr)
    plain = functools.partial(jax.lax.scan, step, reverse=reverse)
    length = jax.tree.leaves(inputs)[0].shape[0]  # during an export, this may be a symbol
    if isinstance(length, int) and not has_loop(jaxpr) and len(list(all_equations(jaxpr))) <= _MOST_OPERATIONS:
        unrolled = functools.partial(_unrolled, plain, length, reverse)
        last, outputs = jax.lax.platform_dependent(carry, inputs, cuda=unrolled, rocm=unrolled, default=plain)
    else:
        last, outputs = plain(carry, inputs)

    # A leaf of the carry that the step passes through is returned as the original object, because callers detect an
    # unchanged state by identity. The jaxpr's inputs and outputs both start with the leaves of the carry.
    leaves = zip(jax.tree.leaves(carry), jax.tree.leaves(last), jaxpr.invars, jaxpr.outvars, strict=False)
    new_leaves = [old if invar is outvar else new for old, new, invar, outvar in leaves]
    return jax.tree.unflatten(jax.tree.structure(last), new_leaves), outputs


def _unrolled(
    scan: Callable[..., tuple[Tree, Tree]], length: int, reverse: bool, carry: Tree, inputs: Tree
) -> tuple[Tree, Tree]:
    """Run `scan` unrolled, with the number of steps per iteration that leaves the smallest remainder."""
    unroll = min(_STEPS_A_PASS, key=lambda steps: length % steps)
    rest = length % unroll
    if rest in (0, length):
        return scan(carry, inputs, unroll=unroll)

    # The remaining steps get a separate scan. In a single scan, JAX would concatenate the residuals of the unrolled
    # steps and the remaining steps, which needs their memory twice.
    order = -1 if reverse else 1
    parts = [slice(None, rest), slice(rest, None)]
    outputs = []
    for part in parts[::order]:
        part_inputs = jax.tree.map(lambda array, part=part: array[part], inputs)
        carry, output = scan(carry, part_inputs, unroll=unroll)
        outputs.append(output)
    return carry, jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *outputs[::order])
