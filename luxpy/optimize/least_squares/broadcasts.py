"""Refusing residuals that pair each sample with all others by accident, as in `(n, 1) - (n,)`."""

from collections.abc import Callable

import jax

from luxpy.backend.jaxprs import all_equations, shape_of
from luxpy.backend.programs import Program
from luxpy.core.errors import ShapeError
from luxpy.core.samples import map_samples
from luxpy.core.trees import Tree


def refuse_broadcast(name: str, program: Program, batch: Tree, shape_for: Callable[[Tree], tuple[int, ...]]) -> None:
    """Raise if the term `name` broadcasts a column of its samples against a vector of as many entries.

    A sum or a difference is always refused. Any other operation, such as a product with a basis that has as many
    functions as there are samples, is refused only if the residuals grow with the square of the number of samples.
    `shape_for(batch)` returns the shape of the residuals.
    """
    shape = program.code.outputs[0].shape
    count = shape[0] if shape else 0  # A term without data may have closed over its samples.
    operations = _implicit_pairings(program, count) if count > 1 else set()
    if operations & {"add", "sub"} or (operations and _rows_grow(shape_for, batch)):
        raise ShapeError(
            f"expects one row of residuals for each sample of {name}, but its function broadcasts an array `a` of "
            f"shape ({count}, 1) against an array `b` of shape ({count},), which pairs each sample with all others. "
            "Give both the same shape, as in `a[:, 0] - b`. If every pair is meant, write `a - b[None, :]`."
        )


def _implicit_pairings(program: Program, count: int) -> set[str]:
    """Return the names of the operations that combine `(count, 1)` with a `(count,)` to which JAX has added an axis."""
    equations = list(all_equations(program.code.jaxpr))
    widenings = {
        id(eqn.outvars[0]): eqn
        for eqn in equations
        if eqn.primitive.name == "broadcast_in_dim" and shape_of(eqn.invars[0]) == (count,)
    }
    found = set()
    for eqn in equations:
        if sorted(map(shape_of, eqn.invars)) == [(1, count), (count, 1)]:
            row = next(atom for atom in eqn.invars if shape_of(atom) == (1, count))
            # All operations of one call of `jax.numpy` share one traceback. The user's own `b[None, :]` has another.
            if id(row) in widenings and widenings[id(row)].source_info.traceback is eqn.source_info.traceback:
                found.add(eqn.primitive.name)
    return found


def _rows_grow(shape_for: Callable[[Tree], tuple[int, ...]], batch: Tree) -> bool:
    """Tell whether each sample gets more residuals if there is one more sample."""
    longer = map_samples(lambda array: jax.ShapeDtypeStruct((len(array) + 1, *array.shape[1:]), array.dtype), batch)
    try:
        return shape_for(longer)[1:] != shape_for(batch)[1:]
    except Exception:  # A function that is written for a fixed number of samples may raise any error.
        return False
