"""The rules that pass owners through reading and writing by index.

An index that is known at trace time is followed exactly. An unknown index may point anywhere along its axis.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from luxpy.autodiff.dependence.constants import Constants
from luxpy.autodiff.dependence.owners import (
    NOBODY,
    Owners,
    Shape,
    across,
    join,
    placed,
    reduced,
    scattered,
    spread,
    taken,
)
from luxpy.backend.jaxprs import shape_of


class _Windows:
    """Locates, within the operand, each entry of a gather's result or of a scatter's updates.

    XLA's gather and scatter move windows (slices) of the operand, and each row of the indices gives the start of one
    window. So the result, or the updates, have two kinds of axes. *Batch axes* select a window, and match the leading
    axes of the indices. *Window axes* run within a window, along an axis of the operand.

    Args:
        eqn: The gather or the scatter.
        shape: The shape of the gather's result, or of the scatter's updates.
        window_axes: The window axes of `shape`.
        dropped: The axes of the operand along which a window has size 1 and no window axis.
        indexed: The axis of the operand that each column of the indices refers to.
        paired: For each axis of the operand that `vmap` has added, the matching axis of the indices.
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
        self.operand_shape = shape_of(eqn.invars[0])
        self.indices = eqn.invars[1]
        self.shape = shape
        self.batch_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
        self.indexed = list(indexed)

        # `along` maps an axis of the operand to the axis of `shape` that runs along it. That is a window axis, or a
        # batch axis for an axis that `vmap` has added.
        windowed = [axis for axis in range(len(self.operand_shape)) if axis not in dropped and axis not in paired]
        self.along = dict(zip(windowed, window_axes, strict=True))
        for axis, index_axis in paired.items():
            self.along[axis] = self.batch_axes[index_axis]

    def is_whole(self, axis: int) -> bool:
        """Return whether the windows cover this axis of the operand completely, so that no index can shift them."""
        return axis in self.along and self.shape[self.along[axis]] == self.operand_shape[axis]

    def position(self, axis: int, constants: Constants) -> np.ndarray | None:
        """Return the position of each entry along an axis of the operand, or None if the index is unknown."""
        ndim = len(self.shape)
        if axis in self.along:
            length = self.shape[self.along[axis]]
            offset = placed(np.arange(length), [self.along[axis]], ndim)
        else:
            length = 1
            offset = np.zeros((1,) * ndim, int)
        if axis not in self.indexed or self.is_whole(axis):
            return offset

        start = constants.columns(self.indices)[self.indexed.index(axis)]
        if start is None:
            return None
        # JAX either clips or skips an index that is out of range. Assuming that it clips can only add a dependence.
        start = np.clip(start.astype(int), 0, self.operand_shape[axis] - length)
        return offset + placed(np.asarray(start), self.batch_axes, ndim)

    def from_indices(self, owners: Owners) -> Owners:
        """Return the owners that each entry inherits from its row of the indices, given the owners of the indices."""
        row_owners = reduced(owners, [owners.ndim - 1])
        return placed(row_owners, self.batch_axes, len(self.shape))


def gather(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    """Return the owners of `operand[indices]`."""
    operand, indices = inputs
    numbers = eqn.params["dimension_numbers"]
    windows = _Windows(
        eqn,
        shape_of(eqn.outvars[0]),
        window_axes=numbers.offset_dims,
        dropped=numbers.collapsed_slice_dims,
        indexed=numbers.start_index_map,
        paired=dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)),
    )
    first_entry = np.zeros((1,) * len(windows.shape), int)
    positions = []
    for axis, size in enumerate(operand.shape):
        position = windows.position(axis, constants) if size > 1 else None
        if position is None:
            # Any entry along this axis may be read. Combine their owners into one entry, and read that.
            operand = across(operand, [axis])
            position = first_entry
        positions.append(position)
    gathered = np.asarray(operand[tuple(positions)])
    return join(gathered, windows.from_indices(indices))


def scatter(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    """Return the owners of `operand.at[indices].set(updates)`, or of `.add` and the other updates.

    An updated entry also keeps its old owner, even where `.set` overwrites it.
    """
    operand, indices, updates = inputs
    numbers = eqn.params["dimension_numbers"]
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
        is_symbolic = not isinstance(size, int)
        position = None if is_uniform or is_symbolic else windows.position(axis, constants)
        if position is None:
            # An axis of size 1 broadcasts, so the update reaches every entry along it.
            positions.append(np.zeros((), int))
            sizes.append(1)
        else:
            positions.append(position)
            sizes.append(size)
    return join(operand, scattered(updates, positions, tuple(sizes)))


def _start(atom: Any, largest: int, constants: Constants) -> int | None:
    """Return the start of a dynamic slice, clipped to `[0, largest]` as XLA does, or None if it is unknown."""
    if not isinstance(largest, int):  # a symbolic size, in an export
        return None
    start = constants.value(atom)
    if start is None:
        return None
    return min(max(int(start), 0), largest)


def dynamic_slice(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    """Return the owners of `lax.dynamic_slice(operand, starts, sizes)`."""
    operand, *starts = inputs
    operand_shape, slice_shape = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    for axis, (size, length) in enumerate(zip(operand_shape, slice_shape, strict=True)):
        if length == size or operand.shape[axis] <= 1:
            continue
        start = _start(eqn.invars[1 + axis], size - length, constants)
        operand = across(operand, [axis]) if start is None else taken(operand, axis, slice(start, start + length))
    return join(operand, *starts)


def dynamic_update_slice(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    """Return the owners of `lax.dynamic_update_slice(operand, update, starts)`.

    An overwritten entry also keeps its old owner.
    """
    operand, update, *starts = inputs
    update = join(update, *starts)
    if update.max() == NOBODY:
        return operand

    operand_shape, update_shape = shape_of(eqn.invars[0]), shape_of(eqn.invars[1])
    for axis, (size, length) in enumerate(zip(operand_shape, update_shape, strict=True)):
        if length == size:
            continue
        start = _start(eqn.invars[2 + axis], size - length, constants)
        if start is None:
            update = across(update, [axis])
            continue
        margins = [(0, 0)] * update.ndim
        margins[axis] = (start, size - length - start)
        update = np.pad(spread(update, update_shape, [axis]), margins, constant_values=NOBODY)
    return join(operand, update)
