import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import luxpy as lux
from tests.helpers import assert_close, assert_identical, normal


def run(layer, x):
    return np.asarray(layer(x, *lux.setup(0, layer))[0])


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lux.Embedding(5, 3), np.array([[0, 4], [2, 2]])),
        (lux.SinusoidalPositionalEmbedding(6), normal(2, 3)),
        (lux.RotaryPositionalEmbedding(4), (normal(2, 3, 2, 4), np.array([5, 0, 2]))),
        (lux.FourierFeatures(2, 6, scale=0.5), normal(3, 2)),
    ],
    ids=["table", "sinusoidal", "rotary", "fourier"],
)
def test_contract(layer, x):
    lux.testing.check_layer(layer, x)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint32, np.int64])
def test_embedding_takes_any_integers(dtype):
    layer, x = lux.Embedding(300, 2), np.array([[0, 127], [100, 100]], dtype)
    params, state = lux.setup(0, layer)
    for call in (layer, jax.jit(layer)):
        assert_identical(call(x, params, state)[0], np.asarray(params["weight"])[x])


def test_embedding_starts_standard_normal():
    weight = lux.setup(0, lux.Embedding(200, 50))[0]["weight"]
    assert scipy.stats.kstest(np.ravel(weight), "norm").pvalue > 0.01


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_raises_or_gives_nan(index):
    layer, x = lux.Embedding(5, 2), np.array([1, index])
    params, state = lux.setup(0, layer)
    with pytest.raises(
        lux.RangeError, match=rf"Embedding\(5, 2\) expects indices from 0 to 4, but got {index} at \[1\]"
    ):
        layer(x, params, state)
    y, _ = lux.apply(layer, x, params, state)
    assert_identical(y[0], params["weight"][1])
    assert np.isnan(y[1]).all()
    assert np.isnan(jax.grad(lambda params: lux.apply(layer, x, params, state)[0].sum())(params)["weight"]).any()


def test_sinusoidal_formula():
    x = np.arange(6).reshape(2, 3)
    angles = x[..., None] * np.array([2, 0.2, 0.02])
    y = run(lux.SinusoidalPositionalEmbedding(6, min_freq=0.02, max_freq=2), x)
    assert_close(y, np.concatenate([np.sin(angles), np.cos(angles)], -1) / 3**0.5)
    assert_close(run(lux.SinusoidalPositionalEmbedding(2, full_turns=True), 0.25), np.array([1.0, 0]))


def test_rotary_is_a_complex_rotation():
    x, positions = normal(2, 3, 2, 4), np.array([[0, 1, 2], [7, -3, 0.5]])
    z = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * positions[..., None, None] * np.array([1, 0.1]))
    want, layer = np.concatenate([z.real, z.imag], -1), lux.RotaryPositionalEmbedding(4, base=100)
    assert_close(run(layer, (x, positions)), want)
    assert_close(run(layer, x)[0], want[0])


def test_rotary_tells_late_steps_apart_in_half_precision():
    layer, x = lux.RotaryPositionalEmbedding(4), np.ones((1, 600, 1, 4), np.float32)
    assert_close(run(layer, lux.bf16(x)).astype(np.float32), run(layer, x), 1e-2)


def test_fourier_features():
    layer, x = lux.FourierFeatures(2, 6, scale=0.5), normal(4, 3, 2)
    params, state = lux.setup(0, layer)
    angles = 2 * np.pi * x @ np.asarray(state["frequencies"])
    y, new = layer(x, params, state)
    assert_close(y, np.concatenate([np.sin(angles), np.cos(angles)], -1))
    assert params == {}
    assert new["frequencies"] is state["frequencies"]


def test_fourier_features_approximate_the_gaussian_kernel():
    x = np.array([[0.0, 0], [0.03, 0.04], [0.1, 0]])
    y = run(lux.FourierFeatures(2, 40000, scale=3), x)
    assert_close(y @ y[0] / 20000, np.exp(-2 * (np.pi * 3) ** 2 * (x**2).sum(-1)), 0.02)


