"""Further processes within a part, for work that needs its own flags or its own library."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from gpu_run.part import show_stack_when_stopped


def new_process(xla_flags="", precision=None):
    """Return an executor with one fresh process, whose JAX starts with these further flags and this precision."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_set_up, initargs=(xla_flags, precision))


def _set_up(xla_flags, precision):
    show_stack_when_stopped()
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip()
    if precision:
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = precision
