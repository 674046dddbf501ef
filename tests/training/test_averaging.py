"""`averaged` and `eval_params`, against weighted means of the params that a plain loop goes through."""

import copyreg

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import luxpy as lux
from tests.helpers import assert_close, assert_identical, normal, start

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MSE, MODEL = lux.MSELoss(), lux.Dense(2, 1)
BATCH = normal(8, 2), normal(8, 1, seed=1)


def weighted_mean(trees, decay):
    weights = decay ** np.arange(len(trees))[::-1]
    return jax.tree.map(lambda *leaves: np.average(np.float64(leaves), axis=0, weights=weights), *trees)


def path_of(optimizer, steps):
    run, path = start(MODEL, optimizer), []
    for _ in range(steps):
        run = lux.train_step(run, MSE, BATCH)[0]
        path.append(run.params)
    return run, path


@given(st.floats(0, 0.9999), st.lists(st.floats(-8, 8, width=32), min_size=1, max_size=8))
def test_the_average_is_the_weighted_mean_in_a_loop_of_plain_optax(decay, grads):
    optimizer, params, path = lux.averaged(optax.sgd(1.0), decay), jnp.float32(5), []
    opt_state = optimizer.init(params)
    for grad in grads:
        updates, opt_state = optimizer.update(jnp.float32(grad), opt_state, params)
        params = optax.apply_updates(params, updates)
        path.append(params)
    run = lux.TrainState(None, params, {}, optimizer, opt_state, 0)
    assert_close(run.eval_params, weighted_mean(path, decay), 1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda wrap: wrap(optax.adam(0.1)),
        lambda wrap: wrap(optax.lbfgs()),
        lambda wrap: optax.chain(wrap(optax.sgd(0.1)), optax.scale(3.0)),  # the updates change after the average
    ],
)
def test_the_training_is_unchanged_and_validation_uses_the_average(build):
    plain, path = path_of(build(lambda optimizer: optimizer), 4)
    first = start(MODEL, build(lambda optimizer: lux.averaged(optimizer, 0.7)))
    assert_identical(first.eval_params, first.params)
    run, history = lux.fit(first, MSE, BATCH, steps=4, validation=BATCH)
    assert plain.eval_params is plain.params
    assert_close(run.params, plain.params)
    average = weighted_mean(path, 0.7)
    assert_close(run.eval_params, average)
    assert_close(
        history.validation["loss"][0], np.mean((BATCH[0] @ average["weight"] + average["bias"] - BATCH[1]) ** 2)
    )


def test_a_schedule_free_optimizer_gives_its_own_average():
    run, _ = path_of(optax.chain(optax.clip(1.0), optax.contrib.schedule_free_sgd(0.3)), 3)
    assert_close(run.eval_params, optax.contrib.schedule_free_eval_params(run.opt_state[1], run.params))
    assert not np.allclose(run.eval_params["weight"], run.params["weight"], atol=1e-3)


def test_only_the_averaged_part_of_a_partition_is_averaged():
    parts = {"a": lux.averaged(optax.sgd(0.1), 0.5), "b": optax.sgd(0.1)}
    run, path = path_of(optax.partition(parts, {"weight": "a", "bias": "b"}), 3)
    assert_close(run.eval_params, {"weight": weighted_mean(path, 0.5)["weight"], "bias": path[-1]["bias"]})


def test_an_average_of_flattened_params_is_refused():
    run = start(MODEL, optax.flatten(lux.averaged(optax.sgd(0.1), 0.5)))
    with pytest.raises(lux.StructureError, match="Put the averaging optimizer outermost"):
        lux.fit(run, MSE, BATCH, steps=1, validation=BATCH)


@pytest.mark.parametrize(("decay", "steps"), [(0.9999, 80_000), (0.99999, 400_000)])
def test_an_average_with_a_long_memory_follows_a_change_below_its_precision(decay, steps):
    def pull(model, params, state, target):  # a step of size 1 lands on the target
        return (params - target) ** 2 / 2, state, {}

    run = lux.TrainState.create(None, 100.0, {}, lux.averaged(optax.sgd(1.0), decay))
    run, _ = lux.fit(run, pull, lambda key, step: jnp.where(step < steps // 4, 100.0, 100.03), steps=steps)
    path = np.repeat(np.float32([100.0, 100.03]), [steps // 4, 3 * steps // 4])
    expected = np.average(np.float64(path), weights=decay ** np.arange(steps)[::-1])
    assert abs(float(run.eval_params) - expected) < 2e-5


def test_a_state_without_remainders_from_a_pickle_of_an_earlier_release_goes_on():
    run, _ = path_of(lux.averaged(optax.sgd(0.1), 0.5), 3)
    old = run.replace(opt_state=copyreg.__newobj__(type(run.opt_state), *run.opt_state[:3]))
    assert_close(lux.fit(old, MSE, BATCH, steps=2)[0].eval_params, lux.fit(run, MSE, BATCH, steps=2)[0].eval_params)


def test_the_average_of_half_precision_params_does_not_stall():
    def pull(model, params, state, batch):
        return (params.astype(jnp.float32) - batch) ** 2 / 2, state, {}

    run = lux.TrainState.create(None, jnp.bfloat16(1), {}, lux.averaged(optax.sgd(1.0), 0.999))
    run, _ = lux.fit(run, pull, lambda key, step: jnp.where(step < 1000, 1.0, 2.0), steps=2000)
    assert run.eval_params.dtype == jnp.bfloat16
    assert_close(np.float32(run.eval_params), weighted_mean([1.0] * 1000 + [2.0] * 1000, 0.999), 4e-3)


def test_bad_arguments():
    with pytest.raises(lux.ArgumentError, match=r"averaged expects `decay` to be a number in \[0, 1\)"):
        lux.averaged(optax.sgd(0.1), 1)
    with pytest.raises(lux.StructureError, match="averaged expects an optax optimizer"):
        lux.averaged(optax.adam, 0.9)
