"""Counting a model's parameters, and listing its layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.core.calls import Call, Frame, intercepting
from luxpy.core.display import label
from luxpy.core.errors import StructureError, naming
from luxpy.core.inputs import as_host_tree
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.layout import count, layout
from luxpy.core.modes import testmode
from luxpy.core.node import walk
from luxpy.core.trees import Path, Tree, describe, dotted, subtree


@naming("parameter_count")
def parameter_count(model_or_params: Layer | Tree) -> int:
    """Count the trainable scalars of a model. Frozen weights are not counted, and shared weights are counted once.

    Args:
        model_or_params: A layer, a pytree of params or a `ParamVector`. For a layer, no weights are allocated.

    Returns:
        The total number of entries in the params.

    Examples:
        >>> lux.parameter_count(lux.Dense(3, 2))  # a 3 x 2 weight and 2 biases
        8
    """
    if isinstance(model_or_params, Layer):
        return count(layout(model_or_params, "params"))
    if model_or_params is None or callable(model_or_params):
        raise StructureError(
            f"expects a layer or its params, but got {describe(model_or_params)}. "
            "Pass the model, or the params from lux.setup."
        )
    return count(model_or_params)


class _Table(str):
    """A string that a notebook or the Python prompt shows without quotes and escapes, as `print` does."""

    __repr__ = str.__str__


@naming("summary")
def summary(model: Layer, x: Any = None) -> str:
    """Return a table of a model's layers, with their paths and their numbers of parameters.

    Only shapes are computed: no weights are allocated, and the model is not run.

    Args:
        model: Any layer.
        x: An example input, or a `jax.ShapeDtypeStruct` in its place. If it is given, the table also shows the output
            shape of each layer in test mode.

    Returns:
        The table as a string. The counts of a container include those of its children.

    Examples:
        >>> lux.summary(lux.MLP((2, 16, 1)), jnp.ones((32, 2)))
        path     layer               output    params  state
        ----------------------------------------------------
                 MLP(...)            (32, 1)       65      0
        layer_1  Dense(2, 16, tanh)  (32, 16)      48      0
        layer_2  Dense(16, 1)        (32, 1)       17      0
        ----------------------------------------------------
        65 parameters, 0 numbers in the state
    """
    model = check_layer_given(model)
    params, state = layout(model, "params"), layout(model, "state")
    outputs = {} if x is None else _output_shapes(model, x)
    layers = list(walk(model))

    columns = [
        _column("path", [dotted(path) for path, _ in layers], str.ljust),
        _column("layer", [label(layer) for _, layer in layers], str.ljust),
    ]
    if x is not None:
        columns.append(_column("output", [outputs.get(path, "") for path, _ in layers], str.ljust))
    for title, tree in (("params", params), ("state", state)):
        columns.append(_column(title, [f"{count(subtree(tree, path)):,}" for path, _ in layers], str.rjust))

    header, *rows = ["  ".join(cells) for cells in zip(*columns, strict=True)]
    rule = "-" * len(header)
    total = f"{count(params):,} parameters, {count(state):,} numbers in the state"
    return _Table("\n".join([header, rule, *rows, rule, total]))


def _column(title: str, cells: list[str], align: Callable[[str, int], str]) -> list[str]:
    """Return the title and the cells of a column, padded to the same width."""
    cells = [title, *cells]
    width = max(map(len, cells))
    return [align(cell, width) for cell in cells]


def _output_shapes(model: Layer, x: Any) -> dict[Path, str]:
    """Trace the model in test mode, and return the output shapes of each layer as text."""
    shapes: dict[Path, str] = {}

    def record(frame: Frame, call: Call) -> tuple[Any, Tree]:
        result = call(frame.x, frame.params, frame.state)
        if isinstance(result, tuple):
            shapes[frame.path] = ", ".join(str(jnp.shape(leaf)) for leaf in jax.tree.leaves(result[0]))
        return result

    with intercepting(record):
        params = layout(model, "params")
        state = testmode(layout(model, "state"))
        # A new function each time keeps JAX from reusing an earlier trace, which would record nothing.
        jax.eval_shape(lambda *args: model(*args), as_host_tree(x), params, state)
    return shapes
