import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import assert_close, assert_identical, normal

NORMS = [
    lux.BatchNorm(4, lux.tanh),
    lux.InstanceNorm(4, affine=True, track_stats=True),
    lux.GroupNorm(4, 2),
    lux.LayerNorm((3, 4), lux.sigmoid),
    lux.RMSNorm(4),
]


def run(layer, x, **options):
    return lux.apply(layer, x, *lux.setup(0, layer, **options))


@pytest.mark.parametrize("layer", NORMS, ids=repr)
def test_contract(layer):
    lux.testing.check_layer(layer, normal(2, 3, 4))


@pytest.mark.parametrize(
    ("layer", "peer"),
    [
        (lux.BatchNorm(6, track_stats=False), nn.BatchNorm(use_running_average=False, epsilon=1e-5)),
        (lux.InstanceNorm(6, affine=True), nn.InstanceNorm(epsilon=1e-5)),
        (lux.GroupNorm(6, 3), nn.GroupNorm(3, epsilon=1e-5)),
        (lux.LayerNorm((4, 6)), nn.LayerNorm(1e-5, reduction_axes=(-2, -1), feature_axes=(-2, -1))),
        (lux.RMSNorm((4, 6)), nn.RMSNorm(1e-5, reduction_axes=(-2, -1), feature_axes=(-2, -1))),
    ],
    ids=["batch", "instance", "group", "layer", "rms"],
)
def test_equals_flax(layer, peer):
    x = 2 * normal(2, 3, 4, 6) + 1
    params = {name: normal(*leaf.shape, seed=len(name)) for name, leaf in lux.setup(0, layer)[0].items()}
    variables = jax.jit(peer.init)(jax.random.key(0), x) | {"params": params}
    want, _ = jax.jit(lambda: peer.apply(variables, x, mutable=["batch_stats"]))()
    assert_close(lux.apply(layer, x, params, {})[0], want)


def test_initial_trees():
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    assert_identical(
        lux.setup(0, lux.BatchNorm(4)),
        ({"scale": ones, "bias": zeros}, {"running_mean": zeros, "running_var": ones, "mode": lux.Mode()}),
    )
    assert_identical(lux.setup(0, lux.RMSNorm(4)), ({"scale": ones}, {}))
    assert lux.setup(0, lux.InstanceNorm(4)) == lux.setup(0, lux.GroupNorm(4, 2, affine=False)) == ({}, {})


def test_equal_spellings():
    assert lux.LayerNorm(4, "tanh", epsilon=1) == lux.LayerNorm([np.int32(4)], jnp.tanh, epsilon=1.0)
    assert lux.LayerNorm(4) != lux.RMSNorm(4)
    assert repr(lux.InstanceNorm(np.int64(4), affine=np.True_)) == "InstanceNorm(4, affine=True)"


@pytest.mark.parametrize(
    ("layer", "axes"),
    [(lux.BatchNorm(4), (0, 1)), (lux.InstanceNorm(4), 1), (lux.GroupNorm(4, 1), (1, 2)), (lux.LayerNorm(4), 2)],
    ids=["batch", "instance", "group", "layer"],
)
def test_a_large_mean_costs_no_accuracy(layer, axes):
    x = normal(3, 50, 4) + np.float32(1e6)
    exact = x.astype(np.float64)
    want = (exact - exact.mean(axes, keepdims=True)) / np.sqrt(exact.var(axes, keepdims=True) + 1e-5)
    assert_close(run(layer, x)[0], want)
    assert_close(run(layer, np.full_like(x, 12345.678))[0], np.zeros_like(x))


@pytest.mark.parametrize("layer", [lux.BatchNorm(4), lux.GroupNorm(4, 2), lux.LayerNorm(4), lux.RMSNorm(4)], ids=repr)
def test_half_precision_statistics_do_not_overflow(layer):
    x = (1000 * normal(8, 4)).astype(np.float16)
    y, _ = run(layer, x, dtype=jnp.float16)
    assert y.dtype == jnp.float16
    assert_close(y, run(layer, x.astype(np.float32))[0], 1e-3)


@pytest.mark.parametrize(
    "layer", [lux.BatchNorm(4, momentum=0.25), lux.InstanceNorm(4, track_stats=True, momentum=0.25)]
)
def test_running_statistics(layer):
    x, axes = 3 * normal(2, 5, 4) + 2, (0, 1) if isinstance(layer, lux.BatchNorm) else 1
    params, state = lux.setup(0, layer)
    _, state = layer(x, params, state)
    mean, variance = 0.25 * x.mean((0, 1)), 0.75 + 0.25 * x.var(axes, ddof=1).reshape(-1, 4).mean(0)
    assert_close((state["running_mean"], state["running_var"]), (mean, variance))
    y, after = layer(x[:1, :1], params, lux.testmode(state))
    assert_close(y, (x[:1, :1] - mean) / np.sqrt(variance + 1e-5))
    assert all(after[name] is state[name] for name in ("running_mean", "running_var"))


@pytest.mark.parametrize(("inputs", "held"), [(jnp.bfloat16, jnp.float32), (jnp.float32, jnp.bfloat16)])
def test_running_statistics_are_float32_and_do_not_decide_the_output(inputs, held):
    layer = lux.BatchNorm(4)
    params, state = lux.setup(0, layer, dtype=inputs)[0], lux.setup(0, layer, dtype=held)[1]
    for mode in (state, lux.testmode(state)):
        y, new = jax.eval_shape(layer, jnp.ones((3, 4), inputs), params, mode)
        assert (y.dtype, new["running_mean"].dtype, new["running_var"].dtype) == (inputs, jnp.float32, jnp.float32)


