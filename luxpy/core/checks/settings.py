"""Checks of settings, such as sizes and rates. Each check returns the value in a standard Python type."""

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
    """Convert a concrete NumPy or JAX scalar to a Python scalar, and return any other value unchanged."""
    is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    return value.item() if is_scalar and is_concrete(value) and not is_key(value) else value


def check_size(name: str, value: Any, *, least: int = 1) -> int:
    """Require an integer of at least `least`."""
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        if isinstance(value, float) and value.is_integer():
            fix = f"Write {int(value)}."
        else:
            fix = "Pass an integer, and check the order of the arguments."
        raise ArgumentError(f"expects an integer for `{name}`, but got {describe(value)}. {fix}")
    if int(value) < least:
        raise ArgumentError(f"expects `{name}` to be at least {least}, but got {value}. Pass a larger integer.")
    return int(value)


def check_shape(name: str, value: Any, *, least: int = 1) -> tuple[int, ...]:
    """Require a sequence of sizes. One integer counts as a sequence of one."""
    value = _plain(value)
    entries = value if isinstance(value, tuple | list | range | np.ndarray | jax.Array) else (value,)
    return tuple(check_size(name, entry, least=least) for entry in entries)


def check_groups(groups: Any, **channels: int) -> int:
    """Require a number of groups that divides each of the named channel counts."""
    groups = check_size("groups", groups)
    for name, count in channels.items():
        if count % groups:
            raise ArgumentError(
                f"expects `groups` to divide `{name}`, but got {groups} groups for {count} channels. "
                "Make the number of channels a multiple of `groups`."
            )
    return groups


def check_number(name: str, value: Any, interval: str = "(-inf, inf)") -> float:
    """Require a real number within an interval that is written as in mathematics, such as `"[0, 1)"`."""
    value = _plain(value)
    low, high = map(float, interval[1:-1].split(","))
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = float(value) if is_real else math.nan  # NaN fails every comparison below
    is_above_low = number >= low if interval[0] == "[" else number > low
    is_below_high = number <= high if interval[-1] == "]" else number < high
    if not (is_above_low and is_below_high):
        raise ArgumentError(
            f"expects `{name}` to be a number in {interval}, but got {describe(value)}. Pass a number in that interval."
        )
    return number


def check_flag(name: str, value: Any) -> bool:
    """Require True or False."""
    value = _plain(value)
    if not isinstance(value, bool):
        raise ArgumentError(f"expects True or False for `{name}`, but got {describe(value)}. Pass a boolean.")
    return value


def check_choice(name: str, value: T, choices: Collection[str]) -> T:
    """Require one of the strings in `choices`."""
    if not (isinstance(value, str) and value in choices):
        fix = suggestion(str(value).lower(), choices) or " Pass one of these names."
        raise ArgumentError(f"expects `{name}` to be one of {', '.join(choices)}, but got {describe(value)}.{fix}")
    return value


def as_key(seed: Any) -> jax.Array:
    """Return a typed random key, given an integer seed, a typed key or a raw `uint32` key."""
    if isinstance(seed, jax.Array | np.ndarray):
        if is_key(seed) and seed.ndim == 0:
            return jnp.asarray(seed)
        if seed.dtype == np.uint32 and seed.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(seed))
        if seed.ndim == 0 and jnp.issubdtype(seed.dtype, jnp.integer):
            return jax.random.key(seed)
    if isinstance(seed, int | np.integer) and not isinstance(seed, bool) and -(2**63) <= seed < 2**63:
        key = keys.from_seed(seed)
        if 0 <= seed < 2**32:
            return key
        # With x64 off, JAX drops the high bits of a seed. Fold them in, or seeds 2**32 apart would give the same key.
        low_bits = seed % 2**32
        high_bits = (seed >> 32) % 2**32
        return jax.random.fold_in(jax.random.key(low_bits), high_bits)
    raise ArgumentError(f"expects an integer seed or a JAX key first, but got {describe(seed)}. Pass a seed such as 0.")
