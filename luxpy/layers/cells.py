"""Recurrent cells: layers that make one time step, from `x` or `(x, carry)` to `(y, carry)`."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Protocol, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.activations import ActivationLike, resolve, tanh
from luxpy.core.checks.inputs import UNPACK_FIRST, as_array, as_tuple, with_features
from luxpy.core.checks.settings import check_flag, check_size
from luxpy.core.dtypes import is_half, without_halves
from luxpy.core.errors import ShapeError, StructureError, warn
from luxpy.core.layer import Initializer, Layer
from luxpy.core.trees import Tree, describe, structure_of
from luxpy.core.value import checked
from luxpy.core.vector import as_tree
from luxpy.core.wrapper import innermost, method_owner
from luxpy.kernels.recurrent import Carry, gated_step, gru, lstm, rnn_step, scan_cell
from luxpy.layers.weights import check_initializer, draw, uniform

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Cell(Protocol):
    """What makes a layer a recurrent cell. Its call maps `(x, carry)` to `(y, carry)`."""

    def initial_carry(self, x: Any, params: Tree) -> Tree:
        """Return the carry before the first step, for one step's input."""


def is_cell(layer: Layer) -> bool:
    """Tell whether a layer is a cell, or a wrapper that passes on a cell's `initial_carry`."""
    # From Python 3.12 on, `isinstance(layer, Cell)` would not see a method that comes through `__getattr__`.
    return callable(getattr(layer, "initial_carry", None))


class _Cell(Layer):
    """A built-in cell. With half precision it makes its step in float32, and rounds only the new carry."""

    in_features: int = checked(check_size)
    hidden_features: int = checked(check_size)
    _: KW_ONLY
    use_bias: bool = checked(check_flag, default=True)
    train_state: bool = checked(check_flag, default=False)
    init_weight: Initializer | None = checked(check_initializer, default=None)
    init_recurrent_weight: Initializer | None = checked(check_initializer, default=None)
    init_bias: Initializer | None = checked(check_initializer, default=None)

    _gates: ClassVar[int]

    def _carry_params(self) -> dict[str, bool]:
        """For each array of the carry, the name of its first value in params, and whether that is trained."""
        return {"hidden_state": self.train_state}

    def _step(self, x: jax.Array, carry: Carry, params: Tree) -> Carry:
        raise NotImplementedError

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        hidden, width = self.hidden_features, self._gates * self.hidden_features
        default = uniform(1 / math.sqrt(hidden))
        bias = (self.init_bias or default, (width,)) if self.use_bias else None
        return draw(
            key,
            dtype,
            weight_ih=(self.init_weight or default, (self.in_features, width)),
            weight_hh=(self.init_recurrent_weight or default, (hidden, width)),
            bias_ih=bias,
            bias_hh=bias,
        ) | {name: jnp.zeros(hidden, dtype) for name, trained in self._carry_params().items() if trained}

    def initial_carry(self, x: Any, params: Tree) -> Carry:
        """Return the carry before the first step, for one step's input `x (..., in_features)`."""
        x, params = as_array(x), as_tree(params)
        zeros = jnp.zeros((*x.shape[:-1], self.hidden_features), jnp.result_type(x, params["weight_hh"]))
        return tuple(zeros + params[name] if trained else zeros for name, trained in self._carry_params().items())

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[tuple[jax.Array, Carry], Tree]:
        x, carry = as_tuple(x, "x", "carry") if isinstance(x, tuple) else (x, None)
        x = with_features(x, self.in_features)
        first = self.initial_carry(x, params)
        carry = first if carry is None else check_carry(carry, first)
        dtype = jnp.result_type(x, *carry, *(params[name] for name in _WEIGHTS if name in params))
        carry = self._step(*without_halves((x, carry, params)))
        if is_half(dtype):
            carry = tuple(part.astype(dtype) for part in carry)
        return (carry[0], carry), state


def computes_in_float32(cell: Layer) -> bool:
    """Tell whether a cell is a built-in one or a subclass of one, alone or inside wrappers such as WeightNorm."""
    return isinstance(innermost(cell), _Cell)


def first_carry(cell: Layer, x: Any, params: Tree, state: Tree) -> Tree:
    """Return a cell's initial carry. Unlike `initial_carry` it has the state, where frozen weights are."""
    owner, params, _ = method_owner(cell, "initial_carry", params, state)
    return cast(Cell, owner).initial_carry(x, params)


