"""A field as a traced program.

Tracing a solver and its adjoint takes seconds, and tracing a field takes milliseconds. So `fit` traces only the field
again at each call. The solver's trace is reused if the field's program has not changed.
"""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.interpreters.partial_eval import dce_jaxpr

from luxpy.backend.fingerprint import WITH_CUSTOM_RULES
from luxpy.backend.jaxprs import all_equations, body_of
from luxpy.backend.leaves import is_concrete, numbers_of
from luxpy.backend.programs import Code, Program, trace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TracedField:
    """A function of `(y, t)`. Every array that it uses is a leaf, so that an adjoint can see it."""

    code: Code = dataclasses.field(metadata={"static": True})
    arrays: list[Any]

    @classmethod
    def of(cls, f: Callable[..., jax.Array], y: jax.Array, t: jax.Array) -> "TracedField":
        """Trace `f`."""
        program = trace(f, y, t)
        key = program.code.key, _key_of_custom_rules(program, y, t)
        return cls(dataclasses.replace(program.code, key=key, eager=None), program.constants)

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return Program(self.code, self.arrays)(y, t)

    @property
    def reads_time(self) -> bool:
        """Whether the result depends on `t`. Passing it on to a function that ignores it does not count."""
        _, is_used = dce_jaxpr(self.code.jaxpr, [True])
        return is_used[-1]

    @property
    def has_custom_vjp(self) -> bool:
        """Whether it holds a `jax.custom_vjp`, on which forward mode fails."""
        return any(eqn.primitive.name == "custom_vjp_call" for eqn in all_equations(self.code.jaxpr))


def _key_of_custom_rules(program: Program, y: jax.Array, t: jax.Array) -> Any:
    """Return what compares the field's `custom_jvp` and `custom_vjp` rules, which its own program does not show.

    They show in the program of its gradient. Where that may not be all, the key is new, so nothing is reused.
    """
    if not (rules := _custom_rules(program)):
        return None

    def gradient(program: Program, y: jax.Array, t: jax.Array) -> Any:
        floats, rest = eqx.partition((program, y, t), eqx.is_inexact_array)
        rate, pull_back = jax.vjp(lambda floats: Program.__call__(*eqx.combine(floats, rest)), floats)
        return jax.tree.leaves(pull_back(rate))

    try:
        derived = trace(gradient, program, y, t)
    except Exception:  # a field need not have a gradient
        return object()
    if _custom_rules(derived) - rules or not all(map(is_concrete, derived.constants)):
        return object()
    # The arrays that a rule closes over become part of the compiled code, so their values count.
    return derived.code.key, tuple(map(_digest, derived.constants))


def _digest(array: Any) -> bytes:
    with jax.ensure_compile_time_eval():
        return hashlib.sha256(numbers_of(array).tobytes()).digest()


def _custom_rules(program: Program) -> set[str]:
    """Return the name and the place in the source of each function with a custom rule."""
    calls = (eqn for eqn in all_equations(program.code.jaxpr) if eqn.primitive.name in WITH_CUSTOM_RULES)
    return {body_of(eqn.params["call_jaxpr"]).debug_info.func_src_info for eqn in calls}
