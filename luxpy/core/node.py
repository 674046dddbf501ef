"""A layer as a node in the tree of a model: its children, and where they have their params and state."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import jax
from jax.typing import DTypeLike

from luxpy.backend import keys
from luxpy.core.edits import nest
from luxpy.core.errors import StructureError
from luxpy.core.trees import Path, Tree
from luxpy.core.value import FrozenDict, Value

MAX_DEPTH = 100


class Node(Value):
    """All of a `Layer` but its call. The checks around a call need no more than this, so they do not import `Layer`."""

    _lux_children: ClassVar[dict[Path, "Node"]]  # these two are each instance's own, but no fields
    _lux_depth: ClassVar[int]

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        """Return the arrays that train, as a dict. By default there is one entry a child."""
        return self._lux_from_children(key, lambda child, key: child.init_params(key, dtype))

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        """Return all that does not train, as a dict. By default there is one entry a child."""
        return self._lux_from_children(key, lambda child, key: child.init_state(key, dtype))

    def _lux_place(self, address: Path) -> Path:
        """Return where in params and state the child at `address`, a path through the fields, has its trees."""
        return address

    def _lux_from_children(self, key: jax.Array, make: Callable[["Node", jax.Array], Tree]) -> Tree:
        if () in self._lux_children:  # wrapping a layer does not change its initial weights
            return make(self._lux_children[()], key)
        children = enumerate(self._lux_children.items())
        return nest({path: make(child, keys.fold_in(key, index)) for index, (path, child) in children})

    def _lux_map_children(self, f: Callable[[Path, Any], "Node"]) -> Self:
        """Return a copy with `f(path, child)` in place of each child."""
        return self._lux_replace(
            **map_layers(lambda address, child: f(self._lux_place(address), child), self._lux_fields)
        )

    def _lux_seal(self, fields: Mapping[str, Any]) -> None:
        super()._lux_seal(fields)
        children: dict[Path, Node] = {}
        map_layers(lambda address, child: children.setdefault(self._lux_place(address), child), self._lux_fields)
        depth = 1 + max((child._lux_depth for child in children.values()), default=0)
        if depth > MAX_DEPTH:
            raise StructureError(
                f"expects layers nested at most {MAX_DEPTH} deep, but got {depth}. "
                "Put the layers side by side in one Chain, which can be of any length."
            )
        vars(self).update(_lux_children=children, _lux_depth=depth)


def positional_name(index: int) -> str:
    """Return the name of the child at a position, counted from 0."""
    return f"layer_{index + 1}"


def map_layers(f: Callable[[Path, Any], Any], value: Any, address: Path = ()) -> Any:
    """Apply `f` to each layer in a field, also within tuples and dicts."""
    if isinstance(value, Node):
        return f(address, value)
    if isinstance(value, dict | FrozenDict):
        return {name: map_layers(f, entry, (*address, name)) for name, entry in value.items()}
    if type(value) is tuple:
        return tuple(map_layers(f, entry, (*address, positional_name(i))) for i, entry in enumerate(value))
    return value


def walk(layer: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yield each path of a model once, in the model's order, with the outermost layer there."""
    yield path, layer
    for place, child in layer._lux_children.items():
        yield from (row for row in walk(child, path + place) if row[0] != path)
