"""Helpers for nested dicts. A path is a tuple of keys, such as `("branch", "layer_1", "weight")`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from luxpy.backend.leaves import Tree as Tree
from luxpy.backend.leaves import structure_of as structure_of

Path: TypeAlias = tuple[str, ...]


def subtree(tree: Tree, path: Path) -> Tree:
    """Return the entry of nested dicts at `path`, or None if there is no such entry."""
    for name in path:
        tree = tree.get(name) if isinstance(tree, Mapping) else None
    return tree


def dotted(path: tuple[Any, ...]) -> str:
    """Format a path, or a JAX key path, as `branch.layer_1.weight`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_leaves(tree: Tree) -> dict[str, Any]:
    """Return the leaves of a pytree in a dict, keyed by their dotted paths."""
    return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def same_leaves(a: Tree, b: Tree) -> bool:
    """Return whether two pytrees have the same structure and the same leaf objects, as an unchanged state does."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return structure_of(a) == structure_of(b) and all(x is y for x, y in pairs)


def describe(value: Any) -> str:
    """Describe a value in a few words, for the "but got ..." part of a message."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return f"an array of shape {value.shape}"
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)[:8]}" if value else "an empty dict"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None or isinstance(value, int | float | complex | str | np.generic):
        return repr(value)
    return f"a {type(value).__name__}"
