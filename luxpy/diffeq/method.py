"""The settings of a solve: the solver, the tolerances and the method of differentiation."""

import copy
import dataclasses
from typing import Any, get_origin

import diffrax
import jax
import jax.numpy as jnp

from luxpy.core.checks.settings import check_choice, check_number, check_size
from luxpy.core.dtypes import ENABLE_X64
from luxpy.core.errors import ArgumentError
from luxpy.core.trees import describe

SOLVERS = ("auto", "tsit5", "kvaerno5")
ADJOINTS = {
    "checkpoint": diffrax.RecursiveCheckpointAdjoint,
    "backsolve": diffrax.BacksolveAdjoint,
    "forward": diffrax.ForwardMode,
}
TOLERANCE = 1e-6  # the default `rtol`, and the default `atol` as a fraction of an entry's own size
# Above this size of the state, "auto" has no implicit solver. XLA would reserve memory for that solver's dense
# Jacobians even if its branch never ran.
LARGEST_AUTO_STATE = 2048


@jax.tree_util.register_static
@dataclasses.dataclass(unsafe_hash=True)
class Method:
    """The checked settings of a solve. The fields up to `dt` are the arguments of `solve` with the same names.

    With fixed steps, `rtol` and `atol` have their defaults, and only an implicit solver's root finder uses them.

    Attributes:
        size_tolerance: The fraction of an entry's own size that takes the place of an `atol` of None.
        strict: Whether every entry of the state must meet the tolerance. Otherwise the RMS of the errors must.
        limits_by_interval: Whether a step is at most as long as the interval between saved times in which it starts.
        has_kinks: Whether the field's Jacobian has many discontinuities. That loosens the tolerance of derivatives.
        has_traced_times: Whether any time is traced. If none is, no code is made for derivatives with respect to times.
    """

    solver: Any
    sensealg: Any
    rtol: Any
    atol: Any
    max_steps: int
    dtmax: float | None = None
    dt: float | None = None
    size_tolerance: float = TOLERANCE
    strict: bool = False
    limits_by_interval: bool = False
    has_kinks: bool = False
    has_traced_times: bool = True

    def __post_init__(self) -> None:
        if self.sensealg is None:
            self.sensealg = "checkpoint"
        _check_named_or("solver", self.solver, SOLVERS, diffrax.AbstractSolver)
        _check_named_or("sensealg", self.sensealg, ADJOINTS, diffrax.AbstractAdjoint)
        if not isinstance(self.solver, str) and _needs_several_terms(self.solver):
            raise ArgumentError(
                f"expects a solver that takes the vector field as a single term, but got {describe(self.solver)}, "
                'which needs several terms. Pass another solver, such as "tsit5", or "kvaerno5" for a stiff problem.'
            )
        if self.dt is not None:
            self.dt = check_number("dt", self.dt, "(0, inf)")
            self._refuse_step_control()
        elif not isinstance(self.solver, str | diffrax.AbstractAdaptiveSolver):
            raise ArgumentError(
                f"expects a solver that estimates its error, but got {describe(self.solver)}. "
                'Pass `dt` for fixed steps, wrap the solver in diffrax.HalfSolver, or pass solver="tsit5".'
            )
        self.rtol = check_number("rtol", TOLERANCE if self.rtol is None else self.rtol, "[0, 1)")
        if self.atol is not None:
            self.atol = check_number("atol", self.atol, "(0, inf)")
        if self.gradient is None:
            raise ArgumentError(
                f"expects a `sensealg` that controls the error of the derivatives, but got {describe(self.sensealg)}, "
                'whose derivatives can be wrong by any amount. Pass "checkpoint", or "forward" for both modes.'
            )
        self.max_steps = check_size("max_steps", self.max_steps)
        if self.dtmax is not None:
            self.dtmax = check_number("dtmax", self.dtmax, "(0, inf]")

    def _refuse_step_control(self) -> None:
        for name in ("rtol", "atol", "dtmax"):
            if getattr(self, name) is not None:
                raise ArgumentError(
                    f"expects either `dt` or `{name}`, but got both. Fixed steps have no error control, so leave out "
                    f"`{name}`. To limit the length of adaptive steps, pass `dtmax` in place of `dt`."
                )

    @property
    def gradient(self) -> str | None:
        """The name in `ADJOINTS` that `sensealg` stands for, or None for any other Diffrax adjoint."""
        if isinstance(self.sensealg, str):
            return self.sensealg
        for name, kind in ADJOINTS.items():
            if isinstance(self.sensealg, kind):
                return name
        # Fixed steps have no error to control, and "forward" is the method that works in both modes.
        return "forward" if self.dt is not None and isinstance(self.sensealg, diffrax.DirectAdjoint) else None

    @property
    def tolerance(self) -> float:
        """One relative tolerance that stands for both `rtol` and `atol`.

        `atol` has the units of the state, so a large `atol` may only mean that the state is large. It therefore counts
        only up to its default.
        """
        return max(self.rtol, self.size_tolerance if self.atol is None else min(self.atol, TOLERANCE))

    def for_state(self, y0: jax.Array) -> "Method":
        """Check that the state's dtype can reach the tolerances, and adapt the defaults to that state."""
        rounding = float(jnp.finfo(y0.dtype).eps) / 2
        if self.atol is not None and max(self.rtol, self.atol) < rounding:
            fix = f", or pass float64 values and {ENABLE_X64}" if y0.dtype == jnp.float32 else ""
            raise ArgumentError(
                f"expects tolerances that {y0.dtype} can reach, but got rtol={self.rtol:g} and atol={self.atol:g}, "
                f"which are both below its rounding error of {rounding:.0e}. Pass a larger `rtol`{fix}."
            )
        method = self.replace(size_tolerance=self.rtol if rounding <= self.rtol < TOLERANCE else TOLERANCE)
        if self.solver == "auto" and (self.dt is not None or y0.size > LARGEST_AUTO_STATE):
            return method.replace(solver="tsit5")
        return method

    def replace(self, **changes: Any) -> "Method":
        """Return a copy with some settings changed. The new settings are not checked."""
        method = copy.copy(self)
        vars(method).update(changes)
        return method


def _needs_several_terms(solver: diffrax.AbstractSolver) -> bool:
    """Tell whether a solver needs the equation split into parts, such as drift and noise, or position and momentum."""
    return isinstance(solver.term_structure, tuple) or get_origin(solver.term_structure) is diffrax.MultiTerm


def _check_named_or(name: str, value: Any, names: Any, kind: type) -> None:
    """Check that the argument `name` is one of the strings in `names`, or an instance of the Diffrax class `kind`."""
    if isinstance(value, type) and issubclass(value, kind):
        raise ArgumentError(f"expects an instance for `{name}`, but got {describe(value)}. Write {value.__name__}().")
    if not isinstance(value, kind):
        check_choice(name, value, names)
