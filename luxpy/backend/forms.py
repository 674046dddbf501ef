"""The *form* of a pytree: its structure, with the shape and dtype of each leaf. Each form is traced separately."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from luxpy.backend.leaves import Tree


class Form(NamedTuple):
    """Everything about a pytree that affects tracing.

    Attributes:
        structure: The treedef.
        types: The `(shape, dtype, weak_type)` of each leaf.
    """

    structure: Any
    types: tuple[tuple[Any, ...], ...]

    @property
    def nbytes(self) -> int:
        """The total size of the leaves in bytes."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in self.types)

    @property
    def shapes(self) -> str:
        """The shapes of the leaves, as text."""
        return str([shape for shape, _, _ in self.types])

    def example(self) -> Tree:
        """Return a pytree of this form whose leaves are `jax.ShapeDtypeStruct`s."""
        return self.structure.unflatten(
            jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak) for shape, dtype, is_weak in self.types
        )


def flatten(tree: Tree) -> tuple[list[Any], Form]:
    """Return the leaves of a pytree and its `Form`."""
    leaves, structure = jax.tree.flatten(tree)
    return leaves, Form(structure, tuple(map(_type_of, leaves)))


def _type_of(leaf: Any) -> tuple[Any, ...]:
    """Return the `(shape, dtype, weak_type)` that JAX gives a leaf."""
    if type(leaf) is np.ndarray:  # Most batches hold NumPy arrays, for which `jax.typeof` is slow.
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), False
    typed = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return typed.shape, typed.dtype, typed.weak_type
