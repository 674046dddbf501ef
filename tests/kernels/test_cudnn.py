"""Attention with cudnn=True. With no GPU, a stand-in takes cuDNN's place; tests/test_gpu.py runs the real one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.kernels.attention import attend_with_cudnn
from tests.helpers import assert_close, assert_identical, normal

attention = lux.kernels.scaled_dot_product_attention
Q, K, V = (normal(2, length, 2, 8, seed=seed, dtype=np.float16) for seed, length in enumerate((3, 5, 5)))
MASK = normal(2, 2, 3, 5, seed=3) > 0
MASK[0, 1, 2] = False
PADDING = np.arange(5) < np.array([4, 0])[:, None, None, None]


def like_cudnn(q, k, v, *, scale, implementation, mask=None, is_causal=False):
    """Demand what JAX demands for cuDNN, and mask with a finite number as it does."""
    assert implementation == "cudnn"
    assert q.dtype == k.dtype == v.dtype == jnp.float16
    assert q.shape[1] % 2 == k.shape[1] % 2 == 0
    logits = scale * jnp.einsum("bqhf,bkhf->bhqk", *lux.f32((q, k)))
    if mask is not None:
        assert mask.shape[2:] == logits.shape[2:]
        logits += jnp.where(mask, 0, -(2**15))
    if is_causal:
        logits = jnp.where(jnp.tri(*logits.shape[2:], dtype=bool), logits, -jnp.inf)
    return jnp.einsum("bhqk,bkhf->bqhf", jax.nn.softmax(logits), lux.f32(v)).astype(q.dtype)


@pytest.fixture
def stand_in(monkeypatch):
    """Let every device take the path of a GPU, with `like_cudnn` as its kernel."""
    monkeypatch.setattr(jax.nn, "dot_product_attention", like_cudnn)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cuda, default: cuda())
    yield
    forget_traces()


def forget_traces():
    attend_with_cudnn.clear_cache()


def value_and_gradients(q, k, v, **options):
    def both(q, k, v):
        y, pull_back = jax.vjp(functools.partial(attention, **options), q, k, v)
        return y, pull_back(normal(*y.shape, seed=4, dtype=np.float16))

    return jax.jit(both)(q, k, v)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ((Q, K, V), {"scale": 0.7}),
        ((Q[:, :2], K[:, :4], V[:, :4]), {"scale": 0.7}),
        ((V[:, :4], K[:, :4], V[:, :4]), {"causal": "end"}),
        ((K, Q, Q), {"causal": "end"}),  # the first two queries see no key
        ((K, Q, Q), {"causal": True}),
        ((Q, K, V), {"mask": MASK, "causal": "end"}),
        ((Q, K, V), {"mask": PADDING}),
    ],
)
def test_values_and_gradients_are_the_plain_ones(stand_in, inputs, options):
    got = value_and_gradients(*inputs, cudnn=True, **options)
    assert all(leaf.dtype == jnp.float16 for leaf in jax.tree.leaves(got))
    assert_close(got, value_and_gradients(*inputs, **options), 4e-3)


def test_a_masked_key_never_gets_weight_in_silence(stand_in):
    q, k = np.full_like(Q, 100), K.copy()
    k[:, 4] = 200  # its logit is 57,000, and the mask takes off only 32,768
    y = attention(q, k, V, mask=PADDING, cudnn=True)
    assert np.isnan(y[0]).all()
    assert not y[1].any()


def test_the_device_is_chosen_when_the_program_is_lowered(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, k, v, **options: jnp.cos(q))
    traced = jax.jit(functools.partial(attention, scale=0.123, cudnn=True)).trace(Q, K, V)
    forget_traces()
    texts = [traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cuda", "cpu")]
    assert [("cosine" in text, "dot_general" in text) for text in texts] == [(True, False), (False, True)]


def test_a_gpu_without_cudnn_is_an_error(monkeypatch):
    def missing(*arrays, **options):
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(jax.nn, "dot_product_attention", missing)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(lux.DeviceError, match=r"cuDNN is not detected.*cudnn=False"):
        attention(Q, K, V, scale=0.321, cudnn=True)


def test_a_layer_with_the_option_gives_the_plain_result_on_a_cpu():
    plain, fused = (
        lux.MixedPrecision(lux.MultiHeadAttention(16, 2, causal=True, cudnn=cudnn), jnp.bfloat16)
        for cudnn in (False, True)
    )
    arguments = lux.cpu_device()((normal(2, 3, 16), *jax.jit(lux.setup)(0, plain)))
    assert_identical(lux.apply(fused, *arguments), lux.apply(plain, *arguments))


def test_grouped_heads_reach_cudnn(stand_in):
    options = {"kv_heads": 2, "kv_features": 3, "causal": "end"}
    plain, fused = (lux.MultiHeadAttention(32, 4, cudnn=cudnn, **options) for cudnn in (False, True))
    trees = lux.setup(0, plain, dtype=jnp.float16)
    x = normal(2, 3, 32, dtype=np.float16), lux.Padded(normal(2, 5, 3, dtype=np.float16), [5, 4])
    assert_close(lux.apply(fused, x, *trees)[0], lux.apply(plain, x, *trees)[0], 4e-3)


def test_the_layer_passes_the_option_on():
    layer = lux.MultiHeadAttention(16, 2, cudnn=True)
    with pytest.raises(lux.DTypeError, match=r"float16 or bfloat16 with cudnn=True.*MixedPrecision"):
        jax.eval_shape(lambda: layer(normal(2, 3, 16), *lux.setup(0, layer)))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda f: f(Q, K, lux.f32(V)), lux.DTypeError, "promote to float32"),
        (lambda f: f(Q[..., :4], K[..., :4], V[..., :4]), lux.ShapeError, "multiple of 8"),
        (lambda f: f(Q, K, V[..., :4]), lux.ShapeError, "got 8 and 4"),
        (lambda f: f(Q, K, V, scale=-1), lux.ArgumentError, "`scale`"),
        (lambda f: f(Q, K, V, dropout=0.1, key=0), lux.ArgumentError, "`dropout`"),
        (lambda f: f(Q, K, V, return_scores=True), lux.ArgumentError, "does not store the scores"),
        (lambda _: lux.MultiHeadAttention(136, 1, cudnn=True), lux.ShapeError, "at most 128"),
        (lambda _: lux.MultiHeadAttention(8, 1, dropout=0.1, cudnn=True), lux.ArgumentError, "`dropout`"),
    ],
)
def test_what_cudnn_cannot_do_is_refused_on_every_device(call, error, cause):
    with pytest.raises(error, match=f"{cause}.*cudnn=False"):
        call(functools.partial(attention, cudnn=True))


def test_an_export_uses_the_plain_formula_where_cudnn_exists(monkeypatch, tmp_path):
    def not_exportable(q, k, v, **options):
        return jax.ffi.ffi_call("__cudnn$fmhaSoftmax", jax.ShapeDtypeStruct(q.shape, q.dtype))(q, k, v)

    monkeypatch.setattr(jax.nn, "dot_product_attention", not_exportable)
    plain, fused = (
        lux.MixedPrecision(lux.MultiHeadAttention(16, 2, cudnn=cudnn), jnp.bfloat16) for cudnn in (False, True)
    )
    x, trees = normal(3, 6, 16), lux.setup(0, plain)
    exported = lux.interop.export(fused, x, *trees, tmp_path / "attention.jax")
    forget_traces()
    assert_close(exported.call(x[:2]), lux.predict(plain, x[:2], *trees), 1e-2)
