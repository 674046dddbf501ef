"""Checks of dropout's settings."""

import sys
from typing import Any

from luxpy.core.checks.settings import check_number, check_shape
from luxpy.core.errors import ShapeError


def check_rate(value: Any, name: str = "rate") -> float:
    """Require a probability of dropping that leaves something to keep."""
    return check_number(name, value, "[0, 1)")


def check_axes(value: Any, name: str = "shared_axes") -> tuple[int, ...]:
    """Require one axis or several, and sort them."""
    return tuple(sorted(set(check_shape(name, value, least=-sys.maxsize))))


def mask_shape(shape: tuple[int, ...], shared_axes: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` with 1 on the shared axes."""
    if any(not -len(shape) <= axis < len(shape) for axis in shared_axes):
        raise ShapeError(
            f"expects an input that has the shared axes {shared_axes}, but got shape {shape}. "
            "Count axes from 0, with the batch."
        )
    return tuple(1 if {axis, axis - len(shape)} & {*shared_axes} else size for axis, size in enumerate(shape))
