"""Data sets for operator learning: random input functions, and the solutions of a differential equation for them."""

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

DIFFUSION = 0.01
REACTION = 0.01

_FUNCTIONS_PER_BLOCK = 256  # few enough for the arrays of a time step to stay in the processor's cache


class OperatorData(NamedTuple):
    """A named tuple `(u, y, s)` of input functions, query points and solutions. A DeepONet learns `(u, y) -> s`.

    Attributes:
        u: The values of each input function at the sensors, `(count, sensors)`.
        y: The query points, `(points, dim)`.
        s: The values of each solution at the query points, `(count, points)`.

    Examples:
        >>> data = lux.datasets.antiderivative(4, sensors=10, points=3)
        >>> data.y.tolist()
        [[0.0], [0.5], [1.0]]
        >>> u, y, s = data
        >>> u.shape, s.shape
        ((4, 10), (4, 3))
    """

    u: np.ndarray
    y: np.ndarray
    s: np.ndarray


def _data(dtype: np.dtype, u: np.ndarray, y: np.ndarray, s: np.ndarray) -> OperatorData:
    """Cast the three arrays to `dtype`, and collect them in an `OperatorData`."""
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
    """Generate random functions `u` and their antiderivatives `s`, with `s' = u` on [0, 1] and `s(0) = 0`.

    `u` is `gaussian_random_field(count, sensors, length_scale=length_scale, seed=seed)`. It is a Fourier series, so its
    integral is computed in closed form.

    Args:
        count: The number of functions.
        sensors: The positions at which `u` is sampled: an array of positions in [0, 1], or the number of points of a
            uniform grid from 0 to 1.
        points: The positions at which `s` is sampled, given in the same way.
        length_scale: The distance over which `u` varies, at least 0.005.
        seed: A non-negative integer that selects the random functions.
        dtype: The floating dtype of the arrays.

    Returns:
        An `OperatorData` with `u (count, sensors)`, `y (points, 1)` and `s (count, points)`.

    Examples:
        >>> u, y, s = lux.datasets.antiderivative(8, points=20)
        >>> u.shape, y.shape, s.shape
        ((8, 100), (20, 1), (8, 20))
    """
    x_sensors = locations("sensors", sensors)
    x = locations("points", points)
    dtype = check_host_dtype(dtype)
    u = Series.draw(count, length_scale, seed)
    return _data(dtype, u.at(x_sensors), x[:, None], u.integral(x))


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
    """Generate random sources `u` and the solutions `s` of `s_t = 0.01 s_xx + 0.01 s² + u(x)`, for x and t in [0, 1].

    `s` is zero at t = 0, and on the boundaries x = 0 and x = 1. The sources come from `gaussian_random_field`. The
    solver uses Chebyshev collocation in x, and integrates the diffusion exactly in t.

    Args:
        count: The number of sources.
        sensors: The positions at which `u` is sampled: an array of positions in [0, 1], or the number of points of a
            uniform grid from 0 to 1.
        points: The positions in x at which `s` is sampled, given in the same way.
        times: The number of times at which `s` is sampled, at least 2. They are evenly spaced from 0 to 1.
        length_scale: The distance over which `u` varies, at least 0.005.
        seed: A non-negative integer that selects the random functions.
        dtype: The floating dtype of the arrays.

    Returns:
        An `OperatorData` with `u (count, sensors)`, `y (points * times, 2)` and `s (count, points * times)`. Each row
            of `y` is `(x, t)`, and t changes fastest. So `s.reshape(count, points, times)` gives the solutions on their
            grid.

    Examples:
        >>> u, y, s = lux.datasets.diffusion_reaction(2, points=10, times=3)
        >>> u.shape, y.shape, s.shape
        ((2, 100), (30, 2), (2, 30))
        >>> y[:3].tolist()
        [[0.0, 0.0], [0.0, 0.5], [0.0, 1.0]]
    """
    x_sensors = locations("sensors", sensors)
    x = locations("points", points)
    dtype = check_host_dtype(dtype)
    t = np.linspace(0, 1, check_size("times", times, least=2))
    u = Series.draw(count, length_scale, seed)

    # The polynomial degree must resolve both the source and the thin boundary layer at the first saved time.
    degree = math.ceil(max(32 + 4 / length_scale, 20 * len(t) ** 0.25))
    # The solver's state holds the coefficients of the diffusion's eigenfunctions, here called modes.
    nodes, rates, modes_to_nodes, modes_to_points = _diffusion_modes(degree, x)
    nodes_to_modes = np.linalg.inv(modes_to_nodes)

    def reaction(modes: np.ndarray) -> np.ndarray:
        return (modes @ modes_to_nodes) ** 2 @ (REACTION * nodes_to_modes)

    substeps = math.ceil(99 / (len(t) - 1))  # at least 99 steps in all, however few times are saved
    step = _exponential_stepper(rates, t[1] / substeps, reaction)

    sources = u.at(nodes) @ nodes_to_modes
    s = np.zeros((count, len(x), len(t)), dtype)
    for start in range(0, count, _FUNCTIONS_PER_BLOCK):
        block = slice(start, start + _FUNCTIONS_PER_BLOCK)
        source = sources[block]
        modes = np.zeros_like(source)
        for time_index in range(1, len(t)):
            for _ in range(substeps):
                modes = step(modes, source)
            s[block, :, time_index] = modes @ modes_to_points
    y = np.stack(np.meshgrid(x, t, indexing="ij"), axis=-1).reshape(-1, 2)
    return _data(dtype, u.at(x_sensors), y, s.reshape(count, -1))


