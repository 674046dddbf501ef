"""Following the points through a traced program: through its calls, its loops and the operations that have no rule."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from luxpy.autodiff.constants import Constants
from luxpy.autodiff.opaque import filled, guess_from_shapes, trace_body, trace_derivative
from luxpy.autodiff.operations import RULES
from luxpy.autodiff.owners import NOBODY, SEVERAL, Owners, compact, is_mixed, join, shape_of, unowned
from luxpy.autodiff.taylor import is_inexact
from luxpy.core.jaxprs import body_of

# The operations that only call a program, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr", "custom_vmap_call": "call"}
_STEP_FUNCTIONS = {"ceil", "floor", "round", "sign"}


class Status(enum.IntEnum):
    """How far a value's owners can be trusted. A result has the highest status among its inputs."""

    PROVEN = 0
    GUESSED = 1
    REVERSE_ONLY = 2  # a `custom_vjp` is on the way
    MUTABLE = 3  # a mutable array is on the way


@dataclasses.dataclass(eq=False, slots=True)
class Trail:
    """How a value depends on the points, and where it came from."""

    owners: Owners
    shape: tuple[int, ...]
    status: Status = Status.PROVEN
    sources: Sequence["Trail"] = dataclasses.field(default=(), repr=False)
    place: tuple[JaxprEqn, ...] = dataclasses.field(default=(), repr=False)  # its operation, after those around it


Trails: TypeAlias = list[Trail | None]  # None is a value that depends on no point


