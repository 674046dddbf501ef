"""The terms of a least-squares problem: checking the user's functions, their data and their results."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.precision import in_full_precision
from luxpy.core.checks.settings import check_number
from luxpy.core.errors import ArgumentError, ShapeError, StructureError, suggestion
from luxpy.core.inputs import as_host_array
from luxpy.core.padded import Padded, spread, zero_padding
from luxpy.core.samples import sample_arrays, unshare
from luxpy.core.trees import Tree, describe
from luxpy.data.batch import as_batch, is_pytree
from luxpy.data.loader import DataLoader

_HOW_TO_PASS = "Pass the terms as in `[(residual, points), (at_boundary, edge_points), prior]`."


class Term(NamedTuple):
    """One term of the loss.

    Attributes:
        key: The term's index in the user's list, or its key in the user's dict.
        function: The user's function.
        data: The data or the data function. It is `()` for a plain function of the params.
        takes_data: Whether `function` takes the data after the params.
    """

    key: Any
    function: Callable[..., Any]
    data: Any = ()
    takes_data: bool = False

    @property
    def name(self) -> str:
        """The term's name in error messages."""
        return f"`terms[{self.key!r}]`"

    @property
    def is_drawn(self) -> bool:
        """Whether the data is a function, which draws new samples at each call."""
        return callable(self.data)

    @in_full_precision
    def batch(self, key: jax.Array, params: Tree) -> Tree:
        """Return the term's samples as a pytree of arrays. `Shared` arrays stay wrapped."""
        batch = as_batch(self.data(key, params) if self.is_drawn else self.data)
        if isinstance(batch, DataLoader) or not (is_pytree(batch) or hasattr(batch, "shape")):
            raise StructureError(
                f"expects arrays as the data of {self.name}, but got {describe(batch)}. Pass an array, a tuple or "
                "dict of arrays, or a function `data(key, params)` that returns them."
            )
        batch = jax.tree.map(as_host_array, batch)
        shapes = [np.shape(array) for array in sample_arrays(batch)]
        first_axes = {shape[:1] for shape in shapes}
        if len(first_axes) > 1 or first_axes & {(), (0,)}:
            raise ShapeError(
                f"expects all data arrays of {self.name} to have the same nonzero length on their first axis, but got "
                f"shapes {shapes}. Put the samples on the first axis of each array. If all samples need the whole of "
                "an array, wrap it in lux.Shared."
            )
        return batch

    def residuals(self, params: Tree, batch: Tree) -> tuple[jax.Array, jax.Array]:
        """Return the residuals, and a mask of their shape that is false for padding. The residuals are zero there."""
        found = self.function(params, unshare(batch)) if self.takes_data else self.function(params)
        if isinstance(found, Padded):
            shape = found.values.shape
            return zero_padding(found), jnp.broadcast_to(spread(found.mask, shape), shape)
        if not isinstance(found, jax.Array | np.ndarray):
            raise StructureError(
                f"expects one array from the residual function of {self.name}, but got {describe(found)}. Drop the "
                "state from a model's result, as in `model(x, params, state)[0]`. Join the residuals of several "
                "equations with `jnp.stack(..., axis=-1)`."
            )
        return jnp.asarray(found), jnp.ones(found.shape, bool)

    def check_shape(self, shape: tuple[int, ...], count: int) -> None:
        """Raise unless residuals of this shape have one row for each of `count` samples."""
        if 0 in shape or (count and shape[:1] != (count,)):
            wanted = f"a row of residuals for each of the {count} samples" if count else "at least one residual"
            raise ShapeError(
                f"expects {wanted} of {self.name}, but got shape {shape}. Return the residuals themselves, neither "
                "squared nor averaged."
            )


def read_terms(terms: Any) -> list[Term]:
    """Check a list or dict of pairs `(residual, data)` and plain functions, and return it as a list of `Term`s."""
    if not isinstance(terms, list | tuple | Mapping) or not terms:
        raise StructureError(f"expects a list or dict of one or more terms, but got {describe(terms)}. {_HOW_TO_PASS}")
    return [_read_term(key, term) for key, term in _entries(terms).items()]


def _read_term(key: Any, term: Any) -> Term:
    if isinstance(term, tuple | list) and len(term) == 2 and callable(term[0]):
        return Term(key, term[0], term[1], takes_data=True)
    if callable(term) and _takes_one_argument(term):
        return Term(key, term)
    raise StructureError(
        f"expects a pair `(residual, data)` or a function of the params alone for `terms[{key!r}]`, but got "
        f"{describe(term)}. {_HOW_TO_PASS}"
    )


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _entries(collection: Any) -> dict[Any, Any]:
    return dict(collection.items() if isinstance(collection, Mapping) else enumerate(collection))


def for_each_term(name: str, given: Any, terms: Any, default: float) -> np.ndarray:
    """Return a setting as one number for each of the user's `terms`. An entry that is None or absent is `default`."""
    known = _entries(terms)
    if given is None:
        return np.full(len(known), default)
    if isinstance(terms, Mapping):
        wanted, fits = "a dict with the keys of `terms`", isinstance(given, Mapping)
    else:
        is_sequence = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1
        wanted, fits = (
            f"a list with one entry for each of the {len(known)} terms",
            is_sequence and len(given) == len(known),
        )
    if not fits:
        raise ArgumentError(f"expects {wanted} for `{name}`, but got {describe(given)}.")
    numbers = dict.fromkeys(known, default)
    for key, value in _entries(given).items():
        if key not in known:
            raise ArgumentError(f"expects {wanted} for `{name}`, but got the key {key!r}.{suggestion(key, known)}")
        if value is not None:
            numbers[key] = check_number(f"{name}[{key!r}]", value, "[0, inf)")
    return np.array(list(numbers.values()))


def read_weights(weights: Any, terms: Any) -> np.ndarray | None:
    """Return the weight of each of the user's `terms`, or None for "auto"."""
    if isinstance(weights, str) and weights == "auto":
        return None
    numbers = for_each_term("weights", weights, terms, 1.0)
    if not numbers.any():
        raise ArgumentError("expects at least one positive weight, but all `weights` are 0.")
    return numbers


def like_terms(numbers: Sequence[float] | np.ndarray, terms: Any) -> Any:
    """Return one number for each of the user's `terms`, as a dict if they are a dict, and otherwise as a list."""
    floats = list(map(float, numbers))
    return dict(zip(terms, floats, strict=True)) if isinstance(terms, Mapping) else floats


def sample_count(batch: Tree) -> int:
    """Return the number of samples in a batch. It is 0 if the batch has no arrays, or only `Shared` ones."""
    arrays = sample_arrays(batch)
    return len(arrays[0]) if arrays else 0
