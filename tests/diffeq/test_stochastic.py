import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.diffeq import NeuralSDE
from luxpy.testing import check_layer
from tests.helpers import assert_close, normal

SCALE = lux.Dense(1, 1, use_bias=False)


def test_the_contract():
    check_layer(NeuralSDE(lux.Dense(2, 2, lux.tanh), lux.Dense(2, 2), (0, 1), 0.25), normal(3, 2))


def test_ornstein_uhlenbeck_moments_hold_between_the_steps_too():
    times = np.array([0, 0.005, 0.005, 0.5, 1])
    model = NeuralSDE(lambda u: -u, lambda u: jnp.full_like(u, 0.5), (2, 3), 0.01, saveat=2 + times)
    params, state = lux.setup(0, model)
    paths, new_state = model(np.ones((20_000, 2), int), params, state)
    np.testing.assert_allclose(paths.mean(axis=(0, 2)), np.exp(-times), rtol=0.02)
    np.testing.assert_allclose(paths.var(axis=(0, 2)), 0.125 * (1 - np.exp(-2 * times)), rtol=0.04)
    assert abs(np.corrcoef(paths[:, -1].T)[0, 1]) < 0.03, "each feature has its own noise"
    assert not (jax.random.key_data(new_state["key"]) == jax.random.key_data(state["key"])).all()


def test_the_mean_of_geometric_brownian_motion_is_itos_and_so_is_its_gradient():
    model = NeuralSDE(SCALE, SCALE, (0, 1), 0.01)
    params = {"drift": {"weight": jnp.full((1, 1), 0.3)}, "diffusion": {"weight": jnp.full((1, 1), 0.5)}}
    state = lux.setup(0, model)[1]
    mean, gradient = jax.jit(jax.value_and_grad(lambda p: model(jnp.ones((50_000, 1)), p, state)[0].mean()))(params)
    assert_close((mean, gradient["drift"]["weight"][0, 0]), (np.exp(0.3), np.exp(0.3)), 0.01)
    assert abs(gradient["diffusion"]["weight"]) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tspan": (1, 0)}, "runs forwards"),
        ({"dt": 0}, "`dt` to be a number"),
        ({"dt": 1e-9}, "Pass a longer `dt`"),
        ({"saveat": [0.5, 2]}, "within `tspan`"),
        ({"diffusion": lux.Dense(1, 2)}, "`diffusion` to give the state's shape"),
        ({"drift": lux.Dropout(0.5)}, "changes its state"),
    ],
)
def test_bad_input(options, message):
    def run():
        model = NeuralSDE(**{"drift": SCALE, "diffusion": SCALE, "tspan": (0, 1), "dt": 0.1} | options)
        model(normal(3, 1), *lux.setup(0, model))

    with pytest.raises(lux.LuxError, match=f"(?s)^NeuralSDE.*{message}"):
        run()
