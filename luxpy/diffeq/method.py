"""The choice of solver and adjoint, and the call to Diffrax."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax.flatten_util import ravel_pytree

from luxpy.core.checks import check_choice, check_number, check_size
from luxpy.core.dtypes import ENABLE_X64
from luxpy.core.errors import ArgumentError
from luxpy.core.trees import Tree, describe
from luxpy.diffeq.derivatives import by_jacobian, discardable, fixed_times, is_differentiated, spoil_derivatives
from luxpy.diffeq.steppers import Chord, Guarded, Kvaerno5, Tsit5, Tsit5UntilStiff
from luxpy.diffeq.times import Times

SOLVERS = ("auto", "tsit5", "kvaerno5")
ADJOINTS = {
    "checkpoint": diffrax.RecursiveCheckpointAdjoint,
    "backsolve": diffrax.BacksolveAdjoint,
    "forward": diffrax.ForwardMode,
}
# XLA sets memory aside for the implicit solver's dense Jacobians even where that branch never runs.
LARGEST_AUTO_STATE = 2048


class Problem(NamedTuple):
    """An initial value problem for one real vector. Whatever is traced is a leaf: `field` closes over nothing."""

    field: Callable[[jax.Array, jax.Array], jax.Array]
    y0: jax.Array
    times: Times
    through_steps: Any = False  # whether a derivative is being taken through the solver's steps


@jax.tree_util.register_static
@dataclasses.dataclass(unsafe_hash=True)
class Method:
    """The settings of a solve. With `strict` every entry of the state meets the tolerance, not only their RMS."""

    solver: Any
    sensealg: Any
    rtol: float
    atol: float
    max_steps: int
    strict: bool = False

    def __post_init__(self) -> None:
        self.sensealg = "checkpoint" if self.sensealg is None else self.sensealg
        _check_named_or("solver", self.solver, SOLVERS, diffrax.AbstractSolver)
        _check_named_or("sensealg", self.sensealg, ADJOINTS, diffrax.AbstractAdjoint)
        if not isinstance(self.solver, str | diffrax.AbstractAdaptiveSolver):
            raise ArgumentError(
                f"expects a solver that estimates its error, but got {describe(self.solver)}. "
                "Wrap it in diffrax.HalfSolver, or pick another."
            )
        self.rtol = check_number("rtol", self.rtol, "[0, 1)")
        self.atol = check_number("atol", self.atol, "(0, inf)")
        self.max_steps = check_size("max_steps", self.max_steps)

    @property
    def runs_backwards(self) -> bool:
        """Whether the gradient comes from solving the adjoint equation backwards."""
        return self.sensealg == "backsolve" or isinstance(self.sensealg, diffrax.BacksolveAdjoint)


def _check_named_or(name: str, value: Any, names: Any, kind: type) -> None:
    if isinstance(value, type) and issubclass(value, kind):
        raise ArgumentError(f"expects an instance for `{name}`, but got {describe(value)}. Write {value.__name__}().")
    if not isinstance(value, kind):
        check_choice(name, value, names)


@jax.jit  # a field is compared by its traced program, so this cache is never out of date
def integrate(problem: Problem, method: Method) -> tuple[jax.Array, jax.Array]:
    """Return the states at the saved times, NaN where not reached, and whether the solve succeeded."""
    dtype = problem.y0.dtype
    if max(method.rtol, method.atol) < (rounding := float(jnp.finfo(dtype).eps) / 2):
        fix = f", or give float64 values and {ENABLE_X64}" if dtype == jnp.float32 else ""
        raise ArgumentError(
            f"expects tolerances that {dtype} can reach, but got rtol={method.rtol:g} and atol={method.atol:g}, "
            f"below its rounding error of {rounding:.0e}. Raise `rtol`{fix}."
        )
    adjoint = ADJOINTS[method.sensealg]() if isinstance(method.sensealg, str) else method.sensealg
    if method.runs_backwards:
        problem = problem._replace(times=fixed_times(problem.times))
    else:
        problem = problem._replace(through_steps=is_differentiated(eqx.filter(problem, eqx.is_inexact_array)))
    if method.solver != "auto":
        attempt = functools.partial(_run, method, method.solver, adjoint)
    elif problem.y0.size > LARGEST_AUTO_STATE:
        attempt = functools.partial(_run, method, "tsit5", adjoint)
    else:
        attempt = functools.partial(_explicit_then_implicit, method, adjoint)

    ys, success = by_jacobian(problem, attempt=attempt) if method.sensealg == "forward" else attempt(problem)
    success &= problem.times.valid
    ys = jnp.where(jnp.isfinite(ys) & problem.times.valid, ys, jnp.nan)
    return spoil_derivatives(ys, eqx.filter(problem, eqx.is_inexact_array), success), success


def _explicit_then_implicit(method: Method, adjoint: Any, problem: Problem) -> tuple[jax.Array, jax.Array]:
    def explicit(problem: Problem) -> tuple[Tree, jax.Array]:
        ys, success = _run(method, "until stiff", adjoint, problem)
        # Under vmap all go on together: a cond with a batched predicate would always run both branches.
        return (ys, success), ~unvmap_any(~success)

    def implicit() -> tuple[jax.Array, jax.Array]:
        stable = diffrax.RecursiveCheckpointAdjoint() if backsolve else adjoint  # stiffness cannot be run backwards
        stiff_ys, stiff_success = _run(method, "kvaerno5", stable, problem)
        further = jnp.isfinite(ys).sum() > jnp.isfinite(stiff_ys).sum()
        return jnp.where(further, ys, stiff_ys), stiff_success

    backsolve = isinstance(adjoint, diffrax.BacksolveAdjoint)
    reverse_only = backsolve or isinstance(adjoint, diffrax.RecursiveCheckpointAdjoint)
    (ys, success), done = discardable(explicit, problem) if reverse_only else explicit(problem)
    return jax.lax.cond(done, lambda: (ys, success), implicit)


def _run(method: Method, choice: Any, adjoint: Any, problem: Problem) -> tuple[jax.Array, jax.Array]:
    t0, t1, ts, _ = problem.times
    direction = jnp.where(t0 < t1, 1, -1)  # Diffrax multiplies all times by this, so that they increase
    controller: Any = diffrax.PIDController(
        method.rtol,
        method.atol,
        norm=functools.partial(_error_norm, method.strict),
        dtmin=float(jnp.finfo(t0.dtype).tiny),  # stop as soon as time stands still, as it does at a singularity
        force_dtmin=False,
    )
    solver, backward_solver = _solvers(choice, method, jax.lax.stop_gradient(t1 * direction), problem.through_steps)
    if isinstance(adjoint, diffrax.BacksolveAdjoint):
        saving = _Saving(diffrax.RecursiveCheckpointAdjoint())
        backward = {"solver": backward_solver, "adjoint": saving, "stepsize_controller": controller}
        adjoint = diffrax.BacksolveAdjoint(**backward | adjoint.kwargs)
    elif isinstance(adjoint, diffrax.RecursiveCheckpointAdjoint) and isinstance(choice, str):
        solver = Guarded(solver)

    max_steps = method.max_steps
    if choice == "kvaerno5" and ts is not None:  # its interpolation is far less accurate than its steps
        controller = diffrax.ClipStepSizeController(controller, step_ts=jax.lax.stop_gradient(ts))
        max_steps += len(ts)

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(_call_field),
        solver,
        t0,
        t1,
        None,
        problem.y0,
        problem.field,
        stepsize_controller=controller,
        adjoint=_Saving(adjoint, None if ts is None else ts * direction),
        max_steps=max_steps,
        throw=False,
    )
    ys: Any = solution.ys
    return ys, (solution.result == diffrax.RESULTS.successful) & jnp.isfinite(ys).all()


def _solvers(choice: Any, method: Method, end: jax.Array, through_steps: Any) -> tuple[Any, Any]:
    """Return the solver, and the one for a backsolve's backward pass, whose state is no single vector."""
    if not isinstance(choice, str):
        return choice, choice
    if choice == "kvaerno5":
        return Kvaerno5(root_finder=Chord(method.rtol, method.atol)), diffrax.Kvaerno5()
    options = {"differentiated": through_steps, "rtol": method.rtol, "atol": method.atol}
    return Tsit5(**options) if choice == "tsit5" else Tsit5UntilStiff(end=end, **options), diffrax.Tsit5()


