"""Finding the axes along which a model's input can be split into pieces without changing the result.

A *cut* is one way to split the input. It names one axis of each input array, or None for an array that stays whole.
All of these axes match the same axis of the output. There are at most two cuts: the batch, which matches axis 0 of the
output, and the query points of an operator network, which match axis 1.

The model is traced to a jaxpr, and the leading axes of each input are followed to the output. A cut is valid if no
entry along it affects the output of another entry, and if the jaxpr depends neither on the length of the axis nor on
positions along it.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from luxpy.autodiff.mixing import matching_axes
from luxpy.backend.jaxprs import all_equations
from luxpy.core.caches import cached_by_layer
from luxpy.core.calls import Call, Frame, intercepting
from luxpy.core.constancy import can_change
from luxpy.core.layer import Layer
from luxpy.core.modes import testmode
from luxpy.core.samples import is_shared, unshare
from luxpy.core.trees import Tree, structure_of
from luxpy.tools.lengths import Lengths

_OPAQUE = "while", "pure_callback", "io_callback"  # the primitives whose effect on the samples tracing cannot judge

Axes: TypeAlias = tuple[int | None, ...]  # one cut: the axis that is split in each input array, or None
Cuts: TypeAlias = dict[int, Axes]  # the key is the matching axis of the output


class _Shapes(NamedTuple):
    """The pytree structure, shapes and dtypes of `(x, params, state)`. The leaves of `x` come first."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]


def declared_cuts(model: Layer, x: Tree) -> Cuts:
    """Return the cuts that the model's `lux_sample_axes` declares, without checking them."""
    x = unshare(x)
    cuts = {}
    for output_axis, prefix in enumerate(model.lux_sample_axes(x)):
        # Like `in_axes` of jax.vmap, `prefix` may give a single axis for a whole subtree of `x`.
        structure = structure_of(prefix, lambda axis: axis is None)
        axes: list[int | None] = []
        for axis, node in zip(structure.flatten_up_to(prefix), structure.flatten_up_to(x), strict=True):
            for leaf in jax.tree.leaves(node):
                rank = np.ndim(leaf)
                axes.append(None if axis is None or rank == 0 else axis % rank)
        cuts[output_axis] = tuple(axes)
    return cuts


def checked_cuts(model: Layer, x: Tree, params: Tree, state: Tree, piece: int | None = None) -> Cuts | None:
    """Return the cuts that tracing shows to be valid.

    If `piece` is given, the cuts are checked for pieces of that length, and axes that fit in one piece are left out.

    The result is None for a model with a `while_loop` or a callback. In an adaptive solver every sample affects the
    common step size, and tracing cannot tell that this effect stays within the tolerances. The code of a callback is
    not traced at all.
    """
    leaves, structure = jax.tree.flatten((unshare(x), params, state))
    types = tuple(jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves)
    declared_batch = declared_cuts(model, x)[0]
    check = _checked_cuts if can_change(model) else _cached_cuts
    return check(model, _Shapes(structure, types), declared_batch, piece)


def sparing_shared(axes: Axes, x: Tree) -> Axes:
    """Return the cut `axes`, with None in place of the axis of each `Shared` array."""

    def mark_leaves(node: Tree) -> Tree:
        return jax.tree.map(lambda _: is_shared(node), node)

    shared_flags = jax.tree.leaves(jax.tree.map(mark_leaves, x, is_leaf=is_shared))
    return tuple(None if shared else axis for axis, shared in zip(axes, shared_flags, strict=True))


def lengths_along(axes: Axes, leaves: Sequence[Any]) -> set[int]:
    """Return the lengths that the input's arrays have along a cut."""
    return {leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=False) if axis is not None}


def resized(leaves: Sequence[Any], axes: Axes, length: Any) -> list[jax.ShapeDtypeStruct]:
    """Return the shapes and dtypes of `leaves`, with `length` as the size of the axes of a cut."""
    shapes = [list(leaf.shape) for leaf in leaves]
    for shape, axis in zip(shapes, axes, strict=False):
        if axis is not None:
            shape[axis] = length
    return [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in zip(shapes, leaves, strict=True)]


