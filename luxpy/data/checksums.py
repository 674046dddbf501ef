"""Checksums of arrays and of traced programs, which are the same in every process."""

import re
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from luxpy.backend.leaves import numbers_of
from luxpy.backend.programs import Program
from luxpy.core.trees import Tree
from luxpy.data.files import Stored, pieces, stored_in


def checksum(tree: Tree) -> int:
    """Return a checksum of the numbers in a pytree as JAX sees them. Arrays that this host cannot read are left out."""
    total = 0
    for leaf in filter(_is_readable, jax.tree.leaves(tree)):
        with jax.set_mesh(None):
            array = np.atleast_1d(numbers_of(leaf))
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        for _, piece in pieces(array):
            total = zlib.crc32(piece.astype(dtype, copy=False).tobytes(), total)
    return total >> 1  # 31 bits fit in the int32 that `Placement.from_every_host` sends.


def _is_readable(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return leaf.is_fully_addressable or leaf.is_fully_replicated
    return not isinstance(leaf, jax.Ref)


def checksums_of_data(arrays: Tree, first_batch: Callable[[], Tree]) -> dict[str, int]:
    """Return a checksum of each array in memory. For the arrays in files, only the first batch is read."""
    leaves = enumerate(jax.tree.leaves(arrays))
    checksums = {f"values of array {index}": checksum(leaf) for index, leaf in leaves if not isinstance(leaf, Stored)}
    if stored_in(arrays):
        checksums["first batch"] = checksum(first_batch())
    return checksums


def checksum_of_program(program: Program) -> int:
    """Return a checksum of a program's operations, and of the arrays that it closes over."""
    return zlib.crc32(stable_text(program.code.operations).encode(), checksum(program.constants))


def stable_text(value: Any) -> str:
    """Return `repr(value)` without the addresses of objects, which differ between processes."""
    return re.sub(r" at 0x\w+", "", repr(value))
