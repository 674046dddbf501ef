"""The implementation of `FlaxLayer` for NNX modules."""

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
    """Return the arrays of NNX variables in JAX's order. Each key is the path of attribute names to the variable."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(variables):
        names = tuple(dotted((key,)) for key in path if key != jax.tree_util.GetAttrKey("value"))
        arrays[names] = leaf
    return arrays


def _floats(tree: Tree) -> set[Any]:
    """Return the floating-point dtypes that occur in a pytree."""
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")}
    return {dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)}


class NNX(Value):
    """Runs an NNX module with luxpy's params and state. Each call builds a new module from them.

    The fields `structures` and `paths` are pairs: the first entry is for the params, and the second is for the other
    variables.
    """

    @naming("FlaxLayer")
    def __init__(self, module: Module, call: Call | None) -> None:
        self.graph, *groups = nnx.split(module, nnx.Param, ...)
        nnx_params, nnx_variables = groups
        params, variables = _by_attribute(nnx_params), _by_attribute(nnx_variables)
        for path, leaf in (params | variables).items():
            if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
                raise StructureError(
                    f"expects a module with concrete weights, but `{dotted(path)}` is only a shape or is a tracer. "
                    "Build the module and the layer outside nnx.eval_shape and jax.jit."
                )
        self.structures = structure_of(nnx_params), structure_of(nnx_variables)
        self.paths = tuple(params), tuple(variables)
        self.params = Snapshot(nest(params))
        self.variables = Snapshot(nest(variables))
        self.call = call
        self.kind = type(module)
        self.takes_rngs = call is None and "rngs" in arguments_of(module)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return cast(self.params.tree(key), dtype)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        own_key, key = jax.random.split(key)
        random = {"key": own_key} if self.takes_rngs else {}
        return {"mode": Mode(), **random, "variables": cast_state(self.variables.tree(key), dtype)}

    def apply(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        training, old_variables = state["mode"].training, state["variables"]
        groups = []
        for structure, paths, tree in zip(self.structures, self.paths, (params, old_variables), strict=True):
            groups.append(jax.tree.unflatten(structure, [subtree(tree, path) for path in paths]))
        module = nnx.merge(self.graph, *groups)
        set_mode = module.train if training else module.eval
        set_mode(training=training, is_training=training)

        if self.call is not None:
            y = self.call(module, x, training)
        elif self.takes_rngs:
            next_key, call_key = jax.random.split(state["key"])
            rngs = nnx.Rngs(call_key)
            before = jax.tree.leaves(nnx.state(rngs))
            y = run(module, x, training, rngs=rngs)
            after = jax.tree.leaves(nnx.state(rngs))
            if any(a is not b for a, b in zip(after, before, strict=True)):  # the module has drawn a key
                state = {**state, "key": next_key}
        else:
            y = run(module, x, training)

        # NNX promotes half precision to the float32 of its statistics. Cast the output back in that case.
        input_dtypes = _floats((x, params))
        is_half = len(input_dtypes) == 1 and input_dtypes <= _HALF
        if is_half and _floats(old_variables) - input_dtypes:
            y = cast(y, input_dtypes.pop())

        # Variables that the call has added, as `sow` does, are dropped, so that the state keeps its structure.
        arrays = _by_attribute(nnx.state(module))
        new_variables = nest({path: arrays[path] for path in self.paths[1]})
        return y, {**state, "variables": keeping_dtypes(new_variables, old_variables)}
