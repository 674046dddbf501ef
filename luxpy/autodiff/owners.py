"""Owners: for each entry of an array, the one point that it depends on.

An array's owners are a NumPy array with as many axes. An entry is a point's number, or `NOBODY`, or `SEVERAL`. An axis
along which nothing changes has size 1, as in broadcasting, so a hidden layer of any width costs one number a point.
Owners may claim a dependence that is not there, but they never leave one out.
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


def shape_of(atom: Any) -> Shape:
    """Return the shape of a traced program's variable or literal."""
    return getattr(atom.aval, "shape", ())


def unowned(ndim: int) -> Owners:
    """Return the owners of an array that depends on no point."""
    return np.full((1,) * ndim, NOBODY, np.int32)


def several() -> Owners:
    """Return the owners of a value, of any shape, of which the worst is assumed."""
    return np.array(SEVERAL, np.int32)


def is_mixed(owners: Owners) -> bool:
    """Tell whether some entry depends on several points."""
    return bool(owners.max() == SEVERAL)


def compact(owners: Owners) -> Owners:
    """Shrink to size 1 each axis along which the owners are all equal."""
    for axis, size in enumerate(owners.shape):
        if size == 1:
            continue
        first, last = taken(owners, axis, slice(1)), taken(owners, axis, slice(-1, None))
        if (first == last).all() and (first == owners).all():  # the first test spares most arrays the second
            owners = first.copy()
    return owners


def spread(owners: Owners, shape: Shape, axes: Iterable[int]) -> Owners:
    """Give these axes the full size that they have in `shape`."""
    sizes = list(owners.shape)
    for axis in axes:
        sizes[axis] = shape[axis]
    return np.broadcast_to(owners, sizes)


def _unsigned(owners: Owners) -> np.ndarray:
    """Read `NOBODY` as the largest number, so that a minimum passes over it."""
    return owners.view(np.uint32)


def _settle(highest: Any, lowest: Any) -> Owners:
    """Return the owners of entries whose inputs have owners from `lowest`, which is unsigned, to `highest`."""
    return np.where(_unsigned(np.asarray(highest)) == lowest, highest, np.int32(SEVERAL))


def join(*parts: Owners) -> Owners:
    """Return the owners of a result whose every entry depends on the same entry of each part."""

    def pair(a: Owners, b: Owners) -> Owners:
        return a if a is b else _settle(np.maximum(a, b), np.minimum(_unsigned(a), _unsigned(b)))

    return functools.reduce(pair, parts)


def across(owners: Owners, axes: Iterable[int]) -> Owners:
    """Return the owners of a result that works across these axes. They stay, with size 1."""
    varied = tuple(axis for axis in axes if owners.shape[axis] > 1)
    if not varied:
        return owners
    return _settle(owners.max(varied, keepdims=True), _unsigned(owners).min(varied, keepdims=True))


def reduced(owners: Owners, axes: Sequence[int]) -> Owners:
    """Return the owners of a result that works across these axes, and does not have them."""
    return across(owners, axes).squeeze(tuple(axes))


def scattered(owners: Owners, positions: Sequence[np.ndarray], shape: Shape) -> Owners:
    """Return the owners of an array of this shape, to which each entry is added at its position."""
    owners, *index = (part.ravel() for part in np.broadcast_arrays(owners, *positions))
    highest = np.full(shape, NOBODY, np.int32)
    lowest = _unsigned(highest.copy())
    np.maximum.at(highest, tuple(index), owners)
    np.minimum.at(lowest, tuple(index), _unsigned(owners))
    return _settle(highest, lowest)


def placed(owners: Owners, axes: Sequence[int], ndim: int) -> Owners:
    """Make axis k the axis `axes[k]` of an array with `ndim` axes."""
    sizes = [1] * ndim
    for axis, size in zip(axes, owners.shape, strict=True):
        sizes[axis] = size
    return owners.transpose(sorted(range(len(axes)), key=axes.__getitem__)).reshape(sizes)


def leading(owners: Owners, count: int, ndim: int) -> Owners:
    """Return the owners of a result with `ndim` axes that keeps the first `count` axes, and works across the rest."""
    return placed(reduced(owners, range(count, owners.ndim)), range(count), ndim)


def reshaped(owners: Owners, before: Shape, after: Shape) -> Owners:
    """Follow a reshape. It merges and splits axes within groups, and only a group that varies is spread."""

    def ends(shape: Shape) -> dict[int, int]:
        """Map each size of a leading block to the number of axes in it."""
        return {size: count for count, size in enumerate(itertools.accumulate(shape, operator.mul, initial=1))}

    old_ends, new_ends = ends(before), ends(after)
    cuts = [(0, 0), *((count, new_ends[size]) for size, count in old_ends.items() if size in new_ends)]
    sizes = [1] * len(after)
    for (old_start, new_start), (old_end, new_end) in itertools.pairwise(cuts):
        if any(size > 1 for size in owners.shape[old_start:old_end]):
            owners = spread(owners, before, range(old_start, old_end))
            sizes[new_start:new_end] = after[new_start:new_end]
    return owners.reshape(sizes)


def concatenated(parts: Sequence[Owners], lengths: Sequence[int], axis: int) -> Owners:
    """Follow a concatenation of parts with these lengths along `axis`."""
    if all(part.shape[axis] == 1 and np.array_equal(part, parts[0]) for part in parts):
        return parts[0]
    others = np.broadcast_shapes(*(part.shape[:axis] + part.shape[axis + 1 :] for part in parts))
    shapes = [(*others[:axis], length, *others[axis:]) for length in lengths]
    return np.concatenate([np.broadcast_to(part, shape) for part, shape in zip(parts, shapes, strict=True)], axis)


def taken(owners: Owners, axis: int, index: slice) -> Owners:
    """Follow a slice along one axis."""
    return owners if owners.shape[axis] == 1 else owners[(slice(None),) * axis + (index,)]
