"""Every way in which a checkpoint's tree differs from a template."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from luxpy.checkpoint.arrays import Node, Place, at
from luxpy.checkpoint.structure import children_of
from luxpy.core.errors import CheckpointError

_NUMBERS: dict[str, Any] = {
    "bool": jnp.bool,
    "int": jnp.signedinteger,
    "float": jnp.floating,
    "complex": jnp.complexfloating,
}


def check_match(saved: Node, like: Node) -> None:
    """Raise unless a file's tree matches a template."""
    if not (faults := list(differences(saved, like))):
        return
    entries = children_of(saved) if saved["type"] == "dict" else {}
    if matches := [key for key, entry in entries.items() if not any(differences(entry, like))]:
        match = matches[0]
        template = ", ".join(f"{key!r}: {'like' if key == match else '...'}" for key in entries)
        raise CheckpointError(
            f"expects the whole file to match `like`, but only its entry {match!r} does. Pass {{{template}}}."
        )
    raise CheckpointError(
        f"expects the file to match `like`, but found {len(faults)} difference{'s' * (len(faults) > 1)}:"
        + "".join(f"\n  {fault}" for fault in faults)
        + "\nBuild `like` as the saved tree was built, or leave it out to get the file's own tree."
    )


def differences(saved: Node, like: Node, place: Place = ()) -> Iterator[str]:
    """Yield one line for each path that is missing from the file, extra in it, or of another shape or type."""
    if like["type"] == "anything" or _stands_for(saved, like) or _stands_for(like, saved):
        return
    contrast = f"{at(place)}: the file has {_text(saved)}, and `like` has {_text(like)}"
    if {saved["type"], like["type"]} != {"dict", "object"} and _kind(saved) != _kind(like):
        yield f"wrong type{' and shape' * (_shapes_differ(saved, like))} at {contrast}"
        if not ("children" in saved and "children" in like and ("keys" in saved) == ("keys" in like)):
            return
    elif _shapes_differ(saved, like):
        yield f"wrong shape at {contrast}"
    found, wanted = children_of(saved), children_of(like)
    for key, child in wanted.items():
        if key in found:
            yield from differences(found[key], child, (*place, key))
        else:
            yield from _ends("missing from the file", child, (*place, key))
    for key, child in found.items():
        if key not in wanted:
            yield from _ends("extra in the file", child, (*place, key))
    if saved["type"] == like["type"] == "ParamVector":
        faults = list(differences(saved["layout"], like["layout"], place))
        if not faults and _slots(saved["layout"]) != _slots(like["layout"]):
            faults = [f"wrong order of the entries in the ParamVector at {at(place)}"]
        yield from faults


def _kind(node: Node) -> tuple[str, str | None]:
    detail = {"array": "dtype", "key": "impl", "object": "name"}.get(node["type"])
    return node["type"], node[detail] if detail else None


def _shapes_differ(a: Node, b: Node) -> bool:
    return all(node["type"] in ("array", "key", "slot") for node in (a, b)) and a["shape"] != b["shape"]


def _stands_for(array: Node, number: Node) -> bool:
    """Tell whether an array is what `jax.jit` or `jax.eval_shape` makes of a Python number."""
    if array["type"] != "array" or number["type"] not in _NUMBERS or array["shape"]:
        return False
    is_weak = array["kind"] == "jax weak" or array["dtype"] == "bool"
    return is_weak and jnp.issubdtype(getattr(jnp, array["dtype"], object), _NUMBERS[number["type"]])


def _slots(node: Node, place: Place = ()) -> list[Place]:
    places = [place] if node["type"] == "slot" else []
    for key, child in children_of(node).items():
        places += _slots(child, (*place, key))
    return places


def _ends(fault: str, node: Node, place: Place) -> Iterator[str]:
    """Yield a line for each leaf or empty node at or below a node."""
    if not node.get("children"):
        yield f"{fault}: {at(place)}, {_text(node)}"
    for key, child in children_of(node).items():
        yield from _ends(fault, child, (*place, key))


def _text(node: Node) -> str:
    kind, detail = _kind(node)
    if kind in ("array", "key", "slot"):
        return f"{'numbers' if kind == 'slot' else f'{detail} {kind}'} of shape {tuple(node['shape'])}"
    return detail or kind
