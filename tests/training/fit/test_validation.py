"""Validation gives the numbers of one big batch, or follows the rule in `combine`, or raises."""

import weakref

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn.metrics

import luxpy as lux
from luxpy.training.fit import validation
from tests.helpers import assert_close, normal, start

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MSE = lux.MSELoss()
RUN = start(lux.Dense(2, 1), optax.sgd(0.0))
LENGTHS = [2, 2, 1, 2, 2, 9, 7, 9]
XS = [normal(length, 2, seed=i) for i, length in enumerate(LENGTHS)]
YS = [normal(length, 1, seed=i) + 20 / length for i, length in enumerate(LENGTHS)]
ERRORS = [
    x @ np.asarray(RUN.params["weight"]) + np.asarray(RUN.params["bias"]) - y for x, y in zip(XS, YS, strict=True)
]
BY_STEP = np.mean(np.concatenate(ERRORS) ** 2)
CUTS = slice(0, 3), slice(3, 5), slice(5, 8)
PADDED = [(lux.Padded.from_sequences(XS[cut]), lux.Padded.from_sequences(YS[cut])) for cut in CUTS]


SEQUENCES = [(x[None], y[None]) for x, y in zip(XS, YS, strict=True)]
ROWS = list(zip(XS, YS, strict=True))
WHOLE = np.concatenate(XS), np.concatenate(YS)


def measure(objective, held_out, run=RUN, combine=None, **metrics):
    first = held_out if isinstance(held_out, tuple) else next(iter(held_out))
    history = lux.fit(run, objective, [first], steps=1, validation=held_out, metrics=metrics, combine=combine)[1]
    return {name: values[0] for name, values in history.validation.items()}


def assert_refused(objective, held_out, reason, run=RUN, **options):
    """Require an error that names `combine` before the first step, also for a loader that is read only once a pass."""

    class Loader:
        def __iter__(self):
            return iter(held_out)

    for data in held_out, iter(held_out), Loader():
        with pytest.raises(lux.ArgumentError, match=rf"{reason}.*`combine=") as caught:
            lux.fit(run, objective, held_out[0], steps=1, validation=data, **options)
        assert caught.value.run.step == 0


def with_loss(loss):
    def objective(model, params, state, batch):
        x, target = (batch["x"], batch["target"]) if isinstance(batch, dict) else batch
        y, state = model(x, params, state)
        return loss(y, target), state, {}

    return objective


def rmse(prediction, target):
    return jnp.sqrt(MSE(prediction, target))


def first_step(prediction, target):
    return MSE(prediction.values[:, 0], target.values[:, 0])


@pytest.mark.parametrize("held_out", [PADDED, ROWS], ids=["padded", "rows"])
@pytest.mark.parametrize("objective", [MSE, with_loss(MSE)], ids=["loss", "objective"])
def test_every_real_step_counts_once(objective, held_out):
    assert_close(measure(objective, held_out, rmse=rmse), {"loss": BY_STEP, "rmse": np.sqrt(BY_STEP)})


class Squares(lux.MSELoss):
    pass


@pytest.mark.parametrize(
    "held_out",
    [[(x, y.values) for x, y in PADDED], [(x.values, y) for x, y in PADDED], SEQUENCES],
    ids=["padded input", "padded target", "one sequence a batch"],
)
def test_batches_of_unequal_shape_need_a_rule_unless_the_loss_is_known_to_add_up(held_out):
    declared = lux.Loss(lux.stepwise(lambda y, target: (y - target) ** 2))
    found = measure(MSE, held_out, declared=declared, total=Squares(reduction="sum"))
    assert_close(found, {"loss": BY_STEP, "declared": BY_STEP, "total": BY_STEP * sum(LENGTHS)})
    assert_refused(MSE, held_out, r"\['rmse'\].* has shape", metrics={"rmse": rmse})
    for objective in with_loss(MSE), lux.Loss(rmse), lux.Loss(rmse, reduction="sum"):
        assert_refused(objective, held_out, r"\['loss'\].* has shape")


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.sets(st.integers(1, 33), min_size=1, max_size=5))
def test_any_objective_has_the_value_of_one_batch_however_the_samples_are_divided(cuts):
    def objective(model, params, state, batch, key):
        errors = model(batch[0], params, state)[0] - batch[1] + batch[2] * jax.random.normal(key, batch[1].shape)
        return jnp.sqrt(jnp.mean(errors**2)), state, {"bias": abs(errors.mean()), "median": jnp.median(errors)}

    batches = [(x, y, 0.5) for x, y in zip(*(np.split(array, sorted(cuts)) for array in WHOLE), strict=True)]
    found = lux.fit(RUN, objective, (*WHOLE, 0.5), steps=1, validation=batches)[1].validation
    assert_close(found, lux.fit(RUN, objective, (*WHOLE, 0.5), steps=1, validation=(*WHOLE, 0.5))[1].validation)


