import numpy as np
import pytest
from scipy.integrate import cumulative_simpson, solve_ivp

import luxpy as lux
from luxpy import datasets
from tests.helpers import assert_close, assert_identical

OPERATORS = [datasets.antiderivative, datasets.diffusion_reaction, datasets.burgers, datasets.darcy]
GENERATORS = [datasets.spirals, datasets.gaussian_random_field, *OPERATORS]


def worst_error(got, want):
    got, want = got.reshape(len(got), -1), want.reshape(len(want), -1)
    return (np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max()


@pytest.mark.parametrize("generate", GENERATORS)
def test_the_seed_fixes_the_data_and_the_dtype_is_kept(generate):
    assert_identical(generate(4), generate(np.int64(4), seed=0))
    assert not np.allclose(generate(4)[0], generate(4, seed=1)[0])
    for data, dtype in ((generate(4), np.float32), (generate(4, dtype="float64"), np.float64)):
        assert all(type(array) is np.ndarray for array in data)
        assert {array.dtype.type for array in data if array.dtype.kind == "f"} == {dtype}


@pytest.mark.parametrize("generate", GENERATORS)
@pytest.mark.parametrize("bad", [{"count": 0}, {"count": 2.5}, {"seed": None}, {"dtype": int}, {"dtype": "real"}])
def test_bad_settings_are_refused_by_name(generate, bad):
    with pytest.raises(lux.LuxError, match=rf"{generate.__name__} expects .*{next(iter(bad))}"):
        generate(**{"count": 2} | bad)


@pytest.mark.parametrize("points", [[0.5, 1.5], [np.nan], [], np.zeros((3, 1)), 0, 0.5])
def test_bad_points_are_refused(points):
    with pytest.raises(lux.LuxError, match="`points`"):
        datasets.antiderivative(2, points=points)


def test_spirals_wind_as_their_labels_say():
    x, labels = datasets.spirals(200)
    assert (x.shape, labels.shape, labels.dtype, labels.sum()) == ((200, 50, 2), (200,), np.int32, 100)
    turn = np.diff(np.unwrap(np.arctan2(x[..., 1], x[..., 0])))
    assert (np.sign(turn) == 2 * labels[:, None] - 1).all()
    assert 50 < np.abs(np.diff(labels)).sum() < 150
    assert np.std(x - datasets.spirals(200, noise=0)[0]) == pytest.approx(0.01, rel=0.03)


@pytest.mark.parametrize(("scale", "periodic"), [(0.2, False), (0.05, False), (2.0, False), (0.2, True)])
def test_a_field_has_the_stated_covariance(scale, periodic):
    u = datasets.gaussian_random_field(40_000, 20, length_scale=scale, periodic=periodic)
    x = np.linspace(0, 1, 20, endpoint=not periodic)
    shifts = range(-3, 4) if periodic else [0]
    kernel = sum(np.exp(-((x - x[:, None] + shift) ** 2) / (2 * scale**2)) for shift in shifts)
    np.testing.assert_allclose(u.T @ u / len(u), kernel / kernel[0, 0], atol=0.03)
    np.testing.assert_allclose(u.mean(axis=0), 0, atol=0.02)


def test_the_functions_do_not_depend_on_the_grid_or_the_count():
    assert_close(datasets.gaussian_random_field(5, 9)[:3, [2, 8]], datasets.gaussian_random_field(3, [0.25, 1]))
    fine, coarse = datasets.burgers(300, sensors=64), datasets.burgers(2, sensors=32)
    assert_close((fine.u[:2, ::2], fine.y[::2], fine.s[:2, ::2]), tuple(coarse))
    many, few = (datasets.diffusion_reaction(count, points=5, times=3).s for count in (300, 258))
    assert_close(many[:258], few)
    assert (np.abs(many).max(axis=1) > 0).all()


def test_antiderivatives_equal_quadrature():
    u, y, s = datasets.antiderivative(5, sensors=2001, points=101, dtype=np.float64)
    assert_identical(u, datasets.gaussian_random_field(5, 2001, dtype=np.float64))
    assert_close(y[:, 0], np.linspace(0, 1, 101), 1e-15)
    assert_close(s, cumulative_simpson(u, dx=1 / 2000, initial=0)[:, ::20], 1e-11)


@pytest.mark.parametrize(("scale", "times"), [(0.2, 100), (0.05, 3)])
def test_diffusion_reaction_is_the_limit_of_finite_differences(scale, times):
    def differences(cells):
        u = datasets.gaussian_random_field(1, cells + 1, length_scale=scale, dtype=np.float64)[0, 1:-1]

        def field(t, s):
            return 0.01 * np.diff(np.pad(s, 1), 2) * cells**2 + 0.01 * s**2 + u

        at = np.linspace(0, 1, times)
        s = solve_ivp(field, (0, 1), 0 * u, "LSODA", at, rtol=1e-10, atol=1e-12, lband=1, uband=1).y
        return np.pad(s, ((1, 1), (0, 0)))[None, :: cells // 99]

    _, y, s = datasets.diffusion_reaction(1, times=times, length_scale=scale, dtype=np.float64)
    coarse, fine = differences(792), differences(1584)
    assert worst_error(coarse, s) / worst_error(fine, s) == pytest.approx(4, rel=0.1)
    assert worst_error(s, (4 * fine - coarse) / 3) < 1e-6
    assert_close(y.reshape(100, times, 2)[33, -1], np.array([1 / 3, 1]))
    grid = s.reshape(100, times)
    assert not grid[[0, -1]].any()
    assert not grid[:, 0].any()


@pytest.mark.parametrize(("viscosity", "scale", "size"), [(0.01, 0.2, 256), (0.1, 0.05, 128), (0.001, 0.2, 2048)])
def test_burgers_equals_a_spectral_solver(viscosity, scale, size):
    u, _, s = datasets.burgers(2, sensors=size, viscosity=viscosity, length_scale=scale, dtype=np.float64)
    k, steps = 2 * np.pi * np.arange(size // 2 + 1), 2000
    half = np.exp(-viscosity * k**2 / (2 * steps))

    def advect(v):
        return -0.5j * k / steps * np.fft.rfft(np.fft.irfft(v) ** 2)

    v = np.fft.rfft(u)
    for _ in range(steps):  # Runge-Kutta with an integrating factor
        a = advect(v)
        b = advect(half * (v + a / 2))
        c = advect(half * v + b / 2)
        d = advect(half**2 * v + half * c)
        v = half**2 * (v + a / 6) + half * (b + c) / 3 + d / 6
    assert worst_error(s, np.fft.irfft(v)) < 1e-6
    assert_close(u.mean(axis=1), np.zeros(2), 1e-12)
