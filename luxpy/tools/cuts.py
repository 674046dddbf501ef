"""Finding the axes along which a model's input may be cut, with the same result piece by piece.

The model is traced, and each leading axis of each input is followed to the output. An axis may be cut if no entry
affects another's output, and if the program does not depend on the axis's length or on positions along it.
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
from luxpy.core.calls import intercepting
from luxpy.core.layer import Layer
from luxpy.core.modes import testmode
from luxpy.core.samples import is_shared, unshare
from luxpy.core.trees import Tree, structure_of
from luxpy.tools.lengths import Lengths

_OPAQUE = "while", "pure_callback", "io_callback"

Axes: TypeAlias = tuple[int | None, ...]  # for each array of the input, the axis that is cut, or None
Cuts: TypeAlias = dict[int, Axes]  # by the matching axis of the output


class _Shapes(NamedTuple):
    """A model's arguments `(x, params, state)`, as far as tracing sees them. The arrays of `x` come first."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]


def declared_cuts(model: Layer, x: Tree) -> Cuts:
    """Return the cuts that the model's `lux_sample_axes` names, unchecked."""
    x, cuts = unshare(x), {}
    for output_axis, axes in enumerate(model.lux_sample_axes(x)):
        structure = structure_of(axes, lambda axis: axis is None)
        nodes = zip(structure.flatten_up_to(axes), structure.flatten_up_to(x), strict=True)
        pairs = [(axis, np.ndim(leaf)) for axis, node in nodes for leaf in jax.tree.leaves(node)]
        cuts[output_axis] = tuple(None if axis is None or ndim == 0 else axis % ndim for axis, ndim in pairs)
    return cuts


def checked_cuts(model: Layer, x: Tree, params: Tree, state: Tree, piece: int | None = None) -> Cuts | None:
    """Return the cuts that tracing shows to be right: of the samples, and of an operator's query points.

    With `piece`, they are checked for pieces of that length, and axes that are no longer than it are left out.

    For a model with a `while_loop` or a callback it returns None. An adaptive solver lets every sample affect the steps
    of all, and tracing cannot tell that this stays within its tolerances. Nor can it see into a callback.
    """
    leaves, structure = jax.tree.flatten((unshare(x), params, state))
    types = tuple(jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves)
    return _checked_cuts(model, _Shapes(structure, types), declared_cuts(model, x)[0], piece)


def sparing_shared(axes: Axes, x: Tree) -> Axes:
    """Return a cut with None for the arrays that are `Shared`."""
    marks = jax.tree.map(lambda node: jax.tree.map(lambda _: is_shared(node), node), x, is_leaf=is_shared)
    return tuple(None if mark else axis for axis, mark in zip(axes, jax.tree.leaves(marks), strict=True))


def lengths_along(axes: Axes, leaves: Sequence[Any]) -> set[int]:
    """Return the lengths that the input's arrays have along a cut."""
    return {leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=False) if axis is not None}


def resized(leaves: Sequence[Any], axes: Axes, length: Any) -> list[jax.ShapeDtypeStruct]:
    """Return the shapes of some arrays, with another length along a cut."""
    shapes = [list(leaf.shape) for leaf in leaves]
    for shape, axis in zip(shapes, axes, strict=False):
        if axis is not None:
            shape[axis] = length
    return [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in zip(shapes, leaves, strict=True)]


@cached_by_layer
def _checked_cuts(model: Layer, shapes: _Shapes, batch: Axes, piece: int | None) -> Cuts | None:
    trace = functools.cache(functools.partial(_trace, model))
    program = trace(shapes)
    if any(eqn.primitive.name in _OPAQUE for eqn in all_equations(program)):
        return None
    found: dict[int, dict[int, int]] = {0: {}, 1: {}}  # by the output's axis and the input's index, the input's axis
    unused = []
    for index, leaf in enumerate(shapes.leaves[: len(batch)]):
        has_points = leaf.ndim > 2 and len(batch) > 1
        for axis in (0, 1) if has_points else (0,):
            if leaf.ndim == 0 or leaf.size == 0 or leaf.shape[axis] == 1:
                continue
            output_axes, is_proven = matching_axes(program, index, axis)
            if output_axes == {0} and axis == 0:  # a guess will do, since the batch comes first
                found[0][index] = 0
            elif output_axes == {1} and is_proven:
                found[1][index] = axis
            elif not output_axes and batch[index] == axis:
                unused.append(index)

    batch_sizes = {shapes.leaves[index].shape[0] for index in found[0]}
    found[0] |= {index: 0 for index in unused if shapes.leaves[index].shape[0] in batch_sizes}
    # A later axis that all inputs have, such as the time, belongs to a sample. An ensemble moves the batch to axis 1.
    if len(found[1]) == len(batch) and any(found[1].values()):
        del found[1]
    cuts = {output_axis: tuple(map(axes.get, range(len(batch)))) for output_axis, axes in found.items() if axes}
    checked = {}
    for output_axis, axes in cuts.items():
        length, *others = lengths_along(axes, shapes.leaves)
        if others or (piece is not None and length <= piece):
            continue
        # At a length of 1 JAX leaves out operations, so that the programs could not be compared.
        lengths = Lengths(length, length + 1 if piece is None or length == 2 else max(piece, 2))
        other = shapes._replace(leaves=tuple(resized(shapes.leaves, axes, lengths.second)))
        if _holds_at(trace, shapes, other, output_axis, lengths):
            checked[output_axis], shapes = axes, other  # so the next cut is checked together with this one
    return checked


def _trace(model: Layer, shapes: _Shapes) -> Any:
    def output(*leaves: Any) -> Any:
        x, params, state = shapes.structure.unflatten(leaves)
        return model(x, params, testmode(state) if state else state)[0]

    # Watched layers take no short cuts, which would differ with the sizes. The real call gives any warning.
    with intercepting(lambda frame, call: call(frame.x, frame.params, frame.state)), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return jax.make_jaxpr(output)(*shapes.leaves)


def _holds_at(
    trace: Callable[[_Shapes], Any], shapes: _Shapes, other: _Shapes, output_axis: int, lengths: Lengths
) -> bool:
    """Trace the model with another length along a cut. Nothing but that length may change."""
    program = trace(shapes)
    try:
        other_program = trace(other)
    except Exception:  # the model is made for one length, and may raise anything for another
        return False
    outputs = program.out_avals
    if any(output.ndim <= output_axis for output in outputs):
        return False
    expected = resized(outputs, (output_axis,) * len(outputs), lengths.second)
    if [output.shape for output in other_program.out_avals] != [output.shape for output in expected]:
        return False
    return lengths.are_all_that_differs(program, other_program)
