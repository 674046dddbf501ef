"""The values in a traced program that are known while it is traced, such as the indices in `y[:, [1, 0]]`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from luxpy.autodiff.owners import shape_of
from luxpy.autodiff.taylor import bind
from luxpy.backend.jaxprs import body_of

_SAME_VALUES = {"broadcast_in_dim", "convert_element_type", "reshape"}


class Constants:
    """Computes a program's known values, each only when it is asked for.

    Args:
        program: A traced program.
        outer: The constants of the program that calls it.
        arguments: The variables of `outer` that are passed as the first inputs.
        values: The values of the next inputs, or None for each that is not known. Further inputs are not known.
    """

    def __init__(
        self, program: Any, outer: "Constants | None" = None, arguments: Sequence[Any] = (), values: Sequence[Any] = ()
    ) -> None:
        self._body = body_of(program)
        self._outer = outer
        self._arguments = dict(zip(self._body.invars, arguments, strict=False))
        self._values: dict[Any, Any] = dict(zip(self._body.constvars, getattr(program, "consts", ()), strict=False))
        self._values.update(zip(self._body.invars[len(arguments) :], values, strict=False))

    @functools.cached_property
    def _producers(self) -> dict[Any, JaxprEqn]:
        return {var: eqn for eqn in self._body.eqns for var in eqn.outvars}

    def value(self, atom: Any) -> np.ndarray | None:
        """Return the value of a variable, or None if it is not known."""
        found = self._find(atom)
        is_key = jax.dtypes.issubdtype(atom.aval.dtype, jax.dtypes.prng_key)
        return None if found is None or is_key else np.asarray(found)

    def columns(self, atom: Any) -> list[np.ndarray | None]:
        """Return each column of an array of indices. In `y[jnp.arange(n), y.argmax(1)]` only the first is known."""
        shape = shape_of(atom)
        eqn = None if isinstance(atom, Literal) else self._producers.get(atom)
        if eqn and eqn.primitive.name == "concatenate" and eqn.params["dimension"] == len(shape) - 1:
            return [column for part in eqn.invars for column in self.columns(part)]
        found = self.value(atom)
        return [None if found is None else found[..., column] for column in range(shape[-1])]

    def is_zero_or_nan(self, atom: Any) -> bool:
        """Tell whether a value is built as `jnp.where(success, 0, jnp.nan)` is, whatever its condition."""
        if isinstance(atom, Literal):
            return bool(np.all((atom.val == 0) | (atom.val != atom.val)))
        if self._outer and atom in self._arguments:
            return self._outer.is_zero_or_nan(self._arguments[atom])
        eqn = self._producers.get(atom)
        if eqn is None:
            return False
        if eqn.primitive.name == "jit":
            inner = Constants(eqn.params["jaxpr"], self, eqn.invars)
            return inner.is_zero_or_nan(inner._body.outvars[eqn.outvars.index(atom)])
        if eqn.primitive.name == "select_n":
            return all(self.is_zero_or_nan(case) for case in eqn.invars[1:])
        return eqn.primitive.name in _SAME_VALUES and self.is_zero_or_nan(eqn.invars[0])

    def _find(self, atom: Any) -> Any:
        if isinstance(atom, Literal):
            return atom.val
        # A list of what is still to do, since a recursion as deep as a long program would pass Python's limit.
        pending = [atom]
        while pending:
            var = pending.pop()
            if var in self._values:
                continue
            eqn = self._producers.get(var)
            if eqn is None:
                outer = self._outer if var in self._arguments else None
                self._values[var] = outer and outer._find(self._arguments[var])
                continue
            needed = [source for source in eqn.invars if not isinstance(source, Literal)]
            missing = [source for source in needed if source not in self._values]
            if missing and all(self._find(source) is not None for source in needed if source in self._values):
                pending += [var, missing[0]]
                continue
            results = None if missing else _evaluate(eqn, [self._find(source) for source in eqn.invars])
            self._values.update(zip(eqn.outvars, results or [None] * len(eqn.outvars), strict=True))
        found = self._values[atom]
        return None if isinstance(found, jax.core.Tracer) else found


def _evaluate(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any] | None:
    """Run an operation now, if its inputs are known and it is safe to run."""
    if any(value is None for value in inputs) or eqn.effects:
        return None
    if eqn.primitive.name == "while":  # a loop in a branch that is never taken need not end
        return None
    try:
        with jax.ensure_compile_time_eval():
            return bind(eqn, inputs)
    except Exception:  # it needs something that only the compiled program has, such as a symbolic size or a mesh
        return None
