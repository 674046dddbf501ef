"""How far a training with a checkpoint has read each iterator.

A resumed training skips the batches that it has already trained on. That is right for a new iterator. But in the same
process, the user may pass the iterator that was being read before, which is already past those batches. A *bookmark*
remembers the position of each iterator, so that no batch is skipped twice.
"""

import dataclasses
import sys
import weakref
from typing import Any


@dataclasses.dataclass
class Bookmark:
    """The position of an iterator: the `run.step` that its next batch is for, or None if no batch has been read."""

    step: int | None = None


_bookmarks: dict[int, Bookmark] = {}  # by the id of the iterator
# Iterators that do not support weak references are kept alive here, so that no other object gets their id.
_held: dict[int, Any] = {}


def bookmark_of(iterator: Any) -> Bookmark:
    """Return an iterator's bookmark, which is created at the first call."""
    key = id(iterator)
    if key not in _bookmarks:
        _bookmarks[key] = Bookmark()
        try:
            weakref.finalize(iterator, _bookmarks.pop, key)
        except TypeError:  # the iterators of built-in containers and of itertools have no weak references
            _held[key] = iterator
    return _bookmarks[key]


def forget_unused_iterators() -> None:
    """Release the iterators that only this module refers to, so that their data can be freed."""
    for key in list(_held):
        if sys.getrefcount(_held[key]) <= 2:  # one reference is the dict's, and one is the argument's
            del _bookmarks[key], _held[key]
