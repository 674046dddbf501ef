import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux
from tests.helpers import Noisy, assert_close, assert_identical, normal, start

ADAM = optax.adam(1e-2)
MSE = lux.MSELoss()
X = normal(22, 3)
Y = np.sin(X[:, :2])
BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in (0, 8, 16)]


def model():
    return lux.Chain(lux.Dense(3, 5, lux.tanh), Noisy(), lux.Dense(5, 2))


@pytest.fixture(scope="module")
def run():
    return start(model(), ADAM)


def by_hand(run, batches, objective=MSE):
    losses = []
    for batch in batches:
        run, loss, _ = lux.train_step(run, objective, batch)
        losses.append(np.asarray(loss))
    return run, np.array(losses)


def assert_like_a_loop(result, run, batches):
    expected, losses = by_hand(run, batches)
    assert_close(result[0], expected)
    assert_close(result[1].loss, losses)


class Unsized:
    def __iter__(self):
        return iter(BATCHES)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "drop_last": True}])
def test_a_loader_gives_the_results_of_a_loop(run, options, stream):
    loader = lux.DataLoader((X, Y), 8, seed=3, stream=stream, **options)
    result = lux.fit(run, MSE, loader, epochs=4)
    assert_like_a_loop(result, run, [batch for _ in range(4) for batch in loader])
    assert result[1].stop_reason == "epochs"
    assert result[0].step == 4 * len(loader)


@pytest.mark.parametrize(
    ("data", "length", "expected"),
    [
        (lambda: (X, Y), {"epochs": 5}, [(X, Y)] * 5),
        (lambda: (X.astype(np.float64), Y.tolist()), {"steps": 2}, [(X, Y)] * 2),
        (lambda: BATCHES, {"epochs": 3}, BATCHES * 3),
        (lambda: BATCHES, {"steps": 7}, (BATCHES * 3)[:7]),
        (lambda: jax.device_put(BATCHES), {"epochs": 2}, BATCHES * 2),
        (lambda: [list(batch) for batch in BATCHES], {"epochs": 1}, BATCHES),
        (Unsized, {"epochs": 3}, BATCHES * 3),
        (Unsized, {"steps": 5}, (BATCHES * 2)[:5]),
        (lambda: iter(BATCHES), {"epochs": 1}, BATCHES),
        (lambda: itertools.cycle(BATCHES), {"steps": 8}, (BATCHES * 3)[:8]),
    ],
)
def test_other_data_gives_the_results_of_a_loop(run, data, length, expected):
    result = lux.fit(run, MSE, data(), **length)
    assert_like_a_loop(result, run, expected)
    assert result[1].stop_reason == next(iter(length))


def test_a_generator_may_reuse_its_buffers_and_loses_no_batch(run):
    def batches():
        x, y = np.empty((2, 3), np.float32), np.empty((2, 2), np.float32)
        for i in range(0, 22, 2):
            x[:], y[:] = X[i : i + 2], Y[i : i + 2]
            yield x, y

    source = batches()
    assert_like_a_loop(lux.fit(run, MSE, source, steps=7), run, [(X[i : i + 2], Y[i : i + 2]) for i in range(0, 14, 2)])
    assert len(list(source)) == 4


def draw(key, step):
    x = jax.random.normal(key, (4, 3))
    return x, x[:, :2] * step


def test_a_data_function_gets_keys_from_the_seed_and_the_step(run):
    batches = [draw(jax.random.fold_in(jax.random.key(5), step), step) for step in range(6)]
    assert_like_a_loop(lux.fit(run, MSE, draw, steps=6, seed=5), run, batches)


@pytest.mark.parametrize("data", [draw, lux.DataLoader((X, Y), 8, shuffle=True)])
def test_two_calls_end_where_one_does(run, data):
    half, first = lux.fit(run, MSE, data, steps=4)
    end, second = lux.fit(half, MSE, data, steps=7)
    whole, history = lux.fit(run, MSE, data, steps=11)
    assert_identical(end, whole)
    assert_identical(np.concatenate([first.loss, second.loss]), history.loss)
    assert second.first_step == 4


