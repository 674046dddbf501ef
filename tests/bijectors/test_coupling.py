import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import luxpy as lux
from luxpy import bijectors as bj
from luxpy.bijectors import with_logabsdet_jacobian
from luxpy.testing import check_bijector, check_layer
from tests.helpers import assert_close, assert_identical, normal

MASK = [False, True, False]
X = normal(4, 3)


def run(b, x, params=None):
    trees = lux.setup(0, b)
    return jax.jit(b.with_logabsdet_jacobian)(x, params or trees[0], trees[1])[0]


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 4), (3, 4), (1, 6), (3, 6)])
def test_affine_coupling_is_the_papers_formula_at_every_width(inputs, outputs):
    b = bj.AffineCoupling(MASK, lux.Dense(inputs, outputs))
    weight, bias = normal(inputs, outputs, seed=1), normal(outputs, seed=2)
    shift, log_scale = np.split((X[:, 1:2] if inputs == 1 else X * MASK) @ weight + bias, 2, axis=-1)
    if outputs == 6:
        shift, log_scale = shift[:, ::2], log_scale[:, ::2]
    want = X.copy()
    want[:, ::2] = X[:, ::2] * np.exp(log_scale) + shift
    assert_close(run(b, X, {"conditioner": {"weight": weight, "bias": bias}}), (want, log_scale.sum(-1)))


@pytest.mark.parametrize("join", [tuple, lambda parts: jnp.stack(parts, -1), lambda parts: jnp.concatenate(parts, -1)])
def test_a_function_may_give_shift_and_log_scale_in_three_forms(join):
    b = bj.AffineCoupling(np.array([0, 1, 0]), lambda kept: join([kept * jnp.array([1, 2]), kept * jnp.array([3, 4])]))
    assert_close(run(b, jnp.array([1, 0.5, 2])), (np.array([np.exp(1.5) + 0.5, 0.5, 2 * np.exp(2) + 1]), 3.5))


@pytest.mark.parametrize(
    "b",
    [
        bj.AffineCoupling(MASK, lux.MLP((3, 4, 6))),
        bj.SplineCoupling(MASK, lux.MLP((1, 4, 22)), 4, bound=1.5),
        bj.SplineCoupling(MASK, lux.Dense(3, 21), 2),
    ],
    ids=["affine", "spline", "spline with end slopes"],
)
def test_against_the_jacobian(b):
    check_bijector(b, normal(2, 8, 3))


def test_the_layer_contract_in_both_directions():
    b = bj.Compose(bj.AffineCoupling(MASK, lux.Dense(3, 6, lux.tanh)), bj.SplineCoupling(MASK, lux.Dense(1, 10), 2))
    check_layer(bj.Flow(bj.Compose(b, bj.Inverse(b)), 3), X)


@jax.jit
def spline(logits, x):
    """Map the numbers `x` by the one spline of 4 bins that has these logits."""
    b = bj.SplineCoupling([True, False], lambda kept: jnp.broadcast_to(logits, (len(kept), len(logits))), 4)
    pairs = [with_logabsdet_jacobian(way, jnp.stack([x, x], -1)) for way in (b, bj.Inverse(b))]
    return [(y[:, 1], logdet) for y, logdet in pairs]


def test_spline_is_the_papers_formula(x64):
    logits, x = normal(11, dtype=float), np.linspace(-2.99, 2.99, 40)
    xs, ys = (np.cumsum([-3, *6 * (0.001 + 0.996 * special.softmax(part))]) for part in (logits[:4], logits[4:8]))
    slopes = np.array([1, *0.001 + np.log1p(np.exp(logits[8:]) * np.expm1(0.999)), 1])
    k = np.searchsorted(xs, x) - 1
    t, s = (x - xs[k]) / np.diff(xs)[k], (np.diff(ys) / np.diff(xs))[k]
    denominator = s + (slopes[k + 1] + slopes[k] - 2 * s) * t * (1 - t)
    want = ys[k] + np.diff(ys)[k] * (s * t**2 + slopes[k] * t * (1 - t)) / denominator
    assert_close(spline(logits, x)[0][0], want, 1e-12)
    assert_close(spline(logits, want)[1][0], x, 1e-12)


POINTS = np.float32([-1e30, -50, -3, *np.linspace(-2.9999, 2.9999, 41), -2.994, 2.994, 3, 50, 1e30])


