import jax
import numpy as np
import pytest

import luxpy as lux
from luxpy.testing import check_layer
from tests.helpers import assert_identical, normal

X = normal(2, 4, 3)


def run(layer, x):
    return layer(x, {}, {})[0]


@pytest.mark.parametrize(
    ("layer", "x", "want"),
    [
        (lux.Flatten(), X, X.reshape(2, 12)),
        (lux.Flatten(), X[:1, 0], X[:1, 0]),
        (lux.Reshape((2, -1, 2)), X, X.reshape(2, 2, 3, 2)),
        (lux.Reshape(12), X, X.reshape(2, 12)),
        (lux.Reshape(()), X[:, :1, 0], X[:, 0, 0]),
        (lux.Reshape((1,)), X[:, 0, 0], X[:, :1, 0]),
        (lux.Select(0, 1), X, X[1]),
        (lux.Select(1, -1), X, X[:, -1]),
        (lux.Select(-1, np.int64(-3)), X, X[..., 0]),
        (lux.ReverseSequence(), X, X[:, ::-1]),
        (lux.ReverseSequence(), [[1, 2, 3]], np.array([[3, 2, 1]], np.int32)),
    ],
)
def test_it_is_numpys(layer, x, want):
    assert_identical(run(layer, x), want)


@pytest.mark.parametrize(
    "layer", [lux.Flatten(), lux.Reshape((-1, 2)), lux.Select(1, 2), lux.ReverseSequence()], ids=repr
)
def test_contract(layer):
    check_layer(layer, X)


@pytest.mark.parametrize("index", [4, -5])
def test_an_index_out_of_range_raises_under_jit_too(index):
    with pytest.raises(IndexError, match=f"from -4 to 3 on axis 1 .* but got {index}"):
        jax.jit(run)(lux.Select(1, index), X)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lux.Reshape((-1, -1)), "at most one -1"),
        (lambda: lux.Reshape((0, 2)), "positive sizes"),
        (lambda: lux.Select(1, 0.5), "an integer for `index`"),
        (lambda: run(lux.Reshape((2, 12)), X), "24 entries per sample, but got 12.*leave it out of `shape`"),
        (lambda: run(lux.Reshape((5, -1)), X), "a multiple of 5 entries"),
        (lambda: run(lux.Select(3, 0), X), "an axis 3"),
        (lambda: run(lux.Select(-4, 0), X), "an axis -4"),
        (lambda: run(lux.Flatten(), np.ones(3)), r"x\[None\]"),
        (lambda: run(lux.Flatten(), X[:0]), "batch axis is empty"),
        (lambda: run(lux.Flatten(), (X, {})), "unpack it"),
        (lambda: run(lux.ReverseSequence(), X[:, :0]), "time axis is empty"),
        (lambda: run(lux.ReverseSequence(), lux.Padded(X, [4, 2])), "cannot tell padding from data"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(lux.LuxError, match=message):
        make()
