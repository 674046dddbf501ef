"""Noticing a write into plain dicts and lists.

A subclass of dict could warn in its own methods. But JAX takes a subclass for another kind of node, so it would not
match a plain dict in `jax.tree.map`, in optax or as a scan's carry. So the containers stay plain, and are watched.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import jax

from luxpy.core.errors import warn
from luxpy.core.trees import Tree, structure_of


class Watch:
    """Holds a new tree of arrays, from `make()`, and warns once if it is changed.

    The watch keeps the tree alive, so an array in it is freed only if a write has replaced or removed it. That warns
    at once. A write that frees no array, such as that of a new key, warns at the next `check`.
    """

    def __init__(self, make: Callable[[], Tree], message: str) -> None:
        self.tree, self._message, self._has_warned = make(), message, False
        this = weakref.ref(self)  # a cycle would keep the arrays until the next garbage collection

        def on_free(_: Any) -> None:
            if (watch := this()) is not None:
                watch._warn()

        self._structure = structure_of(self.tree)
        self._leaves = [weakref.ref(leaf, on_free) for leaf in jax.tree.leaves(self.tree)]
        self._own_references = self._references()

    def check(self) -> bool:
        """Warn if the tree has changed. Return whether a first write may still come, so that the watch is needed."""
        if self._is_changed():
            self._warn()
            return False
        return self._references() > self._own_references

    def _warn(self) -> None:
        if not self._has_warned:
            warn(self._message)
            self._has_warned = True

    def _is_changed(self) -> bool:
        try:
            leaves = self._structure.flatten_up_to(self.tree)
        except (TypeError, ValueError):  # other keys or another length
            return True
        return any(leaf is not original() for leaf, original in zip(leaves, self._leaves, strict=True))

    def _references(self) -> int:
        """Count the references to the tree's containers. Whoever can write into one adds to the count."""
        counts = []

        def count(node: Any) -> bool:
            is_singleton = node is None or (isinstance(node, tuple) and not node)
            if not (is_singleton or isinstance(node, jax.Array)):
                counts.append(sys.getrefcount(node))
            return False

        jax.tree.flatten(self.tree, is_leaf=count)
        return sum(counts)