def _checked_cuts(model: Layer, shapes: _Shapes, batch: Axes, piece: int | None) -> Cuts | None:
    """Do the work of `checked_cuts`, on hashable arguments. `batch` is the batch cut that the model declares."""
    trace = functools.cache(functools.partial(_trace, model))
    program = trace(shapes)
    if any(eqn.primitive.name in _OPAQUE for eqn in all_equations(program)):
        return None

    checked = {}
    for output_axis, axes in _independent_cuts(program, shapes, batch).items():
        length, *other_lengths = lengths_along(axes, shapes.leaves)
        fits_in_one_piece = piece is not None and length <= piece
        if other_lengths or fits_in_one_piece:
            continue
        # The second length is never 1. JAX omits some operations at that length, so the jaxprs could not be compared.
        second_length = length + 1 if piece is None or length == 2 else max(piece, 2)
        other_shapes = shapes._replace(leaves=tuple(resized(shapes.leaves, axes, second_length)))
        if _is_independent_of_length(trace, shapes, other_shapes, output_axis, Lengths(length, second_length)):
            checked[output_axis] = axes
            shapes = other_shapes  # so that the next cut is checked in combination with this cut
    return checked


_cached_cuts = cached_by_layer(_checked_cuts)


def _independent_cuts(program: Any, shapes: _Shapes, declared_batch: Axes) -> Cuts:
    """Return the cuts along which no entry of the input affects the output of another entry."""
    inputs = shapes.leaves[: len(declared_batch)]
    batch: dict[int, int] = {}  # both dicts map the index of an input array to the axis that is split
    points: dict[int, int] = {}
    unused = []
    for index, leaf in enumerate(inputs):
        may_have_points = leaf.ndim > 2 and len(inputs) > 1  # as in (batch, points, dim)
        for axis in (0, 1) if may_have_points else (0,):
            if leaf.ndim == 0 or leaf.size == 0 or leaf.shape[axis] == 1:
                continue
            output_axes, is_proven = matching_axes(program, index, axis)
            if output_axes == {0} and axis == 0:  # no proof is needed, because axis 0 is the batch by convention
                batch[index] = 0
            elif output_axes == {1} and is_proven:
                points[index] = axis
            elif not output_axes and declared_batch[index] == axis:
                unused.append(index)

    # An input that the model ignores is split with the batch, if it has the size of the batch.
    batch_sizes = {inputs[index].shape[0] for index in batch}
    for index in unused:
        if inputs[index].shape[0] in batch_sizes:
            batch[index] = 0

    # If every input has the axis, and not as its first, it lies within a sample, as the time does. If it is the first
    # axis of every input, it is the batch of an ensemble, whose output has the members on axis 0.
    if len(points) == len(inputs) and any(axis != 0 for axis in points.values()):
        points = {}

    cuts = {}
    for output_axis, axes in enumerate((batch, points)):
        if axes:
            cuts[output_axis] = tuple(axes.get(index) for index in range(len(inputs)))
    return cuts


def _trace(model: Layer, shapes: _Shapes) -> Any:
    """Return the jaxpr of the model's output in test mode."""

    def output(*leaves: Any) -> Any:
        x, params, state = shapes.structure.unflatten(leaves)
        return model(x, params, testmode(state) if state else state)[0]

    def call_unchanged(frame: Frame, call: Call) -> tuple[Any, Tree]:
        return call(frame.x, frame.params, frame.state)

    # Intercepting the calls turns off the layers' fast paths, whose choice depends on the sizes.
    with intercepting(call_unchanged), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real call of the model gives the same warnings
        return jax.make_jaxpr(output)(*shapes.leaves)


def _is_independent_of_length(
    trace: Callable[[_Shapes], Any], shapes: _Shapes, other_shapes: _Shapes, output_axis: int, lengths: Lengths
) -> bool:
    """Tell whether the model's jaxprs for two lengths along a cut differ in that length only."""
    program = trace(shapes)
    try:
        other_program = trace(other_shapes)
    except Exception:  # a model that is built for a fixed length may raise any error for another length
        return False
    outputs = program.out_avals
    if any(output.ndim <= output_axis for output in outputs):
        return False
    expected = resized(outputs, (output_axis,) * len(outputs), lengths.second)
    if [output.shape for output in other_program.out_avals] != [output.shape for output in expected]:
        return False
    return lengths.are_all_that_differs(program, other_program)
