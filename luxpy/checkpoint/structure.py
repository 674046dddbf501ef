"""A tree's structure as JSON nodes, and back.

A node is a dict with a `type`. A container has `children`, and `keys` unless they go by position. The types are the
fixed set below: nothing that a file names is ever imported, looked up or called.
"""

import collections
import dataclasses
import itertools
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from luxpy.checkpoint.arrays import ARRAYS, Node, Place, array_node, at, check_readable, restore, tensor_of
from luxpy.checkpoint.container import MAX_DEPTH, Tensor, damaged, is_shape
from luxpy.core.errors import CheckpointError
from luxpy.core.modes import Mode
from luxpy.core.padded import Padded
from luxpy.core.trees import Tree, describe, dotted
from luxpy.core.vector import ParamVector, _Layout

_BITS = re.compile("[0-9a-f]{16}")


@dataclasses.dataclass(frozen=True)
class _Slot:
    """A leaf of a ParamVector's layout."""

    shape: tuple[int, ...]


def children_of(node: Node) -> dict[str | int, Node]:
    """Return a node's children by key or position. A leaf has none."""
    children = node.get("children", [])
    return dict(zip(node.get("keys", range(len(children))), children, strict=True))


def _plain_key(key: Any) -> Any:
    return key.item() if isinstance(key, np.integer | np.str_) else key


def _open(tree: Tree) -> tuple[dict[Any, Tree], Any] | None:
    """Return a pytree node's children by name, and the treedef that puts them together again. None for a leaf."""
    if type(tree) is dict:  # JAX would sort the keys
        return {_plain_key(key): child for key, child in tree.items()}, None
    visits = itertools.count()
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda _: next(visits) > 0)
    if pairs and pairs[0][0] == ():
        return None
    names = [_plain_key(getattr(key, "key", getattr(key, "idx", dotted((key,))))) for (key,), _ in pairs]
    names = [name if type(name) is int else str(name) for name in names]
    keys = names if len(set(names)) == len(names) else range(len(names))
    return dict(zip(keys, (child for _, child in pairs), strict=True)), structure


def outline(tree: Tree, on_array: Callable[[Any, Place], Node], place: Place = (), *, template: bool = False) -> Node:
    """Return the node for a tree. A template may also hold `...`, which matches anything."""
    if len(place) > MAX_DEPTH:
        raise CheckpointError(
            f"expects a tree at most {MAX_DEPTH} levels deep, but got a deeper one at {at(place[:3])}. "
            "Check that it does not contain itself."
        )
    if isinstance(tree, ARRAYS) and not isinstance(tree, str):
        return on_array(tree, place)
    if (leaf := _leaf_node(_plain_key(tree))) is not None:
        return leaf
    if template and tree is ...:
        return {"type": "anything"}
    if (opened := _open(tree)) is None:
        raise CheckpointError(
            f"expects arrays, numbers, strings and pytrees of them, but got {describe(tree)} at {at(place)}. "
            "Convert it, or leave it out: a checkpoint holds no code."
        )
    node: Node = {"type": type(tree).__name__}
    if type(tree) not in (dict, list, tuple, Padded, ParamVector):
        node = {"type": "object", "name": type(tree).__name__}
    if type(tree) not in (list, tuple):
        node["keys"] = list(opened[0])
    node["children"] = []
    for key, child in opened[0].items():
        if type(key) not in (str, int):
            raise CheckpointError(f"expects str or int keys, but got {key!r} in the dict at {at(place)}. Convert it.")
        node["children"].append(outline(child, on_array, (*place, key), template=template))
    if type(tree) is ParamVector:
        structure, shapes = tree._layout
        node["layout"] = outline(jax.tree.unflatten(structure, map(_Slot, shapes)), on_array, (*place, "layout"))
    return node


def _leaf_node(value: Any) -> Node | None:
    if value is None:
        return {"type": "None"}
    if type(value) in (bool, int, str):
        return {"type": type(value).__name__, "value": value}
    if type(value) is float:
        return {"type": "float", "bits": _bits(value)}
    if type(value) is complex:
        return {"type": "complex", "real": _bits(value.real), "imag": _bits(value.imag)}
    if type(value) is Mode:
        return {"type": "Mode", "training": bool(value.training)}
    return {"type": "slot", "shape": list(value.shape)} if type(value) is _Slot else None


def _bits(number: float) -> str:
    return struct.pack(">d", number).hex()


def _number(bits: str) -> float:
    return struct.unpack(">d", bytes.fromhex(bits))[0]


