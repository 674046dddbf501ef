"""`Padded`, an array with a mask, and `stepwise`, which lets a function of plain arrays accept a `Padded`.

A step is *real* where the mask is true, and *masked* where the mask is false.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Self, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.inputs import as_array, fits, is_layer_result
from luxpy.core.checks.values import check_values, poison
from luxpy.core.errors import ArgumentError, ShapeError, StructureError, naming
from luxpy.core.inputs import as_host_array
from luxpy.core.trees import describe
from luxpy.core.value import Value

F = TypeVar("F", bound=Callable[..., Any])

# While a stepwise function runs on a `Padded`, this is `batch * time`: the number of steps, real and masked.
_step_count: ContextVar[Any] = ContextVar("step_count", default=None)


@jax.tree_util.register_pytree_with_keys_class
class Padded:
    """Sequences of unequal length, padded to one array, with a mask that marks the real time steps.

    Pass either `lengths` or `mask`. The layers and losses that accept a `Padded` ignore the masked steps: their values,
    even NaN, affect no output and no gradient. A `Padded` is a pytree whose leaves are `values` and `mask`.

    It takes `+`, `-`, `*` and `/` with a number, with an array that broadcasts to its values, and with a `Padded` that
    has the same mask. If two masks differ, an eager call raises `ShapeError`, and a compiled call gives NaN.

    Args:
        values: An array of shape `(batch, time, ...)`.
        lengths: Integers of shape `(batch,)`, each from 0 to `time`. Sequence i has its real steps at `:lengths[i]`.
        mask: Booleans of shape `(batch, time)` that are true at the real steps, which need not be adjacent. For a loss,
            the mask may cover any number of leading axes of `values`. For example, a mask `(batch,)` selects samples,
            and a mask `(batch, height, width)` selects pixels.

    Attributes:
        values: The padded array.
        mask: The boolean mask. If `lengths` was passed, the mask has shape `(batch, time)`.

    Raises:
        RangeError: If a length is out of range. A traced length cannot raise, so the values of its sequence become NaN.
            Integer values become the most negative integer instead, and a layer's output for them is NaN.

    Examples:
        >>> lux.Padded(jnp.ones((2, 3, 1)), [3, 1]).mask.tolist()
        [[True, True, True], [True, False, False]]
    """

    values: jax.Array
    mask: jax.Array

    @naming("Padded")
    def __init__(self, values: Any, lengths: Any = None, *, mask: Any = None) -> None:
        self.values = as_array(values)
        if (lengths is None) == (mask is None):
            got = "neither" if mask is None else "both"
            raise ArgumentError(f"expects either `lengths` or `mask`, but got {got}. Pass exactly one of the two.")
        if mask is None:
            self.mask, valid = _mask_from_lengths(lengths, self.values.shape)
        else:
            self.mask, valid = _checked_mask(mask, self.values.shape)
        if valid is not None:
            self.values = _spoiled(self.values, valid)
            self.mask = self.mask | ~spread(valid, self.mask.shape)  # invalid steps count as real, so their NaN shows

    @classmethod
    @naming("Padded.from_sequences")
    def from_sequences(cls, sequences: Iterable[Any]) -> Self:
        """Pad sequences with zeros to the length of the longest sequence.

        Args:
            sequences: Arrays or lists of shape `(time, ...)`. Only `time` may differ between them.

        Returns:
            A `Padded` with values of shape `(batch, longest time, ...)`.

        Examples:
            >>> padded = lux.Padded.from_sequences([[1, 2, 3], [4]])
            >>> padded.values.tolist(), padded.lengths.tolist()
            ([[1, 2, 3], [4, 0, 0]], [3, 1])
        """
        arrays = [np.asarray(as_host_array(sequence)) for sequence in sequences]
        if len({array.shape[1:] for array in arrays}) != 1 or any(array.ndim == 0 for array in arrays):
            raise ShapeError(
                "expects sequences whose shapes differ in the first axis only, but got "
                f"{[array.shape for array in arrays[:5]]}. Put time first in each sequence."
            )
        lengths = [len(array) for array in arrays]
        dtype = np.result_type(*{array.dtype for array in arrays})
        values = np.zeros((len(arrays), max(lengths), *arrays[0].shape[1:]), dtype)
        for row, array in zip(values, arrays, strict=True):
            row[: len(array)] = array
        return cls(values, lengths)

    @property
    def lengths(self) -> jax.Array:
        """The number of real steps in each sequence (the true entries in each sample's mask), of shape `(batch,)`."""
        return self.mask.sum(axis=tuple(range(1, self.mask.ndim)))

    __array_ufunc__ = None  # so that a NumPy array on the left leaves the operation to this class

    def __add__(self, other: Any) -> "Padded":
        return _arithmetic(operator.add, self, other)

    def __radd__(self, other: Any) -> "Padded":
        return _arithmetic(operator.add, other, self)

    def __sub__(self, other: Any) -> "Padded":
        return _arithmetic(operator.sub, self, other)

    def __rsub__(self, other: Any) -> "Padded":
        return _arithmetic(operator.sub, other, self)

    def __mul__(self, other: Any) -> "Padded":
        return _arithmetic(operator.mul, self, other)

    def __rmul__(self, other: Any) -> "Padded":
        return _arithmetic(operator.mul, other, self)

    def __truediv__(self, other: Any) -> "Padded":
        return _arithmetic(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> "Padded":
        return _arithmetic(operator.truediv, other, self)

    def __neg__(self) -> "Padded":
        return with_mask(-self.values, self.mask)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("values", "mask")], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[Any]) -> Self:
        padded = object.__new__(cls)
        padded.values, padded.mask = children
        return padded

    def __repr__(self) -> str:
        return f"Padded({self.values!r}, mask={self.mask!r})"


