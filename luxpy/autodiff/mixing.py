"""Finding the operation, if any, by which a traced function lets one point affect another.

Each entry of each value gets an owner, the point that it depends on (`owners.py`). A walk through the program passes
the owners on (`walk.py`), by one rule for each operation (`operations.py`). The function itself is not run.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from luxpy.autodiff.owners import NOBODY, Shape, compact, is_mixed, shape_of
from luxpy.autodiff.walk import Status, Trail, Trails, Walk
from luxpy.core.jaxprs import body_of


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
            self.trails = Walk(order).follow(program, [start, *(None for _ in others)])[:outputs]

    @property
    def is_proven(self) -> bool:
        """Whether the owners are certain. If not, a program with no fault may still mix points."""
        return all(trail.status == Status.PROVEN for trail in self.trails if trail)

    def fault(self) -> Fault | None:
        """Return the first operation that lets an output depend on another point than its own, or blocks the way."""
        for trail in filter(None, self.trails):
            if trail.status > Status.GUESSED:
                return _origin(trail, lambda source: source.status > Status.GUESSED)._replace(status=trail.status)
            if is_mixed(trail.owners):
                return _origin(trail, lambda source: is_mixed(source.owners))
            if not self._is_in_order(trail):
                return _origin(trail, lambda source: not self._is_in_order(source))
        return None

    def picks_points(self) -> bool:
        """Tell whether any value on the way singles out some points, as `y[0]` does, or reorders them."""
        return any(
            not self._is_in_order(trail) or (trail.place and trail.place[-1].primitive.name == "gather")
            for trail in _ancestors(self.trails)
        )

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
    return Fault(trail.place[-1].primitive.name, "/".join(str(eqn.source_info.name_stack) for eqn in trail.place))


def _ancestors(trails: Trails) -> Iterator[Trail]:
    pending = [trail for trail in trails if trail]
    seen = set(pending)
    while pending:
        trail = pending.pop()
        yield trail
        pending += set(trail.sources) - seen
        seen.update(trail.sources)
