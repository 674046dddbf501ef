"""Telling the values that only a library's code computes with from those that a user can change.

A trace of the first kind stays right for ever. Anything else must be traced again to see what it computes now.
"""

import functools
import sys
import types
from typing import Any

import jax
import numpy as np

from luxpy.backend.equality import Static
from luxpy.backend.programs import closure_of
from luxpy.core.value import FrozenDict, Value

_LIBRARIES = frozenset({"builtins", "diffrax", "jax", "jaxlib", "luxpy", "numpy", "optax"})
_IMMUTABLE = int, float, complex, str, bytes, slice, types.NoneType, np.generic, np.dtype, jax.Array


def _is_from_library(definition: Any) -> bool:
    """Tell whether a class or a function is one that luxpy, JAX, optax or another dependency defines under its name."""
    module = getattr(definition, "__module__", None)
    if not (isinstance(module, str) and module.partition(".")[0] in _LIBRARIES):
        return False
    return getattr(sys.modules.get(module), getattr(definition, "__name__", ""), None) is definition


def can_change(value: Any) -> bool:
    """Tell whether a model, a loss or an optimizer holds a user's code, or any object that can be modified."""
    waiting = [value]
    seen = set()
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen.add(id(value))
            parts = _parts_of(value)
            if parts is None:
                return True
            waiting.extend(parts)
    return False


def _parts_of(value: Any) -> list[Any] | None:
    """Return what an immutable value from a library consists of, or None for any other value."""
    if isinstance(value, _IMMUTABLE) or _is_from_library(value):
        return []
    if isinstance(value, jax.stages.Wrapped):  # JAX keeps the trace of a function from `jax.jit`
        return []
    if isinstance(value, tuple | frozenset):
        return list(value)
    if isinstance(value, FrozenDict):
        return list(value.values())
    if isinstance(value, Static):
        return [value.value]
    if isinstance(value, Value):
        return [type(value), *value._lux_fields.values()]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.FunctionType) and value.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return closure_of(value)  # such as the `update` of an optax optimizer
    return None
