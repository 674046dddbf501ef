"""Moving trees between the CPU and a GPU."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from luxpy.core.checks.settings import check_size
from luxpy.core.dtypes import ENABLE_X64, would_narrow
from luxpy.core.errors import DeviceError, naming, warn
from luxpy.core.inputs import as_host_tree
from luxpy.core.trees import Tree

_NO_GPU = "JAX finds no GPU. If there is one, install luxpy's [cuda12] or [cuda13] extra."


@dataclasses.dataclass(frozen=True)
class Move:
    """A function that puts the arrays of a tree on `device`, and keeps every dtype that JAX can hold."""

    device: Any

    def __call__(self, tree: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(as_host_tree(tree))
        if wide := {str(leaf.dtype) for leaf in leaves if _is_array(leaf) and would_narrow(leaf.dtype)}:
            warn(
                f"x64 is off, so moving {' and '.join(sorted(wide))} data to {self.device} halves its precision. "
                f"Cast it first with `lux.f32`, or {ENABLE_X64}."
            )
        moved = [jax.device_put(leaf, self.device) if _is_array(leaf) else leaf for leaf in leaves]
        return jax.tree.unflatten(structure, moved)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def cpu_device() -> Move:
    """Return a function that moves a tree's arrays to the CPU. Its `.device` is the JAX device."""
    return Move(jax.local_devices(backend="cpu")[0])


@naming("gpu_device")
def gpu_device(index: int = 0, *, required: bool = False) -> Move:
    """Return a function that moves a tree's arrays to a GPU. Its `.device` is the JAX device.

    With no GPU it warns once and gives the CPU, or with `required=True` raises `DeviceError`.
    """
    index = check_size("index", index, least=0)
    try:
        gpus = jax.local_devices(backend="gpu")
    except RuntimeError as error:
        if required:
            raise DeviceError(f"expects a GPU, as `required=True`, but {_NO_GPU}") from error
        _warn_of_no_gpu()
        return cpu_device()
    if index >= len(gpus):
        raise DeviceError(
            f"expects an index below {len(gpus)}, the number of GPUs, but got {index}. They count from 0."
        )
    return Move(gpus[index])


@functools.cache
def _warn_of_no_gpu() -> None:
    warn(f"Using the CPU: {_NO_GPU}")
