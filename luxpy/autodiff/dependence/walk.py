"""The pass that carries owners through a traced program, including its calls, branches and opaque operations."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from luxpy.autodiff.dependence.constants import Constants
from luxpy.autodiff.dependence.lineage import Follower, Lineage, Lineages, Status, ancestors, mixes
from luxpy.autodiff.dependence.loops import follow_linear_solve, follow_scan, follow_while
from luxpy.autodiff.dependence.opaque import trace_body, trace_derivative
from luxpy.autodiff.dependence.operations import RULES
from luxpy.autodiff.dependence.owners import is_mixed, join, reduced, several, unowned
from luxpy.autodiff.dependence.shards import follow_shard_map
from luxpy.backend.jaxprs import body_of, is_inexact, live_equations, mutable_arrays, shape_of

# The operations that only call a program, each with the name of the parameter that holds the program.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr", "custom_vmap_call": "call"}
# The operations that run a program many times.
_LOOPS = {
    "while": follow_while,
    "scan": follow_scan,
    "custom_linear_solve": follow_linear_solve,
    "shard_map": follow_shard_map,
}
_ZERO_DERIVATIVE = {"ceil", "floor", "round", "sign", "stop_gradient"}
# These seem to mix points whenever their matrix spans several points, even if that matrix is block diagonal.
_MATRIX_OPERATIONS = {"dot_general", "triangular_solve", "custom_linear_solve"}


@dataclasses.dataclass(frozen=True)
class Walk(Follower):
    """One pass of the analysis through a program.

    Attributes:
        traced: A cache of the programs traced for opaque operations. A loop's body is analysed several times.
    """

    traced: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def follow(self, program: Any, inputs: Lineages, constants: Constants | None = None) -> Lineages:
        body = body_of(program)
        constants = constants or Constants(program)
        known: dict[Any, Lineage | None] = dict(zip(body.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> Lineages:
            return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

        for eqn in live_equations(body):
            lineages = read(eqn.invars)
            if not any(lineages):
                continue
            if refs := mutable_arrays(eqn):
                # The operation may write anything to a mutable array, and may read anything from it.
                for var in (*refs, *eqn.outvars):
                    known[var] = self.derived(eqn, var, several(), lineages, Status.MUTABLE)
            else:
                known.update(zip(eqn.outvars, self._step(eqn, lineages, constants), strict=True))
        return read(body.outvars)

    def _step(self, eqn: JaxprEqn, lineages: Lineages, constants: Constants) -> Lineages:
        """Return the lineages of one operation's outputs."""
        name = eqn.primitive.name
        if self.order > 0 and name in _ZERO_DERIVATIVE:
            return [None]
        if not any(self.carries(var) for var in eqn.outvars):
            return [None] * len(eqn.outvars)
        if name in RULES:
            return self._by_rule(eqn, lineages, constants)

        inside = dataclasses.replace(self, place=(*self.place, eqn))
        if name in _CALLS:
            return inside._call(eqn.params[_CALLS[name]], eqn.invars, lineages, constants)
        if name in _LOOPS:
            return _LOOPS[name](inside, eqn, lineages, constants)
        if name == "cond":
            return inside._cond(eqn, lineages, constants)
        return inside._opaque(eqn, lineages, constants)

    def _by_rule(self, eqn: JaxprEqn, lineages: Lineages, constants: Constants) -> Lineages:
        """Apply the operation's rule from `operations.py`."""
        name = eqn.primitive.name
        inputs = [
            lineage.owners if lineage else unowned(len(shape_of(atom)))
            for lineage, atom in zip(lineages, eqn.invars, strict=True)
        ]
        outputs = RULES[name](eqn, inputs, constants)
        if not isinstance(outputs, list):
            outputs = [outputs] * len(eqn.outvars)
        return [self.derived(eqn, var, owners, lineages) for var, owners in zip(eqn.outvars, outputs, strict=True)]

    def _call(self, program: Any, arguments: Sequence[Any], lineages: Lineages, constants: Constants) -> Lineages:
        """Analyse a nested program that is called with these atoms of the current program."""
        return self.follow(program, lineages, Constants(program, constants, arguments))

    def _cond(self, eqn: JaxprEqn, lineages: Lineages, constants: Constants) -> Lineages:
        """Analyse `lax.cond` or `lax.switch`. Each output may come from any branch, and depends on the branch index."""
        index, *operands = lineages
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

    def _opaque(self, eqn: JaxprEqn, lineages: Lineages, constants: Constants) -> Lineages:
        """Analyse a `custom_jvp`, a `custom_vjp` or any other operation that has no rule."""
        if self.order == 0:
            return self._by_body(eqn, lineages, constants) or self._unread(eqn, lineages)
        if eqn.primitive.name in ("custom_vjp_call", "custom_lin"):
            return self._unknown(eqn, lineages, Status.REVERSE_ONLY)
        outputs = self._by_derivative(eqn, lineages, constants)
        if outputs is None:
            return self._unread(eqn, lineages)
        # A rule that mixes points by a matrix may hold a dense Jacobian whose off-diagonal blocks are all zero, as an
        # implicit solver does.
        if _mixes_by_matrix(outputs) and not any(map(mixes, lineages)):
            return self._unknown(eqn, lineages, max(output.status for output in outputs if output))
        return outputs

    def _by_derivative(self, eqn: JaxprEqn, lineages: Lineages, constants: Constants) -> Lineages | None:
        """Analyse the program of an operation's `jax.jvp`. Return None if that program cannot be traced."""
        moving = tuple(lineage is not None for lineage in lineages)
        program = self._trace_once(trace_derivative, eqn, moving)
        if program is None:
            return None
        jvp_constants = Constants(program, constants, eqn.invars)
        tangents: Lineages = [lineage for lineage in lineages if lineage]
        fixed_primals: Lineages = [None] * len(lineages)
        floating = [position for position, var in enumerate(eqn.outvars) if is_inexact(var.aval)]
        count = len(floating)  # the program returns this many primal outputs, and then as many tangents

        # The first derivative is the value of the output tangent, as a function of the input tangents.
        first = dataclasses.replace(self, order=0).follow(program, fixed_primals + tangents, jvp_constants)
        contributions = [first[count:]]
        if self.order > 1:
            # Higher derivatives differentiate the whole rule, with respect to both the primals and the tangents.
            higher = dataclasses.replace(self, order=self.order - 1).follow(program, lineages + tangents, jvp_constants)
            contributions += [higher[:count], higher[count:]]

        outputs: Lineages = [None] * len(eqn.outvars)
        for position, *parts in zip(floating, *contributions, strict=True):
            outputs[position] = self.joined(eqn, eqn.outvars[position], parts)
        return outputs

    def _by_body(self, eqn: JaxprEqn, lineages: Lineages, constants: Constants) -> Lineages | None:
        """Analyse the program that computes an operation's value. Return None if there is no such program."""
        program = eqn.params.get("call_jaxpr")
        if program is None:
            program = self._trace_once(trace_body, eqn)
        if program is None:
            return None
        return self._call(program, eqn.invars, lineages, constants)

    def _unread(self, eqn: JaxprEqn, lineages: Lineages) -> Lineages:
        """Analyse an operation of which nothing is known, except that a pure function depends only on its inputs."""
        owner = join(*(reduced(source.owners, range(source.owners.ndim)) for source in lineages if source))
        if eqn.effects or is_mixed(owner):
            return self._unknown(eqn, lineages)
        return [self.derived(eqn, var, owner, lineages) for var in eqn.outvars]

    def _unknown(self, eqn: JaxprEqn, lineages: Lineages, status: Status = Status.UNKNOWN) -> Lineages:
        """Return outputs whose owners are unknown. They count as mixed if an input is."""
        owners = several() if any(map(mixes, lineages)) else unowned(0)
        return [self.derived(eqn, var, owners, lineages, max(status, Status.UNKNOWN)) for var in eqn.outvars]

    def _trace_once(self, trace: Callable[..., Any], eqn: JaxprEqn, *options: Any) -> Any:
        """Return `trace(eqn, *options)`, from the cache if possible."""
        key = (trace, id(eqn), *options)
        if key not in self.traced:
            self.traced[key] = trace(eqn, *options)
        return self.traced[key]


def is_readable(eqn: JaxprEqn) -> bool:
    """Return whether the analysis surely has the means to follow the values through an operation.

    A `while_loop` does not count. All points share its test, and only its author knows whether that changes a result.
    """
    name = eqn.primitive.name
    has_rule = name in (*RULES, *_CALLS, *_LOOPS, "cond", "custom_jvp_call") and name != "while"
    # An operation without inputs, such as `iota`, or without outputs, such as a print, passes nothing on.
    return has_rule or not (eqn.invars and eqn.outvars)


def _mixes_by_matrix(lineages: Lineages) -> bool:
    """Return whether these values are mixed, and a matrix operation made them or one of their mixed sources."""
    return any(lineage.operation in _MATRIX_OPERATIONS for lineage in ancestors(lineages, mixes))
