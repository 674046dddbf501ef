"""The call to Diffrax that solves one piece, which is the part of the span between two stops."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from luxpy.core.trees import Tree
from luxpy.diffeq.accuracy import Gauge, relative_tolerance, until_accurate
from luxpy.diffeq.control import Controller, Limits
from luxpy.diffeq.derivatives import constant, if_any
from luxpy.diffeq.fields import with_forward_mode
from luxpy.diffeq.method import Method
from luxpy.diffeq.solution import Ending
from luxpy.diffeq.steppers import TERM, UntilStiff, is_implicit, stepper
from luxpy.diffeq.trail import Trail


class Piece(NamedTuple):
    """An initial value problem without stops, in a time that increases. Only `field` and `y0` are differentiated.

    Attributes:
        field: The right-hand side, a function of `(y, t)`.
        y0: The state at `start`.
        start: The time at which the piece starts.
        end: The time at which the piece ends, unless an event or a failure comes first.
        ts: The saved times of the whole solve, or None. The piece saves those with `start < t <= end`.
        limits: The limits on the step size.
        event: The function of `(y, t)` that ends the solve where it changes sign, or None.
        sign: The sign of the event function at `start`.
        budget: The number of steps that are left of `max_steps`.
    """

    field: Any
    y0: jax.Array
    start: jax.Array
    end: jax.Array
    ts: jax.Array | None
    limits: Limits
    event: Any
    sign: jax.Array
    budget: jax.Array


class States(NamedTuple):
    """The last state of a piece, and one row for each saved time. The rows outside the piece are zero."""

    last: jax.Array
    rows: jax.Array | None


class Report(NamedTuple):
    """The results of a piece that have no derivatives.

    Attributes:
        t: The time at which the piece ended.
        ending: Why the piece ended.
        steps: The number of steps that were tried.
        counted: How many of those steps count towards `max_steps`.
        near: The state at the start of the last step, which is just before any event. None without an event function.
    """

    t: jax.Array
    ending: jax.Array
    steps: jax.Array
    counted: jax.Array
    near: jax.Array | None


class Run(NamedTuple):
    """A solved piece. `is_stiff` says whether "auto" switched to the implicit solver."""

    states: States
    report: Report
    gauge: Gauge | None
    trail: Trail | None
    is_stiff: jax.Array


def advance(piece: Piece, method: Method, **options: Any) -> Run:
    """Solve a piece. The options are those of `march`.

    With "auto", the piece is solved again from its start by the implicit solver if the explicit solver fails or
    detects stiffness.
    """
    explicit = march(piece, method, **options)
    if method.solver != "auto":
        return explicit

    def implicit() -> Run:
        run = march(piece, method.replace(solver="kvaerno5"), **options)
        # If the implicit solver fails earlier than the explicit solver ended, the explicit result is kept. Under vmap
        # that also protects a member that needed no second attempt. A run that stopped for stiffness is never kept.
        is_worse = (run.report.ending > Ending.EVENT) & (run.report.t < explicit.report.t)
        is_worse &= explicit.report.ending != Ending.SOLVER
        run = jax.tree.map(lambda old, new: jnp.where(is_worse, old, new), explicit, run)
        return run._replace(is_stiff=jnp.bool_(True))

    return if_any(explicit.report.ending > Ending.EVENT, implicit, explicit)


def advance_accurately(piece: Piece, method: Method, *, records: bool = False) -> tuple[Run, jax.Array]:
    """Solve a piece so that each entry is accurate relative to its own size, even if that size is below `atol`.

    Return the run, and whether it reached that accuracy. The first pass uses only the user's tolerances.
    """

    def attempt(expected: jax.Array, _: jax.Array) -> Tree:
        run: Any = advance(piece, method, expected=expected, records=records)
        success = run.report.ending <= Ending.EVENT
        return run, success, run.gauge.verdict(relative_tolerance(method, expected.dtype))

    return until_accurate(attempt, jnp.full_like(piece.y0, jnp.inf))


def march(
    piece: Piece,
    method: Method,
    *,
    adjoint: diffrax.AbstractAdjoint | None = None,
    expected: jax.Array | None = None,
    records: bool = False,
) -> Run:
    """Solve a piece with one solver. For "auto" that is the explicit solver, which stops if it detects stiffness.

    With an `adjoint`, Diffrax differentiates the steps. `expected` and `records` are described in `Controller`.
    """
    field = with_forward_mode(piece.field) if is_implicit(method) else piece.field
    solver = stepper(method, field, differentiated=records or adjoint is not None)
    if method.solver == "auto":
        solver = UntilStiff(solver, piece.end)
    ts = piece.ts
    # The controller enforces `max_steps`. But an adjoint that luxpy does not know may need a static bound on its loop.
    is_bounded = adjoint is not None and method.gradient is None

    solution: Any = _diffeqsolve(
        TERM,
        solver,
        t0=piece.start,
        t1=piece.end,
        dt0=None,
        y0=piece.y0,
        args=field,
        saveat=diffrax.SaveAt(t1=True, controller_state=True),
        stepsize_controller=Controller(constant(piece), method, expected, records),
        adjoint=_Saving(adjoint or diffrax.ForwardMode(), ts),
        max_steps=_most_steps(piece, method) if is_bounded else None,
        throw=False,
    )
    progress = solution.controller_state
    if ts is None:
        t = solution.ts[0]
        states = States(solution.ys[0], None)
    else:
        t = solution.ts[0][0]
        last, rows = solution.ys
        is_saved = (piece.start < ts) & (ts <= t)
        states = States(last[0], jnp.where(is_saved[:, None], rows, 0))

    # If the loop stopped although the controller did not ask for it, the solver or Diffrax's bound stopped it.
    gave_up = (progress.ending == Ending.END) & (solution.result != diffrax.RESULTS.successful)
    ending = jnp.where(gave_up, Ending.MAX_STEPS if is_bounded else Ending.SOLVER, progress.ending)
    report = Report(
        t=constant(t),
        ending=ending,
        steps=solution.stats["num_steps"].astype(jnp.int32),
        counted=progress.counted,
        near=constant(progress.near),
    )
    return Run(states, report, progress.gauge, progress.trail, is_stiff=jnp.bool_(False))


def _diffeqsolve(*arguments: Any, **options: Any) -> Any:
    """Call Diffrax without its warning about complex numbers. The state is real even if the field's arrays are not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Complex dtype support")
        return diffrax.diffeqsolve(*arguments, **options)


