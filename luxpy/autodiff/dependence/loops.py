"""The rules that pass owners through loops.

A loop's carry must get every owner that any iteration can give it. So the body is analysed repeatedly, until the
owners of the carry reach a fixed point.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn

from luxpy.autodiff.dependence.constants import Constants
from luxpy.autodiff.dependence.lineage import Follower, Lineage, Lineages, ancestors, mixes
from luxpy.autodiff.dependence.owners import SEVERAL, Owners, several
from luxpy.backend.jaxprs import body_of, shape_of

Values: TypeAlias = list[np.ndarray | None]  # None stands for a value that is unknown at trace time

_MOST_STEPS = 100_000  # a loop in a branch that is never taken may run forever


def follow_while(walk: Follower, eqn: JaxprEqn, lineages: Lineages, constants: Constants) -> Lineages:
    """Return the lineages of the outputs of `lax.while_loop`."""
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    # The inputs are the values that the test closes over, those that the body closes over, and the carry.
    body_start = eqn.params["cond_nconsts"]
    carry_start = body_start + eqn.params["body_nconsts"]
    test_closure = lineages[:body_start]
    body_closure = lineages[body_start:carry_start]
    carry = lineages[carry_start:]
    body_constants = Constants(body, constants, eqn.invars[body_start:carry_start])

    while True:
        # The number of iterations has no derivative, so the test matters only when values are followed.
        from_test: Lineages = [None] * len(carry)
        if walk.discrete:
            (condition,) = walk.follow(test, test_closure + carry)
            if condition:
                from_test = [_with_trailing_axes(condition, shape_of(var)) for var in eqn.outvars]
        from_body = walk.follow(body, body_closure + carry, body_constants)
        if not _grow(walk, eqn, carry, from_body, from_test):
            break

    def continues(_: int, values: Values) -> bool | None:
        test_constants = Constants(test, constants, eqn.invars[:body_start], values)
        result = test_constants.value(body_of(test).outvars[0])
        if result is None or result.ndim > 0:
            return None
        return bool(result)

    return _refine_by_unrolling(walk, body, eqn.invars[body_start:], lineages[body_start:], constants, continues, carry)


def follow_scan(walk: Follower, eqn: JaxprEqn, lineages: Lineages, constants: Constants) -> Lineages:
    """Return the lineages of the outputs of `lax.scan`. This also covers `lax.map` and most uses of `lax.fori_loop`."""
    program = eqn.params["jaxpr"]
    body = body_of(program)
    # The inputs are the closed-over values, the carry, and the stacked arrays that the scan slices. The outputs are
    # the carry and the stacked results.
    carry_count = _count_unstacked(body.outvars, eqn.outvars)
    stacked_start = _count_unstacked(body.invars, eqn.invars)
    carry_start = stacked_start - carry_count
    closure = lineages[:carry_start]
    carry = lineages[carry_start:stacked_start]
    body_constants = Constants(program, constants, eqn.invars[:carry_start])
    steps = _Steps(lineages)

    def relabel(change: Callable[[Owners], Owners], variables: Sequence[Any], sources: Lineages) -> Lineages:
        return [
            None if source is None else walk.derived(eqn, var, change(source.owners), [source])
            for var, source in zip(variables, sources, strict=True)
        ]

    def continues(count: int, _: Values) -> bool:
        return count < eqn.params["length"]

    slices = relabel(steps.one, body.invars[stacked_start:], lineages[stacked_start:])
    while True:
        outputs = walk.follow(program, closure + carry + slices, body_constants)
        new_carry = relabel(steps.carried, eqn.outvars[:carry_count], outputs[:carry_count])
        if not _grow(walk, eqn, carry, new_carry):
            break
    if not slices:  # as in `lax.fori_loop`, whose counter is in the carry
        carry = _refine_by_unrolling(walk, program, eqn.invars, lineages, constants, continues, carry)
    return carry + relabel(steps.all, eqn.outvars[carry_count:], outputs[carry_count:])


def follow_linear_solve(walk: Follower, eqn: JaxprEqn, lineages: Lineages, constants: Constants) -> Lineages:
    """Return the lineages of the solution of A x = b, from `lax.custom_linear_solve`.

    By the Cayley-Hamilton theorem, the inverse of A is a polynomial in A. So x depends on no more than b, A b, A² b,
    and so on do, and the solve is analysed as a loop that multiplies by A.
    """
    lengths = eqn.params["const_lengths"]
    matvec = eqn.params["jaxprs"].matvec
    matvec_constants = Constants(matvec, constants, eqn.invars[: lengths.matvec])
    closure = lineages[: lengths.matvec]
    solution = lineages[sum(lengths) :]
    while True:
        product = walk.follow(matvec, closure + solution, matvec_constants)
        if not _grow(walk, eqn, solution, product):
            break

    # A solver's auxiliary outputs, such as its residual, have no derivative. Their values may depend on any point.
    auxiliary = eqn.outvars[len(solution) :]
    return solution + [walk.derived(eqn, var, several(), lineages) if walk.discrete else None for var in auxiliary]


def _grow(walk: Follower, eqn: JaxprEqn, carry: Lineages, *additions: Lineages) -> bool:
    """Join the lineages from one more iteration into `carry`, in place. Return whether `carry` changed.

    An owner can only change from `NOBODY` to one point, and from there to `SEVERAL`. So repeated calls reach a fixed
    point.
    """
    changed = False
    for index, (old, *new) in enumerate(zip(carry, *additions, strict=True)):
        grown = walk.joined(eqn, eqn.outvars[index], [old, *new])
        if grown is None:
            continue
        is_unchanged = old is not None and old.status == grown.status and (old.owners == grown.owners).all()
        if not is_unchanged:
            carry[index] = grown
            changed = True
    return changed


def _refine_by_unrolling(
    walk: Follower,
    body: Any,
    arguments: Sequence[Any],
    lineages: Lineages,
    constants: Constants,
    continues: Callable[[int, Values], bool | None],
    rough: Lineages,
) -> Lineages:
    """Return more exact lineages for the carry of a loop that may read `y[i]` and write `result[i]`.

    The fixed-point analysis does not know the counter `i`, so such a loop seems to mix points. Here the loop is
    analysed one iteration at a time, with the counter's value.

    Args:
        walk: The current pass.
        body: The program of one iteration.
        arguments: The atoms that are passed to the body: the closed-over values, and then the initial carry.
        lineages: The lineages of `arguments`.
        constants: The constants of the program that contains the loop.
        continues: Tells from the iteration's number and the carry's values whether the loop runs again. It returns
            None if that is unknown.
        rough: The carry's lineages from the fixed-point analysis. They are returned if the number of iterations is
            unknown, or if the loop really mixes points.
    """
    is_mixed_by_indexing = any(lineage.operation in ("dynamic_slice", "gather") for lineage in ancestors(rough, mixes))
    if not is_mixed_by_indexing:
        return rough

    carry_count = len(rough)
    carry_start = len(lineages) - carry_count
    closure, carry = lineages[:carry_start], lineages[carry_start:]
    values = [_known_scalar(constants, atom) for atom in arguments[carry_start:]]
    for count in itertools.count():
        is_running = continues(count, values)
        if is_running is None or count > _MOST_STEPS or any(map(mixes, carry)):
            return rough
        if not is_running:
            break
        body_constants = Constants(body, constants, arguments[:carry_start], values)
        carry = walk.follow(body, closure + carry, body_constants)[:carry_count]
        values = [_known_scalar(body_constants, atom) for atom in body_of(body).outvars[:carry_count]]
    return carry


def _known_scalar(constants: Constants, atom: Any) -> np.ndarray | None:
    """Return the value of a known scalar, such as a loop's counter. Return None for anything else."""
    return None if shape_of(atom) else constants.value(atom)


