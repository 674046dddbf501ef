"""Validation gives the numbers of one big batch."""

import contextlib
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux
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


def measure(objective, held_out, run=RUN, **metrics):
    first = held_out if isinstance(held_out, tuple) else next(iter(held_out))
    history = lux.fit(run, objective, [first], steps=1, validation=held_out, metrics=metrics)[1]
    return {name: values[0] for name, values in history.validation.items()}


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


@pytest.mark.parametrize(
    "held_out",
    [
        PADDED,
        [(x, y.values) for x, y in PADDED],
        [(x.values, y) for x, y in PADDED],
        [(x[None], y[None]) for x, y in zip(XS, YS, strict=True)],
        list(zip(XS, YS, strict=True)),
    ],
    ids=["padded", "padded input", "padded target", "one sequence a batch", "rows"],
)
@pytest.mark.parametrize("objective", [MSE, with_loss(MSE)], ids=["loss", "objective"])
def test_every_real_step_counts_once(objective, held_out):
    assert_close(measure(objective, held_out, rmse=rmse), {"loss": BY_STEP, "rmse": np.sqrt(BY_STEP)})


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


def test_what_cannot_equal_one_big_batch_warns():
    with pytest.warns(UserWarning, match="could not confirm"):
        measure(with_loss(rmse), [(XS[0], YS[0] + 99), (XS[1], YS[1])])
    with pytest.warns(UserWarning, match="cannot be joined"):
        measure(MSE, [(x[None], y[None]) for x, y in zip(XS, YS, strict=True)], last=lambda p, t: p[:, -1].max())


def test_a_plain_number_is_the_target_of_every_batch():
    expected = np.mean((np.concatenate(ERRORS) + np.concatenate(YS)) ** 2)
    assert_close(measure(MSE, [(x, 0.0) for x in XS], rmse=rmse), {"loss": expected, "rmse": np.sqrt(expected)})


@pytest.mark.parametrize("objective", [MSE, with_loss(MSE)], ids=["loss", "objective"])
def test_a_stateful_model_carries_its_state_along_and_training_does_not_see_that(objective):
    cell, x = lux.GRUCell(1, 1), normal(1, 7, 1)
    run = start(lux.StatefulRecurrentCell(cell, 1), optax.sgd(0.0))
    y = lux.Recurrence(cell, return_sequence=True)(x, run.params, {})[0]
    steps = [(x[:, t], y[:, t]) for t in range(7)]
    with contextlib.nullcontext() if objective is MSE else pytest.warns(UserWarning, match="could not confirm"):
        run, history = lux.fit(run, objective, steps[:3], epochs=1, validation=steps[3:], metrics={"rmse": rmse})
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
    lux.fit(RUN, objective, (XS[0], YS[0]), steps=3, evaluate_every=1, validation=loader)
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


def test_a_mean_weighted_by_a_plain_array_is_found_even_if_only_a_late_batch_shows_it():
    def objective(model, params, state, batch):
        return (squares(model, params, state, batch) * batch[2]).sum() / batch[2].sum(), state, {}

    data = np.concatenate(XS), np.concatenate(YS), np.where(np.arange(34) < 20, 1.0, 0.1)
    assert_close(measure(objective, lux.DataLoader(data, 8)), measure(objective, data))


@pytest.mark.parametrize("keys", [False, True])
def test_a_sum_is_found_through_a_users_jit_and_beside_random_keys(keys):
    @jax.jit
    def objective(model, params, state, batch):
        return squares(model, params, state, batch).sum(), state, {}

    run = start(lux.Chain(lux.Dense(2, 1), lux.Dropout(0.5)), optax.sgd(0.0))
    held_out = [(x, y, jax.random.key(i * keys)) for i, (x, y) in enumerate(zip(XS, YS, strict=True))]
    assert_close(measure(objective, held_out, run), measure(objective, (np.concatenate(XS), np.concatenate(YS)), run))


def test_unequal_lengths_warn_if_the_target_is_not_clear():
    def objective(model, params, state, batch):
        return squares(model, params, state, batch).mean(), state, {}

    with pytest.warns(UserWarning, match="could not confirm"):
        values = measure(objective, [(x[None], y[None], [len(x)]) for x, y in zip(XS, YS, strict=True)])
    assert_close(values["loss"], BY_STEP)


def test_a_part_of_the_prediction_that_has_no_samples_is_kept_once():
    run = start(lux.Chain(lux.Dense(2, 1), lambda y: (y, jnp.ones(1))), optax.sgd(0.0))
    loss = lux.Loss(lambda prediction, target: MSE(prediction[0], target) + prediction[1].sum())
    whole = np.concatenate(XS), np.concatenate(YS)
    assert_close(measure(loss, list(zip(XS, YS, strict=True)), run), measure(loss, whole, run))


@pytest.mark.parametrize("loss", [rmse, lambda y, target: jnp.abs(y - target).max()], ids=["rmse", "max"])
def test_an_objective_that_is_no_mean_warns_when_the_batches_cannot_be_joined(loss):
    sequences = [(x[None], y[None]) for x, y in zip(XS[4:7], YS[4:7], strict=True)]
    with pytest.warns(UserWarning, match="could not confirm"):
        measure(with_loss(loss), sequences)


def test_a_maximum_of_residuals_warns_although_the_targets_are_constant():
    sequences = [(x[None], 0 * x[None, :, :1]) for x in XS[4:7]]
    with pytest.warns(UserWarning, match="could not confirm"):
        measure(with_loss(lambda y, target: jnp.abs(y - target).max()), sequences)


def test_a_mean_on_grids_of_unequal_size_does_not_warn():
    def objective(model, params, state, batch):
        x, grid, target = batch
        y, state = model(x, params, state)
        return MSE(y + grid, target), state, {}

    batches = [(normal(4, n, 2), normal(n, 1, seed=1), normal(4, n, 1, seed=2)) for n in (8, 16)]
    short, long = (objective(RUN.model, RUN.params, {}, batch)[0] for batch in batches)
    assert_close(measure(objective, batches)["loss"], (8 * short + 16 * long) / 24)
