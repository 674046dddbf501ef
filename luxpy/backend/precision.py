"""Asking for full float32 products, which a GPU would otherwise compute in TF32.

JAX reads the precision while it traces a product. It traces a derivative rule or a `custom_vjp`'s backward pass later,
outside the block that traced the function. So the request must surround the differentiation too, and each rule of
luxpy's that has a product must repeat it.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])

# JAX has no algorithms for a convolution, and treats these presets there as its default, which is one TF32 product.
_NEAR_FLOAT32 = "BF16_BF16_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9", "TF32_TF32_F32_X3", "F32_F32_F32"


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Return a context that asks for full float32 products, unless the user chose a precision."""
    if jax.default_matmul_precision.value is None:
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def in_full_precision(f: F) -> F:
    """Make a function run inside `full_precision`."""

    @functools.wraps(f)
    def precise(*args: Any, **kwargs: Any) -> Any:
        with full_precision():
            return f(*args, **kwargs)

    return cast(F, precise)


def precision_for_convolution() -> str | None:
    """Return the current precision, or "highest" in place of a preset that only a matrix product can follow."""
    precision = jax.default_matmul_precision.value
    return "highest" if precision in _NEAR_FLOAT32 else precision
