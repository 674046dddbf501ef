"""The user's functions as traced programs, which can be compared for equality.

Tracing a solver and its adjoint takes seconds, but tracing a field takes milliseconds. So each call of `fit` traces
only the field again. If the field's jaxpr has not changed, the solver's trace is reused.
"""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from luxpy.backend.fingerprint import WITH_CUSTOM_RULES
from luxpy.backend.jaxprs import all_equations, body_of
from luxpy.backend.leaves import is_concrete, numbers_of
from luxpy.backend.programs import Code, Program, trace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TracedField:
    """A traced function of `(y, t)`.

    Every array that the function closes over is a leaf of this pytree, so a custom derivative rule can differentiate
    with respect to that array.
    """

    code: Code = dataclasses.field(metadata={"static": True})
    arrays: list[Any]

    @classmethod
    def of(cls, f: Callable[..., jax.Array], y: jax.Array, t: jax.Array) -> "TracedField":
        """Trace `f` for arguments with the shapes and dtypes of `y` and `t`."""
        program = trace(f, y, t)
        key = program.code.key, _key_of_custom_rules(program, y, t)
        return cls(dataclasses.replace(program.code, key=key, eager=None), program.constants)

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return Program(self.code, self.arrays)(y, t)

    @property
    def reads_time(self) -> bool:
        """Whether the result depends on `t`, which is so if `t` is still used after dead code is removed."""
        return Program(self.code, self.arrays).reads()[-1]

    @property
    def has_custom_vjp(self) -> bool:
        """Whether the function calls a `jax.custom_vjp`, which forward mode cannot differentiate."""
        return any(eqn.primitive.name == "custom_vjp_call" for eqn in all_equations(self.code.jaxpr))


def _key_of_custom_rules(program: Program, y: jax.Array, t: jax.Array) -> Any:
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
