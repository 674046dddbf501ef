"""Containers whose paths split and meet again."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.core.checks.inputs import as_array
from luxpy.core.errors import ShapeError, StructureError
from luxpy.core.layer import Layer
from luxpy.core.trees import Path, Tree
from luxpy.core.value import checked, show
from luxpy.layers.basic import Child, LayerLike, as_layer
from luxpy.layers.connections import Connected, Connection, check_connection, concatenate
from luxpy.layers.containers import call_each, deal, layer_arguments, name_layers


def _refuse_connection_first(layers: Sequence[Any], fix: str) -> None:
    """Refuse the order of `Parallel`'s arguments, in which a connection would pass for a layer."""
    if any(layer is known for layer in layers[:1] for known in (operator.add, operator.mul, concatenate)):
        name = show(layers[0])
        raise StructureError(
            f"expects a layer first, but got the connection {name}. {fix} If it is meant as a layer, write "
            f"WrappedFunction({name})."
        )


class BranchLayer(Connected):
    """Layers that each get the whole input, even if that is a tuple.

    Args:
        connection: Joins the outputs, as for `Parallel`. None gives them as a tuple.

    Params and state: as a Chain's. If the connection is a layer, those are under `layers` and its own under
    `connection`.

    Examples:
        >>> model = lux.BranchLayer(mean=lux.Dense(4, 2), scale=lux.Dense(4, 2, lux.softplus))
        >>> (mean, scale), state = model(jnp.ones((5, 4)), *lux.setup(0, model))
        >>> mean.shape
        (5, 2)
    """

    layers: Mapping[str, Layer]
    connection: Connection

    def __init__(self, /, *layers: LayerLike, connection: Connection = None, **named: LayerLike) -> None:
        _refuse_connection_first(layers, "Pass it as `connection=`.")
        check_connection(connection)
        self.layers = name_layers(layers, named, least=1)
        self.connection = connection

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        outputs, own_state = call_each(self.layers, [x] * len(self.layers), self._own(params), self._own(state))
        return self._connect(outputs, params, state, own_state)

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return layer_arguments(self.layers) + [("connection", self.connection)] * (self.connection is not None)


def _maximum(*outputs: Any) -> jax.Array:
    arrays = [as_array(output, "an array from each layer") for output in outputs]
    if len({array.shape for array in arrays}) != 1:
        raise ShapeError(
            f"expects outputs of one shape, but got {[array.shape for array in arrays]}. "
            "Give the layers the same output width."
        )
    return functools.reduce(jnp.maximum, arrays)


class Maxout(BranchLayer):
    """The elementwise maximum of layers that each get the whole input (Goodfellow et al., 2013).

    Their outputs must have one shape.

    Params and state: as a Chain's.
    """

    def __init__(self, /, *layers: LayerLike, **named: LayerLike) -> None:
        if "connection" in named:
            raise StructureError("expects layers only, but got a `connection`. Use BranchLayer to choose one.")
        super().__init__(*layers, connection=_maximum, **named)

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return layer_arguments(self.layers)


def _as_layer_before_connection(name: str, value: Any) -> Layer:
    _refuse_connection_first([value], "Swap the two arguments.")
    return as_layer(name=name, value=value)


class SkipConnection(Connected):
    """The layer `connection(layer(x), x)`. With `operator.add` it is a residual block (He et al., 2016).

    Args:
        layer: A layer or a bare function.
        connection: As for `Parallel`.

    Params and state: the layer's own. If the connection is a layer, those are under `layers` and its own under
    `connection`.

    Examples:
        >>> model = lux.SkipConnection(lux.Dense(4, 3), lux.concatenate)
        >>> model(jnp.ones((5, 4)), *lux.setup(0, model))[0].shape
        (5, 7)
    """

    layer: Child = checked(_as_layer_before_connection)
    connection: Connection = checked(check_connection)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        y, own_state = self.layer(x, self._own(params), self._own(state))
        return self._connect((y, x), params, state, own_state)

    def _own_place(self, address: Path) -> Path:
        return ()

    def lux_sample_axes(self, x: Any) -> list[Tree]:
        return self.layer.lux_sample_axes(x)[:1]  # the connection keeps samples apart, but maybe not points


class PairwiseFusion(Connected):
    """Layers in a row, with a further input joined in after each.

    N layers take a tuple of N + 1 inputs, or one input for all: `y = x[0]`, and then
    `y = connection(layer_i(y), x[i])` for i from 1 to N.

    Args:
        connection: As for `Parallel`. A layer is used N times, with the same params.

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
        y, *inputs = deal(x, len(self.layers) + 1)
        own_params, own_state = self._own(params), dict(self._own(state))
        for (name, layer), joined in zip(self.layers.items(), inputs, strict=True):
            y, own_state[name] = layer(y, own_params[name], own_state[name])
            y, state = self._connect((y, joined), params, state, own_state)
        return y, state

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, self.connection), *layer_arguments(self.layers)]
