"""The checks of `seed` and `dtype`, which every generator takes."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.settings import check_size
from luxpy.core.errors import DTypeError


def generator(seed: Any) -> np.random.Generator:
    """Check that `seed` is a non-negative integer, and return NumPy's random generator for it."""
    return np.random.default_rng(check_size("seed", seed, least=0))


def check_host_dtype(dtype: Any) -> np.dtype:
    """Check for a real floating dtype, and return it. The data stays in NumPy, so float64 needs no x64 mode."""
    try:
        if dtype is not None and jnp.issubdtype(np.dtype(dtype), jnp.floating):
            return np.dtype(dtype)
    except TypeError:
        pass
    raise DTypeError(f"expects a floating dtype, but got {dtype!r}. Pass np.float32 or np.float64.")
