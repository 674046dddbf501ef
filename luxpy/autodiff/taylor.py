"""Partial derivatives of a traced function, carried forward one operation at a time.

Nested `jax.jvp` calls repeat work: each order makes its own pass, and a second derivative holds the first one twice.
XLA merges such copies going forward, but not their gradients. Here each value has one array for each derivative, so
a matrix product is done once for each, forward and backward. The rules for the operations are JAX's own.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal

from luxpy.backend.jaxprs import body_of

Order: TypeAlias = tuple[int, ...]  # the coordinates to differentiate by, sorted
Jet: TypeAlias = dict[Order, Any]  # a value, at (), and its derivatives; one that is missing is zero
Jets: TypeAlias = dict[tuple[int, Order], Any]  # several in one, by position and order

# With one input that varies, these are linear in it. Each derivative then passes through just as the value does.
_LINEAR = {"broadcast_in_dim", "dot_general", "mul", "neg", "reduce_sum", "reshape", "slice", "squeeze", "transpose"}


def propagate(program: Any, inputs: Sequence[Jet], orders: Collection[Order]) -> list[Jet]:
    """Return the jets of a traced program's outputs, with these orders and all lower ones, from those of its inputs."""
    lower = {part for order in orders for part in _parts(order) if part != order}
    return _run(program, inputs, sorted(set(orders) - lower))


def bind(eqn: JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    """Apply one operation of a traced program to new inputs, and return all its outputs."""
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def _run(program: Any, inputs: Sequence[Jet], highest: list[Order]) -> list[Jet]:
    body = body_of(program)
    known: dict[Any, Jet] = {var: {(): value} for var, value in zip(body.constvars, program.consts, strict=True)}
    known.update(zip(body.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Jet]:
        return [{(): atom.val} if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for eqn in body.eqns:
        scope = str(eqn.source_info.name_stack)
        with eqn.ctx.manager, jax.named_scope(scope) if scope else contextlib.nullcontext():
            known.update(zip(eqn.outvars, _step(eqn, read(eqn.invars), highest), strict=True))
    return read(body.outvars)


def _parts(order: Order) -> list[Order]:
    """Return an order and all lower ones: (0, 1) has (), (0,), (1,) and itself."""
    parts: list[Order] = [()]
    for coordinate in order:
        parts = list(dict.fromkeys(parts + [(*part, coordinate) for part in parts]))
    return parts


def _raised(order: Order, coordinate: int) -> Order:
    return tuple(sorted((*order, coordinate)))


def _step(eqn: JaxprEqn, inputs: list[Jet], highest: list[Order]) -> list[Jet]:
    varied = [at for at, jet in enumerate(inputs) if len(jet) > 1]
    values = [jet[()] for jet in inputs]
    if not varied:
        return [{(): value} for value in bind(eqn, values)]
    if eqn.primitive.name == "jit":
        return _run(eqn.params["jaxpr"], inputs, highest)
    if eqn.primitive.name in _LINEAR and len(varied) == 1 and is_inexact(eqn.outvars[0].aval):
        (at,) = varied
        before, after = values[:at], values[at + 1 :]
        return [{order: bind(eqn, [*before, value, *after])[0] for order, value in inputs[at].items()}]
    if eqn.primitive.name == "add" and len(varied) == 1 and eqn.invars[varied[0]].aval == eqn.outvars[0].aval:
        return [inputs[varied[0]] | {(): bind(eqn, values)[0]}]  # a bias changes no derivative

    def operation(jets: Jets) -> Jets:
        results = bind(eqn, [jets[at, ()] for at in range(len(inputs))])
        return {(at, ()): value for at, value in enumerate(results)}

    outputs: list[Jet] = [{} for _ in eqn.outvars]
    for order in highest:
        # Each order sees only its own lower ones. With all of them, a Laplacian would cost its dimension squared.
        parts = _parts(order)
        jets = {(at, part): jet[part] for at, jet in enumerate(inputs) for part in parts if part in jet}
        for (at, found), value in _derive(operation, order, jets).items():
            outputs[at].setdefault(found, value)  # later copies are left unused, and compile to nothing
    return outputs


def _derive(operation: Callable[[Jets], Jets], order: Order, jets: Jets) -> Jets:
    """Return an operation's outputs with their derivatives of this order and all lower ones."""
    if not order:
        return operation(jets)
    lower, last = order[:-1], order[-1]
    inner = functools.partial(_derive, operation, lower)
    parts = _parts(lower)
    slopes = {
        (at, part): jets[at, _raised(part, last)]
        for at, part in jets
        if part in parts and (at, _raised(part, last)) in jets
    }
    values, slopes = _sparse_jvp(inner, jets, slopes) if slopes else (inner(jets), {})
    return {(at, _raised(part, last)): slope for (at, part), slope in slopes.items()} | values


def _sparse_jvp(f: Callable[[Jets], Jets], values: Jets, slopes: Jets) -> tuple[Jets, Jets]:
    """Do as `jax.jvp`, but with no entry for a tangent that is zero by construction, going in or coming out."""
    zero: set[tuple[int, Order]] = set()

    @jax.custom_jvp
    def watch(moving: Jets, outputs: Jets) -> tuple[()]:
        return ()

    def note_zeros(_: Any, tangents: tuple[Jets, Jets]) -> tuple[Any, Any]:
        zero.update(key for key, tangent in tangents[1].items() if isinstance(tangent, SymbolicZero))
        return (), ()

    watch.defjvp(note_zeros, symbolic_zeros=True)

    def watched(moving: Jets) -> tuple[Jets, Jets]:
        outputs = f(values | moving)
        inexact = {key: value for key, value in outputs.items() if is_inexact(jax.typeof(value))}
        watch(moving, inexact)  # with `moving` among its arguments, this very jvp is the one that calls the rule
        return inexact, {key: value for key, value in outputs.items() if key not in inexact}

    outputs, slopes, rest = jax.jvp(watched, ({key: values[key] for key in slopes},), (slopes,), has_aux=True)
    return outputs | rest, {key: slope for key, slope in slopes.items() if key not in zero}


def is_inexact(aval: Any) -> bool:
    """Tell whether values of this type have derivatives."""
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)
