"""What a solve gives, and why it ended."""

import dataclasses
from typing import Any, Final, NamedTuple

import jax
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.core.trees import Tree


class Ending:
    """The codes for why a solve ended. Those above `EVENT` are failures."""

    END: Final = 0
    EVENT: Final = 1
    MAX_STEPS: Final = 2
    STEP_TOO_SHORT: Final = 3
    NOT_FINITE: Final = 4
    SOLVER: Final = 5
    BAD_TIMES: Final = 6


REASONS = {
    Ending.END: "end",
    Ending.EVENT: "event",
    Ending.MAX_STEPS: (
        'The solve used up `max_steps`. Raise it, loosen the tolerances, or pass solver="kvaerno5" if it is stiff.'
    ),
    Ending.STEP_TOO_SHORT: (
        "The step size fell to the rounding error of the time. The solution may blow up there, or the field may be "
        "NaN. If the field is discontinuous, pass that time in `tstops`."
    ),
    Ending.NOT_FINITE: "The state or the event's function is not finite. Check `u0`, `p`, `jump`, and any `dt`.",
    Ending.SOLVER: "The solver could not make a step. With an implicit solver, pass a smaller `dt`.",
    Ending.BAD_TIMES: "The times in `tspan`, `saveat` or `tstops` are not finite, out of order or outside the span.",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """What `solve` gives: a pytree, whose shapes are the same whether or not the solve succeeded.

    Attributes:
        t: The saved times, `(time,)`.
        u: The states at those times: `u0`'s structure, with a time axis first. NaN at times that were not reached.
        success: A boolean scalar, true if the solve reached the end of its span or an event.
        steps: The number of steps that were tried, rejected ones included.
    """

    t: jax.Array
    u: Tree
    success: jax.Array
    steps: Any = None
    _ending: Any = dataclasses.field(default=None, repr=False)

    @property
    def reason(self) -> Any:
        """Why the solve ended: `"end"`, `"event"`, or after a failure a sentence with the cause and the fix.

        For a batch of solves it is an array of strings. Under `jax.jit` it becomes text when it is returned.
        """
        return None if self._ending is None else _reason(self._ending)


class _Outcome(NamedTuple):
    """How a solve ended, as one node. So `Solution(None, 0, 0)` fits a whole solution as the `out_axes` of a vmap."""

    success: Any
    steps: Any
    ending: Any


def _flatten(solution: Solution) -> tuple[list[tuple[Any, Any]], None]:
    outcome: Any = solution.success
    if solution.steps is not None or solution._ending is not None:
        outcome = _Outcome(solution.success, solution.steps, solution._ending)
    parts = {"t": solution.t, "u": solution.u, "success": outcome}
    return [(jax.tree_util.GetAttrKey(name), part) for name, part in parts.items()], None


def _unflatten(_: None, parts: Any) -> Solution:
    t, u, outcome = parts
    return Solution(t, u, *outcome) if isinstance(outcome, _Outcome) else Solution(t, u, outcome)


jax.tree_util.register_pytree_with_keys(Solution, _flatten, _unflatten)


@dataclasses.dataclass(frozen=True)
class _PendingReason:
    """A reason that is not known yet, because its code is traced."""

    ending: Any


def _reason(ending: Any) -> Any:
    if not (isinstance(ending, jax.Array | np.ndarray) and is_concrete(ending)):
        return _PendingReason(ending)
    texts = np.array([REASONS[code] for code in range(len(REASONS))], object)
    return texts[np.asarray(ending)]


jax.tree_util.register_pytree_node(_PendingReason, lambda r: ([r.ending], None), lambda _, leaves: _reason(*leaves))
