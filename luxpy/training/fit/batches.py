"""What `fit` takes as data, for training and for validation alike: its kinds, and reading batches from Python."""

import enum
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from luxpy.core.errors import ShapeError, StructureError
from luxpy.core.inputs import as_host_tree, is_stored
from luxpy.core.samples import sample_arrays
from luxpy.core.trees import Tree, describe
from luxpy.core.value import show
from luxpy.training.loader import DataLoader, as_batch, is_pytree
from luxpy.training.placement import Placement
from luxpy.training.signatures import accepts, asks_for

_READY = frozenset(map(np.dtype, ["float32", "float64", "int32", "uint8", "bool"]))  # these need no check


class Kind(enum.Enum):
    """The kinds of data."""

    ONE_BATCH = enum.auto()
    LOADER = enum.auto()
    FUNCTION = enum.auto()
    ITERABLE = enum.auto()


def kind_of(data: Any, name: str) -> Kind:
    """Return the kind of the argument `name`, or raise."""
    # A subclass that makes its batches in its own way is read as any other iterable is.
    if isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__:
        return Kind.LOADER
    if isinstance(data, tuple | Mapping | numbers.Number) or hasattr(data, "__array__") or is_stored(data):
        return Kind.ONE_BATCH
    if callable(data):
        return Kind.FUNCTION
    if is_pytree(data) and (hasattr(data, "shape") or not isinstance(data, Iterable)):  # a sparse array has a shape
        return Kind.ONE_BATCH
    if (isinstance(data, Iterable) or hasattr(data, "__getitem__")) and not isinstance(data, str | bytes):
        return Kind.ITERABLE
    raise StructureError(
        f"expects a batch, a DataLoader, an iterable of batches or a function for `{name}`, but got "
        f"{describe(data)}. For one batch, pass (x, target)."
    )


def read(batches: Iterable[Any]) -> Iterator[Tree]:
    """Make one pass over an iterable, as a `for` loop does. Each batch is copied, since its maker may reuse it."""
    for batch in batches:
        leaves, structure = jax.tree.flatten(batch)
        if not all(type(leaf) is np.ndarray and leaf.dtype in _READY for leaf in leaves):
            leaves, structure = jax.tree.flatten(as_batch(batch))
        yield jax.tree.unflatten(structure, [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves])


def no_batches(name: str) -> ShapeError:
    """Return the error for an iterable that is empty from the start."""
    return ShapeError(f"expects at least one batch in `{name}`, but got none. Check how it was built.")


def takes_run(data: Any) -> bool:
    """Tell whether a data function asks for the run, and raise if it cannot be called."""
    keywords = ["run"] if asks_for(data, "run", after=2) else []
    if not accepts(data, 2, *keywords):
        raise StructureError(
            f"expects a data function `data(key, step)` or `data(key, step, run)`, but got {show(data)}, which takes "
            "other arguments. Name a third parameter `run`, and bind any other with functools.partial."
        )
    return bool(keywords)


def drawing(data: Any, placement: Placement) -> Callable[[jax.Array, jax.Array, Any], Tree]:
    """Return a data function in the form that is traced, `draw(key, step, run)`. `run` is None if it asks for none.

    If the function is a pytree, it sees its own arrays as JAX arrays.
    """
    draw = placement.put(data) if is_pytree(data) else data
    return lambda key, step, run: as_host_tree(draw(key, step) if run is None else draw(key, step, run=run))


def batch_size(batch: Tree) -> int:
    """Return the number of samples in a batch: the length of its first array that is not `Shared`."""
    return next((len(leaf) for leaf in sample_arrays(batch) if np.ndim(leaf)), 1)


def size_in_bytes(tree: Tree) -> int:
    """Return the size of a tree's arrays."""
    return sum(getattr(leaf, "nbytes", 8) for leaf in jax.tree.leaves(tree))
