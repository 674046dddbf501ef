"""Making one big batch from several."""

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
    return isinstance(node, Padded) or is_shared(node)


def sample_nodes(batch: Tree) -> list[Any]:
    """Return a batch's arrays and `Padded`s that have an axis of samples."""
    nodes = jax.tree.leaves(batch, is_leaf=_is_whole)
    return [node for node in nodes if not is_shared(node) and shape_of(node)]


def shape_of(node: Any) -> tuple[int, ...]:
    """Return the shape of an array, or of the values of a `Padded`."""
    return np.shape(node.values if isinstance(node, Padded) else node)


def joined(batches: Sequence[Tree]) -> Tree | None:
    """Return the batch that has all the samples of some batches on the host, or None if there is none.

    Padded sequences are padded further, to the longest. So is a plain array that has a mask's two axes in every batch.
    """
    structure = structure_of(batches[0], _is_whole)
    if any(structure_of(batch, _is_whole) != structure for batch in batches):
        return None
    columns = list(zip(*map(structure.flatten_up_to, batches), strict=True))
    masks = [[node.mask.shape for node in column] for column in columns if all(map(_is_sequences, column))]
    varies = [not all(_is_equal(column[0], node) for node in column[1:]) for column in columns]
    lengths = [[shape_of(node)[:1] for node in column] for column in columns]
    lengths_of_samples = list(itertools.compress(lengths, varies)) or lengths

    nodes = []
    for column, does_vary, length in zip(columns, varies, lengths, strict=True):
        # What is the same in every batch, and has no axis of samples, is kept once: query points, or a noise level.
        if is_shared(column[0]) or not all(length) or length not in lengths_of_samples:
            nodes.append(None if does_vary else column[0])
        else:
            nodes.append(_concatenated(column, masks))
    return None if any(node is None for node in nodes) else structure.unflatten(nodes)


def _is_sequences(node: Any) -> bool:
    return isinstance(node, Padded) and node.mask.ndim == 2


def _is_equal(a: Any, b: Any) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return structure_of(a) == structure_of(b) and all(np.array_equal(numbers_of(x), numbers_of(y)) for x, y in pairs)


def _concatenated(column: Sequence[Any], masks: list[list[tuple[int, ...]]]) -> Any:
    if len(set(map(structure_of, column))) > 1 or any(map(is_key, column)):
        return None
    if isinstance(column[0], Padded):
        values, mask = (_concatenated([getattr(node, name) for node in column], masks) for name in ("values", "mask"))
        return None if values is None or mask is None else Padded.tree_unflatten(None, (values, mask))
    if [array.shape[:2] for array in column] in masks:
        longest = max(array.shape[1] for array in column)
        widths = [[(0, 0), (0, longest - array.shape[1]), *[(0, 0)] * (array.ndim - 2)] for array in column]
        column = list(map(np.pad, column, widths))
    return np.concatenate(column) if len({array.shape[1:] for array in column}) == 1 else None


def steps_as_samples(batches: Sequence[Tree]) -> list[Tree] | None:
    """Return batches of unequal lengths or grids with each step or point as a sample, so that they can be joined.

    Every array keeps its number of axes: `(batch, time, features)` becomes `(batch * time, 1, features)`.
    """
    columns = zip(*([np.shape(leaf) for leaf in jax.tree.leaves(batch)] for batch in batches), strict=False)
    varying = [
        axis for shapes in columns for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1
    ]
    axes = 1 + max(varying, default=0)

    def merge(leaf: Any) -> Any:
        return np.reshape(leaf, (-1, *[1] * (axes - 1), *leaf.shape[axes:])) if np.ndim(leaf) else leaf

    def with_long_mask(node: Any) -> Any:
        if not isinstance(node, Padded) or node.mask.ndim >= axes:
            return node
        return Padded.tree_unflatten(None, (node.values, spread(node.mask, node.values.shape[:axes])))

    batches = [jax.tree.map(with_long_mask, batch, is_leaf=_is_whole) for batch in batches]
    for batch in batches:
        if len({shape_of(node)[:axes] for node in sample_nodes(batch)}) != 1:
            return None
    return [jax.tree.map(merge, batch) for batch in batches] if axes > 1 else None
