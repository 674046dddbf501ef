"""Models as StableHLO files, through `jax.export`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_key
from luxpy.checkpoint.atomic import FilePath, check_path, replacing
from luxpy.core.errors import LuxError, ShapeError, naming
from luxpy.core.inputs import as_host_tree
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.samples import unshare
from luxpy.core.trees import Tree
from luxpy.tools.cuts import Cuts, checked_cuts, declared_cuts, lengths_along, resized, sparing_shared
from luxpy.tools.predict import predict


@naming("export")
def export(model: Layer, x: Any, params: Tree, state: Tree, path: FilePath) -> jax.export.Exported:
    """Write a model and its weights, in test mode, as a function that JAX runs on CPU and CUDA without luxpy.

    Run it with `jax.export.deserialize(bytearray(path.read_bytes())).call(x)`.

    Args:
        model: Any layer.
        x: An example of the input, which gives shapes and dtypes. The first axis of every array that is not `Shared`
            is the batch, and is free. So is the number of a DeepONet's query points, wherever it stands in the model,
            unless a later layer mixes them. In the exported function a `Padded` is the tuple `(values, mask)`, and
            any other pytree class is a tuple of its fields.
        params: The weights.
        state: The state, in either mode.
        path: The file, which is written atomically.

    Returns:
        What was written.
    """
    model, x, target = check_layer_given(model), as_host_tree(x), check_path(path)
    jax.eval_shape(predict, model, x, params, state)  # so that a misfit is reported with the example's own shapes
    params, state = jax.tree.map(_on_one_device, (params, state))
    shapes = _free_shapes(model, x, params, state)
    structure = jax.tree.structure(shapes)

    def function(x: Tree) -> Tree:
        x = jax.tree.unflatten(structure, jax.tree.leaves(x))
        return _builtin(predict(model, x, params, state))

    try:
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda"))(_builtin(shapes))
    except Exception as error:
        advice = (
            "The model runs on the example, so this comes from exporting it with a free batch size. Write "
            "`x.shape[0]` for `len(x)`, do not loop or branch on it, and mark inputs without a batch axis lux.Shared."
        )
        if isinstance(error, LuxError):
            error.args = (f"{error}\n{advice}",)
        else:
            error.add_note(advice)
        raise
    content = exported.serialize()
    with replacing(target) as file:
        file.write(content)
    return exported


def _on_one_device(leaf: Any) -> Any:
    """Gather a sharded array, or the exported function would need as many devices."""
    if not isinstance(leaf, jax.Array) or not leaf.committed:
        return leaf
    if is_key(leaf):
        return jax.random.wrap_key_data(_on_one_device(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
    return jnp.asarray(np.asarray(leaf))


def _free_shapes(model: Layer, x: Tree, params: Tree, state: Tree) -> Tree:
    """Return the input's shapes, with a symbol for the batch, and one for the query points if there are any."""
    declared = declared_cuts(model, x)
    declared[0] = sparing_shared(declared[0], x)
    leaves = jax.tree.leaves(x)
    found = checked_cuts(model, x, params, state) if len(leaves) > 1 and len(declared) == 1 else None
    if not found:
        return _with_symbols(x, declared)

    # A free size is right even where the samples mix, so the batch stays free. But points are no part of it.
    points = found.get(1, (None,) * len(leaves))
    batch = tuple(None if axis == other else axis for axis, other in zip(declared[0], points, strict=True))
    if len(lengths_along(batch, leaves)) > 1 and 0 in found:
        batch = sparing_shared(found[0], x)
    if 1 not in found:
        return _with_symbols(x, {0: batch})
    shapes = _with_symbols(x, {0: batch, 1: points})
    try:
        jax.eval_shape(predict, model, shapes, params, state)
    except Exception:  # code such as `len(y)` needs a fixed number of points
        return _with_symbols(x, {0: batch})
    return shapes


def _with_symbols(x: Tree, cuts: Cuts) -> Tree:
    leaves, structure = jax.tree.flatten(jax.eval_shape(unshare, x))
    if any(len(lengths_along(axes, leaves)) > 1 for axes in cuts.values()):
        raise ShapeError(
            f"expects inputs of one batch size, but got shapes {[leaf.shape for leaf in leaves]}. "
            "Mark those that have no batch axis with lux.Shared."
        )
    symbols = jax.export.symbolic_shape(",".join(f"size_{axis}" if axis else "batch" for axis in cuts))
    for symbol, axes in zip(symbols, cuts.values(), strict=True):
        leaves = resized(leaves, axes, symbol)
    return jax.tree.unflatten(structure, leaves)


def _builtin(tree: Tree) -> Tree:
    """Rebuild a tree, with its leaves in the same order, from the containers that a reader without luxpy has."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    if type(tree) is dict:
        return {key: _builtin(child) for key, child in tree.items()}
    children = map(_builtin, jax.tree_util.flatten_one_level(tree)[0])
    return list(children) if type(tree) is list else tuple(children)
