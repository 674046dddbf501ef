"""Counting a model's parameters, and listing its layers."""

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
    """Return the number of trainable scalars in a model, a tree of params or a ParamVector. It makes no weights."""
    if isinstance(model_or_params, Layer):
        return count(layout(model_or_params, "params"))
    if model_or_params is None or callable(model_or_params):
        raise StructureError(f"expects a layer or its params, but got {describe(model_or_params)}. Pass one of them.")
    return count(model_or_params)


class _Table(str):
    """Text that a notebook or a prompt shows as `print` would."""

    __repr__ = str.__str__


@naming("summary")
def summary(model: Layer, x: Any = None) -> str:
    """Return a table of a model's layers with their paths and sizes. It makes no weights and computes nothing.

    Given an input, or a `jax.ShapeDtypeStruct` for one, the table has each layer's output shape too.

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
    params, state = layout(check_layer_given(model), "params"), layout(model, "state")
    outputs = {} if x is None else _output_shapes(model, x)
    rows = [["path", "layer", "output", "params", "state"]]
    for path, layer in walk(model):
        sizes = [f"{count(subtree(tree, path)):,}" for tree in (params, state)]
        rows.append([dotted(path), label(layer), outputs.get(path, ""), *sizes])
    columns = [(0, str.ljust), (1, str.ljust), *[(2, str.ljust)] * (x is not None), (3, str.rjust), (4, str.rjust)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    head, *body = ["  ".join(align(row[i], widths[i]) for i, align in columns) for row in rows]
    rule, total = "-" * len(head), f"{count(params):,} parameters, {count(state):,} numbers in the state"
    return _Table("\n".join([head, rule, *body, rule, total]))


def _output_shapes(model: Layer, x: Any) -> dict[Path, str]:
    shapes: dict[Path, str] = {}

    def record(frame: Frame, call: Call) -> tuple[Any, Tree]:
        result = call(frame.x, frame.params, frame.state)
        if isinstance(result, tuple):
            shapes[frame.path] = ", ".join(str(jnp.shape(leaf)) for leaf in jax.tree.leaves(result[0]))
        return result

    with intercepting(record):
        trees = layout(model, "params"), testmode(layout(model, "state"))
        jax.eval_shape(lambda *args: model(*args), as_host_tree(x), *trees)
    return shapes
