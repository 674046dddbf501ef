"""Batches of sequences of unequal length."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.values import check_values, poison
from luxpy.core.errors import ArgumentError, ShapeError, naming
from luxpy.core.inputs import as_host_array
from luxpy.core.trees import Tree

F = TypeVar("F", bound=Callable[..., Any])


@jax.tree_util.register_pytree_with_keys_class
class Padded:
    """Sequences of unequal length, padded to one array. Give either `lengths` or `mask`.

    A masked step has no effect on any output or gradient, whatever it holds, NaN too.

    Args:
        values: `(batch, time, ...)`.
        lengths: `(batch,)`, each from 0 to `time`: how many steps at the start of each sequence are real.
        mask: `(batch, time)`, true for the real steps, which need not be adjacent.

    Examples:
        >>> lux.Padded(jnp.ones((2, 3, 1)), [3, 1]).mask.tolist()
        [[True, True, True], [True, False, False]]
    """

    values: jax.Array
    mask: jax.Array

    @naming("Padded")
    def __init__(self, values: Any, lengths: Any = None, *, mask: Any = None) -> None:
        self.values = as_array(values)
        shape = self.values.shape
        if (lengths is None) == (mask is None):
            raise ArgumentError("expects either `lengths` or `mask`, but got both or neither. Give one.")
        if len(shape) < 2:
            raise ShapeError(f"expects values of shape (batch, time, ...), but got {shape}. Add the missing axes.")
        name, given, axes = ("lengths", lengths, 1) if mask is None else ("mask", mask, 2)
        given = as_host_array(given)
        if given.shape != shape[:axes]:
            raise ShapeError(
                f"expects `{name}` of shape {shape[:axes]} for values of shape {shape}, but got {given.shape}. "
                "Give one length a sequence, or `mask=` with one entry a step."
            )
        if mask is None:
            expected, fix = (
                f"whole lengths from 0 to {shape[1]}",
                "Axis 1 of the values is time: pad it to the longest.",
            )
            valid = check_values(given, lambda n: (n >= 0) & (n <= shape[1]) & (n % 1 == 0), expected, fix)
            self.mask = jnp.arange(shape[1]) < given[:, None]
        else:
            fix = "Use True for the real steps and False for padding."
            valid = None if given.dtype == bool else check_values(given, lambda m: m * m == m, "a boolean mask", fix)
            self.mask = jnp.asarray(given, bool)
        if valid is not None:  # bad steps count as real, so that their NaN shows
            self.values, self.mask = poison(self.values, valid), self.mask | ~valid.reshape(shape[0], -1)

    @classmethod
    @naming("Padded.from_sequences")
    def from_sequences(cls, sequences: Iterable[Any]) -> Self:
        """Pad sequences, each `(time, ...)`, with zeros to the length of the longest."""
        arrays = [np.asarray(as_host_array(sequence)) for sequence in sequences]
        if len({array.shape[1:] for array in arrays}) != 1 or any(array.ndim == 0 for array in arrays):
            raise ShapeError(
                "expects sequences whose shapes differ in the first axis only, but got "
                f"{[array.shape for array in arrays[:5]]}. Put time first in each."
            )
        lengths = [len(array) for array in arrays]
        dtype = np.result_type(*{array.dtype for array in arrays})
        values = np.zeros((len(arrays), max(lengths), *arrays[0].shape[1:]), dtype)
        for row, array in zip(values, arrays, strict=True):
            row[: len(array)] = array
        return cls(values, lengths)

    @property
    def lengths(self) -> jax.Array:
        """The number of real steps in each sequence, `(batch,)`."""
        return self.mask.sum(axis=1)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("values", "mask")], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[Any]) -> Self:
        padded = object.__new__(cls)
        padded.values, padded.mask = children
        return padded

    def __repr__(self) -> str:
        return f"Padded({self.values!r}, mask={self.mask!r})"


def where(mask: jax.Array, real: jax.Array, other: Any = 0) -> jax.Array:
    """Take `real` where a mask over its leading axes is true, and `other` elsewhere."""
    mask = jnp.reshape(mask, mask.shape + (1,) * (real.ndim - mask.ndim))
    return jnp.where(mask, real, jnp.asarray(other, real.dtype))


def zero_padding(padded: Padded) -> jax.Array:
    """Return the values with zeros at the masked steps. Done before any arithmetic, it keeps NaN out of gradients."""
    return where(padded.mask, padded.values)


def with_mask(values: jax.Array, mask: jax.Array) -> Padded:
    """Return `values` as a `Padded`, with zeros at the masked steps."""
    return Padded(where(mask, values), mask=mask)


def stepwise(call: F) -> F:
    """Let the `__call__` of a layer that treats each time step alone take a `Padded`."""

    @functools.wraps(call)
    def on_values(self: Any, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        if not isinstance(x, Padded):
            return call(self, x, params, state)
        if x.values.ndim < 3:
            raise ShapeError(
                f"expects padded values of shape (batch, time, features), but got {x.values.shape}. "
                "Add the last axis with `x[..., None]`."
            )
        y, state = call(self, zero_padding(x), params, state)
        return with_mask(y, x.mask), state

    return cast(F, on_values)
