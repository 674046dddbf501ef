"""The type of a pytree, and tests for the kinds of array that its leaves can be."""

from typing import Any, TypeAlias

import jax
import numpy as np

Tree: TypeAlias = Any


def is_key(value: Any) -> bool:
    """Return whether a value is an array of typed random keys, or a `jax.ShapeDtypeStruct` of such keys."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def numbers_of(leaf: Any) -> np.ndarray:
    """Return a leaf as a NumPy array. For a typed random key, return the key data."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def is_concrete(value: Any) -> bool:
    """Return whether a value can be read, that is, whether it is not a tracer."""
    return not isinstance(value, jax.core.Tracer)


def structure_of(tree: Tree, is_leaf: Any = None) -> Any:
    """Return `jax.tree.structure(tree)` as `Any`, because type checkers cannot see the methods of a `PyTreeDef`."""
    return jax.tree.structure(tree, is_leaf)
