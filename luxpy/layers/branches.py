"""Containers that send their input along several paths and join the results."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.core.checks.inputs import as_array
from luxpy.core.errors import ShapeError, StructureError
from luxpy.core.layer import Layer
from luxpy.core.sample_axes import layout_only
from luxpy.core.trees import Path, Tree
from luxpy.core.value import checked, show
from luxpy.layers.basic import Child, LayerLike, as_layer
from luxpy.layers.connections import Connected, Connection, check_connection, concatenate
from luxpy.layers.containers import call_each, deal, layer_arguments, name_layers


def _refuse_connection_first(layers: Sequence[Any], fix: str) -> None:
    """Raise if the first layer is a well-known connection.

    `Parallel` takes its connection first. The same order here would silently wrap the connection as a layer.
    """
    if layers and any(layers[0] is known for known in (operator.add, operator.mul, concatenate)):
        name = show(layers[0])
        raise StructureError(
            f"expects a layer first, but got the connection {name}. {fix} To use this function as a layer, write "
            f"WrappedFunction({name})."
        )


class BranchLayer(Connected):
    """Applies several layers to the same input: `connection(layer_1(x), layer_2(x), ...)`.

    - Input: any value. Each layer gets the whole input, even if the input is a tuple.
    - Output: the tuple of the layers' outputs, or the result of `connection`.
    - Params: one entry per layer, as in a `Chain`. If `connection` is a layer, these entries are under `layers`, and
      the params of the connection are under `connection`.
    - State: arranged like the params.

    Args:
        *layers: Layers or plain functions, which get the names `layer_1`, `layer_2`, and so on.
        **named: More layers or functions, which are named by their keywords and come after `layers`.
        connection: A function or a layer that joins the outputs, as in `Parallel`. `None` returns them as a tuple.

    Examples:
        >>> model = lux.BranchLayer(mean=lux.Dense(4, 2), scale=lux.Dense(4, 2, lux.softplus))
        >>> params, state = lux.setup(0, model)
        >>> (mean, scale), state = model(jnp.ones((5, 4)), params, state)
        >>> mean.shape, scale.shape
        ((5, 2), (5, 2))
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
        arguments = layer_arguments(self.layers)
        if self.connection is not None:
            arguments.append(("connection", self.connection))
        return arguments


def _maximum(*outputs: Any) -> jax.Array:
    arrays = [as_array(output, "an array from each layer") for output in outputs]
    if len({array.shape for array in arrays}) != 1:
        raise ShapeError(
            f"expects outputs of one shape, but got {[array.shape for array in arrays]}. "
            "Use layers with the same number of output features."
        )
    return functools.reduce(jnp.maximum, arrays)


class Maxout(BranchLayer):
    """The elementwise maximum `max(layer_1(x), layer_2(x), ...)` (Goodfellow et al., 2013).

    - Input: any value. Each layer gets the whole input.
    - Output: an array with the shape of the layers' outputs, which must all have the same shape.
    - Params: one entry per layer, as in a `Chain`.
    - State: one entry per layer.

    Args:
        *layers: Layers or plain functions, which get the names `layer_1`, `layer_2`, and so on.
        **named: More layers or functions, which are named by their keywords and come after `layers`.

    Examples:
        >>> model = lux.Maxout(lambda x: 2 * x, lambda x: -x)
        >>> y, state = model(jnp.array([-1.0, 3.0]), *lux.setup(0, model))
        >>> y.tolist()
        [1.0, 6.0]
    """

    def __init__(self, /, *layers: LayerLike, **named: LayerLike) -> None:
        if "connection" in named:
            raise StructureError(
                "expects layers only, but got a `connection`. Use BranchLayer to choose the connection."
            )
        super().__init__(*layers, connection=_maximum, **named)

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return layer_arguments(self.layers)


def _as_layer_before_connection(name: str, value: Any) -> Layer:
    _refuse_connection_first([value], "Swap the two arguments.")
    return as_layer(name=name, value=value)


class SkipConnection(Connected):
    """The layer `connection(layer(x), x)`. With `operator.add` it is a residual block (He et al., 2016).

    - Input: whatever `layer` takes.
    - Output: the result of `connection`.
    - Params: the params of `layer`. If `connection` is a layer, they are under `layers`, and the params of the
      connection are under `connection`.
    - State: arranged like the params.

    Args:
        layer: A layer or a plain function.
        connection: A function or a layer that joins the output and the input, as in `Parallel`.

    Examples:
        >>> model = lux.SkipConnection(lux.Dense(4, 3), lux.concatenate)
        >>> y, state = model(jnp.ones((5, 4)), *lux.setup(0, model))
        >>> y.shape
        (5, 7)
    """

    layer: Child = checked(_as_layer_before_connection)
    connection: Connection = checked(check_connection)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        y, own_state = self.layer(x, self._own(params), self._own(state))
        return self._connect((y, x), params, state, own_state)

    def _own_place(self, address: Path) -> Path:
        return ()

    @layout_only
    def lux_sample_axes(self, x: Any) -> list[Tree]:
        # Only the batch axis is reported, because the connection may mix the entries along any further axis.
        return self.layer.lux_sample_axes(x)[:1]


class PairwiseFusion(Connected):
    """Applies layers in sequence, and joins a further input to the output of each layer.

    It starts from `y = x[0]`, and computes `y = connection(layer_i(y), x[i])` for `i` from 1 to the number of layers.

    - Input: a tuple with one more entry than there are layers. Any input that is not a tuple is used for every `x[i]`.
    - Output: the last `y`.
    - Params: one entry per layer, as in a `Chain`. If `connection` is a layer, these entries are under `layers`, and
      the params of the connection are under `connection`.
    - State: arranged like the params.

    Args:
        connection: A function or a layer that joins two values, as in `Parallel`. A layer is called after each step,
            always with the same params.
        *layers: Layers or plain functions, which get the names `layer_1`, `layer_2`, and so on.
        **named: More layers or functions, which are named by their keywords and come after `layers`.

    Examples:
        >>> model = lux.PairwiseFusion(jnp.add, jnp.square, jnp.negative)
        >>> x = (jnp.array([3.0]), jnp.array([1.0]), jnp.array([100.0]))
        >>> y, state = model(x, *lux.setup(0, model))
        >>> y.tolist()  # -(3**2 + 1) + 100
        [90.0]
    """

    connection: Connection
    layers: Mapping[str, Layer]

    def __init__(self, connection: Connection, *layers: LayerLike, **named: LayerLike) -> None:
        check_connection(connection)
        self.connection = connection
        self.layers = name_layers(layers, named, least=1)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        y, *further_inputs = deal(x, len(self.layers) + 1)
        own_params = self._own(params)
        own_state = dict(self._own(state))
        for (name, layer), further_input in zip(self.layers.items(), further_inputs, strict=True):
            y, own_state[name] = layer(y, own_params[name], own_state[name])
            y, state = self._connect((y, further_input), params, state, own_state)
        return y, state

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, self.connection), *layer_arguments(self.layers)]
