"""The host's side of a streamed `OperatorBatches`, which reads each batch from NumPy arrays or from files.

*Rows* are indices of functions, and *columns* are indices of query points.
"""

import operator
from typing import Any

import jax
import numpy as np

from luxpy.core.checks.values import check_values
from luxpy.core.errors import ShapeError, naming
from luxpy.core.padded import Padded
from luxpy.core.trees import Tree
from luxpy.data.files import counted_from, in_memory, pieces, take


def check_mask_shape(mask: tuple[int, ...], s: tuple[int, ...]) -> None:
    """Raise unless the shape of the mask is `(count, points)`, for targets of shape `s`."""
    if mask != s[:2]:
        raise ShapeError(
            f"expects `mask` of shape {s[:2]} for s of shape {s}, but got {mask}. "
            "Pass a mask with one entry for each point of each function."
        )


class OnHost:
    """The arrays of a streamed `OperatorBatches`. Each is a NumPy array or an array in a file."""

    def __init__(self, u: Tree, y: Any, s: Any, mask: Any) -> None:
        self.u = u
        self.y = y if y.ndim == 3 else in_memory(y)  # shared points are small, and every batch needs them
        self.s = s
        self.mask = mask
        if mask is None:
            return

        check_mask_shape(mask.shape, s.shape)
        is_used = np.zeros(s.shape[1], bool)  # for each point, whether it is real in any function
        for start, piece in pieces(mask):
            if piece.dtype != bool:
                with counted_from(start):
                    check_values(piece, _is_zero_or_one, "a boolean mask", "Use True for the real points.")
            is_used |= piece.any(axis=0)
        if y.ndim == 2:
            self.y = _zeroed(self.y, is_used)

    def by_function(self) -> Tree:
        """Return `(u, y, s, mask)`, with None in place of `y` if it has no row per function."""
        y = self.y if self.y.ndim == 3 else None
        return self.u, y, self.s, self.mask

    def shapes(self, functions: int, points: int) -> Tree:
        """Return the shapes and dtypes of a batch with these numbers of functions and points."""

        def with_leading(array: Any, *sizes: int) -> jax.ShapeDtypeStruct:
            shape = (*sizes, *array.shape[len(sizes) :])
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype))

        u = jax.tree.map(lambda leaf: with_leading(leaf, functions), self.u)
        y = with_leading(self.y, functions, points) if self.y.ndim == 3 else with_leading(self.y, points)
        s: Any = with_leading(self.s, functions, points)
        if self.mask is not None:
            mask = jax.ShapeDtypeStruct((functions, points), bool)
            s = Padded.tree_unflatten(None, (s, mask))
        return (u, y), s

    @naming("OperatorBatches")
    def read(self, rows: np.ndarray, columns: np.ndarray) -> Tree:
        """Read several batches and stack them, given `rows (batches, functions)` and `columns (batches, points)`."""
        functions = rows.shape[1]
        has_own_points = self.y.ndim == 3
        has_all_points = columns.shape[1] == self.s.shape[1]
        # The rows of all batches are read together, so each row needs the columns of its batch. None takes all columns.
        row_columns = None if has_all_points else columns.repeat(functions, axis=0)

        def select(array: Any, columns: np.ndarray | None = None) -> np.ndarray:
            values = take(array, rows.ravel(), columns, batch_size=functions)
            return values.reshape(*rows.shape, *values.shape[1:])

        y = select(self.y, row_columns) if has_own_points else self.y[columns]
        s: Any = select(self.s, row_columns)
        if self.mask is not None:
            mask = select(self.mask, row_columns).astype(bool)
            if has_own_points:
                y = _zeroed(y, mask)
            s = Padded.tree_unflatten(None, (s, mask))  # the constructor would move the arrays to the device
        u = jax.tree.map(select, self.u)
        return (u, y), s

    def read_one(self, rows: Any, columns: Any) -> Tree:
        """Read one batch, given `rows (functions,)` and `columns (points,)`."""
        stacked = self.read(np.asarray(rows)[None], np.asarray(columns)[None])
        return jax.tree.map(operator.itemgetter(0), stacked)


def _is_zero_or_one(values: np.ndarray) -> np.ndarray:
    return values * values == values


def _zeroed(y: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Set the coordinates of masked points to zero, because a NaN there would reach the gradient."""
    return np.where(mask[..., None], y, np.zeros((), y.dtype))
