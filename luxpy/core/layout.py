"""The layout of a layer: its params or state with a `jax.ShapeDtypeStruct` in place of each array."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.caches import cached_by_layer
from luxpy.core.edits import nest
from luxpy.core.node import Node
from luxpy.core.trees import Path, Tree


@cached_by_layer
def layout(layer: Node, kind: str) -> Tree:
    """Return the layout of a layer's `"params"` or `"state"`. The result is cached, so do not modify it."""
    init = getattr(layer, f"init_{kind}")
    has_default_init = getattr(type(layer), f"init_{kind}") is getattr(Node, f"init_{kind}")
    if has_default_init:
        return nest({path: layout(child, kind) for path, child in layer._lux_children.items()})

    def make() -> Tree:
        return init(jax.random.key(0), jnp.dtype(jnp.float32))

    try:
        return jax.eval_shape(make)
    except TypeError:  # the initializer needs concrete arrays, for example to pass them to NumPy
        with jax.ensure_compile_time_eval():
            return jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if _sized(leaf) else leaf, make()
            )


def _sized(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def count(tree: Tree) -> int:
    """Return the total number of entries in a pytree of arrays or of `jax.ShapeDtypeStruct`s."""
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def owner(layer: Node, path: Path) -> tuple[Node, Path]:
    """Return the innermost layer whose params or state contain `path`, and the path of that layer."""
    for place, child in layer._lux_children.items():
        if path[: len(place)] == place:
            inner, below = owner(child, path[len(place) :])
            return (inner, place + below) if place + below else (layer, ())
    return layer, ()
