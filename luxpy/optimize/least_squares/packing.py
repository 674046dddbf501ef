"""Converting between a pytree of params and one real vector."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from luxpy.core.dtypes import widened
from luxpy.core.errors import StructureError
from luxpy.core.trees import Tree


class Packing:
    """Converts between pytrees like `params` and real vectors, in float32 or higher.

    A complex number takes two entries of the vector: its real part and its imaginary part.

    Attributes:
        start: The vector of the initial params.
    """

    def __init__(self, params: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(params)
        self._dtypes = [leaf.dtype for leaf in leaves]
        self.start, self._unravel = ravel_pytree([_as_real(leaf) for leaf in leaves])
        if not self.start.size:
            raise StructureError("expects at least one parameter, but `params` is empty. Pass the values to fit.")

    def unpack(self, vector: jax.Array) -> Tree:
        """Convert a vector to a pytree with the structure and dtypes of the initial params."""
        return jax.tree.unflatten(self._structure, map(_from_real, self._unravel(vector), self._dtypes))


def real_parts(array: jax.Array) -> jax.Array:
    """Stack the real and imaginary parts of a complex array on a new last axis. A real array is returned unchanged."""
    return jnp.stack([array.real, array.imag], axis=-1) if jnp.iscomplexobj(array) else array


def _as_real(leaf: jax.Array) -> jax.Array:
    return widened(real_parts(leaf))


def _from_real(leaf: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Invert `_as_real` for a leaf whose original dtype is `dtype`."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        leaf = jax.lax.complex(leaf[..., 0], leaf[..., 1])
    return leaf.astype(dtype)
