"""Following the points through a traced program: through its calls, and the operations that have no rule."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from luxpy.autodiff.constants import Constants
from luxpy.autodiff.loops import follow_linear_solve, follow_scan, follow_while
from luxpy.autodiff.opaque import filled, guess_from_shapes, trace_body, trace_derivative
from luxpy.autodiff.operations import RULES
from luxpy.autodiff.owners import NOBODY, Owners, compact, is_mixed, join, several, shape_of, unowned
from luxpy.autodiff.shards import follow_shard_map
from luxpy.autodiff.taylor import is_inexact
from luxpy.autodiff.trails import Status, Trail, Trails, ancestors, mixes
from luxpy.backend.jaxprs import body_of

# The operations that only call a program, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr", "custom_vmap_call": "call"}
# The operations that run a program many times.
_LOOPS = {
    "while": follow_while,
    "scan": follow_scan,
    "custom_linear_solve": follow_linear_solve,
    "shard_map": follow_shard_map,
}
_STEP_FUNCTIONS = {"ceil", "floor", "round", "sign"}
_MATRIX_OPERATIONS = {"dot_general", "triangular_solve", "custom_linear_solve"}


@dataclasses.dataclass(frozen=True)
class Walk:
    """One pass through a program.

    Attributes:
        order: The highest derivative that will be taken. With 0 the values are followed instead, so `stop_gradient`
            and the rules of a `custom_jvp` have no effect.
        discrete: Whether integers and conditions are followed too. No derivative passes through them.
        guessing: Whether only a guess is wanted, which reads no derivative rules.
        place: The operations around the program.
        traced: The programs traced so far, since a loop's body is walked several times.
    """

    order: int
    discrete: bool = False
    guessing: bool = False
    place: tuple[JaxprEqn, ...] = ()
    traced: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def follow(self, program: Any, inputs: Trails, constants: Constants | None = None) -> Trails:
        """Return the trails of a program's outputs, from those of its inputs."""
        body, constants = body_of(program), constants or Constants(program)
        known: dict[Any, Trail | None] = dict(zip(body.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> Trails:
            return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

        for eqn in body.eqns:
            trails = read(eqn.invars)
            if not any(trails):
                continue
            mutable = [var for var in (*eqn.invars, *eqn.outvars) if isinstance(var.aval, jax.ref.AbstractRef)]
            if mutable:  # the operation may write to these, and read from them
                for var in (*mutable, *eqn.outvars):
                    known[var] = self.trail(eqn, var, several(), trails, Status.MUTABLE)
            else:
                known.update(zip(eqn.outvars, self._step(eqn, trails, constants), strict=True))
        return read(body.outvars)

    def trail(
        self, eqn: JaxprEqn, var: Any, owners: Owners, sources: Trails, status: Status = Status.PROVEN
    ) -> Trail | None:
        """Return the trail of a variable that `eqn` makes from `sources`."""
        if not self._carries(var):
            return None
        present, shape = [trail for trail in sources if trail], shape_of(var)
        status = max([status, *(trail.status for trail in present)])
        if not any(owners is trail.owners for trail in present):
            owners = compact(owners)
        if owners.size == 1 and owners.item() == NOBODY and status == Status.PROVEN:
            return None
        if owners.ndim != len(shape):  # a scalar operand was broadcast
            owners = owners.reshape((1,) * len(shape))
        return Trail(owners, shape, status, present, (*self.place, eqn))

    def joined(self, eqn: JaxprEqn, var: Any, trails: Trails) -> Trail | None:
        """Return the trail of a variable that may be any of several values."""
        present = [trail for trail in trails if trail]
        return self.trail(eqn, var, join(*(trail.owners for trail in present)), trails) if present else None

    def _carries(self, var: Any) -> bool:
        """Tell whether a variable can pass on what is being followed."""
        return 0 not in shape_of(var) and (self.discrete or is_inexact(var.aval))

    def _step(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        name = eqn.primitive.name
        if self.order and (name == "stop_gradient" or (name in _STEP_FUNCTIONS and not self.guessing)):
            return [None]
        if not any(self._carries(var) for var in eqn.outvars):
            return [None] * len(eqn.outvars)
        if name in RULES:
            return self._by_rule(eqn, trails, constants)
        inside = dataclasses.replace(self, place=(*self.place, eqn))
        if name in _CALLS:
            return inside._call(eqn.params[_CALLS[name]], eqn.invars, trails, constants)
        if name in _LOOPS:
            return _LOOPS[name](inside, eqn, trails, constants)
        if name == "cond":
            return inside._cond(eqn, trails, constants)
        return inside._opaque(eqn, trails, constants)

    def _by_rule(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        pairs = zip(trails, eqn.invars, strict=True)
        inputs = [trail.owners if trail else unowned(len(shape_of(atom))) for trail, atom in pairs]
        found = RULES[eqn.primitive.name](eqn, inputs, constants)
        found = found if isinstance(found, list) else [found] * len(eqn.outvars)
        if self.guessing and eqn.primitive.name == "dynamic_slice" and is_mixed(found[0]) and not mixes(trails[0]):
            return [None]  # a solver reads one saved time after another, and a guess need not know which
        return [self.trail(eqn, var, owners, trails) for var, owners in zip(eqn.outvars, found, strict=True)]

    def _call(self, program: Any, arguments: Sequence[Any], trails: Trails, constants: Constants) -> Trails:
        return self.follow(program, trails, Constants(program, constants, arguments))

    def _cond(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        index, *operands = trails
        platforms = eqn.params.get("branches_platforms") or [None] * len(eqn.params["branches"])
        branches = [
            self._call(branch, eqn.invars[1:], operands, constants)
            for branch, platform in zip(eqn.params["branches"], platforms, strict=True)
            if platform != ("mosaic",)  # `jnp.diagonal` has such a branch, which runs only within a TPU kernel
        ]
        return [self.joined(eqn, var, [index, *found]) for var, *found in zip(eqn.outvars, *branches, strict=True)]

    def _opaque(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        """Follow a `custom_jvp`, a `custom_vjp` or an operation that has no rule."""
        if self.guessing or not self.order:
            found = self._by_body(eqn, trails, constants)
            # Another library's linear solver is such an operation. A guess takes its matrix to keep points apart.
            is_solver = self.guessing and "call_jaxpr" not in eqn.params and _mixes_by_matrix(found or [])
            return self._by_shapes(eqn, trails, Status.GUESSED) if found is None or is_solver else found
        if eqn.primitive.name in ("custom_vjp_call", "custom_lin"):
            return self._by_shapes(eqn, trails, Status.REVERSE_ONLY)
        found = self._by_derivative(eqn, trails, constants)
        if found is None:
            return self._by_shapes(eqn, trails, Status.GUESSED)
        if any(map(mixes, trails)) or not _mixes_by_matrix(found):
            return found

        # A rule may use a dense Jacobian whose blocks off the diagonal are all zero, as an implicit solver's does.
        # The function itself then tells which point each entry belongs to, though only as a guess.
        guesses = dataclasses.replace(self, guessing=True)._by_body(eqn, trails, constants)
        if guesses is None:
            return found
        for at, by_shape in enumerate(self._by_shapes(eqn, trails, Status.GUESSED)):
            trail, guess = found[at], guesses[at] or by_shape
            if trail and guess and mixes(trail):
                status = max(trail.status, Status.GUESSED)
                found[at] = Trail(filled(guess.owners), guess.shape, status, [guess, trail], guess.place)
        return found

    def _by_derivative(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails | None:
        """Follow the program that computes an operation's derivative, if it can be traced."""
        moving = tuple(trail is not None for trail in trails)
        program = self._trace_once(trace_derivative, eqn, moving)
        if program is None:
            return None
        inner = Constants(program, constants, eqn.invars)
        tangents: Trails = [trail for trail in trails if trail]
        fixed: Trails = [None] * len(trails)
        outputs = [at for at, var in enumerate(eqn.outvars) if is_inexact(var.aval)]
        # The first derivative is the value of the tangent. Higher ones differentiate the whole rule.
        parts = [dataclasses.replace(self, order=0).follow(program, fixed + tangents, inner)[len(outputs) :]]
        if self.order > 1:
            higher = dataclasses.replace(self, order=self.order - 1).follow(program, trails + tangents, inner)
            parts += [higher[: len(outputs)], higher[len(outputs) :]]
        found = dict(zip(outputs, zip(*parts, strict=True), strict=True))
        return [self.joined(eqn, var, list(found.get(at, ()))) for at, var in enumerate(eqn.outvars)]

    def _by_body(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails | None:
        """Follow the program that computes an operation's value, if there is one."""
        program = eqn.params.get("call_jaxpr")
        if program is None:
            program = self._trace_once(trace_body, eqn)
        return None if program is None else self._call(program, eqn.invars, trails, constants)

    def _by_shapes(self, eqn: JaxprEqn, trails: Trails, status: Status) -> Trails:
        inputs = [(trail.owners, trail.shape) for trail in trails if trail]
        guesses = [guess_from_shapes(inputs, shape_of(var)) for var in eqn.outvars]
        return [
            self.trail(eqn, var, guess if self.guessing else filled(guess), trails, status)
            for var, guess in zip(eqn.outvars, guesses, strict=True)
        ]

    def _trace_once(self, trace: Callable[..., Any], eqn: JaxprEqn, *options: Any) -> Any:
        key = (trace, id(eqn), *options)
        if key not in self.traced:
            self.traced[key] = trace(eqn, *options)
        return self.traced[key]


def _mixes_by_matrix(trails: Trails) -> bool:
    return any(trail.operation in _MATRIX_OPERATIONS for trail in ancestors(trails, mixes))
