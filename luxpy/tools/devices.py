"""Moving the arrays of a pytree between the CPU and a GPU."""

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

_NO_GPU = "JAX finds no GPU. If this machine has a GPU, install luxpy's [cuda12] or [cuda13] extra."


@dataclasses.dataclass(frozen=True)
class Move:
    """A function that returns a pytree with its arrays on `device`. It keeps every dtype that JAX can represent."""

    device: Any

    def __call__(self, tree: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(as_host_tree(tree))
        narrowed_dtypes = {str(leaf.dtype) for leaf in leaves if _is_array(leaf) and would_narrow(leaf.dtype)}
        if narrowed_dtypes:
            names = " and ".join(sorted(narrowed_dtypes))
            warn(
                f"x64 is off, so moving {names} data to {self.device} halves its precision. "
                f"Cast the data first with `lux.f32`, or {ENABLE_X64}."
            )
        moved = [jax.device_put(leaf, self.device) if _is_array(leaf) else leaf for leaf in leaves]
        return jax.tree.unflatten(structure, moved)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def cpu_device() -> Move:
    """Return a function that moves the arrays of a pytree to the CPU.

    Returns:
        A function from a pytree to a new pytree. It keeps the dtypes, but with x64 off it warns and converts float64
        to float32. Its attribute `device` is the JAX device.

    Examples:
        >>> to_cpu = lux.cpu_device()
        >>> params = to_cpu({"weight": np.ones((3, 2), np.float32)})
        >>> params["weight"].device.platform
        'cpu'
    """
    return Move(jax.local_devices(backend="cpu")[0])


@naming("gpu_device")
def gpu_device(index: int = 0, *, required: bool = False) -> Move:
    """Return a function that moves the arrays of a pytree to a GPU.

    Args:
        index: Which of this process's GPUs to use, counted from 0.
        required: Whether a missing GPU is an error. By default, `gpu_device` warns once and uses the CPU instead.

    Returns:
        A function from a pytree to a new pytree. It keeps the dtypes, but with x64 off it warns and converts float64
        to float32. Its attribute `device` is the JAX device.

    Raises:
        DeviceError: If there is no GPU and `required` is true, or if there are GPUs but none has this index.

    Examples:
        >>> try:
        ...     to_device = lux.gpu_device(required=True)
        ... except lux.DeviceError:
        ...     to_device = lux.cpu_device()
        >>> x = to_device(np.ones((5, 3), np.float32))
        >>> x.device == to_device.device
        True
    """
    index = check_size("index", index, least=0)
    try:
        gpus = jax.local_devices(backend="gpu")
    except RuntimeError as error:
        if required:
            raise DeviceError(f"expects a GPU because `required` is True, but {_NO_GPU}") from error
        _warn_of_no_gpu()
        return cpu_device()
    if index >= len(gpus):
        raise DeviceError(
            f"expects an index below {len(gpus)}, the number of GPUs, but got {index}. GPU indices start at 0."
        )
    return Move(gpus[index])


@functools.cache
def _warn_of_no_gpu() -> None:
    warn(f"Using the CPU: {_NO_GPU}")
