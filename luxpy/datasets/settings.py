"""The two settings that every generator takes."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.settings import check_size
from luxpy.core.errors import DTypeError


def generator(seed: Any) -> np.random.Generator:
    """Return NumPy's generator for an integer seed."""
    return np.random.default_rng(check_size("seed", seed, least=0))


def check_host_dtype(dtype: Any) -> np.dtype:
    """Require a real floating dtype. The data stay in NumPy, so float64 needs no x64 mode."""
    try:
        if dtype is not None and jnp.issubdtype(np.dtype(dtype), jnp.floating):
            return np.dtype(dtype)
    except TypeError:
        pass
    raise DTypeError(f"expects a floating dtype, but got {dtype!r}. Use np.float32 or np.float64.")
