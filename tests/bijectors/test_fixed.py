import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import luxpy as lux
from luxpy import bijectors as bj
from luxpy.bijectors import with_logabsdet_jacobian
from luxpy.testing import check_bijector, check_layer
from tests.helpers import assert_close, normal

X = np.abs(normal(4, 3)) + 0.1
FORMULAS = [
    (bj.Identity(), lambda x: x),
    (bj.Exp(), np.exp),
    (bj.Log(), np.log),
    (bj.Softplus(), lambda x: np.log1p(np.exp(x))),
    (bj.Tanh(), np.tanh),
    (bj.Sigmoid(), special.expit),
    (bj.Sigmoid([-1, 0, 1], 3), lambda x: [-1, 0, 1] + special.expit(x) * [4, 3, 2]),
    (bj.Affine(1, -2), lambda x: 1 - 2 * x),
    (bj.Affine([1, 2, 3], [0.5, -2, 3]), lambda x: x * [0.5, -2, 3] + [1, 2, 3]),
    (bj.Permute([2, 0, 1]), lambda x: x[:, [2, 0, 1]]),
]


@pytest.mark.parametrize(("b", "formula"), FORMULAS, ids=[repr(b) for b, _ in FORMULAS])
def test_values_log_determinants_and_inverses(b, formula):
    assert_close(lux.apply(b, X, {}, {})[0], formula(X))
    check_bijector(b, X if b == bj.Log() else X * [1, -1, 1])


def test_they_keep_the_layer_contract_in_both_directions():
    row = bj.Log(), bj.Softplus(), bj.Affine(-1, [1, 2, -1]), bj.Tanh(), bj.Permute([2, 0, 1]), bj.Exp()
    b = bj.Compose(*row, bj.Identity(), bj.Sigmoid(-1, 2))
    check_layer(b, X)
    check_layer(bj.Flow(b, 3), with_logabsdet_jacobian(b, X)[0])


@pytest.mark.parametrize(
    ("b", "log_slope", "derivative"),
    [
        (bj.Tanh(), lambda x: np.log(4) + stats.logistic.logpdf(2 * x), lambda x: -2 * np.tanh(x)),
        (bj.Sigmoid(), stats.logistic.logpdf, lambda x: -np.tanh(x / 2)),
        (bj.Softplus(), special.log_expit, lambda x: special.expit(-x)),
    ],
)
def test_log_determinants_are_stable_in_the_tails(b, log_slope, derivative):
    x = np.array([[-1e4], [-50], [0], [50], [1e4]])
    logdet, grad = jax.jit(jax.vmap(jax.value_and_grad(lambda x: with_logabsdet_jacobian(b, x)[1])))(x)
    assert_close((logdet, grad), (log_slope(x[:, 0]), derivative(x)))


@pytest.mark.parametrize(
    ("b", "x"), [(bj.Softplus(), [-50, 50, 1e4]), (bj.Sigmoid(), [-50]), (bj.Sigmoid(-1, 0), [50])]
)
def test_round_trips_in_the_tails(b, x):
    back, logdet = jax.jit(with_logabsdet_jacobian)(bj.Compose(b, bj.Inverse(b)), np.array(x, np.float32))
    assert_close((back, logdet), (np.array(x), 0))


def test_sigmoid_stays_within_its_bounds():
    low, high = np.float32([0.1, -0.7, -3.3]), np.float32([0.7, 0.1, 0.001])
    y, _ = with_logabsdet_jacobian(bj.Sigmoid(low, high), [[-50.0] * 3, [50.0] * 3])
    np.testing.assert_array_equal(y, [low, high])


@given(st.permutations(range(4)))
def test_any_permutation_is_undone(order):
    y, logdet = with_logabsdet_jacobian(bj.Permute(order), np.arange(4))
    assert (y.tolist(), logdet) == (order, 0)
    assert with_logabsdet_jacobian(bj.Inverse(bj.Permute(order)), y)[0].tolist() == [0, 1, 2, 3]


def test_equal_spellings_are_equal():
    assert bj.Affine(np.array([1, 2]), jnp.array(2)) == bj.Affine((1.0, 2.0), [2.0])
    assert bj.Permute(np.array([1, 0])) == bj.Permute([1, 0])
    assert repr(bj.Sigmoid(0, 1)) == "Sigmoid()"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bj.Affine(1, 0), "Affine expects a nonzero `scale`"),
        (lambda: bj.Affine(1, [1, 0]), "nonzero `scale`"),
        (lambda: bj.Affine(np.nan, 1), "`shift` to be a number"),
        (lambda: bj.Affine([1, 2], [1, 2, 3]), r"the same length, but got \[2, 3\]"),
        (lambda: bj.Affine(0, np.eye(2)), r"shape \(2, 2\)"),
        (lambda: jax.grad(lambda s: bj.Affine(0, s))(1.0), "traced"),
        (lambda: bj.Sigmoid(1, 1), "`low` below `high`"),
        (lambda: bj.Sigmoid([0, 2], 1), "`low` below `high`"),
        (lambda: bj.Sigmoid(0, np.inf), "`high` to be a number"),
        (lambda: bj.Permute([1, 2]), "Indices start at 0"),
        (lambda: bj.Permute([0, 0]), "index once"),
        (lambda: bj.Permute([]), "index once"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(lux.ArgumentError, match=message):
        make()


@pytest.mark.parametrize("b", [bj.Affine(0, [1, 2]), bj.Sigmoid([0, 0]), bj.Permute([1, 0])])
@pytest.mark.parametrize("features", [1, 3])
def test_settings_that_do_not_fit_the_input(b, features):
    for direction in (b, bj.Inverse(b)):
        with pytest.raises(lux.ShapeError, match="expects 2 features"):
            with_logabsdet_jacobian(direction, np.ones((4, features)))
