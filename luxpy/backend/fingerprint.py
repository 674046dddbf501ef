"""Fingerprints, which tell whether two jaxprs compute the same function.

The printed form of a jaxpr is not enough, because it leaves out callbacks and the constants of nested jaxprs. A
fingerprint records every equation, with its parameters and constants.
"""

import dataclasses
import functools
import hashlib
import types
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from luxpy.backend.equality import Same, key_of
from luxpy.backend.jaxprs import body_of
from luxpy.backend.leaves import is_key

# These primitives hold their derivative rules as Python functions. Evaluating the jaxpr never calls the rules, so a
# fingerprint leaves them out.
WITH_CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """A hashable summary of a jaxpr. Jaxprs with equal fingerprints give the same results for the same inputs.

    Attributes:
        operations: A description of each distinct jaxpr, nested jaxprs included, with digests of its constants.
        objects: The equation parameters that only Python can compare, such as callbacks, each with the name of its
            primitive. An object that does not define `==` differs from every other object.
    """

    operations: tuple[Any, ...]
    objects: tuple[Any, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.operations, self.objects))

    def __hash__(self) -> int:
        return self._hash


def fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """Return the fingerprint of a jaxpr. The fingerprint holds digests in place of arrays."""
    walk = _Walk()
    walk.program(jaxpr)
    return Fingerprint(tuple(walk.numbers), tuple(walk.objects))


class _Walk:
    """A traversal that numbers the distinct jaxprs, so that a jaxpr which is called many times is described once."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}
        self.objects: list[Any] = []
        self._met: dict[int, int] = {}

    def program(self, program: Any) -> int:
        """Return the number of a jaxpr. Jaxprs with equal descriptions get the same number."""
        if id(program) not in self._met:
            description = self._written_out(program)
            self._met[id(program)] = self.numbers.setdefault(description, len(self.numbers))
        return self._met[id(program)]

    def _written_out(self, program: Any) -> tuple[Any, ...]:
        """Describe a jaxpr as nested tuples. Variables are numbered in the order of their definition."""
        jaxpr = body_of(program)
        places: dict[Any, int] = {}

        def define(variables: list[Any]) -> tuple[Any, ...]:
            for variable in variables:
                places[variable] = len(places)
            return tuple(variable.aval for variable in variables)

        def read(atoms: list[Any]) -> tuple[Any, ...]:
            return tuple(
                (atom.aval, _digest(atom.val)) if isinstance(atom, Literal) else places[atom] for atom in atoms
            )

        constants = tuple(self._setting(value) for value in getattr(program, "consts", ()))
        inputs = define([*jaxpr.constvars, *jaxpr.invars])
        equations = tuple(
            (eqn.primitive, self._settings(eqn), eqn.ctx, read(eqn.invars), define(eqn.outvars)) for eqn in jaxpr.eqns
        )
        return constants, inputs, equations, read(jaxpr.outvars)

    def _settings(self, eqn: JaxprEqn) -> Any:
        """Describe the parameters of an equation."""
        if eqn.primitive.name in WITH_CUSTOM_RULES:
            return self.program(eqn.params["call_jaxpr"]), eqn.params["num_consts"]
        return tuple((name, self._setting(value, eqn.primitive.name)) for name, value in sorted(eqn.params.items()))

    def _setting(self, value: Any, primitive: str = "") -> Any:
        """Describe one parameter or constant. An opaque object goes into `objects`, and `object` marks its position."""
        if value is None or isinstance(value, int | str | np.dtype):
            return value
        if isinstance(value, tuple | list):
            return tuple(self._setting(entry, primitive) for entry in value)
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return Jaxpr, self.program(value)
        if isinstance(value, jax.core.Tracer):
            self.objects.append((primitive, Same(value)))
        elif isinstance(value, float | complex | np.generic | np.ndarray | jax.Array):
            return _digest(value)
        else:
            self.objects.append((primitive, _callback_key(value) or key_of(value)))
        return object


def _callback_key(value: Any) -> Any:
    """Return a key for a callback that closes over nothing, or else None. Each trace may remake such a function."""
    function = getattr(value, "callback_func", None)
    if not isinstance(function, types.FunctionType):
        return None
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return None
    return Same(function.__code__), Same(function.__globals__), value.in_tree


def _digest(value: Any) -> tuple[Any, ...]:
    """Return an array's dtype, shape and hash. Hashing its bits tells 0.0 from -0.0, and lets NaN equal NaN."""
    if is_key(value):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
