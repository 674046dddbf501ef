"""Inputs as users have them, turned into JAX arrays, and the checks that layers make of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.errors import DTypeError, ShapeError, StructureError
from luxpy.core.host import to_jax
from luxpy.core.trees import Tree, describe

UNPACK_FIRST = (
    "That looks like the `(y, state)` of another layer: unpack it, as in `y, state = layer(...)`, and pass y."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Shared:
    """Marks an array that every batch gets whole, such as the query points of a DeepONet.

    `DataLoader`, `fit` and `predict` do not cut it, and models and objectives see the bare array.
    """

    array: Any


def is_shared(node: Any) -> bool:
    """Tell whether a node of a tree is marked `Shared`."""
    return isinstance(node, Shared)


def unshare(tree: Tree) -> Tree:
    """Take the `Shared` marks off a tree."""
    return jax.tree.map(lambda node: node.array if is_shared(node) else node, tree, is_leaf=is_shared)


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


def is_layer_result(x: Any) -> bool:
    """Tell whether `x` looks like the `(y, state)` that a layer returns."""
    return isinstance(x, tuple) and len(x) == 2 and isinstance(x[1], Mapping)


def as_array(x: Any, what: str = "one array") -> jax.Array:
    """Require one array, or what converts to one."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, list) or hasattr(x, "__array__"):
        return to_jax(as_host_array(x))
    if isinstance(x, int | float | complex):
        return jnp.asarray(x)
    if is_layer_result(x):
        fix = UNPACK_FIRST
    elif isinstance(x, Mapping):
        fix = "Check the order of the arguments, and that a layer's `(y, state)` was unpacked."
    elif isinstance(x, tuple):
        fix = "Join them with lux.concatenate, or deal them out to several layers with Parallel."
    elif hasattr(x, "mask"):
        fix = "It cannot tell padding from data: pass `.values` if the zeros at masked steps do no harm."
    else:
        fix = "Check the order of the arguments."
    raise StructureError(f"expects {what}, but got {describe(x)}. {fix}")


def as_tuple(x: Any, *names: str) -> tuple[Any, ...]:
    """Require a tuple of inputs, one for each name."""
    if isinstance(x, tuple) and len(x) == len(names) and not is_layer_result(x):
        return x
    fix = UNPACK_FIRST if is_layer_result(x) else "Pass them as one tuple."
    raise StructureError(f"expects {len(names)} inputs, ({', '.join(names)}), but got {describe(x)}. {fix}")


def not_empty(x: jax.Array) -> jax.Array:
    """Require some samples: a mean over none is NaN, far from its cause."""
    if 0 in x.shape:
        raise ShapeError(
            f"expects at least one sample, but got shape {x.shape}, whose axis {x.shape.index(0)} is empty. "
            "Skip empty batches, and check how the data was cut."
        )
    return x


def with_features(x: Any, features: int, noun: str = "features") -> jax.Array:
    """Require one array with `features` entries on its last axis."""
    x = as_array(x)
    if x.shape[-1:] == (features,):
        return not_empty(x)
    if features == 1 and x.ndim < 2:
        fix = "Add that axis with `x[..., None]`."
    elif features in x.shape:
        axis = x.ndim - 1 - x.shape[::-1].index(features)
        fix = f"If axis {axis} holds the {noun}, move it last with `jnp.moveaxis(x, {axis}, -1)`; or change the width."
    else:
        fix = "Change the layer's width, or the input's, so that they match."
    raise ShapeError(f"expects {features} {noun} on the last axis, but got shape {x.shape}. {fix}")


def with_axes(x: Any, *axes: str) -> jax.Array:
    """Require one array that has the named axes, none of them empty."""
    x = as_array(x)
    expected = f"expects shape ({', '.join(axes)}), but got {x.shape}."
    if x.ndim != len(axes):
        fix = "For one sample, add the batch axis with `x[None]`." if x.ndim == len(axes) - 1 else "Reshape it."
        raise ShapeError(f"{expected} {fix}")
    if 0 in x.shape:
        raise ShapeError(f"{expected} Its {axes[x.shape.index(0)]} axis is empty: give it at least one entry.")
    return x
