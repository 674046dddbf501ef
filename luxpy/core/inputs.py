"""Inputs as users have them, turned into arrays."""

import contextlib
import mmap
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.host import to_jax
from luxpy.core.errors import DTypeError, LuxError, ShapeError
from luxpy.core.samples import unshare
from luxpy.core.trees import Tree, describe

# Tensors, data frames and sparse matrices have these. They are in memory, and index in ways of their own.
_MARKS_OF_MEMORY = "__dlpack__", "iloc", "toarray"


class ReadError(LuxError, OSError, ValueError, RuntimeError):
    """An array in a file cannot be read."""


@contextlib.contextmanager
def reading(source: Any) -> Iterator[None]:
    """Explain an error from a file. h5py's own, for a closed one, speaks only of an invalid identifier."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        if isinstance(error, LuxError):
            raise
        raise ReadError(
            f"expects an array that can be read, but a {type(source).__name__} raised {error!r}. Its file may be "
            "closed or damaged. Keep the file open while the data is in use, or read it into memory with `array[:]`."
        ) from error


def is_stored(value: Any) -> bool:
    """Tell whether a value is an array that is read as it is indexed: a memory map, or one such as h5py's or Zarr's."""
    if isinstance(value, np.ndarray):
        owner: Any = value
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return isinstance(owner, mmap.mmap)
    kind = type(value)
    if not hasattr(kind, "__getitem__") or isinstance(value, np.generic | jax.Array | jax.Ref | jax.core.Tracer):
        return False
    if jax.tree_util.is_tree_node(kind) or any(hasattr(kind, name) for name in _MARKS_OF_MEMORY):
        return False
    # The class is asked first, since the properties of an array in a closed file raise.
    return all(hasattr(kind, name) or hasattr(value, name) for name in ("shape", "dtype"))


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
    if not isinstance(value, np.ndarray) and is_stored(value):
        with reading(value):
            value = np.asanyarray(value if hasattr(value, "__array__") else value[0 : value.shape[0]])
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
    is_data = isinstance(leaf, list) or (hasattr(leaf, "__array__") and not isinstance(leaf, type)) or is_stored(leaf)
    return as_host_array(leaf) if is_data else leaf


def as_input(x: Any) -> Any:
    """Bring a model's input to the form that it would have under `jax.jit`."""
    if isinstance(x, jax.Array):
        return x
    tree = unshare(as_host_tree(x))
    return jax.tree.map(lambda leaf: to_jax(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)
