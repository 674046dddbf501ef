"""Telling whether two traced programs compute the same thing.

A printed program cannot tell, since it leaves out the constants of nested programs, and the callbacks.
So the program is walked, and every operation, setting and constant in it is compared.
"""

import dataclasses
import functools
import hashlib
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from luxpy.backend.equality import Same, key_of
from luxpy.backend.jaxprs import body_of
from luxpy.backend.leaves import is_key

# These hold their rules of differentiation as Python functions. Running the program never calls those.
WITH_CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Equal only for programs that give the same results from the same inputs.

    Attributes:
        operations: Each distinct program or nested program, written out with its numbers.
        objects: The settings that only Python can compare, such as a callback. An object that does not define its
            equality counts as different from any other.
    """

    operations: tuple[Any, ...]
    objects: tuple[Any, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.operations, self.objects))

    def __hash__(self) -> int:
        return self._hash


def fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """Return a program's fingerprint. It holds no array."""
    walk = _Walk()
    walk.program(jaxpr)
    return Fingerprint(tuple(walk.numbers), tuple(walk.objects))


class _Walk:
    """Numbers the distinct programs that it meets, so that one which is called many times is written out once."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}
        self.objects: list[Any] = []
        self._met: dict[int, int] = {}

    def program(self, program: Any) -> int:
        if id(program) not in self._met:
            self._met[id(program)] = self.numbers.setdefault(self._written_out(program), len(self.numbers))
        return self._met[id(program)]

    def _written_out(self, program: Any) -> tuple[Any, ...]:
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

        constants = tuple(map(self._setting, getattr(program, "consts", ())))
        inputs = define([*jaxpr.constvars, *jaxpr.invars])
        equations = tuple(
            (eqn.primitive, self._settings(eqn), eqn.ctx, read(eqn.invars), define(eqn.outvars)) for eqn in jaxpr.eqns
        )
        return constants, inputs, equations, read(jaxpr.outvars)

    def _settings(self, eqn: JaxprEqn) -> Any:
        if eqn.primitive.name in WITH_CUSTOM_RULES:
            return self.program(eqn.params["call_jaxpr"]), eqn.params["num_consts"]
        return tuple((name, self._setting(value)) for name, value in sorted(eqn.params.items()))

    def _setting(self, value: Any) -> Any:
        if value is None or isinstance(value, int | str | np.dtype):
            return value
        if isinstance(value, tuple | list):
            return tuple(map(self._setting, value))
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return Jaxpr, self.program(value)
        if isinstance(value, jax.core.Tracer):
            self.objects.append(Same(value))
        elif isinstance(value, float | complex | np.generic | np.ndarray | jax.Array):
            return _digest(value)
        else:
            self.objects.append(key_of(value))
        return object


def _digest(value: Any) -> tuple[Any, ...]:
    """Stand for an array by its bits. As numbers, 0.0 would equal -0.0, and NaN would not equal itself."""
    if is_key(value):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
