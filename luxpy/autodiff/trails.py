"""Trails: what the check knows about one value of a program.

A trail holds the value's owners, how reliable they are, and the trails of the values that it was computed from. So the
trails form a graph that leads back to the coordinates, in which the operation that causes a fault can be found.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from jax.extend.core import JaxprEqn

from luxpy.autodiff.owners import Owners, is_mixed


class Status(enum.IntEnum):
    """How reliable a value's owners are. The status of a result is at least the highest status of its inputs."""

    PROVEN = 0  # every operation that led to the value was analysed
    GUESSED = 1  # the owners of some operation were guessed
    REVERSE_ONLY = 2  # the value has passed through a `custom_vjp`
    MUTABLE = 3  # the value has passed through a mutable array


@dataclasses.dataclass(eq=False, slots=True)
class Trail:
    """How a value depends on the points, and how it was computed.

    Attributes:
        owners: The owners of the value's entries.
        shape: The value's full shape, to which `owners` broadcasts.
        status: How reliable `owners` is.
        sources: The trails of the inputs that the value was computed from.
        place: The enclosing operations (calls and loops) from the outside in, and last the one that made the value.
    """

    owners: Owners
    shape: tuple[int, ...]
    status: Status = Status.PROVEN
    sources: Sequence["Trail"] = dataclasses.field(default=(), repr=False)
    place: tuple[JaxprEqn, ...] = dataclasses.field(default=(), repr=False)

    @property
    def operation(self) -> str:
        """The name of the operation that made the value, or "" for an input of the program."""
        return self.place[-1].primitive.name if self.place else ""


Trails: TypeAlias = list[Trail | None]  # None stands for a value that depends on no point


def mixes(trail: Trail | None) -> bool:
    """Return whether some entry of a value depends on several points."""
    return trail is not None and is_mixed(trail.owners)


def ancestors(trails: Iterable[Trail | None], through: Callable[[Trail], bool] = bool) -> Iterator[Trail]:
    """Yield these trails and all their direct and indirect sources, once each.

    A trail for which `through` is false is skipped, and the search does not continue to its sources.
    """
    pending = [trail for trail in trails if trail]
    seen = set(pending)
    while pending:
        trail = pending.pop()
        if through(trail):
            yield trail
            pending += set(trail.sources) - seen
            seen.update(trail.sources)
