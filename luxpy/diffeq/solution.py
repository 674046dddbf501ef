"""The result of a solve, and the reasons why a solve can end."""

import dataclasses
from typing import Any, Final

import jax
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.core.trees import Tree


class Ending:
    """The integer codes for why a solve ended. A code above `EVENT` is a failure."""

    END: Final = 0
    EVENT: Final = 1
    MAX_STEPS: Final = 2
    STEP_TOO_SHORT: Final = 3
    NOT_FINITE: Final = 4
    SOLVER: Final = 5
    BAD_TIMES: Final = 6
    CHATTERING: Final = 7


REASONS = {
    Ending.END: "end",
    Ending.EVENT: "event",
    Ending.MAX_STEPS: (
        "The solve needed more than `max_steps` steps. Pass a larger `max_steps` or larger tolerances, or pass "
        'solver="kvaerno5" if the problem is stiff.'
    ),
    Ending.STEP_TOO_SHORT: (
        "The step size fell to the rounding error of the time. The solution may blow up there, or the vector field may "
        "be NaN, or change too fast for the dtype of the time. Try float64, or let the fast change start at the time 0."
    ),
    Ending.NOT_FINITE: (
        "The state or the value of `event` is not finite. Check `u0`, `p` and `jump`. With fixed steps, try a smaller "
        "`dt`."
    ),
    Ending.SOLVER: "The solver could not complete a step. With an implicit solver, pass a smaller `dt`.",
    Ending.BAD_TIMES: "The times in `tspan`, `saveat` or `tstops` are not finite, out of order or outside the span.",
    Ending.CHATTERING: (
        "A switch in the vector field chatters: the solution crosses it back and forth without end, as with a "
        "thermostat or dry friction. Pass `dt` for fixed steps, or smooth the switch, for example with tanh."
    ),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The result of `solve`. It is a pytree, and its shapes are the same whether the solve succeeded or failed.

    Args:
        t: The saved times, of shape `(time,)`.
        u: The states at those times. They have the structure of `u0`, and each array has a first axis for time. The
            state is NaN at a time that the solve did not reach.
        success: A boolean scalar. It is true if the solve reached the end of its span or an event.
        steps: The number of steps that the solver tried, including rejected steps.

    Examples:
        A solve that is allowed too few steps fails without raising an error:

        >>> from luxpy.diffeq import solve
        >>> solution = solve(lambda u, p, t: -u, 1.0, (0, 10), solver="tsit5", max_steps=2)
        >>> bool(solution.success), solution.u.tolist()
        (False, [nan])
        >>> solution.reason.split(". ")[0]
        'The solve needed more than `max_steps` steps'
    """

    t: jax.Array
    u: Tree
    success: jax.Array
    steps: Any = None
    _ending: Any = dataclasses.field(default=None, repr=False)

    @property
    def reason(self) -> Any:
        """Why the solve ended: `"end"`, `"event"`, or a text that gives the cause of a failure and how to fix it.

        For a batch of solves, the reason is an array of strings. Inside `jax.jit` it is a placeholder, which becomes
        a string when the jitted function returns it.
        """
        return None if self._ending is None else _reason(self._ending)


jax.tree_util.register_dataclass(Solution)


@dataclasses.dataclass(frozen=True)
class _PendingReason:
    """The placeholder for a reason whose code is traced. Unflattening it with a concrete code gives the text."""

    ending: Any


def _reason(ending: Any) -> Any:
    """Return the text for each code in `ending`, or a placeholder if the codes are not known yet."""
    if not (isinstance(ending, jax.Array | np.ndarray) and is_concrete(ending)):
        return _PendingReason(ending)
    texts = np.array([REASONS[code] for code in range(len(REASONS))], object)
    return texts[np.asarray(ending)]


jax.tree_util.register_pytree_node(
    _PendingReason, lambda pending: ([pending.ending], None), lambda _, leaves: _reason(*leaves)
)
