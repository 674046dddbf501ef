"""A checkpoint is resumed only by the training that wrote it."""

import os
import subprocess
import sys

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux
from luxpy.diffeq import NeuralODE
from tests.helpers import ROOT, assert_close, assert_identical, normal, spiral_classifier, start

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MSE, SGD = lux.MSELoss(), optax.sgd(0.05)
X, Y = normal(24, 2), normal(24, 1, seed=1)
LATE_CHANGE = np.where(np.arange(24)[:, None] == 23, 0, Y)


def run_of(factor=1.0, mean=0.0, activation=lux.tanh, seed=0, optimizer=SGD):
    model = lux.Chain(lux.Standardize([mean] * 2, 1.0), lux.Dense(2, 1, activation), lambda x: factor * x)
    return lux.TrainState.create(model, *lux.setup(seed, model), optimizer)


def batches_of(y):
    return [(X[i : i + 8], y[i : i + 8]) for i in (0, 8, 16)]


@pytest.fixture
def train(tmp_path):
    """Return `fit` with one checkpoint, and with defaults for the other arguments."""

    def fit(**changes):
        defaults = {"run": run_of(), "objective": MSE, "data": (X, Y), "steps": 4, "resume": True}
        return lux.fit(**defaults | changes, checkpoint=tmp_path / "job")

    return fit


OTHERS = {
    "activation": (lambda: {"run": run_of(activation=lux.relu)}, "model"),
    "lambda": (lambda: {"run": run_of(factor=2.0)}, "model"),
    "seed": (lambda: {"seed": 1}, "seed"),
    "params": (lambda: {"run": run_of(seed=1)}, "params"),
    "state": (lambda: {"run": run_of(mean=1.0)}, "state"),
    "values": (lambda: {"data": (X, LATE_CHANGE)}, "data"),
    "shape": (lambda: {"data": (X[:9], Y[:9])}, "data"),
    "kind": (lambda: {"data": batches_of(Y)}, "data"),
    "validation": (lambda: {"validation": (X, -Y)}, "validation data"),
}


@pytest.mark.parametrize("other", OTHERS)
def test_another_training_is_refused_and_the_difference_is_named(other, train, tmp_path):
    changes, name = OTHERS[other]
    first, _ = train(validation=(X, Y))
    before = (tmp_path / "job").read_bytes()
    for steps in 4, 6:
        with pytest.raises(lux.CheckpointError, match=rf'differ in the {name}\b.*resume="anyway"'):
            train(steps=steps, **changes())
    assert_identical(train(resume="anyway", **changes())[0].params, first.params)
    assert (tmp_path / "job").read_bytes() == before
    train(steps=6, resume="anyway", **changes())
    assert train(steps=8, **changes())[0].step == 8  # the file now belongs to this training


KINDS = {
    "loader": (lambda y: lux.DataLoader((X, y), 8, shuffle=True), LATE_CHANGE),
    "loader's seed": (lambda seed: lux.DataLoader((X, Y), 8, shuffle=True, seed=int(seed.sum() > 99)), Y + 99),
    "list": (batches_of, LATE_CHANGE),
    "iterator": (lambda y: iter(batches_of(y) * 3), -Y),
    "function": (lambda y: lambda key, step: (X + jax.random.normal(key), y), LATE_CHANGE),
    "constant function": (lambda y: lambda key, step: (X, y), LATE_CHANGE),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_is_recognized_and_told_from_another_fold(kind, train):
    make, other = KINDS[kind]
    train(data=make(Y))
    with pytest.raises(lux.CheckpointError, match=r"differ in the data \("):
        train(data=make(other), steps=7)
    assert_identical(train(data=make(Y.copy()), steps=7)[0].params, lux.fit(run_of(), MSE, make(Y), steps=7)[0].params)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["loader", "operator"])
def test_data_in_files_is_told_by_its_first_batch(kind, stream, train, tmp_path):
    def data(s):
        if kind == "loader":
            return lux.DataLoader(((X, lux.Shared(Y[:1])), s), 8, stream=stream)
        return lux.OperatorBatches(X, Y[:1], s, functions=8, stream=stream)

    run = start(lux.DeepONet(lux.Dense(2, 2), lux.Dense(1, 2)), SGD)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update(s=Y, copy=Y, other=-Y)
        train(run=run, data=data(file["s"]))
        with pytest.raises(lux.CheckpointError, match=r"differ in the data \("):
            train(run=run, data=data(file["other"]))
        assert train(run=run, data=data(file["copy"]), steps=6)[0].step == 6


def test_a_changed_function_in_the_model_is_told_from_a_changed_objective(train):
    def objective(model, params, state, batch):
        y, state = model(2 * batch[0], params, state)
        return MSE(y, batch[1]), state, {}

    train(objective=objective)
    with pytest.raises(lux.CheckpointError, match=r"differ in the model\."):
        train(objective=objective, run=run_of(factor=2.0), steps=6)


def test_a_data_function_that_draws_with_numpy_is_told_by_its_first_batch(train):
    def data(y):
        rng = np.random.default_rng(0)
        return lambda key, step: (X + rng.normal(), y)

    train(data=data(Y))
    with pytest.raises(lux.CheckpointError, match=r"data \(batch for step 0\)"):
        train(data=data(-Y))
    assert train(data=data(Y), steps=6)[0].step == 6