def test_runs_longer_than_one_compiled_call_keep_every_step():
    def objective(model, params, state, step):
        return params["k"] ** 2, state, {"step": step}

    run = lux.TrainState.create(None, {"k": 1.0}, {}, optax.sgd(1e-4))
    run, history = lux.fit(run, objective, lambda key, step: step, steps=5000)
    np.testing.assert_array_equal(history.aux["step"], np.arange(5000))
    np.testing.assert_allclose(history.loss, (1 - 2e-4) ** (2 * np.arange(5000)), rtol=1e-3)


def test_it_does_not_compile_again(compilations):
    def train(epochs, seed):
        loader = lux.DataLoader((X + seed, Y), 7, shuffle=True, seed=seed)
        return lux.fit(start(model(), ADAM), lux.MSELoss(), loader, epochs=epochs, validation=(X, Y))[0]

    first = train(2, 0)
    assert compilations
    compilations.clear()
    train(9, 1)
    lux.fit(first, lux.MSELoss(), lux.DataLoader((X, Y), 7), steps=40)
    assert not compilations


def test_the_callers_arrays_and_those_given_to_callbacks_stay_valid(run):
    before, seen = jax.tree.map(jnp.copy, run), []
    lux.fit(run, MSE, (X, Y), steps=6, evaluate_every=2, callbacks=lambda run, history: seen.append(run))
    assert_identical(run, before)
    assert_close(seen[0], by_hand(run, [(X, Y)] * 2)[0])


def test_zero_steps_change_nothing(run):
    after, history = lux.fit(run, MSE, Unsized(), epochs=0)
    assert_identical(after, run)
    assert (len(history.loss), history.stop_reason) == (0, "epochs")


@pytest.mark.parametrize(
    ("data", "options", "steps"),
    [
        (BATCHES, {"epochs": 2}, [3, 6]),
        (Unsized(), {"epochs": 2}, [3, 6]),
        (Unsized(), {"epochs": 2, "evaluate_every": 4}, [4, 6]),
        (lux.DataLoader((X, Y), 8), {"steps": 7}, [3, 6, 7]),
        ((X, Y), {"epochs": 230}, [100, 200, 230]),
        (draw, {"steps": 200}, [100, 200]),
    ],
)
def test_when_evaluations_happen(run, data, options, steps):
    seen = []

    def callback(run, history):
        seen.append((int(run.step), len(history.loss), int(history.validation_steps[-1])))

    lux.fit(run, MSE, data, validation=(X, Y), callbacks=[callback], **options)
    assert seen == [(step,) * 3 for step in steps]


def rmse(prediction, target):
    return np.sqrt(np.mean((np.asarray(prediction) - np.asarray(target)) ** 2))


def weighted(weight, model, params, state, batch):
    y, state = model(batch[0], params, state)
    squares = (y - batch[1]) ** 2
    return weight * squares.mean(), state, {"worst": squares.max(), "terms": {"each": squares.mean(0)}}


@pytest.mark.parametrize("objective", [MSE, functools.partial(weighted, 1.0)])
@pytest.mark.parametrize(
    "held_out",
    [
        lambda: (X, Y),
        lambda: iter(BATCHES),
        lambda: lux.DataLoader((X, Y), 8, shuffle=True),
        lambda: lux.DataLoader((X, Y), 8, stream=True),
    ],
)
def test_validation_is_in_test_mode_and_counts_every_sample_once(run, objective, held_out):
    run, history = lux.fit(run, objective, BATCHES, epochs=2, validation=held_out(), metrics={"rmse": rmse})
    prediction = lux.predict(run.model, X, run.params, run.state)
    expected = {"loss": rmse(prediction, Y) ** 2, "rmse": rmse(prediction, Y)}
    if objective is not MSE:
        expected["worst"] = ((prediction - Y) ** 2).max()
    assert_close({name: values[-1] for name, values in history.validation.items()}, expected)
    assert run.state["layer_2"]["mode"].training
    assert run.state["layer_2"]["calls"] == 6