def test_zero_logits_give_the_identity_also_at_the_knots():
    assert_close(spline(np.zeros(11, np.float32), POINTS), [(POINTS, 0 * POINTS)] * 2)
    slopes = jax.jit(jax.grad(lambda x: sum(y.sum() for y, _ in spline(jnp.zeros(11), x))))
    assert_close(slopes(jnp.array([-3, -1.5, 0, 1.5, 3])), np.full(5, 2))


@jax.jit
def spline_gradients(logits, x):
    return jax.grad(lambda *args: sum(leaf.sum() for leaf in jax.tree.leaves(spline(*args))), (0, 1))(logits, x)


def test_extreme_logits_and_far_inputs_stay_finite():
    outside, order = np.abs(POINTS) >= 3, np.argsort(POINTS)
    for logits in np.random.default_rng(0).choice(np.float32([-50, 0, 50]), (300, 11)):
        results = jax.device_get(spline(logits, POINTS))
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((results, spline_gradients(logits, POINTS))))
        for y, logdet in results:
            assert_identical((y[outside], logdet[outside]), (POINTS[outside], np.zeros(6, np.float32)))
            assert np.diff(y[order]).min() > -1e-6


@given(st.lists(st.floats(-50, 50), min_size=11, max_size=11))
def test_any_spline_is_undone(logits):
    with jax.enable_x64():
        logits, x = np.array(logits), POINTS.astype(float)
        (y, logdet), _ = spline(logits, x)
        assert_close(spline(logits, y)[1], (x, -logdet), 1e-6)


def test_nan_goes_through_a_spline():
    assert np.isnan(spline(np.zeros(11, np.float32), np.full_like(POINTS, np.nan))).all()


def test_spline_logits_may_come_by_feature_and_for_all_features():
    logits = normal(4, 3, 5)
    forms = logits[:, ::2].reshape(4, 10), logits[:, ::2], logits.reshape(4, 15), logits
    first, *rest = [run(bj.SplineCoupling(MASK, lambda _, form=form: form, 2), X) for form in forms]
    assert_close(rest, [first] * 3)


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (bj.AffineCoupling([True, False], lux.Dense(1, 2)), "expects 2 features, one per entry of its mask"),
        (bj.AffineCoupling(MASK, lux.Dense(1, 2)), "Give the conditioner 4 outputs"),
        (bj.AffineCoupling(MASK, lux.Dense(1, 3)), "Give the conditioner 4 outputs"),
        (
            bj.AffineCoupling(MASK, lambda kept: (kept, kept)),
            "a pair of arrays, each with one number for each of the 2",
        ),
        (bj.AffineCoupling(MASK, lambda kept: kept.sum()), r"but got shape \(\)"),
        (bj.AffineCoupling(MASK, lux.Dense(2, 2)), r"layer_1.conditioner = Dense(?s:.*)the 1 features where the mask"),
        (
            bj.AffineCoupling(MASK, lux.Chain(lux.Dense(3, 5), lux.Dense(6, 4))),
            r"With all 3 features.*layer_2 = Dense\(6, 4",
        ),
        (bj.SplineCoupling(MASK, lux.Dense(1, 24), 4), r"3 \* bins - 1 = 11 logits.*22 outputs"),
    ],
)
def test_widths_that_do_not_fit(b, message):
    with pytest.raises(lux.ShapeError, match=message):
        run(bj.Compose(b), X)


@pytest.mark.parametrize("mask", [[True, True], [0, 0], [], [0, 2], [0.5, 1], [[True, False]], True, lux.Dense(1, 2)])
def test_bad_masks(mask):
    with pytest.raises(lux.ArgumentError, match="AffineCoupling expects a constant `mask`"):
        bj.AffineCoupling(mask, lux.Dense(1, 2))


def test_settings():
    assert bj.AffineCoupling(jnp.array([1.0, 0.0]), jnp.sin) == bj.AffineCoupling([True, False], jnp.sin)
    with pytest.raises(lux.ArgumentError, match="`bins` to be at least 2"):
        bj.SplineCoupling(MASK, lux.Dense(1, 4), 1)
    with pytest.raises(lux.ArgumentError, match="`bound`"):
        bj.SplineCoupling(MASK, lux.Dense(1, 10), 2, bound=0)
