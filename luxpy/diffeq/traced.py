"""The user's functions as traced programs, which can be compared for equality.

Tracing a solver and its adjoint takes seconds, but tracing a field takes milliseconds. So each call of `solve` traces
only the field again. If the field's jaxpr has not changed, the solver's trace is reused.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from luxpy.backend.fingerprint import WITH_CUSTOM_RULES
from luxpy.backend.jaxprs import all_equations, body_of
from luxpy.backend.leaves import is_concrete, numbers_of
from luxpy.backend.programs import Code, Program, trace
from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import by_jacobian
from luxpy.diffeq.program.block import Block
from luxpy.diffeq.program.landmarks import divisors, signs_of, turns
from luxpy.diffeq.program.noise import magnitudes
from luxpy.diffeq.program.switches import Interpreter, Reading, has_root, mark_switches, mode_size, switches_alone

_FREE = Interpreter(lambda held, own: own)
_HELD = Interpreter(lambda held, own: held)
_PARTLY_HELD = Interpreter(lambda held, own: jnp.where(jnp.isnan(held), own, held), is_probe=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TracedField:
    """A traced function of `(y, t)`.

    Every array that the function closes over is a leaf of this pytree, so a custom derivative rule can differentiate
    with respect to that array.

    Attributes:
        code: The traced operations.
        arrays: The arrays that the function closes over.
        by_reverse_mode: Whether a JVP is computed from the reverse-mode Jacobian, as it must be with a `custom_vjp`.
    """

    code: Code = dataclasses.field(metadata={"static": True})
    arrays: list[Any]
    by_reverse_mode: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, f: Callable[..., jax.Array], y: Any, t: Any) -> "TracedField":
        """Trace `f` for arguments with the shapes and dtypes of `y` and `t`."""
        program = trace(f, y, t)
        return cls(dataclasses.replace(program.code, eager=None), program.constants)

    def with_rules_compared(self) -> "TracedField":
        """Return this function with a key that also tells custom derivative rules apart, which takes another trace."""
        y, t = (var.aval for var in self.code.jaxpr.invars[-2:])
        key = self.code.key, _key_of_custom_rules(Program(self.code, self.arrays), y, t)
        return dataclasses.replace(self, code=dataclasses.replace(self.code, key=key))

    def __call__(self, y: jax.Array, t: jax.Array, mode: jax.Array | None = None) -> jax.Array:
        """Evaluate the function. With a `mode`, its switches are held at those results."""
        if self.by_reverse_mode:
            inputs = dataclasses.replace(self, by_reverse_mode=False), y, t, mode
            return by_jacobian(inputs, f=_call, jacobian=jax.jacrev)[0]
        block = _block_of(self.code)
        if mode is not None and mode.size:
            return _HELD.run(block, [*self.arrays, y, t], mode)[0][0]
        if has_root(block):
            return _FREE.run(block, [*self.arrays, y, t], jnp.zeros(self.mode_size, y.dtype))[0][0]
        return Program(self.code, self.arrays)(y, t)

    def read_switches(self, y: jax.Array, t: jax.Array, mode: jax.Array) -> Reading:
        """Read the switches, while each is held at its entry of `mode`. An entry that is NaN holds nothing."""
        return _PARTLY_HELD.run(switches_alone(_block_of(self.code)), [*self.arrays, y, t], mode)[1]

    def probe(self, y: jax.Array, t: jax.Array) -> jax.Array:
        """Evaluate the function in a way that forward mode can differentiate, whatever the function holds."""
        free = jnp.full(self.mode_size, jnp.nan, y.dtype)
        return _PARTLY_HELD.run(_block_of(self.code), [*self.arrays, y, t], free)[0][0]

    def signs_of_turns(self, y: jax.Array, t: jax.Array, *, is_event: bool = False) -> jax.Array:
        """Return the signs of the turns that lead to an event function's value, or else to a field's switches."""
        block = _block_of(self.code) if is_event else switches_alone(_block_of(self.code))
        return signs_of(turns(block, [*self.arrays, y, t], has_comparisons=is_event))

    def signs_of_divisors(self, y: jax.Array, t: jax.Array) -> jax.Array:
        """Return the signs of the divisors whose poles no step may cross."""
        return signs_of(divisors(_block_of(self.code), [*self.arrays, y, t]))

    def rounding_errors(self, y: jax.Array, t: jax.Array) -> jax.Array:
        """Return the typical rounding error of each entry of the result."""
        (magnitude,) = magnitudes(_block_of(self.code), [*self.arrays, y, t])
        return jnp.finfo(y.dtype).eps * jnp.where(jnp.isfinite(magnitude), magnitude, 0)

    @property
    def mode_size(self) -> int:
        """The number of entries of the mode, which is 0 for a function without switches."""
        return mode_size(_block_of(self.code))

    @property
    def reads_time(self) -> bool:
        """Whether the result depends on `t`, which is so if `t` is still used after dead code is removed."""
        return Program(self.code, self.arrays).reads()[-1]

    @property
    def has_custom_vjp(self) -> bool:
        """Whether the function calls a `jax.custom_vjp`, which forward mode cannot differentiate."""
        return any(eqn.primitive.name == "custom_vjp_call" for eqn in all_equations(self.code.jaxpr))


def _call(inputs: Tree) -> tuple[jax.Array, None]:
    field, *arguments = inputs
    return field(*arguments), None


@functools.lru_cache(maxsize=32)
def _block_of(code: Code) -> Block:
    block = Block.of(code.jaxpr)
    block.inputs[-2].reads_state = True
    mark_switches(block, [False] * (len(block.inputs) - 2) + [True, True])
    return block


def with_forward_mode(tree: Tree) -> Tree:
    """Change each `TracedField` in a pytree that contains a `custom_vjp`, so that forward mode can differentiate it."""

    def change(node: Any) -> Any:
        has_vjp = isinstance(node, TracedField) and node.has_custom_vjp
        return dataclasses.replace(node, by_reverse_mode=True) if has_vjp else node

    return jax.tree.map(change, tree, is_leaf=lambda node: isinstance(node, TracedField))


def _key_of_custom_rules(program: Program, y: Any, t: Any) -> Any:
    """Return a key that is equal for two fields only if their `custom_jvp` and `custom_vjp` rules are equal.

    The rules do not appear in the field's own jaxpr, but they do appear in the jaxpr of its gradient. If even that
    jaxpr may hide a difference, the key is a new object that equals no other key, so no trace is reused.
    """
    rules = _custom_rules(program)
    if not rules:
        return None

    def gradient(program: Program, y: jax.Array, t: jax.Array) -> Any:
        floats, rest = eqx.partition((program, y, t), eqx.is_inexact_array)
        rate, pull_back = jax.vjp(lambda floats: Program.__call__(*eqx.combine(floats, rest)), floats)
        return jax.tree.leaves(pull_back(rate))

    try:
        gradient_program = trace(gradient, program, y, t)
    except Exception:  # a field need not have a gradient
        return object()
    further_rules = _custom_rules(gradient_program) - rules
    if further_rules or not all(map(is_concrete, gradient_program.constants)):
        return object()
    # The arrays that a rule closes over become constants of the compiled code, so their values are part of the key.
    return gradient_program.code.key, tuple(map(_digest, gradient_program.constants))


def _digest(array: Any) -> bytes:
    with jax.ensure_compile_time_eval():
        return hashlib.sha256(numbers_of(array).tobytes()).digest()


def _custom_rules(program: Program) -> set[str]:
    """Return the name and the source location of each function in the program that has a custom derivative rule."""
    calls = (eqn for eqn in all_equations(program.code.jaxpr) if eqn.primitive.name in WITH_CUSTOM_RULES)
    return {body_of(eqn.params["call_jaxpr"]).debug_info.func_src_info for eqn in calls}