def test_a_summed_loss_is_summed_over_the_validation_batches(run):
    run, history = lux.fit(run, lux.MSELoss(reduction="sum"), (X, Y), steps=1, validation=BATCHES)
    assert_close(history.validation["loss"][0], ((lux.predict(run.model, X, run.params, run.state) - Y) ** 2).sum())


def test_validation_data_that_does_not_fit_fails_before_the_first_step(run):
    source = iter(BATCHES)
    with pytest.raises(lux.ShapeError, match="expects 3 features"):
        lux.fit(run, MSE, source, steps=3, validation=(Y, Y))
    assert len(list(source)) == 3


def test_aux_has_a_value_for_each_step(run):
    _, history = lux.fit(run, functools.partial(weighted, 1.0), lux.DataLoader((X, Y), 8), epochs=2)
    assert history.aux["worst"].shape == (6,)
    assert_close(history.aux["terms.each"].mean(1), history.loss)


@pytest.mark.parametrize("data", [BATCHES, lux.DataLoader((X, Y), 8)])
def test_aux_that_changes_shape_is_left_out_with_a_warning(run, data):
    def objective(model, params, state, batch):
        y, state = model(batch[0], params, state)
        return MSE(y, batch[1]), state, {"y": y, "mean": y.mean()}

    with pytest.warns(UserWarning, match=r"leaves out aux\['y'\]"):
        _, history = lux.fit(run, objective, data, epochs=2)
    assert {name: values.shape for name, values in history.aux.items()} == {"mean": (6,)}


@pytest.mark.parametrize(("steps", "reason", "made"), [(100, "patience", 8), (7, "steps", 7)])
def test_patience_gives_back_the_best_run(steps, reason, made):
    # Each step moves k from 0 by 0.1 towards 1, and the validation loss is least at 0.5.
    def objective(model, params, state, goal):
        return jnp.abs(params["k"] - goal), state, {}

    run = lux.TrainState.create(None, {"k": 0.0}, {}, optax.sgd(0.1))
    options = {"validation": np.float32(0.5), "evaluate_every": 1, "patience": 3}
    best, history = lux.fit(run, objective, np.float32(1), steps=steps, **options)
    assert (int(best.step), len(history.loss), history.stop_reason) == (5, made, reason)
    assert_close(best.params["k"], 0.5)


def test_a_callback_stops_the_training_and_the_others_still_run(run):
    seen = []
    callbacks = [lambda run, history: run.step >= 6, lambda run, history: seen.append(int(run.step))]
    run, history = lux.fit(run, MSE, BATCHES, epochs=50, callbacks=callbacks)
    assert (int(run.step), history.stop_reason, seen) == (6, "callbacks", [3, 6])


@pytest.mark.parametrize("bad_step", [0, 1, 137])
@pytest.mark.parametrize("fault", ["loss", "params"])
def test_divergence_gives_the_run_from_before_the_bad_step(fault, bad_step):
    def objective(model, params, state, bad):
        k, unused = params["k"], params["unused"]
        # In the second case the loss stays finite for ever: only the gradient of `unused` is not.
        extra = jnp.where(bad, jnp.nan, 0) if fault == "loss" else jnp.nan_to_num(jnp.sqrt(unused * (1 - bad))) * 0
        return k**2 + extra, state, {}

    run = lux.TrainState.create(None, {"k": 1.0, "unused": 1.0}, {}, optax.sgd(0.01))
    with pytest.raises(lux.DivergenceError, match=f"step {bad_step}: the (updated )?{fault}") as caught:
        lux.fit(run, objective, lambda key, step: step == bad_step, steps=500)
    error = caught.value
    assert error.step == error.run.step == len(error.history.loss) == bad_step
    assert_close(error.run.params, {"k": 0.98**bad_step, "unused": 1.0})