def take_apart(tree: Tree) -> tuple[Node, dict[str, Tensor], dict[str, Any]]:
    """Return a tree's node, and under the same names its tensors and the arrays for them."""
    tensors: dict[str, Tensor] = {}
    arrays: dict[str, Any] = {}

    def on_array(leaf: Any, place: Place) -> Node:
        check_readable(leaf, place)
        node = array_node(leaf, place)
        name = stem = dotted(place).encode(errors="backslashreplace").decode() or "value"
        while name in tensors or name == "__metadata__":
            name = f"{stem}#{len(tensors)}" if name == stem else f"{name}#"
        if (tensor := tensor_of(node)) is None:
            raise CheckpointError(f"expects shapes within the format's limits, but got {leaf.shape} at {at(place)}.")
        tensors[name], arrays[name] = tensor, leaf
        return {**node, "tensor": name}

    return outline(tree, on_array), tensors, arrays


def check_outline(node: Any, tensors: Mapping[str, Tensor]) -> None:
    """Raise unless a node from a file is well formed, and uses each tensor once."""
    unused = dict(tensors)
    _check(node, unused, (), in_layout=False)
    if unused:
        raise damaged(f"its tensor {next(iter(unused))!r} has no place in its tree")


def _check(node: Any, unused: dict[str, Tensor], place: Place, *, in_layout: bool) -> None:
    match node:
        case {"type": "list" | "tuple", "children": list()}:
            valid = "keys" not in node
        case {"type": "dict" | "object" | "Padded" | "ParamVector" as kind, "keys": list(keys), "children": list(rest)}:
            valid = all(type(key) in (str, int) for key in keys) and len(set(keys)) == len(keys) == len(rest)
            valid &= keys == {"Padded": ["values", "mask"], "ParamVector": ["data"]}.get(kind, keys)
            valid &= (
                isinstance(node.get("name"), str) if kind == "object" else not (in_layout and kind == "ParamVector")
            )
            if valid and in_layout and kind == "dict":  # slots are in JAX's order
                valid = len(set(map(type, keys))) < 2 and keys == sorted(keys)
        case {"children": _} | {"keys": _}:
            valid = False
        case {"type": "array" | "key", "tensor": str(name)}:
            valid = not in_layout and name in unused and unused.pop(name) == tensor_of(node)
        case {"type": "slot", "shape": shape}:
            valid = in_layout and is_shape(shape)
        case {"type": "None"} | {"type": "Mode", "training": bool()}:
            valid = True
        case {"type": "bool" | "int" | "str" as kind, "value": value}:
            valid = not in_layout and type(value).__name__ == kind
        case {"type": "float", "bits": str(bits)}:
            valid = not in_layout and bool(_BITS.fullmatch(bits))
        case {"type": "complex", "real": str(real), "imag": str(imag)}:
            valid = not in_layout and bool(_BITS.fullmatch(real) and _BITS.fullmatch(imag))
        case _:
            valid = False
    if not valid or len(place) > MAX_DEPTH:
        raise damaged(f"its tree has a node at {at(place)} that is malformed or over the limits")
    for key, child in children_of(node).items():
        _check(child, unused, (*place, key), in_layout=in_layout)
    if node["type"] == "ParamVector":
        _check(node.get("layout"), unused, (*place, "layout"), in_layout=True)


def build(node: Node, like: Tree, buffers: dict[str, np.ndarray], place: Place = (), *, layout: bool = False) -> Tree:
    """Make the tree for a checked node, using up `buffers`. `like` is a template that matches it, or `...`."""
    match node["type"]:
        case "array" | "key":
            return restore(node, buffers.pop(node["tensor"]), like, place)
        case "None":
            return None
        case "bool" | "int" | "str":
            return node["value"]
        case "float":
            return _number(node["bits"])
        case "complex":
            return complex(_number(node["real"]), _number(node["imag"]))
        case "Mode":
            return Mode(node["training"])
        case "slot":
            return _Slot(tuple(node["shape"]))
    likes, structure = (None if like is ... else _open(like)) or ({}, None)
    children = {}
    for key, child in children_of(node).items():
        children[key] = build(child, likes.get(key, ...), buffers, (*place, key), layout=layout)
    if structure is not None:
        return jax.tree.unflatten(structure, [children[key] for key in likes])
    match node["type"]:
        case "list":
            return list(children.values())
        case "tuple":
            return tuple(children.values())
        case "Padded":
            return Padded.tree_unflatten(None, children.values())
        case "ParamVector":
            slots, structure = jax.tree.flatten(build(node["layout"], ..., buffers, place, layout=True))
            return ParamVector.tree_unflatten(_Layout(structure, tuple(s.shape for s in slots)), children.values())
        case "object" if layout:  # JAX would sort a dict's fields, and so deal the vector's numbers out wrongly
            return collections.OrderedDict(children)
    return children
