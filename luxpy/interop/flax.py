"""`FlaxLayer` and `to_flax`. The work is in `from_linen`, `from_nnx` and `to_linen`, which import Flax."""

import sys
from typing import Any

import jax
from jax.typing import DTypeLike

from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.trees import check_trees
from luxpy.core.errors import ArgumentError, StructureError, naming, needs_extra
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.padded import Padded
from luxpy.core.trees import Tree, describe
from luxpy.core.vector import as_tree
from luxpy.interop.bridge import Call, Snapshot


class FlaxLayer(Layer):
    """A Flax module, linen or NNX, as a layer. It maps `x` to `module(x)`.

    A linen module is initialised by `setup`. An NNX module already has weights: `setup` gives those that it had when
    it was wrapped, whatever the seed, and the module itself never changes. Random keys come from the seed.

    The mode reaches the module through each argument of its `__call__`, and each linen field, that is named `train`,
    `training`, `is_training`, `update_stats`, `deterministic` or `use_running_average`, and through NNX's `train()`
    and `eval()`. A tuple is unpacked if `__call__` needs several inputs.

    Args:
        module: A `flax.linen.Module` or a `flax.nnx.Module`.
        example_input: What a linen module is initialised on. NNX needs none.
        call: `call(module, x, training) -> y`, for a module that is to be run in another way.

    Params: linen's `params` collection, or NNX's `Param`s by attribute. State: `mode`; linen's other collections, such
    as `batch_stats`, or NNX's other variables under `variables`; and `key`, if the module is handed random keys.

    Examples:
        >>> import flax.linen as nn
        >>> from luxpy.interop import FlaxLayer
        >>> model = lux.Chain(FlaxLayer(nn.Dense(4), jnp.ones((1, 3))), lux.Dense(4, 1))
        >>> params, state = lux.setup(0, model)
        >>> params["layer_1"]["kernel"].shape
        (3, 4)
    """

    _bridge: Any

    def __init__(self, module: Any, example_input: Any = None, *, call: Call | None = None) -> None:
        with needs_extra("flax", "FlaxLayer"):
            from luxpy.interop import from_linen
        if call is not None and not callable(call):
            raise ArgumentError(
                f"expects a function for `call`, but got {describe(call)}. Write `lambda module, x, training: ...`."
            )
        if isinstance(module, from_linen.Module):
            self._bridge = from_linen.Linen(module, example_input, call)
        elif "flax.nnx" in sys.modules and isinstance(module, sys.modules["flax.nnx"].Module):
            # NNX is imported only for a user who already has it, since it fails on some JAX where linen works.
            from luxpy.interop import from_nnx

            self._bridge = from_nnx.NNX(module, call)
        else:
            fix = "Call it to make one." if isinstance(module, type) else "Layers and functions need no wrapping."
            raise StructureError(f"expects a linen or NNX module, but got {describe(module)}. {fix}")

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return self._bridge.init_params(key, dtype)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return self._bridge.init_state(key, dtype)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        if isinstance(x, Padded) and self._bridge.call is None:
            as_array(x)  # refuses it
        return self._bridge.apply(x, params, state)

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, self._bridge.kind)]


@naming("to_flax")
def to_flax(model: Layer, params: Tree = None, state: Tree = None) -> Any:
    """Return a model as a linen module, which is called as `module(x, train=False)`.

    Its `params` collection is the model's params. The arrays of the state are in `batch_stats`, and random layers
    draw from the `dropout` stream. For NNX, wrap the result in `nnx.bridge.ToNNX`.

    Args:
        model: Any layer.
        params: With `state`, what the module's `init` is to give in place of new weights.
        state: The state that goes with `params`.

    Examples:
        >>> from luxpy.interop import to_flax
        >>> module = to_flax(lux.Dense(3, 2))
        >>> variables = module.init(jax.random.key(0), jnp.ones((5, 3)))
        >>> module.apply(variables, jnp.ones((5, 3))).shape
        (5, 2)
    """
    with needs_extra("flax", "to_flax"):
        from luxpy.interop.to_linen import LuxModule
    model = check_layer_given(model)
    if params is None and state is None:
        return LuxModule(model)
    check_trees(model, params, state)
    return LuxModule(model, Snapshot((as_tree(params), state)))
