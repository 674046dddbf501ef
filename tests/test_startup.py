"""A script compiles few programs before its result, and what is done without compiling gives what JAX gives."""

import gc
import itertools
import json
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux
from luxpy.backend.host import converted, to_jax
from luxpy.core.dtypes import with_firm_dtypes
from tests.helpers import ROOT, assert_identical, has_gpu, normal, run_as_a_user


@pytest.mark.skipif(has_gpu(), reason="a GPU has loops of several lengths")
def test_the_spiral_script_compiles_at_most_eight_programs():
    finished = run_as_a_user("benchmarks/startup.py", "--measure", ROOT.resolve())
    assert finished.returncode == 0, finished.stderr
    assert 0 < len(json.loads(finished.stdout)["programs"]) <= 8


def test_a_sweep_over_small_models_compiles_nothing_after_the_first(compilations):
    class Pair(lux.Layer):
        cell: lux.Layer
        head: lux.Layer

    lux.setup(0, lux.Dense(1, 1))
    compilations.clear()
    for width in (13, 17, 19):
        model = Pair(
            lux.GRUCell(3, width), lux.Chain(lux.Conv(width, 2, (3,)), lux.Dropout(0.5), lux.MLP((2,) * width))
        )
        lux.TrainState.create(model, *lux.setup(width, model), optax.adamw(1e-3))
    assert not compilations


def test_an_initializer_runs_once_at_each_call_with_a_concrete_key():
    counter, seen = itertools.count(), []

    def counting(key, shape, dtype):
        seen.append(np.asarray(jax.random.key_data(key)))
        return np.full(shape, next(counter))

    model = lux.Chain(lux.Dense(2, 2, init_weight=counting), lux.Dense(2, 2, init_weight=counting))
    weights = [layer["weight"][0, 0] for _ in range(2) for layer in lux.setup(4, model)[0].values()]
    assert weights == [0, 1, 2, 3]
    params_key = jax.random.split(jax.random.key(4))[0]
    keys = [jax.random.split(jax.random.fold_in(params_key, index))[0] for index in (0, 1, 0, 1)]
    assert_identical(seen, keys)


def with_init(init):
    return optax.GradientTransformation(init, lambda grads, state, params=None: (grads, state))


def first_state(optimizer, params):
    return lux.TrainState.create(lux.NoOp(), params, {}, optimizer).opt_state


OPTIMIZERS = {
    "adam": optax.adam(0.1, mu_dtype=jnp.bfloat16),
    "adagrad": optax.adagrad(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "lbfgs": optax.lbfgs(),
    "injected": optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(0.1, 9), momentum=0.9),
    "noisy": optax.noisy_sgd(0.1, key=0),
    "several steps": optax.MultiSteps(optax.rprop(0.1), 2),
    "arithmetic": with_init(lambda params: jax.tree.map(lambda p: 0.3 * p + 0.7, params)),
    "plain numbers": with_init(lambda _: (1, 0.1, True, np.float64(0.1), np.arange(2), jnp.full(2, 0.1), jnp.ones(()))),
    "concrete": with_init(lambda params: jnp.zeros(int(jnp.abs(params["w"]).argmax()) + 1)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_starts_as_its_own_init_would(name):
    params = {"w": jnp.asarray(normal(3, 2)), "half": jnp.ones(2, jnp.float16), "scalar": jnp.float32(2)}
    got = first_state(OPTIMIZERS[name], params)
    assert_identical(got, with_firm_dtypes(OPTIMIZERS[name].init(params)))
    assert all(isinstance(leaf, jax.Array) and not leaf.committed for leaf in jax.tree.leaves(got))


def test_an_optimizer_may_draw_numbers_or_keep_an_array_when_it_starts():
    rng, kept = np.random.default_rng(0), {}
    drawing = with_init(lambda params: params + rng.normal())
    drawn = [first_state(drawing, jnp.zeros(())) for _ in range(2)]
    assert drawn == np.random.default_rng(0).normal(size=2).astype(np.float32).tolist()
    gc.freeze()  # or JAX, to explain the kept array, searches every object that the earlier tests have left
    first_state(with_init(lambda params: kept.update(size=jnp.abs(params).max())), jnp.array([1.0, -3.0]))
    gc.unfreeze()
    assert kept["size"] == 3


def test_an_optimizers_state_follows_placed_params():
    params = jax.device_put(jnp.ones(3), jax.devices()[0])
    assert first_state(optax.trace(0.9), params).trace.committed == optax.trace(0.9).init(params).trace.committed


def test_starting_an_optimizer_keeps_no_params_alive():
    params = jnp.ones(3) + 1
    first_state(OPTIMIZERS["arithmetic"], params)
    reference = weakref.ref(params)
    del params
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, jnp.bfloat16, np.float64, np.complex128])
def test_a_numpy_array_is_converted_as_jax_would_and_is_not_shared(dtype):
    array = np.arange(4096).reshape(64, 64).astype(dtype)
    got, want = to_jax(array), jnp.array(array.copy())
    if dtype is not bool:
        array[:] = 0
    assert_identical(got, want)
    assert (got.weak_type, got.committed) == (False, False)


@pytest.mark.parametrize("labels", [[0, 1, -5], [True, False], [2**24 + 1, 2**31 - 1]])
def test_labels_are_converted_as_jax_would(labels):
    for array in (jnp.array(labels), jax.device_put(jnp.array(labels), jax.devices()[0])):
        got = converted(array, jnp.float32)
        assert_identical(got, array.astype(jnp.float32))
        assert got.committed == array.committed
