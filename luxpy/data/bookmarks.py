"""How far `fit` has read each iterator that a training with a checkpoint has used.

A resumed training skips the batches that it has already trained on. That is right for a new iterator. But in the same
process, the user may pass the iterator that was being read before, which is already past those batches. A *bookmark*
remembers the position of each iterator, so that no batch is skipped twice.
"""

import dataclasses
import sys
import weakref
from typing import Any

from luxpy.data.protocol import Description


@dataclasses.dataclass
class Bookmark:
    """The position of an iterator.

    Attributes:
        read: The number of batches that all calls of `fit` have read.
        offsets: For the checkpoint of each training, the step that the next batch belongs to, minus `read`.
        descriptions: For the checkpoint of each training, the description of the iterator when that training began.
    """

    read: int = 0
    offsets: dict[str, int] = dataclasses.field(default_factory=dict)
    descriptions: dict[str, Description] = dataclasses.field(default_factory=dict)


_bookmarks: dict[int, Bookmark] = {}  # by the id of the iterator
# Iterators that do not support weak references are kept alive here, so that no other object gets their id.
_held: dict[int, Any] = {}


def bookmark_of(data: Any) -> Bookmark:
    """Return the bookmark that is kept for an iterator, or else a new one."""
    return _bookmarks.get(id(data), Bookmark())


def keep(iterator: Any, bookmark: Bookmark) -> None:
    """Keep a bookmark for as long as its iterator is in use."""
    key = id(iterator)
    if key not in _bookmarks:
        _bookmarks[key] = bookmark
        try:
            weakref.finalize(iterator, _bookmarks.pop, key)
        except TypeError:  # the iterators of built-in containers and of itertools have no weak references
            _held[key] = iterator


def forget_unused_iterators() -> None:
    """Release the iterators that only this module refers to, so that their data can be freed."""
    for key in list(_held):
        if sys.getrefcount(_held[key]) <= 2:  # one reference is the dict's, and one is the argument's
            del _bookmarks[key], _held[key]
