"""Finding the operation, if any, by which a traced function lets one point affect another.

It follows the axes that count points through the operations, by their shapes alone, so nothing is computed. Where it
does not know an operation it loses the trail, and reports nothing.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from luxpy.autodiff.taylor import is_inexact

# Axis k of a shape is the span from prod(shape[:k]) to prod(shape[:k + 1]), which a reshape leaves as it is.
Spans: TypeAlias = frozenset[tuple[int, int]]


class Mixing(NamedTuple):
    """An operation across points, and the named scopes around it."""

    operation: str
    scopes: str


Trail: TypeAlias = Spans | Mixing | None  # None for a value that does not vary with the coordinates

_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "shard_map", "scan", "cond"}
_SLICES = {"slice", "dynamic_slice", "split"}


def find_mixing(jaxpr: Jaxpr, axes: int, outputs: int) -> Mixing | None:
    """Return what works across the first few `axes` of the first input, on the way to the first few `outputs`."""
    inputs = [_spans(_shape(jaxpr.invars[0]), range(axes)), *(None for _ in jaxpr.invars[1:])]
    return next((trail for trail in _follow(jaxpr, inputs)[:outputs] if isinstance(trail, Mixing)), None)


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _spans(shape: tuple[int, ...], axes: Iterable[int]) -> Spans:
    return frozenset((math.prod(shape[:axis]), math.prod(shape[: axis + 1])) for axis in axes)


def _axes(shape: tuple[int, ...], spans: Spans) -> set[int]:
    own = [(math.prod(shape[:axis]), math.prod(shape[: axis + 1])) for axis in range(len(shape))]
    return {axis for axis, (low, high) in enumerate(own) if any(max(low, a) < min(high, b) for a, b in spans)}


def _join(trails: Iterable[Trail]) -> Trail:
    found = [trail for trail in trails if trail is not None]
    mixing = next((trail for trail in found if isinstance(trail, Mixing)), None)
    if mixing or not found:
        return mixing
    return frozenset(span for trail in found if isinstance(trail, frozenset) for span in trail)


def _follow(jaxpr: Jaxpr, inputs: Sequence[Trail]) -> list[Trail]:
    known: dict[Any, Trail] = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Trail]:
        return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

    for eqn in jaxpr.eqns:
        trails = read(eqn.invars)
        if eqn.primitive.name == "stop_gradient" or _join(trails) is None:
            continue
        if eqn.primitive.name in _CALLS:
            results = _through_call(eqn, trails)
        else:
            results = [_join(_through(eqn, at, trail, var) for at, trail in enumerate(trails)) for var in eqn.outvars]
        for var, result in zip(eqn.outvars, results, strict=True):
            if isinstance(result, Mixing) and not any(result is trail for trail in trails):
                result = result._replace(scopes=f"{eqn.source_info.name_stack}/{result.scopes}")
            known[var] = result if is_inexact(var.aval) else None
    return read(jaxpr.outvars)


def _through_call(eqn: JaxprEqn, trails: list[Trail]) -> list[Trail]:
    """Follow the trails through an operation that holds functions. A scan's values lose their first axis inside."""

    def cross(trail: Trail, source: Any, target: Any) -> Trail:
        if not isinstance(trail, frozenset) or _shape(source) == _shape(target):
            return trail
        shift = len(_shape(target)) - len(_shape(source))
        return _spans(_shape(target), (axis + shift for axis in _axes(_shape(source), trail) if axis + shift >= 0))

    results = []
    for body in eqn.params.get("branches") or [eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]]:
        body = getattr(body, "jaxpr", body)
        skipped = len(trails) - len(body.invars)  # a cond's index
        entries = list(zip(trails[skipped:], eqn.invars[skipped:], body.invars, strict=True))
        exits = list(zip(_follow(body, [cross(*entry) for entry in entries]), body.outvars, eqn.outvars, strict=True))
        outputs = [cross(*exit) for exit in exits]
        if any(_steps_over_points(*entry) for entry in entries):
            if any(trail is not None and _shape(a) == _shape(b) for trail, a, b in exits):  # a carry that varies
                return [Mixing("scan", "")] * len(exits)
            pairs = zip(outputs, eqn.outvars, strict=True)
            outputs = [None if trail is None else _join([trail, _spans(_shape(var), [0])]) for trail, var in pairs]
        results.append(outputs)
    return [_join(branches) for branches in zip(*results, strict=True)]


