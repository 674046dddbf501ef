"""All terms of a least-squares problem together, on the samples that were last drawn."""

import bisect
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend import keys
from luxpy.core.errors import ShapeError
from luxpy.core.trees import Tree
from luxpy.training.compiling import Form, flatten
from luxpy.training.least_squares.jacobian import TermFunctions
from luxpy.training.least_squares.packing import Packing
from luxpy.training.least_squares.terms import Term
from luxpy.training.placement import Placement

MAX_SIDE = 16_000  # of the matrix that is factored, which then takes 2 GB in float64


class Piece(NamedTuple):
    """Some rows of the Jacobian: the index of their term, and the first of them within that term."""

    term: int
    start: int


class Point(NamedTuple):
    """Packed params with their residuals, and the norm of those."""

    vector: jax.Array
    residuals: jax.Array
    norm: float


class Problem:
    """The vector r of all residuals as a function of the packed params, and its Jacobian J. The loss is `r @ r`."""

    def __init__(self, terms: list[Term], params: Tree) -> None:
        self.terms, self.packing, self.placement = terms, Packing(params), Placement.of(params, None)
        self.functions: list[TermFunctions] = []
        self._batches: dict[int, Tree] = {}
        self._known: dict[tuple[int, Form], TermFunctions] = {}

    def draw(self, key: jax.Array, vector: jax.Array) -> None:
        """Read the data of the terms, and draw it anew for those that have a data function."""
        params, self.functions, new = self.packing.unpack(vector), [], []
        for index, term in enumerate(self.terms):
            if term.is_drawn or index not in self._batches:
                self._batches[index] = self.placement.put(term.batch(keys.fold_in(key, index), params))
            kind = index, flatten(self._batches[index])[1]
            if kind not in self._known:
                self._known[kind] = TermFunctions(term, self.packing, self._batches[index])
                new.append(self._known[kind])
            self.functions.append(self._known[kind])
        self.offsets = np.cumsum([0, *(functions.size for functions in self.functions)]).tolist()
        self.size: int = self.offsets[-1]
        if min(self.size, len(vector)) > MAX_SIDE:
            gigabytes = min(self.size, len(vector)) ** 2 * vector.itemsize / 1e9
            raise ShapeError(
                f"expects at most {MAX_SIDE:,} params or at most {MAX_SIDE:,} residuals, but got {len(vector):,} "
                f"params and {self.size:,} residuals, whose matrix would take {gigabytes:,.0f} GB. Use a smaller "
                "network, or a data function that draws fewer samples at a time. Or use `fit` or `minimize`."
            )
        for functions in new:
            functions.prepare()

    def at(self, vector: jax.Array) -> Point:
        """Compute r."""
        residuals = jnp.concatenate([f.values(vector, self._batches[index]) for index, f in enumerate(self.functions)])
        return Point(vector, residuals, norm(residuals))

    def first_term_not_finite(self, residuals: jax.Array) -> str:
        """Return the name of the first term with a NaN or an infinity in r."""
        row = np.argmin(np.isfinite(residuals))
        return self.terms[bisect.bisect_right(self.offsets, int(row)) - 1].name

    def transposed_product(self, vector: jax.Array, weights: jax.Array) -> jax.Array:
        """Return `J.T @ weights`, from the whole batches. So it is right even if the samples affect each other."""
        parts = (self._term_product(index, vector, weights) for index in range(len(self.terms)))
        return functools.reduce(jnp.add, parts)

    def pieces(self) -> list[Piece]:
        """Return the pieces of J from top to bottom."""
        return [Piece(index, start) for index, f in enumerate(self.functions) for start in f.piece_starts()]

    def rows(self, vector: jax.Array, piece: Piece) -> jax.Array:
        """Compute a piece of J."""
        return self.functions[piece.term].piece(vector, self._batches[piece.term], piece.start)

    def first_row(self, piece: Piece) -> int:
        """Return where in J a piece begins."""
        return self.offsets[piece.term] + piece.start

    def from_rows(self, vector: jax.Array, use: Callable[[Iterator[tuple[Piece, jax.Array]]], jax.Array]) -> jax.Array:
        """Return what `use` makes of the pieces of J, which it gets one at a time from top to bottom.

        A random sum of each term's rows is compared with the same sum from its whole batch. If they differ, the term's
        samples affect each other. Its rows are then found from the whole batch, and `use` is called again.
        """
        weights = np.random.default_rng(0).normal(size=self.size).astype(vector.dtype)
        sums = [jnp.zeros_like(vector) for _ in self.terms]

        def summed_on_the_way() -> Iterator[tuple[Piece, jax.Array]]:
            for piece in self.pieces():
                rows = self.rows(vector, piece)
                sums[piece.term] = _add_rows(sums[piece.term], weights[self.first_row(piece) :][: len(rows)], rows)
                yield piece, rows

        result = use(summed_on_the_way())
        wrong = [
            functions
            for index, functions in enumerate(self.functions)
            if functions.takes_samples_apart and _differ(sums[index], self._term_product(index, vector, weights))
        ]
        for functions in wrong:
            functions.use_whole_batch()
        return self.from_rows(vector, use) if wrong else result

    def _term_product(self, index: int, vector: jax.Array, weights: jax.Array | np.ndarray) -> jax.Array:
        own = weights[self.offsets[index] : self.offsets[index + 1]]
        return self.functions[index].transposed_product(vector, self._batches[index], own)


def norm(vector: jax.Array) -> float:
    """Return the Euclidean norm, in float64 so that a small gain is not lost in the sum."""
    with np.errstate(over="ignore"):
        return math.sqrt(np.square(np.asarray(vector, np.float64)).sum())


@jax.jit
def _add_rows(total: jax.Array, weights: jax.Array, rows: jax.Array) -> jax.Array:
    return total + jnp.matmul(weights, rows, precision="highest")


@jax.jit
def _differ(found: jax.Array, expected: jax.Array) -> jax.Array:
    """Compare two vectors loosely, since an adaptive solver takes other steps for one sample than for all."""
    return ~(jnp.abs(found - expected).max() <= 0.02 * jnp.abs(expected).max())
