"""Every norm and its gradient against float64, over dtypes, units and sizes."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import luxpy as lux
from tests.helpers import assert_close, assert_identical, normal
from tests.sweep import assert_rounded, complex_step, each_dtype, exact, rounded, units


def standard(x, epsilon, *, axes, center=True):
    x = x - x.mean(axes, keepdims=True) * center
    return x / np.sqrt((x**2).mean(axes, keepdims=True) + epsilon)


def grouped(x, epsilon):
    return np.concatenate([standard(part, epsilon, axes=(1, 2)) for part in np.split(x, 2, -1)], -1)


NORMS = {
    "batch": (functools.partial(lux.BatchNorm, 4, track_stats=False), functools.partial(standard, axes=(0, 1))),
    "instance": (functools.partial(lux.InstanceNorm, 4, affine=True), functools.partial(standard, axes=1)),
    "group": (functools.partial(lux.GroupNorm, 4, 2), grouped),
    "layer": (functools.partial(lux.LayerNorm, 4), functools.partial(standard, axes=2)),
    "rms": (functools.partial(lux.RMSNorm, 4), functools.partial(standard, axes=2, center=False)),
}
each_norm = pytest.mark.parametrize(("make", "formula"), NORMS.values(), ids=NORMS)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(layer, x, params, cotangent):
    y, pullback = jax.vjp(lambda x, params: layer(x, params, {})[0], x, params)
    return y, *pullback(cotangent)


@each_dtype
@each_norm
@pytest.mark.parametrize("epsilon", [1e-5, 0])
def test_values_and_gradients_in_every_unit(make, formula, epsilon, dtype):
    layer, cotangent = make(epsilon=epsilon), rounded(normal(2, 5, 4, seed=1) / 1000, dtype)
    params = lux.setup(0, layer, dtype=dtype)[0]
    for unit in [*units(dtype), *[1e-25, 1e25] * (dtype != jnp.float16)]:
        x = rounded(unit * (normal(2, 5, 4) + 1), dtype)
        y, gradient, _ = with_gradients(layer, x, params, cotangent)
        want = formula(exact(x), epsilon)
        assert_rounded(y, want, dtype, size=np.abs(want).max(), note=unit)
        want = complex_step(lambda x: (formula(x, epsilon) * exact(cotangent)).sum(), exact(x))
        assert_rounded(gradient, want, dtype, size=np.abs(want).max(), note=unit)


@each_dtype
@each_norm
def test_a_large_reduction_and_the_gradients_of_the_params(make, formula, dtype):
    layer, x = make(), rounded(normal(2, 40_000, 4) + 10, dtype)
    cotangent = np.full(x.shape, 0.1, dtype)
    y, _, gradients = with_gradients(layer, x, lux.setup(0, layer, dtype=dtype)[0], cotangent)
    want = formula(exact(x), 1e-5)
    assert_rounded(y, want, dtype, size=1)
    sums = {"scale": (exact(cotangent) * want).sum((0, 1)), "bias": exact(cotangent).sum((0, 1))}
    for name, gradient in gradients.items():
        assert_rounded(gradient, sums[name], dtype, size=exact(cotangent).sum((0, 1)))


@given(mantissa=st.floats(-9, 9), exponent=st.integers(-19, 19))
def test_a_constant_input_gives_zeros_in_any_unit(mantissa, exponent):
    x = np.full((1, 777), mantissa * 10.0**exponent, np.float32)
    y, gradient, _ = with_gradients(lux.LayerNorm(777, affine=False), x, {}, normal(1, 777))
    assert not y.any()
    assert_close(gradient * np.sqrt(1e-5), normal(1, 777) - normal(1, 777).mean())


@each_norm
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_an_entry_that_is_not_finite_spoils_all_that_share_its_statistics(make, formula, bad):
    layer, x = make(), normal(2, 5, 4)
    x[0, 0, 0] = np.nan
    spoiled = np.isnan(formula(x, 1e-5))
    x[0, 0, 0] = bad
    y = with_gradients(layer, x, lux.setup(0, layer)[0], x)[0]
    assert np.array_equal(~np.isfinite(y), spoiled)


@pytest.mark.usefixtures("x64")
def test_complex_numbers():
    def plain(z):
        z = z - z.mean()
        return z / jnp.sqrt((z.real**2 + z.imag**2).mean() + 1e-5)

    z, d_z = (normal(5, seed=seed, dtype=float) + 1j * normal(5, seed=seed + 1) for seed in (0, 2))
    got, want = (jax.jit(lambda f=f: jax.jvp(f, (z,), (d_z,)))() for f in (lux.kernels.layer_norm, plain))
    assert_close(got, want, 1e-12)


@pytest.mark.filterwarnings("error")
@each_dtype
@pytest.mark.parametrize(("kernel", "axes"), [(lux.kernels.batch_norm, (0, 1)), (lux.kernels.instance_norm, 1)])
def test_running_statistics_in_float32_hold_in_every_unit(kernel, axes, dtype):
    @jax.jit
    def measure(x):
        running = kernel(x, None, None, jnp.zeros(4), jnp.ones(4), momentum=1)[1:]
        return running, kernel(x, None, None, *running, training=False)[0]

    for unit in units(dtype):
        x = rounded(unit * (normal(2, 50, 4) + 1), dtype)
        (mean, variance), y = measure(x)
        assert_rounded(mean, exact(x).mean((0, 1)), jnp.float32, note=unit)
        want = exact(x).var(axes, ddof=1).reshape(-1, 4).mean(0)
        assert_rounded(variance, want, jnp.float32, size=want + 1e-32, note=unit)  # a sample's own may be flushed
        want = (exact(x) - exact(mean)) / np.sqrt(want + 1e-5)
        assert_rounded(y, want, dtype, note=unit)


@pytest.mark.parametrize(
    ("dtype", "momentum", "message"),
    [
        (jnp.bfloat16, 0.011, r"bfloat16.*stall.*lux\.f32\(state\)"),
        (jnp.float16, 0.99, r"float16.*lux\.f32\(state\)"),
        (jnp.float32, 1e-6, "float32.*larger momentum"),
    ],
)
def test_running_statistics_that_can_stall_are_refused_wherever_they_train(dtype, momentum, message):
    model, x = lux.BatchNorm(1, momentum=momentum), np.array([[9], [11]], dtype)
    params, state = lux.setup(0, model, dtype=dtype)
    state = jax.tree.map(lambda leaf: leaf.astype(dtype), state)
    run = lux.TrainState.create(model, params, state, optax.sgd(0.1))
    for train in (
        lambda: model(x, params, state),
        lambda: lux.apply(model, x, params, state),
        lambda: lux.fit(run, lux.MSELoss(), (x, x), steps=2, progress=False),
        lambda: lux.kernels.instance_norm(x[None], None, None, *[np.ones(1, dtype)] * 2, momentum=momentum),
    ):
        with pytest.raises(lux.DTypeError, match=message):
            train()


def test_running_statistics_do_not_stall_in_a_model_of_half_precision():
    model, x = lux.BatchNorm(1, momentum=0.01), jnp.array([[9.0], [11.0]], jnp.bfloat16)
    params, state = lux.setup(0, model, dtype=jnp.bfloat16)
    with warnings.catch_warnings(action="error"):
        lux.predict(model, x, params, state)
        lux.testing.check_layer(model, normal(3, 1), skip=["pickle", "scan", "jit", "vmap", "vector", "derivatives"])
        state, y = jax.lax.scan(lambda state, _: model(x, params, state)[::-1], state, length=1500)
    assert y.dtype == jnp.bfloat16
    assert_close((state["running_mean"][0], state["running_var"][0]), (10, 2), 1e-4)


def test_a_file_with_statistics_and_carries_in_half_precision_opens_with_a_template(tmp_path):
    model = lux.Chain(lux.Standardize(1, 2), lux.BatchNorm(2), lux.StatefulRecurrentCell(lux.LSTMCell(2, 2), 1))
    trees = lux.setup(0, model, dtype=jnp.bfloat16)
    lux.save(tmp_path / "old", lux.bf16(trees))
    assert_identical(lux.load(tmp_path / "old", trees), trees)
    with pytest.raises(lux.CheckpointError, match="wrong type"):
        lux.load(tmp_path / "old", lux.f32(trees))


def test_a_running_variance_that_overflowed_predicts_nan():
    dtype = jnp.float32
    model, x = lux.BatchNorm(1), rounded(1e21 * normal(8, 1), dtype)
    params, state = lux.setup(0, model, dtype=dtype)
    assert np.isnan(exact(lux.predict(model, x, params, lux.apply(model, x, params, state)[1]))).all()


@each_dtype
def test_weight_norm_in_every_unit(dtype):
    def formula(v):
        return exact(g) * v / np.sqrt((v**2).sum(0))

    layer, g = lux.WeightNorm(lux.Dense(6, 2, use_bias=False)), rounded(np.array([2, 0.5]), dtype)
    x, cotangent = np.eye(6, dtype=dtype), rounded(normal(6, 2, seed=1) / 100, dtype)
    for unit in units(dtype):
        v = rounded(unit * normal(6, 2), dtype)
        y, _, gradients = with_gradients(layer, x, {"weight_g": g, "weight_v": v}, cotangent)
        assert_rounded(y, formula(exact(v)), dtype, note=unit)
        want = complex_step(lambda v: (formula(v) * exact(cotangent)).sum(), exact(v))
        assert_rounded(gradients["weight_v"], want, dtype, size=np.abs(want).max(), note=unit)
        initial = lux.WeightNorm(lux.Dense(6, 2, init_weight=jax.nn.initializers.constant(v)))
        length = lux.setup(0, initial, dtype=dtype)[0]["weight_g"]
        assert_rounded(length, np.linalg.norm(exact(v), axis=0), dtype, note=unit)


@each_dtype
@pytest.mark.parametrize("inverse", [False, True])
def test_standardize_in_every_unit(inverse, dtype):
    layer = lux.Standardize(0, 1, inverse=inverse)
    for unit in units(dtype):
        state = rounded({"mean": -5 * unit, "std": 1.7 * unit}, dtype)
        x = rounded((normal(50) + 3) * (1 if inverse else unit), dtype)
        mean, std = exact((state["mean"], state["std"]))
        want = exact(x) * std + mean if inverse else (exact(x) - mean) / std
        assert_rounded(lux.predict(layer, x, {}, state), want, dtype, size=np.abs(want).max(), note=unit)


@pytest.mark.parametrize(("mean", "std"), [(0, 1e5), (0, 1e-7), (1e5, 1e4)])
def test_statistics_beyond_the_range_of_the_dtype_are_refused(mean, std):
    layer = lux.Standardize(mean, std)
    trees = lux.setup(0, layer, dtype=jnp.float16)
    assert_close(layer(np.float32([mean + std]), *trees)[0], np.ones(1))
    with pytest.raises(lux.DTypeError, match="within the range of float16"):
        layer(np.ones(1, np.float16), *trees)


def test_a_deviation_that_overflowed_in_a_cast_is_refused():
    model = lux.Standardize(0, 1e5)
    with pytest.raises(lux.DTypeError, match="within the range of float16"):
        lux.predict(model, np.float16([1e4]), *lux.f16(lux.setup(0, model)))
