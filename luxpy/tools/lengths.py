"""Telling whether a program does the same to each entry along an axis, whatever that axis's length.

The function is traced at two lengths. The two programs must have the same operations and constants, and may differ only
in that axis. This rules out `x / len(x)`, `table[: len(x)]`, `x.at[0].add(1)` and a Python `if` on the length.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from luxpy.autodiff.owners import shape_of
from luxpy.backend.jaxprs import body_of
from luxpy.backend.leaves import is_concrete, numbers_of


@dataclasses.dataclass(frozen=True)
class Lengths:
    """The two lengths at which a function was traced."""

    first: int
    second: int

    def are_all_that_differs(self, a: Any, b: Any) -> bool:
        """Compare the program that was traced at the first length with that at the second."""
        constants = [getattr(program, "consts", ()) for program in (a, b)]
        a, b = body_of(a), body_of(b)
        return (
            len(a.eqns) == len(b.eqns)
            and len(a.constvars) == len(b.constvars)
            and all(map(_same_numbers, *constants))
            and self._same_atoms(a.outvars, b.outvars)
            and all(map(self._same_operation, a.eqns, b.eqns))
        )

    def _same_operation(self, a: JaxprEqn, b: JaxprEqn) -> bool:
        if a.primitive != b.primitive or not self._same_atoms([*a.invars, *a.outvars], [*b.invars, *b.outvars]):
            return False
        inner = _programs_in(a), _programs_in(b)
        if len(inner[0]) != len(inner[1]) or not all(map(self.are_all_that_differs, *inner)):
            return False
        if a.primitive.name == "scan" and a.params["length"] != b.params["length"]:
            return not _has_carry(a)
        if any(_any_differ(_ends(first), _ends(second)) for first, second in zip(*inner, strict=True)):
            return True  # a call that passes the axis on to its own operations, which have just been compared

        takes_the_axis, gives_the_axis = _any_differ(a.invars, b.invars), _any_differ(a.outvars, b.outvars)
        # Only a broadcast may make the axis, so all its entries start alike. Nothing may remove it, as a sum would.
        if gives_the_axis and not takes_the_axis and a.primitive.name not in ("broadcast_in_dim", "empty"):
            return False
        if takes_the_axis and a.outvars and not gives_the_axis:
            return False
        if any(shape_of(a.outvars[0])[axis] != shape_of(b.outvars[0])[axis] for axis in _counted_axes(a)):
            return False
        return all(self._same_setting(value, b.params.get(name)) for name, value in a.params.items())

    def _same_atoms(self, first: Sequence[Any], second: Sequence[Any]) -> bool:
        return len(first) == len(second) and all(map(self._same_atom, first, second))

    def _same_atom(self, a: Any, b: Any) -> bool:
        if isinstance(a, Literal) or isinstance(b, Literal):
            return isinstance(a, Literal) and isinstance(b, Literal) and _same_numbers(a.val, b.val)
        changed_axes = sum(m != n for m, n in zip(shape_of(a), shape_of(b), strict=False))
        return changed_axes <= 1 and self._same_setting(shape_of(a), shape_of(b))

    def _same_setting(self, a: Any, b: Any) -> bool:
        """Compare numbers and tuples of them. An integer may be the same multiple of each length."""
        if isinstance(a, tuple) and isinstance(b, tuple):
            return len(a) == len(b) and all(map(self._same_setting, a, b))
        if isinstance(a, int | np.integer) and isinstance(b, int | np.integer):
            return a == b or (a % self.first == 0 and a // self.first * self.second == b)
        return a == b if isinstance(a, float | str | np.dtype) else True


def _same_numbers(a: Any, b: Any) -> bool:
    if a is b:
        return True
    is_readable = is_concrete(a) and is_concrete(b) and np.shape(a) == np.shape(b)
    return is_readable and numbers_of(a).tobytes() == numbers_of(b).tobytes()


def _any_differ(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(shape_of, first)) != list(map(shape_of, second))


def _ends(program: Any) -> list[Any]:
    return [*body_of(program).invars, *body_of(program).outvars]


def _programs_in(eqn: JaxprEqn) -> list[Any]:
    """Return the programs that an operation holds, with their constants."""
    settings = (entry for value in eqn.params.values() for entry in (value if isinstance(value, tuple) else [value]))
    return [entry for entry in settings if hasattr(entry, "eqns")]


def _has_carry(scan: JaxprEqn) -> bool:
    """Tell whether a scan passes anything from step to step. Unlike its other results, a carry gains no axis."""
    body = body_of(scan.params["jaxpr"])
    return any(shape_of(whole) == shape_of(step) for whole, step in zip(scan.outvars, body.outvars, strict=True))


def _counted_axes(eqn: JaxprEqn) -> Sequence[int]:
    """Return the axes of an operation's result along which it tells one position from another."""
    name, params = eqn.primitive.name, eqn.params
    rank = len(shape_of(eqn.outvars[0])) if eqn.outvars else 0
    if name == "concatenate":
        return [params["dimension"]]
    if name in ("cumsum", "cumprod", "cumlogsumexp"):
        return [params["axis"]]
    if name == "pad":
        return [axis for axis, widths in enumerate(params["padding_config"]) if any(widths)]
    if name.startswith("scatter"):
        return params["dimension_numbers"].scatter_dims_to_operand_dims
    if name == "dynamic_update_slice":
        whole, part = map(shape_of, eqn.invars[:2])
        return [axis for axis, size in enumerate(whole) if part[axis] != size]
    if name == "fft":
        return range(rank - len(params["fft_lengths"]), rank)
    if name == "conv_general_dilated":
        return params["dimension_numbers"].out_spec[2:]
    if name.startswith("reduce_window"):
        return [axis for axis, size in enumerate(params["window_dimensions"]) if size > 1]
    return []
