"""Which arrays of a batch have an axis of samples. All that cuts data into pieces goes by this."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from luxpy.core.trees import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Shared:
    """Marks an array that every batch gets whole, such as the query points of a DeepONet.

    `DataLoader`, `fit` and `predict` do not cut it, and models and objectives see the bare array.
    """

    array: Any


def is_shared(node: Any) -> bool:
    """Tell whether a node of a tree is marked `Shared`."""
    return isinstance(node, Shared)


def unshare(tree: Tree) -> Tree:
    """Take the `Shared` marks off a tree."""
    return jax.tree.map(lambda node: node.array if is_shared(node) else node, tree, is_leaf=is_shared)


def map_samples(f: Callable[[Any], Any], tree: Tree) -> Tree:
    """Apply `f` to every array of a tree that is not `Shared`."""
    return jax.tree.map(lambda node: node if is_shared(node) else f(node), tree, is_leaf=is_shared)


def sample_arrays(tree: Tree) -> list[Any]:
    """Return the arrays of a tree that are not `Shared`."""
    return [node for node in jax.tree.leaves(tree, is_leaf=is_shared) if not is_shared(node)]
