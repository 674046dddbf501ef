import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.testing import check_layer
from tests.helpers import assert_close, assert_identical, normal
from tests.layers.small_layers import gradient

X = normal(2, 4, 3)


def over_time(model, x, params, state):
    state, y = jax.lax.scan(lambda state, x: model(x, params, state)[::-1], state, jnp.swapaxes(x, 0, 1))
    return jnp.swapaxes(y, 0, 1), state


def test_contract():
    check_layer(lux.StatefulRecurrentCell(lux.LSTMCell(3, 2, train_state=True), 2), X[:, 0])


def test_steps_equal_a_recurrence_from_a_trained_carry():
    cell = lux.LSTMCell(3, 2, train_state=True, train_memory=True)
    model, whole = lux.StatefulRecurrentCell(cell, 2), lux.Recurrence(cell, return_sequence=True)
    params, state = lux.setup(0, model)
    params |= {"hidden_state": jnp.array([0.5, -1.0]), "memory": jnp.array([2.0, 0.3])}
    want = lux.apply(whole, X, params, {})[0]
    assert_close(over_time(model, X, params, state)[0], want)
    assert_close(gradient(lambda *args: over_time(model, *args), X, params, state), gradient(whole, X, params, {}))

    frozen, params, cell_state = lux.freeze(cell, params, {})
    assert_close(over_time(lux.StatefulRecurrentCell(frozen, 2), X, params, state | cell_state)[0], want)


def test_reset_reaches_every_cell():
    model = lux.Chain(*(lux.StatefulRecurrentCell(lux.Remat(lux.GRUCell(3, 3)), 2) for _ in range(2)))
    params, first = lux.setup(0, model)
    _, state = lux.apply(model, np.full((2, 3), np.nan), params, first)
    assert_identical(jax.jit(lux.reset_carry)(state), first)
    assert state["layer_2"]["carry_started"]


class Peak(lux.Layer):
    in_features: int

    def initial_carry(self, x, params):
        return {"peak": jnp.full_like(x, -jnp.inf)}

    def __call__(self, x, params, state):
        peak = jnp.maximum(x[0], x[1]["peak"])
        return (peak, {"peak": peak}), state


def test_a_users_cell():
    model = lux.StatefulRecurrentCell(Peak(3), 2)
    assert_close(over_time(model, X, *lux.setup(0, model))[0], np.maximum.accumulate(X, axis=1))


def test_mistakes():
    model = lux.Chain(rnn=lux.StatefulRecurrentCell(lux.GRUCell(3, 2), 2))
    params, state = lux.setup(0, model)
    with pytest.raises(lux.ShapeError, match=r"rnn = .*\(2, features\), but got \(1, 3\).*batch_size=1"):
        model(X[:1, 0], params, state)
    with pytest.raises(lux.ShapeError, match="use Recurrence"):
        model(X, params, state)
    with pytest.raises(lux.ShapeError, match=r"`state\.carry\.0` to have shape \(2, 2\), but got \(1, 2\)"):
        model(X[:, 0], params, lux.setup(0, lux.Chain(rnn=lux.StatefulRecurrentCell(lux.GRUCell(3, 2), 1)))[1])
    with pytest.raises(lux.StructureError, match="holds no carry"):
        lux.reset_carry(params)
    with pytest.raises(lux.StructureError, match="expects a recurrent cell"):
        lux.StatefulRecurrentCell(lux.Dense(3, 2), 2)
    with pytest.raises(lux.ArgumentError, match="at least 1"):
        lux.StatefulRecurrentCell(lux.GRUCell(3, 2), 0)


class Leaky(lux.Layer):
    def initial_carry(self, x, params):
        return (jnp.ones_like(x),)

    def __call__(self, x, params, state):
        x, (h,) = x
        h = h + 1e-3 * (x - h)
        return (h, (h,)), state


@pytest.mark.filterwarnings("error")
def test_a_carry_does_not_stall_in_half_precision():
    x = jnp.zeros((1, 1000, 1), jnp.bfloat16)
    y, _ = lux.Recurrence(Leaky())(x, {}, {})
    assert (y.dtype, float(y[0, 0])) == (jnp.bfloat16, pytest.approx(0.999**1000, rel=4e-3))

    model = lux.StatefulRecurrentCell(Leaky(), 1)
    params, state = lux.setup(0, model, dtype=jnp.bfloat16)
    _, ys = jax.lax.scan(lambda state, x: model(x, params, state)[::-1], state, x.swapaxes(0, 1))
    assert_identical(ys[-1], y)
    with pytest.raises(lux.DTypeError, match=r"lux\.f32\(state\)"):
        model(x[:, 0], params, lux.bf16(state))


def test_a_recurrence_starts_from_the_carry_of_the_one_before_it_only_if_asked():
    layer = lux.Recurrence(lux.GRUCell(3, 3), return_sequence=True, return_carry=True)
    x = normal(1, 5, 3)
    firsts = layer, lux.Chain(layer, lux.NoOp()), lux.Remat(layer), lux.MixedPrecision(layer, jnp.bfloat16)
    for model in [lux.Chain(first, lux.Chain(layer)) for first in firsts]:
        with pytest.raises(lux.StructureError, match="show each step the future"):
            model(x, *lux.setup(0, model))
    asked = lux.Chain(layer, lambda pair: (pair[0], pair[1]), layer)
    params, state = lux.setup(0, asked)
    first, _ = layer(x, params["layer_1"], {})
    assert_close(asked(x, params, state)[0], layer(first, params["layer_3"], {})[0])
