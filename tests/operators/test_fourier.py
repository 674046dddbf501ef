import itertools

import jax
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import assert_close, normal


def by_fft(x, weight, modes):
    axes, weight = tuple(range(1, x.ndim - 1)), np.asarray(weight[0]) + 1j * np.asarray(weight[1])
    spectrum = np.fft.fftn(x, axes=axes)
    kept = np.zeros((*x.shape[:-1], weight.shape[-1]), complex)
    ranges = [*(range(1 - m, m) for m in modes[:-1]), range(modes[-1])]
    for k, matrix in zip(itertools.product(*ranges), weight.reshape(-1, *weight.shape[-2:]), strict=True):
        kept[:, *k] = spectrum[:, *k] @ matrix * (2 if k[-1] else 1)
    return np.fft.ifftn(kept, axes=axes).real


def wave(frequencies, size):
    grid = np.stack(np.meshgrid(*[np.arange(size) / size] * len(frequencies), indexing="ij"), axis=-1)
    return np.cos(2 * np.pi * grid @ np.array(frequencies) + 0.3)[None, ..., None]


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lux.SpectralConv(2, 3, (2, 2)), normal(2, 4, 5, 2)),
        (lux.FourierNeuralOperator(1, 2, 2, 2, layers=2), normal(2, 4, 1)),
        (lux.FourierNeuralOperator(1, 1, 2, 2, layers=1, grid=True, padding=0.3), normal(2, 4, 1)),
    ],
)
def test_they_keep_the_contract(model, x):
    lux.testing.check_layer(model, x)


@pytest.mark.parametrize(
    ("modes", "grid"), [((3,), (8,)), ((3,), (5,)), ((1,), (1,)), ((3, 2), (6, 7)), ((2, 3, 2), (4, 5, 6))]
)
def test_spectral_conv_equals_numpys_dft(x64, modes, grid):
    model, x = lux.SpectralConv(2, 3, modes), normal(2, *grid, 2, dtype=float)
    params, state = lux.setup(0, model, dtype=float)
    assert_close(lux.predict(model, x, params, state), by_fft(x, params["weight"], modes), 1e-12)


def test_unit_weights_keep_the_low_frequencies_of_either_sign_and_drop_the_rest():
    model = lux.SpectralConv(1, 1, (3, 2))
    params = {"weight": np.stack([np.ones((5, 2, 1, 1)), np.zeros((5, 2, 1, 1))])}
    for k in itertools.product(range(-3, 4), range(3)):
        assert_close(lux.predict(model, wave(k, 8), params, {}), wave(k, 8) * (abs(k[0]) < 3 and k[1] < 2))


def test_one_function_gives_one_answer_at_every_resolution():
    for model, sizes in (
        (lux.SpectralConv(1, 2, (3, 3)), (5, 20)),
        (lux.FourierNeuralOperator(1, 1, 4, (3, 3), layers=2), (48, 96)),
    ):
        params, state = lux.setup(0, model)
        coarse, fine = (lux.predict(model, wave((-2, 1), n) + wave((1, 0), n), params, state) for n in sizes)
        stride = sizes[1] // sizes[0]
        assert_close(coarse, fine[:, ::stride, ::stride])
        assert np.std(coarse) > 0.01


def test_the_operator_equals_its_formula():
    model, x = lux.FourierNeuralOperator(2, 1, 3, (2, 1, 2), layers=2, activation="tanh"), normal(2, 3, 2, 4, 2)
    params, state = lux.setup(0, model)

    def dense(x, params):
        return x @ np.asarray(params["weight"]) + np.asarray(params["bias"])

    def block(x, params):
        return by_fft(x, params["spectral"]["weight"], (2, 1, 2)) + dense(x, params["pointwise"])

    hidden = block(np.tanh(block(dense(x, params["lift"]), params["block_1"])), params["block_2"])
    want = dense(np.tanh(dense(hidden, params["project"]["layer_1"])), params["project"]["layer_2"])
    assert_close(lux.predict(model, x, params, state), want)
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype("float32")}


def test_integer_and_complex_inputs():
    model, x = lux.SpectralConv(1, 1, 2), np.arange(8).reshape(2, 4, 1)
    params, state = lux.setup(0, model)
    want = by_fft(x, params["weight"], (2,))
    assert_close(lux.predict(model, x, params, state), want)
    assert_close(lux.predict(model, x * (1 + 2j), params, state), want * (1 + 2j))


