"""`least_squares` against closed forms, SciPy and `jax.jacobian`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

import luxpy as lux
from luxpy.data.placement import Placement
from luxpy.optimize.least_squares import differentiation, jacobian, system
from luxpy.optimize.least_squares.bounds import Bounds
from luxpy.optimize.least_squares.problem import Problem
from luxpy.optimize.least_squares.terms import read_terms
from tests.helpers import assert_close, assert_identical, normal

pytestmark = pytest.mark.usefixtures("x64")


def linear(params, batch):
    return batch[0] @ params - batch[1]


def decay(params, batch):
    return params["start"] * jnp.exp(-params["rate"] * batch[0]) - batch[1]


T = np.linspace(0, 1, 20)
DECAY, GUESS = [(decay, (T, 3 * np.exp(-2 * T) + 0.05 * np.sin(40 * T)))], {"start": 1.0, "rate": 0.0}


@settings(max_examples=6)
@given(seed=st.integers(0, 99), shape=st.sampled_from([(30, 4), (30, 20), (6, 20)]))
def test_a_linear_problem_gets_the_solution_of_least_norm(seed, shape):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=shape), random.normal(size=shape[0])
    result, want = lux.least_squares([(linear, (a, b))], np.zeros(shape[1]), maxiters=40), np.linalg.lstsq(a, b)[0]
    assert_close(result.params, want, 1e-6)
    assert result.loss == pytest.approx(np.mean((a @ want - b) ** 2))


def test_it_agrees_with_scipy_and_stalls_at_the_minimum():
    def residuals(p):
        return decay({"start": p[0], "rate": p[1]}, DECAY[0][1])

    want = scipy.optimize.least_squares(residuals, [1, 0], jax.jacobian(residuals), ftol=1e-15, xtol=1e-15).x
    result = lux.least_squares(DECAY, GUESS, maxiters=100)
    assert_close([result.params["start"], result.params["rate"]], list(want), 1e-7)
    assert result.stop_reason == "stalled"


def test_the_loss_is_the_sum_of_the_terms_mean_squares():
    terms = {"few": (lambda p, x: p - x, np.zeros(2)), "many": (lambda p, x: p - x, np.ones((50, 3)))}
    first, result = (lux.least_squares(terms, 3.0, maxiters=count) for count in (0, 30))
    assert (first.loss, first.grad_norm, first.iterations) == pytest.approx((9 + 4, 6 + 4, 0))
    assert (float(result.params), result.loss) == pytest.approx((0.5, 0.5))


def test_it_follows_rosenbrocks_valley():
    def valley(p, _):
        return jnp.stack([100 * (p[1] - p[0] ** 2), 1 - p[0]])[None]

    assert_close(lux.least_squares([(valley, [0.0])], [-1.2, 1.0], maxiters=40).params, np.ones(2), 1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_params_in_any_units_are_found(dtype):
    a, want = np.stack([1e6 * np.ones(20), 1e-6 * T], axis=1).astype(dtype), np.array([2e-6, 3e6], dtype)
    result = lux.least_squares([(linear, (a, a @ want))], np.zeros(2, dtype), maxiters=60)
    assert result.params.dtype == dtype
    np.testing.assert_allclose(result.params, want, rtol=1e-4)


def test_complex_params_and_residuals():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(9, 3, 2)) @ [1, 1j], random.normal(size=(9, 2)) @ [1, 1j]
    result, want = lux.least_squares([(linear, (a, b))], np.zeros(3, complex), maxiters=30), np.linalg.lstsq(a, b)[0]
    assert_close(result.params, want, 1e-6)
    assert result.loss == pytest.approx(np.mean(abs(a @ want - b) ** 2))


MODEL = lux.MLP((2, 5, 2), lux.tanh)


def outputs(params, x):
    return MODEL(x, params, lux.setup(0, MODEL)[1])[0]


def with_a_while_loop(params, x):
    return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, outputs(params, c[1])), (0, x))[1]


@pytest.mark.parametrize("samples", [7, 23], ids=["in residuals", "in params"])
@pytest.mark.parametrize(
    "residual",
    [
        outputs,
        lambda params, x: outputs(params, x) - outputs(params, x).mean(axis=0),
        lambda params, x: outputs(params, x) * jnp.arange(len(x))[:, None],
        with_a_while_loop,
    ],
    ids=["apart", "mixed", "by position", "forward only"],
)
@pytest.mark.parametrize("way", ["kept", "in pieces", "on a device"])
def test_the_step_is_that_of_the_whole_jacobian(residual, samples, way, monkeypatch):
    monkeypatch.setattr(differentiation, "PIECE_ENTRIES", 200)
    if way != "kept":
        monkeypatch.setattr(jacobian, "ENTRIES_KEPT", 100)
        monkeypatch.setattr(system, "ENTRIES_KEPT", 100)
    if way == "on a device":
        monkeypatch.setattr(Placement, "is_one_cpu", lambda _: False)
    x, params = normal(samples, 2).astype(float), lux.setup(0, MODEL, dtype=jnp.float64)[0]
    problem = Problem(read_terms([(residual, x), (outputs, x[:3])]), params)
    vector, weights = problem.packing.start, np.array([2.0, 0.5])
    scales = np.linspace(1, 2, len(vector))

    def stacked(vector):
        parts = residual(problem.packing.unpack(vector), x), outputs(problem.packing.unpack(vector), x[:3])
        return jnp.concatenate([part.ravel() * np.sqrt(w / part.size) for part, w in zip(parts, weights, strict=True)])

    whole = np.asarray(jax.jit(jax.jacfwd(stacked))(vector)) * scales
    step = np.linalg.solve(whole.T @ whole + 0.01 * np.eye(len(vector)), -whole.T @ jax.jit(stacked)(vector))
    drawn = problem.draw(jax.random.key(0), vector)
    linearised = jacobian.Jacobian(drawn, drawn.at(vector))
    trial = next(system.System(linearised, weights, scales, 3.0, Bounds(None, problem.packing)).trials(0.01))
    assert len(linearised.pieces) > 2
    assert_close(trial.point.vector, vector + scales * step, 1e-10)
    assert_close(weights @ linearised.column_squares * scales**2, np.square(whole).sum(axis=0), 1e-12)


def test_a_pinn_finds_a_constant_and_the_solution():
    model, x = lux.MLP((1, 10, 1), lux.tanh), np.linspace(0, 1, 40)[:, None]
    net, state = lux.setup(0, model, dtype=jnp.float64)

    def equation(params, x):
        (u, u_xx), _ = lux.derivatives(model, x, params["net"], state, [(), (0, 0)])
        return u_xx + params["k"] ** 2 * u

    def measured(params, batch):
        return model(batch[0], params["net"], state)[0] - batch[1]

    terms = [(equation, x), (measured, (x[::8], np.sin(2 * x[::8])))]
    params = lux.least_squares(terms, {"net": net, "k": 1.0}, maxiters=150).params
    assert abs(abs(params["k"]) - 2) < 1e-5
    assert_close(model(x, params["net"], state)[0], np.sin(2 * x), 1e-6)


def test_it_fits_the_parameters_of_an_ode():
    def misfit(params, batch):
        times, measured = batch
        solution = lux.diffeq.solve(
            lambda u, p, t: -p["rate"] * u, params["start"], (0, 1), params, saveat=times, solver="tsit5"
        )
        return solution.u - measured

    params = lux.least_squares([(misfit, (T, 3 * np.exp(-2 * T)))], GUESS, maxiters=30).params
    assert_close(params, {"start": np.float64(3), "rate": np.float64(2)}, 1e-3)


def test_shared_arrays_and_a_param_vector():
    def misfit(params, batch):
        return params["a"] * batch["x"][:, None] * batch["basis"] - batch["y"]

    data = {"x": T, "basis": lux.Shared(np.ones(18)), "y": T[:, None] * np.arange(18)}
    result = lux.least_squares([(misfit, data)], lux.ParamVector({"a": np.zeros(18)}), maxiters=20)
    assert_close(result.params["a"], np.arange(18.0), 1e-8)


def drawn(seed, calls):
    def data(key, params):
        calls.append(params)
        x = jax.random.normal(key, (2, 8))
        return x, x.sum(axis=1)

    return lux.least_squares([(linear, data)], np.zeros(8), maxiters=22, seed=seed)


def test_a_data_function_is_drawn_again_and_the_loss_is_that_of_new_samples():
    calls = []
    result = drawn(0, calls)
    assert len(calls) >= 6
    assert_identical(calls[-1], result.params)
    assert result.loss > 1e-6  # on the samples that it has fitted, the loss is near zero
    assert_identical(drawn(0, []).params, result.params)
    assert (drawn(1, []).params != result.params).any()


def test_the_tolerance_and_the_callback_stop_it():
    result = lux.least_squares(DECAY, GUESS, maxiters=100, tolerance=1e-3)
    assert (result.stop_reason, result.grad_norm < 1e-3) == ("tolerance", True)
    losses = []
    result = lux.least_squares(
        DECAY, GUESS, maxiters=9, callback=lambda _, loss: losses.append(loss) or len(losses) > 2
    )
    assert (result.stop_reason, result.iterations, result.loss) == ("callback", 3, losses[-1])
    assert losses == sorted(losses, reverse=True)


def test_a_trial_step_may_give_nan():
    result = lux.least_squares([(lambda p, x: jnp.log(p) - x, [-8.0])], 1.0, maxiters=60)
    assert float(result.params) == pytest.approx(np.exp(-8))


def test_an_interruption_keeps_the_params():
    def interrupt(params, loss):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        lux.least_squares(DECAY, GUESS, maxiters=9, callback=interrupt)
    assert_identical(caught.value.params, lux.least_squares(DECAY, GUESS, maxiters=1).params)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"good": (lambda p, x: p - x, T), "bad": (lambda p, x: p - x, [np.nan])}, r"residuals from `terms\['bad'\]`"),
        ([(lambda p, x: jnp.sqrt(p) - x, T)], "derivatives"),
    ],
)
def test_what_is_not_finite_is_named(terms, message):
    with pytest.raises(lux.DivergenceError, match=f"^least_squares expects finite {message}") as caught:
        lux.least_squares(terms, 0.0, maxiters=5)
    assert pickle.loads(pickle.dumps(caught.value)).params == 0


def test_a_problem_that_is_too_large_is_refused_with_its_size():
    with pytest.raises(lux.ShapeError, match=r"50,000 params and 20,000 residuals.* 3 GB\. Use a smaller"):
        lux.least_squares([(lambda p, x: p.sum() - x, np.zeros(20_000))], np.zeros(50_000), maxiters=1)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([], "one or more terms"),
        ((lambda p, x: p - x, T), "a pair"),
        ([(lambda p, x: jnp.mean((p - x) ** 2), T)], "neither squared nor averaged"),
        ([(lambda p, x: (p - x, {}), T)], "Drop the state"),
        ([(lambda p, x: p * x[:, None] - x, T)], "pairs each sample with all others"),
        ([(lambda p, x: p - x[0], (T, T[:3]))], "lux.Shared"),
        ([lambda p, x: p - x], "a function of the params alone"),
        ([(lambda p, x: p - x, lux.DataLoader(T, 5))], "arrays as the data"),
    ],
)
def test_bad_terms(terms, message):
    with pytest.raises(lux.LuxError, match=f"^least_squares expects .*{message}"):
        lux.least_squares(terms, 1.0, maxiters=1)
