"""Helpers for converting between layers and Flax modules, both linen and NNX. This file does not import Flax."""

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

Call: TypeAlias = Callable[[Any, Any, bool], Any]  # call(module, x, training) -> y

# The names under which Flax modules take their mode, each with its value in train mode.
FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "update_stats": True,
    "deterministic": False,
    "use_running_average": False,
}


class Snapshot:
    """A copy of a pytree's arrays on the host. It is hashable and compared by content, so it can be a layer's field.

    For a random key only the shape is stored, as a tuple, and `tree` draws new keys.
    """

    def __init__(self, tree: Tree) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        self.leaves = [leaf.shape if is_key(leaf) else np.array(leaf) for leaf in leaves]
        self.digests = tuple(map(_digest, self.leaves))

    def tree(self, key: jax.Array) -> Tree:
        """Rebuild the pytree. Its arrays are new copies, which the caller may donate."""
        leaves = [
            new_keys(key, index, leaf) if isinstance(leaf, tuple) else jnp.array(leaf)
            for index, leaf in enumerate(self.leaves)
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and (self.digests, self.structure) == (other.digests, other.structure)

    def __hash__(self) -> int:
        return hash(self.digests)


def _digest(leaf: Any) -> tuple[Any, ...]:
    """Return a hashable value that identifies one leaf of a `Snapshot`."""
    if isinstance(leaf, tuple):
        return leaf
    return leaf.dtype, leaf.shape, hashlib.sha256(leaf.tobytes()).digest()


def new_keys(key: jax.Array, index: int, shape: tuple[int, ...]) -> jax.Array:
    """Derive an array of random keys for the leaf number `index` of a pytree."""
    return jax.random.split(jax.random.fold_in(key, index), shape)


def by_path(tree: Tree) -> dict[Path, Any]:
    """Return the leaves of a pytree in JAX's order. Each key is the leaf's path, as a tuple of strings."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        names = tuple(dotted((key,)) for key in path)
        leaves[names] = leaf
    return leaves


def cast_state(state: Tree, dtype: DTypeLike) -> Tree:
    """Cast a module's state to suit params of `dtype`. Flax expects statistics that are real and at least float32."""
    real_dtype = jnp.finfo(dtype).dtype
    return cast(state, jnp.promote_types(real_dtype, jnp.float32))


def keeping_dtypes(new: Tree, old: Tree) -> Tree:
    """Cast a new state to the dtypes of the old state. An array that has not changed stays the same object."""

    def keep_dtype(new_leaf: Any, old_leaf: Any) -> Any:
        if new_leaf is old_leaf or is_key(old_leaf):
            return new_leaf
        return jnp.asarray(new_leaf, jnp.result_type(old_leaf))

    return jax.tree.map(keep_dtype, new, old)


def arguments_of(module: Any) -> dict[str, inspect.Parameter]:
    """Return the arguments of a module's `__call__` by name, without `self`."""
    if not callable(module):
        raise StructureError(
            f"expects a module with a `__call__` method, but {type(module).__name__} has none. "
            "Pass a function that runs the module, as in `call=lambda module, x, training: module.encode(x)`."
        )
    arguments = list(inspect.signature(type(module).__call__).parameters.items())
    return dict(arguments[1:])


def run(module: Any, x: Any, training: bool, *, skip: Any = (), **extras: Any) -> Any:
    """Call a module on `x`, with those mode flags and `extras` that its `__call__` accepts.

    The flags named in `skip` are not passed. A tuple `x` is unpacked if `__call__` requires several inputs.
    """
    arguments = arguments_of(module)
    flags = {name: training == value for name, value in FLAGS.items() if name not in skip}
    keywords = {name: value for name, value in (flags | extras).items() if name in arguments}
    required_inputs = [name for name, argument in arguments.items() if name not in keywords and _is_required(argument)]
    if len(required_inputs) > 1 and isinstance(x, tuple):
        return module(*x, **keywords)
    return module(x, **keywords)


def _is_required(argument: inspect.Parameter) -> bool:
    """Tell whether an argument is positional and has no default."""
    is_positional = argument.kind in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD)
    return is_positional and argument.default is argument.empty
