import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import luxpy as lux
from tests.helpers import assert_close, normal

ELEMENTWISE = [
    *(lux.MSELoss(), lux.MAELoss(), lux.MSLELoss(), lux.PoissonLoss(), lux.HuberLoss(0.3), lux.HingeLoss()),
    *(lux.SquaredHingeLoss(), lux.SiameseContrastiveLoss(), lux.BinaryFocalLoss(1.5)),
    *(lux.BinaryCrossEntropyLoss(logits=True), lux.BinaryCrossEntropyLoss(logits=False)),
]
OVER_CLASSES = [
    lux.CrossEntropyLoss(logits=True),
    lux.CrossEntropyLoss(logits=False),
    lux.FocalLoss(1.5),
    lux.KLDivergenceLoss(),
]
PER_SAMPLE = [lux.RelativeL2Loss(), lux.DiceCoeffLoss()]


@pytest.mark.parametrize("loss", [*ELEMENTWISE, *PER_SAMPLE, lux.Loss(lambda p, t: (p - t) ** 2)], ids=repr)
@pytest.mark.parametrize("shapes", [((5, 1), (5,)), ((5,), (5, 1)), ((1, 5), (5, 1))])
def test_a_column_against_a_vector_raises(loss, shapes):
    with pytest.raises(lux.ShapeError, match=rf"{type(loss).__name__} expects .* same shape.*will not broadcast"):
        jax.jit(loss)(*map(np.ones, shapes))


@pytest.mark.parametrize("loss", [*ELEMENTWISE, *OVER_CLASSES], ids=repr)
def test_masked_steps_do_not_count_whatever_they_hold(loss):
    p = scipy.special.softmax(normal(2, 3, 4), -1)
    t = np.array([[0, 3, 1], [2, 1, 0]]) if loss in OVER_CLASSES else np.ones_like(p)
    mask = np.array([[True, True, True], [True, False, False]])
    want, want_grad = jax.jit(jax.value_and_grad(loss))(p[mask], t[mask])
    p[~mask], t[~mask] = np.nan, -7
    got, grad = jax.jit(jax.value_and_grad(lambda p: loss(lux.Padded(p, mask=mask), t)))(p)
    assert_close((got, np.asarray(grad)[mask], np.asarray(grad)[~mask]), (want, want_grad, np.zeros((2, 4))))


@given(seed=st.integers(0, 99), scale=st.sampled_from([1e-8, 1.0, 1e8]))
def test_relative_l2_is_each_samples_own_and_has_no_unit(seed, scale):
    p, t = normal(3, 4, 2, seed=seed), normal(3, 4, 2, seed=seed + 1) * np.float32([[[1]], [[10]], [[100]]])
    want = np.linalg.norm(p - t, axis=(1, 2)) / np.linalg.norm(t, axis=(1, 2))
    assert_close(lux.RelativeL2Loss(reduction="none")(p * scale, t * scale), want)


def test_relative_l2_with_a_mask_a_perfect_sample_and_a_zero_target():
    p, t = jnp.array([[3.0, 4, 9], [2, 5, 5]]), lux.Padded([[3, 4, np.nan], [1, np.nan, np.nan]], [2, 1])
    assert_close(jax.value_and_grad(lux.RelativeL2Loss())(p, t), (0.5, np.array([[0, 0, 0], [0.5, 0, 0]])))
    with pytest.raises(lux.RangeError, match="epsilon"):
        lux.RelativeL2Loss()(p, 0 * p)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float64])
def test_labels_of_any_dtype_equal_optax(dtype):
    logits, labels = normal(2, 3, 300), np.array([[0, 255, 1], [2, 1, 0]])
    got = lux.CrossEntropyLoss(logits=True, reduction="none")(logits, labels.astype(dtype))
    assert_close(got, optax.softmax_cross_entropy_with_integer_labels(logits, labels))
    smoothed = optax.smooth_labels(np.eye(300)[labels], 0.2)
    got = lux.CrossEntropyLoss(logits=True, label_smoothing=0.2)(logits, labels.astype(dtype))
    assert_close(got, optax.softmax_cross_entropy(logits, smoothed).mean())


