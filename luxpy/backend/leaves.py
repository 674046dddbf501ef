"""JAX's trees, and telling what kind of array a leaf is."""

from typing import Any, TypeAlias

import jax
import numpy as np

Tree: TypeAlias = Any


def is_key(value: Any) -> bool:
    """Tell whether a value is an array of typed random keys, or the shape of one."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def numbers_of(leaf: Any) -> np.ndarray:
    """Return an array's numbers, or a random key's, on the host."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def is_concrete(value: Any) -> bool:
    """Tell whether a value can be read now, rather than being traced."""
    return not isinstance(value, jax.core.Tracer)


def structure_of(tree: Tree, is_leaf: Any = None) -> Any:
    """Return `jax.tree.structure`, whose own type is hidden from type checkers."""
    return jax.tree.structure(tree, is_leaf)
