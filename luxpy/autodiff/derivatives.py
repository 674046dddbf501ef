"""Derivatives of a model's output with respect to its coordinates."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.autodiff.mixing import find_mixing
from luxpy.autodiff.taylor import Jet, Order, is_inexact, propagate
from luxpy.core.calls import Call, Frame, intercepting, subject
from luxpy.core.checks import check_size
from luxpy.core.dtypes import full_precision
from luxpy.core.errors import ArgumentError, DTypeError, RangeError, ShapeError, StructureError, naming
from luxpy.core.inputs import as_array, as_input
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.trees import Tree, describe, dotted, structure_of


@naming("derivatives")
def derivatives(
    model: Layer, x: Any, params: Tree, state: Tree, orders: Iterable[Sequence[int]]
) -> tuple[tuple[Any, ...], Tree]:
    """Return derivatives of a model's output at each point with respect to that point's coordinates.

    They are computed in forward mode and together, so each lower derivative is found once. Whatever does not depend
    on the coordinates, such as a DeepONet's branch, is not differentiated. Call it within a compiled function.

    A point's output must not depend on the other points. A model that works across them, as BatchNorm does in train
    mode, raises `StructureError`.

    Args:
        model: Any layer.
        x: The coordinates, `(..., dim)`, or a tuple of inputs that ends with them, such as a DeepONet's `(u, y)`.
        params: The model's params. The results can be differentiated with respect to them.
        state: The model's state.
        orders: A tuple of coordinate indices for each result: `()` is the output s itself, `(1,)` is ds/dy1 and
            `(0, 0)` is d²s/dy0².

    Returns:
        A tuple with one entry an order, each shaped as the model's output, and the state after one call.

    Examples:
        >>> model = lux.WrappedFunction(lambda y: y[..., 0] ** 3 * y[..., 1])
        >>> found, state = lux.derivatives(model, [[2.0, 5.0]], {}, {}, [(), (1,), (0, 0)])
        >>> [s.item() for s in found]
        [40.0, 8.0, 60.0]
    """
    model, (y, with_coordinates) = check_layer_given(model), _split(as_input(x))
    wanted = _check_orders(orders, y.shape)

    def trace() -> tuple[Any, Any]:
        return jax.make_jaxpr(lambda y, state: model(with_coordinates(y), params, state), return_shape=True)(y, state)

    function, shapes = trace()
    outputs, count = jax.tree.structure(shapes[0]), len(jax.tree.leaves(shapes[0]))
    if any(wanted) and find_mixing(function.jaxpr, y.ndim - 1, count):
        raise _blame(trace, count, y.shape)
    if y.ndim == 1 < len(y) and len(y) in function.out_avals[0].shape and not find_mixing(function.jaxpr, 1, count):
        raise ShapeError(
            f"expects coordinates of shape (..., dim), but got {y.shape}, whose entries the model treats as separate "
            "points. Pass `y[:, None]` for points on a line, or `y[None]` for one point."
        )

    seed: Jet = {(): y} | {(i,): jnp.zeros_like(y).at[..., i].set(1) for order in wanted for i in order}
    fixed: list[Jet] = [{(): leaf} for leaf in jax.tree.leaves(state)]
    with full_precision():
        jets = propagate(function, [seed, *fixed], wanted)
    found = (jax.tree.unflatten(outputs, [_entry(jet, order) for jet in jets[:count]]) for order in wanted)
    return tuple(found), structure_of(shapes[1]).unflatten(jet[()] for jet in jets[count:])


def _split(x: Any) -> tuple[jax.Array, Callable[[jax.Array], Any]]:
    """Return the coordinates, and a function that puts others in their place."""
    if isinstance(x, tuple) and x:
        y, inner = _split(x[-1])
        return y, lambda y: getattr(x, "_make", tuple)((*x[:-1], inner(y)))
    y = as_array(x, "an array of coordinates, alone or at the end of a tuple")
    if y.ndim == 0:
        raise ShapeError("expects coordinates of shape (..., dim), but got a scalar. Add that axis with `y[None]`.")
    if jnp.issubdtype(y.dtype, jnp.complexfloating):
        raise DTypeError(f"expects real coordinates, but got {y.dtype}. Make the two parts two coordinates.")
    # Python's float is weakly typed, so that whole numbers take the dtype of the params.
    return y if is_inexact(y) else y * 1.0, lambda y: y


def _check_orders(orders: Any, shape: tuple[int, ...]) -> list[Order]:
    def is_row(value: Any) -> bool:
        return isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim == 1)

    fix = "Write them as in [(), (1,), (0, 0)], which asks for s, ds/dy1 and d²s/dy0²."
    rows = list(orders) if isinstance(orders, Iterable) and not isinstance(orders, set | frozenset) else []
    if not rows:
        raise ArgumentError(f"expects a list of one or more orders, but got {describe(orders)}. {fix}")
    for row in rows:
        if not is_row(row):
            raise ArgumentError(f"expects each order to be a tuple of indices, but got {describe(row)}. {fix}")
    checked = [tuple(sorted(check_size("orders", index, least=0) for index in row)) for row in rows]
    for order in checked:
        if order and order[-1] >= shape[-1]:
            raise RangeError(
                f"expects indices below {shape[-1]} for coordinates of shape {shape}, but got the order {order}. "
                "Indices start at 0, and a repeated one gives a higher derivative: (0, 0) is the second."
            )
    return checked


def _entry(jet: Jet, order: Order) -> jax.Array:
    value = jnp.asarray(jet[()])
    if order and not is_inexact(value):
        raise DTypeError(f"expects a floating output, but got {value.dtype}. Leave that one out of the model's result.")
    return jnp.asarray(jet[order]) if order in jet else jnp.zeros_like(value)


def _blame(trace: Callable[[], Any], count: int, shape: tuple[int, ...]) -> StructureError:
    """Trace again, with a scope around each layer's call, to name the one that mixes points."""
    frames: list[Frame] = []

    def mark(frame: Frame, call: Call) -> tuple[Any, Tree]:
        frames.append(frame)
        with jax.named_scope(f"call#{len(frames) - 1}"):
            return call(frame.x, frame.params, frame.state)

    with intercepting(mark):
        mixing = find_mixing(trace()[0].jaxpr, len(shape) - 1, count)
    assert mixing is not None
    marks = [int(index) for index in re.findall(r"call#(\d+)", mixing.scopes)]
    frame = frames[max((index for index in marks if index < len(frames)), default=0)]
    error = StructureError(
        f"expects each point's output to depend on that point alone, but {subject(frame.layer, frame.path)} mixes "
        f"points: its `{mixing.operation}` works across a leading axis of the coordinates, of shape {shape}. "
        "Use layers that treat each point alone, such as LayerNorm, or BatchNorm under `lux.testmode(state)`. "
        "For the output at a fixed point, call the model on that point separately."
    )
    error.path = dotted(frame.path)
    return error
