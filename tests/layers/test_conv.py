import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from hypothesis import given
from hypothesis import strategies as st

import luxpy as lux
from luxpy.testing import check_layer
from tests.helpers import assert_close, normal


def weighted(layer, seed=1):
    """Random params, the bias too, without compiling the initializers."""
    shapes, _ = jax.eval_shape(lambda: lux.setup(0, layer))
    return {name: normal(*like.shape, seed=seed) for name, like in shapes.items()}


def run(layer, x, params):
    return lux.apply(layer, x, params, {})[0]


def correlate(x, weight, stride, padding, dilation, groups):
    x = np.pad(x.astype(float), [(0, 0), *padding, (0, 0)])
    *kernel, inputs, outputs = weight.shape
    sizes = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(x.shape[1:-1], kernel, stride, dilation, strict=True)]
    y = np.zeros((len(x), *sizes, outputs))
    for at, offset, out in itertools.product(np.ndindex(*sizes), np.ndindex(*kernel), range(outputs)):
        first = out // (outputs // groups) * inputs
        source = np.multiply(at, stride) + np.multiply(offset, dilation)
        y[:, *at, out] += x[:, *source, first : first + inputs] @ weight[*offset, :, out]
    return y


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 3))
    kernel, stride, dilation, room = (draw(st.tuples(*[st.integers(1, most)] * rank)) for most in (3, 3, 2, 4))
    padding = draw(st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * rank))
    space = tuple(d * (k - 1) + r for k, d, r in zip(kernel, dilation, room, strict=True))
    groups = draw(st.sampled_from([2, 1, 3]))
    return space, kernel, {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


@given(geometries())
def test_conv_is_the_sum_and_conv_transpose_its_adjoint(geometry):
    space, kernel, options = geometry
    inputs, outputs = 2 * options["groups"], 3 * options["groups"]
    conv = lux.Conv(inputs, outputs, kernel, use_bias=False, **options)
    axes = zip(space, kernel, options["stride"], options["padding"], options["dilation"], strict=True)
    extra = [(n + sum(pair) - d * (k - 1) - 1) % s for n, k, s, pair, d in axes]
    back = lux.ConvTranspose(outputs, inputs, kernel, use_bias=False, output_padding=extra, **options)
    x, params = normal(2, *space, inputs), weighted(conv)
    want = correlate(x, params["weight"], **options)
    cotangent = normal(*want.shape, seed=2)

    @jax.jit
    def both(x, params, cotangent):
        y, pull = jax.vjp(lambda x, params: run(conv, x, params), x, params)
        adjoint, pull_back = jax.vjp(lambda params: run(back, cotangent, params), params)
        return y, pull(cotangent), (adjoint, *pull_back(x))  # <conv(x), c> = <x, back(c)>, whatever the weight

    y, from_conv, from_transpose = both(x, params, cotangent)
    assert_close(y, want, 1e-4)
    assert_close(from_transpose, from_conv, 1e-4)


@pytest.mark.parametrize("padding", ["same", "valid", "circular"])
@pytest.mark.parametrize(("stride", "dilation"), [((1, 1), (1, 2)), ((2, 3), (1, 1))])
def test_named_paddings_are_flaxs(padding, stride, dilation):
    layer = lux.Conv(4, 6, (4, 3), stride=stride, padding=padding, dilation=dilation, groups=2)
    peer = linen.Conv(6, (4, 3), stride, padding.upper(), None, dilation, 2, precision="highest")
    x, params = normal(2, 7, 6, 4), weighted(layer)
    want = jax.jit(peer.apply)({"params": {"kernel": params["weight"], "bias": params["bias"]}}, x)
    assert_close(run(layer, x, params), want)


@pytest.mark.parametrize("length", [2, 6])
def test_circular_padding_is_periodic_even_for_a_kernel_longer_than_the_input(length):
    layer = lux.Conv(1, 1, (7,), padding="circular", use_bias=False)
    x, params = normal(2, length, 1), weighted(layer)
    assert_close(run(layer, x, params), sum(w * np.roll(x, 3 - i, 1) for i, w in enumerate(params["weight"].ravel())))


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 1, 1), (4, 1, 1), (3, 2, 1), (2, 4, 1), (3, 2, 2)])
def test_same_transposed_multiplies_the_length_and_is_the_adjoint(kernel, stride, dilation):
    options = {"stride": stride, "dilation": dilation, "padding": "same", "use_bias": False}
    conv, back = lux.Conv(2, 3, (kernel,), **options), lux.ConvTranspose(3, 2, (kernel,), **options)
    params, y = weighted(conv), normal(2, 4, 3)
    (want,) = jax.jit(jax.linear_transpose(lambda x: run(conv, x, params), normal(2, 4 * stride, 2)))(y)
    assert_close(run(back, y, params), want)


