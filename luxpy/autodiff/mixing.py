"""Finding the operation, if any, by which a traced function lets one point affect another.

Each entry of each value gets an owner, the point that it depends on (`owners.py`). A walk through the program passes
the owners on (`walk.py`, `loops.py`), by one rule for each operation (`operations.py`). The function itself is not run.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from luxpy.autodiff.owners import NOBODY, Shape, compact, placed, reduced, shape_of
from luxpy.autodiff.trails import Status, Trail, Trails, ancestors, mixes
from luxpy.autodiff.walk import Walk
from luxpy.backend.jaxprs import body_of


class Fault(NamedTuple):
    """An operation that keeps the points from being treated together, and the named scopes around it.

    Unless `status` tells of another cause, the operation mixes points.
    """

    operation: str
    scopes: str
    status: Status = Status.PROVEN


class Dependence:
    """How the first few outputs of a traced program depend on the points in its first input.

    Args:
        program: The result of `jax.make_jaxpr`.
        axes: How many leading axes of the first input count points.
        outputs: How many outputs to look at.
        order: The highest derivative that will be taken. With 0 the values themselves are followed, also through
            integers, conditions and `stop_gradient`.
    """

    def __init__(self, program: Any, axes: int, outputs: int, order: int) -> None:
        first, *others = body_of(program).invars
        shape = shape_of(first)
        self.points: Shape = shape[:axes]
        self.trails: Trails = [None] * outputs
        if 0 not in shape:
            numbers = np.arange(math.prod(self.points), dtype=np.int32)
            start = Trail(numbers.reshape(self.points + (1,) * (len(shape) - axes)), shape)
            walk = Walk(order, discrete=order == 0)
            self.trails = walk.follow(program, [start, *(None for _ in others)])[:outputs]

    def fault(self) -> Fault | None:
        """Return the first operation that lets an output depend on another point than its own, or blocks the way."""
        for trail in filter(None, self.trails):
            if trail.status > Status.GUESSED:
                return _origin(trail, lambda source: source.status > Status.GUESSED)._replace(status=trail.status)
            if mixes(trail):
                return _origin(trail, mixes)
            if not self._is_in_order(trail):
                return _origin(trail, lambda source: not self._is_in_order(source))
        return None

    def doubt(self) -> Fault | None:
        """Return the first operation at which the owners were guessed. With one, points may mix without a `fault`."""

        def is_guessed(trail: Trail) -> bool:
            return trail.status >= Status.GUESSED

        return next((_origin(trail, is_guessed) for trail in self.trails if trail and is_guessed(trail)), None)

    def picks_points(self) -> bool:
        """Tell whether any value on the way singles out some points, as `y[0]` does, or reorders them."""
        return any(not self._is_in_order(trail) or trail.operation == "gather" for trail in ancestors(self.trails))

    def _is_in_order(self, trail: Trail) -> bool:
        """Tell whether each entry stands where its point does, which it does not in `y[::-1]` or `y[:1]`."""
        owners = trail.owners
        for axis, size in enumerate(self.points):
            stride = math.prod(self.points[axis + 1 :])
            positions = compact(np.where(owners == NOBODY, NOBODY, owners // stride % size))
            if size > 1 and not _counts_up(positions, trail.shape, size):
                return False
        return True


def _counts_up(positions: np.ndarray, shape: Shape, size: int) -> bool:
    """Tell whether an array holds the positions along an axis of the points, which has this size, in their order."""
    candidates = [axis for axis, length in enumerate(shape) if length == size]
    for axis in candidates:
        rows = np.moveaxis(positions, axis, -1)
        if ((rows == np.arange(size)) | (rows == NOBODY)).all():
            return True
    if any(positions.shape[axis] > 1 for axis in candidates):
        return False
    # The points' axis has been merged, split or repeated. Each position must be there, after the ones before it.
    found, firsts = np.unique(positions[positions != NOBODY], return_index=True)
    return len(found) == size and bool((np.diff(firsts) > 0).all())


def _origin(trail: Trail, is_faulty: Callable[[Trail], bool]) -> Fault:
    """Go back from a faulty value to one whose sources are all sound."""
    while source := next(filter(is_faulty, trail.sources), None):
        trail = source
    return Fault(trail.operation, "/".join(str(eqn.source_info.name_stack) for eqn in trail.place))


def matching_axes(program: Any, index: int, axis: int) -> tuple[set[int | None], bool]:
    """Follow the values along one axis of one input of a traced program.

    Returns:
        For each output that depends on the input, the axis whose entries each depend on their own entry of that input
        axis alone, or None if there is none. And whether that is proven, not guessed.
    """
    inputs = body_of(program).invars
    shape = shape_of(inputs[index])
    numbers = np.arange(shape[axis], dtype=np.int32)
    start = Trail(placed(numbers, [axis], len(shape)), shape)
    given: Trails = [start if at == index else None for at in range(len(inputs))]
    trails = [trail for trail in Walk(0, discrete=True).follow(program, given) if trail]

    def axis_of(trail: Trail) -> int | None:
        axes = range(len(trail.shape))
        others = ([other for other in axes if other != kept] for kept in axes)
        in_order = (np.array_equal(reduced(trail.owners, rest), numbers) for rest in others)
        return next(itertools.compress(axes, in_order), None)

    return set(map(axis_of, trails)), all(trail.status == Status.PROVEN for trail in trails)
