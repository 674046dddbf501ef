import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import luxpy as lux
from tests.helpers import assert_identical, normal


def through_orbax(folder, tree, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder, like)


class Random(lux.Layer):
    def init_state(self, key, dtype):
        return {"key": key, "mode": lux.Mode(), "mean": jnp.zeros(2, dtype)}

    def __call__(self, x, params, state):
        return x, {**state, "key": jax.random.fold_in(state["key"], 1), "mean": x.mean(0)}


MODEL = lux.Chain(lux.Dense(3, 2), lux.tanh, Random())


def test_params_and_state(tmp_path):
    params, state = lux.setup(0, MODEL, dtype=jnp.bfloat16)
    trees = {"params": params, "vector": lux.ParamVector(params), "state": state}
    params, state = lux.setup(1, MODEL, dtype=jnp.bfloat16)
    like = {"params": params, "vector": lux.ParamVector(params), "state": state}
    assert_identical(through_orbax(tmp_path / "trees", trees, like), trees)


@pytest.mark.parametrize("form", [dict, lux.ParamVector])
def test_a_train_state_goes_through_orbax_and_through_our_file(tmp_path, form):
    params, state = lux.setup(0, MODEL)
    start = lux.TrainState.create(MODEL, form(params), state, optax.adam(0.1))

    def step(run):
        return lux.train_step(run, lux.MSELoss(), (normal(4, 3), normal(4, 2)))[0]

    run = step(start)
    lux.save(tmp_path / "run.safetensors", run)
    for restored in (through_orbax(tmp_path / "run", run, start), lux.load(tmp_path / "run.safetensors", start)):
        assert_identical(restored, run)
        assert_identical(step(restored), step(run))
    assert_identical(lux.load(tmp_path / "run.safetensors")["params"], run.params)
