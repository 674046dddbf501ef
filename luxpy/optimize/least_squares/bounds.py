"""Bounds on the params. A step is clipped to them, and a parameter that the gradient presses against one is held."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.errors import ArgumentError, ShapeError, StructureError
from luxpy.core.inputs import as_host_array
from luxpy.core.trees import describe
from luxpy.data.batch import is_pytree
from luxpy.optimize.least_squares.packing import Packing, real_size, without_vectors


class Bounds:
    """The lowest and the highest value of each entry of the vector of params. `bounds` is the user's argument."""

    def __init__(self, bounds: Any, packing: Packing) -> None:
        if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
            raise ArgumentError(
                f"expects a pair `(lower, upper)` for `bounds`, but got {describe(bounds)}. Each of the two is a "
                "number for all params, or a tree like the params."
            )
        lower, upper = (None, None) if bounds is None else bounds
        self._lower, lowest_start = _vectors("lower", lower, packing, -np.inf)
        self._upper, highest_start = _vectors("upper", upper, packing, np.inf)
        start = packing.start
        self._dtype = start.dtype
        is_outside = ~((lowest_start <= start) & (start <= highest_start)) & ~np.isnan(start)
        if is_outside.any():
            index = int(is_outside.argmax())
            raise ArgumentError(
                f"expects initial params within `bounds`, but {packing.name_of(index)} is {start[index]:g}, and its "
                f"bounds are {lowest_start[index]:g} and {highest_start[index]:g}. Start between the bounds."
            )
        # Equal bounds that the dtype cannot hold fix the parameter at the nearest number.
        is_fixed = self._lower > self._upper
        self._lower[is_fixed] = self._upper[is_fixed] = start[is_fixed]

    def clip(self, vector: np.ndarray) -> np.ndarray:
        """Return the nearest vector within the bounds, in the dtype of the params."""
        with np.errstate(over="ignore"):
            return np.clip(vector, self._lower, self._upper).astype(self._dtype)

    def holds(self, vector: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Tell for each parameter whether it is at a bound, and the loss would fall only beyond that bound."""
        return ((vector <= self._lower) & (gradient > 0)) | ((vector >= self._upper) & (gradient < 0))

    def move_inwards(self, vector: np.ndarray, distances: np.ndarray) -> None:
        """Move each bound that `vector` touches inwards by its distance."""
        distances = np.minimum(distances, (self._upper - self._lower) / 2)
        self._lower += np.where(vector <= self._lower, distances, 0)
        self._upper -= np.where(vector >= self._upper, distances, 0)


def _vectors(side: str, bound: Any, packing: Packing, unbounded: float) -> tuple[np.ndarray, np.ndarray]:
    """Return one side's bounds as a vector, rounded to the params' dtypes in two ways: inwards, and to the nearest."""
    inwards, nearest = [], []
    for (name, array), given in zip(packing.arrays.items(), _for_each_array(side, bound, packing), strict=True):
        given = np.asarray(as_host_array(unbounded if given is None else given), np.float64)
        try:
            exact = np.broadcast_to(given, array.shape).ravel()
        except ValueError:
            raise ShapeError(
                f"expects {side} bounds that broadcast to the shape {array.shape} of `{name or 'params'}`, but got "
                f"shape {given.shape}. Pass one number, or one for each entry."
            ) from None
        if jnp.issubdtype(array.dtype, jnp.complexfloating):
            if (exact != unbounded).any():
                raise ArgumentError(f"expects no bounds on `{name or 'params'}`, which is complex. Pass None for it.")
            exact = rounded = inner = np.full(real_size(array), unbounded)
        else:
            with np.errstate(over="ignore"):
                rounded = exact.astype(array.dtype)
                is_beyond = rounded < exact if unbounded < 0 else rounded > exact
                inner = np.where(is_beyond, np.nextafter(rounded, np.array(-unbounded, array.dtype)), rounded)
        inwards.append(inner.astype(np.float64))
        nearest.append(rounded.astype(np.float64))
    return np.concatenate(inwards), np.concatenate(nearest)


def _for_each_array(side: str, bound: Any, packing: Packing) -> list[Any]:
    """Return the entry of a tree of bounds that applies to each array of the params."""
    found: list[Any] = []

    def descend(bound: Any, params: Any) -> None:
        if bound is None or isinstance(params, jax.ShapeDtypeStruct) or not is_pytree(bound):
            found.extend([bound] * len(jax.tree.leaves(params)))
            return
        (children, structure), (subtrees, wanted) = _top_level(bound), _top_level(params)
        if structure != wanted:
            raise StructureError(
                f"expects the {side} bounds as a tree like the params, {wanted}, but got {structure}. Give every key. "
                "One number bounds a whole subtree, and None leaves it free."
            )
        for child, subtree in zip(children, subtrees, strict=True):
            descend(child, subtree)

    descend(without_vectors(bound), packing.layout)
    return found


def _top_level(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
