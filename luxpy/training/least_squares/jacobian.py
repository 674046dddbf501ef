"""The compiled functions of one term: its residuals, products with their Jacobian, and pieces of that Jacobian."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from luxpy.autodiff.owners import shape_of
from luxpy.backend.jaxprs import all_equations
from luxpy.backend.programs import Program, trace
from luxpy.core.errors import ShapeError, warn
from luxpy.core.samples import map_samples, unshare
from luxpy.core.trees import Tree
from luxpy.training.compiling import Compiled, differs, snapshot
from luxpy.training.least_squares.packing import Packing
from luxpy.training.least_squares.terms import Term, sample_count

PIECE_ENTRIES = 2**25  # the most numbers that the work on one piece of a Jacobian may hold
_FEW_PARAMS = 16  # up to here a forward pass for each param costs less than a reverse pass for each residual
_FEW_RESIDUALS = 512  # with few params too, a pass for each costs less than compiling the other ways
_FEW_SAMPLES = 4  # so few are often as many as the residuals of each, by chance

_Rows: TypeAlias = Callable[[jax.Array, Tree, jax.Array], jax.Array]  # of the params, the batch and row numbers


class TermFunctions:
    """The residuals r of a term and their Jacobian J, for batches of one shape.

    The rows of J are found in one of three ways:

    - Forward mode makes a pass over the batch for each param. It suits few params, and a `while_loop` needs it.
    - Reverse mode on a row's own sample costs one pass over the batch for all rows. It is right only if the samples do
      not affect each other, so the caller checks it, and calls `use_whole_batch` if that fails.
    - Reverse mode on the whole batch makes a pass over the batch for each row.

    Attributes:
        size: The number of residuals.
        takes_samples_apart: Whether the rows are found in the second way.
    """

    def __init__(self, term: Term, packing: Packing, batch: Tree) -> None:
        self._example = packing.start, batch
        self._values = functools.partial(term.values, packing)
        self._whole = snapshot(self._values, *self._example)
        self.size: int = self._whole.code.outputs.size
        _refuse_broadcast(term, packing, batch, self.size)
        self.values = Compiled(self._whole)
        self.takes_samples_apart = False
        self._last: tuple[jax.Array, Tree, jax.Array] | None = None

    def prepare(self) -> None:
        """Choose the way to differentiate. This is apart from `__init__` so that a problem can be refused first."""
        vector, batch = self._example
        backward = functools.partial(_backward_product, self._whole)
        forward = functools.partial(_forward_product, self._whole)
        weights = jnp.zeros(self.size, vector.dtype)
        has_few_params = len(vector) <= _FEW_PARAMS
        # A `custom_vjp` has no forward mode, and a `while_loop` has no reverse mode.
        may_be_forward = has_few_params or not _can_lower(backward, vector, batch, weights)
        is_forward = may_be_forward and _can_lower(forward, vector, batch, weights)
        is_small = has_few_params and self.size <= _FEW_RESIDUALS

        self._product = Compiled(forward if is_forward else backward)
        if is_forward:
            self._use(functools.partial(_forward_rows, self._whole), len(vector))
        elif not is_small and (single := self._trace_one_sample()):
            self._use(functools.partial(_rows_from_own_samples, single))
            self.takes_samples_apart = True
        else:
            self.use_whole_batch()

    def transposed_product(self, vector: jax.Array, batch: Tree, weights: ArrayLike) -> jax.Array:
        """Return `J.T @ weights`. It never relies on the samples being apart."""
        if self.takes_samples_apart or self._piece_length < self.size:
            return self._product(vector, batch, weights)
        return jnp.matmul(weights, self.piece(vector, batch, 0), precision="highest")

    def is_outdated(self) -> bool:
        """Trace the residuals again, and tell whether what they close over has changed."""
        return differs(self._whole, snapshot(self._values, *self._example))

    def use_whole_batch(self) -> None:
        """Find each row by a reverse pass over the whole batch from now on."""
        self._use(functools.partial(_rows_from_whole_batch, self._whole))
        self.takes_samples_apart = False

    def piece_starts(self) -> range:
        """Return the first row of each piece."""
        return range(0, self.size, self._piece_length)

    def piece(self, vector: jax.Array, batch: Tree, start: int) -> jax.Array:
        """Return the piece of J from the row `start` on, of shape `(rows, params)`."""
        if self._last is not None and self._last[0] is vector and self._last[1] is batch:
            return self._last[2]
        rows = self._piece(vector, batch, start)
        if self._piece_length == self.size and not self.takes_samples_apart:
            self._last = vector, batch, rows  # the products of this iteration use it again
        return rows if start + len(rows) <= self.size else rows[: self.size - start]

    def _use(self, rows: _Rows, entries_a_row: int | None = None) -> None:
        if entries_a_row is None:
            entries_a_row = _entries_held(trace(rows, *self._example, jnp.zeros(1, int)))
        pieces = math.ceil(self.size / max(1, PIECE_ENTRIES // entries_a_row))
        length = self._piece_length = math.ceil(self.size / pieces)

        def piece(vector: jax.Array, batch: Tree, start: jax.Array) -> jax.Array:
            return rows(vector, batch, jnp.minimum(start + jnp.arange(length), self.size - 1))

        self._piece = Compiled(piece)

    def _trace_one_sample(self) -> Program | None:
        """Return the residuals of a batch of one sample, or None if the function does not take such a batch."""
        vector, batch = self._example
        try:
            single = trace(self._values, vector, map_samples(lambda array: array[:1], batch))
        except Exception:  # it is written for this one length, and may raise anything for another
            return None
        return single if single.code.outputs.size * sample_count(batch) == self.size else None


def _refuse_broadcast(term: Term, packing: Packing, batch: Tree, size: int) -> None:
    """Refuse residuals that pair each sample with all others, as `(n, 1) - (n,)` does."""
    count = sample_count(batch)
    if count == 1 or size % count**2:
        return

    def shape_for(length: int) -> tuple[int, ...]:
        shapes = map_samples(lambda array: jax.ShapeDtypeStruct((length, *array.shape[1:]), array.dtype), batch)
        return trace(term.residual, packing.unpack(packing.start), unshare(shapes)).code.outputs.shape

    shape = shape_for(count)
    try:
        longer = shape_for(count + 1)
    except Exception:  # as in `_trace_one_sample`
        longer = shape
    fix = f"This comes from shapes such as ({count}, 1) - ({count},). Give both one shape."
    if longer[1:] != shape[1:]:
        raise ShapeError(
            f"expects one row of residuals for each sample of {term.name}, but got shape {shape}, which pairs each "
            f"sample with all others. {fix}"
        )
    if count in shape[1:] and count > _FEW_SAMPLES:  # one of the two arrays may be closed over, or `Shared`
        warn(f"The residuals of {term.name} have shape {shape}, and so may pair each sample with all others. {fix}")


def _can_lower(f: Callable[..., jax.Array], *arguments: Tree) -> bool:
    """Tell whether JAX accepts a derivative. Some of its refusals come only after tracing."""
    try:
        jax.jit(f).lower(*arguments)
    except (TypeError, ValueError, NotImplementedError):
        return False
    return True


def _entries_held(program: Program) -> int:
    """Return the sum of the sizes of a program's values, which bounds what it holds at any time."""
    return 1 + sum(math.prod(shape_of(var)) for eqn in all_equations(program.code.jaxpr) for var in eqn.outvars)


