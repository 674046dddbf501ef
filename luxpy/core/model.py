"""`setup`, which initializes a model, and `apply`, which runs it compiled."""

from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.backend import keys
from luxpy.backend.programs import jit_for_users_code
from luxpy.core.calls import collects_outdated_states
from luxpy.core.checks.settings import as_key
from luxpy.core.dtypes import check_dtype
from luxpy.core.errors import StructureError, naming
from luxpy.core.inputs import as_host_tree
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.trees import Tree, describe

_APPLY = naming("apply")


@naming("setup")
def setup(seed_or_key: Any, model: Layer, *, dtype: DTypeLike = jnp.float32) -> tuple[Tree, Tree]:
    """Create the initial params and state of a model.

    Args:
        seed_or_key: An integer seed or a JAX random key. The same seed or key gives the same weights.
        model: Any layer.
        dtype: The floating dtype of the params and the state. float64 needs JAX's x64 mode.

    Returns:
        The pair `(params, state)` of nested dicts. `params` holds the trainable arrays. `state` holds everything else,
        such as running statistics and random keys, and is in train mode.

    Raises:
        DTypeError: If `dtype` is neither floating nor complex, or is float64 while x64 is off.

    Examples:
        >>> model = lux.Chain(lux.Dense(2, 3, lux.relu), head=lux.Dense(3, 1))
        >>> params, state = lux.setup(0, model)
        >>> jax.tree.map(jnp.shape, params)
        {'head': {'bias': (1,), 'weight': (3, 1)}, 'layer_1': {'bias': (3,), 'weight': (2, 3)}}
    """
    params_key, state_key = keys.split(as_key(seed_or_key))
    model = check_layer_given(model)
    dtype = check_dtype(dtype)
    trees = model.init_params(params_key, dtype), model.init_state(state_key, dtype)
    for name, tree in zip(("init_params", "init_state"), trees, strict=True):
        if not isinstance(tree, dict):
            raise StructureError(
                f"expects a dict from `{name}`, but got {describe(tree)}. "
                "Return a dict of arrays, or `{}` if the layer has nothing to store."
            )
    return trees


@jit_for_users_code
def _apply(model: Layer, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
    return model(x, params, state)


def apply(model: Layer, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
    """Compute `model(x, params, state)` with compiled code.

    The code is compiled once for each model, mode, and set of shapes and dtypes. Equal models share the compiled code.
    Unlike `predict`, `apply` keeps the mode of `state` and returns the new state.

    Args:
        model: Any layer.
        x: The model's input. NumPy arrays and lists of numbers are converted.
        params: The model's params, as nested dicts or a `ParamVector`.
        state: The model's state.

    Returns:
        The pair `(y, state)` of the model's output and its new state.

    Examples:
        >>> model = lux.Dense(3, 2)
        >>> params, state = lux.setup(0, model)
        >>> y, state = lux.apply(model, np.ones((5, 3)), params, state)
        >>> y.shape
        (5, 2)
    """
    with _APPLY:
        model, x = check_layer_given(model), as_host_tree(x)
        # An objective is compiled as a whole. A further `jax.jit` would only hide which parts of the state are new.
        return model(x, params, state) if collects_outdated_states() else _apply(model, x, params, state)
