"""The answer of the analysis: the points of a program are independent, they are mixed, or that is unknown.

Each entry of each value gets an owner (`owners.py`). A pass through the program (`walk.py`, `loops.py`) carries the
owners from the inputs to the outputs, with one rule per operation (`operations.py`).
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from luxpy.autodiff.dependence.lineage import Lineage, Lineages, Status, ancestors, mixes
from luxpy.autodiff.dependence.outline import layer_in
from luxpy.autodiff.dependence.owners import NOBODY, Shape, compact, placed, reduced
from luxpy.autodiff.dependence.walk import Walk
from luxpy.backend.jaxprs import body_of, shape_of


class Verdict(enum.Enum):
    """Whether the output at one point depends on other points."""

    INDEPENDENT = enum.auto()
    MIXED = enum.auto()  # this includes reordering or dropping points
    UNKNOWN = enum.auto()


class Cause(NamedTuple):
    """The operation because of which the points are not proven to be independent.

    Attributes:
        operation: The name of the operation's primitive.
        path: The path of the innermost layer around the operation, if the trace was made under `naming_layers`.
        layer: The name of that layer, for a message.
        status: `PROVEN` if the operation mixes points, and otherwise why it could not be analysed.
    """

    operation: str
    path: str
    layer: str
    status: Status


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
        lineages: The lineage of each analysed output.
        verdict: The answer.
        cause: The reason for any answer other than `INDEPENDENT`.
    """

    def __init__(self, program: Any, axes: int, outputs: int, order: int) -> None:
        shape = shape_of(body_of(program).invars[0])
        self.points: Shape = shape[:axes]
        numbers = np.arange(math.prod(self.points), dtype=np.int32)
        owners = numbers.reshape(self.points + (1,) * (len(shape) - axes))
        self.lineages = _follow(program, 0, Lineage(owners, shape), order)[:outputs]
        self.verdict, self.cause = self._judge()

    def _judge(self) -> tuple[Verdict, Cause | None]:
        def is_blocked(lineage: Lineage) -> bool:
            return lineage.status > Status.UNKNOWN

        def is_unknown(lineage: Lineage) -> bool:
            return lineage.status == Status.UNKNOWN

        def is_out_of_order(lineage: Lineage) -> bool:
            return not is_unknown(lineage) and not self._is_in_order(lineage)

        for is_faulty, verdict in (
            (is_blocked, Verdict.UNKNOWN),
            (mixes, Verdict.MIXED),
            (is_out_of_order, Verdict.MIXED),
            (is_unknown, Verdict.UNKNOWN),
        ):
            for lineage in filter(None, self.lineages):
                if is_faulty(lineage):
                    return verdict, _cause(lineage, is_faulty, verdict)
        return Verdict.INDEPENDENT, None

    def picks_points(self) -> bool:
        """Return whether any value that the outputs depend on selects points, as `y[0]` does, or reorders them."""
        return any(not self._is_in_order(value) or value.operation == "gather" for value in ancestors(self.lineages))

    def _is_in_order(self, lineage: Lineage) -> bool:
        """Return whether a value holds all the points in their original order. `y[::-1]` and `y[:1]` do not."""
        owners = lineage.owners
        for axis, size in enumerate(self.points):
            # The points are numbered in row-major order, so this gives each owner's index along the axis.
            stride = math.prod(self.points[axis + 1 :])
            positions = compact(np.where(owners == NOBODY, NOBODY, owners // stride % size))
            if size > 1 and not _counts_up(positions, lineage.shape, size):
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


def _cause(lineage: Lineage, is_faulty: Callable[[Lineage], bool], verdict: Verdict) -> Cause:
    """Go back from a faulty value to the operation that introduced the fault: none of its inputs is faulty."""
    while source := next(filter(is_faulty, lineage.sources), None):
        lineage = source
    status = Status.PROVEN if verdict == Verdict.MIXED else lineage.status
    return Cause(lineage.operation, *layer_in(lineage.place), status)


def _follow(program: Any, index: int, lineage: Lineage, order: int) -> Lineages:
    """Return the lineages of a program's outputs, if only its input number `index` depends on the points."""
    inputs: Lineages = [None] * len(body_of(program).invars)
    if 0 not in lineage.shape:
        inputs[index] = lineage
    return Walk(order, discrete=order == 0).follow(program, inputs)


def matching_axes(program: Any, index: int, axis: int) -> set[int | None]:
    """Find the axes of a program's outputs that correspond to one axis of one input.

    An output axis corresponds to the input axis if it is proven that the value of its entry i depends on no other entry
    of the input axis than entry i.

    Args:
        program: The result of `jax.make_jaxpr`.
        index: The position of the input among the program's inputs.
        axis: The axis of that input.

    Returns:
        A set with the corresponding axis of each output that depends on the input, or None for an output that has no
        such axis.
    """
    shape = shape_of(body_of(program).invars[index])
    numbers = np.arange(shape[axis], dtype=np.int32)

    def corresponding_axis(output: Lineage) -> int | None:
        axes = range(len(output.shape))
        for candidate in axes:
            if output.status == Status.PROVEN and output.shape[candidate] == len(numbers):
                owners = reduced(output.owners, [other for other in axes if other != candidate])
                if ((owners == numbers) | (owners == NOBODY)).all():
                    return candidate
        return None

    outputs = _follow(program, index, Lineage(placed(numbers, [axis], len(shape)), shape), order=0)
    return {corresponding_axis(output) for output in outputs if output}
