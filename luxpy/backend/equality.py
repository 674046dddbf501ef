"""Comparing Python objects as JAX must when it looks up compiled code."""

import functools
from collections.abc import Mapping
from typing import Any

import jax


class Same:
    """Stands for an object in a key, and is equal only for that very object."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.target is self.target

    def __hash__(self) -> int:
        return id(self.target)


class ComparedByContents:
    """The base of classes whose own `==` already compares the type and the contents."""


def key_of(value: Any) -> Any:
    """Return what `value` is compared by: its type and contents, or else its identity."""
    if isinstance(value, ComparedByContents):
        return value
    if isinstance(value, tuple | list):
        return type(value), tuple(map(key_of, value))
    if isinstance(value, Mapping):
        return dict, tuple((name, key_of(entry)) for name, entry in value.items())
    if isinstance(value, functools.partial):
        return functools.partial, key_of((value.func, value.args, sorted(value.keywords.items())))
    if isinstance(value, float | complex | slice):
        return type(value), repr(value)  # NaN equals itself here, and -0.0 is not 0.0
    return (type(value), value) if _is_hashable(value) else Same(value)


@jax.tree_util.register_static
class Static:
    """Carries any object into a jitted function, compared as a field would be."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, key_of(value)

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