def test_equal_spellings_are_equal():
    assert lux.SpectralConv(1, 2, 3) == lux.SpectralConv(np.int64(1), 2, [3])
    assert lux.FourierNeuralOperator(1, 1, 4, 3) == lux.FourierNeuralOperator(1, 1, 4, (3,), activation="gelu")


@pytest.mark.parametrize(
    ("modes", "shape", "text"),
    [
        (3, (2, 4, 1), r"at least \(5,\).*at most \(2,\) modes"),
        ((3, 2), (2, 4, 9, 1), r"at least \(5, 3\)"),
        (3, (2, 8, 8, 1), "one entry per spatial axis"),
        (3, (8, 1), "a batch axis"),
        (3, (2, 1, 8), "1 features on the last axis"),
        ((), (2, 1), "1 to 3 axes"),
        ((2, 2, 2, 2), (1, 3, 3, 3, 3, 1), "1 to 3 axes"),
        (0, (2, 8, 1), "at least 1"),
    ],
)
def test_bad_modes_and_grids_are_refused(modes, shape, text):
    def call():
        model = lux.SpectralConv(1, 1, modes)
        return model(normal(*shape), *jax.eval_shape(lambda: lux.setup(0, model)))

    with pytest.raises(lux.LuxError, match=text):
        call()


@pytest.mark.parametrize(
    ("modes", "grid", "padding"),
    [((3,), (8,), 0.25), ((3,), (4,), 0.25), ((3, 2), (6, 4), 0.5), ((2, 3, 2), (2, 3, 4), 1)],
)
def test_padding_equals_zeros_beyond_the_grid(x64, modes, grid, padding):
    model, x = lux.SpectralConv(2, 3, modes, padding=padding), normal(2, *grid, 2, dtype=float)
    params, state = lux.setup(0, model, dtype=float)
    longer = np.pad(x, [(0, 0), *((0, int(size * padding)) for size in grid), (0, 0)])
    want = by_fft(longer, params["weight"], modes)[:, *map(slice, grid)]
    assert_close(lux.predict(model, x, params, state), want, 1e-12)


def test_padding_that_is_no_whole_number_of_points_gives_one_answer_at_every_resolution():
    model = lux.SpectralConv(1, 2, (3, 3), padding=0.13)
    params, state = lux.setup(0, model)

    def bump(size):  # it is smooth and ends within the grid, so that even a coarse sum is its integral
        along = np.exp(-(((np.arange(size) / size - 0.5) / 0.12) ** 2))
        return 10 * np.outer(along, along)[None, ..., None]

    coarse, fine = (lux.predict(model, bump(size), params, state) for size in (17, 51))
    assert_close(coarse, fine[:, ::3, ::3])
    assert np.std(coarse) > 0.1


@pytest.mark.parametrize("grid", [(4, 6), (7, 5)])
def test_grid_appends_the_coordinates(grid):
    model = lux.FourierNeuralOperator(1, 2, 3, (2, 2), layers=1, grid=True, padding=0.25)
    by_hand = lux.FourierNeuralOperator(3, 2, 3, (2, 2), layers=1, padding=0.25)
    x = normal(2, *grid, 1) > 0
    coordinates = np.broadcast_to(np.moveaxis(np.indices(grid), 0, -1) / grid, (2, *grid, 2))
    want = lux.predict(by_hand, np.concatenate([x, coordinates], axis=-1), *lux.setup(0, by_hand))
    assert_close(lux.predict(model, x, *lux.setup(0, model)), want)


@pytest.mark.parametrize(
    ("options", "shape", "text"),
    [
        ({"padding": 8}, (2, 8, 1), "not a number of points"),
        ({"padding": -0.1}, (2, 8, 1), "`padding`"),
        ({"grid": "yes"}, (2, 8, 1), "`grid`"),
        ({"grid": True}, (2, 8, 2), "expects 1 features"),
        ({"grid": True}, (2, 8, 8, 1), "one entry per spatial axis"),
        ({"padding": 0.25}, (2, 3, 1), r"at least \(4,\).*at most \(2,\) modes"),
    ],
)
def test_a_bad_grid_or_padding_is_refused(options, shape, text):
    def call():
        model = lux.FourierNeuralOperator(1, 1, 2, 3, layers=1, **options)
        return jax.eval_shape(lambda: model(normal(*shape), *lux.setup(0, model)))

    with pytest.raises(lux.LuxError, match=text):
        call()