@pytest.mark.parametrize(
    ("layer", "x", "error", "message"),
    [
        (lux.Embedding(5, 2), [1.0], lux.DTypeError, "integer indices"),
        (lux.Embedding(5, 2), [True], lux.DTypeError, "integer indices"),
        (lux.RotaryPositionalEmbedding(4), normal(2, 3, 4), lux.ShapeError, "batch, time, heads, features"),
        (lux.RotaryPositionalEmbedding(4), normal(2, 3, 1, 6), lux.ShapeError, "4 features"),
        (lux.RotaryPositionalEmbedding(4), (normal(2, 3, 1, 4), [1]), lux.ShapeError, "positions of shape"),
        (lux.FourierFeatures(1, 4, scale=1), normal(5), lux.ShapeError, r"x\[..., None\]"),
    ],
)
def test_bad_inputs(layer, x, error, message):
    with pytest.raises(error, match=f"^{type(layer).__name__}.*{message}"):
        run(layer, x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lux.Embedding(0, 2), "`count`"),
        (lambda: lux.SinusoidalPositionalEmbedding(5), "even `features`"),
        (lambda: lux.SinusoidalPositionalEmbedding(4, min_freq=2), "`min_freq`"),
        (lambda: lux.RotaryPositionalEmbedding(3), "even `features`"),
        (lambda: lux.RotaryPositionalEmbedding(4, base=0), "`base`"),
        (lambda: lux.FourierFeatures(2, 5, scale=1), "even `out_features`"),
        (lambda: lux.FourierFeatures(2, 4, scale=0), "`scale`"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(lux.ArgumentError, match=message):
        make()


FAR = np.concatenate([[0], np.geomspace(1e-19, 1e19, 77), -np.geomspace(1, 1e9, 20)])
FAR_INTEGERS = np.concatenate([np.geomspace(1, 2**31 - 1, 50), -np.geomspace(1, 2**31, 48)]).astype(np.int32)


def assert_right_or_nan(got, want, angles, size=1.0):
    """Require the dtype's rounding, relative to `size`, and NaN only at angles that float64 cannot resolve either."""
    limits, got = jnp.finfo(got.dtype), np.asarray(got, np.float64)
    tolerance = (max(float(limits.eps), 1e-6) + 1e-15 * np.abs(angles)) * size + float(limits.tiny)
    assert np.where(np.abs(angles) < 6e9, np.abs(got - want) <= tolerance, True).all()
    assert np.isnan(got[np.broadcast_to(~(np.abs(angles) < 7e9), got.shape)]).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for numbers that float16 cannot hold
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.int32, jnp.uint8])
@pytest.mark.parametrize("full_turns", [False, True])
def test_sinusoids_at_every_position(dtype, full_turns):
    x = (FAR if jnp.issubdtype(dtype, jnp.floating) else FAR_INTEGERS).astype(dtype)
    layer = lux.SinusoidalPositionalEmbedding(16, scale=1, full_turns=full_turns)
    angles = x.astype(np.float64)[:, None] * np.geomspace(1, 1e-4, 8) * (2 * np.pi if full_turns else 1)
    want = np.hstack([np.sin(angles), np.cos(angles)])
    assert_right_or_nan(lux.apply(layer, x, {}, {})[0], want, np.tile(angles, 2))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("positions", [FAR.astype(np.float32), FAR_INTEGERS], ids=["float", "integer"])
def test_rotations_at_every_position_and_unit(dtype, positions):
    angles = positions.astype(np.float64)[:, None, None] * 1e4 ** (-np.arange(4) / 4)
    for unit in (1e-3, 1, 1e4) if dtype == jnp.float16 else (1e-19, 1, 1e19):
        x = (unit * normal(1, len(positions), 2, 8)).astype(dtype)
        pairs = x[..., :4].astype(np.float64) + 1j * x[..., 4:].astype(np.float64)
        turned = pairs * np.exp(1j * angles)
        got, _ = lux.apply(lux.RotaryPositionalEmbedding(8), (x, positions), {}, {})
        want = np.concatenate([turned.real, turned.imag], axis=-1)
        assert_right_or_nan(got, want, np.tile(angles, 2), np.tile(np.abs(pairs), 2))


def test_derivatives_of_sinusoids_at_far_positions():
    layer, x = lux.SinusoidalPositionalEmbedding(4, min_freq=0.3, scale=1), np.float32([[0], [0.7], [123456.7]])
    frequencies = np.array([1, 0.3])
    angles = x.astype(np.float64) * frequencies
    first = np.hstack([frequencies * np.cos(angles), -frequencies * np.sin(angles)])
    second = np.tile(-(frequencies**2), 2) * np.hstack([np.sin(angles), np.cos(angles)])
    assert_close(jax.vmap(jax.jacrev(lambda t: layer(t, {}, {})[0]))(x[:, 0]), first)
    model = lux.Chain(layer, lux.Flatten())
    (once, twice), _ = lux.derivatives(model, x, *lux.setup(0, model), [(0,), (0, 0)])
    assert_close((once, twice), (first, second))
