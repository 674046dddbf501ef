"""`intermediates`, against calling the layers one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import assert_close, normal, small_deeponet

X, MLP = normal(5, 2), lux.MLP((2, 2, 2), lux.tanh)


def first_layer(params, x=X):
    return np.tanh(x @ params["layer_1"]["weight"] + params["layer_1"]["bias"][..., None, :])


class OwnRemat(lux.Wrapper):
    layer: lux.Layer

    def __call__(self, x, params, state):
        return jax.checkpoint(jax.jit(lambda: self.layer(x, params, state)))()


class Twice(lux.Wrapper):
    layer: lux.Layer

    def __call__(self, x, params, state):
        return self.layer(self.layer(x, params, state)[0], params, state)


class Slope(lux.Wrapper):
    layer: lux.Layer

    def __call__(self, x, params, state):
        return jax.grad(lambda x: self.layer(x, params, state)[0].sum())(x), state


class Curvature(lux.Wrapper):
    layer: lux.Layer

    def __call__(self, x, params, state):
        (curvature,), state = lux.derivatives(self.layer, x, params, state, [(0, 0)])
        return curvature, state


@pytest.mark.parametrize(
    "model", [MLP, lux.Remat(MLP), OwnRemat(MLP), Slope(MLP), Curvature(MLP), lux.debug(MLP), lux.Ensemble(MLP, 3)]
)
def test_it_sees_the_layers_within_any_transform(model):
    params, state = lux.setup(0, model)
    outputs = lux.intermediates(model, X.tolist(), params, state)
    assert list(outputs) == ["", "layer_1", "layer_2"]
    assert_close(outputs["layer_1"], first_layer(params))
    assert_close(outputs[""], model(X, params, state)[0])


def test_it_works_under_jit_and_grad():
    params, state = lux.setup(0, MLP)
    grads = jax.jit(jax.grad(lambda params: lux.intermediates(lux.Remat(MLP), X, params, state)["layer_1"].sum()))(
        params
    )
    assert_close(grads["layer_1"]["bias"], (1 - first_layer(params) ** 2).sum(axis=0))


def test_one_layer_in_two_places_has_two_paths_and_one_called_twice_has_a_list():
    square = lux.WrappedFunction(jnp.square)
    model = lux.Chain(square, square)
    outputs = lux.intermediates(model, X, *lux.setup(0, model))
    assert_close((outputs["layer_1"], outputs["layer_2"]), (X**2, X**4))
    outputs = lux.intermediates(Twice(model), X, *lux.setup(0, model))
    assert_close(outputs["layer_1"], [X**2, X**8])


def test_what_runs_in_a_loop_is_left_out_whole():
    model = lux.Chain(lux.Recurrence(lux.GRUCell(2, 2), return_sequence=True), lux.RepeatedLayer(MLP, 4))
    x, trees = lux.Padded(normal(2, 3, 2), [3, 1]), lux.setup(0, model)
    outputs = lux.intermediates(model, x, *trees)
    assert list(outputs) == ["", "layer_1", "layer_2"]
    assert_close(outputs["layer_2"], model(x, *trees)[0])


def test_a_deeponet_shows_the_trunk_that_it_would_fold():
    model, u, y = small_deeponet(trunk_end=None), normal(2, 32), normal(2, 50, 1)
    params, state = lux.setup(0, model)
    outputs = lux.intermediates(model, (u, y), params, state)
    assert_close(outputs["trunk"], model.trunk(y, params["trunk"], state["trunk"])[0])


def test_a_neural_ode_is_solved_as_usual_then_and_afterwards():
    model = lux.diffeq.NeuralODE(MLP, (0.0, 1.0), dt=0.5)
    trees = lux.setup(0, model)
    outputs = lux.intermediates(model, X, *trees)
    assert list(outputs) == [""]
    assert_close(outputs[""], model(X, *trees)[0])


def test_an_error_names_the_layer():
    with pytest.raises(lux.ShapeError, match=r"layer_1 = Dense.* expects 2 features"):
        lux.intermediates(MLP, normal(5, 3), *lux.setup(0, MLP))
