"""Functions that return edited copies of params or state. They neither modify their arguments nor copy arrays."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

from luxpy.core.trees import Path, Tree
from luxpy.core.vector import as_tree


def entries(tree: Tree, path: Path = ()) -> dict[Path, Any]:
    """Flatten nested dicts to `{path: entry}`. A list or tuple of arrays is one entry."""
    tree = as_tree(tree)
    if not isinstance(tree, Mapping):
        return {path: tree}
    by_path: dict[Path, Any] = {}
    for name, node in tree.items():
        by_path.update(entries(node, (*path, name)))
    return by_path


def copied(tree: Tree) -> Tree:
    """Return a copy of nested dicts, made of new plain dicts that hold the same arrays."""
    tree = as_tree(tree)
    return {name: copied(node) for name, node in tree.items()} if isinstance(tree, Mapping) else tree


def with_entries(tree: Tree, new: Mapping[Path, Any]) -> Tree:
    """Return a copy of `tree` with entries added or replaced. The empty path replaces the whole tree."""
    root = {"tree": copied(tree)}
    for path, entry in new.items():
        *parents, last = "tree", *path
        node = root
        for name in parents:
            node = node.setdefault(name, {})
        node[last] = entry
    return root["tree"]


def nest(by_path: Mapping[Path, Any]) -> Tree:
    """Build nested dicts from `{path: entry}`."""
    return with_entries({}, by_path)


def without(tree: Tree, paths: Collection[Path]) -> Tree:
    """Return a copy of `tree` without the entries at `paths`. A dict that becomes empty is kept."""
    tree = copied(tree)
    for *parents, last in paths:
        node = tree
        for name in parents:
            node = node[name]
        del node[last]
    return tree


def restricted(tree: Tree, like: Tree) -> Tree:
    """Return the part of `tree` whose keys are also in `like`."""
    return {name: restricted(tree[name], node) for name, node in like.items()} if isinstance(like, Mapping) else tree


def changes(new: Tree, old: Tree) -> Tree:
    """Return `new` with None in place of each leaf that is the same object as in `old`.

    A JAX transform returns a new array object even for an input that it does not change. Returning only the changes
    preserves the identity of the other leaves, which is how `same_leaves` detects an unchanged state.
    """
    return jax.tree.map(lambda leaf, before: None if leaf is before else leaf, new, old)


def with_changes(old: Tree, changed: Tree) -> Tree:
    """Return the full tree, given `old` and the result of `changes(new, old)`."""
    return jax.tree.map(lambda before, leaf: before if leaf is None else leaf, old, changed)
