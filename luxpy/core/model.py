"""Setting a model up, and running it compiled."""

from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.backend import keys
from luxpy.backend.programs import jit_for_users_code
from luxpy.core.checks.settings import as_key
from luxpy.core.dtypes import check_dtype
from luxpy.core.errors import StructureError, naming
from luxpy.core.inputs import as_host_tree
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.trees import Tree, describe

_APPLY = naming("apply")


@naming("setup")
def setup(seed_or_key: Any, model: Layer, *, dtype: DTypeLike = jnp.float32) -> tuple[Tree, Tree]:
    """Return a model's initial params and state, as nested dicts, in train mode.

    Args:
        seed_or_key: An integer or a JAX random key. The same one gives the same weights.
        model: Any layer.
        dtype: The dtype of params, state and recurrent carries. float64 needs JAX's x64 mode.
    """
    params_key, state_key = keys.split(as_key(seed_or_key))
    model, dtype = check_layer_given(model), check_dtype(dtype)
    trees = model.init_params(params_key, dtype), model.init_state(state_key, dtype)
    for name, tree in zip(("init_params", "init_state"), trees, strict=True):
        if not isinstance(tree, dict):
            raise StructureError(f"expects a dict from `{name}`, but got {describe(tree)}. Return one, if only {{}}.")
    return trees


@jit_for_users_code
def _apply(model: Layer, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
    return model(x, params, state)


def apply(model: Layer, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
    """Return `model(x, params, state)`, compiled once for each model and shape. Equal models share the code."""
    with _APPLY:
        return _apply(check_layer_given(model), as_host_tree(x), params, state)