def test_transposed_bias_and_activation_reach_the_output_padding_too():
    layer = lux.ConvTranspose(1, 1, (1,), lux.relu, stride=2, output_padding=1)
    params = {"weight": np.full((1, 1, 1), 2.0), "bias": np.ones(1)}
    assert run(layer, [[[1.0], [-3.0]]], params).ravel().tolist() == [3, 1, 0, 1]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lux.Conv(2, 4, (3, 2), lux.tanh, stride=(2, 1), padding="circular", groups=2), (2, 4, 3, 2)),
        (lux.Conv(1, 2, (2, 1, 2), padding="same", dilation=2), (1, 3, 2, 3, 1)),
        (lux.ConvTranspose(4, 2, (2,), "gelu", stride=2, padding=((3, 0),), output_padding=1, groups=2), (2, 4, 4)),
    ],
    ids=repr,
)
def test_contract(layer, shape):
    check_layer(layer, normal(*shape))


def assert_uniform(array, bound):
    assert 0.98 * bound < np.abs(array).max() <= bound * (1 + 1e-6)
    assert np.std(array) == pytest.approx(bound / math.sqrt(3), rel=0.06)
    assert abs(np.mean(array)) < 0.1 * bound


def test_initial_distributions():
    params, state = lux.setup(0, lux.Conv(8, 1000, (3, 2), lux.relu, groups=2))
    assert (params["weight"].shape, state) == ((3, 2, 4, 1000), {})
    assert_uniform(params["weight"], math.sqrt(2 * 3 / 24))
    assert_uniform(params["bias"], 1 / math.sqrt(24))
    params, _ = lux.setup(0, lux.ConvTranspose(40, 30, (3, 2), lux.relu, groups=2))
    assert params["weight"].shape == (3, 2, 15, 40)
    assert_uniform(params["weight"], math.sqrt(6 / (6 * 15 + 6 * 40)))
    assert np.asarray(params["bias"]).tolist() == [0] * 30


@pytest.mark.parametrize("kind", [lux.Conv, lux.ConvTranspose])
def test_own_initializers(kind):
    constant = jax.nn.initializers.constant
    params, _ = lux.setup(0, kind(1, 1, (2,), init_weight=constant(2), init_bias=constant(3)))
    assert_close(params, {"weight": np.full((2, 1, 1), 2), "bias": np.full(1, 3)})


@pytest.mark.parametrize("kind", [lux.Conv, lux.ConvTranspose])
@pytest.mark.parametrize(
    ("given", "held"),
    [("uint8", "float32"), ("bool", "float32"), ("float32", "bfloat16"), ("float16", "bfloat16"), ("complex64", "f4")],
)
def test_mixed_dtypes_promote(kind, given, held):
    layer = kind(1, 1, (2,), use_bias=False)
    y = run(layer, jnp.ones((1, 2, 1), given), {"weight": jnp.full((2, 1, 1), 0.25, held)})
    assert y.dtype == jnp.promote_types(given, held)
    assert y.ravel().tolist() == ([0.5] if kind is lux.Conv else [0.25, 0.5, 0.25])


def test_equal_spellings_are_equal_and_print_short():
    plain = lux.Conv(1, 2, (3, 3), lux.relu)
    assert plain == lux.Conv(np.int64(1), 2, [3, 3], "relu", stride=np.array([1, 1]), padding="valid", dilation=(1, 1))
    assert repr(plain) == "Conv(1, 2, (3, 3), relu)"
    assert lux.Conv(1, 2, (3, 3), padding=((1, 1), 1)) == lux.Conv(1, 2, (3, 3), padding=1)
    assert lux.Conv(1, 2, (3, 3), padding=((1, 2), (1, 2))) != lux.Conv(1, 2, (3, 3), padding=(1, 2))