def with_extremes(model, params, state, batch):
    errors = abs(model(batch[0], params, state)[0] - batch[1])
    return errors.mean(), state, {"total": errors.sum(), "most": errors.max(), "least": errors.min()}


def test_combine_declares_a_rule_for_each_name():
    held_out = [(np.stack([x] * copies), np.stack([y] * copies)) for copies, (x, y) in enumerate(ROWS[4:7], 1)]
    errors = [np.abs(np.stack([error] * copies)) for copies, error in enumerate(ERRORS[4:7], 1)]
    rules = {"loss": "mean", "total": "sum", "most": "max", "least": "min", "last": "mean"}
    expected = {
        "loss": np.average([error.mean() for error in errors], weights=[1, 2, 3]),
        "total": sum(error.sum() for error in errors),
        "most": max(error.max() for error in errors),
        "least": min(error.min() for error in errors),
        "last": np.concatenate([error[:, -1] for error in errors]).mean(0),
    }
    last = {"last": lambda y, target: abs(y - target)[:, -1].mean(0)}
    assert_close(measure(with_extremes, held_out, combine=rules, **last), expected)
    assert_close(measure(with_extremes, held_out, combine="max")["most"], expected["most"])
    assert_refused(with_extremes, held_out, r"\['least', 'most'\]", combine={"loss": "mean", "total": "sum"})


def test_a_value_without_a_rule_is_still_exact():
    whole = measure(with_extremes, WHOLE, rmse=rmse)
    assert_close(measure(with_extremes, ROWS, combine={"total": "sum"}, rmse=rmse), whole)
    assert_close(measure(with_extremes, ROWS, combine="mean", rmse=rmse)["rmse"], whole["rmse"])
    assert_close(measure(MSE, SEQUENCES, combine="max", rmse=rmse)["loss"], BY_STEP)


@pytest.mark.parametrize(
    ("combine", "message"),
    [("average", "one of"), (np.mean, "one of"), ({"loss": None}, "one of"), ({"totals": "sum"}, "mean 'total'")],
)
def test_a_bad_rule_is_named(combine, message):
    with pytest.raises(lux.ArgumentError, match=message):
        measure(with_extremes, ROWS, combine=combine)


def test_batches_above_the_limit_need_a_rule(monkeypatch):
    monkeypatch.setattr(validation, "MAX_JOINED_BYTES", 100)
    assert_refused(with_loss(MSE), ROWS, "take more than")
    for objective, held_out, combine in (
        (with_loss(MSE), ROWS, "mean"),
        (with_loss(MSE), WHOLE, None),
        (MSE, ROWS, None),
    ):
        assert_close(measure(objective, held_out, combine=combine)["loss"], BY_STEP)


def test_an_array_for_all_samples_must_be_marked_and_must_not_differ():
    def objective(model, params, state, batch):
        x, offsets, target = batch
        return MSE(model(x, params, state)[0] + offsets.sum(), target), state, {}

    offsets = np.array([1.0, 2.0, -3.0])
    assert_close(measure(objective, [(x, lux.Shared(offsets.copy()), y) for x, y in ROWS])["loss"], BY_STEP)
    assert_refused(objective, [(x, lux.Shared(x[0]), y) for x, y in ROWS], "Shared array differs")
    for combine in None, "mean":
        with pytest.raises(lux.ShapeError, match=r"lux\.Shared"):
            measure(objective, [(x, offsets, y) for x, y in ROWS], combine=combine)


