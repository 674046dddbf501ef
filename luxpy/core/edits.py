"""Edited copies of params and state. Nothing here changes the tree that it is given, or copies an array."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

from luxpy.core.trees import Path, Tree
from luxpy.core.vector import as_tree


def entries(tree: Tree, path: Path = ()) -> dict[Path, Any]:
    """Return all that nested dicts hold, by path. A list or tuple of arrays is one entry."""
    tree = as_tree(tree)
    if not isinstance(tree, Mapping):
        return {path: tree}
    return {at: entry for name, node in tree.items() for at, entry in entries(node, (*path, name)).items()}


def copied(tree: Tree) -> Tree:
    """Return the same arrays in new, plain dicts."""
    tree = as_tree(tree)
    return {name: copied(node) for name, node in tree.items()} if isinstance(tree, Mapping) else tree


def with_entries(tree: Tree, new: Mapping[Path, Any]) -> Tree:
    """Return a tree with entries added or replaced. The empty path stands for the whole tree."""
    root = {"tree": copied(tree)}
    for path, entry in new.items():
        *parents, last = "tree", *path
        node = root
        for name in parents:
            node = node.setdefault(name, {})
        node[last] = entry
    return root["tree"]


def nest(by_path: Mapping[Path, Any]) -> Tree:
    """Build nested dicts from their entries."""
    return with_entries({}, by_path)


def without(tree: Tree, paths: Collection[Path]) -> Tree:
    """Return a tree with entries taken out. A dict that loses all it held stays, empty."""
    tree = copied(tree)
    for *parents, last in paths:
        node = tree
        for name in parents:
            node = node[name]
        del node[last]
    return tree


def restricted(tree: Tree, like: Tree) -> Tree:
    """Return the part of a tree whose keys `like` has too."""
    return {name: restricted(tree[name], node) for name, node in like.items()} if isinstance(like, Mapping) else tree


def changes(new: Tree, old: Tree) -> Tree:
    """Return `new` with None for each array that is the very one in `old`.

    What passes through a JAX transform comes out as another array. If only the changes pass, a state that was left
    alone can still be told from one that was not.
    """
    return jax.tree.map(lambda leaf, before: None if leaf is before else leaf, new, old)


def with_changes(old: Tree, changed: Tree) -> Tree:
    """Undo `changes`."""
    return jax.tree.map(lambda before, leaf: before if leaf is None else leaf, old, changed)
