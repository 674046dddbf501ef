"""Converting between a pytree of params and one real vector."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.errors import StructureError
from luxpy.core.trees import Tree, named_leaves
from luxpy.core.vector import ParamVector


class Packing:
    """Converts between pytrees like `params` and real vectors, in float32 or higher.

    A complex number takes two entries of the vector: its real part and its imaginary part.

    Attributes:
        start: The vector of the initial params, as a NumPy array.
        arrays: The params' arrays by name, in the order of the vector. A `ParamVector` counts as the tree it holds.
    """

    def __init__(self, params: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(params)
        self._leaves = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        parts = [real_parts(np.asarray(leaf)).ravel() for leaf in leaves]
        if not sum(part.size for part in parts):
            raise StructureError("expects at least one parameter, but `params` is empty. Pass the values to fit.")
        dtype = np.float64 if any(part.dtype == np.float64 for part in parts) else np.float32
        self.start = np.concatenate([part.astype(dtype) for part in parts])
        self.layout = jax.eval_shape(without_vectors, params)
        self.arrays = named_leaves(self.layout)

    def unpack(self, vector: Any) -> Tree:
        """Convert a vector to a pytree like the initial params. A NumPy vector gives NumPy arrays."""
        ends = np.cumsum([real_size(leaf) for leaf in self._leaves])
        parts = vector.__array_namespace__().split(vector, ends[:-1].tolist())
        return jax.tree.unflatten(self._structure, map(_from_real, parts, self._leaves))

    def name_of(self, index: int) -> str:
        """Return the name of the parameter at an index of the vector."""
        for name, array in self.arrays.items():
            if index < real_size(array):
                position = np.unravel_index(index * array.size // real_size(array), array.shape)
                return f"`{name or 'params'}{list(map(int, position)) or ''}`"
            index -= real_size(array)
        raise IndexError(index)


def without_vectors(tree: Tree) -> Tree:
    """Replace each `ParamVector` in a pytree with the tree that it holds."""

    def is_vector(node: Any) -> bool:
        return isinstance(node, ParamVector)

    return jax.tree.map(lambda node: node.tree() if is_vector(node) else node, tree, is_leaf=is_vector)


def real_size(array: Any) -> int:
    """Return the number of real numbers in an array."""
    return math.prod(array.shape) * (2 if jnp.issubdtype(array.dtype, jnp.complexfloating) else 1)


def real_parts(array: Any) -> Any:
    """Stack the real and imaginary parts of a complex array on a new last axis. A real array is returned unchanged."""
    if not jnp.iscomplexobj(array):
        return array
    return array.__array_namespace__().stack([array.real, array.imag], axis=-1)


def _from_real(part: Any, leaf: jax.ShapeDtypeStruct) -> Any:
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        part = part.view(np.result_type(part.dtype, np.complex64)) if isinstance(part, np.ndarray) else _joined(part)
    return part.reshape(leaf.shape).astype(leaf.dtype)


def _joined(part: jax.Array) -> jax.Array:
    return jax.lax.complex(part[0::2], part[1::2])
