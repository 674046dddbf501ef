"""A cell that keeps its carry in the state, for sequences that arrive one step at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.settings import check_size
from luxpy.core.edits import entries, restricted, with_entries
from luxpy.core.errors import ShapeError, StructureError, naming
from luxpy.core.layer import Layer
from luxpy.core.layout import layout
from luxpy.core.trees import Tree, describe, subtree
from luxpy.core.value import checked
from luxpy.core.wrapper import Wrapper
from luxpy.layers.cells import check_carry, check_step, first_carry, warn_if_carry_can_stall
from luxpy.layers.recurrent import check_cell

_STARTED = "carry_started"


class StatefulRecurrentCell(Wrapper):
    """Makes one time step a call, from `x (batch_size, features)` to the cell's output, with the carry in the state.

    The first call after `setup` or `reset_carry` starts from the cell's initial carry, trained or not. The shape of
    the carry is fixed at setup, so a cell of your own whose carry depends on the input's width needs `in_features`.

    Params: the cell's own. State: the cell's own, with `carry` and the boolean `carry_started`.

    Examples:
        >>> model = lux.StatefulRecurrentCell(lux.GRUCell(2, 8), batch_size=4)
        >>> params, state = lux.setup(0, model)
        >>> for x in jnp.ones((3, 4, 2)):
        ...     y, state = model(x, params, state)
        >>> y.shape
        (4, 8)
    """

    cell: Layer = checked(check_cell)
    batch_size: int = checked(check_size)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "carry" in layout(self.cell, "state"):
            raise StructureError("expects a cell whose state has no entry `carry`, but got one that has. Rename it.")

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        state = self.cell.init_state(key, dtype)

        def first() -> Tree:
            x = jnp.zeros((self.batch_size, _input_width(self.cell)), dtype)
            return first_carry(self.cell, x, self.cell.init_params(key, dtype), state)

        carry = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(first))
        return state | {"carry": carry, _STARTED: jnp.zeros((), bool)}

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = as_array(x)
        if x.ndim != 2 or len(x) != self.batch_size:
            fix = (
                f"The carry holds {self.batch_size} sequences: build the layer with `batch_size={len(x)}`."
                if x.ndim == 2
                else "Pass one time step a call, or use Recurrence for whole sequences."
            )
            raise ShapeError(f"expects shape ({self.batch_size}, features), but got {x.shape}. {fix}")
        cell_state = restricted(state, layout(self.cell, "state"))
        first = first_carry(self.cell, x, params, cell_state)
        kept = check_carry(state["carry"], first)
        warn_if_carry_can_stall(kept, "Keep the state in float32: `state = lux.f32(state)`.")
        carry = jax.tree.map(lambda kept, first: jnp.where(state[_STARTED], kept, first), kept, first)
        result, cell_state = self.cell((x, carry), params, cell_state)
        y, carry = check_step(result, kept)
        carry = jax.tree.map(lambda new, old: new.astype(old.dtype), carry, kept)
        return y, {**cell_state, "carry": carry, _STARTED: jnp.ones((), bool)}


def _input_width(cell: Layer) -> int:
    """Return the `in_features` of a cell or of its first child. Most carries do not depend on it, so 1 may serve."""
    first_child = next(iter(cell._lux_children.values()), None)
    return getattr(cell, "in_features", 1 if first_child is None else _input_width(first_child))


@naming("reset_carry")
def reset_carry(state: Tree) -> Tree:
    """Return `state` with every StatefulRecurrentCell at the start of a sequence again. It works under `jax.jit`."""
    cells = [path[:-1] for path in entries(state) if path[-1:] == (_STARTED,)] if isinstance(state, Mapping) else []
    if not cells:
        raise StructureError(
            f"expects the state of a model with a StatefulRecurrentCell, but got {describe(state)}, which holds no "
            "carry. Write `state = lux.reset_carry(state)`. A Recurrence needs no reset."
        )
    paths = [(*cell, name) for cell in cells for name in ("carry", _STARTED)]
    return with_entries(state, {path: jax.tree.map(jnp.zeros_like, subtree(state, path)) for path in paths})
