"""Partial derivatives of a traced function, carried forward one operation at a time.

Nested `jax.jvp` calls repeat work: each order makes its own pass, and a second derivative holds the first one twice.
XLA merges such copies going forward, but not their gradients. Here each value has one array for each derivative, so
a matrix product is done once for each, forward and backward. The rules for the operations are JAX's own.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

Order: TypeAlias = tuple[int, ...]  # the coordinates to differentiate by, sorted
Jet: TypeAlias = dict[Order, Any]  # a value, at (), and its derivatives; one that is missing is zero
Jets: TypeAlias = dict[tuple[int, Order], Any]  # several in one, by position and order


def propagate(function: ClosedJaxpr, inputs: Sequence[Jet], orders: Collection[Order]) -> list[Jet]:
    """Return the jets of a function's outputs, with these orders and all lower ones, from those of its inputs."""
    highest = [a for a in sorted(set(orders)) if not any(a != b and _within(a, b) for b in orders)]
    jaxpr = function.jaxpr
    known: dict[Any, Jet] = {var: {(): value} for var, value in zip(jaxpr.constvars, function.consts, strict=True)}
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Jet]:
        return [{(): atom.val} if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        scope = str(eqn.source_info.name_stack)
        with eqn.ctx.manager, jax.named_scope(scope) if scope else contextlib.nullcontext():
            known.update(zip(eqn.outvars, _step(eqn, read(eqn.invars), highest), strict=True))
    return read(jaxpr.outvars)


def _within(part: Order, whole: Order) -> bool:
    return Counter(part) <= Counter(whole)


def _raised(order: Order, coordinate: int) -> Order:
    return tuple(sorted((*order, coordinate)))


def _step(eqn: JaxprEqn, inputs: list[Jet], highest: list[Order]) -> list[Jet]:
    varies = any(len(jet) > 1 for jet in inputs)
    if varies and eqn.primitive.name == "jit":
        return propagate(eqn.params["jaxpr"], inputs, highest)

    def operation(jets: Jets) -> Jets:
        values = (jets[at, ()] for at in range(len(inputs)))
        result = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
        return {(at, ()): value for at, value in enumerate(result if eqn.primitive.multiple_results else [result])}

    jets = {(at, order): value for at, jet in enumerate(inputs) for order, value in jet.items()}
    outputs: list[Jet] = [{} for _ in eqn.outvars]
    for order in highest if varies else [()]:
        for (at, found), value in _derive(operation, order, jets).items():
            outputs[at].setdefault(found, value)  # later copies are left unused, and compile to nothing
    return outputs


def _derive(operation: Callable[[Jets], Jets], order: Order, jets: Jets) -> Jets:
    """Return an operation's outputs with their derivatives of this order and all lower ones."""
    if not order:
        return operation(jets)
    lower, last = order[:-1], order[-1]
    inner = functools.partial(_derive, operation, lower)
    slopes = {
        (at, part): jets[at, _raised(part, last)]
        for at, part in jets
        if _within(part, lower) and (at, _raised(part, last)) in jets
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
