"""One batch as the data of every step, and helpers for the batches of any kind of data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from luxpy.backend.forms import flatten
from luxpy.core.inputs import as_host_tree, is_stored
from luxpy.core.samples import sample_arrays
from luxpy.core.trees import Tree
from luxpy.data.checksums import checksum
from luxpy.data.placement import Placement
from luxpy.data.protocol import MAX_STEPS, Chunk, Description, Feed, Part, Source


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OneBatch(Feed):
    """The same batch for every step."""

    leaves: list[Any]

    def pick(self, form: int, index: Any, run: list[Any]) -> list[Any]:
        return self.leaves


class BatchSource(Source):
    """The source for one batch, which stays on the device."""

    epoch = 1
    _feed: OneBatch | None
    _kept: list[Tree] | None

    def __init__(self, data: Any, placement: Placement) -> None:
        self._data = data
        self._placement = placement
        self._read()

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        if self._feed is None:
            lengths = [len(leaf) for leaf in sample_arrays(self._batch) if np.ndim(leaf)]
            self._placement.check_batch_size(lengths[0] if lengths else 1)
            self._feed = OneBatch(self._placement.put(self._leaves))
        return Chunk([Part(self._feed, (self._form,), 0, min(most, MAX_STEPS))])

    def validation_batches(self, run: Tree) -> list[Tree]:
        self._kept = self._kept or kept([self._batch], self._placement)
        return self._kept

    def describe(self, run: Any) -> Description:
        settings = {"kind": "one batch", "shapes": self._form.shapes}
        return Description(self._form, settings, {"values": checksum(self._batch)})

    def refresh(self) -> None:
        # The callback may have written into the batch or into its arrays. Arrays in files are read only once.
        if not any(is_stored(leaf) or isinstance(leaf, Mapping) for leaf in jax.tree.leaves(self._data)):
            self._read()

    def _read(self) -> None:
        self._batch = as_batch(self._data)
        self._leaves, self._form = flatten(self._batch)
        self._feed = self._kept = None


def as_batch(data: Any) -> Tree:
    """Return one batch as a pytree of arrays."""
    return as_host_tree(as_tree(data))


def as_tree(data: Any) -> Tree:
    """Convert a mapping that is not a pytree, such as an open .npz or HDF5 file, to a dict."""
    return dict(data) if isinstance(data, Mapping) and not is_pytree(data) else data


def is_pytree(value: Any) -> bool:
    """Tell whether a value is a container that JAX can flatten, and not a leaf."""
    return jax.tree_util.is_tree_node(type(value))


def size_in_bytes(tree: Tree) -> int:
    """Return the total size of a pytree's leaves. A Python number counts as 8 bytes."""
    return sum(getattr(leaf, "nbytes", 8) for leaf in jax.tree.leaves(tree))


def kept(batches: list[Tree], placement: Placement) -> list[Tree]:
    """Return validation batches that every evaluation will use again. They go to the device if there is room."""
    if size_in_bytes(batches) > placement.room():
        return batches
    return jax.tree.map(lambda leaf: placement.put(leaf) if np.ndim(leaf) else leaf, batches)
