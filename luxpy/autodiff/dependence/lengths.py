"""Checking that a function treats every entry along an axis alike, whatever the length of that axis.

The function is traced at two lengths. The two jaxprs must have the same operations and constants, and may differ only
in the length of that axis, called the *resized axis* here. This rules out `x / len(x)`, `table[: len(x)]`,
`x.at[0].add(1)` and a Python `if` on the length. In each pair `a, b` below, `a` comes from the first jaxpr and `b` from
the second.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from luxpy.backend.jaxprs import body_of, live_equations, shape_of
from luxpy.backend.leaves import is_concrete, numbers_of


@dataclasses.dataclass(frozen=True)
class Lengths:
    """The two lengths at which a function was traced."""

    first: int
    second: int

    def are_all_that_differs(self, a: Any, b: Any) -> bool:
        """Tell whether the jaxprs that were traced at the two lengths differ in that length only."""
        constants_a, constants_b = _live_constants(a), _live_constants(b)
        a, b = body_of(a), body_of(b)
        operations_a, operations_b = live_equations(a), live_equations(b)
        return (
            len(operations_a) == len(operations_b)
            and len(constants_a) == len(constants_b)
            and all(map(_same_numbers, constants_a, constants_b))
            and self._same_atoms(a.outvars, b.outvars)
            and all(map(self._same_operation, operations_a, operations_b))
        )

    def _same_operation(self, a: JaxprEqn, b: JaxprEqn) -> bool:
        """Tell whether two equations are the same operation, and treat all entries of the resized axis alike."""
        if a.primitive != b.primitive:
            return False
        if not self._same_atoms([*a.invars, *a.outvars], [*b.invars, *b.outvars]):
            return False

        inner_a, inner_b = _inner_jaxprs(a), _inner_jaxprs(b)
        if len(inner_a) != len(inner_b) or not all(map(self.are_all_that_differs, inner_a, inner_b)):
            return False
        if a.primitive.name == "scan" and a.params["length"] != b.params["length"]:
            return not _has_carry(a)  # a scan along the axis is a plain map only if it has no carry
        for first, second in zip(inner_a, inner_b, strict=True):
            if _shapes_differ(_inputs_and_outputs(first), _inputs_and_outputs(second)):
                return True  # the axis is only passed to the inner jaxpr, which has been compared above

        inputs_have_axis = _shapes_differ(a.invars, b.invars)
        outputs_have_axis = _shapes_differ(a.outvars, b.outvars)
        # An operation may create the axis only with equal entries along it. An iota's own axis is checked below.
        if outputs_have_axis and not inputs_have_axis and a.primitive.name not in ("broadcast_in_dim", "empty", "iota"):
            return False
        # No operation may remove the axis, as a sum does.
        if inputs_have_axis and a.outvars and not outputs_have_axis:
            return False
        for axis in _position_dependent_axes(a):
            if shape_of(a.outvars[0])[axis] != shape_of(b.outvars[0])[axis]:
                return False
        return all(self._same_setting(value, b.params.get(name)) for name, value in a.params.items())

    def _same_atoms(self, first: Sequence[Any], second: Sequence[Any]) -> bool:
        return len(first) == len(second) and all(map(self._same_atom, first, second))

    def _same_atom(self, a: Any, b: Any) -> bool:
        """Compare two literals by value, or two variables by shape. At most one axis may be resized."""
        if isinstance(a, Literal) or isinstance(b, Literal):
            return isinstance(a, Literal) and isinstance(b, Literal) and _same_numbers(a.val, b.val)
        changed_axes = sum(m != n for m, n in zip(shape_of(a), shape_of(b), strict=False))
        return changed_axes <= 1 and self._same_setting(shape_of(a), shape_of(b))

    def _same_setting(self, a: Any, b: Any) -> bool:
        """Compare two shapes, or two parameters of a primitive. Values of other types, such as jaxprs, pass."""
        if isinstance(a, tuple) and isinstance(b, tuple):
            return len(a) == len(b) and all(map(self._same_setting, a, b))
        if isinstance(a, int | np.integer) and isinstance(b, int | np.integer):
            # A reshape may merge the resized axis with others, which gives the same multiple of both lengths.
            is_same_multiple = a % self.first == 0 and a // self.first * self.second == b
            return a == b or is_same_multiple
        if isinstance(a, float | str | np.dtype):
            return repr(a) == repr(b)  # a gather's `fill_value` is NaN, which does not equal itself
        return True


def _live_constants(program: Any) -> list[Any]:
    """Return the values of the constants that a program's outputs may depend on."""
    body = body_of(program)
    read = {id(atom) for eqn in live_equations(body) for atom in eqn.invars} | set(map(id, body.outvars))
    values = getattr(program, "consts", ())
    return [value for var, value in zip(body.constvars, values, strict=False) if id(var) in read]


def _same_numbers(a: Any, b: Any) -> bool:
    """Tell whether two constants are equal bit for bit. A tracer equals only itself."""
    if a is b:
        return True
    is_comparable = is_concrete(a) and is_concrete(b) and np.shape(a) == np.shape(b)
    return is_comparable and numbers_of(a).tobytes() == numbers_of(b).tobytes()


def _shapes_differ(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(shape_of, first)) != list(map(shape_of, second))


def _inputs_and_outputs(program: Any) -> list[Any]:
    body = body_of(program)
    return [*body.invars, *body.outvars]


def _inner_jaxprs(eqn: JaxprEqn) -> list[Any]:
    """Return the jaxprs among an equation's parameters. Closed jaxprs keep their constants."""
    jaxprs = []
    for value in eqn.params.values():
        entries = value if isinstance(value, tuple) else (value,)
        jaxprs += [entry for entry in entries if hasattr(entry, "eqns")]
    return jaxprs


def _has_carry(scan: JaxprEqn) -> bool:
    """Tell whether a scan has a carry. A carry keeps its shape, while the stacked results gain an axis."""
    body = body_of(scan.params["jaxpr"])
    return any(shape_of(whole) == shape_of(step) for whole, step in zip(scan.outvars, body.outvars, strict=True))


def _position_dependent_axes(eqn: JaxprEqn) -> Sequence[int]:
    """Return the axes of an equation's result along which an entry's value depends on its position."""
    name, params = eqn.primitive.name, eqn.params
    rank = len(shape_of(eqn.outvars[0])) if eqn.outvars else 0
    if name in ("concatenate", "iota"):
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
