"""The terms of a least-squares problem: checking the user's pairs `(residual, data)`, their data and their results."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.precision import in_full_precision
from luxpy.core.errors import ShapeError, StructureError
from luxpy.core.inputs import as_host_array
from luxpy.core.samples import sample_arrays, unshare
from luxpy.core.trees import Tree, describe
from luxpy.data.batch import as_batch, is_pytree
from luxpy.data.loader import DataLoader
from luxpy.optimize.least_squares.packing import Packing, real_parts


class Term(NamedTuple):
    """One term of the loss: a residual function and its data. `name` identifies the term in error messages."""

    name: str
    residual: Callable[[Tree, Tree], Any]
    data: Any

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
        if len(first_axes) != 1 or shapes[0][:1] in ((), (0,)):
            raise ShapeError(
                f"expects all data arrays of {self.name} to have the same nonzero length on their first axis, but got "
                f"shapes {shapes}. Put the samples on the first axis of each array. If all samples need the whole of "
                "an array, wrap it in lux.Shared."
            )
        return batch

    def values(self, packing: Packing, vector: jax.Array, batch: Tree) -> jax.Array:
        """Return the residuals as a flat real vector, scaled so that its sum of squares equals their mean square."""
        residuals = self.residual(packing.unpack(vector), unshare(batch))
        if not isinstance(residuals, jax.Array | np.ndarray):
            raise StructureError(
                f"expects one array from the residual function of {self.name}, but got {describe(residuals)}. Drop the "
                "state from a model's result, as in `model(x, params, state)[0]`. Join the residuals of several "
                "equations with `jnp.stack(..., axis=-1)`."
            )
        if residuals.shape[:1] != (sample_count(batch),) or residuals.size == 0:
            raise ShapeError(
                f"expects a row of residuals for each of the {sample_count(batch)} samples of {self.name}, but got "
                f"shape {residuals.shape}. Return the residuals themselves, neither squared nor averaged."
            )
        real_residuals = real_parts(jnp.asarray(residuals)).astype(vector.dtype)
        return real_residuals.ravel() / math.sqrt(residuals.size)


def read_terms(terms: Any) -> list[Term]:
    """Check a list or dict of pairs `(residual, data)`, and return it as a list of `Term`s."""
    fix = "Pass the terms as in `[(residual, points), (at_boundary, edge_points)]`."
    if not isinstance(terms, list | tuple | Mapping) or not terms:
        raise StructureError(f"expects a list or dict of one or more terms, but got {describe(terms)}. {fix}")
    found = []
    entries = terms.items() if isinstance(terms, Mapping) else enumerate(terms)
    for key, term in entries:
        if not (isinstance(term, tuple | list) and len(term) == 2 and callable(term[0])):
            raise StructureError(
                f"expects a pair `(residual, data)` for `terms[{key!r}]`, but got {describe(term)}. {fix}"
            )
        found.append(Term(f"`terms[{key!r}]`", *term))
    return found


def sample_count(batch: Tree) -> int:
    """Return the number of samples in a batch."""
    return len(sample_arrays(batch)[0])
