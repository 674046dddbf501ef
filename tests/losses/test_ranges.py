"""Every loss and its gradient against float64, over dtypes, units and sizes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_expit, softmax

import luxpy as lux
from tests.helpers import assert_close, normal
from tests.sweep import assert_rounded, complex_step, each_dtype, exact, rounded, units

SHAPE = (3, 5, 4)


def noise(seed):
    return normal(*SHAPE, seed=seed, dtype=float).clip(-3, 3)


def magnitude(x):
    """Return |x| for real x, in a way that a complex step can differentiate."""
    return x * np.sign(x.real)


def positive_part(x):
    return np.where(x.real > 0, x, 0)


def log_one_plus(x):
    """NumPy's `log1p` loses small complex numbers."""
    return np.log1p(x.real) + 1j * x.imag / (1 + x.real) if np.iscomplexobj(x) else np.log1p(x)


def each(x):
    return x.sum((1, 2))


def huber(p, t, delta):
    d = magnitude(p - t)
    return np.where(d.real <= delta, d**2 / 2, delta * (d - delta / 2))


def dice(p, t, smooth):
    return each((p - t) ** 2) / (each(p**2 + t**2) + smooth)


def binary_focal(p, t, gamma, e=0):
    return -t * (1 - p - e) ** gamma * np.log(p + e) - (1 - t) * (p + e) ** gamma * log_one_plus(-p - e)


def smoothed(t):
    return 0.9 * t + 0.1 / 4


def reals(unit):
    return [(unit * noise(0), unit * noise(1)), (unit * noise(0) * (1 + 0.02 * noise(1)), unit * noise(0))]


def positives(unit):
    return [(np.abs(p) + 0.1 * unit, np.abs(t) + 0.1 * unit) for p, t in reals(unit)]


def signs(unit):
    return [(unit * noise(0), np.sign(noise(1)))]


def distances(unit):
    return [(unit * np.abs(noise(0)), noise(1) > 0), (unit * np.abs(noise(0)), np.zeros(SHAPE))]


def chances(unit):
    return [(min(unit, 1) * (0.01 + 0.98 * expit(noise(0))), noise(1) > 0)]


def distributions(unit):
    p = softmax(noise(0), -1) * [1, 1, 1, min(100 * unit, 1)]
    return [(p, softmax(noise(1), -1)), (p, np.eye(4)[noise(1).argmax(-1)])]


# The loss, its terms, and the pairs of a prediction and a target to try in a given unit.
CASES = [
    (lux.MSELoss, lambda p, t: (p - t) ** 2, reals),
    (lux.MAELoss, lambda p, t: magnitude(p - t), reals),
    (lux.HuberLoss, functools.partial(huber, delta=1), reals),
    (functools.partial(lux.HuberLoss, 1e-19), functools.partial(huber, delta=1e-19), reals),
    (lux.MSLELoss, lambda p, t: np.log(p / t) ** 2, positives),
    (functools.partial(lux.MSLELoss, epsilon=1), lambda p, t: log_one_plus((p - t) / (t + 1)) ** 2, positives),
    (lux.PoissonLoss, lambda p, t: p - t * np.log(p), lambda unit: positives(unit)[:1]),
    (lux.RelativeL2Loss, lambda p, t: np.sqrt(each((p - t) ** 2) / each(t**2)), reals),
    (
        functools.partial(lux.RelativeL2Loss, epsilon=0.5),
        lambda p, t: np.sqrt(each((p - t) ** 2)) / (np.sqrt(each(t**2)) + 0.5),
        reals,
    ),
    (lux.DiceCoeffLoss, functools.partial(dice, smooth=1), positives),
    (functools.partial(lux.DiceCoeffLoss, 0), functools.partial(dice, smooth=0), positives),
    (lux.HingeLoss, lambda p, t: positive_part(1 - p * t), signs),
    (lux.SquaredHingeLoss, lambda p, t: positive_part(1 - p * t) ** 2, signs),
    (lux.SiameseContrastiveLoss, lambda p, t: (1 - t) * p**2 + t * positive_part(1 - p) ** 2, distances),
    (
        functools.partial(lux.BinaryCrossEntropyLoss, logits=False),
        lambda p, t: -t * np.log(p) - (1 - t) * log_one_plus(-p),
        chances,
    ),
    (
        functools.partial(lux.BinaryCrossEntropyLoss, logits=False, epsilon=1e-9),
        lambda p, t: -t * np.log(p + 1e-9) - (1 - t) * log_one_plus(1e-9 - p),
        chances,
    ),
    (functools.partial(lux.BinaryFocalLoss, 0.5), functools.partial(binary_focal, gamma=0.5), chances),
    (functools.partial(lux.BinaryFocalLoss, epsilon=1e-3), functools.partial(binary_focal, gamma=2, e=1e-3), chances),
    (
        functools.partial(lux.CrossEntropyLoss, logits=False, label_smoothing=0.1),
        lambda p, t: -(smoothed(t) * np.log(p)).sum(-1),
        distributions,
    ),
    (lux.FocalLoss, lambda p, t: -(t * (1 - p) ** 2 * np.log(p)).sum(-1), distributions),
    (lux.KLDivergenceLoss, lambda p, t: (t * np.log(np.where(t == 0, 1, t) / p)).sum(-1), distributions),
]
each_case = pytest.mark.parametrize(("make", "terms", "pairs"), CASES, ids=[repr(case[0]()) for case in CASES])


