"""Detecting writes into plain dicts and lists, for the subtrees that a `ParamVector` returns.

A subclass of dict could warn from its own methods. But JAX treats a subclass as a different type of pytree node, which
would not match a plain dict in `jax.tree.map`, in optax or in a scan's carry. So the containers stay plain, and a
`Watch` observes them from outside.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import jax

from luxpy.core.errors import warn
from luxpy.core.trees import Tree, structure_of


class Watch:
    """Holds the pytree of new arrays that `make()` returns, and warns once if that pytree is modified.

    The watch keeps the pytree alive, so one of its arrays is freed only if a write has replaced or removed it. A weak
    reference to the array then warns immediately. A write that frees no array, such as adding a key, is found by the
    next `check`.
    """

    def __init__(self, make: Callable[[], Tree], message: str) -> None:
        self.tree = make()
        self._message = message
        self._has_warned = False
        weak_self = weakref.ref(self)  # a reference cycle would keep the arrays until the next garbage collection

        def on_free(_: Any) -> None:
            watch = weak_self()
            if watch is not None:
                watch._warn()

        self._structure = structure_of(self.tree)
        self._leaves = [weakref.ref(leaf, on_free) for leaf in jax.tree.leaves(self.tree)]
        self._own_references = self._references()

    def check(self) -> bool:
        """Warn if the pytree was modified. Return whether it is unmodified and other code can still write into it."""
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
        except (TypeError, ValueError):  # the keys or the length of a container have changed
            return True
        return any(leaf is not original() for leaf, original in zip(leaves, self._leaves, strict=True))

    def _references(self) -> int:
        """Sum the reference counts of the containers. Any code that can write into a container adds to the sum."""
        counts = []

        def count(node: Any) -> bool:
            is_singleton = node is None or (isinstance(node, tuple) and not node)
            if not (is_singleton or isinstance(node, jax.Array)):
                counts.append(sys.getrefcount(node))
            return False

        jax.tree.flatten(self.tree, is_leaf=count)
        return sum(counts)