@pytest.mark.parametrize("members", [2, 5])
def test_a_metric_gets_the_samples_of_an_ensemble_on_their_own_axis(members):
    ensemble = lux.Ensemble(RUN.model, members)
    run, objective = start(ensemble, optax.sgd(0.0)), ensemble.each(MSE)
    metrics = {"error": lambda y, target: rmse(y.mean(0), target), "members": lambda y, target: len(y)}
    found = measure(objective, lux.DataLoader(WHOLE, 2), run, **metrics)
    assert_close(found, measure(objective, WHOLE, run, **metrics))


def test_a_function_that_names_y_true_first_gets_the_target_first():
    def relative(y_true, y_pred):
        return abs(y_true - y_pred) / abs(y_true)

    found = measure(lux.Loss(relative), ROWS, r2=sklearn.metrics.r2_score, same=lambda y_pred, y_true: y_true.mean())
    expected = np.mean(abs(np.concatenate(ERRORS) / WHOLE[1]))
    assert_close(found, {"loss": expected, "r2": 1 - BY_STEP / WHOLE[1].var(), "same": WHOLE[1].mean()})
    assert_close(measure(lux.Loss(lux.stepwise(relative)), PADDED)["loss"], expected)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (MSE, BY_STEP),
        (first_step, np.mean([error[0] ** 2 for error in ERRORS])),
        (lux.MSELoss(reduction="sum"), BY_STEP * sum(LENGTHS)),
    ],
)
@pytest.mark.parametrize("as_dict", [False, True])
def test_an_objective_may_be_a_mean_over_steps_or_samples_or_a_sum(loss, expected, as_dict):
    held_out = [{"x": x, "target": y} for x, y in PADDED] if as_dict else PADDED
    assert_close(measure(with_loss(loss), held_out)["loss"], expected)


def test_a_loss_for_each_sample_weighs_by_samples_on_unequal_grids():
    held_out = [(x[None], y[None]) for x, y in zip(XS, YS, strict=True)]
    expected = np.mean([np.linalg.norm(error) / np.linalg.norm(y) for error, y in zip(ERRORS, YS, strict=True)])
    assert_close(measure(lux.RelativeL2Loss(), held_out)["loss"], expected)


def test_a_plain_number_is_the_target_of_every_batch():
    expected = np.mean((np.concatenate(ERRORS) + np.concatenate(YS)) ** 2)
    assert_close(measure(MSE, [(x, 0.0) for x in XS], rmse=rmse), {"loss": expected, "rmse": np.sqrt(expected)})


@pytest.mark.parametrize("objective", [MSE, with_loss(MSE)], ids=["loss", "objective"])
def test_a_stateful_model_carries_its_state_along_and_training_does_not_see_that(objective):
    cell, x = lux.GRUCell(1, 1), normal(1, 7, 1)
    run = start(lux.StatefulRecurrentCell(cell, 1), optax.sgd(0.0))
    y = lux.Recurrence(cell, return_sequence=True)(x, run.params, {})[0]
    steps = [(x[:, t], y[:, t]) for t in range(7)]
    if objective is not MSE:
        assert_refused(objective, steps[3:], "carries its state", run)
    options = {"metrics": {"rmse": rmse}, "combine": None if objective is MSE else "mean"}
    run, history = lux.fit(run, objective, steps[:3], epochs=1, validation=steps[3:], **options)
    assert_close(history.validation, {"loss": np.zeros(1), "rmse": np.zeros(1)}, 1e-6)
    assert_close(run.state["carry"][0], y[:, 2])


@pytest.mark.parametrize("objective", [MSE, with_loss(MSE)], ids=["loss", "objective"])
def test_a_loader_is_opened_once_an_evaluation_and_few_of_its_inputs_are_held(objective):
    class Loader:
        opened, most_held = 0, 0

        def __iter__(self):
            self.opened += 1
            for _ in range(20):
                self.most_held = max(self.most_held, sum(ref() is not None for ref in inputs))
                inputs.append(weakref.ref(x := jnp.asarray(XS[0])))
                yield x, YS[0]

    loader, inputs = Loader(), []
    lux.fit(RUN, objective, (XS[0], YS[0]), steps=3, evaluate_every=1, validation=loader, combine="mean")
    assert loader.opened == 3
    assert loader.most_held <= 5


