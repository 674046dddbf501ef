"""Finding the axes along which a model's input can be split into pieces without changing the result.

The term *cut* is defined in `luxpy.core.sample_axes`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from luxpy.autodiff.dependence.outline import outline
from luxpy.autodiff.dependence.splitting import shapes_of_a_piece
from luxpy.autodiff.dependence.verdict import matching_axes
from luxpy.core.caches import cached_by_layer
from luxpy.core.constancy import can_change
from luxpy.core.layer import Layer
from luxpy.core.modes import testmode
from luxpy.core.sample_axes import Axes, Cuts, declared_cuts, lengths_along
from luxpy.core.samples import unshare
from luxpy.core.trees import Tree


def checked_cuts(model: Layer, x: Tree, params: Tree, state: Tree, piece: int | None = None) -> Cuts:
    """Return the cuts that are proven to be valid.

    If `piece` is given, the cuts are checked for pieces of that length, and axes that fit in one piece are left out.
    """
    leaves, structure = jax.tree.flatten((unshare(x), params, state))
    shapes = tuple(jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves)
    check = _checked_cuts if can_change(model) else _cached_cuts
    return check(model, structure, shapes, declared_cuts(model, x)[0], piece)


def _checked_cuts(model: Layer, structure: Any, shapes: Sequence[Any], batch: Axes, piece: int | None) -> Cuts:
    """Do the work of `checked_cuts`, on hashable arguments. `batch` is the batch cut that the model declares."""

    def output(*leaves: Any) -> Any:
        x, params, state = structure.unflatten(leaves)
        return model(x, params, testmode(state) if state else state)[0]

    trace = functools.cache(functools.partial(outline, output))
    checked = {}
    for output_axis, axes in _independent_cuts(trace(*shapes), shapes, batch).items():
        length, *other_lengths = lengths_along(axes, shapes)
        fits_in_one_piece = piece is not None and length <= piece
        if other_lengths or fits_in_one_piece:
            continue
        if smaller := shapes_of_a_piece(trace, trace(*shapes), shapes, axes, output_axis, piece or length):
            checked[output_axis] = axes
            shapes = smaller  # so that the next cut is checked in combination with this cut
    return checked


_cached_cuts = cached_by_layer(_checked_cuts)


def _independent_cuts(program: Any, shapes: Sequence[Any], declared_batch: Axes) -> Cuts:
    """Return the cuts along which no entry of the input affects the output of another entry."""
    inputs = shapes[: len(declared_batch)]
    batch: dict[int, int] = {}  # both dicts map the index of an input array to the axis that is split
    points: dict[int, int] = {}
    unused = []
    for index, leaf in enumerate(inputs):
        may_have_points = leaf.ndim > 2 and len(inputs) > 1  # as in (batch, points, dim)
        for axis in (0, 1) if may_have_points else (0,):
            if leaf.ndim == 0 or leaf.size == 0 or leaf.shape[axis] == 1:
                continue
            output_axes = matching_axes(program, index, axis)
            if output_axes == {0} and axis == 0:
                batch[index] = 0
            elif output_axes == {1}:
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
