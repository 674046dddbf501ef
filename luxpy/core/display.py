"""Layers as text: on one line for messages, and as a tree for `repr`."""

import contextlib
import textwrap
from collections.abc import Mapping
from typing import Any

from luxpy.core.layout import count, layout
from luxpy.core.node import Node
from luxpy.core.value import call_text, show


def _holds_layers(value: Any) -> bool:
    entries = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
    return isinstance(value, Node) or any(map(_holds_layers, entries))


def _fits_a_line(layer: Node) -> bool:
    """Tell whether a layer is a leaf, or only wrappers around one."""
    return all(path == () and _fits_a_line(child) for path, child in layer._lux_children.items())


def label(layer: Node) -> str:
    """Write a layer on one line, without the children of a container."""
    name = type(layer).__name__
    if not _fits_a_line(layer):
        return f"{name}(...)"
    return call_text(name, [(keyword, show(value)) for keyword, value in layer._lux_arguments()])


def tree_text(layer: Node) -> str:
    """Write a layer with a line for each child, and the counts of parameters as comments."""
    return label(layer) if _fits_a_line(layer) else _text(layer) + _comment(layer)


def _text(value: Any) -> str:
    if not _holds_layers(value):
        return show(value)
    if isinstance(value, Mapping):
        return _block("{", [(f"{name!r}: ", entry) for name, entry in value.items()], "}")
    if isinstance(value, tuple):
        return _block("(", [("", entry) for entry in value], ")")
    if _fits_a_line(value):
        return label(value)
    # A child goes by the name that it has in params, so that paths can be read off the tree.
    names = {
        id(value._lux_fields.get(path[0])): path[0]
        for path in value._lux_children
        if path and path[0] in value._lux_fields
    }
    arguments = value._lux_arguments()
    if len(names) == len({path[:1] for path in value._lux_children}):
        arguments = [(keyword or names.get(id(entry)), entry) for keyword, entry in arguments]
    lines = [(f"{keyword}=" if keyword else "", entry) for keyword, entry in arguments]
    return _block(f"{type(value).__name__}(", lines, ")")


def _block(opening: str, entries: list[tuple[str, Any]], closing: str) -> str:
    lines = "".join(f"{prefix}{_text(entry)},{_comment(entry)}\n" for prefix, entry in entries)
    return f"{opening}\n{textwrap.indent(lines, '    ')}{closing}"


def _comment(value: Any) -> str:
    with contextlib.suppress(Exception):  # a layer whose init_params is broken must still print
        if isinstance(value, Node) and (size := count(layout(value, "params"))):
            return f"  # {size:,} parameter{'s' * (size != 1)}"
    return ""
