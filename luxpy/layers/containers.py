"""Layers in a row, and layers side by side."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

from luxpy.activations import ActivationLike, tanh
from luxpy.core.checks.inputs import UNPACK_FIRST, is_layer_result
from luxpy.core.checks.settings import check_shape
from luxpy.core.display import label
from luxpy.core.errors import ArgumentError, RangeError, StructureError, suggestion
from luxpy.core.layer import Layer
from luxpy.core.node import positional_name
from luxpy.core.trees import Path, Tree
from luxpy.layers.basic import LayerLike, as_layer
from luxpy.layers.cells import is_cell
from luxpy.layers.connections import Connected, Connection, check_connection
from luxpy.layers.linear import Dense


def name_layers(layers: Sequence[Any], named: Mapping[str, Any], *, least: int = 0) -> dict[str, Layer]:
    """Return a container's children under their names: `layer_1`, `layer_2`, ..., and then the keywords."""
    given = {positional_name(index): layer for index, layer in enumerate(layers)}
    for name in named:
        if name in given or "." in name:
            raise StructureError(
                f"expects names that are distinct and have no dot, but got {name!r}. Rename that layer."
            )
    if len(given) + len(named) < least:
        raise StructureError(f"expects {least} or more layers, but got {len(given) + len(named)}. Add some.")
    return {name: as_layer(layer, name) for name, layer in (given | dict(named)).items()}


def layer_arguments(layers: Mapping[str, Layer]) -> list[tuple[str | None, Any]]:
    """Return the arguments that `name_layers` would turn into these children."""
    by_position = [name == positional_name(index) for index, name in enumerate(layers)] + [False]
    first_named = by_position.index(False)
    return [(None if index < first_named else name, layer) for index, (name, layer) in enumerate(layers.items())]


def call_each(layers: Mapping[str, Layer], inputs: Sequence[Any], params: Tree, state: Tree) -> tuple[list[Any], Tree]:
    """Call each child on its own input, and return the outputs and the children's new state."""
    outputs, new_state = [], {}
    for (name, layer), x in zip(layers.items(), inputs, strict=True):
        y, new_state[name] = layer(x, params[name], state[name])
        outputs.append(y)
    return outputs, new_state


def deal(x: Any, count: int) -> tuple[Any, ...]:
    """Return `count` inputs: the entries of a tuple, or anything else that many times."""
    if isinstance(x, list):
        raise StructureError(
            "expects a tuple of inputs or one array, but got a list of arrays, which could mean either. "
            "Pass tuple(x) or jnp.stack(x)."
        )
    if not isinstance(x, tuple):
        return (x,) * count
    if len(x) != count or (is_layer_result(x) and not x[1]):  # a dict with entries may be meant as an input
        fix = UNPACK_FIRST if is_layer_result(x) else "Pass that many, or use BranchLayer to give each the whole tuple."
        raise StructureError(f"expects {count} inputs or one for all, but got a tuple of {len(x)}. {fix}")
    return x


class Chain(Layer):
    """Layers applied one after another. A bare function counts as a layer.

    It has `len`, iterates over its layers, and is indexed by position, name or slice. A slice is a Chain that keeps
    the names.

    Params and state: one entry a layer, `layer_1`, `layer_2`, ... for those given by position, and else its keyword.

    Examples:
        >>> lux.Chain(lux.Dense(2, 8), lux.relu, head=lux.Dense(8, 1))
        Chain(
            Dense(2, 8),  # 24 parameters
            WrappedFunction(relu),
            head=Dense(8, 1),  # 9 parameters
        )  # 33 parameters
    """

    layers: Mapping[str, Layer]

    def __init__(self, /, *layers: LayerLike, **named: LayerLike) -> None:
        self.layers = name_layers(layers, named)
        for name, layer in self.layers.items():
            if is_cell(layer):
                raise StructureError(
                    f"expects layers that map an input to an output, but {name} = {label(layer)} is a cell, which "
                    f"makes one time step and gives (y, carry). Wrap it: Recurrence({label(layer)})."
                )

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        new_state = {}
        for name, layer in self.layers.items():
            x, new_state[name] = layer(x, params[name], state[name])
        return x, new_state

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers.values())

    @overload
    def __getitem__(self, index: int | str) -> Layer: ...
    @overload
    def __getitem__(self, index: slice) -> "Chain": ...
    def __getitem__(self, index: int | str | slice) -> Layer:
        if isinstance(index, slice):
            return Chain(**dict(list(self.layers.items())[index]))
        try:
            return self.layers[index] if isinstance(index, str) else list(self)[index]
        except LookupError:
            raise RangeError(
                f"Chain expects a layer's name or an index from {-len(self)} to {len(self) - 1}, but got {index!r}."
                + (suggestion(index, self.layers) or " Indices start at 0.")
            ) from None

    def _lux_place(self, address: Path) -> Path:
        return address[1:] if address[0] == "layers" else address

    def lux_sample_axes(self, x: Any) -> list[Tree]:
        return (
            self[0].lux_sample_axes(x)[:1] if self.layers else [0]
        )  # later layers keep samples apart, but maybe not points

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return layer_arguments(self.layers)


class MLP(Chain):
    """A Chain of Dense layers through `widths`: `(..., widths[0])` to `(..., widths[-1])`.

    Every layer but the last has `activation`, and the last has `final_activation`.

    Params: `layer_1`, `layer_2`, ..., each a Dense layer's. The state has an empty entry for each.
    """

    def __init__(
        self, widths: Sequence[int], activation: ActivationLike = tanh, *, final_activation: ActivationLike = None
    ) -> None:
        widths = check_shape("widths", widths)
        if len(widths) < 2:
            raise ArgumentError(f"expects two or more widths, but got {widths}. List them all, as in MLP((2, 32, 1)).")
        activations = [activation] * (len(widths) - 2) + [final_activation]
        super().__init__(*map(Dense, widths, widths[1:], activations))


class Parallel(Connected):
    """Layers side by side, whose outputs `connection` joins.

    A tuple input is dealt out, one entry to a layer. Any other input goes to all of them.

    Args:
        connection: A function of the outputs as separate arguments, such as `lux.concatenate`; `operator.add` and
            `operator.mul` fold over any number. Or a layer, which gets them as a tuple. Or None, for the tuple itself.

    Params and state: as a Chain's. If the connection is a layer, those are under `layers` and its own under
    `connection`.
    """

    connection: Connection
    layers: Mapping[str, Layer]

    def __init__(self, connection: Connection, *layers: LayerLike, **named: LayerLike) -> None:
        check_connection(connection)
        self.connection = connection
        self.layers = name_layers(layers, named, least=1)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        outputs, own_state = call_each(self.layers, deal(x, len(self.layers)), self._own(params), self._own(state))
        return self._connect(outputs, params, state, own_state)

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, self.connection), *layer_arguments(self.layers)]
