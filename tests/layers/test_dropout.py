import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import assert_close, assert_identical, normal

LAYERS = [lux.Dropout(0.3), lux.AlphaDropout(0.3), lux.VariationalHiddenDropout(0.3, (None, 20))]
renew = lux.VariationalHiddenDropout.renew


def run(layer, x):
    return np.asarray(layer(x, *lux.setup(0, layer))[0])


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_contract(layer):
    lux.testing.check_layer(layer, normal(3, 20))


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_the_state_decides_the_mask(layer):
    x, (params, state) = jnp.ones((5, 20)), lux.setup(0, layer)
    first, new = layer(x, params, state)
    assert_identical(layer(x, params, state)[0], first)
    if isinstance(layer, lux.VariationalHiddenDropout):
        assert new["mask_key"] is state["mask_key"]
        new = renew(new)
    assert not np.array_equal(layer(x, params, new)[0], first)


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_siblings_draw_different_masks(layer):
    first, second = run(lux.Parallel(None, layer, layer), jnp.ones((5, 20)))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("layer", [*LAYERS, lux.Dropout(0), lux.AlphaDropout(0)], ids=repr)
def test_test_mode_and_rate_zero_change_nothing(layer):
    x, (params, state) = jnp.asarray(normal(5, 20)), lux.setup(0, layer)
    y, new = layer(x, params, lux.testmode(state) if layer.rate else state)
    assert y is x
    assert jax.tree.leaves(new)[0] is jax.tree.leaves(state)[0]


@pytest.mark.parametrize("layer", [lux.Dropout(0.2), lux.VariationalHiddenDropout(0.2, 40000)], ids=repr)
def test_rate_and_scale(layer):
    y = run(layer, np.ones(40000, int))
    assert np.unique(y).tolist() == [0, 1.25]
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.008)  # four deviations


def test_masks_do_not_depend_on_x64():
    layer, x = lux.Dropout(0.5), normal(50)
    narrow = run(layer, x)
    with jax.enable_x64():
        assert_identical(run(layer, x), narrow)


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_alpha_dropout_keeps_mean_and_variance(rate):
    y = run(lux.AlphaDropout(rate), normal(100_000))
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=0.03)
    assert np.unique(y, return_counts=True)[1].max() / y.size == pytest.approx(rate, abs=0.007)


@pytest.mark.parametrize(
    ("layer", "shared"),
    [
        (lux.Dropout(0.5, shared_axes=(0, -1)), [True, False, True]),
        (lux.Dropout(0.5, shared_axes=1), [False, True, False]),
        (lux.VariationalHiddenDropout(0.5, 16), [True, True, False]),
        (lux.VariationalHiddenDropout(0.5, (None, 1, 16)), [False, True, False]),
    ],
)
def test_shared_axes(layer, shared):
    y = run(layer, jnp.ones((16, 16, 16)))
    assert [not np.ptp(y, axis).any() for axis in range(3)] == shared


def test_equal_spellings():
    assert lux.Dropout(0, shared_axes=[2, 1]) == lux.Dropout(np.float32(0), shared_axes=(1, 2))
    assert lux.VariationalHiddenDropout(0.5, 4) == lux.VariationalHiddenDropout(0.5, [np.int64(4)])


def test_dropout_maps_a_padded():
    layer, x = lux.Dropout(0.5), normal(2, 3, 8)
    padded = lux.Padded(np.where(np.arange(3)[:, None] < 2, x, np.nan), [2, 1])
    y, _ = layer(padded, *lux.setup(0, layer))
    assert_close((y.values, y.mask), (run(layer, x) * np.asarray(padded.mask)[..., None], padded.mask))


class DroppingCell(lux.Layer):
    drop: lux.Layer

    def initial_carry(self, x, params):
        return (jnp.zeros_like(x),)

    def __call__(self, x, params, state):
        y, drop = self.drop(x[0], params["drop"], state["drop"])
        return (y, (y,)), {"drop": drop}


def test_a_cell_keeps_one_mask_for_a_sequence_and_has_another_for_the_next():
    cell = DroppingCell(lux.VariationalHiddenDropout(0.5, (None, 32)))
    model = lux.Chain(lux.Recurrence(cell, return_sequence=True), lux.BatchNorm(32, momentum=0))
    params, state = lux.setup(0, model)

    @jax.jit
    def step(state):
        return model(jnp.ones((4, 6, 32)), params, state)

    first, new = step(state)
    second, _ = step(new)
    assert not np.ptp(first, axis=1).any()
    assert not np.array_equal(first[0], first[1])
    assert not np.array_equal(first, second)
    assert_identical(new["layer_2"], state["layer_2"])


@pytest.mark.parametrize("rate", [-0.1, 1, 50, float("nan"), "0.5", True])
@pytest.mark.parametrize("make", [lux.Dropout, lux.AlphaDropout, lambda rate: lux.VariationalHiddenDropout(rate, 3)])
def test_bad_rates(make, rate):
    with pytest.raises(lux.ArgumentError, match=r"Dropout expects `rate` to be a number in \[0, 1\)"):
        make(rate)


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (lux.Dropout(0.5, shared_axes=2), normal(2, 3), "shared axes"),
        (lux.Dropout(0.5), (normal(2, 3), {}), "unpack"),
        (lux.VariationalHiddenDropout(0.5, (4, 3)), normal(1, 3), "trailing axes"),
        (lux.VariationalHiddenDropout(0.5, (None, 3)), normal(3), "trailing axes"),
    ],
)
def test_bad_inputs_are_refused_in_both_modes(layer, x, message):
    params, state = lux.setup(0, layer)
    for mode in (state, lux.testmode(state)):
        with pytest.raises(lux.LuxError, match=message):
            layer(x, params, mode)


def test_renew_refuses_a_model():
    with pytest.raises(lux.StructureError, match="expects a state"):
        renew(LAYERS[2])
