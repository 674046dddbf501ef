"""Darcy flow: the pressure in a square of porous material with a random permeability."""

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
    """Generate random permeabilities `u` and the pressures `s` that solve `-div(u grad s) = 1` on the unit square.

    `s` is zero on the boundary. `log(u)` is a Gaussian random field with mean 0, whose covariance at a distance r is
    `exp(-r² / (2 length_scale²))`. The same seed gives the same problems at any resolution. The solver is a Galerkin
    method with Legendre polynomials.

    Args:
        count: The number of permeability fields.
        sensors: One axis of the square grid on which `u` is sampled: an array of positions in [0, 1], or a number n for
            the uniform grid 0, 1/n, ..., (n - 1)/n, which is the grid that a `FourierNeuralOperator` expects.
        points: One axis of the square grid on which `s` is sampled, given in the same way. By default it is the grid of
            the sensors.
        length_scale: The distance over which `log(u)` varies, at least 0.05.
        seed: A non-negative integer that selects the random functions.
        dtype: The floating dtype of the arrays.

    Returns:
        An `OperatorData` with `u (count, sensors²)`, `y (points², 2)` and `s (count, points²)`. The second coordinate
            changes fastest, so `s.reshape(count, points, points)` gives the solutions on their grid.

    Examples:
        >>> u, y, s = lux.datasets.darcy(1, sensors=8, points=2)
        >>> u.shape, s.shape
        ((1, 64), (1, 4))
        >>> y.tolist()
        [[0.0, 0.0], [0.0, 0.5], [0.5, 0.0], [0.5, 0.5]]
    """
    x_sensors = locations("sensors", sensors, periodic=True)
    dtype = check_host_dtype(dtype)
    x = x_sensors if points is None else locations("points", points, periodic=True)
    count = check_size("count", count)
    scale = check_number("length_scale", length_scale, "[0.05, inf)")

    basis_size = math.ceil(32 + 5 / scale)
    nodes, solve = _solver(basis_size, x)
    waves_at_nodes = _waves(scale, nodes)
    waves_at_sensors = _waves(scale, x_sensors)
    wave_count = len(waves_at_nodes)

    rng = generator(seed)
    u = np.empty((count, len(x_sensors) ** 2), dtype)
    s = np.empty((count, len(x) ** 2), dtype)
    for index in range(count):
        # The covariance is a product over the two axes. So log(u) is a sum of products of one wave along each axis.
        coefficients = rng.normal(size=(wave_count, wave_count))
        u[index] = np.exp(waves_at_sensors.T @ coefficients @ waves_at_sensors).ravel()
        permeability_at_nodes = np.exp(waves_at_nodes.T @ coefficients @ waves_at_nodes)
        s[index] = solve(permeability_at_nodes).ravel()
    y = np.stack(np.meshgrid(x, x, indexing="ij"), axis=-1).reshape(-1, 2)
    return OperatorData(u, y.astype(dtype), s)


def _waves(length_scale: float, x: np.ndarray) -> np.ndarray:
    """Return the cosines and sines of a one-dimensional random field at `x`, times their amplitudes, as rows."""
    frequencies, amplitudes = spectrum(length_scale, periodic=False)
    phase = np.outer(frequencies, x)
    return np.concatenate([amplitudes[:, None] * np.cos(phase), amplitudes[:, None] * np.sin(phase)])


def _basis(size: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the derivatives at `x` of `size` polynomials that are zero at 0 and 1, as columns.

    The derivatives are the orthonormal Legendre polynomials on [0, 1] of degrees 1 to `size`. The values are their
    integrals from 0, by the identity `(2 k + 1) P_k = (P_(k+1) - P_(k-1))'`.
    """
    degrees = np.arange(1, size + 1)
    polynomials = legendre.legvander(2 * x - 1, size + 1)
    norms = np.sqrt(2 * degrees + 1)
    values = (polynomials[:, 2:] - polynomials[:, :-2]) / (2 * norms)
    slopes = polynomials[:, 1:-1] * norms
    is_interior = (x > 0) & (x < 1)  # makes the boundary values exactly zero
    return values * is_interior[:, None], slopes


def _solver(size: int, x: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Build a Galerkin solver with `size` basis functions along each axis.

    Returns:
        The quadrature nodes of one axis, and a function that maps the permeability on the square grid of those nodes to
        the pressure on the square grid of `x`.
    """
    from scipy.sparse.linalg import LinearOperator, cg  # JAX requires SciPy, but this module is slow to import

    nodes, weights = legendre.leggauss(size + 8)
    nodes, weights = (nodes + 1) / 2, weights / 2  # from [-1, 1] to [0, 1]
    values, slopes = _basis(size, nodes)
    values_at_x, _ = _basis(size, x)

    # The stiffness matrix of one axis is the identity. So in the eigenbasis of the mass matrix, the Laplacian on the
    # square is diagonal, with entries masses[i] + masses[j]. `scaling` turns it into the identity. With this
    # preconditioner, the number of iterations depends only on the range of the permeability.
    mass_matrix = values.T @ (weights[:, None] * values)
    masses, eigenvectors = np.linalg.eigh(mass_matrix)
    values = values @ eigenvectors
    slopes = slopes @ eigenvectors
    values_at_x = values_at_x @ eigenvectors
    scaling = 1 / np.sqrt(masses[:, None] + masses)
    source = (scaling * np.outer(weights @ values, weights @ values)).ravel()

    def solve(permeability: np.ndarray) -> np.ndarray:
        weighted_permeability = permeability * np.outer(weights, weights)

        def apply_stiffness(unknowns: np.ndarray) -> np.ndarray:
            """Apply the weak form of `-div(u grad s)`, one axis at a time, without building its matrix."""
            coefficients = scaling * unknowns.reshape(size, size)
            flux_0 = weighted_permeability * (slopes @ coefficients @ values.T)
            flux_1 = weighted_permeability * (values @ coefficients @ slopes.T)
            outflow = slopes.T @ flux_0 @ values + values.T @ flux_1 @ slopes
            return (scaling * outflow).ravel()

        stiffness = LinearOperator((size**2, size**2), apply_stiffness, dtype=float)
        unknowns, failure = cg(stiffness, source, rtol=1e-9)
        assert not failure, "conjugate gradients converge on a positive definite matrix"
        coefficients = scaling * unknowns.reshape(size, size)
        return values_at_x @ coefficients @ values_at_x.T

    return nodes, solve
