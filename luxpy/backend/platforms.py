"""What code that is being traced may know of the device that it will run on.

`fit` and `minimize` know where the params are, and say so here. Under a plain `jax.jit` nothing is known until the
program is lowered. So this may only choose between two ways to compute the same thing. Where the choice matters under
`jax.jit` too, use `jax.lax.platform_dependent`, which costs a trace of both ways.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_for_gpu: ContextVar[bool] = ContextVar("is_for_gpu", default=False)


@contextlib.contextmanager
def tracing_for(*, gpu: bool) -> Iterator[None]:
    """Say whether the code that is traced within this block will run on a GPU."""
    token = _is_for_gpu.set(gpu)
    try:
        yield
    finally:
        _is_for_gpu.reset(token)


def is_for_gpu() -> bool:
    """Tell whether the code that is being traced is known to be for a GPU."""
    return _is_for_gpu.get()
