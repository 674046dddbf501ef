"""Layers that rearrange or select the entries of an array. They have no params and no state."""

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
    """Require an array that starts with the named axes, and has no axis of length 0."""
    x = as_array(x)
    return with_axes(x, *axes, *("features",) * (x.ndim - len(axes)))


class Flatten(Layer):
    """Flattens each sample to a vector, in row-major order.

    - Input: an array `(batch, ...)` with at least two axes.
    - Output: an array `(batch, features)`.
    - Params: none.
    - State: none.

    Examples:
        >>> y, state = lux.Flatten()(jnp.ones((5, 4, 4, 2)), {}, {})
        >>> y.shape
        (5, 32)
    """

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = _with_leading(x, "batch", "features")
        return x.reshape(x.shape[0], -1), state


class Reshape(Layer):
    """Reshapes each sample, and keeps the batch axis.

    - Input: an array `(batch, ...)`.
    - Output: an array `(batch, *shape)`.
    - Params: none.
    - State: none.

    Args:
        shape: The new shape of one sample, without the batch axis. One entry may be -1, and that length is then
            computed from the size of the input.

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
                "Pass the shape of one sample, without the batch axis."
            )

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = _with_leading(x, "batch")
        entries = math.prod(x.shape[1:])
        known = abs(math.prod(self.shape))  # the product of the sizes other than -1
        if -1 in self.shape:
            fits, expected = entries % known == 0, f"a multiple of {known}"
        else:
            fits, expected = entries == known, f"{known}"
        if not fits:
            raise ShapeError(
                f"expects {expected} entries per sample, but got {entries}, in shape {x.shape}. "
                "Axis 0 is the batch: keep it in the input, and leave it out of `shape`."
            )
        return x.reshape(x.shape[0], *self.shape), state


class Select(Layer):
    """Takes the entry `index` along `axis`, and removes that axis.

    - Input: an array `(batch, ...)`.
    - Output: an array with the other axes of the input.
    - Params: none.
    - State: none.

    Args:
        axis: The axis to index, where axis 0 is the batch. A negative axis counts from the end.
        index: The entry to take. A negative index counts from the end.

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
            raise ShapeError(
                f"expects an input that has an axis {self.axis}, but got shape {x.shape}. "
                "Axes count from 0, and axis 0 is the batch."
            )
        size = x.shape[self.axis]
        if not -size <= self.index < size:
            raise RangeError(
                f"expects an index from {-size} to {size - 1} on axis {self.axis} of shape {x.shape}, but got "
                f"{self.index}. Indices and axes count from 0, and axis 0 is the batch."
            )
        return jax.lax.index_in_dim(x, self.index, self.axis % x.ndim, keepdims=False), state


class ReverseSequence(Layer):
    """Reverses the time axis of a batch of sequences.

    The layer does not accept a `Padded`. To read padded sequences backwards, use `Recurrence(cell, reverse=True)`.

    - Input: an array `(batch, time, ...)`.
    - Output: an array with the shape of the input.
    - Params: none.
    - State: none.

    Examples:
        >>> y, state = lux.ReverseSequence()(jnp.array([[1, 2, 3]]), {}, {})
        >>> y.tolist()
        [[3, 2, 1]]
    """

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        return jnp.flip(_with_leading(x, "batch", "time"), 1), state
