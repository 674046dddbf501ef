"""The pass that carries owners through a traced program, including its calls, branches and opaque operations."""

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

# The operations that only call a program, each with the name of the parameter that holds the program.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr", "custom_vmap_call": "call"}
# The operations that run a program many times.
_LOOPS = {
    "while": follow_while,
    "scan": follow_scan,
    "custom_linear_solve": follow_linear_solve,
    "shard_map": follow_shard_map,
}
# These are piecewise constant, so their derivative is zero.
_STEP_FUNCTIONS = {"ceil", "floor", "round", "sign"}
# These seem to mix points whenever their matrix spans several points, even if that matrix is block diagonal.
_MATRIX_OPERATIONS = {"dot_general", "triangular_solve", "custom_linear_solve"}


@dataclasses.dataclass(frozen=True)
class Walk:
    """One pass of the analysis through a program.

    Attributes:
        order: The order of the highest derivative that will be taken. With 0, the pass follows values instead of
            derivatives, so it ignores `stop_gradient` and the rule of a `custom_jvp`.
        discrete: Whether the pass also follows integers and booleans, through which no derivative passes.
        guessing: Whether the pass only guesses which point each entry belongs to. It then reads no derivative rules.
        place: The operations that enclose the program, from the outside in.
        traced: A cache of the programs traced for opaque operations. A loop's body is analysed several times.
    """

    order: int
    discrete: bool = False
    guessing: bool = False
    place: tuple[JaxprEqn, ...] = ()
    traced: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def follow(self, program: Any, inputs: Trails, constants: Constants | None = None) -> Trails:
        """Return the trails of a program's outputs, given those of its inputs."""
        body = body_of(program)
        constants = constants or Constants(program)
        known: dict[Any, Trail | None] = dict(zip(body.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> Trails:
            return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

        for eqn in body.eqns:
            trails = read(eqn.invars)
            if not any(trails):
                continue
            refs = [var for var in (*eqn.invars, *eqn.outvars) if isinstance(var.aval, jax.ref.AbstractRef)]
            if refs:
                # The operation may write anything to a mutable array, and may read anything from it.
                for var in (*refs, *eqn.outvars):
                    known[var] = self.trail(eqn, var, several(), trails, Status.MUTABLE)
            else:
                known.update(zip(eqn.outvars, self._step(eqn, trails, constants), strict=True))
        return read(body.outvars)

    def trail(
        self, eqn: JaxprEqn, var: Any, owners: Owners, sources: Trails, status: Status = Status.PROVEN
    ) -> Trail | None:
        """Return the trail of a variable that `eqn` computes from `sources`, or None if it depends on no point."""
        if not self._carries(var):
            return None
        present = [trail for trail in sources if trail]
        status = max([status, *(trail.status for trail in present)])
        is_from_source = any(owners is trail.owners for trail in present)
        if not is_from_source:
            owners = compact(owners)
        if owners.size == 1 and owners.item() == NOBODY and status == Status.PROVEN:
            return None
        shape = shape_of(var)
        if owners.ndim != len(shape):  # a scalar operand was broadcast
            owners = owners.reshape((1,) * len(shape))
        return Trail(owners, shape, status, present, (*self.place, eqn))

    def joined(self, eqn: JaxprEqn, var: Any, trails: Trails) -> Trail | None:
        """Return the trail of a variable that may be any one of several values."""
        owners = [trail.owners for trail in trails if trail]
        if not owners:
            return None
        return self.trail(eqn, var, join(*owners), trails)

    def _carries(self, var: Any) -> bool:
        """Return whether a variable can carry a dependence: it is not empty, and this pass follows its dtype."""
        return 0 not in shape_of(var) and (self.discrete or is_inexact(var.aval))

    def _step(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        """Return the trails of one operation's outputs."""
        name = eqn.primitive.name
        has_zero_derivative = name == "stop_gradient" or (name in _STEP_FUNCTIONS and not self.guessing)
        if self.order > 0 and has_zero_derivative:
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
        """Apply the operation's rule from `operations.py`."""
        name = eqn.primitive.name
        inputs = [
            trail.owners if trail else unowned(len(shape_of(atom)))
            for trail, atom in zip(trails, eqn.invars, strict=True)
        ]
        outputs = RULES[name](eqn, inputs, constants)
        if not isinstance(outputs, list):
            outputs = [outputs] * len(eqn.outvars)
        if self.guessing and name == "dynamic_slice" and is_mixed(outputs[0]) and not mixes(trails[0]):
            # An ODE solver reads its saved times at an unknown index. That says nothing about which point an entry of
            # the solution belongs to, so a guess ignores it.
            return [None]
        return [self.trail(eqn, var, owners, trails) for var, owners in zip(eqn.outvars, outputs, strict=True)]

    def _call(self, program: Any, arguments: Sequence[Any], trails: Trails, constants: Constants) -> Trails:
        """Analyse a nested program that is called with these atoms of the current program."""
        return self.follow(program, trails, Constants(program, constants, arguments))

    def _cond(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        """Analyse `lax.cond` or `lax.switch`. Each output may come from any branch, and depends on the branch index."""
        index, *operands = trails
        branches = eqn.params["branches"]
        platforms = eqn.params.get("branches_platforms") or [None] * len(branches)
        branch_outputs = [
            self._call(branch, eqn.invars[1:], operands, constants)
            for branch, platform in zip(branches, platforms, strict=True)
            if platform != ("mosaic",)  # `jnp.diagonal` has such a branch, which runs only within a TPU kernel
        ]
        return [
            self.joined(eqn, var, [index, *alternatives])
            for var, *alternatives in zip(eqn.outvars, *branch_outputs, strict=True)
        ]

    def _opaque(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
        """Analyse a `custom_jvp`, a `custom_vjp` or any other operation that has no rule."""
        if self.guessing or self.order == 0:
            outputs = self._by_body(eqn, trails, constants)
            if outputs is None:
                return self._by_shapes(eqn, trails, Status.GUESSED)
            # A primitive whose body mixes points by a matrix may be another library's linear solver. A guess assumes
            # that its matrix keeps the points independent.
            if self.guessing and "call_jaxpr" not in eqn.params and _mixes_by_matrix(outputs):
                return self._by_shapes(eqn, trails, Status.GUESSED)
            return outputs

        if eqn.primitive.name in ("custom_vjp_call", "custom_lin"):
            return self._by_shapes(eqn, trails, Status.REVERSE_ONLY)
        outputs = self._by_derivative(eqn, trails, constants)
        if outputs is None:
            return self._by_shapes(eqn, trails, Status.GUESSED)
        if any(map(mixes, trails)) or not _mixes_by_matrix(outputs):
            return outputs

        # The derivative rule seems to mix points by a matrix. But that may be a dense Jacobian whose off-diagonal
        # blocks are all zero, as in an implicit solver. The function's body then tells which point each entry belongs
        # to, though only as a guess.
        body_guesses = dataclasses.replace(self, guessing=True)._by_body(eqn, trails, constants)
        if body_guesses is None:
            return outputs
        shape_guesses = self._by_shapes(eqn, trails, Status.GUESSED)
        for position, trail in enumerate(outputs):
            guess = body_guesses[position] or shape_guesses[position]
            if trail and guess and mixes(trail):
                status = max(trail.status, Status.GUESSED)
                outputs[position] = Trail(filled(guess.owners), guess.shape, status, [guess, trail], guess.place)
        return outputs

    def _by_derivative(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails | None:
        """Analyse the program of an operation's `jax.jvp`. Return None if that program cannot be traced."""
        moving = tuple(trail is not None for trail in trails)
        program = self._trace_once(trace_derivative, eqn, moving)
        if program is None:
            return None
        jvp_constants = Constants(program, constants, eqn.invars)
        tangents: Trails = [trail for trail in trails if trail]
        fixed_primals: Trails = [None] * len(trails)
        floating = [position for position, var in enumerate(eqn.outvars) if is_inexact(var.aval)]
        count = len(floating)  # the program returns this many primal outputs, and then as many tangents

        # The first derivative is the value of the output tangent, as a function of the input tangents.
        first = dataclasses.replace(self, order=0).follow(program, fixed_primals + tangents, jvp_constants)
        contributions = [first[count:]]
        if self.order > 1:
            # Higher derivatives differentiate the whole rule, with respect to both the primals and the tangents.
            higher = dataclasses.replace(self, order=self.order - 1).follow(program, trails + tangents, jvp_constants)
            contributions += [higher[:count], higher[count:]]

        outputs: Trails = [None] * len(eqn.outvars)
        for position, *parts in zip(floating, *contributions, strict=True):
            outputs[position] = self.joined(eqn, eqn.outvars[position], parts)
        return outputs

    def _by_body(self, eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails | None:
        """Analyse the program that computes an operation's value. Return None if there is no such program."""
        program = eqn.params.get("call_jaxpr")
        if program is None:
            program = self._trace_once(trace_body, eqn)
        if program is None:
            return None
        return self._call(program, eqn.invars, trails, constants)

    def _by_shapes(self, eqn: JaxprEqn, trails: Trails, status: Status) -> Trails:
        """Guess the owners of an operation's outputs from the shapes alone, and give them this status."""
        inputs = [(trail.owners, trail.shape) for trail in trails if trail]
        outputs = []
        for var in eqn.outvars:
            guess = guess_from_shapes(inputs, shape_of(var))
            if not self.guessing:
                guess = filled(guess)
            outputs.append(self.trail(eqn, var, guess, trails, status))
        return outputs

    def _trace_once(self, trace: Callable[..., Any], eqn: JaxprEqn, *options: Any) -> Any:
        """Return `trace(eqn, *options)`, from the cache if possible."""
        key = (trace, id(eqn), *options)
        if key not in self.traced:
            self.traced[key] = trace(eqn, *options)
        return self.traced[key]


def _mixes_by_matrix(trails: Trails) -> bool:
    """Return whether these values are mixed, and a matrix operation made them or one of their mixed sources."""
    return any(trail.operation in _MATRIX_OPERATIONS for trail in ancestors(trails, mixes))
