"""Following the points through loops.

A loop's carry gets every owner that any step can give it. So the body is walked again until the carry stops changing.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn

from luxpy.autodiff.constants import Constants
from luxpy.autodiff.owners import SEVERAL, Owners, several, shape_of
from luxpy.autodiff.trails import Trail, Trails, ancestors, mixes
from luxpy.backend.jaxprs import body_of

if TYPE_CHECKING:
    from luxpy.autodiff.walk import Walk

Values: TypeAlias = list[np.ndarray | None]  # None is a value that is not known while tracing

_MOST_STEPS = 100_000  # a loop in a branch that is never taken need not end


def follow_while(walk: "Walk", eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
    """Follow `lax.while_loop`."""
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    start = eqn.params["cond_nconsts"]
    end = start + eqn.params["body_nconsts"]
    inner, carry = Constants(body, constants, eqn.invars[start:end]), trails[end:]
    while True:
        # The number of steps has no derivative, but the values depend on it.
        (condition,) = walk.follow(test, trails[:start] + carry) if walk.discrete else [None]
        counts = [condition and _with_trailing_axes(condition, shape_of(var)) for var in eqn.outvars]
        if not _grow(walk, eqn, carry, walk.follow(body, trails[start:end] + carry, inner), counts):
            break

    def goes_on(_: int, values: Values) -> bool | None:
        found = Constants(test, constants, eqn.invars[:start], values).value(body_of(test).outvars[0])
        return None if found is None or found.ndim else bool(found)

    return _recount(walk, body, eqn.invars[start:], trails[start:], constants, goes_on, carry)


def follow_scan(walk: "Walk", eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
    """Follow `lax.scan`, and so `lax.map` and most uses of `lax.fori_loop`."""
    program = eqn.params["jaxpr"]
    body = body_of(program)
    carried = _count_unstacked(body.outvars, eqn.outvars)
    end = _count_unstacked(body.invars, eqn.invars)
    start = end - carried
    inner, carry = Constants(program, constants, eqn.invars[:start]), trails[start:end]
    steps = _Steps(trails)

    def relabel(change: Callable[[Owners], Owners], variables: Sequence[Any], trails: Trails) -> Trails:
        pairs = zip(variables, trails, strict=True)
        return [trail and walk.trail(eqn, var, change(trail.owners), [trail]) for var, trail in pairs]

    slices = relabel(steps.one, body.invars[end:], trails[end:])
    while True:
        found = walk.follow(program, trails[:start] + carry + slices, inner)
        if not _grow(walk, eqn, carry, relabel(steps.carried, eqn.outvars[:carried], found[:carried])):
            break
    if end == len(trails):
        carry = _recount(walk, program, eqn.invars, trails, constants, lambda n, _: n < eqn.params["length"], carry)
    return carry + relabel(steps.all, eqn.outvars[carried:], found[carried:])


def follow_linear_solve(walk: "Walk", eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
    """Follow the solution of A x = b. The inverse of A is a polynomial in A, so it couples what A's powers do."""
    lengths, product = eqn.params["const_lengths"], eqn.params["jaxprs"].matvec
    inner = Constants(product, constants, eqn.invars[: lengths.matvec])
    solution = trails[sum(lengths) :]
    while _grow(walk, eqn, solution, walk.follow(product, trails[: lengths.matvec] + solution, inner)):
        pass
    # A solver's further results, such as its residual, have no derivative.
    extras = eqn.outvars[len(solution) :]
    return solution + [walk.trail(eqn, var, several(), trails) if walk.discrete else None for var in extras]


def _grow(walk: "Walk", eqn: JaxprEqn, carry: Trails, *additions: Trails) -> bool:
    """Add to a carry what one more step brings, and tell whether it changed.

    An entry only moves from nobody to one point, and from there to several, so repeating this comes to an end.
    """
    changed = False
    for at, (old, *new) in enumerate(zip(carry, *additions, strict=True)):
        grown = walk.joined(eqn, eqn.outvars[at], [old, *new])
        if grown and not (old and old.status == grown.status and (old.owners == grown.owners).all()):
            carry[at], changed = grown, True
    return changed


def _recount(
    walk: "Walk",
    body: Any,
    arguments: Sequence[Any],
    trails: Trails,
    constants: Constants,
    goes_on: Callable[[int, Values], bool | None],
    rough: Trails,
) -> Trails:
    """Improve on the `rough` trails of a carry, in a loop that may read `y[i]` and write `result[i]`.

    With any `i`, that seems to mix points. So the loop is walked one step at a time, with the counter's value. If that
    is not known, or if points do mix, the rough trails stand.
    """
    if not any(trail.operation in ("dynamic_slice", "gather") for trail in ancestors(rough, mixes)):
        return rough
    end = len(trails) - len(rough)
    carry, values = trails[end:], [_counter(constants, atom) for atom in arguments[end:]]
    for count in itertools.count():
        is_running = goes_on(count, values)
        if is_running is None or count > _MOST_STEPS or any(map(mixes, carry)):
            return rough
        if not is_running:
            break
        inner = Constants(body, constants, arguments[:end], values)
        carry = walk.follow(body, trails[:end] + carry, inner)[: len(rough)]
        values = [_counter(inner, atom) for atom in body_of(body).outvars[: len(rough)]]
    return carry


def _counter(constants: Constants, atom: Any) -> np.ndarray | None:
    return None if shape_of(atom) else constants.value(atom)


class _Steps:
    """Lets one pass through a scan's body stand for all its steps, where each step gets other points.

    An entry of a slice has one owner at each step. That sequence gets a new number, which stands for it in the body.
    """

    def __init__(self, trails: Trails) -> None:
        highest = (trail.owners.max(initial=0, where=trail.owners != SEVERAL) for trail in trails if trail)
        self._first = int(max(highest)) + 1
        self._numbers: dict[bytes, int] = {}

    def one(self, owners: Owners) -> Owners:
        """Return the owners of one slice, from those of all."""
        if len(owners) == 1:
            return owners[0, ...]
        sequences = np.moveaxis(owners, 0, -1).reshape(-1, len(owners))
        numbers = [self._numbers.setdefault(sequence.tobytes(), len(self._numbers)) for sequence in sequences]
        return self._first + np.array(numbers, np.int32).reshape(owners.shape[1:])

    def carried(self, owners: Owners) -> Owners:
        """Return the owners of a carry, which takes the point of one step to the next."""
        return np.where(owners >= self._first, np.int32(SEVERAL), owners)

    def all(self, owners: Owners) -> Owners:
        """Return the owners of the stacked results, from those of one."""
        is_sequence = (owners >= self._first) & (owners != SEVERAL)
        if not is_sequence.any():
            return owners[None]
        sequences = np.stack([np.frombuffer(sequence, np.int32) for sequence in self._numbers], axis=1)
        return np.where(is_sequence, sequences[:, np.where(is_sequence, owners - self._first, 0)], owners)


def _count_unstacked(inner: Sequence[Any], outer: Sequence[Any]) -> int:
    """Count a scan's inputs or outputs that have no axis for the steps. They come first."""
    return sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(inner, outer, strict=True))


def _with_trailing_axes(trail: Trail, shape: tuple[int, ...]) -> Trail:
    """Broadcast a loop's condition to its carry. Under `vmap` both start with the batch's axes."""
    sizes = trail.owners.shape + (1,) * (len(shape) - len(trail.shape))
    return dataclasses.replace(trail, owners=trail.owners.reshape(sizes), shape=shape)
