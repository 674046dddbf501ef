"""How far each iterator has been read by a training with a checkpoint.

A resumed training passes over the batches that it has had. An iterator that it was reading before is past them already.
"""

import dataclasses
import sys
import weakref
from typing import Any


@dataclasses.dataclass
class Bookmark:
    """The step of the run that an iterator's next batch is for, or None if no batch was read yet."""

    step: int | None = None


_bookmarks: dict[int, Bookmark] = {}
_held: dict[int, Any] = {}  # the iterators that take no weak reference, so that no other object gets their id


def bookmark_of(iterator: Any) -> Bookmark:
    """Return an iterator's bookmark."""
    key = id(iterator)
    if key not in _bookmarks:
        _bookmarks[key] = Bookmark()
        try:
            weakref.finalize(iterator, _bookmarks.pop, key)
        except TypeError:  # those of Python's own containers and of itertools
            _held[key] = iterator
    return _bookmarks[key]


def forget_unused_iterators() -> None:
    """Let go of the iterators, and so of their data, that only this module still holds."""
    for key in list(_held):
        if sys.getrefcount(_held[key]) <= 2:  # the entry, and the argument of this very call
            del _bookmarks[key], _held[key]
