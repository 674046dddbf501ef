"""Batches of sequences of unequal length, and targets of which only some entries count."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.inputs import as_array, is_layer_result
from luxpy.core.checks.values import check_values, poison
from luxpy.core.errors import ArgumentError, ShapeError, StructureError, naming
from luxpy.core.inputs import as_host_array
from luxpy.core.trees import describe
from luxpy.core.value import Value

F = TypeVar("F", bound=Callable[..., Any])


@jax.tree_util.register_pytree_with_keys_class
class Padded:
    """Sequences of unequal length, padded to one array. Give either `lengths` or `mask`.

    A masked step has no effect on any output or gradient, whatever it holds, NaN too.

    Args:
        values: `(batch, time, ...)`.
        lengths: `(batch,)`, each from 0 to `time`: how many steps at the start of each sequence are real.
        mask: `(batch, time)`, true for the real steps, which need not be adjacent. For a loss, the mask may have any
            number of the values' leading axes: `(batch,)` picks samples, and `(batch, height, width)` picks pixels.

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
        if mask is None and len(shape) < 2:
            raise ShapeError(f"expects values of shape (batch, time, ...), but got {shape}. Add the missing axes.")
        given = as_host_array(lengths if mask is None else mask)
        if mask is None and given.shape != shape[:1]:
            raise ShapeError(
                f"expects `lengths` of shape {shape[:1]} for values of shape {shape}, but got {given.shape}. "
                "Give one length a sequence, or `mask=` with one entry a step."
            )
        if not given.ndim or given.shape != shape[: given.ndim]:
            fix = "Repeat a mask that all samples share with `np.broadcast_to`."
            if given.ndim > 1 and given.shape == (*shape[: given.ndim - 1], 1):
                fix = "Drop its last axis with `mask[..., 0]`."
            raise ShapeError(
                f"expects `mask` of shape {shape[:2]}, or of other leading axes of the values {shape}, but got "
                f"{given.shape}. {fix}"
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
            self.values, self.mask = _spoiled(self.values, valid), self.mask | ~spread(valid, self.mask.shape)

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
        """The number of real steps in each sequence, or of true entries in each sample's mask: `(batch,)`."""
        return self.mask.sum(axis=tuple(range(1, self.mask.ndim)))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("values", "mask")], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[Any]) -> Self:
        padded = object.__new__(cls)
        padded.values, padded.mask = children
        return padded

    def __repr__(self) -> str:
        return f"Padded({self.values!r}, mask={self.mask!r})"


def _spoiled(values: jax.Array, valid: jax.Array) -> jax.Array:
    """Make bad steps NaN. Integers must stay integers, so they get a value that no index or label can have."""
    if not jnp.issubdtype(values.dtype, jnp.integer):
        return poison(values, valid)
    signed = values.astype(jnp.promote_types(values.dtype, jnp.int32))
    return where(valid, signed, jnp.iinfo(signed.dtype).min)


def where(mask: jax.Array, real: jax.Array, other: Any = 0) -> jax.Array:
    """Take `real` where a mask over its leading axes is true, and `other` elsewhere."""
    mask = jnp.reshape(mask, mask.shape + (1,) * (real.ndim - mask.ndim))
    return jnp.where(mask, real, jnp.asarray(other, real.dtype))


def spread(mask: Any, shape: tuple[int, ...]) -> Any:
    """Return a mask over the leading axes of `shape` as one over all of them. A NumPy array stays one."""
    xp = np if isinstance(mask, np.ndarray) else jnp
    return xp.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)


def common_mask(masks: list[jax.Array]) -> jax.Array:
    """Return where all of some masks over the leading axes of one array are true."""
    shape = max((mask.shape for mask in masks), key=len)
    return functools.reduce(operator.and_, (spread(mask, shape) for mask in masks))


def _mask_of_steps(padded: Padded) -> jax.Array:
    """Require the mask of a batch of sequences, which is the only kind that layers take."""
    if padded.mask.ndim != 2:
        raise ShapeError(
            f"expects a Padded whose mask is (batch, time), but got a mask of shape {padded.mask.shape}. "
            "Other masks are for losses: give the model a plain array, and put the mask on the target."
        )
    return padded.mask


