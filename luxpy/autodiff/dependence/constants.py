"""The values in a jaxpr that are known at trace time, such as the indices in `y[:, [1, 0]]`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from luxpy.backend.jaxprs import bind, body_of, shape_of


class Constants:
    """Lazy constant folding for one program: a value is computed only when it is asked for.

    Args:
        program: A traced program.
        outer: The constants of the program that calls `program`.
        arguments: The atoms of the calling program that are passed as the first inputs of `program`.
        values: The values of the inputs after those, with None for an unknown value. Any further inputs are unknown.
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
        """The operation that computes each variable."""
        return {var: eqn for eqn in self._body.eqns for var in eqn.outvars}

    def value(self, atom: Any) -> np.ndarray | None:
        """Return the value of an atom, or None if it is unknown. A random key counts as unknown."""
        value = self._find(atom)
        is_key = jax.dtypes.issubdtype(atom.aval.dtype, jax.dtypes.prng_key)
        if value is None or is_key:
            return None
        return np.asarray(value)

    def columns(self, atom: Any) -> list[np.ndarray | None]:
        """Return the columns of an index array, with None for each unknown column.

        Some columns may be known when the whole array is not. In `y[jnp.arange(n), y.argmax(1)]`, the first one is.
        """
        shape = shape_of(atom)
        eqn = None if isinstance(atom, Literal) else self._producers.get(atom)
        if eqn and eqn.primitive.name == "concatenate" and eqn.params["dimension"] == len(shape) - 1:
            return [column for part in eqn.invars for column in self.columns(part)]
        indices = self.value(atom)
        if indices is None:
            return [None] * shape[-1]
        return [indices[..., column] for column in range(shape[-1])]

    def _find(self, atom: Any) -> Any:
        """Compute and cache the value of an atom. Return None if it is unknown."""
        if isinstance(atom, Literal):
            return atom.val
        # This is a depth-first search with an explicit stack. In a long program, recursion would exceed Python's limit.
        pending = [atom]
        while pending:
            var = pending.pop()
            if var in self._values:
                continue
            eqn = self._producers.get(var)
            if eqn is None:
                self._values[var] = self._find_in_caller(var)
                continue

            sources = [source for source in eqn.invars if not isinstance(source, Literal)]
            missing = [source for source in sources if source not in self._values]
            visited = [source for source in sources if source in self._values]
            # One unknown input makes the outputs unknown, so the remaining inputs need not be computed then.
            if missing and all(self._find(source) is not None for source in visited):
                pending += [var, missing[0]]
                continue

            results = None
            if not missing:
                results = _evaluate(eqn, [self._find(source) for source in eqn.invars])
            self._values.update(zip(eqn.outvars, results or [None] * len(eqn.outvars), strict=True))

        value = self._values[atom]
        return None if isinstance(value, jax.core.Tracer) else value

    def _find_in_caller(self, var: Any) -> Any:
        """Return the value that the calling program passes for an input variable, or None if it is unknown."""
        if self._outer is None or var not in self._arguments:
            return None
        return self._outer._find(self._arguments[var])


def _evaluate(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any] | None:
    """Run an operation at trace time. Return None if an input is unknown, or if running it is not safe."""
    if any(value is None for value in inputs) or eqn.effects:
        return None
    if eqn.primitive.name == "while":  # a loop in a branch that is never taken may run forever
        return None
    try:
        with jax.ensure_compile_time_eval():
            return bind(eqn, inputs)
    except Exception:  # the operation needs something from the compiled program, such as a symbolic size or a mesh
        return None
