"""The loops that a GPU gets, run on the CPU."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux
from luxpy.backend.programs import trace
from luxpy.data.kinds import source_of
from luxpy.data.placement import Placement
from luxpy.training import blocks
from tests.helpers import assert_close, assert_identical, start
from tests.training.fit.test_data import KINDS, RUN, plain_loop
from tests.training.fit.test_fit import BATCHES, MSE, X, Y, assert_like_a_loop


@pytest.fixture(autouse=True, scope="module")
def _as_on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Placement, "is_gpu", lambda self: True)
        yield


@pytest.mark.parametrize("kind", ["batch", "function", "loader", "list"])
def test_fit_equals_a_loop_and_its_bits_do_not_depend_on_the_calls(kind, compilations):
    make, _ = KINDS[kind]
    lux.fit(RUN, MSE, make(), steps=5)
    compilations.clear()
    whole = lux.fit(RUN, MSE, make(), steps=29)
    in_pieces = lux.fit(RUN, MSE, make(), steps=29, callbacks=lambda *_: None, evaluate_every=3)
    assert not compilations
    assert_identical((whole[0], whole[1].loss), (in_pieces[0], in_pieces[1].loss))
    assert_like_a_loop(whole, RUN, plain_loop(kind, 29))


@hypothesis.given(bad=st.integers(0, 39))
def test_a_divergence_is_found_at_its_step(bad):
    batches = [BATCHES[0]] * 40
    batches[bad] = BATCHES[0][0] * np.nan, BATCHES[0][1]
    with pytest.raises(lux.DivergenceError, match=f"step {bad}:") as caught:
        lux.fit(RUN, MSE, batches, epochs=1)
    assert_identical(caught.value.run, lux.fit(RUN, MSE, batches, steps=bad)[0])


def test_a_call_makes_no_step_that_was_not_asked_for():
    made = []

    def objective(model, params, state, batch):
        jax.debug.callback(lambda: made.append(1))
        return MSE(model(batch[0], params, state)[0], batch[1]), state, {}

    lux.fit(start(lux.Dense(X.shape[1], Y.shape[1]), optax.sgd(0.1)), objective, (X, Y), steps=21)
    jax.effects_barrier()
    assert len(made) == 21


@pytest.mark.parametrize(
    ("options", "iterations", "reason"),
    [({"maxiters": 30}, 30, "maxiters"), ({"maxiters": 900, "tolerance": 2.1 * 0.8**45}, 45, "tolerance")],
)
def test_minimize_stops_at_the_exact_iteration(options, iterations, reason):
    result = lux.minimize(lambda p: p**2, 1.0, optax.sgd(0.1), **options)
    assert (result.iterations, result.stop_reason) == (iterations, reason)
    size = 0.8**iterations
    assert_close((result.params / size, result.loss / size**2, result.grad_norm / size), (1, 1, 2), 1e-4)


def test_minimize_keeps_the_params_from_before_a_divergence():
    with pytest.raises(lux.DivergenceError, match="step 21") as caught:
        lux.minimize(lambda p: p + 0 * jnp.log(p), 20.5, optax.sgd(1), maxiters=99)
    assert caught.value.params == -0.5


def test_only_a_light_step_is_compiled_a_second_time():
    small, large = (jax.ShapeDtypeStruct((size, size), jnp.float32) for size in (64, 2048))
    steps = trace(jnp.matmul, small, small), trace(jnp.matmul, large, large)
    with_a_loop = trace(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: x @ x, x), small)
    assert [blocks.block_length(step) for step in (*steps, with_a_loop)] == [blocks.BLOCK, 1, 1]


@pytest.mark.parametrize("kind", ["loader", "operator", "list"])
def test_large_streamed_batches_go_to_the_device_several_at_a_time(kind, monkeypatch):
    monkeypatch.setattr("luxpy.data.iterable._SECONDS_A_READ", 1e9)
    x = np.zeros((2, 2**20), np.float32)  # a sample has 4 MiB
    data = {
        "loader": lux.DataLoader(x, 1, stream=True),
        "operator": lux.OperatorBatches(x, np.ones((1, 1)), np.ones((2, 1)), functions=1, stream=True),
        "list": list(x),
    }[kind]
    source = source_of(data, "data", jax.random.key(0), Placement.of(RUN, None))
    assert source.take(0, 100, 100).steps == blocks.BLOCK
