"""Reading the hook `lux_sample_axes`.

A *cut* is one way to split a model's input. It names one axis of each input array, or None for an array that stays
whole. All of these axes match the same axis of the output. There are at most two cuts: the batch, which matches axis 0
of the output, and the query points of an operator network, which match axis 1.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from luxpy.core.samples import is_shared, unshare
from luxpy.core.trees import Tree, structure_of

F = TypeVar("F", bound=Callable[..., Any])
Axes: TypeAlias = tuple[int | None, ...]  # one cut: the axis that is split in each input array, or None
Cuts: TypeAlias = dict[int, Axes]  # the key is the matching axis of the output


def layout_only(hook: F) -> F:
    """Mark a `lux_sample_axes` that only says where the samples are, because the layer's children may mix them."""
    vars(hook)["_is_layout_only"] = True
    return hook


def is_layout_only(hook: Callable[..., Any]) -> bool:
    """Return whether a `lux_sample_axes` has the mark of `layout_only`."""
    return getattr(hook, "_is_layout_only", False)


def declared_cuts(model: Any, x: Tree) -> Cuts:
    """Return the cuts that the model's `lux_sample_axes` names, without checking them."""
    x = unshare(x)
    cuts = {}
    for output_axis, prefix in enumerate(model.lux_sample_axes(x)):
        # Like `in_axes` of jax.vmap, `prefix` may give a single axis for a whole subtree of `x`.
        structure = structure_of(prefix, lambda axis: axis is None)
        axes: list[int | None] = []
        for axis, node in zip(structure.flatten_up_to(prefix), structure.flatten_up_to(x), strict=True):
            for leaf in jax.tree.leaves(node):
                rank = np.ndim(leaf)
                axes.append(None if axis is None or rank == 0 else axis % rank)
        cuts[output_axis] = tuple(axes)
    return cuts


def sparing_shared(axes: Axes, x: Tree) -> Axes:
    """Return the cut `axes`, with None in place of the axis of each `Shared` array."""

    def mark_leaves(node: Tree) -> Tree:
        return jax.tree.map(lambda _: is_shared(node), node)

    shared_flags = jax.tree.leaves(jax.tree.map(mark_leaves, x, is_leaf=is_shared))
    return tuple(None if shared else axis for axis, shared in zip(axes, shared_flags, strict=True))


def lengths_along(axes: Axes, leaves: Sequence[Any]) -> set[int]:
    """Return the lengths that the input's arrays have along a cut."""
    return {leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=False) if axis is not None}


def resized(leaves: Sequence[Any], axes: Axes, length: Any) -> list[jax.ShapeDtypeStruct]:
    """Return the shapes and dtypes of `leaves`, with `length` as the size of the axes of a cut."""
    shapes = [list(leaf.shape) for leaf in leaves]
    for shape, axis in zip(shapes, axes, strict=False):
        if axis is not None:
            shape[axis] = length
    return [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in zip(shapes, leaves, strict=True)]