@naming("Padded")
def _arithmetic(operation: Callable[[Any, Any], jax.Array], *operands: Any) -> Padded:
    """Apply an elementwise operation to two operands, of which at least one is a `Padded`."""
    first, *others = (operand for operand in operands if isinstance(operand, Padded))
    arrays = [operand.values if isinstance(operand, Padded) else as_array(operand) for operand in operands]
    shapes = [array.shape for array in arrays]
    widest = max((operand.values.shape for operand in (first, *others)), key=math.prod)
    has_equal_axes = all(other.mask.shape == first.mask.shape and other.values.ndim == len(widest) for other in others)
    if not (has_equal_axes and first.values.ndim == len(widest) and all(fits(shape, widest) for shape in shapes)):
        raise ShapeError(
            f"expects an operand that broadcasts to its values, but got shapes {shapes[0]} and {shapes[1]}. "
            "Give both the same axes, with the batch and the time first."
        )
    # Masked steps get ones, since a NaN or a division by zero there would reach the gradient.
    dtype = jnp.result_type(*arrays)
    result = operation(*(where(first.mask, jnp.broadcast_to(array.astype(dtype), widest), 1) for array in arrays))
    for other in others:
        is_equal = first.mask is other.mask or (first.mask == other.mask).all()
        if not is_concrete(is_equal):
            result = _spoiled(result, jnp.broadcast_to(is_equal, first.mask.shape))
        elif not is_equal:
            raise ShapeError("expects two operands with the same mask, but their masks differ. Give both one mask.")
    return with_mask(result, first.mask)


def _mask_from_lengths(lengths: Any, shape: tuple[int, ...]) -> tuple[jax.Array, Any]:
    """Return the mask `(batch, time)` for values of `shape`, and the result of `check_values` for the lengths."""
    if len(shape) < 2:
        raise ShapeError(f"expects values of shape (batch, time, ...), but got {shape}. Add the missing axes.")
    lengths = as_host_array(lengths)
    if lengths.shape != shape[:1]:
        raise ShapeError(
            f"expects `lengths` of shape {shape[:1]} for values of shape {shape}, but got {lengths.shape}. "
            "Pass one length per sequence, or pass `mask=` with one entry per time step."
        )
    time = shape[1]
    valid = check_values(
        lengths,
        lambda length: (length >= 0) & (length <= time) & (length % 1 == 0),
        f"whole lengths from 0 to {time}",
        "Axis 1 of the values is time. Pad that axis to the length of the longest sequence.",
    )
    return jnp.arange(time) < lengths[:, None], valid


