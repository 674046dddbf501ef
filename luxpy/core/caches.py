"""A cache for results that depend only on a layer. An entry is dropped when its layer is freed."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def cached_by_layer(f: F) -> F:
    """Cache `f(layer, *options)`. The layer is held weakly, because its functions may close over large data."""
    results: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    @functools.wraps(f)
    def cached(layer: Any, *options: Any) -> Any:
        known = results.setdefault(layer, {})
        if options not in known:
            known[options] = f(layer, *options)
        return known[options]

    return cast(F, cached)