@dataclasses.dataclass(frozen=True)
class Walk:
    """One pass through a program.

    Attributes:
        order: The highest derivative that will be taken. Only what a derivative passes through is then followed,
            which leaves out integers, conditions and `stop_gradient`. With 0 the values are followed, even there.
        guessing: Whether only a guess is wanted, which reads no derivative rules.
        place: The operations around the program.
        traced: The programs traced so far, since a loop's body is walked several times.
    """

    order: int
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
                    known[var] = self._trail(eqn, var, _several(), trails, Status.MUTABLE)
            else:
                known.update(zip(eqn.outvars, self._step(eqn, trails, constants), strict=True))
        return read(body.outvars)

    def _step(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        name = eqn.primitive.name
        if self.order and (name == "stop_gradient" or (name in _STEP_FUNCTIONS and not self.guessing)):
            return [None]
        if not any(self._carries(var) for var in eqn.outvars):
            return [None] * len(eqn.outvars)
        if name in RULES:
            found = RULES[name](eqn, _owners(trails, eqn.invars), constants)
            found = found if isinstance(found, list) else [found] * len(eqn.outvars)
            return [self._trail(eqn, var, owners, trails) for var, owners in zip(eqn.outvars, found, strict=True)]
        inside = dataclasses.replace(self, place=(*self.place, eqn))
        if name in _CALLS:
            program = eqn.params[_CALLS[name]]
            return inside.follow(program, trails, Constants(program, constants, eqn.invars))
        match name:
            case "cond":
                return inside._cond(eqn, trails, constants)
            case "while":
                return inside._while(eqn, trails, constants)
            case "scan":
                return inside._scan(eqn, trails, constants)
            case "custom_linear_solve":
                return inside._linear_solve(eqn, trails, constants)
        return inside._opaque(eqn, trails, constants)

    def _carries(self, var: Any) -> bool:
        """Tell whether a variable can pass on what is being followed."""
        return 0 not in shape_of(var) and (not self.order or is_inexact(var.aval))

    def _trail(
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

    def _joined(self, eqn: JaxprEqn, var: Any, trails: Trails) -> Trail | None:
        """Return the trail of a variable that may be any of several values."""
        present = [trail for trail in trails if trail]
        return self._trail(eqn, var, join(*(trail.owners for trail in present)), trails) if present else None

    def _cond(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        index, *operands = trails
        branches = [
            self.follow(branch, operands, Constants(branch, constants, eqn.invars[1:]))
            for branch in eqn.params["branches"]
        ]
        return [self._joined(eqn, var, [index, *found]) for var, *found in zip(eqn.outvars, *branches, strict=True)]

    def _grow(self, eqn: JaxprEqn, carry: Trails, *additions: Trails) -> bool:
        """Add to a loop's carry what one more step brings, and tell whether it changed.

        An entry only moves from nobody to one point, and from there to several, so repeating this comes to an end.
        """
        changed = False
        for at, (old, *new) in enumerate(zip(carry, *additions, strict=True)):
            grown = self._joined(eqn, eqn.outvars[at], [old, *new])
            if grown and not (old and old.status == grown.status and (old.owners == grown.owners).all()):
                carry[at], changed = grown, True
        return changed

    def _while(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        start = eqn.params["cond_nconsts"]
        end = start + eqn.params["body_nconsts"]
        inner, carry = Constants(body, constants, eqn.invars[start:end]), trails[end:]
        while True:
            # The number of steps has no derivative, but the values depend on it.
            (goes_on,) = [None] if self.order else self.follow(test, trails[:start] + carry)
            counts = [goes_on and _with_trailing_axes(goes_on, shape_of(var)) for var in eqn.outvars]
            if not self._grow(eqn, carry, self.follow(body, trails[start:end] + carry, inner), counts):
                return carry

    def _scan(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        program = eqn.params["jaxpr"]
        body = body_of(program)
        carried = _count_unstacked(body.outvars, eqn.outvars)
        end = _count_unstacked(body.invars, eqn.invars)
        start = end - carried
        inner, carry = Constants(program, constants, eqn.invars[:start]), trails[start:end]
        steps = _Steps(trails)
        slices = [
            trail and self._trail(eqn, var, steps.one(trail.owners), [trail])
            for var, trail in zip(body.invars[end:], trails[end:], strict=True)
        ]
        while True:
            found = self.follow(program, trails[:start] + carry + slices, inner)
            passed_on = [
                trail and self._trail(eqn, var, steps.carried(trail.owners), [trail])
                for var, trail in zip(eqn.outvars[:carried], found, strict=False)
            ]
            if not self._grow(eqn, carry, passed_on):
                break
        stacked = zip(eqn.outvars[carried:], found[carried:], strict=True)
        return carry + [trail and self._trail(eqn, var, steps.all(trail.owners), [trail]) for var, trail in stacked]

    def _linear_solve(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        """Follow the solution of A x = b. The inverse of A is a polynomial in A, so it couples what A's powers do."""
        lengths, product = eqn.params["const_lengths"], eqn.params["jaxprs"].matvec
        inner = Constants(product, constants, eqn.invars[: lengths.matvec])
        solution = trails[sum(lengths) :]
        while self._grow(eqn, solution, self.follow(product, trails[: lengths.matvec] + solution, inner)):
            pass
        # A solver's further results, such as its residual, have no derivative.
        extras = eqn.outvars[len(solution) :]
        return solution + [None if self.order else self._trail(eqn, var, _several(), trails) for var in extras]

    def _opaque(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        """Follow a `custom_jvp`, a `custom_vjp` or an operation that has no rule."""
        if self.guessing or not self.order:
            return self._by_body(eqn, trails, constants) or self._by_shapes(eqn, trails, Status.GUESSED)
        if eqn.primitive.name in ("custom_vjp_call", "custom_lin"):
            return self._by_shapes(eqn, trails, Status.REVERSE_ONLY)
        found = self._by_derivative(eqn, trails, constants)
        if found is None:
            return self._by_shapes(eqn, trails, Status.GUESSED)
        if not any(trail and is_mixed(trail.owners) for trail in found):
            return found

        # A rule may multiply by a dense Jacobian whose blocks off the diagonal are all zero, as an implicit solver's
        # does. The function itself then tells which point each entry belongs to, though only as a guess.
        guesses = dataclasses.replace(self, guessing=True)._by_body(eqn, trails, constants) or [None] * len(found)
        for at, (trail, guess) in enumerate(zip(found, guesses, strict=True)):
            if trail and guess and is_mixed(trail.owners):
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
        return [self._joined(eqn, var, list(found.get(at, ()))) for at, var in enumerate(eqn.outvars)]

    def _by_body(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails | None:
        """Follow the program that computes an operation's value, if there is one."""
        program = eqn.params.get("call_jaxpr")
        if program is None and not self.guessing:
            program = self._trace_once(trace_body, eqn)
        return None if program is None else self.follow(program, trails, Constants(program, constants, eqn.invars))

    def _by_shapes(self, eqn: JaxprEqn, trails: Trails, status: Status) -> Trails:
        inputs = [(trail.owners, trail.shape) for trail in trails if trail]
        guesses = [guess_from_shapes(inputs, shape_of(var)) for var in eqn.outvars]
        return [
            self._trail(eqn, var, guess if self.guessing else filled(guess), trails, status)
            for var, guess in zip(eqn.outvars, guesses, strict=True)
        ]

    def _trace_once(self, trace: Any, eqn: JaxprEqn, *options: Any) -> Any:
        key = (trace, id(eqn), *options)
        if key not in self.traced:
            self.traced[key] = trace(eqn, *options)
        return self.traced[key]


class _Steps:
    """Lets one pass through a scan's body stand for all its steps, where each step gets other points.

    An entry of a slice has one owner at each step. That sequence gets a new number, which stands for it in the body.
    """

    def __init__(self, trails: Trails) -> None:
        highest = (trail.owners.max(initial=0, where=trail.owners != SEVERAL) for trail in trails if trail)
        self._first = int(max(highest)) + 1
        self._numbers: dict[bytes, int] = {}

    def one(self, owners: Owners) -> Owners:
        """Return the owners of one slice, from those of all."""
        if len(owners) == 1:
            return owners[0, ...]
        sequences = np.moveaxis(owners, 0, -1).reshape(-1, len(owners))
        numbers = [self._numbers.setdefault(sequence.tobytes(), len(self._numbers)) for sequence in sequences]
        return self._first + np.array(numbers, np.int32).reshape(owners.shape[1:])

    def carried(self, owners: Owners) -> Owners:
        """Return the owners of a carry, which takes the point of one step to the next."""
        return np.where(owners >= self._first, np.int32(SEVERAL), owners)

    def all(self, owners: Owners) -> Owners:
        """Return the owners of the stacked results, from those of one."""
        is_sequence = (owners >= self._first) & (owners != SEVERAL)
        if not is_sequence.any():
            return owners[None]
        sequences = np.stack([np.frombuffer(sequence, np.int32) for sequence in self._numbers], axis=1)
        return np.where(is_sequence, sequences[:, np.where(is_sequence, owners - self._first, 0)], owners)


def _owners(trails: Trails, atoms: Sequence[Any]) -> list[Owners]:
    return [trail.owners if trail else unowned(len(shape_of(atom))) for trail, atom in zip(trails, atoms, strict=True)]


def _several() -> Owners:
    return np.array(SEVERAL, np.int32)


def _count_unstacked(inner: Sequence[Any], outer: Sequence[Any]) -> int:
    """Count a scan's inputs or outputs that have no axis for the steps. They come first."""
    return sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(inner, outer, strict=True))


def _with_trailing_axes(trail: Trail, shape: tuple[int, ...]) -> Trail:
    """Broadcast a loop's condition to its carry. Under `vmap` both start with the batch's axes."""
    sizes = trail.owners.shape + (1,) * (len(shape) - len(trail.shape))
    return dataclasses.replace(trail, owners=trail.owners.reshape(sizes), shape=shape)
