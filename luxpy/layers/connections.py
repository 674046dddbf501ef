"""Connections: the functions or layers that join the outputs of several layers into one output."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from luxpy.autodiff.dependence.splitting import can_split
from luxpy.core.checks.inputs import as_array
from luxpy.core.errors import LuxError, ShapeError, StructureError, naming
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.padded import Padded, is_stepwise, with_mask, zero_padding
from luxpy.core.trees import Path, Tree, describe

Connection: TypeAlias = Layer | Callable[..., Any] | None

# These connections take two arguments, and are applied repeatedly to join any number of outputs.
_FOLDS = (operator.add, operator.mul, jnp.add, jnp.multiply)


@naming("concatenate")
def concatenate(*arrays: Any) -> Any:
    """Join arrays along their last axis.

    Use it as the `connection` of a container such as `Parallel`, or as a layer in a `Chain`.

    Args:
        *arrays: Arrays `(..., features)` with the same leading axes, as separate arguments or as one tuple. They
            may all be `Padded`, and the result then is too.

    Returns:
        An array `(..., total)`, where `total` is the sum of the arrays' numbers of features.

    Examples:
        >>> lux.concatenate(jnp.ones((5, 2)), jnp.ones((5, 3))).shape
        (5, 5)
    """
    if len(arrays) == 1 and isinstance(arrays[0], tuple):
        arrays = arrays[0]
    if _are_padded(arrays):
        return _on_real_steps(concatenate, arrays)
    parts = [as_array(part) for part in arrays]
    leading_shapes = {part.shape[:-1] for part in parts}
    if len(leading_shapes) != 1 or any(part.ndim == 0 for part in parts):
        raise ShapeError(
            f"expects shapes that differ in the last axis only, but got {[part.shape for part in parts]}. "
            "Pass arrays with the same leading axes."
        )
    return jnp.concatenate(parts, axis=-1)


def check_connection(value: Any, name: str = "connection") -> Connection:
    """Require None, a function or a layer."""
    if isinstance(value, type):
        check_layer_given(value, name)
    is_python_reduction = any(value is builtin for builtin in (sum, max, min))  # these do not work elementwise
    if is_python_reduction or not (value is None or callable(value)):
        raise StructureError(
            f"expects a function of arrays, a layer or None for `{name}`, but got {describe(value)}. "
            "Pass a function such as operator.add or lux.concatenate."
        )
    return value


class Connected(Layer):
    """The base of the containers whose `connection` joins the outputs of their children.

    If the connection is a layer, the params and the state have two entries: `layers` for the other children, and
    `connection`. Otherwise they hold the children's entries directly. The children other than the connection are called
    the container's "own" here.
    """

    def _connection(self) -> Connection:
        return self._lux_fields["connection"]

    def _own_place(self, address: Path) -> Path:
        """Return the path of a child's params and state, for a container whose connection is not a layer."""
        return address[1:]

    def _lux_place(self, address: Path) -> Path:
        if not isinstance(self._connection(), Layer):
            return self._own_place(address)
        if address == ("connection",):
            return address
        return ("layers", *self._own_place(address))

    def _own(self, tree: Tree) -> Tree:
        """Return the part of the params or the state that belongs to the children other than the connection."""
        return tree["layers"] if isinstance(self._connection(), Layer) else tree

    def _connect(self, outputs: Sequence[Any], params: Tree, state: Tree, own_state: Tree) -> tuple[Any, Tree]:
        """Join the outputs. Return the result and the container's new state, which includes `own_state`."""
        connection = self._connection()
        if connection is None:
            return tuple(outputs), own_state
        if isinstance(connection, Layer):
            y, connection_state = connection(tuple(outputs), params["connection"], state["connection"])
            return y, {"layers": own_state, "connection": connection_state}
        if _are_padded(outputs) and _treats_steps_alone(connection, outputs):
            return _on_real_steps(connection, outputs), own_state
        return _join(connection, outputs), own_state


def _are_padded(values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(value, Padded) for value in values)


def _on_real_steps(connection: Callable[..., Any], outputs: Sequence[Padded]) -> Padded:
    """Join `Padded` outputs by a function of arrays that treats each time step alone."""
    mask = functools.reduce(operator.and_, (output.mask for output in outputs))
    return with_mask(_join(connection, [zero_padding(output) for output in outputs]), mask)


def _treats_steps_alone(connection: Callable[..., Any], outputs: Sequence[Padded]) -> bool:
    """Tell whether a function is declared, or is proven by its trace, to keep the time steps of arrays apart.

    Any other function gets the `Padded` outputs themselves, so it cannot count their padding by accident.
    """
    if is_stepwise(connection) or any(connection is known for known in (*_FOLDS, concatenate)):
        return True
    if len({output.mask.shape for output in outputs}) > 1:
        return False

    def sample(values: jax.Array) -> jax.ShapeDtypeStruct:
        sizes = [size if isinstance(size, int) else 3 for size in values.shape]  # an export has symbolic sizes
        return jax.ShapeDtypeStruct(sizes, values.dtype)

    def with_time_first(arrays: list[jax.Array]) -> Any:
        joined = _join(connection, [array.swapaxes(0, 1) for array in arrays])
        return jax.tree.map(lambda array: array.swapaxes(0, 1), joined)

    arrays = [sample(output.values) for output in outputs]
    transposed = [array.update(shape=(array.shape[1], array.shape[0], *array.shape[2:])) for array in arrays]
    try:
        return can_split(functools.partial(_join, connection), arrays) and can_split(with_time_first, transposed)
    except (AttributeError, LuxError):  # it is written for a `Padded`, or the real call will report the error
        return False


def _join(connection: Callable[..., Any], outputs: Sequence[Any]) -> Any:
    """Apply a connection that is a function, and raise if it broadcasts the outputs by accident."""
    if any(connection is fold for fold in _FOLDS):
        arrays = [as_array(output, "an array from each layer") for output in outputs]
        _check_broadcast([array.shape for array in arrays])
        return functools.reduce(connection, arrays)
    try:
        joined = connection(*outputs)
    except (AttributeError, TypeError, ValueError) as error:
        if isinstance(error, LuxError):
            raise
        raise StructureError(
            f"expects its connection to take {len(outputs)} outputs as separate arguments "
            f"({', '.join(map(describe, outputs))}), but the connection raised: {error}. "
            "Pass a connection that accepts the outputs of the layers. A function that works across time steps gets "
            "`Padded` outputs as they are, and must read their `.values` and `.mask`."
        ) from error
    shapes = [getattr(output, "shape", ()) for output in outputs]
    ranks_differ = len({len(shape) for shape in shapes}) > 1
    if ranks_differ and getattr(joined, "shape", None) == _broadcast(shapes):
        _check_broadcast(shapes)
    return joined


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...] | bool:
    """Return the shape to which `shapes` broadcast, or False if they do not broadcast."""
    try:
        return jnp.broadcast_shapes(*shapes)
    except ValueError:
        return False


def _check_broadcast(shapes: list[tuple[int, ...]]) -> None:
    """Require that the shapes broadcast to one of themselves. `(N, 1)` and `(N,)` fail, since they give `(N, N)`."""
    if _broadcast(shapes) not in shapes:
        raise ShapeError(
            f"expects outputs of one shape for its connection, but got {shapes}. "
            "Use layers with the same number of output features, or join the outputs with lux.concatenate."
        )
