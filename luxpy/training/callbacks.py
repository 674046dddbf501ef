"""Interpreting the value that a callback of `fit`, `minimize` or `least_squares` returns."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from luxpy.training.history import History
from luxpy.training.step import TrainState

Callback: TypeAlias = Callable[[TrainState, History], Any]


def asks_to_stop(result: Any) -> bool:
    """Tell whether a callback has returned a true boolean. Any other value, as from `log.write(...)`, is ignored."""
    if isinstance(result, np.generic | np.ndarray | jax.Array):
        return result.dtype == bool and result.size == 1 and bool(result)
    return result is True
