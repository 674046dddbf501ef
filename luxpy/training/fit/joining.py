"""Joining several validation batches into one large batch.

A *node* of a batch is an array, a `Padded` or a `Shared`. A *column* holds the corresponding node of every batch.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from luxpy.backend.leaves import is_key, numbers_of
from luxpy.core.padded import Padded, spread
from luxpy.core.samples import is_shared
from luxpy.core.trees import Tree, structure_of


def _is_whole(node: Any) -> bool:
    """Tell whether a pytree is a `Padded` or a `Shared`, which counts as a single node."""
    return isinstance(node, Padded) or is_shared(node)


def sample_nodes(batch: Tree) -> list[Any]:
    """Return the nodes of a batch that may have an axis of samples: all but the scalars and the `Shared` nodes."""
    nodes = jax.tree.leaves(batch, is_leaf=_is_whole)
    return [node for node in nodes if not is_shared(node) and shape_of(node)]


def shape_of(node: Any) -> tuple[int, ...]:
    """Return the shape of an array, or of the values of a `Padded`."""
    return np.shape(node.values if isinstance(node, Padded) else node)


def joined(batches: Sequence[Tree]) -> Tree | None:
    """Concatenate batches on the host along the axis of samples. Return None if they cannot be joined.

    `Padded` sequences are padded to the longest length. So is a plain array whose first two axes match a mask in every
    batch.
    """
    structure = structure_of(batches[0], _is_whole)
    if any(structure_of(batch, _is_whole) != structure for batch in batches):
        return None
    nodes_of_each_batch = [structure.flatten_up_to(batch) for batch in batches]
    columns = list(zip(*nodes_of_each_batch, strict=True))

    mask_shapes = []
    varies = []  # for each column, whether its nodes differ between the batches
    lengths = []  # for each column, the first axis of each node: `(length,)`, or `()` for a scalar
    for column in columns:
        if all(map(_is_sequences, column)):
            mask_shapes.append([node.mask.shape for node in column])
        varies.append(not all(_is_equal(column[0], node) for node in column[1:]))
        lengths.append([shape_of(node)[:1] for node in column])
    # The columns that vary show which lengths are numbers of samples. If none varies, every length counts.
    sample_lengths = list(itertools.compress(lengths, varies)) or lengths

    nodes = []
    for column, does_vary, length in zip(columns, varies, lengths, strict=True):
        has_samples = not is_shared(column[0]) and all(length) and length in sample_lengths
        if has_samples:
            node = _concatenated(column, mask_shapes)
        elif does_vary:
            return None
        else:  # a node that is the same in every batch, such as query points or a noise level, is kept once
            node = column[0]
        if node is None:
            return None
        nodes.append(node)
    return structure.unflatten(nodes)


def _is_sequences(node: Any) -> bool:
    """Tell whether a node is a `Padded` with a mask `(batch, time)`."""
    return isinstance(node, Padded) and node.mask.ndim == 2


def _is_equal(a: Any, b: Any) -> bool:
    """Tell whether two nodes have the same structure and the same values."""
    if structure_of(a) != structure_of(b):
        return False
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(np.array_equal(numbers_of(x), numbers_of(y)) for x, y in pairs)


def _concatenated(column: Sequence[Any], mask_shapes: list[list[tuple[int, ...]]]) -> Any:
    """Concatenate the nodes of one column, or return None if they do not match.

    `mask_shapes` has, for each column of `Padded` sequences, the shape of the mask in each batch.
    """
    if len(set(map(structure_of, column))) > 1 or any(map(is_key, column)):
        return None
    if isinstance(column[0], Padded):
        values = _concatenated([node.values for node in column], mask_shapes)
        mask = _concatenated([node.mask for node in column], mask_shapes)
        if values is None or mask is None:
            return None
        return Padded.tree_unflatten(None, (values, mask))
    if [array.shape[:2] for array in column] in mask_shapes:
        longest = max(array.shape[1] for array in column)
        column = [_padded_to(array, longest) for array in column]
    sample_shapes = {array.shape[1:] for array in column}
    return np.concatenate(column) if len(sample_shapes) == 1 else None


def _padded_to(array: Any, length: int) -> np.ndarray:
    """Append zeros along axis 1, the time axis, up to `length`."""
    widths = [(0, 0)] * array.ndim
    widths[1] = (0, length - array.shape[1])
    return np.pad(array, widths)


def steps_as_samples(batches: Sequence[Tree]) -> list[Tree] | None:
    """Reshape batches of unequal lengths or grids so that each time step or grid point is a sample.

    The results can then be joined. Every array keeps its number of axes: `(batch, time, features)` becomes
    `(batch * time, 1, features)`. Return None if the arrays of a batch disagree on the axes to merge, or if the batches
    differ only in their number of samples.
    """
    axes = 1 + _last_varying_axis(batches)  # the number of leading axes to merge

    def merge(leaf: Any) -> Any:
        if not np.ndim(leaf):
            return leaf
        ones = (1,) * (axes - 1)
        return np.reshape(leaf, (-1, *ones, *leaf.shape[axes:]))

    def with_mask_over_merged_axes(node: Any) -> Any:
        if not isinstance(node, Padded) or node.mask.ndim >= axes:
            return node
        mask = spread(node.mask, node.values.shape[:axes])
        return Padded.tree_unflatten(None, (node.values, mask))

    batches = [jax.tree.map(with_mask_over_merged_axes, batch, is_leaf=_is_whole) for batch in batches]
    for batch in batches:
        leading_shapes = {shape_of(node)[:axes] for node in sample_nodes(batch)}
        if len(leading_shapes) != 1:
            return None
    return [jax.tree.map(merge, batch) for batch in batches] if axes > 1 else None


def _last_varying_axis(batches: Sequence[Tree]) -> int:
    """Return the last axis on which the size of some array differs between the batches, or 0 if there is none."""
    leaves_of_each_batch = [jax.tree.leaves(batch) for batch in batches]
    last = 0
    for column in zip(*leaves_of_each_batch, strict=False):
        shapes = [np.shape(leaf) for leaf in column]
        for axis in range(min(map(len, shapes))):
            if len({shape[axis] for shape in shapes}) > 1:
                last = max(last, axis)
    return last