def _checked_mask(mask: Any, shape: tuple[int, ...]) -> tuple[jax.Array, Any]:
    """Return a mask for values of `shape` as booleans, and the result of `check_values` for its entries."""
    mask = as_host_array(mask)
    if not mask.ndim or mask.shape != shape[: mask.ndim]:
        if mask.ndim > 1 and mask.shape == (*shape[: mask.ndim - 1], 1):
            fix = "Drop its last axis with `mask[..., 0]`."
        else:
            fix = "If all samples share one mask, repeat it with `np.broadcast_to`."
        raise ShapeError(
            f"expects `mask` of shape {shape[:2]}, or a mask over other leading axes of the values {shape}, but got "
            f"{mask.shape}. {fix}"
        )
    valid = None
    if mask.dtype != bool:
        fix = "Use True for the real steps and False for padding."
        valid = check_values(mask, lambda entry: entry * entry == entry, "a boolean mask", fix)  # only 0 and 1 pass
    return jnp.asarray(mask, bool), valid


def _spoiled(values: jax.Array, valid: jax.Array) -> jax.Array:
    """Make invalid steps NaN. Integers must stay integers, so they get a value that is no valid index or label."""
    if not jnp.issubdtype(values.dtype, jnp.integer):
        return poison(values, valid)
    signed = values.astype(jnp.promote_types(values.dtype, jnp.int32))
    return where(valid, signed, jnp.iinfo(signed.dtype).min)


def poison_invalid_sequences(y: Any, x: Any) -> Any:
    """Make a layer's output `y` NaN for each sequence of integers in its input `x` that `_spoiled` has marked."""

    def poison_leaf(is_valid: jax.Array, leaf: Any) -> Any:
        if not (isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)):
            return leaf
        has_batch_axis = leaf.shape[:1] == is_valid.shape
        return poison(leaf, is_valid if has_batch_axis else is_valid.all())

    for entry in _entries(x):
        if isinstance(entry, Padded) and entry.values.dtype in (jnp.int32, jnp.int64):
            is_marked = where(entry.mask, entry.values == jnp.iinfo(entry.values.dtype).min, False)
            is_valid = ~is_marked.any(axis=tuple(range(1, is_marked.ndim)))
            if is_concrete(is_valid) and is_valid.all():
                continue
            y = jax.tree.map(functools.partial(poison_leaf, is_valid), y)
    return y


def where(mask: jax.Array, real: jax.Array, other: Any = 0) -> jax.Array:
    """Select `real` where `mask` is true and `other` elsewhere. The mask covers the leading axes of `real`."""
    mask = jnp.reshape(mask, mask.shape + (1,) * (real.ndim - mask.ndim))
    return jnp.where(mask, real, jnp.asarray(other, real.dtype))


def spread(mask: Any, shape: tuple[int, ...]) -> Any:
    """Broadcast a mask over the leading axes of `shape` to the whole of `shape`. A NumPy mask stays in NumPy."""
    xp = np if isinstance(mask, np.ndarray) else jnp
    return xp.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)


def common_mask(masks: list[jax.Array]) -> jax.Array:
    """Return the logical and of masks that cover different numbers of leading axes of the same array."""
    shape = max((mask.shape for mask in masks), key=len)
    return functools.reduce(operator.and_, (spread(mask, shape) for mask in masks))


def _mask_of_steps(padded: Padded) -> jax.Array:
    """Return the mask, which must have shape `(batch, time)`. Layers accept no other kind of mask."""
    if padded.mask.ndim != 2:
        raise ShapeError(
            f"expects a Padded whose mask is (batch, time), but got a mask of shape {padded.mask.shape}. "
            "Only losses accept other masks. Pass a plain array to the model, and put the mask on the target."
        )
    return padded.mask


def zero_padding(padded: Padded) -> jax.Array:
    """Return the values with zeros at masked steps. Call this before any arithmetic, to keep NaN out of gradients."""
    return where(_mask_of_steps(padded), padded.values)


def with_mask(values: jax.Array, mask: jax.Array) -> Padded:
    """Return `values` as a `Padded`, with zeros at the masked steps."""
    return Padded(where(mask, values), mask=mask)