@each_dtype
@each_case
def test_values_and_gradients_in_every_unit(make, terms, pairs, dtype):
    @jax.jit
    def measure(p, t):
        return [make(reduction=reduction)(p, t) for reduction in ("none", "sum", "mean")], jax.grad(make())(p, t)

    for unit in units(dtype):
        for pair in pairs(unit):
            p, t = exact(pair := rounded(pair, dtype))
            if np.abs(p).min() == 0 or np.array_equal(p, t):  # too small for float16
                continue
            (none, total, mean), gradient = measure(*pair)
            want = terms(p, t)
            # These two subtract numbers of about 1, or about the unit.
            size = np.abs(want).max() if make in (lux.PoissonLoss, lux.KLDivergenceLoss) else None
            assert_rounded(none, want, dtype, size=size, note=unit)
            if np.abs(want).min() > np.finfo(np.float32).tiny or make is not lux.DiceCoeffLoss:  # no sample is flushed
                assert_rounded(total, want.sum(), dtype, note=unit)
            assert_rounded(mean, want.mean(), dtype, note=unit)
            want = complex_step(lambda p, t=t: terms(p, t).mean(), p)
            assert_rounded(gradient, want, dtype, size=np.abs(want).max(), steps=32, note=unit)


@pytest.mark.parametrize(("dtype", "is_padded"), [(jnp.float16, True), (jnp.float32, False)])
@each_case
def test_a_large_reduction(make, terms, pairs, dtype, is_padded):
    """A sequence has more entries than float16 can count, and most steps of a padded one are masked."""
    p, t = exact(rounded(pairs(1.0)[0], dtype))
    real, length = (10, 20_000) if is_padded else (20_000, 20_000)
    want = terms(*(np.tile(part, (1, real // 5, 1)) for part in (p, t))).mean()
    p, t = (np.tile(part, (1, length // 5, 1)).astype(dtype) for part in (p, t))
    p[:, real:] = np.nan
    got = jax.jit(make())(lux.Padded(p, [real] * 3) if is_padded else p, t)
    assert_rounded(got, want, dtype)


@each_dtype
def test_a_mask_with_more_real_steps_than_half_precision_can_count(dtype):
    p, lengths = rounded(normal(2, 70_000), dtype), [70_000, 33_333]
    real = lux.Padded(p, lengths).mask
    value, gradient = jax.jit(jax.value_and_grad(lambda p: lux.MSELoss()(lux.Padded(p, lengths), 0)))(p)
    assert_rounded(value, (exact(p)[real] ** 2).mean(), dtype)
    assert_rounded(gradient, np.where(real, 2 * exact(p) / sum(lengths), 0), dtype)


def log_softmax(x):
    """Return the logarithm of the softmax, with the digits of a probability near 1."""
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log1p(np.sort(np.exp(shifted), -1)[..., :-1].sum(-1, keepdims=True))


@each_dtype
def test_logits_in_every_unit(dtype):
    @jax.jit
    def measure(p, labels, t):
        results = []
        for loss, target in ((lux.CrossEntropyLoss, labels), (lux.BinaryCrossEntropyLoss, t)):
            gradient = jax.grad(loss(logits=True, reduction="sum"))(p, target)
            results.append((loss(logits=True, reduction="none")(p, target), gradient))
        return results

    for unit, labels in itertools.product([*units(dtype), 10], (noise(0).argmax(-1), noise(1).argmax(-1))):
        p, t = rounded(unit * noise(0), dtype), np.eye(4, dtype=bool)[labels]
        (value, gradient), (binary_value, binary_gradient) = measure(p, labels, t)
        p = exact(p)
        assert_rounded(value, -log_softmax(p)[t].reshape(labels.shape), dtype, steps=32, note=unit)
        assert_rounded(gradient, softmax(p, -1) - t, dtype, size=1, steps=2, note=unit)
        assert_rounded(binary_value, -log_expit(np.where(t, p, -p)), dtype, note=unit)
        assert_rounded(binary_gradient, np.where(t, -expit(-p), expit(p)), dtype, note=unit)


@each_dtype
@pytest.mark.parametrize("logits", [True, False])
def test_many_classes(logits, dtype):
    p, classes = np.full((2, 70_000), 2.0**-17, dtype), 70_000
    got = jax.jit(lux.CrossEntropyLoss(logits=logits, label_smoothing=0.1))(p, np.array([3, 69_999]))
    assert_rounded(got, np.log(classes if logits else 2.0**17), dtype)


inf = np.inf


@each_dtype
@pytest.mark.parametrize(
    ("make", "p", "t", "value", "gradient"),
    [
        (
            functools.partial(lux.BinaryCrossEntropyLoss, logits=True),
            *([-inf, inf, inf, -inf], [0, 1, 0, 1], [0, 0, inf, inf], [0, 0, 1, -1]),
        ),
        (
            functools.partial(lux.CrossEntropyLoss, logits=True),
            *([[inf, 0, -inf], [0, 0, -inf], [0, 0, -inf]], [0, 0, 2], [0, np.log(2), inf]),
            [[0, 0, 0], [-0.5, 0.5, 0], [0.5, 0.5, -1]],
        ),
        (lux.HingeLoss, [inf, -inf, inf], [1, -1, -1], [0, 0, inf], [0, 0, 1]),
        (lux.SquaredHingeLoss, [inf, -inf], [1, -1], [0, 0], [0, 0]),
        (lux.SiameseContrastiveLoss, [inf], [1], [0], [0]),
    ],
)
def test_infinite_predictions(make, p, t, value, gradient, dtype):
    p, t = np.array(p, dtype), np.array(t)
    terms, (total, slope) = jax.jit(
        lambda p: (make(reduction="none")(p, t), jax.value_and_grad(make(reduction="sum"))(p, t))
    )(p)
    assert_rounded(terms, np.array(value), dtype)
    assert_rounded(total, np.sum(value), dtype)
    assert_rounded(slope, np.array(gradient), dtype)


@pytest.mark.parametrize("logits", [[inf, inf, 0], [-inf, -inf, -inf], [np.nan, inf, 0], [0, 1, np.nan]])
def test_logits_that_define_no_probabilities_give_nan(logits):
    loss, logits = lux.CrossEntropyLoss(logits=True), jnp.array([logits])
    assert np.isnan(jax.jit(loss)(logits, np.array([0])))
    assert np.isnan(jax.jit(jax.value_and_grad(loss))(logits, np.array([0]))[0])


@each_dtype
@pytest.mark.parametrize(
    "make", [functools.partial(lux.BinaryCrossEntropyLoss, logits=False), lux.BinaryFocalLoss, lux.PoissonLoss]
)
def test_a_prediction_of_zero_is_the_worst_and_has_a_finite_gradient(make, dtype):
    p, t = np.array([1e-2, 1e-7, 1e-30, 0], dtype), np.ones(4, dtype)
    terms, gradient = exact(jax.jit(lambda p: (make(reduction="none")(p, t), jax.grad(make())(p, t)))(p))
    assert np.isfinite(terms).all()
    assert (np.diff(terms) >= 0).all()
    assert -inf < gradient[-1] < 0


@each_dtype
def test_a_count_of_zero_in_the_logarithmic_error_gets_the_epsilon_of_float32(dtype):
    p, t, e = np.array([0, 2, 0.0]), np.array([0, 0, 2.0]), float(np.finfo(np.float32).eps)
    assert_rounded(
        lux.MSLELoss(reduction="none")(p.astype(dtype), t.astype(dtype)), np.log((p + e) / (t + e)) ** 2, dtype
    )


def test_negative_rates_give_nan():
    assert np.isnan(lux.PoissonLoss()([-1e-4], [1.0]))
    assert np.isnan(lux.MSLELoss()([-2.0], [-2.1]))


def test_dice_has_an_exact_gradient_against_an_empty_mask():
    p = np.full((1, 256, 256), 0.5, np.float32)
    gradient = jax.jit(jax.grad(lux.DiceCoeffLoss()))(p, 0 * p)
    assert_rounded(gradient, np.full(p.shape, 1 / (p.size / 4 + 1) ** 2), jnp.float32)


def test_the_absolute_error_has_no_gradient_at_an_exact_match():
    p = jnp.array([-2.0, 0.0, 2.0])
    assert jax.grad(lux.MAELoss(reduction="sum"), (0, 1))(p, 0 * p)[0].tolist() == [-1, 0, 1]
    assert jax.jacfwd(lux.MAELoss(reduction="sum"), 1)(p, 0 * p).tolist() == [1, 0, -1]


def test_integer_targets_are_not_rounded_to_half_precision():
    assert lux.MAELoss()(jnp.array([256], jnp.bfloat16), np.array([257])) == 1


def test_a_softmax_in_bfloat16_may_pass_one_by_its_own_rounding():
    assert abs(lux.CrossEntropyLoss(logits=False)(jnp.array([[1.008, 0]], jnp.bfloat16), [0])) < 0.01


@pytest.mark.usefixtures("x64")
@each_case
def test_second_derivatives_and_gradients_of_the_target_equal_finite_differences(make, terms, pairs):
    p, t = pairs(1.0)[0]
    d_p, d_t = p * noise(2), t * noise(3) * (pairs not in (signs, distances, chances))  # those targets are codes
    slope = jax.grad(lambda s: make()(p + s * d_p, t + s * d_t))
    first, second = jax.jit(lambda s: jax.jvp(slope, (s,), (1.0,)))(0.0)
    before, here, after = (terms(p + s * d_p, t + s * d_t).mean() for s in (-1e-5, 0, 1e-5))
    assert_close((first, second), ((after - before) / 2e-5, (after - 2 * here + before) / 1e-10), 1e-4)


def test_a_step_on_the_mean_squared_error_costs_what_the_plain_formula_does():
    def cost(loss):
        analysis = jax.jit(jax.value_and_grad(loss)).lower(normal(16, 10), normal(16, 10)).compile().cost_analysis()
        return analysis["flops"], analysis["bytes accessed"]

    assert cost(lux.MSELoss()) == cost(lambda p, t: ((p - t) ** 2).mean())
