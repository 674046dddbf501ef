"""Inputs as users have them, turned into arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.host import to_jax
from luxpy.core.errors import DTypeError, ShapeError
from luxpy.core.samples import unshare
from luxpy.core.trees import Tree, describe


def is_number_list(value: Any) -> bool:
    """Tell whether a value is a list of numbers, or of rows of them: an array, rather than a container of arrays."""
    if not isinstance(value, list):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | complex | np.generic)


def as_host_array(value: Any) -> Any:
    """Return a NumPy array of numbers, without a copy where that can be. A JAX array stays as it is."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DTypeError("expects a plain array, but got one with masked entries. Fill them with `.filled(value)`.")
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ShapeError(
            "expects an array, but got a list whose entries differ in shape. Pass several inputs as a tuple, and "
            "sequences of unequal length as `lux.Padded.from_sequences(sequences)`."
        ) from error
    if not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)) or array.dtype.kind == "m":
        raise DTypeError(f"expects numbers, but got {describe(value)} with dtype {array.dtype}. Convert it to numbers.")
    narrow = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    if array.dtype.kind in "iu" and narrow.itemsize < array.itemsize and array.size:
        low, high = array.min(), array.max()
        if low < np.iinfo(narrow).min or high > np.iinfo(narrow).max:
            raise DTypeError(
                f"expects integers that fit {narrow} while x64 is off, but got some from {low} to {high}. "
                "Rescale them, or turn on `jax_enable_x64`."
            )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_host_tree(tree: Tree) -> Tree:
    """Turn the lists of numbers, data frames and the like in a tree into NumPy arrays, and leave the rest."""
    for leaf in jax.tree_util.tree_leaves(tree):  # a plain loop, since `apply` and `train_step` pay for it each call
        if not isinstance(leaf, jax.Array):
            return jax.tree.map(_as_host_leaf, tree, is_leaf=is_number_list)
    return tree


def _as_host_leaf(leaf: Any) -> Any:
    is_data = isinstance(leaf, list) or (hasattr(leaf, "__array__") and not isinstance(leaf, type))
    return as_host_array(leaf) if is_data else leaf


def as_input(x: Any) -> Any:
    """Bring a model's input to the form that it would have under `jax.jit`."""
    if isinstance(x, jax.Array):
        return x
    tree = unshare(as_host_tree(x))
    return jax.tree.map(lambda leaf: to_jax(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)
