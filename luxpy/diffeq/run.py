"""What the solver's loop takes and gives: a problem for one real vector, and the run that solves it."""

from typing import Any, NamedTuple

import jax

from luxpy.diffeq.checkpoints import Log
from luxpy.diffeq.control import Control, Limits
from luxpy.diffeq.traced import TracedField


class Problem(NamedTuple):
    """An initial value problem, in a time that increases. Only `system` and `y0` are differentiated.

    Attributes:
        system: A `System` or its sensitivity equations.
        y0: The state at `start`.
        start: The time at which the solve starts.
        end: The time at which it ends, unless an event or a failure comes first.
        ts: The saved times, or None.
        limits: The limits on the step size.
        event: The user's function that ends the solve where it changes sign, or None.
    """

    system: Any
    y0: jax.Array
    start: jax.Array
    end: jax.Array
    ts: jax.Array | None
    limits: Limits
    event: TracedField | None


class States(NamedTuple):
    """The last state, and the rows before its time. The later rows are zero."""

    last: jax.Array
    rows: jax.Array | None


class Report(NamedTuple):
    """The results of a solve that have no derivatives.

    Attributes:
        t: The time at which the solve ended.
        ending: Why it ended.
        steps: The number of steps that were tried.
        passed: The number of stops that were passed.
        near: The state just before an event that was found within a step. None without an event function.
        is_by_jump: Whether the last jump changed the sign of the event function.
    """

    t: jax.Array
    ending: jax.Array
    steps: jax.Array
    passed: jax.Array
    near: jax.Array | None
    is_by_jump: jax.Array


class Run(NamedTuple):
    """A solved problem, with what another pass or the backward pass needs.

    Attributes:
        mode: The last mode.
        control: The last state of error control.
        atol: An absolute tolerance with which an implicit solver can repeat any step.
        is_stiff: Whether "auto" switched to the implicit solver.
    """

    states: States
    report: Report
    mode: jax.Array
    control: Control
    atol: jax.Array
    log: Log | None
    is_stiff: jax.Array
