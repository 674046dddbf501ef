"""A failure loses nothing."""

import functools
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux
from tests.helpers import assert_close, assert_identical, start
from tests.training.fit.test_fit import MSE, X, Y

RUN = lux.TrainState.create(None, 0.0, {}, optax.sgd(0.1))


def distance(model, params, state, goal):
    return jnp.abs(params - goal), state, {}


@pytest.mark.parametrize("kind", [lux.DivergenceError, OSError, KeyboardInterrupt])
def test_an_error_has_the_best_run_and_can_be_pickled(kind):
    def goals():
        yield from [1.0] * 8
        if kind is not lux.DivergenceError:
            raise kind("a bad file")
        yield np.nan

    with pytest.raises(kind) as caught:
        lux.fit(RUN, distance, goals(), steps=20, validation=0.5, evaluate_every=1, patience=9)
    error = caught.value
    assert (error.run.step, error.best.step) == (8, 5)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.run, copy.best) == (kind, str(error), None, None)
    assert_identical(copy.history.loss, error.history.loss)
    if kind is lux.DivergenceError:
        assert_close((copy.step, copy.params), (8, 0.8))


def test_errors_of_every_kind_pickle_with_their_details(tmp_path):
    model = lux.Chain(lambda x: x, lux.Dense(2, 1))
    for fail in (
        lambda: model(X, *lux.setup(0, model)),
        lambda: lux.load(tmp_path / "missing"),
        lambda: lux.minimize(jnp.log, -1.0, optax.sgd(1), maxiters=1),
        lambda: lux.fit(start(model, optax.sgd(1)), MSE, (X, Y), steps=1),
    ):
        with pytest.raises(lux.LuxError) as caught:
            fail()
        error, copy = caught.value, pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy), copy.path) == (type(error), str(error), error.path)
        assert getattr(copy, "errno", None) == getattr(error, "errno", None)


@pytest.mark.parametrize("bad_step", [0, 77])
def test_state_that_stops_being_finite_is_a_divergence_even_if_it_recovers(bad_step):
    def objective(model, params, state, step):
        last = state["last"].at[1].set(jnp.where(step == bad_step, jnp.inf, 1.0))
        return params**2, {"last": last, "mask": state["mask"] * 1}, {}

    state = {"last": np.array([-np.inf, 0]), "mask": np.array([0, -np.inf])}
    with pytest.raises(lux.DivergenceError, match=rf"step {bad_step}: the model's state .* at \['last'\]") as caught:
        lux.fit(lux.TrainState.create(None, 1.0, state, optax.sgd(0.01)), objective, lambda key, step: step, steps=200)
    assert np.isfinite(caught.value.run.state["last"][1])
    assert len(caught.value.history.loss) == bad_step


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("result", "steps"),
    [(result, 1) for result in (True, np.True_, jnp.array(True))]
    + [(result, 3) for result in (False, jnp.array(False), 1, "done", [True], np.ones(2, bool), jnp.array(1.0))],
)
def test_only_a_true_boolean_from_a_callback_stops(result, steps):
    def stop(*_):
        return result

    assert lux.fit(RUN, distance, 1.0, steps=3, evaluate_every=1, callbacks=stop)[0].step == steps
    assert lux.minimize(jnp.sin, 0.0, optax.sgd(0.1), maxiters=3, callback=stop).iterations == steps
    terms = [(lambda p, x: jnp.exp(p) * x, np.ones(1))]
    assert lux.least_squares(terms, 0.0, maxiters=3, callback=stop).iterations == steps


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.apply_if_finite(optax.sgd(0.1), 99),
        optax.chain(optax.zero_nans(), optax.sgd(0.1)),
        optax.MultiSteps(optax.sgd(0.1), 1, should_skip_update_fn=optax.skip_not_finite),
    ],
)
@pytest.mark.parametrize(
    ("loss", "bad"),
    [(lambda p, x: p * jnp.log(x), -1.0), (lambda p, x: jnp.sqrt(0 * p + x), 0.0)],
    ids=["loss is NaN", "only the gradient is NaN"],
)
def test_a_training_in_which_every_step_was_skipped_is_an_error(optimizer, loss, bad):
    def train(data):
        run = lux.TrainState.create(None, 1.0, {}, optimizer)
        return lux.fit(run, lambda model, params, state, x: (loss(params, x) + params, state, {}), data, steps=4)

    with pytest.raises(lux.DivergenceError, match="skipped all 4 steps"):
        train([bad])
    assert_close(train([1.0, bad])[0].params, 0.8)


