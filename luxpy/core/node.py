"""A layer as a node of the model's tree: its children, and the paths of their params and state."""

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
    """The part of `Layer` that does not involve calling it.

    The guard around a call needs only this class, which avoids an import cycle with `Layer`.

    An *address* is the path to a child through the layer's fields. A *place* is the path to the child's entries in
    params and state. The two are equal unless a subclass overrides `_lux_place`. `_lux_children` is keyed by place.
    """

    # These are instance attributes. `ClassVar` keeps them from becoming dataclass fields.
    _lux_children: ClassVar[dict[Path, "Node"]]
    _lux_depth: ClassVar[int]

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        """Create the layer's trainable arrays. Override this in a layer that has parameters of its own.

        Args:
            key: A JAX random key.
            dtype: The floating dtype that was passed to `setup`.

        Returns:
            A dict. By default it holds the params of each child under the child's name.
        """
        return self._lux_from_children(key, lambda child, key: child.init_params(key, dtype))

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        """Create the layer's entries that do not train, such as running statistics, random keys and a `Mode`.

        Args:
            key: A JAX random key.
            dtype: The floating dtype that was passed to `setup`.

        Returns:
            A dict. By default it holds the state of each child under the child's name.
        """
        return self._lux_from_children(key, lambda child, key: child.init_state(key, dtype))

    def _lux_place(self, address: Path) -> Path:
        """Return the path in params and state of the child at `address`."""
        return address

    def _lux_from_children(self, key: jax.Array, make: Callable[["Node", jax.Array], Tree]) -> Tree:
        """Return nested dicts with `make(child, key)` at each child's place. Each child gets a separate key."""
        if () in self._lux_children:  # a wrapper passes the key on, so it does not change the initial weights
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
                "List the layers in one flat Chain, which can have any length."
            )
        vars(self).update(_lux_children=children, _lux_depth=depth)


def positional_name(index: int) -> str:
    """Return the name of an unnamed child: `layer_1` for index 0, and so on."""
    return f"layer_{index + 1}"


def map_layers(f: Callable[[Path, Any], Any], value: Any, address: Path = ()) -> Any:
    """Return a field's value with `f(address, layer)` in place of each layer, also inside tuples and dicts."""
    if isinstance(value, Node):
        return f(address, value)
    if isinstance(value, dict | FrozenDict):
        return {name: map_layers(f, entry, (*address, name)) for name, entry in value.items()}
    if type(value) is tuple:
        return tuple(map_layers(f, entry, (*address, positional_name(i))) for i, entry in enumerate(value))
    return value


def walk(layer: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yield `(path, layer)` for each path in the model's order. Of a wrapper and its child, yield only the wrapper."""
    yield path, layer
    for place, child in layer._lux_children.items():
        for inner_path, inner in walk(child, path + place):
            if inner_path != path:
                yield inner_path, inner
