"""Operators to learn: random input functions, and the solutions of a differential equation for them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike, DTypeLike

from luxpy.core.checks.settings import check_number, check_size
from luxpy.core.errors import naming
from luxpy.datasets.fields import Series, locations
from luxpy.datasets.settings import check_host_dtype

DIFFUSION = REACTION = 0.01


class OperatorData(NamedTuple):
    """Input functions and their solutions. A DeepONet should map `(u, y)` to `s`.

    Attributes:
        u: `(count, sensors)`, each input function at its sensors.
        y: `(points, dim)`, the query points.
        s: `(count, points)`, each solution at those points.
    """

    u: np.ndarray
    y: np.ndarray
    s: np.ndarray


def _data(dtype: np.dtype, u: np.ndarray, y: np.ndarray, s: np.ndarray) -> OperatorData:
    return OperatorData(*(array.astype(dtype, copy=False) for array in (u, y, s)))


@naming("antiderivative")
def antiderivative(
    count: int,
    *,
    sensors: int | ArrayLike = 100,
    points: int | ArrayLike = 100,
    length_scale: float = 0.2,
    seed: int = 0,
    dtype: DTypeLike = np.float32,
) -> OperatorData:
    """Return functions `u` and their integrals from 0: `s' = u` on [0, 1], with `s(0) = 0`. They are exact.

    `u` is `gaussian_random_field(count, sensors, length_scale=length_scale, seed=seed)`. `sensors` and `points` are
    each an array of places, or the size of an even grid from 0 to 1.

    Examples:
        >>> u, y, s = lux.datasets.antiderivative(8, points=20)
        >>> u.shape, y.shape, s.shape
        ((8, 100), (20, 1), (8, 20))
    """
    at, x, dtype = locations("sensors", sensors), locations("points", points), check_host_dtype(dtype)
    u = Series.draw(count, length_scale, seed)
    return _data(dtype, u.at(at), x[:, None], u.integral(x))


@naming("diffusion_reaction")
def diffusion_reaction(
    count: int,
    *,
    sensors: int | ArrayLike = 100,
    points: int | ArrayLike = 100,
    times: int = 100,
    length_scale: float = 0.2,
    seed: int = 0,
    dtype: DTypeLike = np.float32,
) -> OperatorData:
    """Return sources `u` and the solutions of `s_t = 0.01 s_xx + 0.01 s² + u(x)`, for x and t in [0, 1].

    `s` is zero at t = 0, x = 0 and x = 1. `u`, `sensors` and `points` are as in `antiderivative`, and `times` is the
    size of an even grid from 0 to 1. The rows of `y` are `(x, t)`, with t changing fastest, so
    `s.reshape(count, points, times)` gives the grids.

    The solver is Chebyshev collocation in x, with the diffusion integrated exactly in t.

    Examples:
        >>> u, y, s = lux.datasets.diffusion_reaction(2, points=10, times=5)
        >>> u.shape, y.shape, s.shape
        ((2, 100), (50, 2), (2, 50))
    """
    at, x, dtype = locations("sensors", sensors), locations("points", points), check_host_dtype(dtype)
    t = np.linspace(0, 1, check_size("times", times, least=2))
    u = Series.draw(count, length_scale, seed)
    # The degree must resolve both the source and the thin boundary layer of the first time.
    degree = math.ceil(max(32 + 4 / length_scale, 20 * len(t) ** 0.25))
    nodes, rates, to_nodes, to_points = _diffusion_modes(degree, x)
    to_modes = np.linalg.inv(to_nodes)
    substeps = math.ceil(99 / (len(t) - 1))
    step = _exponential_stepper(rates, t[1] / substeps, lambda v: (v @ to_nodes) ** 2 @ (REACTION * to_modes))

    sources, s = u.at(nodes) @ to_modes, np.zeros((count, len(x), len(t)), dtype)
    for start in range(0, count, 256):  # few enough functions to stay in the processor's cache
        source = sources[start : start + 256]
        v = np.zeros_like(source)
        for index in range(1, len(t)):
            for _ in range(substeps):
                v = step(v, source)
            s[start : start + 256, :, index] = v @ to_points
    y = np.stack(np.meshgrid(x, t, indexing="ij"), axis=-1).reshape(-1, 2)
    return _data(dtype, u.at(at), y, s.reshape(count, -1))


def _diffusion_modes(degree: int, x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Diagonalise the diffusion among the polynomials that are zero at both ends.

    Return the inner Chebyshev nodes, the eigenvalues, and the eigenfunctions, one a row, at the nodes and at `x`.
    """
    nodes = chebyshev.chebpts2(degree + 1)
    cardinal = np.linalg.inv(chebyshev.chebvander(nodes, degree))[:, 1:-1]
    second = chebyshev.chebval(nodes[1:-1], chebyshev.chebder(cardinal, 2, scl=2)).T
    rates, vectors = map(np.real, np.linalg.eig(DIFFUSION * second))
    at_x = chebyshev.chebval(2 * x - 1, cardinal @ vectors) * ((x > 0) & (x < 1))
    return (nodes[1:-1] + 1) / 2, rates, np.ascontiguousarray(vectors.T), at_x


