"""Data sets for the classification of sequences."""

import numpy as np
from numpy.typing import DTypeLike

from luxpy.core.checks.settings import check_number, check_size
from luxpy.core.errors import naming
from luxpy.datasets.settings import check_host_dtype, generator


@naming("spirals")
def spirals(
    count: int = 1000, length: int = 50, *, noise: float = 0.01, seed: int = 0, dtype: DTypeLike = np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """Generate noisy spirals in the plane, each labelled as clockwise or anticlockwise.

    Each spiral starts at (0, 6.5) and makes about one and a half turns inwards. The task follows the tutorial on
    recurrent networks of Lux.jl.

    Args:
        count: The number of spirals.
        length: The number of points along each spiral, at least 2.
        noise: The standard deviation of the Gaussian noise that is added to each coordinate.
        seed: A non-negative integer that selects the noise and the order of the labels.
        dtype: The floating dtype of `x`.

    Returns:
        A pair of `x (count, length, 2)` and int32 `labels (count,)`. The label is 0 for clockwise and 1 for
            anticlockwise. `count // 2` spirals are anticlockwise, and the order is shuffled.

    Examples:
        >>> x, labels = lux.datasets.spirals(10)
        >>> x.shape, int(labels.sum())
        ((10, 50, 2), 5)
    """
    count = check_size("count", count)
    length = check_size("length", length, least=2)
    noise = check_number("noise", noise, "[0, inf)")
    rng = generator(seed)
    dtype = check_host_dtype(dtype)

    labels = rng.permutation(np.arange(count, dtype=np.int32) % 2)
    direction = 1 - 2 * labels
    progress = np.linspace(0, 49, length)  # every `length` samples the same curve
    angle = np.outer(direction, progress * np.pi / 16)
    radius = 6.5 * (1 - progress / 104)
    x = np.stack([radius * np.sin(angle), radius * np.cos(angle)], axis=-1)
    x = x + rng.normal(0, noise, x.shape)
    return x.astype(dtype), labels
