"""Running a model in test mode, and on a large input one piece at a time."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.backend.programs import jit_for_users_code
from luxpy.core.checks.settings import check_size
from luxpy.core.errors import ShapeError, naming, warn
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.modes import testmode
from luxpy.core.samples import unshare
from luxpy.core.stored import PIECE_BYTES, Cursor, Stored, as_stored_tree, in_memory, stored_in
from luxpy.core.trees import Tree
from luxpy.tools.cuts import Cuts, checked_cuts, declared_cuts, lengths_along, sparing_shared

_MOST_STORED_ROWS = 1024  # in a piece, if no `batch_size` is given


@jit_for_users_code
def _output(model: Layer, x: Any, params: Tree, state: Tree) -> Any:
    return model(x, params, testmode(state) if state else state)[0]


@naming("predict")
def predict(model: Layer, x: Any, params: Tree, state: Tree, *, batch_size: int | None = None) -> Any:
    """Return a model's output in test mode, compiled.

    With `batch_size`, the samples are cut into pieces of that size, and only one piece at a time is worked on. The
    query points of a DeepONet are cut too, wherever it stands in the model. A `Shared` array is never cut.

    An axis is cut only if tracing shows that this gives the same result. So a softmax over the points keeps the points
    whole. If that leaves nothing to cut, as for BatchNorm without running statistics, it warns. A model with a
    `while_loop` or a callback, such as an adaptive solver, cannot be checked by tracing. It is cut as its
    `lux_sample_axes` says, if two overlapping pieces agree to 1%.

    An array in a file (HDF5, Zarr, a memory map) is read piece by piece, also without `batch_size`.
    """
    model, stored = check_layer_given(model), []
    if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        x = as_stored_tree(x)
        stored = stored_in(x)
    like = jax.tree.map(_without_data, x) if stored else x
    if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves((params, state))):
        jax.eval_shape(lambda x: model(x, params, testmode(state)), like)  # names a wrong tree, where jit would not

    def output(x: Any) -> Any:
        return _output(model, in_memory(x) if stored else x, params, state)

    if batch_size is not None:
        size = check_size("batch_size", batch_size)
    elif stored:
        size = max(1, min(_MOST_STORED_ROWS, PIECE_BYTES // sum(array.row_bytes for array in stored)))
    else:
        return output(x)
    leaves = jax.tree.leaves(like)
    if all(length <= size for leaf in leaves for length in np.shape(leaf)[:2]):
        return output(x)

    whole = jax.eval_shape(output, like)
    cuts = checked_cuts(model, like, params, state, size)
    if cuts is None:
        cuts = {} if batch_size is None else _tried_cuts(output, x, whole, declared_cuts(model, like), size)
    cuts = {output_axis: axes for output_axis, axes in cuts.items() if sparing_shared(axes, like) == axes}
    if batch_size is None:
        cuts = {0: cuts[0]} if 0 in cuts else {}
        if not cuts and sum(array.nbytes for array in stored) > PIECE_BYTES:
            warn(
                "predict reads the whole input into memory, since it cannot show that pieces would give the same "
                "numbers. If the model has a `while_loop` and treats its samples apart, pass `batch_size`."
            )
    elif not cuts and max(lengths_along(sparing_shared(declared_cuts(model, like)[0], like), leaves), default=0) > size:
        warn(
            "predict works on the whole input at once, although it has a `batch_size`. In this model the samples "
            "affect each other, or the result depends on their number or position, so pieces would give other numbers."
        )
    return _in_pieces(output, x, whole, cuts, size)


def _without_data(leaf: Any) -> Any:
    if not isinstance(leaf, Stored):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))


def _tried_cuts(f: Callable[[Tree], Tree], x: Tree, whole: Tree, declared: Cuts, batch_size: int) -> Cuts:
    """Return the declared cuts along which a sample's output stays the same when the piece moves on."""
    leaves = jax.tree.leaves(x)
    cuts = {output_axis: sparing_shared(axes, x) for output_axis, axes in declared.items()}
    lengths = {output_axis: lengths_along(axes, leaves) for output_axis, axes in cuts.items()}
    if len(lengths[0]) != 1 or 0 in lengths[0]:
        raise ShapeError(
            "expects inputs of one length, above 0, to cut into pieces, but got shapes "
            f"{list(map(np.shape, leaves))}. Mark those that every piece needs whole with lux.Shared."
        )
    long = {axis: max(found) for axis, found in lengths.items() if found and max(found) > batch_size}
    size, origin = max(batch_size, 2), dict.fromkeys(long, 0)
    x = _ready_to_cut(x, [cuts[axis] for axis in long])
    first = f(_piece(x, cuts, origin, size))
    if min(long.values(), default=0) >= size:
        jax.tree.map(functools.partial(_check_piece, long, size), first, whole)

    def holds(axis: int) -> bool:
        shift = min(size // 2, long[axis] - size)
        moved = f(_piece(x, cuts, origin | {axis: shift}, size))
        pairs = zip(jax.tree.leaves(first), jax.tree.leaves(moved), strict=True)
        return all(_agree(a.swapaxes(0, axis)[shift:], b.swapaxes(0, axis)[: size - shift]) for a, b in pairs)

    return {axis: cuts[axis] for axis in long if holds(axis)}


def _agree(a: jax.Array, b: jax.Array) -> bool:
    if not is_concrete(a):  # within a compiled function there are no numbers to compare
        return True
    largest = np.abs(np.nan_to_num(np.asarray(a, complex), posinf=0, neginf=0)).max(initial=0)
    return np.allclose(np.asarray(a, complex), np.asarray(b, complex), rtol=0, atol=0.01 * largest, equal_nan=True)


def _ready_to_cut(x: Tree, cuts: list[Any]) -> Tree:
    """Give each array in a file a `Cursor`. One whose rows are not cut is needed for every piece, and is read now."""
    leaves, structure = jax.tree.flatten(x)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Stored):
            leaves[index] = Cursor(leaf) if any(axes[index] == 0 for axes in cuts) else leaf.whole()
    return jax.tree.unflatten(structure, leaves)


