"""An NNX module behind the layer contract."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx import Module
from jax.typing import DTypeLike

from luxpy.core.dtypes import cast
from luxpy.core.edits import nest
from luxpy.core.errors import StructureError, naming
from luxpy.core.modes import Mode
from luxpy.core.trees import Path, Tree, dotted, structure_of, subtree
from luxpy.core.value import Value
from luxpy.interop.bridge import Call, Snapshot, arguments_of, cast_state, keeping_dtypes, run

_HALF = {jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16)}


def _by_attribute(variables: Any) -> dict[Path, Any]:
    """Return the arrays of NNX variables, in JAX's order, under their attributes' names."""
    return {
        tuple(dotted((key,)) for key in path if key != jax.tree_util.GetAttrKey("value")): leaf
        for path, leaf in jax.tree.leaves_with_path(variables)
    }


def _floats(tree: Tree) -> set[Any]:
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")}
    return {dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)}


class NNX(Value):
    """Runs an NNX module on our params and state. Each call builds a new module from them."""

    @naming("FlaxLayer")
    def __init__(self, module: Module, call: Call | None) -> None:
        self.graph, *groups = nnx.split(module, nnx.Param, ...)
        entries = [_by_attribute(group) for group in groups]
        for path, leaf in (entries[0] | entries[1]).items():
            if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
                raise StructureError(
                    f"expects a module that holds its weights, but `{dotted(path)}` is only a shape or is traced. "
                    "Build the module and the layer outside nnx.eval_shape and jax.jit."
                )
        self.structures, self.paths = tuple(map(structure_of, groups)), tuple(map(tuple, entries))
        self.params, self.variables = (Snapshot(nest(group)) for group in entries)
        self.call, self.kind = call, type(module)
        self.takes_rngs = call is None and "rngs" in arguments_of(module)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return cast(self.params.tree(key), dtype)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        own_key, key = jax.random.split(key)
        random = {"key": own_key} if self.takes_rngs else {}
        return {"mode": Mode(), **random, "variables": cast_state(self.variables.tree(key), dtype)}

    def apply(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        training, old = state["mode"].training, state["variables"]
        groups = [
            jax.tree.unflatten(structure, [subtree(tree, path) for path in paths])
            for structure, paths, tree in zip(self.structures, self.paths, (params, old), strict=True)
        ]
        module = nnx.merge(self.graph, *groups)
        (module.train if training else module.eval)(training=training, is_training=training)
        if self.call is not None:
            y = self.call(module, x, training)
        elif self.takes_rngs:
            key, used = jax.random.split(state["key"])
            rngs = nnx.Rngs(used)
            unused = jax.tree.leaves(nnx.state(rngs))
            y = run(module, x, training, rngs=rngs)
            if any(a is not b for a, b in zip(jax.tree.leaves(nnx.state(rngs)), unused, strict=True)):
                state = {**state, "key": key}
        else:
            y = run(module, x, training)
        if len(given := _floats((x, params))) == 1 and given <= _HALF and _floats(old) - given:
            y = cast(y, given.pop())  # NNX promotes half precision to the float32 of its statistics
        new = _by_attribute(nnx.state(module))  # what the call has sown is left out
        return y, {**state, "variables": keeping_dtypes(nest({path: new[path] for path in self.paths[1]}), old)}
