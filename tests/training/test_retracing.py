"""`fit` and `minimize` train the program that the user has now, and compile only a new one."""

import functools
import gc
import operator
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux
from luxpy.diffeq import NeuralODE, solve
from luxpy.training import compiling, user_code
from tests.helpers import assert_close, normal, small_deeponet, spiral_classifier, start

MSE = lux.MSELoss()
X, Y = normal(8, 2), normal(8, 1, seed=1)
NOW = types.SimpleNamespace(factor=1.0)


def times_factor(x):
    return NOW.factor * x


def by_callback(x):
    factor = np.float32(NOW.factor)
    return x * jax.pure_callback(lambda: factor, jax.ShapeDtypeStruct((), np.float32))


def by_a_new_jit(x):
    factors = np.full(3, NOW.factor, np.float32)
    return jax.jit(lambda x: (x * factors).mean())(x)


def by_a_custom_rule(x):
    factor = NOW.factor
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, cotangent: (factor * cotangent,))
    return f(x)


LAYER = lux.WrappedFunction(times_factor)
ODE = NeuralODE(lux.NoOp(), (0, 1), known=lambda u, t: np.log(NOW.factor) * u - u)


def constant_rate(u, p, t):
    return jnp.full(1, NOW.factor)[0] * p


def rate_with_a_custom_rule(u, p, t):
    return by_a_custom_rule(p)


# Each has the slope NOW.factor.
LOSSES = {
    "global": times_factor,
    "array": lambda x: (np.full(3, NOW.factor, np.float32) * x).mean(),
    "callback": by_callback,
    "new jit": by_a_new_jit,
    "custom rule": by_a_custom_rule,
    "apply": lambda x: lux.apply(LAYER, x, {}, {})[0],
    "predict": lambda x: lux.predict(LAYER, jnp.full(3, x), {}, {}, batch_size=2).mean(),
    "remat": lambda x: lux.Remat(LAYER)(x, {}, {})[0],
    "solve": lambda x: solve(constant_rate, 0.0, (0, 1), x, solver="tsit5").u[0],
    "rule in solve": lambda x: solve(rate_with_a_custom_rule, 0.0, (0, 1), x, solver="tsit5").u[0],
    "known": lambda x: ODE(x[None], {}, {})[0][0],
}


def slope_by_fit(loss):
    run = lux.TrainState.create(None, 1.0, {}, optax.sgd(1.0))
    return 1 - lux.fit(run, lambda model, params, state, batch: (loss(params), state, {}), (), steps=1)[0].params


def slope_by_minimize(loss):
    return 1 - lux.minimize(loss, 1.0, optax.sgd(1.0), maxiters=1).params


@pytest.mark.parametrize(
    ("slope", "name"),
    [(slope_by_fit, name) for name in LOSSES] + [(slope_by_minimize, name) for name in ("global", "array", "apply")],
)
def test_a_change_in_what_the_loss_reads_is_seen(slope, name, monkeypatch):
    for factor in 1.0, 3.0:
        monkeypatch.setattr(NOW, "factor", factor)
        assert_close(slope(LOSSES[name]), factor, 1e-4)


@pytest.mark.parametrize("place", ["model", "loss", "data", "optimizer", "partial"])
def test_a_change_in_any_part_of_the_training_is_seen(place, monkeypatch):
    def weighted(setting, model, params, state, batch):
        return setting.factor * model(batch[0], params, state)[0].sum(), state, {}

    def draw(key, step):
        return jnp.full((1, 1), NOW.factor if place == "data" else 1.0), 0.0

    model = lux.Chain(lux.Dense(1, 1, use_bias=False), times_factor if place == "model" else lux.identity)
    objective = lux.Loss(lambda y, _: times_factor(y) if place == "loss" else y)
    objective = functools.partial(weighted, NOW) if place == "partial" else objective
    optimizer = optax.sgd(lambda _: NOW.factor if place == "optimizer" else 1.0)
    run = lux.TrainState.create(
        model, {"layer_1": {"weight": [[0.0]]}, "layer_2": {}}, lux.setup(0, model)[1], optimizer
    )
    for factor in 1.0, 3.0:
        monkeypatch.setattr(NOW, "factor", factor)
        metrics = {"factor": lambda y, _: NOW.factor}
        trained, history = lux.fit(run, objective, draw, steps=1, validation=draw, metrics=metrics)
        assert_close(trained.params["layer_1"]["weight"][0, 0], -factor)
        assert_close(history.validation["loss"][0], -factor if place == "optimizer" else -(factor**2))
        assert history.validation["factor"][0] == factor