@pytest.mark.parametrize("kind", [lux.Conv, lux.ConvTranspose])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": 5}, r"a tuple for `kernel`.* Write \(5,\) for sequences or \(5, 5\) for images"),
        ({"kernel": ()}, "1 to 3 entries, but got 0"),
        ({"kernel": (3, 3, 4, 6)}, "1 to 3 entries, but got 4"),
        ({"kernel": (0,)}, "`kernel` to be at least 1"),
        ({"in_features": 0}, "`in_features` to be at least 1"),
        ({"groups": 3}, "divide `in_features`, but got 3 groups for 4 channels"),
        ({"groups": 4}, "divide `out_features`"),
        ({"stride": (1, 1)}, "`stride` to have one entry per spatial axis, 1 in all"),
        ({"stride": 0}, "`stride` to be at least 1"),
        ({"dilation": 1.5}, "an integer for `dilation`"),
        ({"padding": (1, 2)}, r"as in \(\(low, high\),\)"),
        ({"padding": ((1, 2, 3),)}, r"an integer or \(low, high\)"),
        ({"padding": -1}, "`padding` to be at least 0"),
        ({"padding": "SAME"}, "Did you mean 'same'"),
        ({"activation": 2}, "activation"),
        ({"use_bias": 0}, "True or False"),
        ({"init_weight": 0.1}, "a function of"),
    ],
)
def test_bad_settings(kind, options, message):
    with pytest.raises(lux.LuxError, match=f"^{kind.__name__} expects .*{message}"):
        kind(**{"in_features": 4, "out_features": 6, "kernel": (3,), **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "circular"}, "one of same, valid"),
        ({"stride": 2, "output_padding": 2}, "below the stride"),
        ({"stride": 2, "output_padding": 1, "padding": "same"}, "no `output_padding`"),
    ],
)
def test_bad_settings_of_the_transpose(options, message):
    with pytest.raises(lux.LuxError, match=message):
        lux.ConvTranspose(1, 1, (3,), **options)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (lux.Conv(3, 4, (3, 3)), (2, 3, 8, 8), r"3 channels on the last axis.*jnp.moveaxis\(x, 1, -1\)"),
        (lux.ConvTranspose(3, 4, (3, 3)), (2, 3, 8, 8), r"jnp.moveaxis\(x, 1, -1\)"),
        (lux.Conv(4, 4, (3,), groups=2), (3, 8, 2), "4 channels on the last axis"),
        (lux.Conv(3, 4, (3, 3)), (8, 8, 3), r"\(batch, height, width, channels\).*x\[None\]"),
        (lux.Conv(1, 4, (3, 3)), (2, 8, 8), r"x\[..., None\]"),
        (lux.Conv(3, 4, (3,)), (2, 8, 8, 3), r"\(batch, length, channels\)"),
        (lux.Conv(3, 4, (3,)), (0, 8, 3), "batch axis is empty"),
        (lux.Conv(3, 4, (3,), padding=2), (2, 0, 3), "length axis is empty"),
        (lux.Conv(3, 4, (3,), dilation=3, padding=1), (2, 4, 3), r"at least \(7,\).*\(4,\), or \(6,\) with padding"),
        (lux.ConvTranspose(3, 4, (3,), padding=2), (2, 2, 3), r"spatial lengths \(0,\)"),
    ],
)
def test_bad_inputs_name_the_layer_and_the_fix(layer, shape, message):
    with pytest.raises(lux.ShapeError, match=f"^layer_1 = Conv.*{message}"):
        run_in_chain(layer, np.ones(shape))


def run_in_chain(layer, x):
    return lux.Chain(layer)(x, {"layer_1": weighted(layer)}, {"layer_1": {}})


def test_padded_sequences_are_refused():
    with pytest.raises(lux.StructureError, match="cannot tell padding from data"):
        run_in_chain(lux.Conv(1, 1, (2,)), lux.Padded(np.ones((2, 3, 1)), [3, 2]))
