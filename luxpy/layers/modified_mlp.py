"""The gated MLP of Wang, Teng and Perdikaris (2021)."""

from collections.abc import Mapping, Sequence
from typing import Any

from luxpy.activations import ActivationLike, tanh
from luxpy.core.checks.settings import check_shape
from luxpy.core.errors import ArgumentError
from luxpy.core.layer import Layer
from luxpy.core.padded import stepwise
from luxpy.core.trees import Path, Tree
from luxpy.layers.containers import MLP, layer_arguments
from luxpy.layers.linear import Dense


class ModifiedMLP(Layer):
    """The gated multilayer perceptron for physics-informed training (Wang, Teng and Perdikaris, 2021).

    Two dense layers encode the input as `u = encoder_u(x)` and `v = encoder_v(x)`. The output `z` of each hidden layer
    acts as a gate between the two encodings: the next layer gets `(1 - z) * u + z * v`.

    - Input: an array `(..., widths[0])`. A `Padded` is mapped at each time step.
    - Output: an array `(..., widths[-1])`.
    - Params: `encoder_u`, `encoder_v`, `layer_1`, `layer_2`, and so on, each with the params of a `Dense` layer.
    - State: an empty entry for each of those layers.

    Args:
        widths: The number of features of the input, of each hidden layer and of the output. There must be at least one
            hidden layer, and all hidden widths must be equal.
        activation: The activation of the encoders and the hidden layers, as a function or its name.
        final_activation: The activation of the last layer. `None` applies no activation.

    Examples:
        >>> model = lux.ModifiedMLP((2, 32, 32, 1))
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.ones((5, 2)), params, state)
        >>> y.shape
        (5, 1)
    """

    layers: Mapping[str, Layer]

    def __init__(
        self, widths: Sequence[int], activation: ActivationLike = tanh, *, final_activation: ActivationLike = None
    ) -> None:
        widths = check_shape("widths", widths)
        if len(set(widths[1:-1])) != 1:
            raise ArgumentError(
                f"expects one or more hidden widths, all equal, but got the widths {widths}. "
                "Pass the input, hidden and output widths, as in ModifiedMLP((2, 32, 32, 1))."
            )
        encoders = {name: Dense(widths[0], widths[1], activation) for name in ("encoder_u", "encoder_v")}
        self.layers = {**MLP(widths, activation, final_activation=final_activation).layers, **encoders}

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        new_state = {}

        def call(name: str, x: Any) -> Any:
            y, new_state[name] = self.layers[name](x, params[name], state[name])
            return y

        *hidden, last, first_encoder, second_encoder = self.layers
        u = call(first_encoder, x)
        v_minus_u = call(second_encoder, x) - u
        for name in hidden:
            x = u + call(name, x) * v_minus_u  # equal to (1 - z) * u + z * v, with one product fewer
        return call(last, x), new_state

    def _lux_place(self, address: Path) -> Path:
        return address[1:]

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return layer_arguments(self.layers)
