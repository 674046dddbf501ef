"""The linear system of a Levenberg-Marquardt step.

The step z minimises |r + J z|² + λ |z|². The solution can be written in two equivalent forms:

    z = -(JᵀJ + λI)⁻¹ Jᵀ r      in the space of the params
    z = -Jᵀ (J Jᵀ + λI)⁻¹ r     in the space of the residuals

The form with the smaller matrix is used. That matrix is accumulated from pieces of J. Only its lower triangle is valid,
because the Cholesky factorisation reads nothing else.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from luxpy.optimize.least_squares.problem import Piece, Point, Problem

_ENTRIES_KEPT = 2**27  # About this many entries of J are kept in memory while J Jᵀ is built.
# JᵀJ is built in square blocks with a side of up to `_BLOCK`. The blocks grow if more than `_MOST_BLOCKS` of them would
# be needed along a side of the matrix.
_BLOCK = 400
_MOST_BLOCKS = 6


class System:
    """The linear system at one point. The argument `gradient` is Jᵀ r at that point.

    Attributes:
        point: The point at which J is evaluated, for the step and for all its corrections.
        matrix: JᵀJ or J Jᵀ, without the damping.
    """

    def __init__(self, problem: Problem, point: Point, gradient: jax.Array) -> None:
        self._problem = problem
        self.point = point
        self._vector = point.vector
        self._gradient = gradient
        self._is_in_params = len(point.vector) <= problem.size
        build_matrix = self._in_params if self._is_in_params else self._in_residuals
        self.matrix = build_matrix((piece, problem.rows(point.vector, piece)) for piece in problem.pieces())

    def is_finite(self) -> bool:
        """Return whether the matrix is finite. The largest entry of a Gram matrix is on its diagonal."""
        return bool(jnp.isfinite(self.matrix.diagonal()).all())

    def trials(self, damping: float) -> Iterator[Point]:
        """Yield the point after the Levenberg-Marquardt step, and then the point after each further correction.

        The residuals are not linear in the params, so after a step z they differ from the prediction `r + J z`. Each
        correction solves for that difference, reusing the Cholesky factor. This bends the step along a curved valley
        of the loss. The first correction has the role of geodesic acceleration (Transtrum and Sethna, 2012), but needs
        no second derivative.
        """
        transposed_product = functools.partial(self._problem.transposed_product, self._vector)
        right_side = self._gradient if self._is_in_params else self.point.residuals
        factor = _factor(self.matrix, damping)
        solution = jnp.zeros_like(right_side)
        while True:
            solution = _refine(factor, damping, solution, right_side)
            negative_step = solution if self._is_in_params else transposed_product(solution)
            trial = self._problem.at(self._vector - negative_step)
            yield trial
            right_side = transposed_product(trial.residuals) if self._is_in_params else trial.residuals

    def _in_params(self, pieces: Iterator[tuple[Piece, jax.Array]]) -> jax.Array:
        """Return JᵀJ, which is the sum of `rows.T @ rows` over the pieces."""
        matrix = jnp.zeros_like(self._vector, shape=(len(self._vector),) * 2)
        for _, rows in pieces:
            # Without the wait, asynchronous dispatch could keep many pieces in memory at once.
            matrix = jax.block_until_ready(_add_gram(matrix, rows))
        return matrix

    def _in_residuals(self, pieces: Iterator[tuple[Piece, jax.Array]]) -> jax.Array:
        """Return J Jᵀ, which has one block for each pair of pieces.

        To bound the memory, only one group of pieces is kept at a time. The pieces below that group are recomputed one
        by one, and each is multiplied with every piece of the group.
        """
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
            group.clear()  # Free this group's rows before the next group is computed.
        return matrix


def _groups(pieces: Iterator[tuple[Piece, jax.Array]]) -> Iterator[list[tuple[Piece, jax.Array]]]:
    """Collect consecutive pieces into groups. A group is complete when it has `_ENTRIES_KEPT` entries or more."""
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
    """Add `rows.T @ rows` to the blocks of `matrix` on and below the diagonal, which saves up to half the work."""
    block_count = min(math.ceil(len(matrix) / _BLOCK), _MOST_BLOCKS)
    side = math.ceil(len(matrix) / block_count)
    blocks = [rows[:, start : start + side] for start in range(0, len(matrix), side)]
    # XLA's CPU product is faster on a transposed copy. The barrier stops XLA from optimising that copy away.
    blocks, transposed = jax.lax.optimization_barrier((blocks, [block.T for block in blocks]))
    for column, row in itertools.combinations_with_replacement(range(len(blocks)), 2):
        product = jnp.matmul(transposed[row], blocks[column], precision="highest")
        corner = row * side, column * side
        old_block = jax.lax.dynamic_slice(matrix, corner, product.shape)
        matrix = jax.lax.dynamic_update_slice(matrix, old_block + product, corner)
    return matrix


@functools.partial(jax.jit, donate_argnums=0)
def _set_block(matrix: jax.Array, lower: jax.Array, upper: jax.Array, corner: tuple[int, int]) -> jax.Array:
    """Write `lower @ upper.T` into `matrix`, with its top left entry at `corner`."""
    return jax.lax.dynamic_update_slice(matrix, jnp.matmul(lower, upper.T, precision="highest"), corner)


@jax.jit
def _factor(matrix: jax.Array, damping: float) -> jax.Array:
    """Return the Cholesky factor of `matrix + λI`. The factor is NaN if rounding has made that matrix indefinite.

    Each diagonal entry is also increased by a few times its own rounding error. Otherwise λ would have to exceed the
    rounding error of the largest entry, and such a λ would stop the parameters with much smaller entries from moving.
    """
    added = damping + 4 * jnp.finfo(matrix.dtype).eps * matrix.diagonal()
    return jax.lax.linalg.cholesky(matrix + jnp.diag(added), symmetrize_input=False)


@jax.jit
def _refine(factor: jax.Array, damping: float, solution: jax.Array, target: jax.Array) -> jax.Array:
    """Return `solution + (matrix + λI)⁻¹ (target - λ solution)`, given the Cholesky factor.

    From a zero `solution`, this is the plain step. Later calls get the `target` from the residuals at the latest trial
    point. If the residuals are linear, that `target` equals `λ solution`, so the correction is zero.
    """
    return solution + jax.scipy.linalg.cho_solve((factor, True), target - damping * solution)
