import flax.linen as nn
import jax
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import assert_close, assert_identical, normal

Q, K, V = normal(2, 3, 6), normal(2, 5, 6, seed=1), normal(2, 5, 6, seed=2)
MASK = np.arange(5) < np.array([4, 0])[:, None, None, None]


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lux.MultiHeadAttention(6, 2, causal=True), Q),
        (lux.MultiHeadAttention(6, 3, use_bias=True, dropout=0.3, return_scores=True), (Q, K, V, MASK)),
    ],
    ids=["plain", "everything"],
)
def test_contract(layer, x):
    lux.testing.check_layer(layer, x)


def test_equals_flax():
    layer, mask = lux.MultiHeadAttention(6, 2, use_bias=True), np.tri(3, 5, 1, dtype=bool)
    params, state = lux.setup(0, layer)
    theirs = {
        name: {
            "kernel": params[f"{name[0]}_proj"]["weight"].reshape(6, 2, 3),
            "bias": params[f"{name[0]}_proj"]["bias"].reshape(2, 3),
        }
        for name in ("query", "key", "value")
    }
    theirs["out"] = {"kernel": params["out_proj"]["weight"].reshape(2, 3, 6), "bias": params["out_proj"]["bias"]}
    with jax.default_matmul_precision("highest"):
        want = jax.jit(nn.MultiHeadDotProductAttention(2).apply)({"params": theirs}, Q, K, V, mask=mask)
    assert_close(lux.apply(layer, (Q, K, V, mask), params, state)[0], want)


def test_forms_of_input():
    layer = lux.MultiHeadAttention(6, 2)
    trees = lux.setup(0, layer)
    assert_identical(layer(Q, *trees), layer((Q, Q, Q, None), *trees))
    assert_identical(layer((Q, K), *trees), layer((Q, K, K), *trees))
    assert len({float(tree["weight"][0, 0]) for tree in trees[0].values()}) == 4


def test_masked_steps_have_no_effect():
    layer = lux.MultiHeadAttention(6, 2)
    trees = lux.setup(0, layer)
    y, _ = layer((Q, K, V, MASK), *trees)
    assert_close(y[:1], layer((Q[:1], K[:1, :4], V[:1, :4]), *trees)[0])
    assert not y[1].any()


def test_dropout_follows_the_mode_and_the_state():
    layer, plain = lux.MultiHeadAttention(6, 2, dropout=0.5), lux.MultiHeadAttention(6, 2)
    params, state = lux.setup(0, layer)
    first, new = layer(Q, params, state)
    assert_identical(layer(Q, params, state)[0], first)
    assert not np.allclose(layer(Q, params, new)[0], first)
    y, after = layer(Q, params, lux.testmode(state))
    assert_identical(y, plain(Q, *lux.setup(0, plain))[0])
    assert after["key"] is state["key"]


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (Q[0], lux.ShapeError, r"x\[None\]"),
        (Q[:, :0], lux.ShapeError, "time axis is empty"),
        (Q.swapaxes(1, 2), lux.ShapeError, "moveaxis"),
        ((Q, K[:1]), lux.ShapeError, "the same batch size"),
        ((Q, K, Q), lux.ShapeError, "the same length"),
        ((Q,), lux.StructureError, "a tuple of 1"),
        ((Q, {}), lux.StructureError, "unpack"),
        ((Q, K, np.ones((2, 5, 6), bool)), lux.StructureError, "comes fourth"),
        ((Q, K, V, np.ones((2, 5), bool)), lux.ShapeError, r"mask\[:, None, None\]"),
        ((Q, K, V, np.zeros((3, 5))), lux.DTypeError, "additive"),
    ],
)
def test_bad_inputs(x, error, message):
    model = lux.Chain(attend=lux.MultiHeadAttention(6, 2))
    with pytest.raises(error, match=rf"^attend = MultiHeadAttention\(.*\) expects .*{message}"):
        model(x, *lux.setup(0, model))


@pytest.mark.parametrize("settings", [{"heads": 4}, {"heads": 0}, {"dropout": 1}, {"causal": "no"}, {"causal": None}])
def test_bad_settings(settings):
    with pytest.raises(lux.ArgumentError, match=f"^MultiHeadAttention expects .*`{next(iter(settings))}`"):
        lux.MultiHeadAttention(6, **{"heads": 2} | settings)


