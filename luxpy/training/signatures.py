"""Reading from a user's function which further arguments it asks for."""

import contextlib
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any


def signature_of(f: Callable[..., Any]) -> inspect.Signature | None:
    """Return what `f` must be called with, or None if it has no signature to read.

    A decorator that takes `*args` or `**kwargs` hands them on, so the function inside it decides.
    """
    with contextlib.suppress(TypeError, ValueError):
        own = inspect.signature(f, follow_wrapped=False)
        if all(entry.kind not in (entry.VAR_POSITIONAL, entry.VAR_KEYWORD) for entry in own.parameters.values()):
            return own
    with contextlib.suppress(TypeError, ValueError):
        return inspect.signature(f)
    return None


def asks_for(f: Callable[..., Any], name: str, *, after: int) -> bool:
    """Tell whether `f` needs a keyword `name`, beside the `after` arguments that it gets by position."""
    signature = signature_of(f)
    if signature is None or name not in signature.parameters:
        return False
    entry = signature.parameters[name]
    comes_later = entry.kind is Parameter.POSITIONAL_OR_KEYWORD and list(signature.parameters).index(name) >= after
    is_needed = entry.default is Parameter.empty and (comes_later or entry.kind is Parameter.KEYWORD_ONLY)
    return is_needed and accepts(f, after, name)  # a decorator that cannot hand it on fills it in itself


def accepts(f: Callable[..., Any], positional: int, *keywords: str) -> bool:
    """Tell whether `f` can be called with these arguments. A decorator is trusted to fill in what else is needed."""
    try:
        own = inspect.signature(f, follow_wrapped=False)
    except (TypeError, ValueError):  # it has no signature to read
        return True
    try:
        own.bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
