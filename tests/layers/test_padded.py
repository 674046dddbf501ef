"""A `Padded` gives each sequence what it would get alone, whatever its masked steps hold."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import luxpy as lux
from luxpy.activations import BY_NAME
from tests.helpers import assert_close, normal

MASK = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 0]], bool)


def padded(values, mask=MASK, filler=np.nan):
    return lux.Padded(np.where(mask.reshape(mask.shape + (1,) * (values.ndim - 2)), values, filler), mask=mask)


class Log(lux.Layer):
    """Zeros in the place of the padding would give it a gradient of NaN."""

    def init_params(self, key, dtype):
        return {"gain": jnp.ones((), dtype)}

    @lux.stepwise
    def __call__(self, x, params, state):
        return params["gain"] * jnp.log(abs(x)), state


@lux.compact(dense=lux.Dense(4, 2))
@lux.stepwise
def sine(m, x):
    return jnp.sin(m.dense(x))


LAYERS = {
    "scale": lux.Scale(4, lux.sigmoid),
    "activation": lux.Chain(lux.Dense(4, 2), lux.softplus),
    "function": lux.Chain(lux.stepwise(jnp.cos)),
    "compact": sine,
    "fourier": lux.FourierFeatures(4, 6, scale=1.0),
    "attention": lux.MultiHeadAttention(4, 2, use_bias=True),
    "causal": lux.MultiHeadAttention(4, 2, causal=True),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_each_sequence_gets_what_it_would_alone(layer):
    x, (params, state) = normal(4, 4, 4), lux.setup(0, layer)
    y, _ = lux.apply(layer, padded(x), params, state)
    assert (y.mask == MASK).all()
    assert not y.values[~MASK].any()
    for row in (0, 1, 3):
        assert_close(y.values[row, MASK[row]], lux.apply(layer, x[row, MASK[row]][None], params, state)[0][0])
    grads = jax.jit(jax.grad(lambda params: layer(padded(x), params, state)[0].values.sum()))(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


@pytest.mark.parametrize("layer", [lux.AlphaDropout(0.5), lux.VariationalHiddenDropout(0.5, 4)], ids=repr)
def test_dropout_treats_the_real_steps_as_it_does_without_a_mask(layer):
    x, trees = normal(4, 4, 4), lux.setup(0, layer)
    y, _ = layer(padded(x), *trees)
    assert_close(y.values, layer(x, *trees)[0] * MASK[..., None])


def test_a_positional_embedding_reads_only_the_real_positions():
    layer, positions = lux.SinusoidalPositionalEmbedding(4), normal(4, 4)
    assert_close(layer(padded(positions), {}, {})[0].values, layer(positions, {}, {})[0] * MASK[..., None])


def test_the_padding_gives_a_users_layer_no_nan_that_the_real_steps_do_not():
    x, mask = normal(2, 4, 3), MASK[:2]
    grads = jax.grad(lambda params: Log()(padded(x, mask), params, {})[0].values.sum())({"gain": 1.0})
    assert_close(grads["gain"], np.log(abs(x[mask])).sum())


def test_every_activation_takes_a_padded():
    x = normal(4, 4, 2)
    found = jax.jit(lambda x, given: {name: (f(x), f(given).values) for name, f in BY_NAME.items()})(x, padded(x))
    for plain, values in found.values():
        assert_close(values[MASK], plain[MASK])
    assert_close(lux.relu(padded(x[..., 0])).values, np.maximum(x[..., 0], 0) * MASK)


@pytest.mark.parametrize(("shape", "axis"), [((4, 4), -1), ((4, 4, 2), 1), ((4, 4, 2), None), ((4, 4, 2), (1, 2))])
def test_softmax_refuses_to_count_the_padding(shape, axis):
    with pytest.raises(lux.ShapeError, match="holds the batch or the time"):
        lux.softmax(padded(normal(*shape)), axis)


def test_stepwise_refuses_what_is_not():
    with pytest.raises(lux.ShapeError, match="treats each step alone"):
        lux.stepwise(lambda x: x.mean(1))(padded(normal(4, 4, 2)))
    with pytest.raises(lux.StructureError, match="above the layer's `__call__`"):
        lux.stepwise(Log)


def test_an_embedding_reads_only_the_real_indices():
    layer, indices = lux.Embedding(5, 3), np.arange(16).reshape(4, 4) % 5
    params, state = lux.setup(0, layer)
    for call in (layer, jax.jit(layer)):
        y, _ = call(padded(indices, filler=-1), params, state)
        assert_close(y.values, params["weight"][indices] * MASK[..., None])
    with pytest.raises(lux.RangeError):
        layer(padded(indices + 2, filler=0), params, state)


@pytest.mark.parametrize("causal", [False, "end"])
def test_cross_attention_aligns_the_real_steps(causal):
    layer, q, kv = lux.MultiHeadAttention(4, 2, causal=causal), normal(2, 2, 4), normal(2, 5, 4, seed=1)
    trees = lux.setup(0, layer)
    y, _ = lux.apply(layer, (lux.Padded(q, [2, 1]), lux.Padded(kv, [3, 4])), *trees)
    assert_close(y.values[:1], lux.apply(layer, (q[:1], kv[:1, :3]), *trees)[0])
    assert_close(y.values[1:, :1], lux.apply(layer, (q[1:, :1], kv[1:, :4]), *trees)[0])


@settings(max_examples=8)
@given(seed=st.integers(0, 100), offset=st.sampled_from([0.0, 1e3]))
def test_batch_norm_takes_its_statistics_from_the_real_steps(seed, offset):
    mask = np.random.default_rng(seed).permutation(MASK.ravel()).reshape(4, 4)
    layer, x = lux.BatchNorm(3, lux.tanh), normal(4, 4, 3, seed=seed) + np.float32(offset)
    (y, state), grads = with_gradient(layer, padded(x, mask), *lux.setup(0, layer))
    (want, want_state), want_grads = with_gradient(layer, x[mask], *lux.setup(0, layer))
    assert_close((y.values[mask], state, grads[0][mask], grads[1]), (want, want_state, *want_grads), 2e-4)
    assert not grads[0][~mask].any()
    params = lux.setup(0, layer)[0]
    assert_close(
        lux.predict(layer, padded(x, mask), params, state).values[mask], lux.predict(layer, x[mask], params, state)
    )


@jax.jit
def with_gradient(layer, x, params, state):
    def loss(values, params):
        y, new_state = layer(lux.Padded(values, mask=x.mask) if isinstance(x, lux.Padded) else values, params, state)
        return (jax.tree.leaves(y)[0] ** 3).sum(), (y, new_state)

    grads, result = jax.grad(loss, (0, 1), has_aux=True)(jax.tree.leaves(x)[0], params)
    return result, grads


def test_batch_norm_is_loud_about_a_single_real_step():
    layer, x = lux.BatchNorm(3), lux.Padded(normal(2, 4, 3), [1, 0])
    with pytest.raises(lux.RangeError, match="more than one real value"):
        layer(x, *lux.setup(0, layer))
    assert np.isnan(lux.apply(layer, x, *lux.setup(0, layer))[0].values[0, 0]).all()


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_tokens_stay_integers_when_their_lengths_are_traced(dtype):
    layer, tokens = lux.Embedding(5, 3), np.array([[1, 2, 3], [4, 0, 1]], dtype)
    params, state = lux.setup(0, layer)
    embed = jax.jit(lambda lengths: layer(lux.Padded(tokens, lengths), params, state)[0].values)
    assert_close(embed(np.array([3, 1])), layer(lux.Padded(tokens, [3, 1]), params, state)[0].values)
    assert np.isnan(embed(np.array([3, 4]))).all(axis=(1, 2)).tolist() == [False, True]


@pytest.mark.parametrize("layer", [lux.Dense(1, 1, lux.tanh), lux.Recurrence(lux.RNNCell(1, 2))], ids=repr)
def test_integer_features_with_an_invalid_traced_length_give_nan(layer):
    counts = np.ones((2, 3, 1), np.int32)
    params, state = lux.setup(0, layer)
    y = jax.jit(lambda lengths: layer(lux.Padded(counts, lengths), params, state)[0])(np.array([2, 4]))
    values = y.values if isinstance(y, lux.Padded) else y
    assert np.isfinite(values[0]).all()
    assert np.isnan(values[1]).all()


def test_stepwise_unpacks_a_tuple():
    a, b = normal(4, 4, 2), normal(4, 4, 2, seed=1)
    y = lux.stepwise(lambda pair: pair[0] * pair[1])((padded(a), padded(b)))
    assert_close(y.values, a * b * MASK[..., None])


def assert_padding_changes_nothing(model):
    short, long = normal(2, 2), normal(7, 2, seed=1)
    trees = lux.setup(0, model)
    found, _ = lux.apply(model, lux.Padded.from_sequences([short, long]), *trees)
    assert_close(found.values[0, :2], model(short[None], *trees)[0][0])


@pytest.mark.parametrize(
    "connection", [lambda y, x: y * jnp.tanh(x), jnp.maximum, lux.Chain(lux.concatenate, lux.Dense(4, 2))]
)
def test_a_connection_that_treats_each_step_alone_takes_padded_outputs(connection):
    assert_padding_changes_nothing(lux.SkipConnection(lux.Dense(2, 2), connection))


@pytest.mark.parametrize(
    "across", [lambda x: x.mean(1, keepdims=True), lambda x: jnp.flip(x, 1), lambda x: x / x.shape[1]]
)
def test_a_connection_that_looks_along_time_cannot_count_the_padding(across):
    with pytest.raises(lux.StructureError, match=r"works across time steps.*`\.mask`"):
        assert_padding_changes_nothing(lux.SkipConnection(lux.Dense(2, 2), lambda y, x: y + across(x)))


def test_a_connection_may_pool_padded_outputs_of_different_lengths():
    def pooled(a, b):
        return sum((x.values * x.mask[..., None]).sum(1) for x in (a, b))

    model, x = lux.Parallel(pooled, lux.NoOp(), lux.NoOp()), [lux.Padded(np.ones((1, n, 1)), [2]) for n in (5, 4)]
    assert_close(model(tuple(x), *lux.setup(0, model))[0], np.array([[4.0]]))


def test_a_residual_sum_takes_a_padded():
    rnn = lux.Recurrence(lux.GRUCell(2, 2), return_sequence=True)
    assert_padding_changes_nothing(lux.compact(rnn=rnn)(lambda m, x: x + 0.5 * m.rnn(x)))


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_arithmetic_is_that_of_the_real_steps_and_keeps_nan_out_of_the_gradient(operation):
    mask = np.array([[True, True, False], [True, False, False]])
    a, b = (np.where(mask[..., None], normal(2, 3, 2, seed=seed), np.nan) for seed in (0, 1))
    x = lux.Padded(a, mask=mask)
    for other, values in (lux.Padded(b, mask=mask), b), (b, b), (jnp.asarray(b[0, 0]), b[0, 0]), (2, 2):
        for found, expected in (operation(x, other), operation(a, values)), (operation(other, x), operation(values, a)):
            assert_close(found.values, np.where(mask[..., None], expected, 0))
    assert np.isfinite(jax.grad(lambda w: operation(w, x).values.sum() + operation(x, w).values.sum())(2.0))
    other_mask = lux.Padded(np.ones((2, 3, 2)), [3, 1])
    with pytest.raises(lux.ShapeError, match="masks differ"):
        operation(x, other_mask)
    assert np.isnan(jax.jit(operation)(x, other_mask).values[mask]).all()
    with pytest.raises(lux.ShapeError, match="broadcasts"):
        operation(x, lux.Padded(np.ones((2, 3)), mask=mask))