@overload
def stepwise(f: F, /, *, scalar_steps: bool = False) -> F: ...
@overload
def stepwise(*, scalar_steps: bool = False) -> Callable[[F], F]: ...
def stepwise(f: Any = None, /, *, scalar_steps: bool = False) -> Any:
    """Declare that a function or a layer's `__call__` treats each time step independently, so it can take a `Padded`.

    The function receives a plain array `(batch, time, ...)` in place of each positional `Padded` argument. Its output
    becomes a `Padded` with the same mask and with zeros at the masked steps. Other arguments are passed unchanged.

    In the array that the function receives, each masked step holds a copy of the first real step of its sequence. So
    the masked steps cause no NaN unless the real steps do. A sequence with no real step holds zeros. If the function is
    not finite at zero, as a logarithm is not, such a sequence makes the gradient NaN.

    Batch statistics mix the time steps, so a `BatchNorm` that computes them inside the function raises an error.

    `stepwise` also marks the function of a `Loss`. The loss then leaves out the terms of the masked steps.

    Args:
        f: A layer's `__call__`, a function for `compact`, or a function of arrays. Omit it to write
            `@lux.stepwise(scalar_steps=True)`.
        scalar_steps: Whether values of shape `(batch, time)` are accepted too. Leave this off if the function works
            along the last axis, because that axis would then be time.

    Returns:
        The wrapped function, or a decorator if `f` is omitted.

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
        plain_args = [_unpacked(arg, scalar_steps) for arg in args]
        mask = functools.reduce(operator.and_, masks)
        token = _step_count.set(mask.size)
        try:
            result = f(*plain_args, **kwargs)
        finally:
            _step_count.reset(token)
        as_padded = functools.partial(_steps_as_padded, mask)
        if is_layer_result(result):
            return jax.tree.map(as_padded, result[0]), result[1]
        return jax.tree.map(as_padded, result)

    vars(on_steps)["_lux_stepwise"] = True
    return on_steps


def refuse_masked_steps(x: jax.Array) -> None:
    """Raise if batch statistics of `x (..., channels)` would count the masked steps of an enclosing stepwise call.

    The function may have reshaped its input, so any array with a whole number of entries per step is refused.
    """
    steps = _step_count.get()
    if steps not in (None, 0, 1) and math.prod(x.shape[:-1]) % steps == 0:
        raise StructureError(
            f"expects a Padded, but got a plain array of shape {x.shape} inside a function that is marked with "
            "lux.stepwise, so the batch statistics could count the padding. Remove lux.stepwise from the enclosing "
            "layer, so that this layer receives the Padded. Normalize other inputs outside that function."
        )


def is_stepwise(f: Any) -> bool:
    """Return whether a function is marked with `stepwise`."""
    return getattr(f, "_lux_stepwise", False)


def _entries(argument: Any) -> tuple[Any, ...]:
    """Return the entries of a plain tuple. Any other argument is its own single entry."""
    return argument if type(argument) is tuple else (argument,)


def _unpacked(argument: Any, scalar_steps: bool) -> Any:
    """Replace a `Padded` argument, or each `Padded` in a tuple argument, with a plain array."""
    plain = tuple(_filled(entry, scalar_steps) if isinstance(entry, Padded) else entry for entry in _entries(argument))
    return plain if type(argument) is tuple else plain[0]


def _filled(padded: Padded, scalar_steps: bool) -> jax.Array:
    """Return the values, with a copy of each sequence's first real step at that sequence's masked steps."""
    values, mask = padded.values, padded.mask
    if values.ndim < 3 and not scalar_steps:
        raise ShapeError(
            f"expects padded values of shape (batch, time, features), but got {values.shape}. "
            "Add the last axis with `x[..., None]`, or mark your own function with "
            "`stepwise(f, scalar_steps=True)`."
        )
    is_first = mask & (jnp.cumsum(mask, axis=1) == 1)
    first = where(is_first, jax.lax.stop_gradient(values)).sum(axis=1, keepdims=True)
    return where(mask, values, first)


def _steps_as_padded(mask: jax.Array, y: Any) -> Padded:
    """Return an output of a stepwise function as a `Padded` with the input's mask."""
    if jnp.shape(y)[:2] != mask.shape:
        raise ShapeError(
            f"expects an output with the batch and time axes of its padded input, {mask.shape}, but got shape "
            f"{jnp.shape(y)}. Use `stepwise` only on a function that treats each step alone."
        )
    return with_mask(y, mask)
