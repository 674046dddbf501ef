"""Derivatives of a model's output with respect to its coordinates."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.autodiff.mixing import Dependence, Fault
from luxpy.autodiff.pointwise import point_by_point
from luxpy.autodiff.taylor import Jet, Order, is_inexact, propagate
from luxpy.autodiff.trails import Status
from luxpy.backend.leaves import is_concrete
from luxpy.core.calls import Call, Frame, intercepting, subject
from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.settings import check_size
from luxpy.core.dtypes import full_precision
from luxpy.core.errors import ArgumentError, DTypeError, RangeError, ShapeError, StructureError, naming
from luxpy.core.inputs import as_input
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
    mode, raises `StructureError`. So does a `jax.custom_vjp` on the way from the coordinates to the output, since it
    has no forward mode. Where the check cannot see into an operation, each point gets a pass of its own, which is right
    but slower.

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

    def follow(program: Any, axes: int = y.ndim - 1) -> Dependence:
        return Dependence(program, axes, count, order=max(1, *map(len, wanted)))

    def differentiate(speed: Any) -> list[Jet]:
        """Move each point at its `speed`, 0 or 1, along each coordinate."""
        coordinates = sorted({i for order in wanted for i in order})
        seed: Jet = {(): y} | {(i,): jnp.zeros_like(y).at[..., i].set(speed) for i in coordinates}
        fixed: list[Jet] = [{(): leaf} for leaf in jax.tree.leaves(state)]
        with full_precision():
            return propagate(program, [seed, *fixed], wanted)

    program, shapes = trace()
    outputs, count = jax.tree.structure(shapes[0]), len(jax.tree.leaves(shapes[0]))
    dependence = follow(program) if any(wanted) else None
    if dependence and (fault := dependence.fault()):
        raise _blame(fault, lambda: follow(trace()[0]).fault(), y.shape)
    if y.ndim == 1 < len(y) and len(y) in program.out_avals[0].shape:
        _check_one_point(follow(program, 1))

    if dependence and math.prod(dependence.points) > 1 and (doubt := dependence.doubt()):
        jets, is_right = point_by_point(differentiate, dependence)
        if is_concrete(is_right) and not is_right:
            raise _blame(doubt, lambda: follow(trace()[0]).doubt(), y.shape)
    else:
        jets = differentiate(1)  # no point affects another, so all can move at once
    found = (jax.tree.unflatten(outputs, [_entry(jet, order) for jet in jets[:count]]) for order in wanted)
    return tuple(found), structure_of(shapes[1]).unflatten(jet[()] for jet in jets[count:])


def _check_one_point(as_points: Dependence) -> None:
    """Refuse a vector of coordinates whose entries the model treats alike and apart, as it would treat points."""
    if not (as_points.fault() or as_points.doubt() or as_points.picks_points()):
        raise ShapeError(
            f"expects coordinates of shape (..., dim), but got {as_points.points}, whose entries the model treats as "
            "separate points. Pass `y[:, None]` for points on a line, or `y[None]` for one point."
        )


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


def _blame(fault: Fault, find_again: Callable[[], Fault | None], shape: tuple[int, ...]) -> StructureError:
    """Trace again, with a scope around each layer's call, to name the one that is at fault."""
    frames: list[Frame] = []

    def mark(frame: Frame, call: Call) -> tuple[Any, Tree]:
        frames.append(frame)
        with jax.named_scope(f"call#{len(frames) - 1}"):
            return call(frame.x, frame.params, frame.state)

    with intercepting(mark):
        fault = find_again() or fault
    marks = [int(index) for index in re.findall(r"call#(\d+)", fault.scopes)]
    frame = frames[max((index for index in marks if index < len(frames)), default=0)]
    culprit = subject(frame.layer, frame.path)
    if fault.status == Status.REVERSE_ONLY:
        message = (
            f"expects a model that can be differentiated in forward mode, but {culprit} has a `jax.custom_vjp` on "
            "the way from the coordinates, which allows reverse mode only. Write its rule with `jax.custom_jvp`. "
            'For `NeuralODE` or `solve`, pass sensealg="forward".'
        )
    elif fault.status == Status.MUTABLE:
        message = (
            f"expects the coordinates to pass through plain arrays, but {culprit} writes them to a mutable one, "
            "where their derivatives cannot be followed. Use `array.at[index].set(value)` instead of a `jax.Ref`."
        )
    else:
        message = (
            f"expects each point's output to depend on that point alone, but {culprit} mixes points: its "
            f"`{fault.operation}` works across a leading axis of the coordinates, of shape {shape}. "
            "Use layers that treat each point alone, such as LayerNorm, or BatchNorm under `lux.testmode(state)`. "
            "For the output at a fixed point, call the model on that point separately."
        )
    error = StructureError(message)
    error.path = dotted(frame.path)
    return error
