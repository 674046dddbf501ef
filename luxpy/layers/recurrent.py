"""Layers that run a cell along the time axis."""

import functools
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.core.calls import is_watched
from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.settings import check_flag
from luxpy.core.display import label
from luxpy.core.dtypes import without_halves
from luxpy.core.errors import ShapeError, StructureError
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.padded import Padded, where, with_mask, zero_padding
from luxpy.core.trees import Path, Tree
from luxpy.core.value import checked
from luxpy.core.wrapper import Wrapper
from luxpy.kernels.scanning import scan_in_time
from luxpy.layers.cells import (
    check_carry,
    check_step,
    computes_in_float32,
    first_carry,
    is_cell,
    warn_if_carry_can_stall,
)
from luxpy.layers.connections import Connected, Connection, check_connection, concatenate
from luxpy.layers.dropout import VariationalHiddenDropout


def check_cell(value: Any, name: str = "cell") -> Any:
    """Require a layer that has `initial_carry`."""
    if not is_cell(check_layer_given(value, name)):
        raise StructureError(
            f"expects a recurrent cell for `{name}`, but got {label(value)}. Pass an RNNCell, GRUCell or LSTMCell, or "
            "a layer of your own that defines `initial_carry(x, params)` and maps (x, carry) to (y, carry)."
        )
    return value


class Recurrence(Wrapper):
    """Runs a cell over a batch of sequences, as one `lax.scan`.

    The input is `x (batch, time, features)` or a `Padded`, alone or as `(x, carry)`. Masked steps leave the carry as
    it is. The output is the cell's last one, `(batch, hidden)`; for a sequence of length 0, the initial h.

    With half precision, a built-in cell runs in float32 through the whole sequence, and the results are rounded once.

    Args:
        cell: A built-in cell, or a layer that defines `initial_carry(x, params)` and maps `(x, carry)` to
            `(y, carry)`.
        return_sequence: Give every step's output, `(batch, time, hidden)`, as a `Padded` if the input was one.
        return_carry: Give `(y, carry)`, with the carry after the last step.
        reverse: Read from the last step to the first. A returned sequence stays in the input's order.

    Params and state: the cell's own.

    Examples:
        >>> model = lux.Recurrence(lux.LSTMCell(2, 8))
        >>> y, state = model(jnp.ones((4, 50, 2)), *lux.setup(0, model))
        >>> y.shape
        (4, 8)
    """

    cell: Layer = checked(check_cell)
    _: KW_ONLY
    return_sequence: bool = checked(check_flag, default=False)
    return_carry: bool = checked(check_flag, default=False)
    reverse: bool = checked(check_flag, default=False)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        return self._scan(x, params, state)

    def _scan(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        """The call itself, which BidirectionalRNN makes under its own name and path."""
        x, given = x if isinstance(x, tuple) and len(x) == 2 else (x, None)
        values, mask = _sequences(x)
        carry = first_carry(self.cell, values[:, 0], params, state)
        if given is not None:
            carry = check_carry(given, carry)

        def advance(params: Tree, x: jax.Array, carry: Tree, state: Tree) -> tuple[Tree, Tree, Tree]:
            result, state = self.cell((x, carry), params, state)
            return *check_step(result, carry), state

        # A scan's carry cannot change dtype on the way, so it starts in the one that the cell promotes it to.
        y_like, carry_like, _ = jax.eval_shape(functools.partial(advance, params), values[:, 0], carry, state)
        carry = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, jnp.result_type(leaf, like)), carry, carry_like)
        last = None if self.return_sequence else _first_output(y_like, carry)
        dtypes = jax.tree.map(lambda leaf: leaf.dtype, (y_like, carry))

        # The carry and the gradient of the weights are sums over time, which stall in half precision.
        if is_widened := computes_in_float32(self.cell):
            values, last, carry = without_halves((values, last, carry))
            if not is_watched():  # a tool tells the two directions of one cell apart by the very dict of params
                params = without_halves(params)
        warn_if_carry_can_stall(carry, "Have the cell's `initial_carry` return float32.")

        options = {"reverse": self.reverse, "return_sequence": self.return_sequence}
        whole = None if is_watched() else self.cell.lux_scan(values, mask, carry, params, state, **options)
        if whole is not None:
            y, carry = whole
        else:
            step = functools.partial(advance, params)
            y, carry, state = self._scan_any_cell(step, values, mask, (last, carry, state))
        if is_widened:
            y, carry = jax.tree.map(lambda leaf, dtype: leaf.astype(dtype), (y, carry), dtypes)
        if self.return_sequence and mask is not None:
            y = jax.tree.map(lambda leaf: with_mask(leaf, mask), y)
        return ((y, carry) if self.return_carry else y), state

    def _scan_any_cell(self, advance: Any, values: jax.Array, mask: Any, first: Tree) -> tuple[Tree, Tree, Tree]:
        """Return the output, the carry and the state, from the last output, carry and state before any step."""

        def step(loop: tuple[Tree, Tree, Tree], inputs: tuple[jax.Array, Any]) -> tuple[Any, Tree]:
            (last, carry, state), (x, real) = loop, inputs
            y, new_carry, state = advance(x, carry, state)
            new = None if self.return_sequence else y, new_carry
            new = jax.tree.map(lambda leaf, old: leaf.astype(old.dtype), new, (last, carry))
            if real is not None:
                new = jax.tree.map(functools.partial(where, real), new, (last, carry))
            return (*new, state), y if self.return_sequence else None

        steps = jax.tree.map(_swap_batch_and_time, (values, mask))
        (last, carry, state), outputs = scan_in_time(step, first, steps, reverse=self.reverse)
        y = jax.tree.map(_swap_batch_and_time, outputs) if self.return_sequence else last
        return y, carry, VariationalHiddenDropout.renew(state)


