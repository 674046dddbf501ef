"""Checks of settings. Each returns what it checked, in one standard form."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend import keys
from luxpy.backend.leaves import is_concrete, is_key
from luxpy.core.errors import ArgumentError, suggestion
from luxpy.core.trees import describe

T = TypeVar("T")


def _plain(value: Any) -> Any:
    """Turn a NumPy or JAX scalar into Python's."""
    is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    return value.item() if is_scalar and is_concrete(value) and not is_key(value) else value


def check_size(name: str, value: Any, *, least: int = 1) -> int:
    """Require an integer of at least `least`."""
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        fix = (
            f"Write {int(value)}." if isinstance(value, float) and value.is_integer() else "Check the arguments' order."
        )
        raise ArgumentError(f"expects an integer for `{name}`, but got {describe(value)}. {fix}")
    if int(value) < least:
        raise ArgumentError(f"expects `{name}` to be at least {least}, but got {value}. Give a larger one.")
    return int(value)


def check_shape(name: str, value: Any, *, least: int = 1) -> tuple[int, ...]:
    """Require a sequence of sizes. One integer counts as a sequence of one."""
    value = _plain(value)
    entries = value if isinstance(value, tuple | list | range | np.ndarray | jax.Array) else (value,)
    return tuple(check_size(name, entry, least=least) for entry in entries)


def check_groups(groups: Any, **channels: int) -> int:
    """Require a number of groups that divides each count of channels."""
    groups = check_size("groups", groups)
    for name, count in channels.items():
        if count % groups:
            raise ArgumentError(
                f"expects `groups` to divide `{name}`, but got {groups} groups for {count} channels. "
                "Make the channels a multiple of the groups."
            )
    return groups


def check_number(name: str, value: Any, interval: str = "(-inf, inf)") -> float:
    """Require a real number within an interval that is written as in mathematics, such as `"[0, 1)"`."""
    value = _plain(value)
    low, high = map(float, interval[1:-1].split(","))
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (low < number < high or (number, interval[0]) == (low, "[") or (number, interval[-1]) == (high, "]")):
        raise ArgumentError(
            f"expects `{name}` to be a number in {interval}, but got {describe(value)}. Give one that is."
        )
    return number


def check_flag(name: str, value: Any) -> bool:
    """Require True or False."""
    value = _plain(value)
    if not isinstance(value, bool):
        raise ArgumentError(f"expects True or False for `{name}`, but got {describe(value)}. Give one of the two.")
    return value


def check_choice(name: str, value: T, choices: Collection[str]) -> T:
    """Require one of a few names."""
    if not (isinstance(value, str) and value in choices):
        fix = suggestion(str(value).lower(), choices) or " Pick one of them."
        raise ArgumentError(f"expects `{name}` to be one of {', '.join(choices)}, but got {describe(value)}.{fix}")
    return value


def as_key(seed: Any) -> jax.Array:
    """Return a typed random key, from a seed or from either kind of JAX key."""
    if isinstance(seed, jax.Array | np.ndarray):
        if is_key(seed) and seed.ndim == 0:
            return jnp.asarray(seed)
        if seed.dtype == np.uint32 and seed.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(seed))
        if seed.ndim == 0 and jnp.issubdtype(seed.dtype, jnp.integer):
            return jax.random.key(seed)
    if isinstance(seed, int | np.integer) and not isinstance(seed, bool) and -(2**63) <= seed < 2**63:
        key = keys.from_seed(seed)
        # With x64 off JAX drops a seed's high bits, so that seeds 2**32 apart would give the same weights.
        return key if 0 <= seed < 2**32 else jax.random.fold_in(jax.random.key(seed % 2**32), (seed >> 32) % 2**32)
    raise ArgumentError(f"expects an integer seed or a JAX key first, but got {describe(seed)}. Give one such as 0.")
