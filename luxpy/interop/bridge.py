"""What the bridges to linen and to NNX have in common."""

import hashlib
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from luxpy.backend.leaves import is_key
from luxpy.core.dtypes import cast
from luxpy.core.errors import StructureError
from luxpy.core.trees import Path, Tree, dotted

Call: TypeAlias = Callable[[Any, Any, bool], Any]

# The names under which Flax modules take their mode, each with its value in train mode.
FLAGS = {
    **dict.fromkeys(["train", "training", "is_training", "update_stats"], True),
    **dict.fromkeys(["deterministic", "use_running_average"], False),
}


class Snapshot:
    """A tree's arrays as they are now, kept on the host and equal by content, so that a layer's field can hold them.

    Random keys count by shape only: `tree` draws new ones.
    """

    def __init__(self, tree: Tree) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        self.leaves = [leaf.shape if is_key(leaf) else np.array(leaf) for leaf in leaves]
        self.digests = tuple(
            leaf if isinstance(leaf, tuple) else (leaf.dtype, leaf.shape, hashlib.sha256(leaf.tobytes()).digest())
            for leaf in self.leaves
        )

    def tree(self, key: jax.Array) -> Tree:
        """Return the tree, with arrays of the caller's own."""
        leaves = [
            new_keys(key, index, leaf) if isinstance(leaf, tuple) else jnp.array(leaf)
            for index, leaf in enumerate(self.leaves)
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and (self.digests, self.structure) == (other.digests, other.structure)

    def __hash__(self) -> int:
        return hash(self.digests)


def new_keys(key: jax.Array, index: int, shape: tuple[int, ...]) -> jax.Array:
    """Return the keys for the leaf of a tree at `index`."""
    return jax.random.split(jax.random.fold_in(key, index), shape)


def by_path(tree: Tree) -> dict[Path, Any]:
    """Return a tree's leaves, in JAX's order, under paths of strings."""
    return {tuple(dotted((key,)) for key in path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def cast_state(state: Tree, dtype: DTypeLike) -> Tree:
    """Cast a module's state for params of `dtype`. Flax counts on statistics that are real and at least float32."""
    return cast(state, jnp.promote_types(jnp.finfo(dtype).dtype, jnp.float32))


def keeping_dtypes(new: Tree, old: Tree) -> Tree:
    """Return a new state in the dtypes of the old. What has not changed stays the very same array."""
    return jax.tree.map(lambda a, b: b if a is b else a if is_key(b) else jnp.asarray(a, jnp.result_type(b)), new, old)


def arguments_of(module: Any) -> dict[str, inspect.Parameter]:
    """Return the arguments of a module's `__call__`, by name."""
    if not callable(module):
        raise StructureError(
            f"expects a module with `__call__`, but {type(module).__name__} has none. "
            "Say how to run it, as in `call=lambda module, x, training: module.encode(x)`."
        )
    return dict(list(inspect.signature(type(module).__call__).parameters.items())[1:])


def run(module: Any, x: Any, training: bool, *, skip: Any = (), **extras: Any) -> Any:
    """Call a module with the flags and `extras` that it takes. A tuple is unpacked if it needs several inputs."""
    taken = arguments_of(module)
    offered = {name: training == value for name, value in FLAGS.items() if name not in skip} | extras
    inputs = [
        argument
        for name, argument in taken.items()
        if name not in offered
        and argument.default is argument.empty
        and argument.kind <= argument.POSITIONAL_OR_KEYWORD
    ]
    several = len(inputs) > 1 and isinstance(x, tuple)
    return module(*(x if several else (x,)), **{name: value for name, value in offered.items() if name in taken})
