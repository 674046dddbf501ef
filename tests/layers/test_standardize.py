import jax
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import assert_close, normal


def run(model, x):
    return np.asarray(lux.predict(model, x, *lux.setup(0, model)))


@pytest.mark.parametrize("model", [lux.Standardize([1, 2], 3), lux.Standardize(1, 2, inverse=True)])
def test_it_keeps_the_contract(model):
    lux.testing.check_layer(model, normal(3, 2))


@pytest.mark.parametrize(("shape", "axes"), [((), (0, 1, 2)), (3, (0, 1)), ((4, 3), 0)])
def test_data_come_out_standard_and_the_inverse_brings_them_back(shape, axes):
    x = 5 + normal(20, 4, 3) * np.float32([1, 10, 100])
    z = run(lux.Standardize.from_data(x, shape), x)
    assert_close(z, (x - x.mean(axes)) / x.std(axes))
    assert_close(run(lux.Standardize.from_data(x, shape, inverse=True), z), x, 1e-4)


@pytest.mark.filterwarnings("ignore:.*no larger than the rounding error")
def test_constant_features_are_only_shifted_and_tiny_ones_are_scaled():
    noise = normal(1000)
    almost = np.where(noise > 0, np.float32(0.1), np.nextafter(np.float32(0.1), np.float32(1)))
    x = np.stack([0 * noise, 0 * noise + 0.1, almost, 1e-20 * noise], axis=1)
    for data in (x, x.astype(float)[:, [0, 1, 1, 3]]):
        _, state = lux.setup(0, lux.Standardize.from_data(data, 4))
        np.testing.assert_allclose(state["std"], [1, 1, 1, 1e-20 * noise.std()], rtol=1e-5)
    assert_close(run(lux.Standardize.from_data([[1, 7], [3, 7]], 2), [[3, 9]]), np.array([[1, 2]]))


def test_the_statistics_in_use_are_those_of_the_state():
    model = lux.Chain(lux.Standardize([1, 2], [2, 4]))
    params, state = lux.setup(0, model)
    assert lux.parameter_count(model) == 0
    assert_close(state, {"layer_1": {"mean": np.array([1, 2]), "std": np.array([2, 4])}})
    state["layer_1"]["mean"] = np.zeros(2)
    assert_close(lux.predict(model, [[2.0, 2.0]], params, state), np.array([[1, 0.5]]))


def test_layers_are_equal_only_for_equal_statistics():
    assert lux.Standardize([1, 2], 3) == lux.Standardize(np.float32([1, 2]), (3.0, 3.0))
    assert lux.Standardize([1, 2], 3) != lux.Standardize([1, 2], 4)
    assert repr(lux.Standardize(0.5, 2, inverse=True)) == "Standardize(0.5, 2, inverse=True)"


def test_padding_stays_zero():
    model = lux.Standardize(1, 2)
    y, _ = model(lux.Padded([[[3.0], [np.nan]]], [1]), *lux.setup(0, model))
    assert_close(y.values, np.array([[[1], [0]]]))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: lux.Standardize(0, [1, 0]), r"`std` above 0, but got 0.0 at \[1\]"),
        (lambda: lux.Standardize([0, 0], [1, 1, 1]), "of one shape"),
        (lambda: lux.Standardize.from_data([[1, np.inf]], 2), "finite `data`"),
        (lambda: lux.Standardize.from_data(normal(5, 3), 2), r"last axes are \(2,\)"),
        (lambda: lux.Standardize.from_data(normal(3), 3), "one or more samples"),
        (lambda: lux.Standardize.from_data(normal(0, 3), 3), "one or more samples"),
        (lambda: jax.jit(lambda x: lux.Standardize.from_data(x, ()))(normal(3)), "outside jit"),
        (lambda: run(lux.Standardize([0, 0], 1), normal(3, 1)), r"last axes are \(2,\)"),
    ],
)
def test_bad_input_is_refused(make, text):
    with pytest.raises(lux.LuxError, match=text):
        make()


def test_an_offset_that_the_dtype_cannot_resolve_is_refused():
    x = 1.7e9 + np.linspace(0, 60, 50)[:, None]
    model = lux.Standardize.from_data(x, 1)
    with pytest.raises(lux.DTypeError, match="statistics that float32 can resolve"):
        lux.setup(0, model)
    with jax.enable_x64():
        assert np.std(lux.predict(model, x, *lux.setup(0, model, dtype=np.float64))) == pytest.approx(1)


@pytest.mark.filterwarnings("error")
def test_a_sensor_that_is_zero_up_to_rounding_warns():
    u = np.random.default_rng(0).normal(size=(50, 1)) * np.sin(np.pi * np.linspace(0, 1, 5))
    with pytest.warns(UserWarning, match=r"feature at \[4\].*shape=\(\)"):
        lux.Standardize.from_data(u, 5)
    lux.Standardize.from_data(u, ())
    lux.Standardize.from_data(u[:, :4] * [1, 1e9, 1, 1e-4], 4)
