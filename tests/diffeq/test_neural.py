import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import luxpy as lux
from luxpy.diffeq import NeuralODE
from luxpy.testing import check_layer
from tests.helpers import assert_close, normal

LINEAR = lux.Dense(2, 2, use_bias=False)
WEIGHT = np.array([[-0.1, 1.0], [-2.0, -0.3]], np.float32)


def flow(u0, times, weight=WEIGHT):
    times = np.broadcast_to(times, (len(u0), np.shape(times)[-1]))
    return np.array([[u @ scipy.linalg.expm(t * weight) for t in row] for u, row in zip(u0, times, strict=True)])


class Friction(lux.Layer):
    def init_params(self, key, dtype):
        return {"rate": jnp.ones((), dtype)}

    def __call__(self, x, params, state):
        u, t = x
        return -params["rate"] * t * u, state


class Counter(lux.Layer):
    def init_state(self, key, dtype):
        return {"mode": lux.Mode(), "calls": jnp.zeros(())}

    def __call__(self, x, params, state):
        return x, state | {"calls": state["calls"] + 1} if state["mode"].training else state


def test_the_contract():
    # Forward mode needs sensealg="forward", and derivatives have their own tests, which compile far less.
    check_layer(NeuralODE(lux.Dense(2, 2, lux.tanh), (0, 1)), normal(3, 2), skip=["derivatives", "scan", "vector"])


def test_shared_irregular_times_and_a_known_function():
    times, u0 = np.array([0.1, 0.15, 0.9, 2.0]), normal(3, 2)
    model = NeuralODE(LINEAR, (0, 2), known=lambda u, t: -t * u, saveat=times)
    params, state = lux.setup(0, model)
    assert params.keys() == {"weight"}
    y, new_state = model(u0, lux.ParamVector({"weight": WEIGHT}), state)
    assert new_state is state
    assert_close(y, flow(u0, times) * np.exp(-(times**2) / 2)[:, None])


def test_each_sample_with_its_own_times():
    times, u0 = np.sort(np.random.default_rng(0).uniform(0, 2, (4, 5))), normal(4, 2)
    y = lux.predict(NeuralODE(LINEAR, (0, 2)), (u0, times), {"weight": WEIGHT}, {}, batch_size=3)
    assert_close(y, flow(u0, times))


@pytest.mark.filterwarnings("error:predict computes the whole input")
@pytest.mark.parametrize("own_times", [False, True])
def test_each_sample_with_its_own_args_and_padded_times(own_times):
    def known(u, t, args):
        return args["rate"] * (t >= 1) * u

    model = NeuralODE(LINEAR, (0, 2), known=known, tstops=[1])
    u0, rates, times = normal(3, 2), np.array([-1, 0, 0.5]), np.array([0.5, 1.5, 2])
    want = flow(u0, times) * np.exp(rates[:, None] * np.maximum(times - 1, 0))[..., None]
    mask = np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0]], bool)
    given = lux.Padded(np.where(mask, times, np.nan), mask=mask) if own_times else times
    y = lux.predict(model, (u0, given, {"rate": rates}), {"weight": WEIGHT}, {}, batch_size=2)
    if own_times:
        assert (y.mask == mask).all()
        y, want = y.values, want * mask[..., None]
    assert_close(y, want)


@pytest.mark.parametrize(("solver", "times"), [("kvaerno5", [1.0, 2]), ("tsit5", [[1.0, 2], [0, 0.5], [1, 1]])])
def test_a_field_that_couples_the_rows_is_solved_as_one_system(solver, times):
    u0 = np.array([[1.0], [0], [0]])
    y, _ = NeuralODE(lambda u: u.mean(axis=0) - u, (0, 2), solver=solver)((u0, np.array(times)), {}, {})
    assert_close(y[..., 0], 1 / 3 + (u0 - 1 / 3) * np.exp(-np.array(times)), 1e-4)


def test_a_field_that_reads_a_samples_position_is_solved_as_one_system():
    model = NeuralODE(lambda u: -u * jnp.arange(len(u))[:, None], (0, 1))
    times = np.array([[1.0], [0.5], [0.75]])
    y, _ = lux.apply(model, (jnp.ones((3, 1)), times), {}, {})
    assert_close(y[:, 0], np.exp(-np.arange(3)[:, None] * times), 1e-4)


def test_one_hard_sample_is_not_lost_in_a_large_batch():
    u0 = np.zeros((4096, 2), np.float32)
    u0[0] = 1
    y, _ = NeuralODE(LINEAR, (0, 5), rtol=1e-4, atol=1e-4)(u0, {"weight": WEIGHT}, {})
    assert_close(y[0], flow(u0[:1], [5])[0, 0], 2e-4)


def test_gradients_in_a_chain_with_a_known_layer():
    model = lux.Chain(lux.Dense(3, 2), NeuralODE(LINEAR, (0, 1), known=Friction()), lux.Dense(2, 1))
    (params, state), x = lux.setup(0, model), normal(4, 3)
    assert params["layer_2"].keys() == {"model", "known"}

    def exact(params):
        first, ode, last = (params[f"layer_{i}"] for i in (1, 2, 3))
        u = (x @ first["weight"] + first["bias"]) @ jax.scipy.linalg.expm(ode["model"]["weight"])
        return (u * jnp.exp(-ode["known"]["rate"] / 2) @ last["weight"] + last["bias"]).sum()

    got = jax.jit(jax.grad(lambda params: model(x, params, state)[0].sum()))(params)
    with jax.default_matmul_precision("highest"):
        assert_close(got, jax.jit(jax.grad(exact))(params), 1e-4)


