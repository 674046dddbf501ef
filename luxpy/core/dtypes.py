"""Dtypes and the precision of products."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from luxpy.backend.host import to_jax
from luxpy.core.errors import DTypeError, naming
from luxpy.core.trees import Tree

ENABLE_X64 = 'call `jax.config.update("jax_enable_x64", True)` at the start of the program'


def would_narrow(dtype: DTypeLike) -> bool:
    """Tell whether JAX, as it is set now, would silently store this floating or complex dtype in fewer bits."""
    return jnp.issubdtype(dtype, jnp.inexact) and jax.dtypes.canonicalize_dtype(dtype) != jnp.dtype(dtype)


def check_dtype(dtype: Any) -> np.dtype:
    """Return a floating or complex dtype that JAX can hold, or raise."""
    try:
        found = None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        found = None
    if found is None or not jnp.issubdtype(found, jnp.inexact):
        raise DTypeError(f"expects a floating dtype, but got {dtype!r}. Use one such as jnp.float32.")
    if would_narrow(found):
        raise DTypeError(
            f"expects a dtype that JAX can hold, but got {found} with x64 off. Use float32, or {ENABLE_X64}."
        )
    return found


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """Cast the floating leaves of a tree. NumPy arrays stay on the host."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return jnp.asarray(leaf, dtype)
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        return leaf.astype(dtype) if is_array and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(convert, tree)


def f16(tree: Tree) -> Tree:
    """Cast a tree's floating leaves to float16. Integers, booleans, complex numbers and keys stay as they are."""
    return cast(tree, jnp.float16)


def bf16(tree: Tree) -> Tree:
    """Cast a tree's floating leaves to bfloat16. Integers, booleans, complex numbers and keys stay as they are."""
    return cast(tree, jnp.bfloat16)


def f32(tree: Tree) -> Tree:
    """Cast a tree's floating leaves to float32. Integers, booleans, complex numbers and keys stay as they are."""
    return cast(tree, jnp.float32)


@naming("f64")
def f64(tree: Tree) -> Tree:
    """Cast a tree's floating leaves to float64, and leave the others. Raises `DTypeError` while x64 is off."""
    return cast(tree, check_dtype(jnp.float64))


def with_firm_dtypes(tree: Tree) -> Tree:
    """Make every leaf a JAX array that is not weakly typed. A Python float takes the dtype of the arrays beside it."""
    arrays, structure = jax.tree.flatten(jax.tree.map(to_jax, tree))
    floats = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating) and not array.weak_type]

    def firm(array: jax.Array) -> jax.Array:
        if not getattr(array, "weak_type", False):
            return array
        return array.astype(jnp.result_type(*floats) if floats and array.dtype.kind == "f" else array.dtype)

    return jax.tree.unflatten(structure, map(firm, arrays))


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Keep float32 products inside from running as TF32 on a GPU, unless the user has chosen a precision."""
    if jax.default_matmul_precision.value is None:
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def inexact(x: jax.Array) -> np.dtype:
    """Return the dtype of an average of `x`: its own, or the default float for integers."""
    return jnp.result_type(x.dtype, float)


def widened(x: jax.Array) -> jax.Array:
    """Return an array in float32 at least. Half precision is too coarse for sums, angles and variances."""
    return x.astype(jnp.promote_types(inexact(x), jnp.float32))


def is_half(dtype: Any) -> bool:
    """Tell whether a dtype is floating and narrower than float32."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def without_halves(tree: Any) -> Any:
    """Cast the half-precision arrays of a tree to float32, and leave all else."""
    return jax.tree.map(lambda leaf: widened(jnp.asarray(leaf)) if is_half(jax.typeof(leaf).dtype) else leaf, tree)


def widest_float(tree: Tree) -> DTypeLike:
    """Return the dtype to which a tree's floating leaves promote, or float32 if it has none."""
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.floating)]
    return jnp.result_type(*floats) if floats else jnp.float32