@pytest.mark.parametrize(
    ("make", "x", "y"),
    [
        (spiral_classifier, normal(8, 3, 2), normal(8)),
        (small_deeponet, (normal(8, 32), normal(3, 1)), normal(8, 3)),
        (
            lambda: lux.Chain(lux.Conv(1, 2, (2,)), lux.BatchNorm(2), lux.Dropout(0.1), lux.MaxPool((2,))),
            normal(8, 3, 1),
            0,
        ),
        (lambda: lux.Remat(lux.MultiHeadAttention(2, 1, causal=True)), normal(8, 3, 2), 0),
        (lambda: NeuralODE(lux.Dense(2, 2, lux.tanh), (0, 1), known=lambda u, t: -u), X, X),
    ],
)
def test_equal_code_that_is_built_again_compiles_nothing(make, x, y, compilations):
    def train(seed):
        weights = jnp.asarray(normal(3, seed=seed))

        def objective(model, params, state, batch):
            prediction, state = model(batch[0], params, state)
            return MSE(prediction, batch[1]) * (weights**2).sum(), state, {}

        run = start(make(), optax.chain(optax.clip_by_global_norm(1), optax.adam(optax.cosine_decay_schedule(0.1, 9))))
        return (
            lux.fit(run, objective, (x, y), steps=2, validation=(x, y))[1].loss[0] / (normal(3, seed=seed) ** 2).sum()
        )

    first = train(0)
    compilations.clear()
    assert_close(train(1), first)
    assert not compilations


def test_minimize_compiles_nothing_for_new_arrays_or_another_tolerance(compilations):
    for seed, tolerance in (0, 1e-5), (1, 1e-6):
        goal = normal(3, seed=seed)
        compilations.clear()
        result = lux.minimize(lambda p: MSE(p, goal), np.zeros(3), optax.lbfgs(), maxiters=9, tolerance=tolerance)  # noqa: B023
        assert_close(result.params, goal)
    assert not compilations


@pytest.mark.parametrize("place", ["objective", "model", "optimizer", "data", "solve", "minimize"])
def test_no_array_that_the_users_code_closes_over_is_kept(place):
    def one_fold():
        array = jnp.asarray(normal(5))

        def factor(here):
            return array.sum() if here == place else 1.0

        def objective(model, params, state, batch):
            y = model(batch, params, state)[0].sum()
            if place == "solve":
                y = solve(lambda u, p, t: -u * factor("solve"), y, (0, 1), solver="tsit5").u[0]
            return y * factor("objective"), state, {}

        def draw(key, step):
            return X * factor("data")

        model = lux.Chain(lux.Dense(2, 1), lambda x: x * factor("model"))
        run = start(model, optax.sgd(lambda _: factor("optimizer")))
        lux.fit(run, objective, draw, steps=1, validation=draw)
        lux.minimize(lambda p: p * factor("minimize"), 1.0, run.optimizer, maxiters=1)
        return weakref.ref(array)

    array = one_fold()
    gc.collect()
    assert array() is None


def test_a_sweep_keeps_a_bounded_number_of_executables():
    def executables_after(factors):
        for factor in factors:
            slope_by_fit(lambda x, factor=factor: factor * x)
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    full = executables_after(range(2, 3 + compiling.MAX_PROGRAMS))
    assert executables_after(range(100, 105)) <= full


FACTORS = [1.0, 1.0, 3.0, 1.0]


def annealing(monkeypatch):
    """Return a callback for every step that makes `NOW.factor` follow `FACTORS`."""
    return lambda run, history: monkeypatch.setattr(NOW, "factor", FACTORS[run.step % 4])


@pytest.mark.parametrize("name", LOSSES)
def test_a_value_that_a_callback_changes_is_used_from_then_on(name, monkeypatch):
    def objective(model, params, state, batch):
        return LOSSES[name](params), state, {"params": params}

    run = lux.TrainState.create(None, 1.0, {}, optax.sgd(1.0))
    _, history = lux.fit(run, objective, (), steps=5, evaluate_every=1, callbacks=annealing(monkeypatch))
    assert_close(-np.diff(history.aux["params"]), np.array(FACTORS), 1e-4)


