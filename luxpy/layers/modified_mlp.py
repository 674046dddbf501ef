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
    """An MLP whose hidden layers are gates between two encodings of the input, made for physics-informed training.

    It maps `(..., widths[0])` to `(..., widths[-1])`, and takes `MLP`'s arguments, with all hidden widths equal. With
    `u = encoder_u(x)` and `v = encoder_v(x)`, each hidden layer's output `z` is passed on as `(1 - z) * u + z * v`
    (Wang, Teng and Perdikaris, 2021).

    Params: `encoder_u`, `encoder_v`, `layer_1`, `layer_2`, ..., each a Dense layer's. No state.

    Examples:
        >>> model = lux.ModifiedMLP((2, 32, 32, 1))
        >>> y, state = model(jnp.ones((5, 2)), *lux.setup(0, model))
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
                "List them as in ModifiedMLP((2, 32, 32, 1))."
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
        gap = call(second_encoder, x) - u
        for name in hidden:
            x = u + call(name, x) * gap
        return call(last, x), new_state

    def _lux_place(self, address: Path) -> Path:
        return address[1:]

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return layer_arguments(self.layers)
