import math
from fractions import Fraction

import jax
import numpy as np
import pytest

import luxpy as lux
from luxpy.testing import check_layer
from tests.helpers import assert_close, normal


def run(layer, x):
    return layer(x, {}, {})[0]


def resize(values, *args, **options):
    return np.asarray(run(lux.Upsample(*args, **options), np.reshape(values, (1, -1, 1)))).ravel()


@pytest.mark.parametrize(
    ("n", "options", "want"),
    [
        (3, {"scale": 2}, [0, 0, 1, 1, 2, 2]),
        (3, {"size": (5,)}, [0, 0, 1, 1, 2]),
        (5, {"scale": 1.5}, [0, 0, 1, 2, 2, 3, 4]),
        (5, {"size": (7,)}, [0, 0, 1, 2, 2, 3, 4]),
        (3, {"scale": 1.9}, [0, 0, 1, 1, 2]),
        (4, {"scale": 1.7}, [0, 0, 1, 1, 2, 2]),  # the scale as given, not the 6 / 4 below
        (4, {"size": (6,)}, [0, 0, 1, 2, 2, 3]),
        (5, {"scale": 0.5}, [0, 2]),
        (8, {"size": (3,)}, [0, 2, 5]),
        (3, {"scale": 1.2}, [0, 1, 2]),
        (40, {"scale": 1.1}, [math.floor(i / Fraction(11, 10)) for i in range(44)]),
        (26, {"size": (46,)}, [i * 26 // 46 for i in range(46)]),
    ],
)
def test_nearest_takes_the_floor(n, options, want):
    y = resize(np.arange(n), **options)
    assert (y.dtype, y.tolist()) == (np.int32, want)


@pytest.mark.parametrize(("n", "scale"), [(4, 2), (4, 1.7), (7, 0.5), (9, 0.3), (1, 3), (5, 0.2)])
def test_linear_is_numpys_interp_at_pytorchs_points(n, scale):
    x, grid, size = normal(n), np.arange(n), int(n * scale)
    centres = np.arange(size) + 0.5
    assert_close(resize(x, "linear", scale=scale), np.interp(centres / scale - 0.5, grid, x))
    assert_close(resize(x, "linear", size=(size,)), np.interp(centres * n / size - 0.5, grid, x))
    corners = np.arange(size) * (n - 1) / max(size - 1, 1)
    assert_close(resize(x, "linear", scale=scale, align_corners=True), np.interp(corners, grid, x))


def test_trilinear_is_jaxs_resize_without_smoothing():
    x = normal(2, 3, 7, 4, 2)
    want = jax.image.resize(x, (2, 5, 3, 4, 2), "linear", antialias=False)
    assert_close(run(lux.Upsample("linear", size=(5, 3, 4)), x), want)


def test_each_axis_has_its_own_scale():
    x = normal(2, 2, 4, 3)
    assert_close(run(lux.Upsample(scale=(3, 0.5)), x), x.repeat(3, 1)[:, :, ::2])


def test_linear_interpolates_integers_and_keeps_nan_local():
    assert resize(np.array([255, 0], np.uint8), "linear", size=(3,)).tolist() == [255, 127.5, 0]
    y = resize([0, 2, np.nan], "linear", size=(5,), align_corners=True)
    np.testing.assert_array_equal(y, [0, 1, 2, np.nan, np.nan])


@pytest.mark.parametrize("space", [(3,), (2, 3), (2, 1, 3)])
def test_pixel_shuffle_by_loops(space):
    block = (2,) * len(space)
    x = normal(2, *space, 3 * math.prod(block))
    y = np.asarray(run(lux.PixelShuffle(2), x))
    assert y.shape == (2, *(2 * n for n in space), 3)
    for *at, out in np.ndindex(y.shape[1:]):
        coarse, fine = np.divmod(at, 2)
        assert_close(y[:, *at, out], x[:, *coarse, np.ravel_multi_index((out, *fine), (3, *block))])


@pytest.mark.parametrize(
    "layer", [lux.Upsample(scale=(2, 1.5)), lux.Upsample("linear", size=(5, 2)), lux.PixelShuffle(2)], ids=repr
)
def test_contract(layer):
    check_layer(layer, normal(2, 2, 3, 4))


def test_equal_spellings_are_equal():
    assert lux.Upsample(scale=2) == lux.Upsample("nearest", scale=np.float32(2))
    assert lux.Upsample(scale=(2, 1.5)) == lux.Upsample(scale=np.array([2, 1.5]))
    assert lux.Upsample(size=(2, 3)) == lux.Upsample(size=[2, 3])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lux.Upsample(2), r"got neither.*Upsample\(scale=2\)"),
        (lambda: lux.Upsample(scale=2, size=(4,)), "got both"),
        (lambda: lux.Upsample("bilinear", scale=2), 'Pass "linear", which works'),
        (lambda: lux.Upsample("cubic", scale=2), "one of nearest, linear"),
        (lambda: lux.Upsample(scale=2, align_corners=True), 'only with mode "linear"'),
        (lambda: lux.Upsample(scale=(2, 0)), "`scale` to be a number in"),
        (lambda: lux.Upsample(scale=()), "1 to 3 entries"),
        (lambda: lux.Upsample(size=8), "a tuple for `size`"),
        (lambda: lux.PixelShuffle(0), "`factor` to be at least 1"),
        (lambda: run(lux.Upsample(size=(4, 4)), np.ones((2, 2, 3))), r"x\[None\]"),
        (lambda: run(lux.Upsample(scale=(2,)), np.ones((1, 2, 2, 3))), r"\(batch, length, channels\)"),
        (lambda: run(lux.Upsample(scale=2), np.ones((0, 2, 3))), "batch axis is empty"),
        (lambda: run(lux.Upsample(scale=0.1), np.ones((1, 5, 3))), r"spatial lengths \(0,\)"),
        (lambda: run(lux.PixelShuffle(2), np.ones((1, 2, 2, 6))), "a multiple of 4 channels"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(lux.LuxError, match=message):
        make()