def zero_padding(padded: Padded) -> jax.Array:
    """Return the sequences with zeros at masked steps. Done before any arithmetic, it keeps NaN out of gradients."""
    return where(_mask_of_steps(padded), padded.values)


def with_mask(values: jax.Array, mask: jax.Array) -> Padded:
    """Return `values` as a `Padded`, with zeros at the masked steps."""
    return Padded(where(mask, values), mask=mask)


@overload
def stepwise(f: F, /, *, scalar_steps: bool = False) -> F: ...
@overload
def stepwise(*, scalar_steps: bool = False) -> Callable[[F], F]: ...
def stepwise(f: Any = None, /, *, scalar_steps: bool = False) -> Any:
    """Say that a layer's `__call__`, or a function, treats each time step alone, so that it takes a `Padded`.

    The function gets a plain array `(batch, time, ...)`, and its output becomes a `Padded` with the same mask. The
    masked steps hold a copy of their sequence's first real step, so they give no NaN that the real steps do not give.
    In a sequence with no real step they hold zeros. Any other input is passed on as it is.

    It also marks the function of a `Loss`, whose masked terms then do not count.

    Args:
        f: A `__call__`, a function for `compact`, or a function of an array.
        scalar_steps: Also accept values of shape `(batch, time)`. Leave it off if the function works on the last axis,
            which would be the time there.

    Examples:
        >>> class Cube(lux.Layer):
        ...     @lux.stepwise
        ...     def __call__(self, x, params, state):
        ...         return x**3 + 1, state
        >>> y, state = Cube()(lux.Padded(jnp.ones((1, 3, 1)), [2]), {}, {})
        >>> y.values.ravel().tolist()
        [2.0, 2.0, 0.0]
    """
    if f is None:
        return functools.partial(stepwise, scalar_steps=scalar_steps)
    if isinstance(f, type | Value) or not callable(f):
        raise StructureError(
            f"stepwise expects a function, but got {describe(f)}. Put `@lux.stepwise` above the layer's `__call__`."
        )

    @functools.wraps(f, updated=())
    def on_steps(*args: Any, **kwargs: Any) -> Any:
        masks = [_mask_of_steps(entry) for arg in args for entry in _entries(arg) if isinstance(entry, Padded)]
        if not masks:
            return f(*args, **kwargs)
        result = f(*(_unpacked(arg, scalar_steps) for arg in args), **kwargs)
        as_padded = functools.partial(_steps_as_padded, functools.reduce(operator.and_, masks))
        if is_layer_result(result):
            return jax.tree.map(as_padded, result[0]), result[1]
        return jax.tree.map(as_padded, result)

    vars(on_steps)["_lux_stepwise"] = True
    return on_steps


def is_stepwise(f: Any) -> bool:
    """Tell whether a function is marked with `stepwise`."""
    return getattr(f, "_lux_stepwise", False)


def _entries(argument: Any) -> tuple[Any, ...]:
    return argument if type(argument) is tuple else (argument,)


def _unpacked(argument: Any, scalar_steps: bool) -> Any:
    """Return an argument with a plain array for each `Padded`, alone or in a tuple."""
    plain = tuple(_filled(entry, scalar_steps) if isinstance(entry, Padded) else entry for entry in _entries(argument))
    return plain if type(argument) is tuple else plain[0]


def _filled(padded: Padded, scalar_steps: bool) -> jax.Array:
    """Return the values, with each sequence's first real step in the place of its masked ones."""
    values, mask = padded.values, padded.mask
    if values.ndim < 3 and not scalar_steps:
        raise ShapeError(
            f"expects padded values of shape (batch, time, features), but got {values.shape}. "
            "Add the last axis with `x[..., None]`, or give a function of your own `stepwise(f, scalar_steps=True)`."
        )
    is_first = mask & (jnp.cumsum(mask, axis=1) == 1)
    first = where(is_first, jax.lax.stop_gradient(values)).sum(axis=1, keepdims=True)
    return where(mask, values, first)


def _steps_as_padded(mask: jax.Array, y: Any) -> Padded:
    if jnp.shape(y)[:2] != mask.shape:
        raise ShapeError(
            f"expects an output with the batch and the time of its padded input, {mask.shape}, but got shape "
            f"{jnp.shape(y)}. Use `stepwise` only on what treats each step alone."
        )
    return with_mask(y, mask)
