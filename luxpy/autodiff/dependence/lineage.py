"""What the analysis knows about one value of a program.

A lineage holds the value's owners, how reliable they are, and the lineages of the values that it was computed from. So
the lineages form a graph that leads back to the inputs, in which the operation that causes a fault can be found.
"""

import abc
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend.core import JaxprEqn

from luxpy.autodiff.dependence.constants import Constants
from luxpy.autodiff.dependence.owners import NOBODY, Owners, compact, is_mixed, join
from luxpy.backend.jaxprs import is_inexact, shape_of


class Status(enum.IntEnum):
    """How reliable a value's owners are. The status of a result is at least the highest status of its inputs."""

    PROVEN = 0  # every operation that led to the value was analysed
    UNKNOWN = 1  # some operation could not be analysed, so the value may depend on any other point too
    REVERSE_ONLY = 2  # the value has passed through a `custom_vjp`
    MUTABLE = 3  # the value has passed through a mutable array


@dataclasses.dataclass(eq=False, slots=True)
class Lineage:
    """How a value depends on the points, and how it was computed.

    Attributes:
        owners: The owners of the value's entries.
        shape: The value's full shape, to which `owners` broadcasts.
        status: How reliable `owners` is.
        sources: The lineages of the inputs that the value was computed from.
        place: The enclosing operations (calls and loops) from the outside in, and last the one that made the value.
    """

    owners: Owners
    shape: tuple[int, ...]
    status: Status = Status.PROVEN
    sources: Sequence["Lineage"] = dataclasses.field(default=(), repr=False)
    place: tuple[JaxprEqn, ...] = dataclasses.field(default=(), repr=False)

    @property
    def operation(self) -> str:
        """The name of the operation that made the value, or "" for an input of the program."""
        return self.place[-1].primitive.name if self.place else ""


Lineages: TypeAlias = list[Lineage | None]  # None stands for a value that depends on no point


def mixes(lineage: Lineage | None) -> bool:
    """Return whether some entry of a value depends on several points."""
    return lineage is not None and is_mixed(lineage.owners)


def ancestors(lineages: Iterable[Lineage | None], through: Callable[[Lineage], bool] = bool) -> Iterator[Lineage]:
    """Yield these lineages and all their direct and indirect sources, once each.

    A lineage for which `through` is false is skipped, and the search does not continue to its sources.
    """
    pending = [lineage for lineage in lineages if lineage]
    seen = set(pending)
    while pending:
        lineage = pending.pop()
        if through(lineage):
            yield lineage
            pending += set(lineage.sources) - seen
            seen.update(lineage.sources)


@dataclasses.dataclass(frozen=True)
class Follower(abc.ABC):
    """The settings of one pass through a program, and how that pass makes lineages.

    Attributes:
        order: The order of the highest derivative that will be taken. With 0, the pass follows values instead of
            derivatives, so it ignores `stop_gradient` and the rule of a `custom_jvp`.
        discrete: Whether the pass also follows integers and booleans, through which no derivative passes.
        place: The operations that enclose the program, from the outside in.
    """

    order: int
    discrete: bool = False
    place: tuple[JaxprEqn, ...] = ()

    @abc.abstractmethod
    def follow(self, program: Any, inputs: Lineages, constants: Constants | None = None) -> Lineages:
        """Return the lineages of a program's outputs, given those of its inputs."""

    def derived(
        self, eqn: JaxprEqn, var: Any, owners: Owners, sources: Lineages, status: Status = Status.PROVEN
    ) -> Lineage | None:
        """Return the lineage of a variable that `eqn` computes from `sources`, or None if it depends on no point."""
        if not self.carries(var):
            return None
        present = [lineage for lineage in sources if lineage]
        status = max([status, *(lineage.status for lineage in present)])
        is_from_source = any(owners is lineage.owners for lineage in present)
        if not is_from_source:
            owners = compact(owners)
        if owners.size == 1 and owners.item() == NOBODY and status == Status.PROVEN:
            return None
        shape = shape_of(var)
        if owners.ndim != len(shape):  # a scalar operand was broadcast
            owners = owners.reshape((1,) * len(shape))
        return Lineage(owners, shape, status, present, (*self.place, eqn))

    def joined(self, eqn: JaxprEqn, var: Any, lineages: Lineages) -> Lineage | None:
        """Return the lineage of a variable that may be any one of several values."""
        owners = [lineage.owners for lineage in lineages if lineage]
        if not owners:
            return None
        return self.derived(eqn, var, join(*owners), lineages)

    def carries(self, var: Any) -> bool:
        """Return whether a variable can carry a dependence: it is not empty, and this pass follows its dtype."""
        return 0 not in shape_of(var) and (self.discrete or is_inexact(var.aval))
