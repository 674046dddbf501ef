"""The linear system of a Levenberg-Marquardt step, in the space of the params or in that of the residuals.

The step z minimises |r + J z|² + λ |z|². It has two equal forms, and the one with the smaller matrix is used:

    z = -(JᵀJ + λ)⁻¹ Jᵀ r = -Jᵀ (J Jᵀ + λ)⁻¹ r

J is built in pieces. Only the matrix's lower triangle is filled, which is all that a Cholesky factorisation reads.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from luxpy.training.least_squares.problem import Piece, Point, Problem

_ENTRIES_KEPT = 2**27  # of J, while J Jᵀ is built
_BLOCK = 400  # JᵀJ is built in square blocks of about this side, or in larger ones, `_MOST_BLOCKS` to a side
_MOST_BLOCKS = 6


class System:
    """The system at one point, whose `gradient` is Jᵀ r. Every product with J is with the J of that point."""

    def __init__(self, problem: Problem, point: Point, gradient: jax.Array) -> None:
        self._problem, self.point, self._vector, self._gradient = problem, point, point.vector, gradient
        self._is_in_params = len(point.vector) <= problem.size
        self.matrix = problem.from_rows(point.vector, self._in_params if self._is_in_params else self._in_residuals)

    def is_finite(self) -> bool:
        """Tell whether the matrix is. No entry is larger than those on the diagonal."""
        return bool(jnp.isfinite(self.matrix.diagonal()).all())

    def trials(self, damping: float) -> Iterator[Point]:
        """Yield the point after the step, and then ever more corrected ones.

        r is not linear, so a step leaves more than `r + J z`. Each correction solves for that excess with the same
        factor, and so bends the step along a curved valley. The first one does the work of geodesic acceleration
        (Transtrum and Sethna, 2012) without a second derivative.
        """
        product = functools.partial(self._problem.transposed_product, self._vector)
        target = self._gradient if self._is_in_params else self.point.residuals
        factor, solution = _factor(self.matrix, damping), jnp.zeros_like(target)
        while True:
            solution = _refine(factor, damping, solution, target)
            trial = self._problem.at(self._vector - (solution if self._is_in_params else product(solution)))
            yield trial
            target = product(trial.residuals) if self._is_in_params else trial.residuals

    def _in_params(self, pieces: Iterator[tuple[Piece, jax.Array]]) -> jax.Array:
        matrix = jnp.zeros_like(self._vector, shape=(len(self._vector),) * 2)
        for _, rows in pieces:
            matrix = jax.block_until_ready(_add_gram(matrix, rows))  # or pieces would pile up in the queue
        return matrix

    def _in_residuals(self, pieces: Iterator[tuple[Piece, jax.Array]]) -> jax.Array:
        """Pair each piece with each. A group of pieces is kept while those below it are computed again."""
        problem = self._problem
        matrix = jnp.zeros_like(self._vector, shape=(problem.size,) * 2)
        below = problem.pieces()
        for group in _groups(pieces):
            below = below[len(group) :]
            recomputed = ((piece, problem.rows(self._vector, piece)) for piece in below)
            for lower, lower_rows in itertools.chain(group, recomputed):
                for upper, upper_rows in group:
                    if upper <= lower:
                        corner = problem.first_row(lower), problem.first_row(upper)
                        matrix = jax.block_until_ready(_set_block(matrix, lower_rows, upper_rows, corner))
            group.clear()  # before the next one is filled
        return matrix


def _groups(pieces: Iterator[tuple[Piece, jax.Array]]) -> Iterator[list[tuple[Piece, jax.Array]]]:
    group = []
    for piece in pieces:
        group.append(piece)
        if sum(rows.size for _, rows in group) >= _ENTRIES_KEPT:
            yield group
            group = []
    if group:
        yield group


@functools.partial(jax.jit, donate_argnums=0)
def _add_gram(matrix: jax.Array, rows: jax.Array) -> jax.Array:
    """Add `rows.T @ rows` up to the diagonal, which is about half the work of the whole product."""
    side = math.ceil(len(matrix) / min(math.ceil(len(matrix) / _BLOCK), _MOST_BLOCKS))
    blocks = [rows[:, start : start + side] for start in range(0, len(matrix), side)]
    # XLA's CPU product is faster on a transposed copy. The barrier keeps it from removing that copy.
    blocks, transposed = jax.lax.optimization_barrier((blocks, [block.T for block in blocks]))
    for column, row in itertools.combinations_with_replacement(range(len(blocks)), 2):
        added, corner = jnp.matmul(transposed[row], blocks[column], precision="highest"), (row * side, column * side)
        matrix = jax.lax.dynamic_update_slice(
            matrix, jax.lax.dynamic_slice(matrix, corner, added.shape) + added, corner
        )
    return matrix


@functools.partial(jax.jit, donate_argnums=0)
def _set_block(matrix: jax.Array, lower: jax.Array, upper: jax.Array, corner: tuple[int, int]) -> jax.Array:
    return jax.lax.dynamic_update_slice(matrix, jnp.matmul(lower, upper.T, precision="highest"), corner)


@jax.jit
def _factor(matrix: jax.Array, damping: float) -> jax.Array:
    """Return the Cholesky factor of the damped matrix, which is NaN if rounding has made that matrix indefinite.

    Each diagonal entry also grows by its own rounding error. Otherwise λ would have to cover the error of the largest
    entry, and would freeze params in other units.
    """
    added = damping + 4 * jnp.finfo(matrix.dtype).eps * matrix.diagonal()
    return jax.lax.linalg.cholesky(matrix + jnp.diag(added), symmetrize_input=False)


@jax.jit
def _refine(factor: jax.Array, damping: float, solution: jax.Array, target: jax.Array) -> jax.Array:
    return solution + jax.scipy.linalg.cho_solve((factor, True), target - damping * solution)
