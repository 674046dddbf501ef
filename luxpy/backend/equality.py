"""Hashable cache keys for arbitrary Python objects.

JAX looks up compiled code by the equality of static arguments. Python's `==` is too loose for that (`2 == 2.0`), and
too strict for objects such as `functools.partial`, which compare by identity.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax


class Same:
    """A hashable reference to an object. Two references are equal only if they point to the same object."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.target is self.target

    def __hash__(self) -> int:
        return id(self.target)


class ComparedByContents:
    """The base class for objects that are their own key, because their `==` compares the type and the contents."""


def key_of(value: Any) -> Any:
    """Return a hashable key made of the type and contents of `value`. Other unhashable objects compare by identity."""
    if isinstance(value, ComparedByContents):
        return value
    if isinstance(value, tuple | list):
        return type(value), tuple(map(key_of, value))
    if isinstance(value, Mapping):
        return dict, tuple((name, key_of(entry)) for name, entry in value.items())
    if isinstance(value, functools.partial):
        return functools.partial, key_of((value.func, value.args, sorted(value.keywords.items())))
    if isinstance(value, float | complex | slice):
        return type(value), repr(value)  # as text, NaN equals itself and -0.0 differs from 0.0
    if _is_hashable(value):
        return type(value), value
    return Same(value)


@jax.tree_util.register_static
class Static:
    """A pytree without leaves that passes any object into a jitted function. It is compared by `key_of`."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = key_of(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
