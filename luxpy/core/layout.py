"""The shapes of a layer's params and state, found without making them."""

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
    """Return a layer's `"params"` or `"state"` with shapes in place of arrays. The result is shared: only read it."""
    init = getattr(layer, f"init_{kind}")
    if getattr(type(layer), f"init_{kind}") is getattr(Node, f"init_{kind}"):
        return nest({path: layout(child, kind) for path, child in layer._lux_children.items()})

    def make() -> Tree:
        return init(jax.random.key(0), jnp.dtype(jnp.float32))

    try:
        return jax.eval_shape(make)
    except TypeError:  # it needs real numbers, to hand them to NumPy say
        with jax.ensure_compile_time_eval():
            return jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if _sized(leaf) else leaf, make()
            )


def _sized(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def count(tree: Tree) -> int:
    """Return how many numbers a tree of arrays or shapes holds."""
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def owner(layer: Node, path: Path) -> tuple[Node, Path]:
    """Return the innermost layer whose trees hold `path`, and that layer's own path."""
    for place, child in layer._lux_children.items():
        if path[: len(place)] == place:
            inner, below = owner(child, path[len(place) :])
            return (inner, place + below) if place + below else (layer, ())
    return layer, ()
