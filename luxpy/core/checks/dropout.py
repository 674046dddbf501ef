"""Checks of dropout's settings."""

import sys
from typing import Any

from luxpy.core.checks.settings import check_number, check_shape
from luxpy.core.errors import ShapeError


def check_rate(value: Any, name: str = "rate") -> float:
    """Require a dropout probability of at least 0 and below 1."""
    return check_number(name, value, "[0, 1)")


def check_axes(value: Any, name: str = "shared_axes") -> tuple[int, ...]:
    """Require an axis or a sequence of axes, and return them as a sorted tuple without duplicates."""
    axes = check_shape(name, value, least=-sys.maxsize)
    return tuple(sorted(set(axes)))


def mask_shape(shape: tuple[int, ...], shared_axes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the dropout mask for an input of `shape`. The mask has length 1 on each shared axis."""
    rank = len(shape)
    if any(not -rank <= axis < rank for axis in shared_axes):
        raise ShapeError(
            f"expects an input that has the shared axes {shared_axes}, but got shape {shape}. "
            "Pass axes that the input has. They are counted from 0, and axis 0 is the batch."
        )
    shared = {axis % rank for axis in shared_axes}
    return tuple(1 if axis in shared else size for axis, size in enumerate(shape))
