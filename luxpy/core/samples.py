"""`Shared`, which marks an array that has no sample axis, and helpers for code that splits data into batches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from luxpy.core.trees import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Shared:
    """Mark an array that every batch receives whole, such as the query points of a DeepONet.

    `DataLoader`, `fit` and `predict` split the other arrays along axis 0, but do not split a `Shared` array. Models and
    objectives receive the plain array, without the mark.

    Args:
        array: The array, of any shape.

    Examples:
        >>> functions, points = np.ones((6, 10)), np.ones((50, 1))
        >>> loader = lux.DataLoader((functions, lux.Shared(points)), batch_size=2)
        >>> [leaf.shape for leaf in jax.tree.leaves(next(iter(loader)))]
        [(2, 10), (50, 1)]
    """

    array: Any


def is_shared(node: Any) -> bool:
    """Return whether a node of a pytree is marked `Shared`."""
    return isinstance(node, Shared)


def unshare(tree: Tree) -> Tree:
    """Replace each `Shared` in a pytree with the array that it holds."""
    return jax.tree.map(lambda node: node.array if is_shared(node) else node, tree, is_leaf=is_shared)


def map_samples(f: Callable[[Any], Any], tree: Tree) -> Tree:
    """Apply `f` to every array of a tree that is not `Shared`."""
    return jax.tree.map(lambda node: node if is_shared(node) else f(node), tree, is_leaf=is_shared)


def sample_arrays(tree: Tree) -> list[Any]:
    """Return the arrays of a tree that are not `Shared`."""
    return [node for node in jax.tree.leaves(tree, is_leaf=is_shared) if not is_shared(node)]