def warn_if_carry_can_stall(carry: Tree, fix: str) -> None:
    """Warn of a carry that is rounded to half precision at every step."""
    if halves := [leaf.dtype for leaf in jax.tree.leaves(carry) if is_half(leaf.dtype)]:
        warn(
            f"A recurrent carry is rounded to {halves[0]} at every step. A change of less than "
            f"{float(jnp.finfo(halves[0]).eps) / 2:.2%} a step can be lost, so a slow memory stalls. {fix}"
        )


def check_carry(carry: Tree, like: Tree) -> Tree:
    """Require a carry with the structure and shapes of `like`."""
    structure = structure_of(like)
    try:
        given = structure.flatten_up_to(tuple(carry) if isinstance(carry, list) and isinstance(like, tuple) else carry)
    except (TypeError, ValueError):
        fix = (
            UNPACK_FIRST if isinstance(carry, dict) else "Pass a carry that the cell gave: (h,), or (h, c) for an LSTM."
        )
        raise StructureError(f"expects {describe(like)} as the carry, but got {describe(carry)}. {fix}") from None
    arrays = [as_array(entry) for entry in given]
    shapes, expected = [array.shape for array in arrays], [jnp.shape(leaf) for leaf in jax.tree.leaves(like)]
    if shapes != expected:
        raise ShapeError(
            f"expects a carry with shapes {expected}, but got {shapes}. Give it the input's batch size and the "
            "cell's hidden size."
        )
    return structure.unflatten(arrays)


def check_step(result: Any, like: Tree) -> tuple[Any, Tree]:
    """Require a cell's output to be `(y, carry)`, with a carry such as `like`."""
    if not (isinstance(result, tuple) and len(result) == 2):
        raise StructureError(
            f"expects its cell to give (y, carry), but got {describe(result)}. "
            "End the cell with `return (y, carry), state`."
        )
    return result[0], check_carry(result[1], like)


class RNNCell(_Cell):
    """The Elman cell, `h = activation(x @ weight_ih + bias_ih + h @ weight_hh + bias_hh)`.

    It maps `x (..., in_features)` or `(x, (h,))` to `(h, (h,))`, with `h (..., hidden_features)`.

    Params: `weight_ih (in, hidden)`, `weight_hh (hidden, hidden)`, `bias_ih` and `bias_hh (hidden,)`, uniform within
    `1 / sqrt(hidden)`. With `train_state`, also the first h, `hidden_state (hidden,)`, at first zeros. No state.
    """

    activation: ActivationLike = checked(resolve, default=tanh)

    _gates = 1

    def _step(self, x: jax.Array, carry: Carry, params: Tree) -> Carry:
        return rnn_step(self.activation, x, carry, params)


class _GatedCell(_Cell):
    """A cell whose whole sequences have a kernel of their own."""

    _lux_formula: ClassVar[Any]

    def _step(self, x: jax.Array, carry: Carry, params: Tree) -> Carry:
        return gated_step(self._lux_formula, x, carry, params)

    def lux_scan(self, x: jax.Array, mask: Any, carry: Tree, params: Tree, state: Tree, **options: Any) -> Any:
        if x.ndim != 3 or type(self)._step is not _GatedCell._step:
            return None
        return scan_cell(self._lux_formula, x, mask, carry, without_halves(as_tree(params)), **options)


class GRUCell(_GatedCell):
    """The gated recurrent unit, with its gates in the order r, z, n.

    It maps `x (..., in_features)` or `(x, (h,))` to `(h, (h,))`, with `h (..., hidden_features)`.

    Params: `weight_ih (in, 3 * hidden)`, `weight_hh (hidden, 3 * hidden)`, `bias_ih` and `bias_hh (3 * hidden,)`,
    uniform within `1 / sqrt(hidden)`. With `train_state`, also the first h, `hidden_state (hidden,)`. No state.
    """

    _gates = 3
    _lux_formula = staticmethod(gru)


class LSTMCell(_GatedCell):
    """The long short-term memory cell, with its gates in the order i, f, g, o.

    It maps `x (..., in_features)` or `(x, (h, c))` to `(h, (h, c))`, with `h` and `c (..., hidden_features)`.

    Params: `weight_ih (in, 4 * hidden)`, `weight_hh (hidden, 4 * hidden)`, `bias_ih` and `bias_hh (4 * hidden,)`,
    uniform within `1 / sqrt(hidden)`. With `train_state`, also the first h, `hidden_state (hidden,)`, and with
    `train_memory` the first c, `memory (hidden,)`. No state.
    """

    _: KW_ONLY
    train_memory: bool = checked(check_flag, default=False)

    _gates = 4
    _lux_formula = staticmethod(lstm)

    def _carry_params(self) -> dict[str, bool]:
        return {"hidden_state": self.train_state, "memory": self.train_memory}
