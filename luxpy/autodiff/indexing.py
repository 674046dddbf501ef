"""How reading and writing by index pass on owners.

An index that is known while tracing is followed exactly. Any other may point anywhere along its axis.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from luxpy.autodiff.constants import Constants
from luxpy.autodiff.owners import (
    NOBODY,
    Owners,
    Shape,
    across,
    join,
    placed,
    reduced,
    scattered,
    shape_of,
    spread,
    taken,
)


class _Windows:
    """Where in an operand lies each entry of a gather's result, or of a scatter's updates.

    That array has batch axes, one for each leading axis of the indices, and window axes, which run along the operand.
    """

    def __init__(
        self,
        eqn: JaxprEqn,
        shape: Shape,
        *,
        window_axes: Sequence[int],
        dropped: Sequence[int],
        indexed: Sequence[int],
        paired: dict[int, int],
    ) -> None:
        self.operand_shape, self.indices, self.shape = shape_of(eqn.invars[0]), eqn.invars[1], shape
        self.batch_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
        self.indexed = list(indexed)
        windowed = [axis for axis in range(len(self.operand_shape)) if axis not in dropped and axis not in paired]
        # For an axis of the operand, the axis that runs along it. Under `vmap` that is a batch axis.
        self.along = dict(zip(windowed, window_axes, strict=True))
        self.along.update({axis: self.batch_axes[index_axis] for axis, index_axis in paired.items()})

    def is_whole(self, axis: int) -> bool:
        """Tell whether each window covers this axis of the operand, so that no index can shift it."""
        return axis in self.along and self.shape[self.along[axis]] == self.operand_shape[axis]

    def position(self, axis: int, constants: Constants) -> np.ndarray | None:
        """Return each entry's position along an axis of the operand, or None if it is not known."""
        offset, length = np.zeros((1,) * len(self.shape), int), 1
        if axis in self.along:
            length = self.shape[self.along[axis]]
            offset = placed(np.arange(length), [self.along[axis]], len(self.shape))
        if axis not in self.indexed or self.is_whole(axis):
            return offset
        start = constants.columns(self.indices)[self.indexed.index(axis)]
        if start is None:
            return None
        # An index out of range is either clipped or left out. Clipping claims the more.
        start = np.clip(start.astype(int), 0, self.operand_shape[axis] - length)
        return offset + placed(np.asarray(start), self.batch_axes, len(self.shape))

    def from_indices(self, owners: Owners) -> Owners:
        """Return the owners that each entry gets from its index."""
        return placed(reduced(owners, [owners.ndim - 1]), self.batch_axes, len(self.shape))


def gather(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    """Follow `operand[indices]`."""
    numbers, (operand, indices) = eqn.params["dimension_numbers"], inputs
    windows = _Windows(
        eqn,
        shape_of(eqn.outvars[0]),
        window_axes=numbers.offset_dims,
        dropped=numbers.collapsed_slice_dims,
        indexed=numbers.start_index_map,
        paired=dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)),
    )
    first = np.zeros((1,) * len(windows.shape), int)
    positions = [windows.position(axis, constants) if size > 1 else None for axis, size in enumerate(operand.shape)]
    operand = across(operand, [axis for axis, position in enumerate(positions) if position is None])
    found = operand[tuple(first if position is None else position for position in positions)]
    return join(np.asarray(found), windows.from_indices(indices))


def scatter(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    """Follow `operand.at[indices].set(updates)`, and `add` and the like. An entry keeps its old owner too."""
    numbers, (operand, indices, updates) = eqn.params["dimension_numbers"], inputs
    windows = _Windows(
        eqn,
        shape_of(eqn.invars[2]),
        window_axes=numbers.update_window_dims,
        dropped=numbers.inserted_window_dims,
        indexed=numbers.scatter_dims_to_operand_dims,
        paired=dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)),
    )
    updates = join(updates, windows.from_indices(indices))
    if 0 in windows.shape or updates.max() == NOBODY:
        return operand
    if operand.ndim == 0:
        return join(operand, reduced(updates, range(updates.ndim)))
    positions, sizes = [], []
    for axis, size in enumerate(windows.operand_shape):
        is_uniform = windows.is_whole(axis) and updates.shape[windows.along[axis]] == 1
        position = None if is_uniform or not isinstance(size, int) else windows.position(axis, constants)
        positions.append(np.zeros((), int) if position is None else position)
        sizes.append(1 if position is None else size)
    return join(operand, scattered(updates, positions, tuple(sizes)))


def _start(atom: Any, room: int, constants: Constants) -> int | None:
    """Return where a dynamic slice starts, clipped as XLA clips it, or None if that is not known."""
    start = constants.value(atom) if isinstance(room, int) else None
    return None if start is None else min(max(int(start), 0), room)


def dynamic_slice(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    """Follow `lax.dynamic_slice`."""
    operand, *starts = inputs
    for axis, (size, length) in enumerate(zip(shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), strict=True)):
        if length != size and operand.shape[axis] > 1:
            start = _start(eqn.invars[1 + axis], size - length, constants)
            operand = across(operand, [axis]) if start is None else taken(operand, axis, slice(start, start + length))
    return join(operand, *starts)


def dynamic_update_slice(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    """Follow `lax.dynamic_update_slice`. An entry keeps its old owner too."""
    operand, update, *starts = inputs
    update, shape = join(update, *starts), shape_of(eqn.invars[1])
    if update.max() == NOBODY:
        return operand
    for axis, (size, length) in enumerate(zip(shape_of(eqn.invars[0]), shape, strict=True)):
        if length == size:
            continue
        start = _start(eqn.invars[2 + axis], size - length, constants)
        if start is None:
            update = across(update, [axis])
            continue
        margins = [(0, 0)] * update.ndim
        margins[axis] = (start, size - length - start)
        update = np.pad(spread(update, shape, [axis]), margins, constant_values=NOBODY)
    return join(operand, update)
