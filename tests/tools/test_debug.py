import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.testing import check_layer
from tests.helpers import assert_close, assert_identical, normal
from tests.layers.small_layers import Counter, Pair

X = normal(2, 3)
DENSE = lux.Dense(3, 3)


def root_of_zero(x):
    return jnp.sqrt(x - x)


def log_of_negative(x):
    return jnp.log(-1 - x * x)


def fault(call):
    with pytest.raises(lux.DivergenceError) as caught:
        call()
    return caught.value.path, str(caught.value)


def forward(model, x=X):
    return lux.debug(model)(x, *lux.setup(0, model))


def backward(model, x=X, loss=jnp.sum):
    params, state = lux.setup(0, model)
    return jax.grad(lambda params: loss(lux.debug(model)(x, params, state)[0]))(params)


@pytest.mark.filterwarnings("ignore:lux.debug cannot check")
def test_contract():
    check_layer(lux.debug(lux.Chain(lux.Dense(3, 2, lux.tanh), Counter())), X)


def test_a_sound_model_is_unchanged():
    model = Pair(DENSE, Counter())
    params, state = lux.setup(0, model)
    assert_identical(lux.setup(0, lux.debug(model)), (params, state))
    assert_close(forward(model), model(X, params, state))
    assert_close(backward(model), jax.grad(lambda params: model(X, params, state)[0].sum())(params))


def test_names_the_first_layer_in_order_of_computation():
    @lux.compact(a=log_of_negative, z=lux.Remat(lux.Chain(DENSE, log_of_negative)))
    def block(m, x):
        return m.a(m.z(x))

    path, message = fault(lambda: forward(Pair(DENSE, block)))
    assert path == "second.z.layer_2"
    assert message.startswith("second.z.layer_2 = WrappedFunction(log_of_negative) expects")
    assert "made it" in message


def test_blames_a_container_for_its_own_arithmetic():
    block = lux.compact(a=DENSE)(lambda m, x: m.a(x) / 0)
    assert fault(lambda: forward(lux.Chain(DENSE, block, DENSE)))[0] == "layer_2"


def test_tells_bad_input_and_bad_params():
    model = lux.Chain(DENSE, DENSE)
    path, message = fault(lambda: forward(model, np.full((2, 3), np.nan)))
    assert (path, "given nan in `input`" in message) == ("layer_1", True)
    params, state = lux.setup(0, model)
    params["layer_2"]["bias"] = np.array([0, np.inf, 0], np.float32)
    for model_, *trees in [(model, params, state), lux.freeze(model, params, state)]:
        path, message = fault(lambda: lux.debug(model_)(X, *trees))  # noqa: B023
        assert (path, "given inf in `params.bias` (1 of 3" in message) == ("layer_2", True)


def test_a_model_may_cope_with_missing_data():
    y, _ = forward(lux.Chain(jnp.nan_to_num, DENSE), np.full((2, 3), np.nan))
    assert np.isfinite(y).all()


@pytest.mark.parametrize("wrap", [lambda layer: layer, lux.Remat])
def test_finds_a_gradient(wrap):
    model = wrap(lux.Chain(DENSE, root_of_zero, DENSE))
    forward(model)
    path, message = fault(lambda: backward(model))
    assert (path, "gradient of `input`" in message, "made it" in message) == ("layer_2", True, True)


def test_blames_the_loss_for_its_gradient():
    path, message = fault(lambda: backward(lux.Chain(DENSE, DENSE), loss=lambda y: root_of_zero(y).sum()))
    assert (path, "check the loss" in message) == ("layer_2", True)


def test_forward_mode_and_vmap():
    model = lux.Chain(DENSE, root_of_zero, DENSE)
    net = lux.Stateful(lux.debug(model), *lux.setup(0, model))
    assert fault(lambda: jax.jacfwd(net)(X[0]))[0] == "layer_2"
    assert fault(lambda: jax.vmap(lambda x: forward(lux.Chain(DENSE, log_of_negative), x))(X))[0] == "layer_2"


def test_sees_inside_a_scan():
    model = lux.BidirectionalRNN(lux.RNNCell(3, 3))
    params, state = lux.setup(0, model)
    params["backward"]["bias_hh"] *= np.nan
    path, message = fault(lambda: lux.debug(model)(normal(2, 2, 3), params, state))
    assert (path, "RNNCell" in message, "`params.bias_hh`" in message) == ("backward", True, True)
    growing = lux.RepeatedLayer(lux.Chain(lux.NoOp(), jnp.exp), 9)
    assert fault(lambda: forward(growing))[0] == "layer_2"


def test_masked_steps_do_not_count():
    values = normal(2, 2, 3)
    values[0, 1] = np.nan
    model = lux.Chain(lux.NoOp(), lux.Recurrence(lux.RNNCell(3, 3)))
    grads = backward(model, lux.Padded(values, [1, 2]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))
    assert fault(lambda: forward(model, lux.Padded(values, [2, 2])))[0] == "layer_1"


def test_compiled_code_says_that_it_is_not_checked():
    model = lux.debug(lux.Chain(DENSE, log_of_negative))
    trees = lux.setup(0, model)
    with pytest.warns(UserWarning, match="jax.disable_jit"):
        lux.apply(model, X, *trees)
    with jax.disable_jit():
        assert fault(lambda: lux.apply(model, X, *trees))[0] == "layer_2"
