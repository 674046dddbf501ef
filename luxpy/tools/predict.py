"""Running a model in test mode, and on a large input one piece at a time."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.programs import jit_for_users_code
from luxpy.core.checks.settings import check_size
from luxpy.core.errors import ShapeError, naming
from luxpy.core.inputs import as_host_tree
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.modes import testmode
from luxpy.core.samples import is_shared, unshare
from luxpy.core.trees import Tree, structure_of


def cuts_by_leaf(model: Layer, x: Tree) -> list[list[int | None]]:
    """For each leading axis of the output that can be cut, return the matching axis of each array of `x`, or None."""
    return [_axes_by_leaf(axes, unshare(x)) for axes in model.lux_sample_axes(unshare(x))]


def sparing_shared(cut: list[int | None], x: Tree) -> list[int | None]:
    """Return one of those cuts, with None for the arrays that are `Shared`."""
    marks = jax.tree.map(lambda node: jax.tree.map(lambda _: is_shared(node), node), x, is_leaf=is_shared)
    return [None if mark else axis for axis, mark in zip(cut, jax.tree.leaves(marks), strict=True)]


def in_pieces(f: Callable[[Tree], Tree], model: Layer, x: Tree, batch_size: int) -> Tree:
    """Return `f(x)`, a compiled call of `model`, from pieces of `x` that are at most `batch_size` long."""
    whole = jax.eval_shape(f, x)
    leaves, structure = jax.tree.flatten(unshare(x))
    first, *others = (sparing_shared(cut, x) for cut in cuts_by_leaf(model, x))
    cuts = [first, *(cut for cut in others if set(cut) != {None})]
    lengths = [_common_length(leaves, axes) for axes in cuts]
    sizes = [min(batch_size, length) for length in lengths]
    if sizes == lengths:
        return f(x)

    def piece(corner: tuple[int, ...]) -> Any:
        windows = [[slice(None)] * np.ndim(leaf) for leaf in leaves]
        for axes, start, size in zip(cuts, corner, sizes, strict=True):
            for window, axis in zip(windows, axes, strict=True):
                if axis is not None:
                    window[axis] = slice(start, start + size)
        return jax.tree.unflatten(
            structure, [leaf[*at] if at else leaf for leaf, at in zip(leaves, windows, strict=True)]
        )

    # The last piece overlaps the one before it, so that all have one shape and one compiled function.
    starts = [[*range(0, length - size, size), length - size] for length, size in zip(lengths, sizes, strict=True)]
    result = None
    for corner in itertools.product(*starts):
        part = f(piece(corner))
        if result is None:
            result = jax.tree.map(functools.partial(_room_for, sizes, lengths), part, whole)
        result = jax.block_until_ready(_write(result, part, corner))  # or pieces would pile up in the queue
    return result


def _axes_by_leaf(axes: Tree, x: Tree) -> list[int | None]:
    structure = structure_of(axes, lambda axis: axis is None)
    nodes = zip(structure.flatten_up_to(axes), structure.flatten_up_to(x), strict=True)
    return [axis if np.ndim(leaf) else None for axis, node in nodes for leaf in jax.tree.leaves(node)]


def _common_length(leaves: list[Any], axes: list[int | None]) -> int:
    lengths = {leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None}
    if len(lengths) != 1 or 0 in lengths:
        raise ShapeError(
            f"expects inputs of one length, above 0, to cut into pieces, but got shapes {list(map(np.shape, leaves))}. "
            "Mark those that every piece needs whole with lux.Shared."
        )
    return lengths.pop()


def _room_for(sizes: list[int], lengths: list[int], part: jax.Array, whole: jax.ShapeDtypeStruct) -> jax.Array:
    rest = whole.shape[len(sizes) :]
    if (part.shape, whole.shape) != ((*sizes, *rest), (*lengths, *rest)):
        raise ShapeError(
            f"expects pieces of the output that differ from the whole, {whole.shape}, in the batch axis only, but "
            f"got {part.shape}. Mark inputs that have no batch axis with lux.Shared, or leave `batch_size` out."
        )
    return jnp.zeros_like(part, shape=whole.shape)


@functools.partial(jax.jit, donate_argnums=0)
def _write(result: Tree, part: Tree, corner: tuple[int, ...]) -> Tree:
    def write(into: jax.Array, update: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(into, update, corner + (0,) * (into.ndim - len(corner)))

    return jax.tree.map(write, result, part)


@jit_for_users_code
def _output(model: Layer, x: Any, params: Tree, state: Tree) -> Any:
    return model(x, params, testmode(state) if state else state)[0]


@naming("predict")
def predict(model: Layer, x: Any, params: Tree, state: Tree, *, batch_size: int | None = None) -> Any:
    """Return a model's output in test mode, compiled.

    With `batch_size`, every array of `x` that is not `Shared` is cut along its first axis, and only one piece at a
    time is worked on. A DeepONet's query points are cut too. The model must treat samples apart, as all built-in
    layers do in test mode but BatchNorm without running statistics.
    """
    model, x = check_layer_given(model), as_host_tree(x)
    if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves((params, state))):
        jax.eval_shape(lambda x: model(x, params, testmode(state)), x)  # names a wrong tree, where jit would not

    def output(x: Any) -> Any:
        return _output(model, x, params, state)

    return output(x) if batch_size is None else in_pieces(output, model, x, check_size("batch_size", batch_size))