class _Steps:
    """Relabels owners so that one pass through a scan's body stands for all its steps.

    A scan over the points gives the body different points at each step. So an entry of a slice has a sequence of
    owners, one per step. Each distinct sequence gets a new number, above the numbers of all real points, and that
    *label* is the entry's owner inside the body.
    """

    def __init__(self, lineages: Lineages) -> None:
        highest_points = [
            lineage.owners.max(initial=0, where=lineage.owners != SEVERAL) for lineage in lineages if lineage
        ]
        self._first = int(max(highest_points)) + 1  # the lowest label
        self._numbers: dict[bytes, int] = {}  # for each sequence of owners, its label minus the lowest label

    def one(self, owners: Owners) -> Owners:
        """Return the labelled owners of one slice, given the owners of the stacked array."""
        if len(owners) == 1:  # all steps have the same owners
            return owners[0, ...]
        sequences = np.moveaxis(owners, 0, -1).reshape(-1, len(owners))
        numbers = [self._numbers.setdefault(sequence.tobytes(), len(self._numbers)) for sequence in sequences]
        return self._first + np.array(numbers, np.int32).reshape(owners.shape[1:])

    def carried(self, owners: Owners) -> Owners:
        """Return the owners of a carry. A label becomes `SEVERAL`, because the carry takes its point to later steps."""
        return np.where(owners >= self._first, np.int32(SEVERAL), owners)

    def all(self, owners: Owners) -> Owners:
        """Return the owners of a stacked result, given the labelled owners of one step's result."""
        is_label = (owners >= self._first) & (owners != SEVERAL)
        if not is_label.any():
            return owners[None]
        sequences = np.stack([np.frombuffer(sequence, np.int32) for sequence in self._numbers], axis=1)
        numbers = np.where(is_label, owners - self._first, 0)
        return np.where(is_label, sequences[:, numbers], owners)


def _count_unstacked(inner: Sequence[Any], outer: Sequence[Any]) -> int:
    """Count a scan's inputs, or its outputs, that have no axis for the steps. These come before the stacked ones.

    `inner` holds the variables of the body, and `outer` holds those of the scan.
    """
    return sum(len(shape_of(inside)) == len(shape_of(outside)) for inside, outside in zip(inner, outer, strict=True))


def _with_trailing_axes(lineage: Lineage, shape: tuple[int, ...]) -> Lineage:
    """Broadcast the lineage of a loop's test to a carry of this shape. Under `vmap`, both start with batch axes."""
    sizes = lineage.owners.shape + (1,) * (len(shape) - len(lineage.shape))
    return dataclasses.replace(lineage, owners=lineage.owners.reshape(sizes), shape=shape)
