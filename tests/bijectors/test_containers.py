import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy import bijectors as bj
from luxpy.bijectors import with_logabsdet_jacobian
from luxpy.testing import check_bijector, check_layer
from tests.helpers import assert_close, assert_identical, normal

X = normal(4, 5)
STACKED = bj.Stacked([bj.Exp(), bj.Affine(1, -3), bj.Tanh()], [2, 1, 2])
COUPLING = bj.AffineCoupling([True, False], lux.Dense(1, 2, lux.tanh))


class Counting(bj.Bijector):
    def init_state(self, key, dtype):
        return {"calls": jnp.zeros((), jnp.int32)}

    def with_logabsdet_jacobian(self, x, params, state):
        return (x, jnp.zeros(x.shape[:-1], x.dtype)), {"calls": state["calls"] + 1}

    inverse_with_logabsdet_jacobian = with_logabsdet_jacobian


def test_compose_goes_first_to_last():
    y, logdet = with_logabsdet_jacobian(bj.Compose(bj.Affine(1, 2), bj.Exp()), X)
    assert_close((y, logdet), (np.exp(1 + 2 * X), (np.log(2) + 1 + 2 * X).sum(-1)))
    assert_close(with_logabsdet_jacobian(bj.Compose(), X), (X, np.zeros(4)))


def test_nested_containers():
    b = bj.Compose(bj.Stacked([bj.Inverse(COUPLING), bj.Sigmoid(), COUPLING], [2, 1, 2]), last=STACKED)
    check_bijector(b, X)
    check_layer(b, X)
    params, _ = lux.setup(0, b)
    assert list(params) == ["layer_1", "last"]
    assert params["layer_1"]["layer_1"]["conditioner"]["weight"].shape == (1, 2)
    assert_identical(lux.setup(0, bj.Inverse(b))[0], params)
    assert "layer_1.layer_3.conditioner" in lux.summary(b, X)


@pytest.mark.parametrize("method", ["with_logabsdet_jacobian", "inverse_with_logabsdet_jacobian"])
def test_state_is_threaded(method):
    b = bj.Compose(Counting(), bj.Stacked([bj.Inverse(Counting())], [5]))
    _, state = getattr(b, method)(X, *lux.setup(0, b))
    assert state == {"layer_1": {"calls": 1}, "layer_2": {"layer_1": {"calls": 1}}}


@pytest.mark.parametrize("derive", [jax.grad, jax.jacfwd])
def test_gradients_of_one_result_with_the_other_unused(derive):
    def gradient(b, index):
        return jax.jit(derive(lambda x: with_logabsdet_jacobian(b, x)[index].sum()))(X)

    ones = np.ones((4, 1))
    assert_close(gradient(STACKED, 1), np.hstack([ones, ones, 0 * ones, -2 * np.tanh(X[:, 3:])]))
    assert_close(gradient(STACKED, 0), np.hstack([np.exp(X[:, :2]), -3 * ones, np.cosh(X[:, 3:]) ** -2]))
    constant = bj.Stacked([bj.Identity(), bj.Affine(1, 2), bj.Permute([1, 0])], [1, 2, 2])
    assert_identical(gradient(constant, 1), np.zeros_like(X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bj.Compose(bj.Exp(), jnp.exp), "Compose expects a bijector for `layer_2`.*Elementwise"),
        (lambda: bj.Compose([bj.Exp()]), r"Compose\(\*bijectors\)"),
        (lambda: bj.Inverse(lux.Dense(2, 2)), r"but got Dense\(2, 2\)"),
        (lambda: bj.Stacked(bj.Exp(), [1]), "a list of one or more bijectors"),
        (lambda: bj.Stacked([bj.Exp], [1]), "Call it"),
        (lambda: bj.Stacked([bj.Exp()], [1, 2]), "one per bijector"),
        (lambda: bj.Stacked([bj.Exp()], [0]), "at least 1"),
        (lambda: with_logabsdet_jacobian(STACKED, np.ones(6)), r"5 features.*sum of its sizes \(2, 1, 2\)"),
        (lambda: with_logabsdet_jacobian(bj.Inverse(STACKED), np.ones(4)), "5 features"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(lux.LuxError, match=message):
        make()