def test_the_newest_queries_get_what_they_get_in_the_whole_sequence():
    start, end = lux.MultiHeadAttention(6, 2, causal=True), lux.MultiHeadAttention(6, 2, causal="end")
    trees = lux.setup(0, start)
    whole, _ = start(K, *trees)
    assert_close(end((K[:, -2:], K), *trees)[0], whole[:, -2:])
    with pytest.raises(lux.ShapeError, match='causal="end"'):
        lux.apply(start, (K[:, :2], K), *trees)
    assert_close(start((K[:, :2], K[:, :2]), *trees)[0], whole[:, :2])


def test_a_mask_that_could_be_for_padding_or_for_queries_is_refused():
    layer = lux.MultiHeadAttention(6, 2)
    with pytest.raises(lux.ShapeError, match=r"mask\[:, None, None\]"):
        layer((Q[:, :2], K, V, MASK[:, 0, 0]), *lux.setup(0, layer))


def test_a_key_that_overflows_in_its_projection_is_not_ignored():
    layer, eye = lux.MultiHeadAttention(2, 1), np.eye(2, dtype=np.float16)
    params, state = lux.setup(0, layer, dtype=np.float16)
    params = {name: {"weight": 2 * eye if name == "k_proj" else eye} for name in params}
    q, kv = np.float16([[[-1, 2]]]), np.float16([[[35000, 30000], [0, 0]]])
    assert np.isnan(layer((q, kv), params, state)[0]).all()


def grouped_by_jax(params, q, k, v, kv_heads, **options):
    """Attention with 4 heads of 2 features, by JAX's own grouped-query attention."""
    q, k, v = (x @ params[f"{name}_proj"]["weight"] for name, x in zip("qkv", (q, k, v), strict=True))
    heads = (x.reshape(*x.shape[:2], count, 2) for x, count in ((q, 4), (k, kv_heads), (v, kv_heads)))
    return jax.nn.dot_product_attention(*heads, **options).reshape(q.shape) @ params["out_proj"]["weight"]


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_grouped_and_cross_attention_equal_jax(kv_heads):
    layer, q = lux.MultiHeadAttention(8, 4, kv_heads=kv_heads, kv_features=6, causal="end"), normal(2, 3, 8)
    params, state = lux.setup(0, layer)
    mask = (normal(2, 4, 3, 5) > 0) | (np.arange(5) == 0)
    allowed = mask & np.tri(3, 5, 2, dtype=bool)

    def with_gradient(f):
        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.value_and_grad(lambda params: (f(params) * q).sum()))(params)

    got = with_gradient(lambda params: layer((q, K, V, mask), params, state)[0])
    assert_close(got, with_gradient(lambda params: grouped_by_jax(params, q, K, V, kv_heads, mask=allowed)))


def test_grouped_attention_leaves_padded_keys_out():
    layer = lux.MultiHeadAttention(8, 4, kv_heads=2, kv_features=6, return_scores=True)
    (params, state), q, kv = lux.setup(0, layer), normal(2, 3, 8), K.copy()
    kv[1, 2:] = np.nan
    (y, scores), _ = lux.apply(layer, (q, lux.Padded(kv, [5, 2])), params, state)
    assert_close(y[1:], jax.jit(grouped_by_jax, static_argnums=4)(params, q[1:], K[1:, :2], K[1:, :2], 2))
    assert scores.shape == (2, 4, 3, 5)


def test_defaults_that_are_spelled_out_give_an_equal_layer():
    assert lux.MultiHeadAttention(6, 2, kv_heads=2, kv_features=6) == lux.MultiHeadAttention(6, 2)


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"kv_heads": 4}, Q, "`kv_heads` to divide the 2 heads"),
        ({"kv_features": 0}, Q, "`kv_features` to be at least 1"),
        ({"kv_features": 4}, Q, r"one sequence for both. Pass \(q, kv\)"),
        ({}, (Q, K[..., :4]), "6 features of keys and values .*kv_features"),
    ],
)
def test_bad_keys_are_refused(options, x, message):
    def call():
        layer = lux.MultiHeadAttention(6, 2, **options)
        return layer(x, *lux.setup(0, layer))

    with pytest.raises(lux.LuxError, match=message):
        call()