def _piece(x: Tree, cuts: Cuts, corner: dict[int, int], size: int) -> Tree:
    """Return the part of the input that gives the output from `corner` on, a start for each of some axes."""
    leaves, structure = jax.tree.flatten(unshare(x))
    windows = [[slice(None)] * np.ndim(leaf) for leaf in leaves]
    for output_axis, start in corner.items():
        for window, axis in zip(windows, cuts[output_axis], strict=True):
            if axis is not None:
                window[axis] = slice(start, start + size)
    return jax.tree.unflatten(structure, [leaf[*at] if at else leaf for leaf, at in zip(leaves, windows, strict=True)])


def _in_pieces(f: Callable[[Tree], Tree], x: Tree, whole: Tree, cuts: Cuts, batch_size: int) -> Tree:
    """Return `f(x)`, whose shapes are `whole`, from pieces that are at most `batch_size` long on each cut."""
    leaves = jax.tree.leaves(x)
    lengths = {output_axis: max(lengths_along(axes, leaves)) for output_axis, axes in cuts.items()}
    lengths = {output_axis: length for output_axis, length in lengths.items() if length > batch_size}
    if not lengths:
        return f(x)

    # The last piece overlaps the one before it, so that all have one shape and one compiled function.
    starts = [[*range(0, length - batch_size, batch_size), length - batch_size] for length in lengths.values()]
    x, result = _ready_to_cut(x, [cuts[output_axis] for output_axis in lengths]), None
    for place in itertools.product(*starts):
        corner = dict(zip(lengths, place, strict=True))
        part = f(_piece(x, cuts, corner, batch_size))
        if result is None:
            jax.tree.map(functools.partial(_check_piece, lengths, batch_size), part, whole)
            result = jax.tree.map(lambda part, whole: jnp.zeros_like(part, shape=whole.shape), part, whole)
        result = jax.block_until_ready(_write(result, part, corner))  # or pieces would pile up in the queue
    return result


def _check_piece(lengths: dict[int, int], batch_size: int, part: jax.Array, whole: jax.ShapeDtypeStruct) -> None:
    expected = tuple(batch_size if axis in lengths else size for axis, size in enumerate(whole.shape))
    if part.shape != expected or any(whole.shape[axis : axis + 1] != (length,) for axis, length in lengths.items()):
        raise ShapeError(
            f"expects pieces of the output that differ from the whole, {whole.shape}, in the batch axis only, but "
            f"got {part.shape}. Mark inputs that have no batch axis with lux.Shared, or leave `batch_size` out."
        )


@functools.partial(jax.jit, donate_argnums=0)
def _write(result: Tree, part: Tree, corner: dict[int, int]) -> Tree:
    def write(into: jax.Array, update: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(into, update, [corner.get(axis, 0) for axis in range(into.ndim)])

    return jax.tree.map(write, result, part)