def _backward_product(values: Program, vector: jax.Array, batch: Tree, weights: jax.Array) -> jax.Array:
    return jax.vjp(lambda vector: values(vector, batch), vector)[1](weights)[0]


def _forward_product(values: Program, vector: jax.Array, batch: Tree, weights: jax.Array) -> jax.Array:
    return _for_each_column(lambda column: (column * weights).sum(), values, vector, batch)


def _forward_rows(values: Program, vector: jax.Array, batch: Tree, rows: jax.Array) -> jax.Array:
    return _for_each_column(lambda column: column[rows], values, vector, batch).T


def _for_each_column(f: Callable[[jax.Array], jax.Array], values: Program, vector: jax.Array, batch: Tree) -> jax.Array:
    def of_column(index: jax.Array) -> jax.Array:
        direction = jax.nn.one_hot(index, len(vector), dtype=vector.dtype)
        return f(jax.jvp(lambda vector: values(vector, batch), [vector], [direction])[1])

    return jax.lax.map(of_column, jnp.arange(len(vector)))


def _rows_from_own_samples(single: Program, vector: jax.Array, batch: Tree, rows: jax.Array) -> jax.Array:
    width = single.code.outputs.size
    scale = 1 / math.sqrt(sample_count(batch))  # `single` takes the mean square over one sample only

    def row(index: jax.Array) -> jax.Array:
        sample = map_samples(lambda array: jax.lax.dynamic_slice_in_dim(array, index // width, 1), batch)
        return _backward_product(
            single, vector, sample, scale * jax.nn.one_hot(index % width, width, dtype=vector.dtype)
        )

    return jax.vmap(row)(rows)


def _rows_from_whole_batch(whole: Program, vector: jax.Array, batch: Tree, rows: jax.Array) -> jax.Array:
    picks = jax.nn.one_hot(rows, whole.code.outputs.size, dtype=vector.dtype)
    return jax.vmap(functools.partial(_backward_product, whole, vector, batch))(picks)
