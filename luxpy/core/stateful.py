"""A layer bound to its params and state."""

from typing import Any

from jax.extend.core import get_opaque_trace_state

from luxpy.core.display import label
from luxpy.core.errors import StructureError, naming
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.trees import Tree, same_leaves


class Stateful:
    """A model bound to its params and state, so that it can be called as a plain function `y = net(x)`.

    Each call stores the new state in `net.state`. JAX transforms such as `jit` and `grad` cannot track this side
    effect. So a call that changes the state raises `StructureError` inside a transform that began after the `Stateful`
    was created. A call that does not change the state works inside any transform.

    Args:
        model: Any layer.
        params: The model's params.
        state: The model's initial state.

    Attributes:
        model: The layer.
        params: The params that each call uses.
        state: The state after the most recent call.

    Examples:
        >>> model = lux.Dense(2, 1)
        >>> net = lux.Stateful(model, *lux.setup(0, model))
        >>> jax.jacfwd(net)(jnp.ones(2)).shape
        (1, 2)
    """

    @naming("Stateful")
    def __init__(self, model: Layer, params: Tree, state: Tree) -> None:
        self.model = check_layer_given(model)
        self.params = params
        self.state = state
        self._trace = get_opaque_trace_state()

    def __call__(self, x: Any = None, *more: Any) -> Any:
        """Run the model, and store its new state.

        Args:
            x: The input. Omit it for a layer that takes no input, such as `Parameter`.
            *more: Further inputs. `net(a, b)` is the same as `net((a, b))`.

        Returns:
            The model's output.
        """
        y, state = self.model((x, *more) if more else x, self.params, self.state)
        if same_leaves(state, self.state):
            return y
        if get_opaque_trace_state() != self._trace:
            raise StructureError(
                f"{label(self.model)} changed its state inside an inner JAX transform (jit, grad, vmap, scan, ...), "
                "where the change would be lost. Call the layer as `layer(x, params, state)` and carry the state "
                "through the transform, or put the state in test mode."
            )
        self.state = state
        return y

    def __repr__(self) -> str:
        return f"Stateful({label(self.model)})"