def _exponential_stepper(
    rates: np.ndarray, dt: float, reaction: Callable[[np.ndarray], np.ndarray]
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Return a step of `v' = rates * v + source + reaction(v)`, of second order in the reaction and else exact."""
    z = rates * dt
    decay, constant, linear = np.exp(z), np.expm1(z) / rates, (np.expm1(z) - z) / (rates * z)

    def step(v: np.ndarray, source: np.ndarray) -> np.ndarray:
        before = reaction(v)
        guess = decay * v + constant * (source + before)
        return guess + linear * (reaction(guess) - before)

    return step


@naming("burgers")
def burgers(
    count: int,
    *,
    sensors: int | ArrayLike = 128,
    points: int | ArrayLike | None = None,
    viscosity: float = 0.01,
    length_scale: float = 0.2,
    seed: int = 0,
    dtype: DTypeLike = np.float32,
) -> OperatorData:
    """Return initial values `u` and the solutions at t = 1 of `s_t + s s_x = viscosity s_xx`, of period 1 in x.

    `u` is 0.3 times the periodic `gaussian_random_field`, less its mean. `sensors` and `points` are each an array of
    places, or the size of an even grid from 0 that leaves out 1. By default the points are the sensors. The same seed
    gives the same problems at any resolution.

    The solutions come from the Cole-Hopf formula, and are exact to rounding. `viscosity` is from 0.001 to 1.

    Examples:
        >>> u, y, s = lux.datasets.burgers(8, sensors=64)
        >>> u.shape, y.shape, s.shape
        ((8, 64), (64, 1), (8, 64))
    """
    at, dtype = locations("sensors", sensors, periodic=True), check_host_dtype(dtype)
    x = at if points is None else locations("points", points, periodic=True)
    viscosity = check_number("viscosity", viscosity, "[0.001, 1]")
    field = Series.draw(count, length_scale, seed, periodic=True)
    u = Series(field.frequencies, 0.3 * field.cosines * (field.frequencies > 0), 0.3 * field.sines)

    # The solution is a mean of u, with positive weights. So nothing cancels, as it would in a Fourier series.
    size = 4 * len(u.frequencies) + math.ceil(4 * math.sqrt((1 + 2 / length_scale) / viscosity))
    nodes = np.arange(size) / size
    potential = u.integral(nodes)
    weights = np.exp((potential.min(axis=1, keepdims=True) - potential) / (2 * viscosity))
    images = math.ceil(1 + 13 * math.sqrt(viscosity))
    heat = sum(np.exp(-((x - nodes[:, None] + shift) ** 2) / (4 * viscosity)) for shift in range(-images, images + 1))
    return _data(dtype, u.at(at), x[:, None], (weights * u.at(nodes)) @ heat / (weights @ heat))