def test_a_loader_that_is_empty_the_second_time_is_named():
    class Once:
        batches = iter([(XS[0], YS[0])])

        def __iter__(self):
            return self.batches

    with pytest.raises(lux.ArgumentError, match="empty the second time"):
        lux.fit(RUN, MSE, (XS[0], YS[0]), steps=2, evaluate_every=1, validation=Once())
    with pytest.raises(lux.ShapeError, match="at least one batch in `validation`"):
        lux.fit(RUN, MSE, (XS[0], YS[0]), steps=2, validation=[])


def squares(model, params, state, batch):
    return (model(batch[0], params, state)[0] - batch[1])[..., 0] ** 2


def test_a_mean_weighted_by_a_plain_array_is_that_of_one_batch():
    def objective(model, params, state, batch):
        return (squares(model, params, state, batch) * batch[2]).sum() / batch[2].sum(), state, {}

    data = np.concatenate(XS), np.concatenate(YS), np.where(np.arange(34) < 20, 1.0, 0.1)
    assert_close(measure(objective, lux.DataLoader(data, 8)), measure(objective, data))


def test_a_state_that_is_constant_or_that_nothing_reads_is_not_carried():
    @jax.jit
    def objective(model, params, state, batch):
        y, net = model(batch[0], params, state["net"])
        return rmse(y, batch[1]), {"net": net, "calls": state["calls"] + 1}, {}

    model = lux.Chain(lux.Standardize(1.0, 2.0), lux.Dense(2, 1), lux.Dropout(0.5))
    params, state = lux.setup(0, model)
    run = lux.TrainState.create(model, params, {"net": state, "calls": 0}, optax.sgd(0.0))
    assert_close(measure(objective, ROWS, run)["loss"], rmse(lux.predict(model, WHOLE[0], params, state), WHOLE[1]))


def test_a_part_of_the_prediction_that_has_no_samples_is_kept_once():
    run = start(lux.Chain(lux.Dense(2, 1), lambda y: (y, jnp.ones(1))), optax.sgd(0.0))
    loss = lux.Loss(lambda prediction, target: MSE(prediction[0], target) + prediction[1].sum())
    whole = np.concatenate(XS), np.concatenate(YS)
    assert_close(measure(loss, list(zip(XS, YS, strict=True)), run), measure(loss, whole, run))


def test_an_output_for_a_whole_batch_needs_a_rule_before_the_first_step():
    run = start(lux.Chain(lux.Dense(2, 1), lambda y: (y, jnp.mean(y**2))), optax.sgd(0.0))
    loss = lux.Loss(lambda prediction, target: MSE(prediction[0], target) + prediction[1])
    assert_refused(loss, ROWS, "output of the model has no axis of samples", run)
    assert_close(measure(loss, ROWS, run, "mean"), measure(loss, WHOLE, run))


def test_the_limit_counts_the_padding(monkeypatch):
    monkeypatch.setattr(validation, "MAX_JOINED_BYTES", 5000)
    batches = [tuple(lux.Padded(normal(n, t, f), [t] * n) for f in (2, 1)) for n, t in [(50, 1), (1, 50)]]
    assert_refused(with_loss(MSE), batches, "take more than")


def test_values_of_unequal_shape_cannot_be_combined():
    with pytest.raises(lux.ShapeError, match="Reduce the value to a scalar"):
        measure(MSE, SEQUENCES, combine="mean", terms=lux.MSELoss(reduction="none"))


def test_a_subclass_that_names_y_true_first_gets_it_first_in_training_too():
    class Bias(lux.MSELoss):
        def __call__(self, y_true, y_pred):
            return jnp.mean(y_pred - y_true)

    _, history = lux.fit(RUN, Bias(), WHOLE, steps=1, validation=ROWS)
    assert_close([history.loss[0], history.validation["loss"][0]], [np.concatenate(ERRORS).mean()] * 2)