def test_the_batch_size_of_the_validation_and_the_scale_of_a_metric_may_change(train):
    def options(size, scale):
        metrics = {"error": lambda y, target: scale * MSE(y, target)}
        return {"validation": lux.DataLoader((X, Y), size), "metrics": metrics, "monitor": "error", "evaluate_every": 1}

    train(patience=2, **options(8, 1))
    assert train(patience=2, steps=9, **options(12, 100))[0].step == 9


def test_the_saved_run_is_accepted_unless_its_params_were_edited(train):
    saved, _ = train()
    with pytest.raises(lux.CheckpointError, match="differ in the params"):
        train(run=saved.replace(params=jax.tree.map(jnp.zeros_like, saved.params)))
    assert_identical(train(run=saved)[0].params, lux.fit(run_of(), MSE, (X, Y), steps=8)[0].params)


@pytest.mark.parametrize(
    "changes", [lambda: {"objective": lux.MAELoss()}, lambda: {"run": run_of(optimizer=optax.sgd(0.2))}]
)
def test_another_objective_or_optimizer_takes_effect_if_a_step_remains(changes, train):
    saved, _ = train()
    for _ in range(2):
        with pytest.raises(lux.CheckpointError, match="objective or optimizer, and no step remains"):
            train(**changes())
    given = {"run": run_of(), "objective": MSE} | changes()
    expected, _ = lux.fit(given["run"].replace(params=saved.params), given["objective"], (X, Y), steps=2)
    for _ in range(2):
        assert_identical(train(steps=6, **changes())[0].params, expected.params)


def test_a_change_is_refused_after_early_stopping_too_and_the_best_run_is_measured_again(train):
    options = {"validation": (X, Y), "evaluate_every": 1, "steps": 9}
    train(run=run_of(optimizer=optax.sgd(-0.05)), patience=2, **options)
    larger = lux.Loss(lambda y, target: (y - target) ** 2 + 100)
    with pytest.raises(lux.CheckpointError, match="no step remains"):
        train(objective=larger, patience=2, **options)
    assert train(objective=larger, patience=9, **options)[0].step == 9


def test_a_changed_hyperparameter_takes_effect_and_an_unchanged_one_keeps_a_callbacks_value(train):
    def halve(run, history):
        run.opt_state.hyperparams["learning_rate"] /= 2

    def climb(rate, steps):
        run = lux.TrainState.create(None, 0.0, {}, optax.inject_hyperparams(optax.sgd)(rate))
        objective = lambda model, params, state, batch: (-params, state, {})  # noqa: E731
        return train(run=run, objective=objective, steps=steps, evaluate_every=1, callbacks=halve)[0].params

    assert climb(1.0, 1) == 1
    assert climb(1.0, 2) == 1.5
    with pytest.raises(lux.CheckpointError, match="no step remains"):
        climb(8.0, 2)
    assert climb(8.0, 3) == 9.5
    assert climb(8.0, 4) == 13.5


def test_the_optimizer_state_of_the_saved_run_may_be_edited(train):
    saved, _ = train(run=run_of(optimizer=optax.adam(0.1)))
    reset = saved.replace(opt_state=saved.optimizer.init(saved.params))
    assert_identical(train(run=reset)[0], lux.fit(reset, MSE, (X, Y), steps=4)[0])


def test_more_patience_and_other_metrics_or_callbacks_are_no_difference(train):
    first, _ = train(validation=(X, Y), patience=1)
    again, _ = train(validation=(X, Y), patience=5, metrics={"mae": lux.MAELoss()}, callbacks=print)
    assert_identical(again.params, first.params)
    assert_identical(train()[0].params, first.params)


def test_with_other_versions_only_what_does_not_depend_on_them_is_compared(train, monkeypatch):
    saved, _ = train()
    monkeypatch.setattr(jax, "__version__", "9.9.9")
    for other in "activation", "seed", "shape":
        with pytest.raises(lux.CheckpointError, match="differ in the"):
            train(**OTHERS[other][0]())
    rounded = run_of().replace(params=jax.tree.map(lambda leaf: leaf * (1 + 2e-7), run_of().params))
    options = {"run": rounded, "data": (X, Y * np.float32(1 + 2e-7))}
    assert_identical(train(**options)[0].params, saved.params)
    assert_close(train(steps=6, **options)[0].params, lux.fit(run_of(), MSE, (X, Y), steps=6)[0].params)


def test_a_bad_value_of_resume_is_named(train):
    with pytest.raises(lux.ArgumentError, match='True, False or "anyway"'):
        train(resume="always")


def finished_jobs(folder):
    """Train models whose traces hold kernels, callbacks and solvers, or return their results from the files."""
    conv = lux.Chain(lux.Conv(1, 2, (2,)), lux.BatchNorm(2), lux.Dropout(0.1), lux.MultiHeadAttention(2, 1))
    ode = NeuralODE(lux.Dense(2, 2), (0, 1), known=lambda u, t: -u)
    for number, (model, x) in enumerate([(spiral_classifier(), normal(8, 3, 2)), (conv, normal(8, 3, 1)), (ode, X)]):
        run = start(model, lux.averaged(optax.adamw(optax.cosine_decay_schedule(0.1, 9)), 0.9))
        lux.fit(run, MSE, (x, 0.0), steps=1, checkpoint=f"{folder}/{number}", resume=True)


@pytest.mark.slow
def test_a_finished_training_is_recognized_in_another_process(tmp_path):
    finished_jobs(tmp_path)
    code = f"from tests.training.fit.test_identity import finished_jobs; finished_jobs({str(tmp_path)!r})"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    again = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert again.returncode == 0, again.stderr
    assert lux.load_metadata(tmp_path / "2")["fit"]["identity"]["checksums"]
