"""Owners: for each entry of an array, the point that the entry depends on.

The owners of an array are an int32 NumPy array with the same number of axes. Each entry is the number of a point,
or `NOBODY` if the entry depends on no point, or `SEVERAL` if it depends on more than one.

An axis along which the owners do not change may have size 1, as in broadcasting. So a hidden layer of any width costs
one number per point.

Owners are conservative. They may report a dependence that does not exist, but they must not miss one that does.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

Owners: TypeAlias = np.ndarray
Shape: TypeAlias = tuple[int, ...]

NOBODY = -1
SEVERAL = np.iinfo(np.int32).max


def unowned(ndim: int) -> Owners:
    """Return the owners of an array that depends on no point."""
    return np.full((1,) * ndim, NOBODY, np.int32)


def several() -> Owners:
    """Return owners, for a value of any shape, that assume the worst: every entry depends on several points."""
    return np.array(SEVERAL, np.int32)


def is_mixed(owners: Owners) -> bool:
    """Return whether some entry depends on several points."""
    return bool(owners.max() == SEVERAL)


def compact(owners: Owners) -> Owners:
    """Shrink to size 1 every axis along which the owners do not change."""
    for axis, size in enumerate(owners.shape):
        if size == 1:
            continue
        first = taken(owners, axis, slice(1))
        last = taken(owners, axis, slice(-1, None))
        # The first comparison is cheap, and usually makes the second one unnecessary.
        if (first == last).all() and (first == owners).all():
            owners = first.copy()
    return owners


def spread(owners: Owners, shape: Shape, axes: Iterable[int]) -> Owners:
    """Broadcast these axes to the full size that they have in `shape`."""
    sizes = list(owners.shape)
    for axis in axes:
        sizes[axis] = shape[axis]
    return np.broadcast_to(owners, sizes)


def _unsigned(owners: Owners) -> np.ndarray:
    """View the owners as unsigned integers. `NOBODY` is then the largest number, so a minimum ignores it."""
    return owners.view(np.uint32)


def _settle(highest: Any, lowest: Any) -> Owners:
    """Combine groups of owners, given each group's signed maximum and its unsigned minimum.

    Both extremes ignore `NOBODY`, unless the group holds nothing else. So they are equal if the group has at most one
    owner, which is then the result. Otherwise the result is `SEVERAL`.
    """
    is_single = _unsigned(np.asarray(highest)) == lowest
    return np.where(is_single, highest, np.int32(SEVERAL))


def join(*parts: Owners) -> Owners:
    """Return the owners of an elementwise function of these parts."""

    def join_two(a: Owners, b: Owners) -> Owners:
        if a is b:
            return a
        return _settle(np.maximum(a, b), np.minimum(_unsigned(a), _unsigned(b)))

    return functools.reduce(join_two, parts)


def across(owners: Owners, axes: Iterable[int]) -> Owners:
    """Return the owners of a result that depends on all entries along these axes. The axes are kept, with size 1."""
    varying = tuple(axis for axis in axes if owners.shape[axis] > 1)
    if not varying:
        return owners
    highest = owners.max(varying, keepdims=True)
    lowest = _unsigned(owners).min(varying, keepdims=True)
    return _settle(highest, lowest)


def reduced(owners: Owners, axes: Sequence[int]) -> Owners:
    """Return the owners of a reduction, such as a sum, that removes these axes."""
    return across(owners, axes).squeeze(tuple(axes))


def scattered(owners: Owners, positions: Sequence[np.ndarray], shape: Shape) -> Owners:
    """Return the owners of `zeros(shape).at[positions].add(updates)`, given the owners of the updates."""
    owners, *index = (part.ravel() for part in np.broadcast_arrays(owners, *positions))
    highest = np.full(shape, NOBODY, np.int32)
    lowest = _unsigned(highest.copy())
    np.maximum.at(highest, tuple(index), owners)
    np.minimum.at(lowest, tuple(index), _unsigned(owners))
    return _settle(highest, lowest)


def placed(owners: Owners, axes: Sequence[int], ndim: int) -> Owners:
    """Move each axis k to position `axes[k]` of an array with `ndim` axes. The other axes have size 1."""
    sizes = [1] * ndim
    for axis, size in zip(axes, owners.shape, strict=True):
        sizes[axis] = size
    permutation = sorted(range(len(axes)), key=lambda k: axes[k])
    return owners.transpose(permutation).reshape(sizes)


def leading(owners: Owners, count: int, ndim: int) -> Owners:
    """Return the owners of a result with `ndim` axes that keeps the first `count` axes and combines all the others."""
    kept = reduced(owners, range(count, owners.ndim))
    return placed(kept, range(count), ndim)


def reshaped(owners: Owners, before: Shape, after: Shape) -> Owners:
    """Return the owners of an array that is reshaped from `before` to `after`.

    A reshape merges and splits axes within groups. From (6, 4, 5) to (2, 3, 20), the groups are (6,) to (2, 3), and
    (4, 5) to (20,). Only a group in which the owners vary is expanded to its full size.
    """

    def axis_counts(shape: Shape) -> dict[int, int]:
        """Map each product of leading sizes to the largest number of axes that has this product."""
        products = itertools.accumulate(shape, operator.mul, initial=1)
        return {product: count for count, product in enumerate(products)}

    # A group ends wherever the two shapes have the same product of leading sizes.
    new_counts = axis_counts(after)
    boundaries = [(0, 0)]
    for product, old_count in axis_counts(before).items():
        if product in new_counts:
            boundaries.append((old_count, new_counts[product]))

    sizes = [1] * len(after)
    for (old_start, new_start), (old_end, new_end) in itertools.pairwise(boundaries):
        if any(size > 1 for size in owners.shape[old_start:old_end]):
            owners = spread(owners, before, range(old_start, old_end))
            sizes[new_start:new_end] = after[new_start:new_end]
    return owners.reshape(sizes)


def concatenated(parts: Sequence[Owners], lengths: Sequence[int], axis: int) -> Owners:
    """Return the owners of a concatenation, whose parts have these lengths along `axis`."""
    if all(part.shape[axis] == 1 and np.array_equal(part, parts[0]) for part in parts):
        return parts[0]
    other_sizes = np.broadcast_shapes(*(part.shape[:axis] + part.shape[axis + 1 :] for part in parts))
    full_parts = [
        np.broadcast_to(part, (*other_sizes[:axis], length, *other_sizes[axis:]))
        for part, length in zip(parts, lengths, strict=True)
    ]
    return np.concatenate(full_parts, axis)


def taken(owners: Owners, axis: int, index: slice) -> Owners:
    """Return the owners of a slice along one axis."""
    if owners.shape[axis] == 1:
        return owners
    return owners[(slice(None),) * axis + (index,)]
