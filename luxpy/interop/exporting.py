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
from luxpy.tools.predict import cuts_by_leaf, predict, sparing_shared


@naming("export")
def export(model: Layer, x: Any, params: Tree, state: Tree, path: FilePath) -> jax.export.Exported:
    """Write a model and its weights, in test mode, as a function that JAX runs on CPU and CUDA without luxpy.

    Run it with `jax.export.deserialize(bytearray(path.read_bytes())).call(x)`.

    Args:
        model: Any layer.
        x: An example of the input, which gives shapes and dtypes. The first axis of every array that is not `Shared`
            is the batch, and is free. So is the number of a DeepONet's query points. In the exported function a
            `Padded` is the tuple `(values, mask)`, and any other pytree class is a tuple of its fields.
        params: The weights.
        state: The state, in either mode.
        path: The file, which is written atomically.

    Returns:
        What was written.
    """
    model, x, target = check_layer_given(model), as_host_tree(x), check_path(path)
    jax.eval_shape(predict, model, x, params, state)  # so that a misfit is reported with the example's own shapes
    params, state = jax.tree.map(_on_one_device, (params, state))
    shapes = _free_shapes(model, x)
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


def _free_shapes(model: Layer, x: Tree) -> Tree:
    """Return the input's shapes, with a symbol for each axis along which `predict` would cut it."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(unshare, x))
    cuts = cuts_by_leaf(model, x)
    cuts[0] = sparing_shared(cuts[0], x)
    symbols = jax.export.symbolic_shape(",".join(["batch", *(f"size_{i}" for i in range(1, len(cuts)))]))
    shapes = [list(leaf.shape) for leaf in leaves]
    for symbol, axes in zip(symbols, cuts, strict=True):
        free = [(shape, axis) for shape, axis in zip(shapes, axes, strict=True) if axis is not None]
        if len({shape[axis] for shape, axis in free}) > 1:
            raise ShapeError(
                f"expects inputs of one batch size, but got shapes {[leaf.shape for leaf in leaves]}. "
                "Mark those that have no batch axis with lux.Shared."
            )
        for shape, axis in free:
            shape[axis] = symbol
    return jax.tree.unflatten(
        structure, [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in zip(shapes, leaves, strict=True)]
    )


def _builtin(tree: Tree) -> Tree:
    """Rebuild a tree, with its leaves in the same order, from the containers that a reader without luxpy has."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    if type(tree) is dict:
        return {key: _builtin(child) for key, child in tree.items()}
    children = map(_builtin, jax.tree_util.flatten_one_level(tree)[0])
    return list(children) if type(tree) is list else tuple(children)
