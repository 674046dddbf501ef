"""Loading the compiled kernels, if there are any."""

import ctypes
import dataclasses
import functools
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from luxpy.core.errors import ArgumentError

VARIABLE = "LUXPY_NATIVE"
LANES = {"avx512": 16, "avx2": 8, "baseline": 4}  # the floats in a vector of each instruction set
_INSTALL_AGAIN = "install luxpy again from source, with pip's --force-reinstall --no-deps --no-cache-dir"


@dataclasses.dataclass(frozen=True)
class NativeStatus:
    """Which kernels are in use on the CPU.

    Attributes:
        instructions: `"avx512"`, `"avx2"` or `"baseline"`, or None if the native kernels are not in use.
        kernels: The layers that have a native kernel in use.
        reason: Why, as a sentence.
    """

    instructions: str | None
    kernels: tuple[str, ...]
    reason: str


def native_status() -> NativeStatus:
    """Tell whether luxpy's C++ kernels are in use on the CPU, and why.

    The environment variable `LUXPY_NATIVE=0` turns them off, and `avx2` or `baseline` limits their instructions. It is
    read once, when a kernel is first needed. Like `jax.devices()`, this starts JAX's back ends.

    Examples:
        >>> lux.kernels.native_status().instructions in ("avx512", "avx2", "baseline", None)
        True
    """
    return _load()[1]


def lanes() -> int:
    """Return the number of floats in a vector of the instructions in use, or 0 if there are no native kernels."""
    return LANES.get(native_status().instructions or "", 0)


@functools.cache
def _load() -> tuple[Any, NativeStatus]:
    def without(reason: str) -> tuple[None, NativeStatus]:
        return None, NativeStatus(None, (), reason)

    wish = os.environ.get(VARIABLE) or "1"
    if wish not in ("0", "1", *LANES):
        raise ArgumentError(
            f"expects the environment variable {VARIABLE} to be 0, 1 or one of {list(LANES)}, but got {wish!r}. "
            "Set it to 0 to turn the native kernels off."
        )
    if wish == "0":
        return without(f"{VARIABLE}=0 turns them off.")
    found = importlib.util.find_spec("luxpy.kernels.native._compiled")
    if found is None or found.origin is None:
        return without(f"They were not compiled. Install a C++17 compiler, such as g++, and then {_INSTALL_AGAIN}.")
    try:
        # Until the back end starts, JAX puts registrations off, and one that it then refuses keeps it from starting.
        jax.devices("cpu")
    except RuntimeError as error:
        return without(f"JAX has no CPU back end here. The error was: {error}")
    try:
        library = ctypes.CDLL(found.origin)
        for name in ("luxpy_cell", "luxpy_conv"):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        return without(f"They were compiled for another system or jaxlib, so {_INSTALL_AGAIN}. The error was: {error}")
    library.luxpy_cell_kept_size.restype = ctypes.c_int64

    best = next(name for name, count in LANES.items() if count <= library.luxpy_most_lanes())
    if LANES.get(wish, LANES[best]) < LANES[best]:
        best, reason = wish, f"{VARIABLE} limits them to these instructions."
    else:
        reason = "These are the best instructions that this processor has."
    return library, NativeStatus(best, ("LSTMCell", "GRUCell", "Conv"), reason)


def cell_kept_size(settings: Sequence[int]) -> int:
    """Return how many floats a cell's forward pass keeps for its backward pass."""
    return _load()[0].luxpy_cell_kept_size((ctypes.c_int64 * len(settings))(*settings), len(settings))


def call(name: str, settings: Sequence[int], inputs: Sequence[jax.Array], shapes: Sequence[Any]) -> list[jax.Array]:
    """Call a kernel, whose results are float32 arrays of these shapes."""
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return list(jax.ffi.ffi_call(name, results)(*inputs, settings=np.array(settings, np.int64)))