@pytest.mark.parametrize(
    ("options", "x", "shape"),
    [
        ({"saveat": 0.5}, normal(2), (3, 2)),
        ({}, normal(4, 5, 2), (4, 5, 2)),
        ({}, (normal(4, 2), [0.5, 0.7, 1]), (4, 3, 2)),
        ({"solver": "kvaerno5"}, normal(4, 2), (4, 2)),
    ],
)
def test_shapes(options, x, shape):
    assert jax.eval_shape(NeuralODE(LINEAR, (0, 1), **options), x, {"weight": WEIGHT}, {})[0].shape == shape


def test_equal_spellings_are_equal():
    assert NeuralODE(LINEAR, [0, 1], saveat=0.5, sensealg=None) == NeuralODE(
        LINEAR, np.array([0.0, 1.0]), saveat=jnp.array([0, 0.5, 1])
    )


def test_a_layer_that_changes_its_state_is_refused_by_name():
    model = NeuralODE(lux.Chain(LINEAR, Counter()), (0, 1))
    params, state = lux.setup(0, model)
    with pytest.raises(lux.StructureError, match=r"layer_2 = Counter\(\) changes its state"):
        model(normal(3, 2), params, state)
    assert jax.eval_shape(model, normal(3, 2), params, lux.testmode(state))[0].shape == (3, 2)


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"saveat": [0.5, 2]}, None, "within `tspan`"),
        ({"solver": "rk4"}, None, "one of auto"),
        ({"known": 2.0}, None, "a function or a layer"),
        ({"model": lux.Dense(2, 1)}, normal(3, 2), r"`model` to give the state's shape, \(3, 2\), but got \(3, 1\)"),
        ({"known": lambda u, t: u[0]}, normal(3, 2), "`known` to give the state's shape"),
        ({}, (normal(2, 2), [[0, 1], [1, 0]]), r"be ordered in the direction of `tspan`, but got 0.0 at \[1, 1\]"),
        ({}, (normal(3, 2), [[0, 1], [0, 1]]), "one row of times for each sample"),
        ({}, (normal(3, 2), 0.5), "an array of times"),
        ({"tstops": [2]}, None, "`tstops` to lie within"),
        ({"dt": 0.1, "rtol": 1e-3}, None, "either `dt` or `rtol`"),
        ({}, (normal(3, 2), None, normal(3)), "to pass `args` to"),
        ({"known": lambda u, t, args: u}, (normal(3, 2), None, normal(2)), "the batch size, 3, on axis 0"),
        ({}, (normal(3, 2), lux.Padded(np.zeros((3, 2, 1)), [1, 1, 1])), r"padded times of shape \(batch, time\)"),
    ],
)
def test_bad_input(options, x, message):
    def run():
        model = NeuralODE(**{"model": LINEAR, "tspan": (0, 1)} | options)
        model(x, *lux.setup(0, model))

    with pytest.raises(lux.LuxError, match=f"(?s)^NeuralODE.*{message}"):
        run()


def test_a_field_that_reads_a_rows_position_for_a_while_is_solved_as_one_system():
    def known(u, t):
        return jnp.zeros_like(u).at[0].add(1.0 * (t < 0.25))

    model = NeuralODE(LINEAR, (0, 1), known=known, solver="kvaerno5", tstops=[0.25])
    y, _ = model(np.ones((3, 2)), {"weight": np.zeros((2, 2), np.float32)}, {})
    assert_close(y, np.array([[1.25, 1.25], [1, 1], [1, 1]]), 1e-4)


@pytest.mark.parametrize("solver", ["tsit5", "kvaerno5"])
def test_features_show_the_model_the_time_and_each_samples_input(solver):
    grid, inputs = np.linspace(0, 2, 21), normal(3, 21)

    def features(u, t, signal):
        return jnp.stack([u[0], t, jnp.interp(t, grid, signal)])

    model = NeuralODE(lux.Dense(3, 1, use_bias=False), (0, 2), features=features, solver=solver)
    params = {"weight": np.float32([[0], [1], [2]])}
    want = 2 + 2 * np.trapezoid(inputs, grid)[:, None]
    assert_close(lux.predict(model, (np.zeros((3, 1)), None, inputs), params, {}), want, 1e-4)
    if solver == "tsit5":
        assert_close(lux.predict(model, (np.zeros(1), None, inputs[0]), params, {}), want[0], 1e-4)


def test_features_get_none_without_args():
    model = NeuralODE(lambda x: x, (0, 2), features=lambda u, t, args: u * 0 + t * (args is None))
    assert_close(model(np.zeros((2, 1)), {}, {})[0], np.full((2, 1), 2.0))


@pytest.mark.parametrize("name", ["known", "features"])
def test_a_function_that_takes_the_time_first_is_refused(name):
    with pytest.raises(lux.ArgumentError, match="parameter `t` would receive `u`"):
        NeuralODE(LINEAR, (0, 1), **{name: lambda t, u, args=None: u})


def test_predict_refuses_a_time_past_the_span():
    model = lux.Chain(NeuralODE(lux.Dense(1, 1), (0, 1)), lux.tanh)
    with pytest.raises(lux.RangeError, match="to lie within `tspan`, but got 2"):
        lux.predict(model, (np.ones((3, 1)), np.array([0.5, 2.0])), *lux.setup(0, model))
