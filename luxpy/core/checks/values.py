"""Checks of the values in an array. An invalid value raises if it is concrete, and gives NaN if it is traced."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.core.errors import RangeError


def check_values(values: Any, is_valid: Callable[[Any], Any], expected: str, fix: str) -> Any:
    """Raise `RangeError` if concrete values are not all valid.

    Args:
        values: The array to check.
        is_valid: An elementwise test. It must use operators only, so that it runs on NumPy and JAX arrays.
        expected: The words that follow "expects" in the message.
        fix: The last sentence of the message.

    Returns:
        None if the values could be read. For traced values, and for an array that is spread over several processes,
        the boolean mask of valid entries. Pass the result to `poison`.
    """
    if not is_concrete(values):
        return is_valid(values)
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        return is_valid(values)
    values = np.asarray(values)
    invalid = np.argwhere(~np.atleast_1d(is_valid(values)))
    if len(invalid):
        index = tuple(invalid[0].tolist())[: values.ndim]
        where = f" at {list(index)}" if index else ""
        raise RangeError(f"expects {expected}, but got {values[index]}{where}. {fix}")
    return None


_postponed: ContextVar[list[str] | None] = ContextVar("postponed", default=None)


@contextlib.contextmanager
def postponed_checks() -> Iterator[list[str]]:
    """Yield a list that gains the name of each check that `postpone_check` reports in this block."""
    names: list[str] = []
    token = _postponed.set(names)
    try:
        yield names
    finally:
        _postponed.reset(token)


def postpone_check(name: str) -> None:
    """Report that traced values could not be checked, and that `predict` should find the cause if it gives NaN."""
    names = _postponed.get()
    if names is not None:
        names.append(name)


def poison(array: jax.Array, valid: Any) -> jax.Array:
    """Make an array and its gradient NaN where `valid`, a mask over the leading axes from `check_values`, is false."""
    if valid is None:
        return array
    valid = jnp.reshape(valid, valid.shape + (1,) * (array.ndim - valid.ndim))
    nan = jnp.where(valid, 0.0, jnp.nan)
    # The product makes the gradient NaN. The sum is needed too, because XLA can rewrite a product with an array that
    # was made from booleans into a select, which loses the NaN.
    return (array + nan) * (1 + nan)
