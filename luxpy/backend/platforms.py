"""A hint, available during tracing, about the platform that the traced code will run on.

`fit` and `minimize` know which device holds the params, and set the hint. Under a plain `jax.jit` the platform is
unknown until the program is lowered, so use the hint only to choose between two ways of computing the same result.
If the choice also matters under `jax.jit`, use `jax.lax.platform_dependent`, which traces both ways.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_for_gpu: ContextVar[bool] = ContextVar("is_for_gpu", default=False)


@contextlib.contextmanager
def tracing_for(*, gpu: bool) -> Iterator[None]:
    """Declare whether the code that is traced inside this block will run on a GPU."""
    token = _is_for_gpu.set(gpu)
    try:
        yield
    finally:
        _is_for_gpu.reset(token)


def is_for_gpu() -> bool:
    """Return whether the code that is being traced is known to be for a GPU."""
    return _is_for_gpu.get()