def _swap_batch_and_time(array: jax.Array) -> jax.Array:
    return jnp.swapaxes(array, 0, 1)


def _sequences(x: Any) -> tuple[jax.Array, jax.Array | None]:
    """Return the values, with zeros for padding, and the mask if there is one."""
    values, mask = (zero_padding(x), x.mask) if isinstance(x, Padded) else (as_array(x, "x or (x, carry)"), None)
    expected = f"expects shape (batch, time, features), but got {values.shape}."
    if values.ndim < 3:
        raise ShapeError(
            f"{expected} Use `x[None]` for one sequence, or `x[..., None]` for one feature. "
            "A Recurrence before this one needs `return_sequence=True`."
        )
    if 0 in values.shape[:2]:
        raise ShapeError(f"{expected} Give it at least one {'time step' if values.shape[0] else 'sequence'}.")
    return values, mask


def _first_output(like: Tree, carry: Tree) -> Tree:
    """Return what stands for the output before any step: the carry's first array if it has that shape, else zeros."""

    def first(output: jax.ShapeDtypeStruct) -> jax.Array:
        fitting = [leaf for leaf in jax.tree.leaves(carry)[:1] if leaf.shape == output.shape]
        return fitting[0].astype(output.dtype) if fitting else jnp.zeros(output.shape, output.dtype)

    return jax.tree.map(first, like)


class BidirectionalRNN(Connected):
    """Reads each sequence forwards and backwards, and gives `connection(forward, backward)`.

    The input is `(batch, time, features)` or a `Padded`. The backward outputs are in the input's order. Without
    `return_sequence`, the two are each direction's last output, `(batch, hidden)`.

    Args:
        cell: The forward cell.
        backward_cell: The backward cell; by default one like `cell`, with weights of its own.
        connection: As for `Parallel`. None gives the pair.

    Params and state: `forward` and `backward`, each a cell's.
    """

    cell: Layer = checked(check_cell)
    backward_cell: Layer | None = checked(check_cell, default=None)
    _: KW_ONLY
    connection: Connection = checked(check_connection, default=concatenate)
    return_sequence: bool = checked(check_flag, default=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.backward_cell = self.cell if self.backward_cell is None else self.backward_cell

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = x if isinstance(x, Padded) else as_array(x)
        outputs, own_state = [], {}
        for name, cell in (("forward", self.cell), ("backward", self.backward_cell)):
            assert cell is not None
            scan = Recurrence(cell, return_sequence=self.return_sequence, reverse=name == "backward")
            y, own_state[name] = scan._scan(x, self._own(params)[name], self._own(state)[name])
            outputs.append(y)
        return self._connect(outputs, params, state, own_state)

    def _own_place(self, address: Path) -> Path:
        return ("forward",) if address == ("cell",) else ("backward",)
