"""The kinds of data that `fit` takes for training and for validation, and helpers that read batches."""

import enum
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from luxpy.backend.signatures import accepts, asks_for
from luxpy.core.errors import ShapeError, StructureError
from luxpy.core.inputs import as_host_tree, is_stored
from luxpy.core.samples import sample_arrays
from luxpy.core.trees import Tree, describe
from luxpy.core.value import show
from luxpy.data.loader import DataLoader, as_batch, is_pytree
from luxpy.data.placement import Placement

# NumPy arrays of these dtypes need no check and no conversion.
_READY = frozenset(map(np.dtype, ["float32", "float64", "int32", "uint8", "bool"]))


class Kind(enum.Enum):
    """The kinds of value that the arguments `data` and `validation` take."""

    ONE_BATCH = enum.auto()
    LOADER = enum.auto()
    FUNCTION = enum.auto()
    ITERABLE = enum.auto()


def kind_of(data: Any, name: str) -> Kind:
    """Return the kind of `data`, or raise an error that calls the argument `name`."""
    # A subclass of DataLoader that overrides `__iter__` is treated like any other iterable.
    if isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__:
        return Kind.LOADER
    if isinstance(data, tuple | Mapping | numbers.Number) or hasattr(data, "__array__") or is_stored(data):
        return Kind.ONE_BATCH
    if callable(data):
        return Kind.FUNCTION
    # A sparse array is an iterable pytree, as a list of batches is. Only the sparse array has a shape.
    if is_pytree(data) and (hasattr(data, "shape") or not isinstance(data, Iterable)):
        return Kind.ONE_BATCH
    can_iterate = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if can_iterate and not isinstance(data, str | bytes):
        return Kind.ITERABLE
    raise StructureError(
        f"expects a batch, a DataLoader, an iterable of batches or a function for `{name}`, but got "
        f"{describe(data)}. For one batch, pass (x, target)."
    )


def read(batches: Iterable[Any]) -> Iterator[Tree]:
    """Yield the batches of one pass over an iterable. NumPy arrays are copied, since a loader may reuse its buffers."""
    for batch in batches:
        leaves, structure = jax.tree.flatten(batch)
        if not all(type(leaf) is np.ndarray and leaf.dtype in _READY for leaf in leaves):
            leaves, structure = jax.tree.flatten(as_batch(batch))
        copies = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        yield jax.tree.unflatten(structure, copies)


def no_batches(name: str) -> ShapeError:
    """Return the error for an iterable that is empty from the start."""
    return ShapeError(f"expects at least one batch in `{name}`, but got none. Pass an iterable that is not empty.")


def takes_run(data: Any) -> bool:
    """Tell whether a data function has a parameter `run`. Raise if `fit` cannot call the function."""
    keywords = ["run"] if asks_for(data, "run", after=2) else []
    if not accepts(data, 2, *keywords):
        raise StructureError(
            f"expects a data function `data(key, step)` or `data(key, step, run)`, but got {show(data)}, which takes "
            "other arguments. Name a third parameter `run`, and bind all further parameters with functools.partial."
        )
    return bool(keywords)


def drawing(data: Any, placement: Placement) -> Callable[[jax.Array, jax.Array, Any], Tree]:
    """Wrap a data function as `draw(key, step, run)`, for tracing. `run` is None if the function does not take it.

    If the function is itself a pytree, such as `OperatorBatches`, its arrays are put on the device first.
    """
    function = placement.put(data) if is_pytree(data) else data

    def draw(key: jax.Array, step: jax.Array, run: Any) -> Tree:
        batch = function(key, step) if run is None else function(key, step, run=run)
        return as_host_tree(batch)

    return draw


def batch_size(batch: Tree) -> int:
    """Return the number of samples in a batch: the length of its first array that is not `Shared`."""
    return next((len(leaf) for leaf in sample_arrays(batch) if np.ndim(leaf)), 1)


def size_in_bytes(tree: Tree) -> int:
    """Return the total size of a pytree's leaves. A Python number counts as 8 bytes."""
    return sum(getattr(leaf, "nbytes", 8) for leaf in jax.tree.leaves(tree))