@pytest.mark.parametrize(
    ("loss", "p", "t", "message"),
    [
        *[(loss, np.full((2, 3), 1 / 3), [0, bad], "labels from 0 to 2") for loss in OVER_CLASSES for bad in (3, -1)],
        (lux.CrossEntropyLoss(logits=True), np.ones((2, 3)), [0, 0.5], "integer labels"),
        (lux.CrossEntropyLoss(logits=False), np.array([[2.0, 1.0]]), [0], "logits=True"),
        (lux.BinaryCrossEntropyLoss(logits=False), np.array([-0.1, 0.5]), [0, 1], "logits=True"),
        (lux.BinaryCrossEntropyLoss(logits=True), np.ones(2), [1, 2], "0 and 1"),
        (lux.HingeLoss(), np.ones(2), [0, 1], r"2 \* t - 1"),
    ],
)
def test_a_value_out_of_range_raises_or_under_jit_gives_nan(loss, p, t, message):
    with pytest.raises(lux.RangeError, match=message):
        loss(p, t)
    assert np.isnan(jax.jit(loss)(p, np.array(t)))


@pytest.mark.parametrize(
    ("loss", "p"),
    [
        (lux.BinaryCrossEntropyLoss(logits=True), [[-1e4, 1e4], [1e4, -1e4]]),
        (lux.CrossEntropyLoss(logits=True), [[-np.inf, 1e4], [1e4, -1e4]]),
        *[(loss, [[0.0, 1.0], [1.0, 0.0]]) for loss in (*OVER_CLASSES[1:], ELEMENTWISE[-1], ELEMENTWISE[-3])],
    ],
)
def test_saturated_predictions_stay_finite(loss, p):
    value, grad = jax.jit(jax.value_and_grad(loss))(jnp.array(p), jnp.array([[0.0, 1.0], [0.0, 1.0]]))
    assert 1 < value < np.inf
    assert np.isfinite(grad).all()


def test_integers_booleans_complex_numbers_and_a_plain_number_as_target():
    assert lux.MSELoss()(np.uint8([0, 0]), np.uint8([200, 0])) == 20_000
    assert_close(lux.BinaryCrossEntropyLoss(logits=True)([0.0, 0.0], [True, False]), np.log(2))
    assert lux.MSELoss()(np.array([3 + 4j]), 0) == 25


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lux.MSELoss(reduction="avg"), "mean, sum, none"),
        (lambda: lux.HuberLoss(0), r"HuberLoss expects `delta` to be a number in \(0, inf\)"),
        (lambda: lux.CrossEntropyLoss(logits=None), "True or False"),
        (lambda: lux.CrossEntropyLoss(logits=True)(np.ones((4, 1)), np.zeros(4)), "BinaryCrossEntropyLoss"),
        (lambda: lux.CrossEntropyLoss(logits=True)(np.ones((4, 3)), np.zeros((4, 1))), r"labels of shape \(4,\)"),
        (lambda: lux.FocalLoss()(np.ones((1, 2), np.complex64), [0]), "real numbers"),
        (lambda: lux.MSELoss()((np.ones(2), {}), np.ones(2)), "unpack"),
        (lambda: lux.MSELoss()(np.ones(0), np.ones(0)), "at least one sample"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(lux.LuxError, match=message):
        call()


def test_losses_are_values():
    assert lux.HuberLoss(1) == lux.HuberLoss(1.0) != lux.HuberLoss(2)
    assert lux.HingeLoss() != lux.SquaredHingeLoss()
    assert repr(lux.CrossEntropyLoss(logits=True)) == "CrossEntropyLoss(logits=True)"
    with pytest.raises(TypeError, match="logits"):
        lux.CrossEntropyLoss()


@pytest.mark.parametrize("loss", OVER_CLASSES, ids=repr)
def test_one_samples_label_is_a_label_even_as_a_plain_number(loss):
    p = scipy.special.softmax(normal(2, 3), -1)
    assert_close((loss(p[0], 0) + loss(p[1], 1)) / 2, loss(p, [0, 1]))
    with pytest.raises(lux.ShapeError, match="labels of shape"):
        loss(p, 1)
