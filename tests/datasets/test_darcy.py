import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import luxpy as lux
from luxpy.datasets import darcy
from tests.helpers import assert_close


def by_finite_volumes(cells, **options):
    """Return the pressure at the inner nodes of a grid of 8 by 8 cells, from a solution of second order."""
    halves = np.linspace(0, 1, 2 * cells + 1)
    u = darcy(1, sensors=halves, points=1, dtype=float, **options).u.reshape(len(halves), -1)
    slope, same = cells * sparse.diags([1.0, -1.0], [0, -1], (cells, cells - 1)), sparse.identity(cells - 1)
    faces = (sparse.kron(slope, same), u[1::2, 2:-1:2]), (sparse.kron(same, slope), u[2:-1:2, 1::2])
    matrix = sum(gradient.T @ sparse.diags(values.ravel()) @ gradient for gradient, values in faces)
    stride = cells // 8
    return spsolve(matrix.tocsc(), np.ones(matrix.shape[0])).reshape(cells - 1, -1)[
        stride - 1 :: stride, stride - 1 :: stride
    ]


@pytest.mark.parametrize("length_scale", [0.1, 0.2, 2.0])
def test_the_pressure_equals_that_of_finite_volumes(length_scale):
    coarse, middle, fine = (by_finite_volumes(cells, length_scale=length_scale) for cells in (48, 96, 192))
    want = (64 * fine - 20 * middle + coarse) / 45  # Richardson's extrapolation, twice
    got = darcy(1, sensors=8, length_scale=length_scale, dtype=float).s.reshape(8, 8)
    assert np.linalg.norm(got[1:, 1:] - want) < 1e-6 * np.linalg.norm(want)
    assert not got[0].any()
    assert not got[:, 0].any()


def test_a_seed_gives_the_same_problems_on_any_grid():
    u, y, s = darcy(3, sensors=4)
    other = darcy(2, sensors=[0.25, 0.75], points=[0.5, 1.0])
    assert_close(other.u, u[:2, [5, 7, 13, 15]])
    assert_close(other.s, s[:2, 10:11] * np.array([1, 0, 0, 0]))
    assert y[[1, 7]].tolist() == [[0, 0.25], [0.25, 0.75]]


def test_the_permeability_has_the_stated_covariance(monkeypatch):
    monkeypatch.setattr(lux.datasets.porous, "_solver", lambda size, x: (x, np.log))  # the pressure is not needed
    u, y, _ = darcy(5000, sensors=3, length_scale=0.4)
    distances = np.linalg.norm(y[:, None] - y, axis=-1)
    np.testing.assert_allclose(np.log(u).T @ np.log(u) / len(u), np.exp(-(distances**2) / 0.32), atol=0.07)


def test_a_length_scale_that_the_solver_cannot_resolve_is_refused():
    with pytest.raises(lux.ArgumentError, match="darcy expects `length_scale`"):
        darcy(1, length_scale=0.01)