def _error_norm(strict: bool, errors: Tree) -> jax.Array:
    """Measure scaled errors. A trial step that overflows gives inf / inf, which must not make the next step NaN."""
    sizes = abs(jax.lax.stop_gradient(ravel_pytree(errors)[0]))
    sizes = jnp.where(jnp.isnan(sizes), jnp.inf, sizes)
    return sizes.max() if strict else jnp.sqrt(jnp.mean(sizes**2))


def _call_field(t: Any, y: jax.Array, field: Any) -> jax.Array:
    return field(y, t)


class _Saving(diffrax.AbstractAdjoint):
    """Runs an adjoint's loop so that it saves at `ts`, or else at the end, and only what it reaches.

    Given to `diffeqsolve` as a `SaveAt`, the times would be checked by a call to the host. And after a failure it
    would give the last state reached as the end, also in the backward pass of a backsolve.
    """

    adjoint: diffrax.AbstractAdjoint
    ts: jax.Array | None = None

    def loop(self, *, saveat: Any, init_state: Any, **rest: Any) -> Any:  # type: ignore[override]
        if self.ts is None:
            state, stats = self.adjoint.loop(saveat=saveat, init_state=init_state, **rest)
            reached = state.result == diffrax.RESULTS.successful
            ys = jax.tree.map(lambda y: jnp.where(reached, y, jnp.nan), state.save_state.ys)
            return eqx.tree_at(lambda state: state.save_state.ys, state, ys), stats
        count = len(self.ts)
        init_state = eqx.tree_at(
            lambda state: (state.save_state.ts, state.save_state.ys),
            init_state,
            replace_fn=lambda buffer: jnp.repeat(buffer, count, axis=0),
        )
        return self.adjoint.loop(saveat=diffrax.SaveAt(ts=self.ts), init_state=init_state, **rest)
