"""Reading the batches of a streamed `OperatorBatches` on the host."""

import operator
from typing import Any

import jax
import numpy as np

from luxpy.core.checks.values import check_values
from luxpy.core.errors import ShapeError, naming
from luxpy.core.padded import Padded
from luxpy.core.stored import counted_from, in_memory, pieces, take
from luxpy.core.trees import Tree


def check_mask_shape(mask: tuple[int, ...], s: tuple[int, ...]) -> None:
    """Require a mask over the functions and their points."""
    if mask != s[:2]:
        raise ShapeError(
            f"expects `mask` of shape {s[:2]} for s of shape {s}, but got {mask}. "
            "Give one entry for each point of each function."
        )


class OnHost:
    """The arrays of a streamed `OperatorBatches`, in NumPy or in their files."""

    def __init__(self, u: Tree, y: Any, s: Any, mask: Any) -> None:
        self.u, self.y, self.s, self.mask = u, y if y.ndim == 3 else in_memory(y), s, mask
        if mask is None:
            return
        check_mask_shape(mask.shape, s.shape)
        is_used = np.zeros(s.shape[1], bool)
        for start, piece in pieces(mask):
            if piece.dtype != bool:
                with counted_from(start):
                    check_values(piece, lambda m: m * m == m, "a boolean mask", "Use True for the real points.")
            is_used |= piece.any(axis=0)
        if y.ndim == 2:
            self.y = _zeroed(self.y, is_used)

    def by_function(self) -> Tree:
        """Return the arrays that have a row for each function."""
        return self.u, self.y if self.y.ndim == 3 else None, self.s, self.mask

    def shapes(self, functions: int, points: int) -> Tree:
        """Return the shapes and dtypes of a batch."""

        def like(array: Any, *sizes: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                (*sizes, *array.shape[len(sizes) :]), jax.dtypes.canonicalize_dtype(array.dtype)
            )

        y = like(self.y, functions, points) if self.y.ndim == 3 else like(self.y, points)
        s: Any = like(self.s, functions, points)
        if self.mask is not None:
            s = Padded.tree_unflatten(None, (s, jax.ShapeDtypeStruct((functions, points), bool)))
        return (jax.tree.map(lambda leaf: like(leaf, functions), self.u), y), s

    @naming("OperatorBatches")
    def read(self, rows: np.ndarray, columns: np.ndarray) -> Tree:
        """Return stacked batches, for `rows (batches, functions)` and `columns (batches, points)`."""
        functions = rows.shape[1]
        own_columns = None if columns.shape[1] == self.s.shape[1] else columns.repeat(functions, axis=0)

        def cut(array: Any, columns: np.ndarray | None = None) -> np.ndarray:
            values = take(array, rows.ravel(), columns, batch_size=functions)
            return values.reshape(*rows.shape, *values.shape[1:])

        y = cut(self.y, own_columns) if self.y.ndim == 3 else self.y[columns]
        s: Any = cut(self.s, own_columns)
        if self.mask is not None:
            mask = cut(self.mask, own_columns).astype(bool)
            y, s = _zeroed(y, mask) if self.y.ndim == 3 else y, Padded.tree_unflatten(None, (s, mask))
        return (jax.tree.map(cut, self.u), y), s

    def read_one(self, rows: Any, columns: Any) -> Tree:
        """Return one batch."""
        return jax.tree.map(operator.itemgetter(0), self.read(np.asarray(rows)[None], np.asarray(columns)[None]))


def _zeroed(y: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return points with zeros for the masked ones, since a NaN among those would reach the gradient."""
    return np.where(mask[..., None], y, np.zeros((), y.dtype))
