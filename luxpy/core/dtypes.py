"""Checking and casting dtypes."""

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
    """Return whether JAX would silently store this floating or complex dtype in fewer bits, because x64 is off."""
    return jnp.issubdtype(dtype, jnp.inexact) and jax.dtypes.canonicalize_dtype(dtype) != jnp.dtype(dtype)


def check_dtype(dtype: Any) -> np.dtype:
    """Return `dtype` as a NumPy dtype. Raise `DTypeError` unless it is floating or complex and JAX can store it."""
    try:
        found = None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        found = None
    if found is None or not jnp.issubdtype(found, jnp.inexact):
        raise DTypeError(f"expects a floating dtype, but got {dtype!r}. Pass a dtype such as jnp.float32.")
    if would_narrow(found):
        raise DTypeError(
            f"expects a dtype that JAX can hold, but got {found} with x64 off. Use float32, or {ENABLE_X64}."
        )
    return found


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """Cast the real floating leaves of a pytree to `dtype`. NumPy arrays stay NumPy arrays."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return jnp.asarray(leaf, dtype)
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        return leaf.astype(dtype) if is_array and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(convert, tree)


def f16(tree: Tree) -> Tree:
    """Cast the floating-point leaves of a pytree to float16.

    Args:
        tree: Any pytree, such as params, state or a batch of data.

    Returns:
        A pytree with the same structure and shapes. Integers, booleans, complex numbers and random keys are unchanged.

    Examples:
        >>> tree = lux.f16({"weight": np.ones(2, np.float32), "count": np.int32(3)})
        >>> tree["weight"].dtype.name, tree["count"].dtype.name
        ('float16', 'int32')
    """
    return cast(tree, jnp.float16)


def bf16(tree: Tree) -> Tree:
    """Cast the floating-point leaves of a pytree to bfloat16.

    Args:
        tree: Any pytree, such as params, state or a batch of data.

    Returns:
        A pytree with the same structure and shapes. Integers, booleans, complex numbers and random keys are unchanged.

    Examples:
        >>> tree = lux.bf16({"weight": np.ones(2, np.float32), "count": np.int32(3)})
        >>> tree["weight"].dtype.name, tree["count"].dtype.name
        ('bfloat16', 'int32')
    """
    return cast(tree, jnp.bfloat16)


def f32(tree: Tree) -> Tree:
    """Cast the floating-point leaves of a pytree to float32.

    Args:
        tree: Any pytree, such as params, state or a batch of data.

    Returns:
        A pytree with the same structure and shapes. Integers, booleans, complex numbers and random keys are unchanged.

    Examples:
        >>> tree = lux.f32({"weight": np.ones(2, np.float64), "count": np.int32(3)})
        >>> tree["weight"].dtype.name, tree["count"].dtype.name
        ('float32', 'int32')
    """
    return cast(tree, jnp.float32)


@naming("f64")
def f64(tree: Tree) -> Tree:
    """Cast the floating-point leaves of a pytree to float64.

    Args:
        tree: Any pytree, such as params, state or a batch of data.

    Returns:
        A pytree with the same structure and shapes. Integers, booleans, complex numbers and random keys are unchanged.

    Raises:
        DTypeError: If JAX's x64 mode is off. Turn it on with `jax.config.update("jax_enable_x64", True)`.

    Examples:
        >>> with jax.enable_x64():
        ...     tree = lux.f64({"weight": np.ones(2, np.float32), "count": np.int32(3)})
        >>> tree["weight"].dtype.name, tree["count"].dtype.name
        ('float64', 'int32')
    """
    return cast(tree, check_dtype(jnp.float64))


def with_firm_dtypes(tree: Tree) -> Tree:
    """Make every leaf a JAX array that is not weakly typed. A Python float takes the dtype of the floating arrays."""
    arrays, structure = jax.tree.flatten(jax.tree.map(to_jax, tree))
    floats = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating) and not array.weak_type]

    def firm(array: jax.Array) -> jax.Array:
        if not getattr(array, "weak_type", False):
            return array
        if floats and array.dtype.kind == "f":
            return array.astype(jnp.result_type(*floats))
        return array.astype(array.dtype)  # an explicit cast removes the weak type

    return jax.tree.unflatten(structure, map(firm, arrays))


def inexact(x: jax.Array) -> np.dtype:
    """Return the dtype of `x` if it is floating or complex, and otherwise JAX's default floating dtype."""
    return jnp.result_type(x.dtype, float)


def widened(x: jax.Array) -> jax.Array:
    """Cast an array to at least float32. Half precision is too coarse for sums, angles and variances."""
    return x.astype(jnp.promote_types(inexact(x), jnp.float32))


def at_least_float32(dtype: DTypeLike) -> np.dtype:
    """Return the dtype for statistics and carries in a model of this dtype. Half precision loses their small steps."""
    return jnp.promote_types(dtype, jnp.float32)


def is_half(dtype: Any) -> bool:
    """Return whether a dtype is floating and narrower than float32."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def without_halves(tree: Any) -> Any:
    """Cast the half-precision leaves of a pytree to float32, and leave the other leaves unchanged."""
    return jax.tree.map(lambda leaf: widened(jnp.asarray(leaf)) if is_half(jax.typeof(leaf).dtype) else leaf, tree)


def widest_float(tree: Tree) -> DTypeLike:
    """Return the dtype to which the floating leaves of a pytree promote, or float32 if there are none."""
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.floating)]
    return jnp.result_type(*floats) if floats else jnp.float32
