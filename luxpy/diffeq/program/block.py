"""A traced program as one flat list of operations, with the values marked that vary with the state or the time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from luxpy.autodiff.dependence.opaque import trace_body, trace_derivative
from luxpy.autodiff.dependence.operations import RULES
from luxpy.backend.jaxprs import all_equations, body_of, is_inexact, shape_of

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}  # with the parameter that holds the program


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a program.

    Attributes:
        aval: Its shape and dtype.
        constant: The array itself, if it is part of the program, and otherwise None.
        varies: Whether it is floating, and changes continuously with the state or the time.
        reads_state: Whether it may depend on the state.
    """

    aval: Any
    constant: Any = None
    varies: bool = False
    reads_state: bool = False


@dataclasses.dataclass(eq=False)
class Operation:
    """One of JAX's primitive operations.

    Attributes:
        eqn: The traced equation.
        inputs: The values that it reads.
        outputs: The values that it computes.
        bodies: The body of a `scan`, or the branches of a `cond`. Any other nested program is left as it is.
        is_switch: Whether the solver watches its result, which jumps where its input passes a threshold.
        may_be_singular: Whether it is a root, a power or the quotient under one, whose slope can be infinite at zero.
    """

    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    bodies: list["Block"]
    is_switch: bool = False
    may_be_singular: bool = False

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def is_real_and_varies(self) -> bool:
        """Whether the inputs are real numbers, of which some vary."""
        is_real = all(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in self.inputs)
        return is_real and any(value.varies for value in self.inputs)


@dataclasses.dataclass(eq=False)
class Block:
    """A program without calls, and without the operations that its outputs do not need."""

    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]

    @classmethod
    def of(cls, program: Any) -> "Block":
        inputs = [Value(var.aval) for var in body_of(program).invars]
        operations: list[Operation] = []
        outputs = _inline(program, inputs, operations)
        has_effects = [operation for operation in operations if operation.eqn.effects]
        return cls(inputs, needed_for(operations, outputs, has_effects), outputs)


def _inline(program: Any, inputs: Sequence[Value], operations: list[Operation]) -> list[Value]:
    """Append the operations of a program to `operations`, and return its outputs."""
    body = body_of(program)
    values = dict(zip(body.invars, inputs, strict=True))
    for var, constant in zip(body.constvars, getattr(program, "consts", ()), strict=True):
        values[var] = Value(var.aval, constant)

    def read(atoms: Sequence[Any]) -> list[Value]:
        return [Value(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in body.eqns:
        if (called := _called_by(eqn)) is not None:
            outputs = _inline(called, read(eqn.invars), operations)
        else:
            outputs = [Value(var.aval) for var in eqn.outvars]
            operations.append(Operation(eqn, read(eqn.invars), outputs, list(map(Block.of, _bodies_of(eqn)))))
        values.update(zip(eqn.outvars, outputs, strict=True))
    return read(body.outvars)


def _called_by(eqn: JaxprEqn) -> Any:
    """Return the program that an equation merely calls, or None."""
    name = eqn.primitive.name
    if name == "call_hi_primitive" and not any(is_inexact(var.aval) for var in eqn.outvars):
        return trace_body(eqn)  # newer versions of JAX write `searchsorted` so
    if name == "jit" and eqn.params["name"] == "signbit" and is_inexact(eqn.invars[0].aval):
        return jax.make_jaxpr(_sign_bit)(eqn.invars[0].aval)
    return eqn.params[_CALLS[name]] if name in _CALLS else None


def _sign_bit(x: jax.Array) -> jax.Array:
    """Return `jnp.signbit(x)`, which `copysign` calls, as a comparison that the solver can watch."""
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    return (x < 0) | ((x == 0) & (bits < 0))


def _bodies_of(eqn: JaxprEqn) -> Sequence[Any]:
    if eqn.primitive.name == "scan":
        return [eqn.params["jaxpr"]]
    if eqn.primitive.name == "cond" and not eqn.params.get("branches_platforms"):
        return eqn.params["branches"]
    return []


def needed_for(operations: list[Operation], values: Sequence[Value], kept: Sequence[Operation]) -> list[Operation]:
    """Return the operations in `kept`, and those that they or `values` depend on, in their order."""
    needed, always = set(values), set(kept)
    found = []
    for operation in reversed(operations):
        if operation in always or not needed.isdisjoint(operation.outputs):
            needed.update(operation.inputs)
            found.append(operation)
    return found[::-1]


def scan_layout(scan: Operation) -> tuple[int, int]:
    """Return where the carry starts and ends among a scan's inputs. The stacked arrays follow it."""
    (body,) = scan.bodies

    def count_unstacked(inner: list[Value], outer: list[Value]) -> int:
        return sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(inner, outer, strict=True))

    end = count_unstacked(body.inputs, scan.inputs)
    return end - count_unstacked(body.outputs, scan.outputs), end


def has_forward_mode(operation: Operation) -> bool:
    """Tell whether `jax.jvp` works on an operation. It does not on a callback, or on a `custom_vjp`."""
    if operation.name in RULES:
        return True
    program = trace_derivative(operation.eqn, [is_inexact(value.aval) for value in operation.inputs])
    return program is not None and all(eqn.primitive.name != "custom_lin" for eqn in all_equations(program))
