"""Versions of `jax.random.key`, `fold_in` and `split` that compile nothing and give the same keys, bit for bit.

JAX derives its default keys with the hash Threefry-2x32 (Salmon et al., 2011). One key takes about a hundred integer
operations, which Python does in less time than a call to JAX. Traced keys, keys that are committed to a device and
keys of other generators are left to JAX.
"""

from typing import Any, TypeAlias

import jax
import numpy as np

from luxpy.backend.host import is_eager, is_unplaced

_Words: TypeAlias = tuple[int, int]

_THREEFRY = "threefry2x32"
_WORD = 2**32 - 1  # the mask that keeps the low 32 bits
_PARITY = 0x1BD11BDA  # the constant of Threefry's key schedule
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def from_seed(seed: int | np.integer) -> jax.Array:
    """Return `jax.random.key(seed)`."""
    settings = jax.config.values
    is_default = settings["jax_default_prng_impl"] == _THREEFRY and not settings["jax_random_seed_offset"]
    if is_default and 0 <= int(seed) <= _WORD and is_eager():
        return _key_of((0, int(seed)))
    return jax.random.key(seed)


def fold_in(key: jax.Array, number: int) -> jax.Array:
    """Return `jax.random.fold_in(key, number)`, for a number from 0 to 2**32 - 1."""
    words = _words_of(key)
    if words is None:
        return jax.random.fold_in(key, number)
    return _key_of(_threefry(words, number))


def split(key: jax.Array, count: int = 2) -> list[jax.Array]:
    """Return the keys of `jax.random.split(key, count)`."""
    # With partitionable Threefry, key i of a split is `fold_in(key, i)`.
    words = _words_of(key) if jax.threefry_partitionable.value else None
    if words is None:
        return list(jax.random.split(key, count))
    return [_key_of(_threefry(words, number)) for number in range(count)]


def _words_of(key: jax.Array) -> _Words | None:
    """Return the two 32-bit words of a key, or None if the key must be left to JAX."""
    if not (is_unplaced(key) and is_eager() and key.shape == () and key.dtype == jax.random.key_dtype(_THREEFRY)):
        return None
    first, second = jax.random.key_data(key).tolist()
    return first, second


def _key_of(words: _Words) -> jax.Array:
    data: Any = np.array(words, np.uint32)  # JAX moves it to the device faster than `device_put` would
    return jax.random.wrap_key_data(data, impl=_THREEFRY)


def _threefry(key: _Words, number: int) -> _Words:
    """Hash the counter `(0, number)`: five groups of four rounds, with the key added before and after each group."""
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = key[0], (key[1] + number) & _WORD
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            a = (a + b) & _WORD
            b = (((b << bits) & _WORD) | (b >> (32 - bits))) ^ a
        a = (a + schedule[(group + 1) % 3]) & _WORD
        b = (b + schedule[(group + 2) % 3] + group + 1) & _WORD
    return a, b
