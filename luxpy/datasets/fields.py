"""Random smooth functions on [0, 1]."""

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
    """Return the angular frequencies of the field with this length scale, and the standard deviation of each term."""
    period = 1 if periodic else 1 + 9 * scale  # the kernel is below rounding 9 length scales away
    frequencies = 2 * np.pi / period * np.arange(1 + math.ceil(12 / scale * period / (2 * np.pi)))
    power = np.exp(-((frequencies * scale) ** 2) / 2) * np.where(frequencies > 0, 2, 1)
    return frequencies, np.sqrt(power / power.sum())


class Series(NamedTuple):
    """Functions as Fourier series, so that their values and integrals are exact at any point."""

    frequencies: np.ndarray  # (terms,), angular, from 0
    cosines: np.ndarray  # (count, terms)
    sines: np.ndarray

    @classmethod
    def draw(cls, count: int, length_scale: float, seed: int, *, periodic: bool = False) -> Self:
        """Draw functions from the Gaussian random field."""
        count, scale = check_size("count", count), check_number("length_scale", length_scale, "[0.005, inf)")
        frequencies, amplitudes = spectrum(scale, periodic=periodic)
        terms = generator(seed).normal(size=(count, 2, len(frequencies))) * amplitudes
        return cls(frequencies, terms[:, 0], terms[:, 1])

    def at(self, x: np.ndarray) -> np.ndarray:
        """Return the values at `x`, as `(count, len(x))`."""
        phase = np.outer(self.frequencies, x)
        return self.cosines @ np.cos(phase) + self.sines @ np.sin(phase)

    def integral(self, x: np.ndarray) -> np.ndarray:
        """Return the integrals from 0 to each of `x`, as `(count, len(x))`."""
        turns = np.outer(self.frequencies, x) / (2 * np.pi)
        return x * (self.cosines @ np.sinc(2 * turns) + self.sines @ (np.sin(np.pi * turns) * np.sinc(turns)))


def locations(name: str, points: Any, *, periodic: bool = False) -> np.ndarray:
    """Return places in [0, 1]: the given ones, or that many evenly spaced. A periodic grid leaves out 1."""
    x = np.asarray(as_host_array(points))
    if x.ndim == 0:
        return np.linspace(0, 1, check_size(name, points), endpoint=not periodic)
    if x.ndim != 1 or not x.size:
        raise ShapeError(f"expects a count or a row of places for `{name}`, but got shape {x.shape}. Give a 1-D array.")
    check_values(x, lambda x: (x >= 0) & (x <= 1), f"`{name}` within [0, 1]", "Rescale them.")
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
    """Return random functions on [0, 1], of mean 0 and covariance `exp(-(x - x')² / (2 length_scale²))`.

    The seed fixes the functions, wherever they are read: other `points` give other values of the same ones, and a
    larger `count` adds to them.

    Args:
        count: How many functions.
        points: Where to read them: an array of places, or the size of an even grid from 0 to 1.
        length_scale: The distance over which a function varies.
        periodic: Give functions of period 1, with the kernel wrapped around and scaled to variance 1. An even grid
            then leaves out 1.

    Returns:
        `(count, points)`.

    Examples:
        >>> lux.datasets.gaussian_random_field(3, [0.0, 0.25]).shape
        (3, 2)
    """
    periodic, dtype = check_flag("periodic", periodic), check_host_dtype(dtype)
    x = locations("points", points, periodic=periodic)
    return Series.draw(count, length_scale, seed, periodic=periodic).at(x).astype(dtype)
