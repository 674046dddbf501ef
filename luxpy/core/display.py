"""Formatting a layer as text: on one line for messages, and as an indented tree for `repr`."""

import contextlib
import textwrap
from collections.abc import Mapping
from typing import Any

from luxpy.core.layout import count, layout
from luxpy.core.node import Node
from luxpy.core.value import call_text, show


def _holds_layers(value: Any) -> bool:
    """Return whether a field is a layer, or a dict or tuple that contains a layer."""
    if isinstance(value, Mapping):
        return any(map(_holds_layers, value.values()))
    if isinstance(value, tuple):
        return any(map(_holds_layers, value))
    return isinstance(value, Node)


def _fits_a_line(layer: Node) -> bool:
    """Return whether a layer has no children, or is a nest of wrappers around a layer that has none."""
    return all(path == () and _fits_a_line(child) for path, child in layer._lux_children.items())


def label(layer: Node) -> str:
    """Format a layer on one line. The children of a container are shown as `...`."""
    name = type(layer).__name__
    if not _fits_a_line(layer):
        return f"{name}(...)"
    return call_text(name, [(keyword, show(value)) for keyword, value in layer._lux_arguments()])


def tree_text(layer: Node) -> str:
    """Format a layer with one line for each child, and with parameter counts as comments."""
    return label(layer) if _fits_a_line(layer) else _text(layer) + _comment(layer)


def _text(value: Any) -> str:
    """Format a field, on several lines if it contains layers."""
    if not _holds_layers(value):
        return show(value)
    if isinstance(value, Mapping):
        return _block("{", [(f"{name!r}: ", entry) for name, entry in value.items()], "}")
    if isinstance(value, tuple):
        return _block("(", [("", entry) for entry in value], ")")
    if _fits_a_line(value):
        return label(value)
    # Show each child under its name in params, so that the reader can find its path in the printed tree.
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
    """Format `(prefix, value)` pairs as indented lines between two brackets."""
    lines = "".join(f"{prefix}{_text(entry)},{_comment(entry)}\n" for prefix, entry in entries)
    return f"{opening}\n{textwrap.indent(lines, '    ')}{closing}"


def _comment(value: Any) -> str:
    """Return the comment with a layer's parameter count, or "" if there is nothing to count."""
    with contextlib.suppress(Exception):  # a layer whose init_params is broken must still print
        size = count(layout(value, "params")) if isinstance(value, Node) else 0
        if size:
            noun = "parameter" if size == 1 else "parameters"
            return f"  # {size:,} {noun}"
    return ""
