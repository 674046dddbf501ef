"""The compiled functions of one term: its residuals, the product `J.T @ weights`, and the rows of its Jacobian J."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from luxpy.autodiff.dependence.splitting import can_split
from luxpy.backend.jaxprs import all_equations, shape_of
from luxpy.backend.programs import Program, snapshot, trace
from luxpy.core.errors import ShapeError, warn
from luxpy.core.samples import map_samples, unshare
from luxpy.core.trees import Tree
from luxpy.optimize.least_squares.packing import Packing
from luxpy.optimize.least_squares.terms import Term, sample_count
from luxpy.training.compiling import Compiled
from luxpy.training.user_code import Watch

# The rows of J are computed in pieces. A piece has as many rows as can be computed with this many numbers in memory.
PIECE_ENTRIES = 2**25
# Up to this many parameters, a forward pass per parameter costs less than a reverse pass per residual.
_FEW_PARAMS = 16
# With few parameters and up to this many residuals, a reverse pass per residual costs less than compiling a faster way.
_FEW_RESIDUALS = 512
# Up to this many samples, the number of residuals per sample often equals the number of samples by chance.
_FEW_SAMPLES = 4

# `rows(vector, batch, indices)` returns the rows of J that have these indices.
_Rows: TypeAlias = Callable[[jax.Array, Tree, jax.Array], jax.Array]


class TermFunctions:
    """The residuals r of one term and their Jacobian J, compiled for batches of one shape.

    The rows of J are computed in one of three ways:

    1. Forward mode makes one pass over the batch per parameter. It is used if there are few parameters, or if reverse
       mode fails, as it does on a `while_loop`.
    2. Per-sample reverse mode differentiates each residual on its own sample alone, under `vmap`. A pass over the batch
       then gives one row for every sample. It is used only if tracing proves that the samples do not interact.
    3. Whole-batch reverse mode makes one pass over the batch per row. It needs no such assumption, but is slow.

    Attributes:
        size: The number of real residuals.
        values: The compiled function `values(vector, batch)` that returns r.
    """

    def __init__(self, term: Term, packing: Packing, batch: Tree) -> None:
        self._residual = lambda batch, vector: term.residual(packing.unpack(vector), batch)
        self._example = packing.start, batch
        self._values = functools.partial(term.values, packing)
        self._whole = snapshot(self._values, *self._example)
        self.size: int = self._whole.code.outputs.size
        _refuse_broadcast(term, packing, batch, self.size)
        self.values = Compiled(self._whole)
        self._takes_samples_apart = False
        self._last: tuple[jax.Array, Tree, jax.Array] | None = None

    def prepare(self) -> None:
        """Choose the way to differentiate.

        This is separate from `__init__`, so that a problem that is too large is refused before this work is done.
        """
        vector, batch = self._example
        backward = functools.partial(_backward_product, self._whole)
        forward = functools.partial(_forward_product, self._whole)
        weights = jnp.zeros(self.size, vector.dtype)
        has_few_params = len(vector) <= _FEW_PARAMS
        # Either mode may be unavailable: a `custom_vjp` has no forward mode, and a `while_loop` has no reverse mode.
        prefers_forward = has_few_params or not _can_lower(backward, vector, batch, weights)
        if prefers_forward and _can_lower(forward, vector, batch, weights):
            self._product = Compiled(forward)
            self._use(functools.partial(_forward_rows, self._whole), len(vector))
            return

        self._product = Compiled(backward)
        is_small = has_few_params and self.size <= _FEW_RESIDUALS
        single = None if is_small else self._trace_one_sample()
        if single is None:
            self._use(functools.partial(_rows_from_whole_batch, self._whole))
        else:
            self._use(functools.partial(_rows_from_own_samples, single))
            self._takes_samples_apart = True

    def transposed_product(self, vector: jax.Array, batch: Tree, weights: ArrayLike) -> jax.Array:
        """Return `J.T @ weights`."""
        if self._takes_samples_apart or self._piece_length < self.size:
            return self._product(vector, batch, weights)
        # All of J is one cached piece, so a matrix product saves compiling and running another derivative.
        return jnp.matmul(weights, self.piece(vector, batch, 0), precision="highest")

    @functools.cached_property
    def watch(self) -> Watch:
        """Tells whether a value that the residual function reads has changed since this attribute was first used."""
        return Watch(lambda vector, batch: self._values(vector, batch).sum(), *self._example)

    def piece_starts(self) -> range:
        """Return the index of the first row of each piece."""
        return range(0, self.size, self._piece_length)

    def piece(self, vector: jax.Array, batch: Tree, start: int) -> jax.Array:
        """Return the piece of J that begins at the row `start`, as an array `(rows, parameters)`."""
        if self._last is not None:
            last_vector, last_batch, last_rows = self._last
            if last_vector is vector and last_batch is batch:
                return last_rows
        rows = self._piece(vector, batch, start)
        if self._piece_length == self.size and not self._takes_samples_apart:
            self._last = vector, batch, rows  # `transposed_product` needs the same rows again in this iteration.
        if start + len(rows) > self.size:
            return rows[: self.size - start]
        return rows

    def _use(self, rows: _Rows, entries_a_row: int | None = None) -> None:
        """Compute the pieces of J with `rows`, and choose their length.

        `entries_a_row` is how many numbers are in memory per row. By default it is estimated from a trace of `rows`.
        """
        if entries_a_row is None:
            entries_a_row = _entries_held(trace(rows, *self._example, jnp.zeros(1, int)))
        max_length = max(1, PIECE_ENTRIES // entries_a_row)
        piece_count = math.ceil(self.size / max_length)
        length = math.ceil(self.size / piece_count)
        self._piece_length = length

        def piece(vector: jax.Array, batch: Tree, start: jax.Array) -> jax.Array:
            # The last piece is padded by repeating the last row, so that one compiled function serves all pieces.
            indices = jnp.minimum(start + jnp.arange(length), self.size - 1)
            return rows(vector, batch, indices)

        self._piece = Compiled(piece)

    def _trace_one_sample(self) -> Program | None:
        """Trace the residuals for a batch of one sample. Return None if a sample may give other residuals alone."""
        vector, batch = self._example
        if not can_split(self._residual, batch, vector):
            return None
        try:
            single = trace(self._values, vector, map_samples(lambda array: array[:1], batch))
        except Exception:  # A function that is written for a fixed number of samples may raise any error.
            return None
        return single if single.code.outputs.size * sample_count(batch) == self.size else None


def _refuse_broadcast(term: Term, packing: Packing, batch: Tree, size: int) -> None:
    """Detect residuals that pair each sample with all others by accidental broadcasting, as in `(n, 1) - (n,)`.

    Raise if a later axis of the residuals grows with the number of samples. Warn if it merely equals that number.
    """
    count = sample_count(batch)
    if count == 1 or size % count**2:
        return

    def shape_for(length: int) -> tuple[int, ...]:
        shapes = map_samples(lambda array: jax.ShapeDtypeStruct((length, *array.shape[1:]), array.dtype), batch)
        return trace(term.residual, packing.unpack(packing.start), unshare(shapes)).code.outputs.shape

    shape = shape_for(count)
    try:
        longer = shape_for(count + 1)
    except Exception:  # A function that is written for a fixed number of samples may raise any error.
        longer = shape
    fix = f"The usual cause is broadcasting, as in ({count}, 1) - ({count},). Give both arrays the same shape."
    if longer[1:] != shape[1:]:
        raise ShapeError(
            f"expects one row of residuals for each sample of {term.name}, but got shape {shape}, which pairs each "
            f"sample with all others. {fix}"
        )
    # If one of the two arrays is closed over or `Shared`, its axis does not grow, so the test above misses the mistake.
    if count in shape[1:] and count > _FEW_SAMPLES:
        warn(f"The residuals of {term.name} have shape {shape}, so they may pair each sample with all others. {fix}")


def _can_lower(f: Callable[..., jax.Array], *arguments: Tree) -> bool:
    """Return whether JAX can lower `f`. Tracing is not enough, because some derivatives fail only in lowering."""
    try:
        jax.jit(f).lower(*arguments)
    except (TypeError, ValueError, NotImplementedError):
        return False
    return True


def _entries_held(program: Program) -> int:
    """Return the total size of all intermediate arrays of a program, as an estimate of the most that it holds."""
    return 1 + sum(math.prod(shape_of(var)) for eqn in all_equations(program.code.jaxpr) for var in eqn.outvars)


def _backward_product(values: Program, vector: jax.Array, batch: Tree, weights: jax.Array) -> jax.Array:
    """Return `J.T @ weights` by one reverse pass."""
    _, pullback = jax.vjp(lambda vector: values(vector, batch), vector)
    (product,) = pullback(weights)
    return product


def _forward_product(values: Program, vector: jax.Array, batch: Tree, weights: jax.Array) -> jax.Array:
    """Return `J.T @ weights` by one forward pass per parameter."""
    return _for_each_column(lambda column: (column * weights).sum(), values, vector, batch)


def _forward_rows(values: Program, vector: jax.Array, batch: Tree, rows: jax.Array) -> jax.Array:
    """Return the rows of J with the indices `rows`, by one forward pass per parameter."""
    return _for_each_column(lambda column: column[rows], values, vector, batch).T


def _for_each_column(f: Callable[[jax.Array], jax.Array], values: Program, vector: jax.Array, batch: Tree) -> jax.Array:
    """Compute the columns of J one at a time by forward mode, and return the stacked results of `f(column)`."""

    def of_column(index: jax.Array) -> jax.Array:
        direction = jax.nn.one_hot(index, len(vector), dtype=vector.dtype)
        _, column = jax.jvp(lambda vector: values(vector, batch), [vector], [direction])
        return f(column)

    return jax.lax.map(of_column, jnp.arange(len(vector)))


def _rows_from_own_samples(single: Program, vector: jax.Array, batch: Tree, rows: jax.Array) -> jax.Array:
    """Return the rows of J with the indices `rows`, by differentiating `single`, the residuals of one sample."""
    residuals_per_sample = single.code.outputs.size
    # `single` is scaled for the mean square of one sample, and the term's loss is the mean over all samples.
    scale = 1 / math.sqrt(sample_count(batch))

    def row(index: jax.Array) -> jax.Array:
        def take_sample(array: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(array, index // residuals_per_sample, 1)

        sample = map_samples(take_sample, batch)
        cotangent = scale * jax.nn.one_hot(index % residuals_per_sample, residuals_per_sample, dtype=vector.dtype)
        return _backward_product(single, vector, sample, cotangent)

    return jax.vmap(row)(rows)


def _rows_from_whole_batch(whole: Program, vector: jax.Array, batch: Tree, rows: jax.Array) -> jax.Array:
    """Return the rows of J with the indices `rows`, by one reverse pass over the whole batch per row."""
    cotangents = jax.nn.one_hot(rows, whole.code.outputs.size, dtype=vector.dtype)
    return jax.vmap(functools.partial(_backward_product, whole, vector, batch))(cotangents)
