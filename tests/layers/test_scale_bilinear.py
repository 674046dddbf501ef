import jax
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import assert_close, normal


@pytest.mark.parametrize(
    ("layer", "x"),
    [(lux.Scale((3, 1), lux.tanh), normal(2, 3, 4)), (lux.Bilinear(3, 4, 2, lux.tanh), (normal(2, 3), normal(2, 4)))],
    ids=["Scale", "Bilinear"],
)
def test_contract(layer, x):
    lux.testing.check_layer(layer, x)


@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (1, 3, 4)])
def test_scale_broadcasts(shape):
    layer, x = lux.Scale(shape, lux.relu), normal(2, 3, 4)
    params = {"weight": normal(*shape, seed=1), "bias": normal(*shape, seed=2)}
    assert_close(layer(x, params, {})[0], np.maximum(x * params["weight"] + params["bias"], 0))


def test_scale_starts_as_the_identity():
    layer = lux.Scale(3)
    assert layer == lux.Scale([np.int64(3)], "identity")
    assert_close(layer([1, 2, 3], *lux.setup(0, layer))[0], np.array([1.0, 2, 3]))
    small = lux.Scale(3, use_bias=False, init_weight=jax.nn.initializers.constant(0.5))
    assert_close(lux.setup(0, small)[0], {"weight": np.full(3, 0.5)})


@pytest.mark.parametrize("leading", [(), (2, 5)])
def test_bilinear_equals_loops(leading):
    layer, a, b = lux.Bilinear(3, 4, 2), normal(*leading, 3), normal(*leading, 4, seed=1)
    params, state = lux.setup(0, layer)
    weight, want = np.asarray(params["weight"]), np.zeros((*leading, 2))
    for *at, k in np.ndindex(want.shape):
        want[*at, k] = a[*at] @ weight[:, :, k] @ b[*at]
    assert_close(layer((a, b), params, state)[0], want + np.asarray(params["bias"]))


def test_bilinear_of_one_integer_array_does_not_overflow():
    layer = lux.Bilinear(1, 1, 2, use_bias=False)
    y, _ = layer(np.array([200], np.uint8), {"weight": np.ones((1, 1, 2), np.float32)}, {})
    assert y.tolist() == [40000, 40000]


def test_bilinear_starts_uniform():
    for leaf in lux.setup(0, lux.Bilinear(4, 2, 2000))[0].values():
        assert 0.49 < np.abs(leaf).max() <= 0.5
        assert np.std(leaf) == pytest.approx(0.5 / 3**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("layer", "x", "error", "message"),
    [
        (lux.Scale(3), normal(3, 1), lux.ShapeError, "3 features on the last axis.*moveaxis"),
        (lux.Scale((3, 1)), normal(4), lux.ShapeError, r"trailing axes that fit \(3, 1\)"),
        (lux.Bilinear(3, 4, 2), normal(2, 3), lux.StructureError, r"2 inputs, \(a, b\)"),
        (lux.Bilinear(3, 4, 2), (normal(2, 4), normal(2, 3)), lux.ShapeError, "3 features of a"),
        (lux.Bilinear(3, 4, 2), (normal(2, 1, 3), normal(2, 4)), lux.ShapeError, "same leading axes"),
        (lux.Bilinear(3, 3, 2), (normal(2, 3), {}), lux.StructureError, "unpack"),
    ],
)
def test_bad_inputs(layer, x, error, message):
    with pytest.raises(error, match=f"^{type(layer).__name__}.*{message}"):
        layer(x, *lux.setup(0, layer))


@pytest.mark.parametrize("make", [lambda: lux.Scale((3, 0)), lambda: lux.Bilinear(3, -1, 2), lambda: lux.Scale(3, "x")])
def test_bad_settings(make):
    with pytest.raises(lux.ArgumentError):
        make()
