"""All terms of a least-squares problem joined into one residual vector r and one Jacobian J."""

import bisect
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend import keys
from luxpy.backend.forms import Form, flatten
from luxpy.core.errors import ShapeError
from luxpy.core.trees import Tree
from luxpy.data.placement import Placement
from luxpy.optimize.least_squares.jacobian import TermFunctions
from luxpy.optimize.least_squares.packing import Packing
from luxpy.optimize.least_squares.terms import Term

MAX_SIDE = 16_000  # The maximum side of the matrix that is factored. At this size it takes 2 GB in float64.


class Piece(NamedTuple):
    """Identifies a piece of the Jacobian: consecutive rows of one term, which are computed in one call.

    Attributes:
        term: The index of the term.
        start: The index of the piece's first row among the rows of that term.
    """

    term: int
    start: int


class Point(NamedTuple):
    """The params as a vector, the residual vector r at those params, and the Euclidean norm of r."""

    vector: jax.Array
    residuals: jax.Array
    norm: float


class Problem:
    """The residual vector r and its Jacobian J on the current samples, as functions of the vector of params.

    Attributes:
        functions: The compiled functions of each term, for the shapes of its current samples.
        offsets: The index in r at which each term starts, followed by the length of r.
        size: The length of r.
    """

    def __init__(self, terms: list[Term], params: Tree) -> None:
        self.terms = terms
        self.packing = Packing(params)
        self.placement = Placement.of(params, None)
        self.functions: list[TermFunctions] = []
        self._batches: dict[int, Tree] = {}
        self._known: dict[tuple[int, Form], TermFunctions] = {}

    def draw(self, key: jax.Array, vector: jax.Array) -> None:
        """Draw new samples for the terms that have a data function. The first call also reads the fixed data."""
        params = self.packing.unpack(vector)
        self.functions = []
        unprepared = []
        for index, term in enumerate(self.terms):
            if term.is_drawn or index not in self._batches:
                batch = term.batch(keys.fold_in(key, index), params)
                self._batches[index] = self.placement.put(batch)
            # A data function may return other shapes at each call, and each set of shapes needs its own functions.
            _, form = flatten(self._batches[index])
            if (index, form) not in self._known:
                self._known[index, form] = TermFunctions(term, self.packing, self._batches[index])
                unprepared.append(self._known[index, form])
            self.functions.append(self._known[index, form])

        sizes = [functions.size for functions in self.functions]
        self.offsets = np.cumsum([0, *sizes]).tolist()
        self.size: int = self.offsets[-1]
        side = min(self.size, len(vector))
        if side > MAX_SIDE:
            gigabytes = side**2 * vector.itemsize / 1e9
            raise ShapeError(
                f"expects at most {MAX_SIDE:,} params or at most {MAX_SIDE:,} residuals, but got {len(vector):,} "
                f"params and {self.size:,} residuals. The linear system would take {gigabytes:,.0f} GB. Use a smaller "
                "network, or a data function that draws fewer samples at a time. For a problem of this size, use "
                "`fit` or `minimize`."
            )
        for functions in unprepared:
            functions.prepare()

    def at(self, vector: jax.Array) -> Point:
        """Evaluate the residuals of all terms at a vector of params."""
        parts = [functions.values(vector, self._batches[index]) for index, functions in enumerate(self.functions)]
        residuals = jnp.concatenate(parts)
        return Point(vector, residuals, norm(residuals))

    def first_term_not_finite(self, residuals: jax.Array) -> str:
        """Return the name of the first term with a NaN or an infinity in r."""
        first_bad_row = int(np.argmin(np.isfinite(residuals)))
        index = bisect.bisect_right(self.offsets, first_bad_row) - 1
        return self.terms[index].name

    def transposed_product(self, vector: jax.Array, weights: jax.Array) -> jax.Array:
        """Return `J.T @ weights`."""
        parts = (self._term_product(index, vector, weights) for index in range(len(self.terms)))
        return functools.reduce(jnp.add, parts)

    def pieces(self) -> list[Piece]:
        """Return the pieces of J, in the order of their rows."""
        return [
            Piece(index, start) for index, functions in enumerate(self.functions) for start in functions.piece_starts()
        ]

    def rows(self, vector: jax.Array, piece: Piece) -> jax.Array:
        """Compute the rows of one piece of J."""
        return self.functions[piece.term].piece(vector, self._batches[piece.term], piece.start)

    def first_row(self, piece: Piece) -> int:
        """Return the index in J of a piece's first row."""
        return self.offsets[piece.term] + piece.start

    def _term_product(self, index: int, vector: jax.Array, weights: jax.Array) -> jax.Array:
        """Return one term's contribution to `J.T @ weights`."""
        term_weights = weights[self.offsets[index] : self.offsets[index + 1]]
        return self.functions[index].transposed_product(vector, self._batches[index], term_weights)


def norm(vector: jax.Array) -> float:
    """Return the Euclidean norm. It is summed in float64, so that rounding does not hide a small decrease."""
    with np.errstate(over="ignore"):
        return math.sqrt(np.square(np.asarray(vector, np.float64)).sum())
