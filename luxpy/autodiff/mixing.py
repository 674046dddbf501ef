"""The check that a traced function keeps its points independent, and the search for the operation that does not.

This is a dataflow analysis of the jaxpr. Each entry of each value gets an owner: the point that it depends on
(`owners.py`). A pass through the program (`walk.py`, `loops.py`) carries the owners from inputs to outputs, with one
rule per operation (`operations.py`). Only constants are evaluated, so the check needs no values of the coordinates.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from luxpy.autodiff.owners import NOBODY, Shape, compact, placed, reduced, shape_of
from luxpy.autodiff.trails import Status, Trail, Trails, ancestors, mixes
from luxpy.autodiff.walk import Walk
from luxpy.backend.jaxprs import body_of


class Fault(NamedTuple):
    """An operation because of which the points cannot be differentiated in one pass.

    Attributes:
        operation: The name of the operation's primitive.
        scopes: The named scopes around the operation, joined by slashes.
        status: `REVERSE_ONLY` or `MUTABLE` if that is the cause. Otherwise the operation mixes points.
    """

    operation: str
    scopes: str
    status: Status = Status.PROVEN


class Dependence:
    """The analysis of how a program's outputs depend on the points in its first input.

    Args:
        program: The result of `jax.make_jaxpr`.
        axes: The number of leading axes of the first input that enumerate the points.
        outputs: The number of outputs to analyse, counted from the first.
        order: The order of the highest derivative that will be taken. With 0, the dependence of the values is analysed
            instead, which also passes through integers, conditions and `stop_gradient`.

    Attributes:
        points: The shape of the axes that enumerate the points.
        trails: The trail of each analysed output.
    """

    def __init__(self, program: Any, axes: int, outputs: int, order: int) -> None:
        first, *others = body_of(program).invars
        shape = shape_of(first)
        self.points: Shape = shape[:axes]
        self.trails: Trails = [None] * outputs
        if 0 in shape:
            return
        point_numbers = np.arange(math.prod(self.points), dtype=np.int32)
        owners = point_numbers.reshape(self.points + (1,) * (len(shape) - axes))
        inputs: Trails = [Trail(owners, shape), *(None for _ in others)]
        walk = Walk(order, discrete=order == 0)
        self.trails = walk.follow(program, inputs)[:outputs]

    def fault(self) -> Fault | None:
        """Return the first operation that mixes or reorders points or that rules out forward mode, if there is one."""

        def is_blocked(trail: Trail) -> bool:
            return trail.status > Status.GUESSED

        def is_out_of_order(trail: Trail) -> bool:
            return not self._is_in_order(trail)

        for trail in filter(None, self.trails):
            if is_blocked(trail):
                return _origin(trail, is_blocked)._replace(status=trail.status)
            if mixes(trail):
                return _origin(trail, mixes)
            if is_out_of_order(trail):
                return _origin(trail, is_out_of_order)
        return None

    def doubt(self) -> Fault | None:
        """Return the first operation whose owners were guessed, if there is one.

        After a guess, the points may be mixed even though `fault` finds nothing.
        """

        def is_guessed(trail: Trail) -> bool:
            return trail.status >= Status.GUESSED

        for trail in filter(None, self.trails):
            if is_guessed(trail):
                return _origin(trail, is_guessed)
        return None

    def keeps_rows_apart(self) -> bool:
        """Return whether it is proven that row i of each output depends on no other point than point i."""
        for trail in filter(None, self.trails):
            rows = placed(np.arange(trail.shape[0]), [0], len(trail.shape))
            is_apart = (trail.owners == rows) | (trail.owners == NOBODY)
            if trail.status != Status.PROVEN or not is_apart.all():
                return False
        return True

    def picks_points(self) -> bool:
        """Return whether any value that the outputs depend on selects points, as `y[0]` does, or reorders them."""
        return any(not self._is_in_order(trail) or trail.operation == "gather" for trail in ancestors(self.trails))

    def _is_in_order(self, trail: Trail) -> bool:
        """Return whether a value holds all the points in their original order. `y[::-1]` and `y[:1]` do not."""
        owners = trail.owners
        for axis, size in enumerate(self.points):
            # The points are numbered in row-major order, so this gives each owner's index along the axis.
            stride = math.prod(self.points[axis + 1 :])
            positions = compact(np.where(owners == NOBODY, NOBODY, owners // stride % size))
            if size > 1 and not _counts_up(positions, trail.shape, size):
                return False
        return True


def _counts_up(positions: np.ndarray, shape: Shape, size: int) -> bool:
    """Return whether `positions`, which broadcasts to `shape`, holds the numbers 0 to `size - 1` in order."""
    candidates = [axis for axis, length in enumerate(shape) if length == size]
    for axis in candidates:
        rows = np.moveaxis(positions, axis, -1)
        if ((rows == np.arange(size)) | (rows == NOBODY)).all():
            return True
    if any(positions.shape[axis] > 1 for axis in candidates):
        return False

    # The axis of the points has been merged, split or repeated. Every position must still occur, and their first
    # occurrences must be in order.
    distinct, first_occurrences = np.unique(positions[positions != NOBODY], return_index=True)
    return len(distinct) == size and bool((np.diff(first_occurrences) > 0).all())


def _origin(trail: Trail, is_faulty: Callable[[Trail], bool]) -> Fault:
    """Go back from a faulty value to the operation that introduced the fault: none of its inputs is faulty."""
    while source := next(filter(is_faulty, trail.sources), None):
        trail = source
    scopes = "/".join(str(eqn.source_info.name_stack) for eqn in trail.place)
    return Fault(trail.operation, scopes)


def matching_axes(program: Any, index: int, axis: int) -> tuple[set[int | None], bool]:
    """Find the axes of a program's outputs that correspond to one axis of one input.

    An output axis corresponds to the input axis if its entry i depends on entry i of that input axis and on no other.

    Args:
        program: The result of `jax.make_jaxpr`.
        index: The position of the input among the program's inputs.
        axis: The axis of that input.

    Returns:
        A set with the corresponding axis of each output that depends on the input, or None for an output that has no
        such axis. The second result is true if the analysis needed no guess.
    """
    variables = body_of(program).invars
    shape = shape_of(variables[index])
    numbers = np.arange(shape[axis], dtype=np.int32)
    inputs: Trails = [None] * len(variables)
    inputs[index] = Trail(placed(numbers, [axis], len(shape)), shape)
    trails = [trail for trail in Walk(0, discrete=True).follow(program, inputs) if trail]

    def corresponding_axis(trail: Trail) -> int | None:
        axes = range(len(trail.shape))
        for candidate in axes:
            others = [other for other in axes if other != candidate]
            if np.array_equal(reduced(trail.owners, others), numbers):
                return candidate
        return None

    is_proven = all(trail.status == Status.PROVEN for trail in trails)
    return {corresponding_axis(trail) for trail in trails}, is_proven
