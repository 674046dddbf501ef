"""The call to Diffrax, which solves from one stop to the next."""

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
    """An initial value problem with no stop in it, in a time that increases. Only `field` and `y0` have derivatives.

    Attributes:
        ts: The saved times of the whole solve, or None. The piece saves those after `start` and up to `end`.
        event: The function of `(y, t)` that ends the solve where it changes sign, or None.
        sign: Its sign at the start.
        budget: How much is left of `max_steps`.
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
    """The last state of a piece, and one row for each saved time. Rows that it did not save are zero."""

    last: jax.Array
    rows: jax.Array | None


class Report(NamedTuple):
    """The time at which a piece ended and why, the steps that it tried, and how many count against `max_steps`.

    `near` is the state just before an event, if the piece has one to look for.
    """

    t: jax.Array
    ending: jax.Array
    steps: jax.Array
    counted: jax.Array
    near: jax.Array | None


class Run(NamedTuple):
    """A solved piece. `is_stiff` tells whether "auto" went on to the implicit solver."""

    states: States
    report: Report
    gauge: Gauge | None
    trail: Trail | None
    is_stiff: jax.Array


def advance(piece: Piece, method: Method, **options: Any) -> Run:
    """Solve a piece. "auto" starts again with the implicit solver if the explicit one fails. See `march`."""
    explicit = march(piece, method, **options)
    if method.solver != "auto":
        return explicit

    def implicit() -> Run:
        run = march(piece, method.replace(solver="kvaerno5"), **options)
        # Under vmap all members go on together, and some of them may fail in both attempts.
        is_worse = (run.report.ending > Ending.EVENT) & (run.report.t < explicit.report.t)
        is_worse &= explicit.report.ending != Ending.SOLVER
        run = jax.tree.map(lambda old, new: jnp.where(is_worse, old, new), explicit, run)
        return run._replace(is_stiff=jnp.bool_(True))

    return if_any(explicit.report.ending > Ending.EVENT, implicit, explicit)


def advance_accurately(piece: Piece, method: Method, *, records: bool = False) -> tuple[Run, jax.Array]:
    """Solve a piece so that entries below `atol` are accurate too. Return the run, and whether that was achieved."""

    def attempt(expected: jax.Array, _: jax.Array) -> Tree:
        run: Any = advance(piece, method, expected=expected, records=records)
        return run, run.report.ending <= Ending.EVENT, run.gauge.verdict(relative_tolerance(method, expected.dtype))

    return until_accurate(attempt, jnp.full_like(piece.y0, jnp.inf))


def march(
    piece: Piece,
    method: Method,
    *,
    adjoint: diffrax.AbstractAdjoint | None = None,
    expected: jax.Array | None = None,
    records: bool = False,
) -> Run:
    """Solve a piece with one solver, which for "auto" is the explicit one.

    With an `adjoint`, Diffrax differentiates the steps as they are. For the other arguments see `Controller`.
    """
    field = with_forward_mode(piece.field) if is_implicit(method) else piece.field
    solver = stepper(method, field, differentiated=records or adjoint is not None)
    if method.solver == "auto":
        solver = UntilStiff(solver, piece.end)
    ts = piece.ts
    is_bounded = adjoint is not None and method.gradient is None  # such an adjoint may need a bound on the steps

    solution: Any = _diffeqsolve(
        TERM,
        solver,
        piece.start,
        piece.end,
        None,
        piece.y0,
        field,
        saveat=diffrax.SaveAt(t1=True, controller_state=True),
        stepsize_controller=Controller(constant(piece), method, expected, records),
        adjoint=_Saving(adjoint or diffrax.ForwardMode(), ts),
        max_steps=_most_steps(piece, method) if is_bounded else None,
        throw=False,
    )
    progress = solution.controller_state
    if ts is None:
        t, states = solution.ts[0], States(solution.ys[0], None)
    else:
        t, (last, rows) = solution.ts[0][0], solution.ys
        is_saved = (piece.start < ts) & (ts <= t)
        states = States(last[0], jnp.where(is_saved[:, None], rows, 0))

    gave_up = (progress.ending == Ending.END) & (solution.result != diffrax.RESULTS.successful)
    ending = jnp.where(gave_up, Ending.MAX_STEPS if is_bounded else Ending.SOLVER, progress.ending)
    report = Report(
        constant(t), ending, solution.stats["num_steps"].astype(jnp.int32), progress.counted, constant(progress.near)
    )
    return Run(states, report, progress.gauge, progress.trail, jnp.bool_(False))


def _diffeqsolve(*arguments: Any, **options: Any) -> Any:
    with warnings.catch_warnings():  # the state is real, whatever arrays the field holds
        warnings.filterwarnings("ignore", "Complex dtype support")
        return diffrax.diffeqsolve(*arguments, **options)


def _most_steps(piece: Piece, method: Method) -> int:
    """Return `max_steps`, with room for the steps that the default limits force."""
    return method.max_steps + 10 + (0 if piece.ts is None else 2 * len(piece.ts))


class _Saving(diffrax.AbstractAdjoint):
    """Runs an adjoint's loop so that it also saves at those of `ts` that lie within the piece.

    Given to `diffeqsolve` as a `SaveAt`, all the times would have to lie within it, and a call to the host would
    check that.
    """

    adjoint: diffrax.AbstractAdjoint
    ts: jax.Array | None

    def loop(self, *, saveat: Any, init_state: Any, t0: Any, **rest: Any) -> Any:  # type: ignore[override]
        saveat = diffrax.SaveAt(t1=True)  # ImplicitAdjoint takes no other, and the loop reads only the times
        if self.ts is not None:
            end, count = init_state.save_state, len(self.ts)
            first = jnp.sum(self.ts <= t0)
            rows = dataclasses.replace(
                end, ts=end.ts.repeat(count, 0), ys=end.ys.repeat(count, 0), save_index=first, saveat_ts_index=first
            )
            init_state = eqx.tree_at(lambda state: state.save_state, init_state, (end, rows))
            saveat = diffrax.SaveAt(subs=(saveat.subs, diffrax.SubSaveAt(ts=self.ts)))
        return self.adjoint.loop(saveat=saveat, init_state=init_state, t0=t0, **rest)
