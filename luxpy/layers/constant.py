"""Initial values that come from data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.values import check_values
from luxpy.core.errors import DTypeError
from luxpy.core.inputs import as_host_array
from luxpy.core.value import Value


def real_array(name: str, value: Any) -> np.ndarray:
    """Require finite real numbers that can be read now, and return them in float64."""
    array = as_host_array(value)
    if not is_concrete(array) or np.iscomplexobj(array):
        got, fix = ("complex", "Split the two parts.") if is_concrete(array) else ("traced", "Do this outside jit.")
        raise DTypeError(f"expects known real numbers for `{name}`, but got {got} ones. {fix}")
    array = np.asarray(array, np.float64)
    check_values(array, np.isfinite, f"finite `{name}`", "Drop or fill such entries.")
    return array


class Constant(Value):
    """An array's numbers, in a form that a layer's field can hold.

    A layer reads it in `init_state` only. So `setup` gives the right state wherever the layer is nested, and the
    numbers in use are always those of the state.
    """

    def __init__(self, array: Any) -> None:
        self.shape: tuple[int, ...] = np.shape(array)
        self.data = np.asarray(array, "<f8").tobytes()

    def numbers(self) -> np.ndarray:
        """Return the numbers in float64."""
        return np.frombuffer(self.data, "<f8").reshape(self.shape)

    def array(self, dtype: DTypeLike) -> jax.Array:
        """Return the numbers as a JAX array."""
        return jnp.asarray(self.numbers(), dtype)

    def __repr__(self) -> str:
        return f"array{list(self.shape)}" if self.shape else f"{self.numbers():.4g}"
