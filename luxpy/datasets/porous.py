"""Darcy flow: the pressure in a porous square whose permeability is random."""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import ArrayLike, DTypeLike

from luxpy.core.checks.settings import check_number, check_size
from luxpy.core.errors import naming
from luxpy.datasets.equations import OperatorData
from luxpy.datasets.fields import locations, spectrum
from luxpy.datasets.settings import check_host_dtype, generator


@naming("darcy")
def darcy(
    count: int,
    *,
    sensors: int | ArrayLike = 32,
    points: int | ArrayLike | None = None,
    length_scale: float = 0.2,
    seed: int = 0,
    dtype: DTypeLike = np.float32,
) -> OperatorData:
    """Return permeabilities `u` and the pressures that solve `-div(u grad s) = 1` on the unit square.

    `s` is zero on the boundary. `log(u)` is a Gaussian random field of mean 0, whose covariance at a distance r is
    `exp(-r² / (2 length_scale²))`. `length_scale` is 0.05 or more.

    `sensors` and `points` describe one axis of a square grid. Each is an array of places, or the size n of an even grid
    from 0 that leaves out 1, as a `FourierNeuralOperator` expects. By default the points are the sensors. The second
    coordinate changes fastest, so `s.reshape(count, n, n)` gives the grids. The same seed gives the same problems at
    any resolution.

    The solver is a Galerkin method with Legendre polynomials.

    Examples:
        >>> u, y, s = lux.datasets.darcy(3, sensors=16)
        >>> u.shape, y.shape, s.shape
        ((3, 256), (256, 2), (3, 256))
    """
    at, dtype = locations("sensors", sensors, periodic=True), check_host_dtype(dtype)
    x = at if points is None else locations("points", points, periodic=True)
    count, scale = check_size("count", count), check_number("length_scale", length_scale, "[0.05, inf)")
    nodes, solve = _solver(math.ceil(32 + 5 / scale), x)
    at_nodes, at_sensors = _waves(scale, nodes), _waves(scale, at)

    random = generator(seed)
    u, s = np.empty((count, len(at) ** 2), dtype), np.empty((count, len(x) ** 2), dtype)
    for index in range(count):
        terms = random.normal(size=(len(at_nodes), len(at_nodes)))
        u[index] = np.exp(at_sensors.T @ terms @ at_sensors).ravel()
        s[index] = solve(np.exp(at_nodes.T @ terms @ at_nodes)).ravel()
    y = np.stack(np.meshgrid(x, x, indexing="ij"), axis=-1).reshape(-1, 2)
    return OperatorData(u, y.astype(dtype), s)


def _waves(length_scale: float, x: np.ndarray) -> np.ndarray:
    """Return the random field's Fourier terms along one axis at `x`, one a row. On the square they are products."""
    frequencies, amplitudes = spectrum(length_scale, periodic=False)
    phase = np.outer(frequencies, x)
    return np.concatenate([amplitudes[:, None] * np.cos(phase), amplitudes[:, None] * np.sin(phase)])


def _basis(size: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and slopes at `x`, one a column, of polynomials that are zero at 0 and 1.

    Their slopes are the orthonormal Legendre polynomials of [0, 1].
    """
    degrees, polynomials = np.arange(1, size + 1), legendre.legvander(2 * x - 1, size + 1)
    norms = np.sqrt(2 * degrees + 1)
    values = (polynomials[:, 2:] - polynomials[:, :-2]) / (2 * norms)
    return values * ((x > 0) & (x < 1))[:, None], polynomials[:, 1:-1] * norms


def _solver(size: int, x: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Return quadrature nodes, and the map from a permeability on their grid to the pressure on the grid of `x`."""
    from scipy.sparse.linalg import LinearOperator, cg  # JAX requires SciPy, but this part is slow to import

    nodes, weights = legendre.leggauss(size + 8)
    nodes, weights = (nodes + 1) / 2, weights / 2
    values, slopes = _basis(size, nodes)
    # Among the eigenfunctions of the mass matrix the Laplacian is diagonal. This scaling makes it the identity, so the
    # number of iterations depends only on the range of the permeability.
    masses, rotation = np.linalg.eigh(values.T @ (weights[:, None] * values))
    values, slopes, at_points = values @ rotation, slopes @ rotation, _basis(size, x)[0] @ rotation
    scaling = 1 / np.sqrt(masses[:, None] + masses)
    source = (scaling * np.outer(weights @ values, weights @ values)).ravel()

    def solve(permeability: np.ndarray) -> np.ndarray:
        conductance = permeability * np.outer(weights, weights)

        def outflow(unknowns: np.ndarray) -> np.ndarray:
            pressure = scaling * unknowns.reshape(size, size)
            first = slopes.T @ (conductance * (slopes @ pressure @ values.T)) @ values
            second = values.T @ (conductance * (values @ pressure @ slopes.T)) @ slopes
            return (scaling * (first + second)).ravel()

        unknowns, failure = cg(LinearOperator((size**2, size**2), outflow, dtype=float), source, rtol=1e-9)
        assert not failure, "conjugate gradients converge on a positive definite matrix"
        return at_points @ (scaling * unknowns.reshape(size, size)) @ at_points.T

    return nodes, solve