def _most_steps(piece: Piece, method: Method) -> int:
    """Return `max_steps` plus the steps that the default limits force: 10 for the span, and 2 for each saved time."""
    saved_count = 0 if piece.ts is None else len(piece.ts)
    return method.max_steps + 10 + 2 * saved_count


class _Saving(diffrax.AbstractAdjoint):
    """Wraps an adjoint so that its loop also saves the state at the times in `ts` that lie within the piece.

    Passing `ts` to `diffeqsolve` as a `SaveAt` does not work. Diffrax would require all the times to lie within the
    piece, and would check that with a host callback.
    """

    adjoint: diffrax.AbstractAdjoint
    ts: jax.Array | None

    def loop(self, *, saveat: Any, init_state: Any, t0: Any, **rest: Any) -> Any:  # type: ignore[override]
        saveat = diffrax.SaveAt(t1=True)  # ImplicitAdjoint accepts no other `SaveAt`, and the loop reads only its times
        if self.ts is not None:
            # Add a second buffer with one row for each saved time. Writing starts at the first time after `t0`.
            end_buffer = init_state.save_state
            count = len(self.ts)
            first = jnp.sum(self.ts <= t0)
            row_buffer = dataclasses.replace(
                end_buffer,
                ts=end_buffer.ts.repeat(count, 0),
                ys=end_buffer.ys.repeat(count, 0),
                save_index=first,
                saveat_ts_index=first,
            )
            init_state = eqx.tree_at(lambda state: state.save_state, init_state, (end_buffer, row_buffer))
            saveat = diffrax.SaveAt(subs=(saveat.subs, diffrax.SubSaveAt(ts=self.ts)))
        return self.adjoint.loop(saveat=saveat, init_state=init_state, t0=t0, **rest)