def test_no_gradient_flows_through_running_statistics():
    layer = lux.BatchNorm(4)
    params, state = lux.setup(0, layer)

    def later_output(x, state):
        return layer(normal(3, 4, seed=1), params, lux.testmode(layer(x, params, state)[1]))[0].sum()

    def new_state(x, state):
        return sum(leaf.sum() for leaf in jax.tree.leaves(layer(x, params, state)[1]))

    for f, mode in ((later_output, state), (later_output, lux.testmode(state)), (new_state, state)):
        assert not any(leaf.any() for leaf in jax.tree.leaves(jax.jit(jax.grad(f, (0, 1)))(normal(3, 4), mode)))


def test_integers_and_complex_numbers():
    assert_close(run(lux.LayerNorm(2, epsilon=0), np.array([200, 250], np.uint8))[0], np.array([-1.0, 1.0]))
    z = normal(5, 3) + 1j * normal(5, 3, seed=1)
    want = (z - z.mean(0)) / np.sqrt(z.var(0) + 1e-5)
    assert_close(run(lux.BatchNorm(3), z, dtype=jnp.complex64)[0], want)


@pytest.mark.parametrize("layer", [lux.LayerNorm(4), lux.RMSNorm(4)], ids=repr)
def test_padding_has_no_effect(layer):
    x, mask = normal(2, 3, 4), np.array([[True, True, True], [True, False, False]])
    params = jax.tree.map(lambda leaf: leaf + 1, lux.setup(0, layer)[0])
    padded = lux.Padded(np.where(mask[..., None], x, np.nan), mask=mask)
    y, _ = layer(padded, params, {})
    assert_close((y.values, y.mask), (layer(x, params, {})[0] * mask[..., None], mask))
    got = jax.jit(jax.grad(lambda params: layer(padded, params, {})[0].values.sum()))(params)
    assert_close(got, jax.jit(jax.grad(lambda params: layer(x[mask], params, {})[0].sum()))(params))


def test_batch_norm_takes_one_image_and_predicts_one_sample():
    layer = lux.BatchNorm(2, epsilon=0)
    assert_close(run(layer, [[[1, 5], [3, 9]]])[0], np.array([[[-1.0, -1], [1, 1]]]))
    assert_close(lux.predict(layer, [1, 5], *lux.setup(0, layer)), np.array([1.0, 5]))


PADDED = lux.Padded(normal(2, 3, 4), [3, 1])


@pytest.mark.parametrize(
    ("layer", "x", "error", "message"),
    [
        (lux.BatchNorm(4), normal(1, 4), lux.ShapeError, "more than one value per channel.*testmode"),
        (lux.BatchNorm(4), normal(4), lux.ShapeError, "more than one value per channel"),
        (lux.BatchNorm(4, track_stats=False), normal(1, 4), lux.ShapeError, "track running statistics"),
        (lux.BatchNorm(4), normal(0, 4), lux.ShapeError, "axis 0 is empty"),
        (lux.BatchNorm(4), normal(2, 4, 5, 5), lux.ShapeError, r"4 channels.*moveaxis\(x, 1, -1\)"),
        (lux.InstanceNorm(4), normal(5, 4), lux.ShapeError, "3 axes or more"),
        (lux.InstanceNorm(4), normal(5, 1, 4), lux.ShapeError, "more than one value"),
        (lux.InstanceNorm(4), PADDED, lux.StructureError, "padding"),
        (lux.GroupNorm(4, 4), normal(5, 4), lux.ShapeError, "fewer groups"),
        (lux.GroupNorm(4, 2), normal(4), lux.ShapeError, r"x\[None\]"),
        (lux.GroupNorm(4, 2), normal(2, 0, 4), lux.ShapeError, "axis 1 is empty"),
        (lux.GroupNorm(4, 2, affine=False), normal(2, 6), lux.ShapeError, "4 channels"),
        (lux.GroupNorm(4, 2), PADDED, lux.StructureError, "padding"),
        (lux.LayerNorm(4, affine=False), normal(4, 3), lux.ShapeError, "moveaxis"),
        (lux.LayerNorm((3, 4)), normal(4), lux.ShapeError, r"trailing axes of shape \(3, 4\)"),
        (lux.LayerNorm((3, 4)), PADDED, lux.ShapeError, r"within one step.*Use \(4,\)"),
        (lux.RMSNorm((2, 3, 4)), PADDED, lux.ShapeError, "within one step"),
        (lux.RMSNorm(3), lux.Padded(normal(2, 3), [3, 1]), lux.ShapeError, "batch, time, features"),
    ],
)
def test_bad_inputs(layer, x, error, message):
    with pytest.raises(error, match=rf"^norm = {type(layer).__name__}\(.*\) expects .*{message}"):
        run(lux.Chain(norm=layer), x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lux.GroupNorm(6, 4), "divide `features`, but got 4 groups for 6 channels"),
        (lambda: lux.GroupNorm(6, 0), "`groups`"),
        (lambda: lux.BatchNorm(0), "`features`"),
        (lambda: lux.BatchNorm(4, momentum=1.5), "`momentum`"),
        (lambda: lux.InstanceNorm(4, epsilon=-1), "`epsilon`"),
        (lambda: lux.LayerNorm(1), "more than one value"),
        (lambda: lux.RMSNorm(()), "`shape`"),
        (lambda: lux.LayerNorm(4, 1e-5), "`activation`"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(lux.ArgumentError, match=message):
        make()
