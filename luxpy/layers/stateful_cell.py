"""A cell that keeps its carry in the state, for sequences that arrive one step at a time."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.settings import check_size
from luxpy.core.dtypes import cast, is_half, widest_float, without_halves
from luxpy.core.edits import entries, restricted, with_entries
from luxpy.core.errors import DTypeError, ShapeError, StructureError, naming
from luxpy.core.layer import Layer
from luxpy.core.layout import layout
from luxpy.core.trees import Tree, describe, subtree
from luxpy.core.value import checked
from luxpy.core.wrapper import Wrapper
from luxpy.layers.cells import check_carry, check_step, first_carry
from luxpy.layers.recurrent import check_cell

_STARTED = "carry_started"  # the entry of the state that is false until the first step of a sequence


class StatefulRecurrentCell(Wrapper):
    """Runs a recurrent cell for one time step per call, and keeps the carry in the state.

    Use it for sequences that arrive one step at a time. The first call after `setup` or `reset_carry` starts from the
    cell's initial carry, which may be a trained parameter.

    - Input: an array `(batch_size, features)`, which is one time step.
    - Output: the cell's output, `(batch_size, hidden)` for a built-in cell.
    - Params: the params of the cell.
    - State: the state of the cell, with the further entries `carry`, in at least float32, and
      `carry_started` (a boolean).

    Args:
        cell: A built-in cell or a cell of your own, as for `Recurrence`. `setup` fixes the shape of the carry. So if
            your carry depends on the number of input features, the cell needs an attribute `in_features`.
        batch_size: The number of sequences that are processed together.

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
            raise StructureError(
                "expects a cell whose state has no entry `carry`, but this cell's state has such an entry. "
                "Rename that entry."
            )

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        state = self.cell.init_state(key, dtype)

        def initial_carry() -> Tree:
            x = jnp.zeros((self.batch_size, _input_width(self.cell)), dtype)
            return first_carry(self.cell, x, self.cell.init_params(key, dtype), state)

        like = jax.eval_shape(lambda: without_halves(initial_carry()))
        carry = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)
        return state | {"carry": carry, _STARTED: jnp.zeros((), bool)}

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = as_array(x)
        if x.ndim != 2 or len(x) != self.batch_size:
            if x.ndim == 2:
                fix = f"The carry holds {self.batch_size} sequences: build the layer with `batch_size={len(x)}`."
            else:
                fix = "Pass one time step per call, or use Recurrence for whole sequences."
            raise ShapeError(f"expects shape ({self.batch_size}, features), but got {x.shape}. {fix}")
        cell_state = restricted(state, layout(self.cell, "state"))
        initial = first_carry(self.cell, x, params, cell_state)
        stored = check_carry(state["carry"], initial)
        if any(is_half(leaf.dtype) for leaf in jax.tree.leaves(stored)):
            raise DTypeError(
                "expects a carry of at least float32, but got half precision, which would lose small changes at every "
                "step. Keep the state in float32 with `state = lux.f32(state)`."
            )
        # The initial carry may depend on the params, so it is chosen here and not in `setup` or `reset_carry`.
        carry = jax.tree.map(functools.partial(jnp.where, state[_STARTED]), stored, initial)
        result, cell_state = self.cell((x, carry), params, cell_state)
        y, carry = check_step(result, stored)
        carry = jax.tree.map(lambda new, old: new.astype(old.dtype), carry, stored)
        dtype = widest_float((x, params, initial))
        if is_half(dtype):  # the wide carry does not decide the dtype of the output
            y = cast(y, dtype)
        return y, {**cell_state, "carry": carry, _STARTED: jnp.ones((), bool)}


def _input_width(cell: Layer) -> int:
    """Return the `in_features` of a cell, or else of its first child.

    The fallback is 1, which is enough for most cells because their carry does not depend on the input's width.
    """
    first_child = next(iter(cell._lux_children.values()), None)
    return getattr(cell, "in_features", 1 if first_child is None else _input_width(first_child))


@naming("reset_carry")
def reset_carry(state: Tree) -> Tree:
    """Reset every `StatefulRecurrentCell` in a state, so that its next call starts a new sequence.

    It also works under `jax.jit`.

    Args:
        state: The state of a model that contains at least one `StatefulRecurrentCell`.

    Returns:
        A state with the same structure, in which only the carries and their `carry_started` flags have changed.

    Examples:
        >>> model = lux.StatefulRecurrentCell(lux.GRUCell(2, 8), batch_size=4)
        >>> params, state = lux.setup(0, model)
        >>> x = jnp.ones((4, 2))
        >>> first, state = model(x, params, state)
        >>> again, state = model(x, params, lux.reset_carry(state))
        >>> np.array_equal(first, again)
        True
    """
    all_paths = list(entries(state)) if isinstance(state, Mapping) else []
    cells = [path[:-1] for path in all_paths if path[-1:] == (_STARTED,)]
    if not cells:
        raise StructureError(
            f"expects the state of a model with a StatefulRecurrentCell, but got {describe(state)}, which holds no "
            "carry. Write `state = lux.reset_carry(state)`. A Recurrence needs no reset."
        )
    paths = [(*cell, name) for cell in cells for name in ("carry", _STARTED)]
    return with_entries(state, {path: jax.tree.map(jnp.zeros_like, subtree(state, path)) for path in paths})
