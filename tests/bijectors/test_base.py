import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy import bijectors as bj
from luxpy.testing import check_bijector
from tests.helpers import assert_close, normal

X = normal(4, 3)
METHODS = ["with_logabsdet_jacobian", "inverse_with_logabsdet_jacobian"]


class OneWay(bj.Bijector):
    def init_params(self, key, dtype):
        return {"log_scale": jnp.zeros(3, dtype)}

    def with_logabsdet_jacobian(self, x, params, state):
        return (x * jnp.exp(params["log_scale"]), jnp.full(x.shape[:-1], params["log_scale"].sum())), state


class Stretch(OneWay):
    def inverse_with_logabsdet_jacobian(self, y, params, state):
        return super().with_logabsdet_jacobian(y, {"log_scale": -params["log_scale"]}, state)


class Returns(bj.Bijector):
    """Both directions give `result(x, state)`."""

    result: object

    def with_logabsdet_jacobian(self, x, params, state):
        return self.result(x, state)

    inverse_with_logabsdet_jacobian = with_logabsdet_jacobian


@pytest.mark.parametrize("method", METHODS)
def test_both_methods_of_a_subclass_are_guarded(method):
    b = Stretch()
    params, state = lux.setup(0, b)
    (y, logdet), _ = getattr(b, method)([[1, 2, 3]], state=state, params=lux.ParamVector(params))
    assert_close((y, logdet), (np.array([[1, 2, 3]]), np.zeros(1)))
    with pytest.raises(lux.ShapeError, match=r"Stretch\(\) expects `params.log_scale` to have shape \(3,\)"):
        getattr(b, method)(X, {"log_scale": jnp.zeros(1)}, state)
    with pytest.raises(lux.StructureError, match="three arguments"):
        getattr(b, method)(X)
    nested = bj.Compose(bj.Identity(), own=b)
    with pytest.raises((TypeError, ValueError), match="broadcasting") as caught:
        getattr(nested, method)(X[:, :2], *lux.setup(0, nested))
    assert "Raised in own = Stretch()" in caught.value.__notes__[-1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x, state: (x, x.sum(-1)), "a pair and the state"),
        (lambda x, state: (x[:2], state), "a pair and the state"),
        (lambda x, state: (x, x.sum(-1), state), "a pair and the state"),
        (lambda x, state: ((x, x), state), r"one log-determinant per sample.*shape \(4,\), but got \(4, 3\)"),
        (lambda x, state: ((x, x.sum()), state), "Sum over the last axis only"),
        (lambda x, state: ((x[:, 1:], x.sum(-1)), state), "keep its input's shape"),
    ],
)
def test_a_wrong_result_is_named(method, result, message):
    b = bj.Compose(bj.Identity(), Returns(result))
    with pytest.raises(lux.LuxError, match=f"layer_2 = Returns.*{message}"):
        getattr(b, method)(X, *lux.setup(0, b))


@pytest.mark.parametrize("one_way", [OneWay(), bj.Elementwise(jnp.sinh)])
def test_a_missing_inverse_is_named_with_its_path(one_way):
    flow = bj.Flow(bj.Compose(bj.Exp(), inner=bj.Stacked([bj.Tanh(), one_way], [1, 3])), 4)
    params, state = lux.setup(0, flow)
    with pytest.raises(lux.StructureError, match=r"inner\.layer_2 = (OneWay|Elementwise).*inverse") as caught:
        lux.apply(flow, np.ones((2, 4)), params, state)
    assert caught.value.path == "inner.layer_2"
    assert jax.eval_shape(lambda: flow.sample(0, 5, params, state))[0].shape == (5, 4)


def test_a_missing_forward_map_is_named():
    class Empty(bj.Bijector):
        pass

    with pytest.raises(lux.StructureError, match=r"Empty\(\) expects its class to define `with_logabsdet_jacobian"):
        Empty()(X, {}, {})


@pytest.mark.parametrize("x", [2, [1, 2], np.ones((2, 1, 3)), np.ones((0, 2)), np.arange(6).reshape(2, 3).T])
def test_inputs_as_users_have_them(x):
    y, logdet = bj.with_logabsdet_jacobian(bj.Exp(), x)
    assert_close((y, logdet), (np.exp(x), np.atleast_1d(x).sum(-1)))
    assert y.dtype == logdet.dtype == np.float32


@pytest.mark.parametrize(
    ("b", "x", "message"),
    [
        (Stretch(), X, r"with_logabsdet_jacobian expects a bijector with no params.*b\.with_logabsdet_jacobian"),
        (bj.Exp, X, r"Call it to create an instance: Exp\(...\)"),
        (X, bj.Exp(), "order of the arguments"),
        (bj.Exp(), X * 1j, "real numbers"),
        (bj.Exp(), (X, {}), "unpack it"),
    ],
)
def test_bad_arguments_of_the_function(b, x, message):
    with pytest.raises(lux.LuxError, match=message):
        bj.with_logabsdet_jacobian(b, x)


class WrongSign(Stretch):
    def with_logabsdet_jacobian(self, x, params, state):
        (y, logdet), state = super().with_logabsdet_jacobian(x, params, state)
        return (y, -logdet), state


class WrongInverseLogdet(Stretch):
    def inverse_with_logabsdet_jacobian(self, y, params, state):
        (x, logdet), state = super().inverse_with_logabsdet_jacobian(y, params, state)
        return (x, -logdet), state


class WrongCall(Stretch):
    def __call__(self, x, params, state):
        return x, state


@pytest.mark.parametrize(
    ("b", "rule"),
    [
        (WrongSign(), "logdet"),  # right at the initial params
        (WrongInverseLogdet(), "inverse"),
        (WrongCall(), "call"),
        (OneWay(), "inverse"),
        (bj.Elementwise(jnp.sinh, jnp.tanh), "inverse"),
        (bj.Log(), "call"),
        (Returns(lambda x, state: ((x + 1, jnp.zeros(len(x))), state)), "inverse"),
        (Returns(lambda x, state: ((x - x.mean(0), jnp.zeros(len(x))), state)), "call"),
    ],
)
def test_check_bijector_names_the_broken_rule(b, rule):
    with pytest.raises(AssertionError, match=f"breaks the `{rule}` rule"):
        check_bijector(b, X)


def test_check_bijector_passes_right_ones():
    check_bijector(Stretch(), normal(2, 2, 3))
    check_bijector(OneWay(), [1, 2, 3], skip="inverse")
    with pytest.raises(lux.StructureError, match="check_bijector expects a bijector"):
        check_bijector(lux.Dense(3, 3), X)
    with pytest.raises(lux.ShapeError, match="points to test at"):
        check_bijector(Stretch(), X[:0])