@pytest.mark.parametrize(
    "place", ["model", "loss", "function", "constant function", "batch", "dict", "rows", "loader", "optimizer"]
)
def test_a_callback_may_change_a_value_in_any_part_of_the_training(place, monkeypatch):
    x, change = np.ones((1, 1)), annealing(monkeypatch)
    kinds = {
        "function": lambda key, step: (jnp.full((1, 1), NOW.factor + 0 * step), x),
        "constant function": lambda key, step: (NOW.factor * x, x),
        "dict": ({"x": x}, x),
        "rows": lux.DataLoader((x, x)),
        "loader": lux.DataLoader((np.ones((3, 1)), np.ones((3, 1))), 2),
    }
    data = kinds.get(place, (x, x))
    last = times_factor if place in ("model", "loader") else lux.identity
    model = lux.Chain(lux.Dense(1, 1, use_bias=False), last)
    if place == "dict":
        model = lux.Chain(layer_0=operator.itemgetter("x"), layer_1=model[0])
    objective = lux.Loss(lambda y, _: times_factor(y) if place == "loss" else y)
    optimizer = optax.sgd(lambda _: NOW.factor if place == "optimizer" else 1.0)
    params, state = jax.tree.map(jnp.zeros_like, lux.setup(0, model))

    def callback(run, history):
        change(run, history)
        x[:] = NOW.factor if place in ("batch", "rows") else 1
        kinds["dict"][0]["x"] = NOW.factor * np.ones((1, 1))

    run = lux.TrainState.create(model, params, state, optimizer)
    run, history = lux.fit(run, objective, data, steps=4, validation=data, evaluate_every=1, callbacks=callback)
    assert run.params["layer_1"]["weight"] == -sum(FACTORS)
    assert_close(history.validation["loss"], -np.cumsum(FACTORS) * (1 if place == "optimizer" else np.array(FACTORS)))


def test_an_equal_trace_is_not_compiled_again_and_only_a_users_callback_causes_a_trace(compilations, tmp_path):
    traces = []

    def objective(model, params, state, batch):
        traces.append(1)
        jax.debug.callback(lambda: None)
        return by_callback(MSE(model(batch[0], params, state)[0], batch[1])), state, {}

    def counts(steps, callback):
        traces.clear(), compilations.clear()
        run = start(lux.Dense(2, 1, lux.tanh), optax.adam(0.1))
        lux.fit(run, objective, (X, Y), steps=steps, validation=(X, Y), evaluate_every=1, callbacks=callback)
        return np.array([len(traces), len(compilations)])

    log = lux.CSVLog(tmp_path / "log.csv")
    counts(1, log)
    assert (counts(5, log) - counts(2, log)).tolist() == [0, 0]
    assert (counts(5, print) - counts(2, print)).tolist() == [2 * 3, 0]  # once for training, once for validation


def test_a_search_does_not_take_a_new_lambda_for_a_change():
    assert lux.minimize(by_callback, 1.0, optax.sgd(1.0), maxiters=3, callback=lambda *_: None).params == -2


def test_built_in_parts_are_not_traced_again(monkeypatch):
    monkeypatch.setattr(user_code.Watch, "__init__", lambda *_: pytest.fail("it was traced"))
    run = start(small_deeponet(), optax.chain(optax.clip(1), optax.adamw(optax.cosine_decay_schedule(0.1, 9))))
    data = (normal(8, 32), normal(3, 1)), normal(8, 3)
    assert lux.fit(run, MSE, data, steps=2, evaluate_every=1, callbacks=lambda *_: None)[0].step == 2


@pytest.mark.parametrize("place", ["loss", "optimizer", "residual"])
def test_a_search_refuses_a_value_that_its_callback_changes(place, monkeypatch):
    def callback(params, loss):
        seen.append(params)
        monkeypatch.setattr(NOW, "factor", 2.0 if len(seen) == 2 else 1.0)

    seen = []
    loss = times_factor if place == "loss" else lux.identity
    search = functools.partial(
        lux.minimize, loss, 1.0, optax.sgd(lambda _: NOW.factor if place == "optimizer" else 1.0)
    )
    if place == "residual":
        search = functools.partial(lux.least_squares, [(lambda p, x: times_factor(jnp.exp(p) * x), np.ones(1))], 0.0)
    with pytest.raises(lux.ArgumentError, match="after the callback a value") as caught:
        search(maxiters=5, callback=callback)
    assert (len(seen), caught.value.params) == (2, seen[-1])


@pytest.mark.filterwarnings("error")
def test_a_new_python_callback_in_the_objective_is_not_taken_for_a_change():
    seen = []

    def objective(model, params, state, batch):
        jax.debug.callback(lambda value: seen.append(float(value)), params)
        return params, state, {}

    lux.fit(lux.TrainState.create(None, 1.0, {}, optax.sgd(1.0)), objective, (), steps=2, callbacks=lambda *_: None)
    jax.effects_barrier()
    assert seen == [1, 0]


def test_a_metric_and_validation_data_that_call_luxpy_see_a_change_too(monkeypatch, compilations):
    def draw(key, step):
        return lux.predict(LAYER, jnp.ones(1), {}, {}), 0.0

    metrics = {"squared": lambda y, _: lux.predict(LAYER, y, {}, {})[0]}
    for factor in 1.0, 3.0, 3.0:
        monkeypatch.setattr(NOW, "factor", factor)
        compilations.clear()
        _, history = lux.fit(start(lux.NoOp(), optax.sgd(1)), MSE, draw, steps=1, validation=draw, metrics=metrics)
        assert history.validation["squared"][0] == factor**2
    assert not compilations
