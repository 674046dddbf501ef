"""The proof that a function gives the same result if its samples are computed in separate calls.

That needs two facts. No sample affects the output of another (`verdict.py`), and the function depends neither on the
number of samples nor on their positions (`lengths.py`).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from luxpy.autodiff.dependence.lengths import Lengths
from luxpy.autodiff.dependence.outline import outline
from luxpy.autodiff.dependence.verdict import matching_axes
from luxpy.core.sample_axes import Axes, lengths_along, resized, sparing_shared
from luxpy.core.samples import unshare
from luxpy.core.trees import Tree


def can_split(f: Callable[..., Tree], batch: Tree, *others: Tree) -> bool:
    """Tell whether it is proven that row i of `f(batch, *others)` is what sample i alone would give.

    The samples are on axis 0 of each array of `batch` that is not `Shared`.
    """
    leaves, structure = jax.tree.flatten((unshare(batch), *others))
    axes = sparing_shared((0,) * len(jax.tree.leaves(batch)), batch)
    (length,) = lengths_along(axes, leaves)
    if length == 1:
        jax.eval_shape(f, unshare(batch), *others)  # so that `f` raises at any length if it refuses its arguments
        return True
    shapes = resized(leaves, axes, length if isinstance(length, int) else 3)  # in an export the length is symbolic

    trace = functools.partial(outline, lambda *leaves: f(*jax.tree.unflatten(structure, leaves)))
    program = trace(*shapes)
    is_independent = all(matching_axes(program, index, 0) <= {0} for index, axis in enumerate(axes) if axis == 0)
    return is_independent and shapes_of_a_piece(trace, program, shapes, axes, 0, 2) is not None


def shapes_of_a_piece(
    trace: Callable[..., Any], program: Any, shapes: Sequence[Any], axes: Axes, output_axis: int, piece: int
) -> list[jax.ShapeDtypeStruct] | None:
    """Return the shapes of the inputs for another length along a cut, or None if that changes more than the length.

    Args:
        trace: Returns the outline of the function for inputs of given shapes.
        program: The outline for `shapes`.
        shapes: The shapes and dtypes of the inputs.
        axes: The cut.
        output_axis: The axis of the outputs that matches the cut.
        piece: The other length, if it can be compared.
    """
    (length,) = lengths_along(axes, shapes)
    # JAX omits some operations at the length 1, so that program could not be compared.
    other_length = length + 1 if length == max(piece, 2) else max(piece, 2)
    other_shapes = resized(shapes, axes, other_length)
    try:
        other_program = trace(*other_shapes)
    except Exception:  # a function that is written for a fixed length may raise any error for another length
        return None
    outputs = program.out_avals
    if any(output.ndim <= output_axis or output.shape[output_axis] != length for output in outputs):
        return None
    expected = resized(outputs, (output_axis,) * len(outputs), other_length)
    if [output.shape for output in other_program.out_avals] != [output.shape for output in expected]:
        return None
    return other_shapes if Lengths(length, other_length).are_all_that_differs(program, other_program) else None
