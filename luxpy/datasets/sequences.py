"""Sequences to classify."""

import numpy as np
from numpy.typing import DTypeLike

from luxpy.core.checks.settings import check_number, check_size
from luxpy.core.errors import naming
from luxpy.datasets.settings import check_host_dtype, generator


@naming("spirals")
def spirals(
    count: int = 1000, length: int = 50, *, noise: float = 0.01, seed: int = 0, dtype: DTypeLike = np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy spirals that wind clockwise or anticlockwise, after the recurrent tutorial of Lux.jl.

    Each starts at (0, 6.5) and makes about one and a half turns inwards. `noise` is the standard deviation of the
    normal noise on each coordinate.

    Returns:
        `x (count, length, 2)`, and int32 `labels (count,)`: 0 for clockwise and 1 for anticlockwise, half of each,
        shuffled.

    Examples:
        >>> x, labels = lux.datasets.spirals(10)
        >>> x.shape, int(labels.sum())
        ((10, 50, 2), 5)
    """
    count, length = check_size("count", count), check_size("length", length, least=2)
    noise, rng, dtype = check_number("noise", noise, "[0, inf)"), generator(seed), check_host_dtype(dtype)
    labels = rng.permutation(np.arange(count, dtype=np.int32) % 2)
    step = np.linspace(0, 49, length)
    angle, radius = np.outer(1 - 2 * labels, step * np.pi / 16), 6.5 * (1 - step / 104)
    x = np.stack([radius * np.sin(angle), radius * np.cos(angle)], axis=-1)
    return (x + rng.normal(0, noise, x.shape)).astype(dtype), labels