def _diffusion_modes(degree: int, x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Diagonalise the diffusion operator on the polynomials of this degree that are zero at 0 and 1.

    Returns:
        The interior Chebyshev nodes in [0, 1], the eigenvalues, the eigenfunctions at those nodes, and the
        eigenfunctions at `x`. The last two have one row per eigenfunction.
    """
    nodes = chebyshev.chebpts2(degree + 1)  # in [-1, 1]
    # Column j holds the Chebyshev coefficients of the polynomial that is 1 at interior node j and 0 at all other nodes.
    cardinal = np.linalg.inv(chebyshev.chebvander(nodes, degree))[:, 1:-1]
    second_derivative = chebyshev.chebval(nodes[1:-1], chebyshev.chebder(cardinal, 2, scl=2)).T
    eigenvalues, eigenvectors = np.linalg.eig(DIFFUSION * second_derivative)
    eigenvalues, eigenvectors = np.real(eigenvalues), np.real(eigenvectors)

    is_interior = (x > 0) & (x < 1)  # makes the boundary values exactly zero
    at_x = chebyshev.chebval(2 * x - 1, cardinal @ eigenvectors) * is_interior
    interior_nodes = (nodes[1:-1] + 1) / 2
    return interior_nodes, eigenvalues, np.ascontiguousarray(eigenvectors.T), at_x


def _exponential_stepper(
    rates: np.ndarray, dt: float, reaction: Callable[[np.ndarray], np.ndarray]
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Return a function that advances `v' = rates * v + source + reaction(v)` by the time `dt`.

    This is the exponential Runge-Kutta method ETD2RK of Cox and Matthews (2002). It is exact for the linear term and
    the source, and of second order in the reaction.
    """
    z = rates * dt
    decay = np.exp(z)
    # These are the responses, after one step, to a forcing of 1 and to a forcing that grows linearly from 0 to 1.
    constant_response = np.expm1(z) / rates
    ramp_response = (np.expm1(z) - z) / (rates * z)

    def step(v: np.ndarray, source: np.ndarray) -> np.ndarray:
        initial_reaction = reaction(v)
        predicted = decay * v + constant_response * (source + initial_reaction)
        return predicted + ramp_response * (reaction(predicted) - initial_reaction)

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
    """Generate random initial values `u` and the solutions `s` at t = 1 of Burgers' equation.

    The equation is `s_t + s s_x = viscosity s_xx`, with period 1 in x. Each `u` is a periodic `gaussian_random_field`
    with its spatial mean removed, multiplied by 0.3. The same seed gives the same problems at any resolution. The
    solutions come from the Cole-Hopf formula, so there is no time stepping.

    Args:
        count: The number of initial values.
        sensors: The positions at which `u` is sampled: an array of positions in [0, 1], or a number n for the uniform
            grid 0, 1/n, ..., (n - 1)/n.
        points: The positions at which `s` is sampled, given in the same way. By default they are the sensors.
        viscosity: The viscosity, from 0.001 to 1.
        length_scale: The distance over which `u` varies, at least 0.005.
        seed: A non-negative integer that selects the random functions.
        dtype: The floating dtype of the arrays.

    Returns:
        An `OperatorData` with `u (count, sensors)`, `y (points, 1)` and `s (count, points)`.

    Examples:
        >>> u, y, s = lux.datasets.burgers(8, sensors=4)
        >>> u.shape, s.shape
        ((8, 4), (8, 4))
        >>> y[:, 0].tolist()
        [0.0, 0.25, 0.5, 0.75]
    """
    x_sensors = locations("sensors", sensors, periodic=True)
    dtype = check_host_dtype(dtype)
    x = x_sensors if points is None else locations("points", points, periodic=True)
    viscosity = check_number("viscosity", viscosity, "[0.001, 1]")
    field = Series.draw(count, length_scale, seed, periodic=True)
    is_oscillating = field.frequencies > 0  # the term of frequency 0 is the mean
    u = Series(field.frequencies, 0.3 * field.cosines * is_oscillating, 0.3 * field.sines)

    # By the Cole-Hopf formula, with U the integral of u and v the viscosity,
    #     s(x) = integral(u(z) w(z) K(x - z) dz) / integral(w(z) K(x - z) dz),
    #     w(z) = exp(-U(z) / (2 v)),  K(r) = exp(-r² / (4 v)).
    # This is an average of u with positive weights, so it avoids the cancellation in a Fourier series of w.
    # The integrals use the trapezoidal rule over one period, with enough nodes to resolve u, w and K.
    node_count = 4 * len(u.frequencies) + math.ceil(4 * math.sqrt((1 + 2 / length_scale) / viscosity))
    nodes = np.arange(node_count) / node_count
    potential = u.integral(nodes)
    # Subtracting the minimum prevents overflow, and cancels in the ratio.
    weights = np.exp((potential.min(axis=1, keepdims=True) - potential) / (2 * viscosity))

    # The heat kernel K is summed over its periodic images, until they fall below the rounding error.
    images = math.ceil(1 + 13 * math.sqrt(viscosity))
    distances = x - nodes[:, None]
    kernel = sum(np.exp(-((distances + shift) ** 2) / (4 * viscosity)) for shift in range(-images, images + 1))
    s = (weights * u.at(nodes)) @ kernel / (weights @ kernel)
    return _data(dtype, u.at(x_sensors), x[:, None], s)
