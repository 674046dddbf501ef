import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import luxpy as lux
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_lbfgs_finds_the_minimum_of_rosenbrocks_function():
    result = lux.minimize(rosenbrock, [-1.2, 1.0, 0.5], optax.lbfgs(), maxiters=200, tolerance=1e-9)
    assert_close(result.params, np.ones(3), 1e-8)
    assert result.stop_reason == "tolerance"
    assert result.iterations < 100
    assert_close(result.grad_norm, np.linalg.norm(scipy.optimize.rosen_der(np.asarray(result.params))), 1e-12)


def test_it_equals_a_loop_and_reports_the_last_params():
    result = lux.minimize(lambda p: p**2, 1.0, optax.sgd(0.1), maxiters=30)
    assert_close((result.params, result.loss, result.grad_norm), (0.8**30, 0.8**60, 2 * 0.8**30), 1e-12)
    assert (result.iterations, result.stop_reason) == (30, "maxiters")


def test_the_callback_sees_each_update_and_can_stop():
    seen = []

    def callback(params, loss):
        seen.append((float(params), loss))
        return loss < 0.3

    result = lux.minimize(lambda p: p**2, 1.0, optax.sgd(0.1), maxiters=30, callback=callback)
    assert_close(seen, [(0.8**k, 0.64**k) for k in (1, 2, 3)], 1e-12)
    assert (result.iterations, result.stop_reason) == (3, "callback")


def test_it_says_when_a_line_search_is_stuck():
    result = lux.minimize(lambda p: jnp.sum((p - 1) ** 2), jnp.zeros(2), optax.lbfgs(), maxiters=1000)
    assert result.stop_reason == "stalled"
    assert_close(result.params, np.ones(2), 1e-12)


def test_a_start_at_the_minimum_makes_no_update():
    result = lux.minimize(lambda p: p**2, 0.0, optax.sgd(0.1), maxiters=5, tolerance=1e-8)
    assert (result.iterations, result.stop_reason) == (0, "tolerance")


def barrier(p):
    return 30 * p["value"] - jnp.log(p["value"])  # L-BFGS first tries 0.5 - 1, where this is NaN


@pytest.mark.parametrize(
    "search",
    [optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one"), optax.scale_by_backtracking_linesearch(30)],
)
def test_a_trial_step_that_gives_nan_is_backed_off_from(search):
    optimizer = optax.lbfgs(linesearch=search)
    assert_close(lux.minimize(barrier, {"value": 0.5}, optimizer, maxiters=50).params["value"], 1 / 30, 1e-7)
    run = lux.TrainState.create(None, {"value": 0.5}, {}, optimizer)
    run, _ = lux.fit(run, lambda model, params, state, batch: (barrier(params), state, {}), (), steps=50)
    assert_close(run.params["value"], 1 / 30, 1e-7)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()])
def test_complex_least_squares(optimizer):
    a, b = normal(5, 2) + 1j * normal(5, 2, seed=1), normal(5, seed=2) + 1j
    result = lux.minimize(lambda z: jnp.sum(jnp.abs(a @ z - b) ** 2), np.zeros(2, complex), optimizer, maxiters=500)
    assert_close(result.params, np.linalg.lstsq(a, b)[0], 1e-6)


@pytest.mark.parametrize(
    ("loss", "step", "params"),
    [(jnp.log, 2, 0.5 - 0.5 / 0.5), (lambda p: jnp.sqrt(jnp.abs(p)) * 0 + p, 2, 0.0), (lambda p: p * jnp.nan, 0, 1.0)],
)
def test_divergence_gives_the_params_from_before_the_bad_step(loss, step, params):
    with pytest.raises(lux.DivergenceError, match=f"step {step}") as caught:
        lux.minimize(loss, 1.0, optax.sgd(0.5), maxiters=9)
    assert (caught.value.step, caught.value.params) == (step, params)


def test_a_param_vector_goes_to_scipy_and_to_hessian():
    model = lux.Dense(3, 1, use_bias=False)
    params, state = lux.setup(0, model, dtype=jnp.float64)
    vector, x, y = lux.ParamVector(params), normal(9, 3, dtype=float), normal(9, 1, seed=1, dtype=float)

    def loss(data):
        return lux.MSELoss()(model(x, vector.with_data(data), state)[0], y)

    found = scipy.optimize.minimize(jax.jit(jax.value_and_grad(loss)), vector.data, jac=True, tol=1e-10)
    assert_close(vector.with_data(found.x)["weight"], np.linalg.lstsq(x, y)[0], 1e-7)
    assert_close(jax.hessian(loss)(vector.data), 2 * x.T @ x / 9, 1e-12)


@pytest.mark.parametrize(("dtype", "slope"), [("float16", 1e-4), ("float32", 1e-25)])
def test_a_small_gradient_is_not_taken_for_zero(dtype, slope):
    result = lux.minimize(lambda x: slope * x.sum(), jnp.zeros(4, dtype), optax.sgd(1), maxiters=1, tolerance=slope)
    assert result.stop_reason == "maxiters"
    assert result.grad_norm / slope == pytest.approx(2, rel=1e-2)


@pytest.mark.parametrize(
    ("loss", "params", "norm"),
    [
        (lambda x: 1e38 * x.sum(), np.zeros(4), 2e38),
        (lambda x: jnp.sqrt(x).sum(), np.zeros(4), np.inf),
        (lambda x: 1.0, {}, 0),
    ],
)
def test_the_norm_of_a_huge_an_infinite_and_an_empty_gradient(loss, params, norm):
    assert lux.minimize(loss, params, optax.sgd(1), maxiters=0).grad_norm == pytest.approx(norm, rel=1e-5)


def test_jaxs_checks_for_nan_and_infinity_find_nothing_in_a_healthy_search():
    with jax.debug_nans(True), jax.debug_infs(True):
        assert_close(lux.minimize(lambda p: p**2, 1.0, optax.sgd(0.1), maxiters=3).params, 0.8**3, 1e-12)


def test_params_may_lie_on_a_mesh_with_explicit_axes():
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("a",)), jax.P("a"))
    result = lux.minimize(lambda p: (p**2).sum(), jax.device_put(np.ones(2), sharding), optax.sgd(0.1), maxiters=3)
    assert_close(result.params, np.full(2, 0.8**3), 1e-12)


def test_a_list_of_callbacks_is_refused():
    with pytest.raises(lux.StructureError, match="minimize expects a function for `callback`"):
        lux.minimize(jnp.square, 1.0, optax.sgd(0.1), maxiters=1, callback=[print])


def test_a_callback_object_that_is_falsy_sees_every_update():
    class Recorder:
        calls = 0

        def __call__(self, params, loss):
            self.calls += 1

        def __bool__(self):
            return False

    recorder = Recorder()
    lux.minimize(jnp.square, 1.0, optax.sgd(0.1), maxiters=20, callback=recorder)
    assert recorder.calls == 20
