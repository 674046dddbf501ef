"""What many tests need."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import luxpy as lux

ROOT = Path(__file__).parent.parent


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def numbers(leaf):
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_close(got, want, tolerance=1e-5):
    """Require two trees of one structure and shapes, close to an absolute and relative tolerance, with no NaN."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(numbers(a), numbers(b), rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_identical(got, want):
    """Require two trees of one structure, with the same dtypes and bits."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = numbers(a), numbers(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tobytes() == b.tobytes()


class Noisy(lux.Layer):
    """Adds noise in train mode, and counts its calls: a layer with every kind of state."""

    def init_state(self, key, dtype):
        return {"key": key, "mode": lux.Mode(), "calls": jnp.zeros((), jnp.int32)}

    def __call__(self, x, params, state):
        if not state["mode"].training:
            return x, state
        key, now = jax.random.split(state["key"])
        return x + 0.1 * jax.random.normal(now, x.shape, x.dtype), {**state, "key": key, "calls": state["calls"] + 1}


class SpiralClassifier(lux.Layer):
    lstm: lux.Recurrence
    head: lux.Dense

    def __call__(self, x, params, state):
        hidden, lstm = self.lstm(x, params["lstm"], state["lstm"])
        y, head = self.head(hidden, params["head"], state["head"])
        return y[:, 0], {"lstm": lstm, "head": head}


def spiral_classifier():
    return SpiralClassifier(lux.Recurrence(lux.LSTMCell(2, 8)), lux.Dense(8, 1, lux.sigmoid))


def small_deeponet(branch_end=lux.sigmoid, trunk_end=lux.sigmoid):
    return lux.DeepONet(
        lux.MLP((32, 8, 8, 8), lux.sigmoid, final_activation=branch_end),
        lux.MLP((1, 4, 8), lux.sigmoid, final_activation=trunk_end),
    )


def start(model, optimizer, **options):
    return lux.TrainState.create(model, *lux.setup(0, model, **options), optimizer)


def has_gpu():
    return jax.default_backend() == "gpu"


def run_as_a_user(script, *arguments, folder=ROOT):
    """Run a script in a process of its own, with XLA's default flags."""
    command, environment = (
        [sys.executable, ROOT / script, *map(str, arguments)],
        {"PYTHONPATH": str(ROOT), "XLA_FLAGS": ""},
    )
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