def _steps_over_points(trail: Trail, outer: Any, inner: Any) -> bool:
    return isinstance(trail, frozenset) and len(_shape(outer)) > len(_shape(inner)) and 0 in _axes(_shape(outer), trail)


def _through(eqn: JaxprEqn, at: int, trail: Trail, output: Any) -> Trail:
    """Follow the trail of input `at` to one output of a plain operation."""
    if not isinstance(trail, frozenset):
        return trail
    before, after = _shape(eqn.invars[at]), _shape(output)
    if eqn.primitive.name == "reshape":
        return frozenset() if eqn.params["dimensions"] else trail
    if (moves := _moves(eqn, at, before, after)) is None:
        return frozenset()
    axes = _axes(before, trail)
    if not axes <= moves.keys():
        return Mixing(eqn.primitive.name, "")
    if before == after and all(moves[axis] == axis for axis in axes):
        return trail
    return _spans(after, (moves[axis] for axis in axes))


def _moves(eqn: JaxprEqn, at: int, before: tuple[int, ...], after: tuple[int, ...]) -> dict[int, int] | None:
    """Map the axes of input `at` to the output's, leaving out those that the operation works across."""
    name, params = eqn.primitive.name, eqn.params

    def without(*axes: int) -> list[int]:
        return [axis for axis in range(len(before)) if axis not in axes]

    def in_order(axes: Iterable[int], start: int = 0) -> dict[int, int]:
        return {axis: place for place, axis in enumerate(axes, start)}

    def in_place(*across: int) -> dict[int, int]:
        return {axis: axis for axis in without(*across)}

    match name:
        case "transpose":
            return in_order(params["permutation"])
        case "broadcast_in_dim":
            return dict(enumerate(params["broadcast_dimensions"]))
        case "stack":
            return {axis: axis + (axis >= params["axis"]) for axis in without()}
        case "unstack":
            return in_order(without(params["axis"]))
        case "squeeze" | "reduce":
            return in_order(without(*params["dimensions"]))
        case "reduce_sum" | "reduce_prod" | "reduce_max" | "reduce_min":
            return in_order(without(*params["axes"]))
        case "cumsum" | "cumprod" | "cummax" | "cummin" | "cumlogsumexp":
            return in_place(params["axis"])
        case "sort":
            return in_place(params["dimension"])
        case "rev":
            return in_place(*params["dimensions"])
        case "fft":
            return in_place(*without()[-len(params["fft_lengths"]) :])
        case "dot_general":
            summed, batch = (axes[at] for axes in params["dimension_numbers"])
            free = without(*summed, *batch)
            return in_order(batch) | in_order(free, len(after) - len(free) if at else len(batch))
        case "conv_general_dilated" if at == 0:
            source, kernel, target = params["dimension_numbers"]
            kept = [0, *(k for k in range(2, len(source)) if _shape(eqn.invars[1])[kernel[k]] == 1)]
            return {source[k]: target[k] for k in kept}
        case "gather":
            numbers = params["dimension_numbers"]
            if numbers.operand_batching_dims:
                return None
            pairs = zip(without(*numbers.collapsed_slice_dims), numbers.offset_dims, strict=True)
            return {axis: place for axis, place in pairs if after[place] == before[axis]}
    if "window_dimensions" in params:
        return in_place(*(axis for axis, size in enumerate(params["window_dimensions"]) if size > 1))
    if len(before) != len(after) or any(key.endswith(("jaxpr", "jaxprs", "numbers")) for key in params):
        return in_place() if at == 0 and name.startswith("scatter") else None
    return in_place(*(axis for axis in without() if name in _SLICES and after[axis] != before[axis]))
