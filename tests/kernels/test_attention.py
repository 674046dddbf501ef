import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import assert_close, normal

attention = lux.kernels.scaled_dot_product_attention
Q, K, V = normal(2, 3, 2, 4), normal(2, 5, 2, 4, seed=1), normal(2, 5, 2, 4, seed=2)
MASK = normal(2, 2, 3, 5, seed=3) > 0
MASK[0, 1, 2] = False
MASK[1, 0, 0] = [False, True, True, True, True]  # with `causal`, this query sees nothing either


def test_a_mask_that_could_be_for_samples_or_for_heads_is_refused():
    x = np.ones((2, 3, 2, 4))
    with pytest.raises(lux.ShapeError, match="could be the batch or the heads"):
        lux.kernels.scaled_dot_product_attention(x, x, x, mask=np.ones((2, 3, 3), bool))


def loops(q, k, v, mask=True, causal=False, scale=0.5):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    scores = np.zeros((2, 2, 3, 5))
    for b, h, i in np.ndindex(scores.shape[:3]):
        seen = np.broadcast_to(mask, scores.shape)[b, h, i] & (np.arange(5) <= (i if causal else 5))
        weights = np.exp(scale * k[b, seen, h] @ q[b, i, h])
        scores[b, h, i, seen] = weights / weights.sum()
    return np.einsum("bhqk,bkhf->bqhf", scores, v), scores


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "scale": 2.0},
        {"mask": MASK},
        {"mask": MASK, "causal": True},
        {"mask": MASK[0, 0, 0]},
        {"mask": np.array([[True], [False], [True]])},
        {"mask": False},
    ],
)
def test_both_paths_equal_loops(options):
    y, scores = loops(Q, K, V, **options)
    keys = 3 if options.get("causal") else 5  # the three queries see no later key, so those must be left out
    if options.get("causal") and "mask" in options:
        options = options | {"mask": MASK[..., :keys]}
    inputs = Q, K[:, :keys], V[:, :keys]
    assert_close(attention(*inputs, **options), y)
    assert_close(attention(*inputs, **options, return_scores=True), (y, scores[..., :keys]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float64, 1e-13), (jnp.bfloat16, 2e-2), (jnp.float16, 2e-3)])
def test_dtypes(x64, dtype, tolerance):
    q, k, v = (x.astype(dtype) for x in (Q, K, V))
    y = attention(q, k, v, mask=MASK)
    assert y.dtype == dtype
    assert_close(np.asarray(y, np.float64), loops(q, k, v, MASK)[0], tolerance)


def test_values_of_another_width_and_dtype():
    v = np.arange(20).reshape(2, 5, 2, 1)
    assert_close(attention(Q, K, v), loops(Q, K, v)[0])


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.1)])
def test_both_paths_have_the_same_finite_derivatives(dtype, tolerance):
    def derivatives(return_scores):
        def total(*qkv):
            y = attention(*qkv, mask=MASK, causal="end", return_scores=return_scores)
            return jnp.sin(y[0] if return_scores else y).sum()

        qkv = tuple(x.astype(dtype) for x in (Q, K, V))
        return lux.f32(jax.jit(lambda *qkv: jax.jvp(jax.grad(total, (0, 1, 2)), qkv, qkv))(*qkv))

    got = derivatives(False)
    assert_close(got, derivatives(True), tolerance)
    assert not got[0][0][0, 2, 1].any()


def test_dropout_acts_on_the_scores():
    y, scores = attention(Q, K, V, dropout=0.5, key=jax.random.key(0), return_scores=True)
    kept = np.asarray(scores) != 0
    assert 0.2 < kept.mean() < 0.8
    assert_close(scores, 2 * kept * loops(Q, K, V)[1])
    assert_close(y, np.einsum("bhqk,bkhf->bqhf", np.asarray(scores), V))
    assert_close(attention(Q, K, V, dropout=0.5, key=jax.random.key(0)), y)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((Q[0], K, V), {}, "batch, time, heads, features"),
        ((Q, K, V[:, :4]), {}, "k and v with the same length"),
        ((Q, K[:, :, :1], V[:, :, :1]), {}, "the same number of heads"),
        ((Q * 1j, K, V), {}, "real numbers"),
        ((Q, K, V), {"causal": "start"}, 'True, False or "end"'),
        ((Q, K, V), {"dropout": 0.1}, "`key`"),
        ((Q, K, V), {"mask": np.zeros((3, 5))}, "boolean mask"),
        ((Q, K, V), {"mask": MASK[None]}, "broadcasts"),
    ],
)
def test_mistakes(inputs, options, message):
    with pytest.raises(lux.LuxError, match=f"^scaled_dot_product_attention expects .*{message}"):
        attention(*inputs, **options)


def test_causal_end_aligns_the_last_query_with_the_last_key():
    for q, k, v in ((Q, K, V), (K, K, V), (K, Q, V[:, :3])):
        mask = np.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)
        assert_close(attention(q, k, v, causal="end"), reference(q, k, v, mask)[0])
    assert_close(attention(Q, K, V, causal="end", mask=MASK), loops(Q, K, V, MASK & np.tri(3, 5, 2, dtype=bool))[0])
    assert np.isfinite(jax.grad(lambda q: attention(q, Q, Q, causal="end").sum())(K)).all()


