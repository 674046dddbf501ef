"""Choosing the source for the `data` or the `validation` of `fit`."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from luxpy.core.errors import StructureError
from luxpy.core.inputs import is_stored
from luxpy.core.trees import describe
from luxpy.data.batch import BatchSource, is_pytree
from luxpy.data.function import FunctionSource
from luxpy.data.iterable import IterableSource
from luxpy.data.placement import Placement
from luxpy.data.protocol import Source


def source_of(data: Any, name: str, key: jax.Array, placement: Placement, *, counts_epochs: bool = False) -> Source:
    """Return the source for the argument `name`. `counts_epochs` tells whether `fit` got `epochs` and not `steps`.

    A class such as `DataLoader` provides its own source, from the method `_lux_source`. That method returns None for a
    subclass that makes its batches in another way, which is then read like any other iterable or function.
    """
    own_source = data._lux_source(key, placement) if hasattr(type(data), "_lux_source") else None
    if own_source is not None:
        return own_source
    if isinstance(data, tuple | Mapping | numbers.Number) or hasattr(data, "__array__") or is_stored(data):
        return BatchSource(data, placement)
    if callable(data):
        return FunctionSource(data, key, placement)
    # A sparse array is an iterable pytree, as a list of batches is. Only the sparse array has a shape.
    if is_pytree(data) and (hasattr(data, "shape") or not isinstance(data, Iterable)):
        return BatchSource(data, placement)
    can_iterate = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if can_iterate and not isinstance(data, str | bytes):
        return IterableSource(data, placement, counts_epochs=counts_epochs)
    raise StructureError(
        f"expects a batch, a DataLoader, an iterable of batches or a function for `{name}`, but got "
        f"{describe(data)}. For one batch, pass (x, target)."
    )
