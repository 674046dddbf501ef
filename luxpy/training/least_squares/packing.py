"""A tree of params as one real vector."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from luxpy.core.dtypes import widened
from luxpy.core.errors import StructureError
from luxpy.core.trees import Tree


class Packing:
    """Converts between trees like `params` and vectors of at least float32. A complex number takes two entries."""

    def __init__(self, params: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(params)
        self._dtypes = [leaf.dtype for leaf in leaves]
        self.start, self._unravel = ravel_pytree([_as_real(leaf) for leaf in leaves])
        if not self.start.size:
            raise StructureError("expects params with at least one number, but got none. Pass what is to be fitted.")

    def unpack(self, vector: jax.Array) -> Tree:
        """Return the params that a vector stands for."""
        return jax.tree.unflatten(self._structure, map(_from_real, self._unravel(vector), self._dtypes))


def real_parts(array: jax.Array) -> jax.Array:
    """Return a complex array with its real and imaginary parts on a new last axis, and a real one as it is."""
    return jnp.stack([array.real, array.imag], axis=-1) if jnp.iscomplexobj(array) else array


def _as_real(leaf: jax.Array) -> jax.Array:
    return widened(real_parts(leaf))


def _from_real(leaf: jax.Array, dtype: jnp.dtype) -> jax.Array:
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return (jax.lax.complex(leaf[..., 0], leaf[..., 1]) if is_complex else leaf).astype(dtype)
