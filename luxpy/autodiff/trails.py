"""Trails: a value's owners, with how far they can be trusted and the way back to the coordinates."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from jax.extend.core import JaxprEqn

from luxpy.autodiff.owners import Owners, is_mixed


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

    @property
    def operation(self) -> str:
        """The name of the operation that made the value."""
        return self.place[-1].primitive.name if self.place else ""


Trails: TypeAlias = list[Trail | None]  # None is a value that depends on no point


def mixes(trail: Trail | None) -> bool:
    """Tell whether some entry of a value depends on several points."""
    return trail is not None and is_mixed(trail.owners)


def ancestors(trails: Iterable[Trail | None], through: Callable[[Trail], bool] = bool) -> Iterator[Trail]:
    """Yield these trails and all that they came from, going back only through those that pass a test."""
    pending = [trail for trail in trails if trail]
    seen = set(pending)
    while pending:
        trail = pending.pop()
        if through(trail):
            yield trail
            pending += set(trail.sources) - seen
            seen.update(trail.sources)