@pytest.mark.parametrize("call", [lambda model, *arguments: model(*arguments), lux.apply])
def test_an_objective_that_drops_the_new_state_is_an_error(call):
    def dropping(prepare, model, params, state, batch):
        y, _ = call(model, batch[0], params, prepare(state["net"]))
        return MSE(y, batch[1]), {"net": state["net"]}, {}

    def run_of(layer):
        model = lux.Chain(layer, lux.Dense(3, 2))
        params, state = lux.setup(0, model)
        return lux.TrainState.create(model, params, {"net": state}, optax.sgd(0.1))

    for train in lux.train_step, functools.partial(lux.fit, steps=1):
        for layer in lux.BatchNorm(3), lux.Dropout(0.5):
            with pytest.raises(lux.StructureError, match=r"returned the state that it passed.*testmode"):
                train(run_of(layer), functools.partial(dropping, lambda state: state), (X, Y))
            with pytest.raises(lux.StructureError, match="testmode"):
                train(run_of(layer), jax.jit(functools.partial(dropping, lambda state: state)), (X, Y))
            assert train(run_of(layer), functools.partial(dropping, lux.testmode), (X, Y))[0].step == 1
        constant = run_of(lux.Standardize(1.0, 2.0))
        assert train(constant, functools.partial(dropping, lambda state: state), (X, Y))[0].step == 1


def test_aux_that_comes_and_goes_across_resumes_lines_up_with_the_loss(tmp_path):
    for steps, aux in (2, {"old": 1}), (3, {"old": 0.5, "new": 7}), (5, {"new": 8}):

        def objective(model, params, state, batch, aux=aux):
            return params**2, state, aux

        _, history = lux.fit(RUN, objective, (), steps=steps, checkpoint=tmp_path / "job", resume=True)
    np.testing.assert_array_equal(history.aux["old"], [1, 1, 0.5, np.nan, np.nan])
    np.testing.assert_array_equal(history.aux["new"], [np.nan, np.nan, 7, 8, 8])


@pytest.mark.parametrize("kind", [SystemExit, lux.CheckpointError])
def test_an_error_in_a_callback_keeps_and_saves_the_evaluation_before_it(kind, tmp_path):
    def fail(run, history):
        if run.step == 4:
            raise kind

    options = {"steps": 6, "validation": 0.5, "evaluate_every": 2, "patience": 9, "checkpoint": tmp_path / "job"}
    with pytest.raises(kind) as caught:
        lux.fit(RUN, distance, 1.0, callbacks=fail, **options)
    assert caught.value.best.step == lux.load(tmp_path / "job")["best"]["step"] == 4
    assert lux.fit(RUN, distance, 1.0, resume=True, **options)[1].validation_steps.tolist() == [0, 2, 4, 6]


def test_jaxs_aids_to_debugging_work():
    model = lux.Chain(lux.Dense(3, 2), lambda x: jnp.sqrt(x - 99))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        lux.fit(start(model, optax.sgd(1)), MSE, (X, Y), steps=1)
    with jax.disable_jit(), warnings.catch_warnings(action="ignore"):
        assert_close(lux.fit(RUN, distance, [1.0], steps=2, validation=1.0)[1].validation["loss"][-1], 0.8)
        assert_close(lux.minimize(lambda p: abs(p - 1), 0.0, optax.sgd(0.1), maxiters=2).params, 0.2)
        with pytest.raises(lux.DivergenceError) as caught:
            lux.fit(start(lux.debug(model), optax.sgd(1)), MSE, (X, Y), steps=1)
    assert caught.value.path == "layer_2"
