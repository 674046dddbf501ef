"""The check that given params and state have the entries and shapes that `setup` would create."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from luxpy.backend.leaves import is_key
from luxpy.core.errors import LuxError, ShapeError, StructureError, suggestion
from luxpy.core.layout import _sized, layout, owner
from luxpy.core.modes import Mode
from luxpy.core.node import Node
from luxpy.core.trees import Path, Tree, describe, dotted
from luxpy.core.vector import as_tree

_FROM_SETUP = "Pass the params and state that `lux.setup(seed, model)` returns for this model."


class _Fault(NamedTuple):
    """One mismatch: the type of error to raise, the path of the entry, and two parts of the message."""

    kind: type[LuxError]
    path: Path
    complaint: str
    fix: str = _FROM_SETUP


def _faults(expected: Tree, given: Tree, path: Path) -> Iterator[_Fault]:
    """Yield each mismatch between the pytree `given` and the layout `expected`."""
    if isinstance(expected, Mapping):
        given = as_tree(given)
        if not isinstance(given, Mapping):
            yield _Fault(StructureError, path, f"to be {describe(expected)}, but got {describe(given)}")
        elif given.keys() != expected.keys():
            yield _key_fault(expected, given, path)
        else:
            for name, entry in expected.items():
                yield from _faults(entry, given[name], (*path, name))
    elif isinstance(expected, list | tuple):
        if not isinstance(given, list | tuple) or len(given) != len(expected):
            yield _Fault(StructureError, path, f"to be {describe(expected)}, but got {describe(given)}")
        else:
            for index, entry in enumerate(expected):
                yield from _faults(entry, given[index], (*path, str(index)))
    elif isinstance(expected, Mode):
        if not isinstance(given, Mode):
            fix = "Change modes with lux.testmode and lux.trainmode."
            yield _Fault(StructureError, path, f"to be a Mode, but got {describe(given)}", fix)
    elif isinstance(expected, jax.ShapeDtypeStruct):
        if not (_sized(given) or isinstance(given, int | float | complex)):
            fix = "Convert the list with jnp.asarray." if isinstance(given, list) else _FROM_SETUP
            yield _Fault(StructureError, path, f"to be {describe(expected)}, but got {describe(given)}", fix)
            return
        shape = np.shape(given)
        if shape != expected.shape and not is_key(expected):
            is_transposed = shape[::-1] == expected.shape
            fix = "Transpose it, because weights have shape (in, out)." if is_transposed else _FROM_SETUP
            yield _Fault(ShapeError, path, f"to have shape {expected.shape}, but got {shape}", fix)


def _key_fault(expected: Mapping[str, Any], given: Mapping[str, Any], path: Path) -> _Fault:
    """Describe the missing and the unknown keys of a dict."""
    missing = [name for name in expected if name not in given]
    extra = [name for name in given if name not in expected]
    found = []
    if missing:
        found.append(f"{missing[:8]} missing")
    if extra:
        found.append(f"{extra[:8]} unknown")
    hint = suggestion(extra[0], missing or expected).lstrip() if extra else ""
    complaint = f"to be {describe(expected)}, but got a dict with {' and '.join(found)}"
    return _Fault(StructureError, path, complaint, hint or _FROM_SETUP)


def _first_fault(layer: Node, kind: str, given: Tree) -> _Fault | None:
    return next(_faults(layout(layer, kind), given, ()), None)


def check_trees(layer: Node, params: Tree, state: Tree) -> None:
    """Raise unless params and state have the entries and shapes that `setup` gives this layer."""
    for kind, given in (("params", params), ("state", state)):
        fault = _first_fault(layer, kind, given)
        if fault is None:
            continue
        if not _first_fault(layer, "params", state) and not _first_fault(layer, "state", params):
            raise StructureError(
                "expects params and then state, but got them swapped. Call it as `layer(x, params, state)`."
            )
        culprit, place = owner(layer, fault.path)
        entry = dotted((kind, *fault.path[len(place) :]))
        error = fault.kind(f"expects `{entry}` {fault.complaint}. {fault.fix}")
        vars(error)["_culprit"] = culprit, place  # the guard in calls.py names this layer in the message
        raise error


def has_layout(layer: Node, kind: str, value: Any) -> bool:
    """Return whether a value has the entries and shapes of a layer's `"params"` or `"state"`."""
    return _first_fault(layer, kind, value) is None
