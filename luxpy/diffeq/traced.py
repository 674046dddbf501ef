"""A field as a traced program.

Tracing a solver and its adjoint takes seconds, and tracing a field takes milliseconds. So `fit` traces only the field
again at each call. The solver's trace is reused if the field's program has not changed.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from luxpy.core.checks import is_concrete
from luxpy.core.fingerprint import WITH_CUSTOM_RULES
from luxpy.core.jaxprs import all_equations, body_of
from luxpy.core.programs import Code, Program, trace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TracedField:
    """A function of `(y, t)`. Every array that it uses is a leaf, so that an adjoint can see it."""

    code: Code = dataclasses.field(metadata={"static": True})
    arrays: list[Any]

    @classmethod
    def of(cls, f: Callable[..., jax.Array], y: jax.Array, t: jax.Array, *, hide_constants: bool) -> "TracedField":
        """Trace `f`. With `hide_constants`, the arrays that cannot be differentiated do not look like floats."""
        program = trace(f, y, t)
        code = dataclasses.replace(
            program.code, key=(program.code.key, _key_of_custom_rules(program, y, t)), eager=None
        )
        return cls(code, [_Bits.of(array) if hide_constants else array for array in program.constants])

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        arrays = [array.restored() if isinstance(array, _Bits) else array for array in self.arrays]
        return Program(self.code, arrays)(y, t)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Bits:
    """A constant array, stored as integers. A backsolve would add every floating array to its adjoint equation."""

    bits: jax.Array
    like: jax.ShapeDtypeStruct = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, array: Any) -> Any:
        if not (is_concrete(array) and jnp.issubdtype(array.dtype, jnp.inexact)):
            return array
        bits = jnp.ravel(array).view(f"uint{jnp.finfo(array.dtype).bits}")
        return cls(bits, jax.ShapeDtypeStruct(array.shape, array.dtype))

    def restored(self) -> jax.Array:
        return self.bits.view(self.like.dtype).reshape(self.like.shape)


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
    hides_more = derived.constants or _custom_rules(derived) - rules
    return object() if hides_more else derived.code.key


def _custom_rules(program: Program) -> set[str]:
    """Return the name and the place in the source of each function with a custom rule."""
    calls = (eqn for eqn in all_equations(program.code.jaxpr) if eqn.primitive.name in WITH_CUSTOM_RULES)
    return {body_of(eqn.params["call_jaxpr"]).debug_info.func_src_info for eqn in calls}
