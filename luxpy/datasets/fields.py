"""Gaussian random fields on [0, 1], drawn as Fourier series with random coefficients."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from luxpy.core.checks.settings import check_flag, check_number, check_size
from luxpy.core.checks.values import check_values
from luxpy.core.errors import ShapeError, naming
from luxpy.core.inputs import as_host_array
from luxpy.datasets.settings import check_host_dtype, generator


def spectrum(scale: float, *, periodic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the angular frequencies of a field with this length scale, and the standard deviation of each term.

    The covariance `exp(-r² / (2 scale²))` has a power spectrum proportional to `exp(-(frequency * scale)² / 2)`.
    """
    # A field that is not periodic is cut from one with a longer period. At a distance of 9 length scales the covariance
    # is below the rounding error, so the two ends of [0, 1] are not correlated through the wrap-around.
    period = 1 if periodic else 1 + 9 * scale
    # Above the frequency 12 / scale, the amplitudes are as small as the rounding error.
    highest_harmonic = math.ceil(12 / scale * period / (2 * np.pi))
    frequencies = 2 * np.pi / period * np.arange(1 + highest_harmonic)
    multiplicity = np.where(frequencies > 0, 2, 1)  # a positive frequency also stands for its negative
    power = np.exp(-((frequencies * scale) ** 2) / 2) * multiplicity
    return frequencies, np.sqrt(power / power.sum())


class Series(NamedTuple):
    """A batch of functions as Fourier series, whose values and integrals can be computed exactly at any point.

    Attributes:
        frequencies: The angular frequencies `(terms,)`, starting at 0.
        cosines: The coefficients of the cosines, `(count, terms)`.
        sines: The coefficients of the sines, `(count, terms)`.
    """

    frequencies: np.ndarray
    cosines: np.ndarray
    sines: np.ndarray

    @classmethod
    def draw(cls, count: int, length_scale: float, seed: int, *, periodic: bool = False) -> Self:
        """Draw `count` functions from the Gaussian random field."""
        count = check_size("count", count)
        scale = check_number("length_scale", length_scale, "[0.005, inf)")
        frequencies, amplitudes = spectrum(scale, periodic=periodic)
        # The functions are on the first axis, so a larger count leaves the earlier functions unchanged.
        coefficients = generator(seed).normal(size=(count, 2, len(frequencies))) * amplitudes
        return cls(frequencies, coefficients[:, 0], coefficients[:, 1])

    def at(self, x: np.ndarray) -> np.ndarray:
        """Return the values at `x`, with shape `(count, len(x))`."""
        phase = np.outer(self.frequencies, x)
        return self.cosines @ np.cos(phase) + self.sines @ np.sin(phase)

    def integral(self, x: np.ndarray) -> np.ndarray:
        """Return the integrals from 0 to each entry of `x`, with shape `(count, len(x))`."""
        # The integrals are sin(w x) / w and (1 - cos(w x)) / w. Written with sinc, they are also finite at w = 0.
        turns = np.outer(self.frequencies, x) / (2 * np.pi)
        mean_cosines = np.sinc(2 * turns)
        mean_sines = np.sin(np.pi * turns) * np.sinc(turns)
        return x * (self.cosines @ mean_cosines + self.sines @ mean_sines)


def locations(name: str, points: Any, *, periodic: bool = False) -> np.ndarray:
    """Convert the argument `name`, a number of points or an array of positions, to float64 positions in [0, 1].

    A number gives a uniform grid from 0 to 1. A periodic grid leaves out 1.
    """
    x = np.asarray(as_host_array(points))
    if x.ndim == 0:
        return np.linspace(0, 1, check_size(name, points), endpoint=not periodic)
    if x.ndim != 1 or not x.size:
        raise ShapeError(
            f"expects `{name}` to be a number of points or a 1-D array of positions, but got shape {x.shape}. "
            "Pass an integer, or a flat array with at least one position."
        )
    check_values(x, lambda x: (x >= 0) & (x <= 1), f"`{name}` within [0, 1]", "Rescale the positions to that interval.")
    return x.astype(np.float64)


@naming("gaussian_random_field")
def gaussian_random_field(
    count: int,
    points: int | ArrayLike = 100,
    *,
    length_scale: float = 0.2,
    periodic: bool = False,
    seed: int = 0,
    dtype: DTypeLike = np.float32,
) -> np.ndarray:
    """Draw smooth random functions on [0, 1], with mean 0 and covariance `exp(-(x - x')² / (2 length_scale²))`.

    The functions do not depend on the grid. With the same seed, other `points` sample the same functions at other
    positions, and a larger `count` appends more functions.

    Args:
        count: The number of functions.
        points: The positions at which the functions are sampled: an array of positions in [0, 1], or the number of
            points of a uniform grid from 0 to 1.
        length_scale: The distance over which a function varies, at least 0.005. A larger one gives smoother functions.
        periodic: Whether the functions have period 1. The covariance is then summed over all periodic images and scaled
            to variance 1, and a uniform grid leaves out the end point 1.
        seed: A non-negative integer that selects the random functions.
        dtype: The floating dtype of the arrays.

    Returns:
        An array `(count, points)`.

    Examples:
        >>> u = lux.datasets.gaussian_random_field(3, points=5)
        >>> u.shape
        (3, 5)
        >>> midpoints = lux.datasets.gaussian_random_field(3, points=[0.5])  # the same three functions
        >>> np.allclose(u[:, 2], midpoints[:, 0])
        True
    """
    periodic = check_flag("periodic", periodic)
    dtype = check_host_dtype(dtype)
    x = locations("points", points, periodic=periodic)
    functions = Series.draw(count, length_scale, seed, periodic=periodic)
    return functions.at(x).astype(dtype)
