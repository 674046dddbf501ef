"""A scan over time that suits the platform it is compiled for.

On a GPU the host launches each pass of a loop, and one time step of a cell is too little work for a launch. So several
steps go into one pass, which XLA makes one CUDA graph. On a CPU that would only take longer to compile.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from luxpy.backend.jaxprs import all_equations, body_of, has_loop
from luxpy.core.trees import Tree

Step: TypeAlias = Callable[[Tree, Tree], tuple[Tree, Tree]]

_STEPS_A_PASS = 5, 4, 6  # ten would halve the launches again, for 2.5 times the compile time of one
_MOST_OPERATIONS = 400  # an LSTM's step has about 50. A much larger one hides its launch, and is slow to compile


def scan_in_time(step: Step, carry: Tree, inputs: Tree, *, reverse: bool) -> tuple[Tree, Tree]:
    """Return `jax.lax.scan(step, carry, inputs, reverse=reverse)`."""
    step = jax.jit(step)  # both platforms then share one trace of it, and of its derivatives
    traced = body_of(step.trace(carry, jax.tree.map(lambda array: array[0], inputs)).jaxpr)
    scan = plain = functools.partial(jax.lax.scan, step, reverse=reverse)
    length = jax.tree.leaves(inputs)[0].shape[0]  # in an export, this may be a symbol
    if isinstance(length, int) and not has_loop(traced) and len(list(all_equations(traced))) <= _MOST_OPERATIONS:
        unrolled = functools.partial(_unrolled, plain, length, reverse)
        scan = functools.partial(jax.lax.platform_dependent, cuda=unrolled, rocm=unrolled, default=plain)
    last, outputs = scan(carry, inputs)

    # What the step leaves alone comes back as the very same object. That is how a state is known to be unchanged.
    leaves = zip(jax.tree.leaves(carry), jax.tree.leaves(last), traced.invars, traced.outvars, strict=False)
    kept = [first if given is returned else new for first, new, given, returned in leaves]
    return jax.tree.unflatten(jax.tree.structure(last), kept), outputs


def _unrolled(
    scan: Callable[..., tuple[Tree, Tree]], length: int, reverse: bool, carry: Tree, inputs: Tree
) -> tuple[Tree, Tree]:
    unroll = min(_STEPS_A_PASS, key=lambda steps: length % steps)
    rest = length % unroll
    if rest in (0, length):
        return scan(carry, inputs, unroll=unroll)
    # The steps that are left over get a scan of their own. Within one scan, JAX would join what the two parts keep for
    # the backward pass, and so need that memory twice.
    order = -1 if reverse else 1
    outputs = []
    for part in (slice(None, rest), slice(rest, None))[::order]:
        carry, output = scan(carry, jax.tree.map(lambda array, part=part: array[part], inputs), unroll=unroll)
        outputs.append(output)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs[::order])