def test_divergence_names_bad_data(run):
    x = X.copy()
    x[20, 1] = np.nan
    with pytest.raises(lux.DivergenceError, match=r"step 2.*batch holds NaN") as caught:
        lux.fit(run, MSE, lux.DataLoader((x, Y), 8), epochs=3)
    assert_close(caught.value.run, by_hand(run, BATCHES[:2])[0])
    with pytest.raises(lux.DivergenceError, match="labels from 0 to 1, but got 2"):
        lux.fit(run, lux.CrossEntropyLoss(logits=True), (X, np.arange(22) % 3), steps=5)


@pytest.mark.parametrize("length", [{"epochs": 2}, {"steps": 5}])
def test_an_iterator_that_runs_out_raises_and_keeps_the_work(run, length):
    with pytest.raises(lux.LuxError, match="ran out after 3 steps") as caught:
        lux.fit(run, MSE, iter(BATCHES), **length)
    assert_like_a_loop((caught.value.run, caught.value.history), run, BATCHES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": None}, "either `epochs` or `steps`, but got neither"),
        ({"epochs": 1}, "but got both"),
        ({"steps": -1}, "at least 0"),
        ({"steps": 1e3}, "Write 1000"),
        ({"steps": None, "epochs": 1, "data": draw}, "has no epochs"),
        ({"patience": 2}, "Pass `validation`"),
        ({"metrics": {"rmse": rmse}}, "Pass `validation`"),
        ({"metrics": [rmse], "validation": (X, Y)}, "dict of functions"),
        ({"evaluate_every": 0}, "at least 1"),
        ({"callbacks": [3]}, "functions of"),
        ({"data": []}, "at least one batch"),
        ({"data": 3}, "a DataLoader"),
        ({"data": [X[:2], Y[:2]]}, r"\(x, target\)"),
        ({"data": (X[:0], Y[:0])}, "at least one sample"),
        ({"objective": rmse}, "lux.Loss"),
        ({"objective": lux.MSELoss}, "the class MSELoss"),
        ({"objective": lux.MSELoss(reduction="none")}, "scalar loss"),
        ({"mesh": 4}, "Mesh"),
    ],
)
def test_bad_arguments_are_named(run, options, message):
    with pytest.raises(lux.LuxError, match=message):
        lux.fit(run, **{"objective": MSE, "data": (X, Y), "steps": 1, **options})


def test_the_bar_shows_only_when_asked_or_on_a_terminal(run, capsys):
    lux.fit(run, MSE, (X, Y), steps=3)
    assert capsys.readouterr() == ("", "")
    lux.fit(run, MSE, (X, Y), steps=3, progress=True, validation=(X, Y))
    shown = capsys.readouterr().err
    assert "3/3" in shown
    assert "val loss" in shown


def test_the_history_draws_its_curves(run, tmp_path):
    _, history = lux.fit(run, MSE, BATCHES, epochs=2, validation=(X, Y), metrics={"rmse": rmse})
    losses, errors = history.plot(tmp_path / "curves.png").axes
    assert_close([line.get_ydata() for line in losses.lines], [history.loss, history.validation["loss"]])
    assert list(errors.lines[0].get_xdata()) == [3, 6]
    assert (tmp_path / "curves.png").stat().st_size > 1000


@pytest.mark.slow
def test_lbfgs_takes_the_place_of_adam():
    run = start(model(), optax.lbfgs())
    result = lux.fit(run, MSE, (X, Y), steps=3)
    expected, losses = by_hand(run, [(X, Y)] * 3)
    assert_close((result[0].params, result[0].state, result[1].loss), (expected.params, expected.state, losses), 1e-3)
    assert result[0].state["layer_2"]["calls"] == 3  # the line search's trials left the state alone


def test_a_validation_loss_of_nan_warns(run):
    with pytest.warns(UserWarning, match="validation loss is nan"):
        lux.fit(run, MSE, (X, Y), steps=1, validation=(X, Y * np.nan))


def test_an_error_in_a_callback_does_not_lose_the_training(run):
    with pytest.raises(TypeError) as caught:
        lux.fit(run, MSE, BATCHES, epochs=2, callbacks=[lambda run: False])
    assert_like_a_loop((caught.value.run, caught.value.history), run, BATCHES)
