"""The keys that luxpy derives on the host are JAX's own, under every setting that changes those."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from luxpy.backend import keys
from tests.helpers import assert_identical

WORDS = st.integers(0, 2**32 - 1)


@contextlib.contextmanager
def seed_offset(offset):
    jax.config.update("jax_random_seed_offset", offset)
    try:
        yield
    finally:
        jax.config.update("jax_random_seed_offset", 0)


def assert_same_keys(got, want):
    assert_identical(got, want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.dtype, a.committed, a.sharding) == (b.dtype, b.committed, b.sharding)


def derived(from_seed, fold_in, split, seed):
    key = from_seed(seed)
    return key, fold_in(key, 3), list(split(key, 3))


@given(first=WORDS, second=WORDS, number=WORDS)
@example(2**32 - 1, 2**32 - 1, 2**32 - 1)
def test_any_key_gives_the_keys_of_jax(first, second, number):
    key = jax.random.wrap_key_data(np.array([first, second], np.uint32))
    assert_same_keys(keys.fold_in(key, number), jax.random.fold_in(key, number))
    assert_same_keys(keys.split(key, 3), list(jax.random.split(key, 3)))
    assert_same_keys(keys.from_seed(number), jax.random.key(number))


@pytest.mark.parametrize(
    "setting",
    [
        jax.enable_x64,
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_prng_impl("rbg"),
        lambda: seed_offset(5),
        lambda: jax.set_mesh(jax.make_mesh((1,), ("data",))),
    ],
    ids=["x64", "older splitting", "another generator", "seed offset", "mesh"],
)
def test_the_settings_of_jax_count(setting):
    for seed in (0, 2**32 - 1, np.int8(7), -1):
        with setting():
            want = derived(jax.random.key, jax.random.fold_in, jax.random.split, seed)
            assert_same_keys(derived(keys.from_seed, keys.fold_in, keys.split, seed), want)


def test_a_raw_key_and_a_placed_key_keep_their_kind():
    for key in (jax.random.PRNGKey(1), jax.device_put(jax.random.key(1), jax.devices()[0])):
        assert_same_keys(keys.fold_in(key, 2), jax.random.fold_in(key, 2))
        assert_same_keys(keys.split(key), list(jax.random.split(key)))


def test_traced_keys():
    def ours(key):
        return keys.split(keys.fold_in(key, 2))

    def theirs(key):
        return list(jax.random.split(jax.random.fold_in(key, 2)))

    key, many = jax.random.key(1), jax.vmap(jax.random.key)(jnp.arange(2))
    assert_identical(jax.jit(lambda: ours(key))(), theirs(key))
    assert_identical(jax.vmap(ours)(many), jax.vmap(theirs)(many))
