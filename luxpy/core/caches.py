"""Remembering what was found out about a layer, for as long as the layer lives."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def cached_by_layer(f: F) -> F:
    """Cache `f(layer, *options)` without keeping the layer alive, since its functions may close over a user's data."""
    results: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    @functools.wraps(f)
    def cached(layer: Any, *options: Any) -> Any:
        known = results.setdefault(layer, {})
        if options not in known:
            known[options] = f(layer, *options)
        return known[options]

    return cast(F, cached)
