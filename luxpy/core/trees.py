"""Nested dicts, addressed by paths."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from luxpy.backend.leaves import Tree as Tree
from luxpy.backend.leaves import structure_of as structure_of

Path: TypeAlias = tuple[str, ...]


def subtree(tree: Tree, path: Path) -> Tree:
    """Return what lies at `path`, or None."""
    for name in path:
        tree = tree.get(name) if isinstance(tree, Mapping) else None
    return tree


def dotted(path: tuple[Any, ...]) -> str:
    """Write one of our paths, or one of JAX's key paths, as `branch.layer_1.weight`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_leaves(tree: Tree) -> dict[str, Any]:
    """Return a tree's leaves under their dotted paths."""
    return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def same_leaves(a: Tree, b: Tree) -> bool:
    """Tell whether two trees hold the very same arrays, as a layer's state does if the layer left it alone."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return structure_of(a) == structure_of(b) and all(x is y for x, y in pairs)


def describe(value: Any) -> str:
    """Say in a few words what a value is, for the "but got" of a message."""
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
