import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import assert_close


def test_apply_compiles_once_for_equal_models(compilations):
    params, state = lux.setup(0, lux.MLP((5, 7, 1)))
    x = jnp.ones((3, 5))
    compilations.clear()
    for _ in range(3):
        lux.apply(lux.MLP((5, 7, 1)), x, params, state)
    assert len(compilations) == 1


X = np.arange(12.0).reshape(4, 3)


@pytest.mark.parametrize(
    "x",
    [
        X,
        X.tolist(),
        list(X),
        X.astype(int),
        np.asfortranarray(X),
        X.repeat(2, 1)[:, ::2],
        X.astype(">f8"),
        lux.Shared(X),
    ],
)
def test_inputs_as_users_have_them(x):
    model = lux.Dense(3, 2)
    params, state = lux.setup(0, model)
    for y in (model(x, params, state)[0], lux.apply(model, x, params, state)[0], lux.predict(model, x, params, state)):
        assert y.dtype == jnp.float32
        assert_close(y, X @ np.asarray(params["weight"]) + np.asarray(params["bias"]))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.array([2**40]), "fit int32"),
        (np.ma.masked_invalid([np.nan]), "masked"),
        (np.array(["1"]), "expects numbers"),
    ],
)
def test_inputs_that_would_be_misread_are_refused(x, message):
    with pytest.raises(lux.DTypeError, match=message):
        lux.apply(lux.NoOp(), x, {}, {})


def test_casts_touch_floating_leaves_only():
    tree = {
        "w": jnp.ones(2),
        "x": np.ones(2),
        "k": 1.5,
        "n": jnp.arange(2),
        "z": jnp.ones(1, complex),
        "key": jax.random.key(0),
    }
    for cast, dtype in ((lux.f16, jnp.float16), (lux.bf16, jnp.bfloat16), (lux.f32, jnp.float32)):
        assert {name for name, leaf in cast(tree).items() if leaf.dtype == dtype} == {"w", "x", "k"}
    with pytest.raises(lux.DTypeError, match=r"f64 expects.*jax_enable_x64"):
        lux.f64(tree)
    with jax.enable_x64():
        assert lux.f64(lux.ParamVector({"w": tree["w"]}))["w"].dtype == jnp.float64


@pytest.mark.usefixtures("x64")
def test_mixed_dtypes_promote_and_the_default_stays_float32():
    model = lux.Dense(2, 2)
    params, state = lux.setup(0, model)
    assert params["weight"].dtype == jnp.float32
    assert model(np.ones(2), params, state)[0].dtype == jnp.float64
    assert model(jnp.ones(2, jnp.bfloat16), params, state)[0].dtype == jnp.float32
