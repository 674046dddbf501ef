"""How the outputs of several layers are joined into one."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from luxpy.core.checks.inputs import as_array
from luxpy.core.errors import LuxError, ShapeError, StructureError, naming
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.padded import Padded, with_mask, zero_padding
from luxpy.core.trees import Path, Tree, describe

Connection: TypeAlias = Layer | Callable[..., Any] | None

_FOLDS = (operator.add, operator.mul, jnp.add, jnp.multiply)


@naming("concatenate")
def concatenate(*arrays: Any) -> jax.Array:
    """Join arrays on their last axis. They come as separate arguments or, as in a Chain, as one tuple."""
    parts = [as_array(part) for part in (arrays[0] if len(arrays) == 1 and isinstance(arrays[0], tuple) else arrays)]
    if len({part.shape[:-1] for part in parts}) != 1 or any(part.ndim == 0 for part in parts):
        raise ShapeError(
            f"expects shapes that differ in the last axis only, but got {[part.shape for part in parts]}. "
            "Give them the same leading axes."
        )
    return jnp.concatenate(parts, axis=-1)


def check_connection(value: Any, name: str = "connection") -> Connection:
    """Require None, a function or a layer."""
    if isinstance(value, type):
        check_layer_given(value, name)
    if any(value is builtin for builtin in (sum, max, min)) or not (value is None or callable(value)):
        raise StructureError(
            f"expects a function of arrays, a layer or None for `{name}`, but got {describe(value)}. "
            "Pass one such as operator.add or lux.concatenate."
        )
    return value


class Connected(Layer):
    """A container whose `connection` joins outputs. If that is a layer, the trees are `layers` and `connection`."""

    def _connection(self) -> Connection:
        return self._lux_fields["connection"]

    def _own_place(self, address: Path) -> Path:
        """Return where a child has its trees when the connection has none."""
        return address[1:]

    def _lux_place(self, address: Path) -> Path:
        if not isinstance(self._connection(), Layer):
            return self._own_place(address)
        return address if address == ("connection",) else ("layers", *self._own_place(address))

    def _own(self, tree: Tree) -> Tree:
        """Return the part of params or state that is not the connection's."""
        return tree["layers"] if isinstance(self._connection(), Layer) else tree

    def _connect(self, outputs: Sequence[Any], params: Tree, state: Tree, own_state: Tree) -> tuple[Any, Tree]:
        """Return the joined outputs and the container's whole new state, of which `own_state` is the children's."""
        connection = self._connection()
        if connection is None:
            return tuple(outputs), own_state
        if isinstance(connection, Layer):
            y, connection_state = connection(tuple(outputs), params["connection"], state["connection"])
            return y, {"layers": own_state, "connection": connection_state}
        if all(isinstance(output, Padded) for output in outputs):
            mask = functools.reduce(operator.and_, (output.mask for output in outputs))
            return with_mask(_join(connection, [zero_padding(output) for output in outputs]), mask), own_state
        return _join(connection, outputs), own_state


def _join(connection: Callable[..., Any], outputs: Sequence[Any]) -> Any:
    if any(connection is fold for fold in _FOLDS):
        arrays = [as_array(output, "an array from each layer") for output in outputs]
        _check_broadcast([array.shape for array in arrays])
        return functools.reduce(connection, arrays)
    try:
        joined = connection(*outputs)
    except (TypeError, ValueError) as error:
        if isinstance(error, LuxError):
            raise
        raise StructureError(
            f"expects its connection to take {len(outputs)} outputs as separate arguments "
            f"({', '.join(map(describe, outputs))}), but it raised: {error}. Match it to what the layers give."
        ) from error
    shapes = [getattr(output, "shape", ()) for output in outputs]
    if len(set(map(len, shapes))) > 1 and getattr(joined, "shape", None) == _broadcast(shapes):
        _check_broadcast(shapes)
    return joined


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...] | bool:
    try:
        return jnp.broadcast_shapes(*shapes)
    except ValueError:
        return False


def _check_broadcast(shapes: list[tuple[int, ...]]) -> None:
    """Refuse shapes that do not broadcast, or only to something larger than each, as (N, 1) and (N,) do."""
    if _broadcast(shapes) not in shapes:
        raise ShapeError(
            f"expects outputs of one shape for its connection, but got {shapes}. "
            "Give the layers the same output width, or join them with lux.concatenate."
        )