@pytest.mark.parametrize(
    ("queries", "keys", "options", "message"),
    [
        (1, 5, {"causal": True}, 'as many queries.*causal="end"'),
        (2, 5, {"mask": MASK[:, 0, 0]}, r"could be \(batch, keys\) or \(queries, keys\).*mask\[:, None, None\]"),
        (1, 5, {"causal": "end"}, None),
        (3, 3, {"causal": True}, None),
        (3, 2, {"causal": True}, None),
        (3, 5, {"mask": MASK[0, 0]}, None),
        (2, 5, {"mask": MASK[:1, 0, 0]}, None),
        (2, 5, {"mask": MASK[:, 0, 0, :1]}, None),
        (2, 5, {"mask": MASK[None, None, :, 0, 0]}, None),
    ],
)
def test_only_the_cases_that_trap_are_refused(queries, keys, options, message):
    def call(mask):
        return attention(Q[:, :queries], K[:, :keys], V[:, :keys], **options | {"mask": mask})

    for form in (call, jax.jit(call).trace):
        with pytest.raises(lux.ShapeError, match=message) if message else warnings.catch_warnings(action="error"):
            form(options.get("mask"))


def reference(q, k, v, mask=True, scale=0.5):
    """Return attention in float64, and the size of the terms of its last sum."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    logits = np.where(mask, scale * np.einsum("bqhf,bkhf->bhqk", q, k), -np.inf)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(axis=-1, keepdims=True), 1)
    return np.einsum("bhqk,bkhf->bqhf", weights, v), np.einsum("bhqk,bkhf->bqhf", weights, np.abs(v))


def assert_right_or_not_finite(q, k, v, *, roundings=8, **options):
    """Return whether the whole result is finite."""
    got, (want, size) = np.asarray(attention(q, k, v, **options), np.float64), reference(q, k, v, **options)
    limits, finite = jnp.finfo(q.dtype), np.isfinite(got)
    tolerance = float(limits.eps) * (roundings if limits.bits == 32 else 1) * size + float(limits.tiny)
    assert (np.abs(got - want) <= tolerance)[finite].all()
    return finite.all()


DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for numbers that float16 cannot hold
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_unit(dtype):
    q, k, v = normal(40, 3, 2, 4), normal(40, 5, 2, 4, seed=1), normal(40, 5, 2, 4, seed=2)
    mask, largest = MASK[:1], float(jnp.finfo(dtype).max)
    for unit in (1e-19, 1e-10, 1e-4, 1, 1e2, 1e4, 1e10, 1e17, 1e19):
        for factors in ((unit, unit, unit), (unit, 1 / unit, 1), (1, 1, unit)):
            arrays = [(factor * x).astype(dtype) for factor, x in zip(factors, (q, k, v), strict=True)]
            is_finite = assert_right_or_not_finite(*arrays, mask=mask)
            assert is_finite or max(factors) > min(largest / 10, 1e18)
    for unit in (1e-19, 1e19) if largest > 1e19 else (1e-4, 1e4):
        arrays = [x.astype(dtype) for x in (unit * q, unit * k, v)]
        assert assert_right_or_not_finite(*arrays, mask=mask, scale=0.5 / unit**2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_long_sequences(dtype):
    """The first query weighs all keys alike. The second gives each but one a weight that float16 cannot hold."""
    q, k = np.array([0.0, 1.0]).reshape(1, 2, 1, 1), np.zeros((1, 300_000, 1, 1))
    v = 1 + 0.1 * normal(1, 300_000, 1, 2)
    k[:, 0], v[:, 0] = 18, 0
    assert assert_right_or_not_finite(q.astype(dtype), k.astype(dtype), v.astype(dtype), scale=1.0, roundings=32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
def test_infinite_logits(dtype):
    def result(keys, mask=(True, True, True)):
        q, k, v = (np.array(x).reshape(1, -1, 1, 1).astype(dtype) for x in ([1], keys, [1, 2, 4]))
        return float(attention(q, k, v, mask=np.array(mask)).item())

    assert result([0, -np.inf, 0]) == 2.5
    assert result([0, np.inf, 0], [True, False, True]) == 2.5
    assert result([float(jnp.finfo(dtype).min), 0, 0], [True, False, False]) == 1
    assert np.isnan(result([0, np.inf, 0]))
    assert np.isnan(result([-np.inf, 0, 0], [True, False, False]))


def test_a_product_that_overflows_hides_its_key_only_if_the_logit_is_truly_low():
    v = np.float32([1, 2]).reshape(1, 2, 1, 1)

    def result(query, key):
        q, k = np.float32(query).reshape(1, 1, 1, 3), np.float32([key, [0, 0, 0]]).reshape(1, 2, 1, 3)
        return attention(q, k, v).item()

    assert result([4, 1, 1], [np.finfo(np.float32).min, 0, 0]) == 2
    assert result([2e19] * 3, [-2e19, 1.5e19, 1.5e19]) != 2
    assert result([2e38] * 3, [-2, 1.5, 1.5]) != 2


def test_a_long_sum_of_equal_terms_does_not_drift():
    q, k, v = np.zeros((1, 1, 1, 2)), np.zeros((1, 70_000, 1, 2)), np.full((1, 70_000, 1, 2), 0.1)
    np.testing.assert_allclose(attention(q, k, v), 0.1, rtol=1e-5)


def test_a_sum_in_blocks_keeps_samples_heads_and_features_apart():
    k, v = normal(2, 1100, 2, 4, seed=1), normal(2, 1100, 2, 3, seed=2)
    assert_close(attention(Q, k, v), reference(Q, k, v)[0])
