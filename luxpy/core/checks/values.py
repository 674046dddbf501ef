"""Checks of the numbers in an array, which raise when those can be read and give NaN when they are traced."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.core.errors import RangeError


def check_values(values: Any, is_valid: Callable[[Any], Any], expected: str, fix: str) -> Any:
    """Raise `RangeError` if concrete values are not all valid.

    Traced values cannot be read, so for them the result is the mask of valid ones, to be given to `poison`.
    Otherwise it is None. `is_valid` must use operators only, so that it runs on NumPy's arrays and on JAX's.
    """
    if not is_concrete(values):
        return is_valid(values)
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        return is_valid(values)
    values = np.asarray(values)
    if len(wrong := np.argwhere(~np.atleast_1d(is_valid(values)))):
        at = tuple(wrong[0].tolist())[: values.ndim]
        where = f" at {list(at)}" if at else ""
        raise RangeError(f"expects {expected}, but got {values[at]}{where}. {fix}")
    return None


def poison(array: jax.Array, valid: Any) -> jax.Array:
    """Make an array, and its gradient, NaN where the mask from `check_values` is false on its leading axes."""
    if valid is None:
        return array
    valid = jnp.reshape(valid, valid.shape + (1,) * (array.ndim - valid.ndim))
    nan = jnp.where(valid, 0.0, jnp.nan)
    return (array + nan) * (1 + nan)  # XLA turns a product with an array made from booleans into a NaN-free select
