"""Masks over any leading axes, and class weights."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import luxpy as lux
from tests.helpers import assert_close, normal

SHAPE = (3, 3, 3, 3)  # equal lengths, so that a mask on the wrong axes raises no error
P, T = (softmax(normal(*SHAPE, seed=seed), axis=-1) for seed in (0, 1))
LABELS, WEIGHTS = T.argmax(axis=-1), np.array([0.5, 0, 4])


def mask_with(axes):
    mask = normal(*SHAPE[:axes], seed=2) > -0.3
    mask[1] = False
    return mask


def spoiled(values, mask, rubbish=np.nan):
    values = values.copy()
    values[~mask] = rubbish
    return values


def relative_square(p, t):
    return ((p - t) / t) ** 2


ELEMENTWISE = [
    (lux.MSELoss(), T),
    (lux.MAELoss(), T),
    (lux.HuberLoss(0.2), T),
    (lux.MSLELoss(), T),
    (lux.PoissonLoss(), T),
    (lux.BinaryCrossEntropyLoss(logits=False), T),
    (lux.BinaryFocalLoss(), T),
    (lux.HingeLoss(), np.sign(T - 0.3)),
    (lux.SquaredHingeLoss(), np.sign(T - 0.3)),
    (lux.SiameseContrastiveLoss(), T),
    (lux.Loss(lux.stepwise(relative_square, scalar_steps=True)), T),
]
OVER_CLASSES = [
    (lux.CrossEntropyLoss(logits=True), LABELS),
    (lux.CrossEntropyLoss(logits=True, weights=WEIGHTS, label_smoothing=0.1), LABELS),
    (lux.FocalLoss(), T),
    (lux.KLDivergenceLoss(), T),
]


@pytest.mark.parametrize(("loss", "target"), ELEMENTWISE + OVER_CLASSES, ids=lambda each: type(each).__name__)
def test_a_masked_loss_is_that_of_the_real_entries(loss, target):
    masks = [mask_with(axes) for axes in ((1, 3) if any(loss is each for each, _ in OVER_CLASSES) else (1, 3, 4))]
    rubbish = 255 if target is LABELS else np.nan

    @jax.jit
    def both(predictions, targets):
        got = list(map(jax.value_and_grad(loss), predictions, targets))
        return got, [jax.value_and_grad(lambda p, mask=mask: loss(p[mask], target[mask]))(P) for mask in masks]

    targets = [lux.Padded(spoiled(target, mask, rubbish), mask=mask) for mask in masks]
    assert_close(*both([spoiled(P, mask) for mask in masks], targets))


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
@pytest.mark.parametrize("loss", [lux.RelativeL2Loss(), lux.DiceCoeffLoss(0)], ids=repr)
def test_a_loss_for_each_sample_leaves_out_a_sample_with_no_real_entry(loss, axes):
    mask = mask_with(axes)
    samples = [(P[i][mask[i]], T[i][mask[i]]) for i in range(3) if mask[i].any()]
    if isinstance(loss, lux.RelativeL2Loss):
        terms = [np.linalg.norm(p - t) / np.linalg.norm(t) for p, t in samples]
    else:
        terms = [1 - 2 * (p * t).sum() / (p**2 + t**2).sum() for p, t in samples]
    value, gradient = jax.jit(jax.value_and_grad(loss))(P, lux.Padded(spoiled(T, mask), mask=mask))
    assert_close(value, np.mean(terms))
    assert np.isfinite(gradient).all()
    assert not gradient[~mask].any()


def test_an_array_with_one_axis_is_one_sample():
    target = lux.Padded([3, np.nan, 4], mask=[True, False, True])
    assert_close(lux.RelativeL2Loss()([3, 9, 5], target), 0.2)
    assert_close(lux.MSELoss()([3, 9, 5], target), 0.5)


def test_masks_of_unequal_rank_both_count():
    rows, pixels = normal(3, 3) > 0, mask_with(3)
    real = rows[..., None] & pixels
    got = lux.MSELoss(reduction="none")(lux.Padded(P, mask=rows), lux.Padded(T, mask=pixels))
    assert_close(got, (P - T) ** 2 * real[..., None])
    assert lux.Padded(T, mask=pixels).lengths.tolist() == pixels.sum(axis=(1, 2)).tolist()


def test_a_users_loss_counts_more_pixels_than_float16_can():
    image = np.ones((1, 300, 300, 1), np.float16)
    loss = lux.Loss(lux.stepwise(relative_square))
    assert_close(jax.jit(loss)(3 * image, lux.Padded(image, mask=image[..., 0] > 0)), 4.0)


def test_a_traced_mask_that_is_not_boolean_gives_nan():
    mask = np.ones(SHAPE[:3])
    mask[1, 2, 0] = 0.5
    assert np.isnan(jax.jit(lambda mask: lux.MSELoss()(P, lux.Padded(T, mask=mask)))(mask))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lux.FocalLoss()(P, lux.Padded(T, mask=T > 0.3)), "without the axis of classes"),
        (lambda: lux.MSELoss()(P[:, :, :1], lux.Padded(T, mask=mask_with(3))), "the same shape"),
        (lambda: lux.Padded(T[:2], mask=np.ones((3, 3), bool)), "leading axes"),
        (lambda: lux.Padded(T, mask=True), "leading axes"),
        (lambda: lux.Loss(relative_square)(P, lux.Padded(T, mask=mask_with(3))), r"lux\.stepwise"),
        (lambda: lux.Loss(lux.stepwise(jnp.vdot))(P, lux.Padded(T, mask=mask_with(3))), "each step alone"),
        (lambda: lux.CrossEntropyLoss(logits=True, weights=[1, 2])(P, LABELS), "3 `weights`"),
        (lambda: lux.CrossEntropyLoss(logits=True, weights=[1, -2]), "not negative"),
        (lambda: lux.CrossEntropyLoss(logits=True, weights=[1, np.inf]), "finite"),
        (lambda: lux.CrossEntropyLoss(logits=True, weights=[0, 0]), "a positive number"),
        (lambda: lux.CrossEntropyLoss(logits=True, weights={0: 1, 1: 2}), "Pass a list"),
        (lambda: jax.jit(lambda w: lux.CrossEntropyLoss(logits=True, weights=w))(WEIGHTS), "outside jit"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(lux.LuxError, match=message):
        call()


@pytest.mark.parametrize("axes", [1, 3])
@pytest.mark.parametrize(
    "layer",
    [lux.Dense(3, 3), lux.BatchNorm(3), lux.MultiHeadAttention(3, 1), lux.Recurrence(lux.GRUCell(3, 3))],
    ids=lambda layer: type(layer).__name__,
)
def test_layers_take_only_a_mask_of_steps(layer, axes):
    with pytest.raises(lux.ShapeError, match="put the mask on the target"):
        jax.eval_shape(lambda: layer(lux.Padded(P[0], mask=mask_with(axes)), *lux.setup(0, layer)))


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_class_weights_equal_their_formula(smoothing):
    one_hot = np.eye(3)[LABELS]
    terms = -(WEIGHTS * (one_hot * (1 - smoothing) + smoothing / 3) * log_softmax(P, axis=-1)).sum(axis=-1)
    for reduction, want in (("none", terms), ("sum", terms.sum()), ("mean", terms.sum() / WEIGHTS[LABELS].sum())):
        loss = lux.CrossEntropyLoss(logits=True, weights=WEIGHTS, label_smoothing=smoothing, reduction=reduction)
        assert_close([loss(P, LABELS), loss(P, one_hot)], [want, want])


def test_a_class_of_weight_zero_costs_nothing():
    loss = lux.CrossEntropyLoss(logits=True, weights=WEIGHTS)
    value, gradient = jax.jit(jax.value_and_grad(loss))(jnp.array([[0, -np.inf, 0]]), np.array([1]))
    assert_close((value, gradient), (0.0, np.zeros((1, 3))))
    assert np.isnan(jax.jit(loss)(P[0, 0], np.array([1, 1, 3])))


def test_equal_weights_are_equal_however_they_are_given():
    losses = [lux.CrossEntropyLoss(logits=True, weights=w) for w in ([1, 2], np.array([1.0, 2]), jnp.array([1, 2]))]
    assert {*losses, pickle.loads(pickle.dumps(losses[0]))} == {losses[0]}
