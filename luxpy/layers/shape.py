"""Layers that rearrange or pick entries. None has params or state."""

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.core.checks.inputs import as_array, with_axes
from luxpy.core.checks.settings import check_shape, check_size
from luxpy.core.errors import ArgumentError, RangeError, ShapeError
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree
from luxpy.core.value import checked


def _with_leading(x: Any, *axes: str) -> jax.Array:
    """Require an array that starts with the named axes, and has no empty one."""
    x = as_array(x)
    return with_axes(x, *axes, *("features",) * (x.ndim - len(axes)))


class Flatten(Layer):
    """Joins all axes but the batch, the last running fastest: `(batch, ...)` becomes `(batch, features)`.

    No params and no state.

    Examples:
        >>> y, state = lux.Flatten()(jnp.ones((5, 4, 4, 2)), {}, {})
        >>> y.shape
        (5, 32)
    """

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = _with_leading(x, "batch", "features")
        return x.reshape(x.shape[0], -1), state


class Reshape(Layer):
    """Gives each sample a new shape: `(batch, ...)` becomes `(batch, *shape)`. No params and no state.

    Args:
        shape: One sample's shape, without the batch. One entry may be -1, for whatever length fits.

    Examples:
        >>> y, state = lux.Reshape((4, 4, -1))(jnp.ones((5, 32)), {}, {})
        >>> y.shape
        (5, 4, 4, 2)
    """

    shape: tuple[int, ...] = checked(check_shape, least=-1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 in self.shape or self.shape.count(-1) > 1:
            raise ArgumentError(
                f"expects positive sizes and at most one -1 in `shape`, but got {self.shape}. "
                "Give one sample's shape, without the batch."
            )

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = _with_leading(x, "batch")
        entries, known, is_open = math.prod(x.shape[1:]), abs(math.prod(self.shape)), -1 in self.shape
        if entries % known if is_open else entries != known:
            raise ShapeError(
                f"expects {'a multiple of ' * is_open}{known} entries a sample, but got {entries}, in shape {x.shape}. "
                "Axis 0 is the batch: keep it in the input, and leave it out of `shape`."
            )
        return x.reshape(x.shape[0], *self.shape), state


class Select(Layer):
    """Takes the entry `index` along `axis`, and drops that axis. No params and no state.

    The batch is axis 0. As in Python, a negative axis or index counts from the end.

    Examples:
        >>> last_step, state = lux.Select(1, -1)(jnp.ones((5, 20, 3)), {}, {})
        >>> last_step.shape
        (5, 3)
    """

    axis: int = checked(check_size, least=-sys.maxsize)
    index: int = checked(check_size, least=-sys.maxsize)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = _with_leading(x, "batch")
        if not -x.ndim <= self.axis < x.ndim:
            raise ShapeError(f"expects an axis {self.axis}, but got shape {x.shape}. Count from 0, which is the batch.")
        if not -(size := x.shape[self.axis]) <= self.index < size:
            raise RangeError(
                f"expects an index from {-size} to {size - 1} on axis {self.axis} of shape {x.shape}, but got "
                f"{self.index}. Indices and axes count from 0, and axis 0 is the batch."
            )
        return jax.lax.index_in_dim(x, self.index, self.axis % x.ndim, keepdims=False), state


class ReverseSequence(Layer):
    """Reverses the time axis of `(batch, time, ...)`. No params and no state.

    It refuses a `Padded`. To read padded sequences backwards, use `Recurrence(cell, reverse=True)`.
    """

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        return jnp.flip(_with_leading(x, "batch", "time"), 1), state
