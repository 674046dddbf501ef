"""The wrappers that `freeze` and `share_parameters` return.

Each wrapper stores some of a model's weights in another place, and puts them back for the call. So the model itself is
not changed, and may be of any class. The place where a weight is stored is called its home. The wrappers can be nested
in any order, because `homes` follows each weight through all of them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from luxpy.core.caches import cached_by_layer
from luxpy.core.edits import copied, entries, restricted, with_entries, without
from luxpy.core.layer import Layer
from luxpy.core.layout import layout
from luxpy.core.trees import Path, Tree, dotted, subtree
from luxpy.layers.wrappers import FROZEN, Transparent


class Home(NamedTuple):
    """The place where a weight is stored: the tree (`"params"` or `"state"`), and the path in that tree."""

    kind: str
    path: Path

    def read(self, params: Tree, state: Tree) -> Any:
        return subtree(params if self.kind == "params" else state, self.path)


@cached_by_layer
def homes(layer: Layer) -> Mapping[Path, Home]:
    """Map each weight's path, as it would be if nothing were frozen or shared, to where the weight is stored."""
    if isinstance(layer, Frozen | Tied):
        moves = layer._moves()
        return {
            path: moves.get(home.path, home) if home.kind == "params" else home
            for path, home in homes(layer.layer).items()
        }
    found = {path: Home("params", path) for path in entries(layout(layer, "params"))}
    for place, child in layer._lux_children.items():
        for path, (kind, stored) in homes(child).items():
            # A parent may store a child's weight under another name, as WeightNorm does. Such a weight is skipped.
            if subtree(layout(layer, kind), place + stored) is not None:
                found[place + path] = Home(kind, place + stored)
    return found


class Frozen(Transparent):
    """A model whose params at `paths` are stored in the state, under `frozen_params` in the state of their layer."""

    paths: tuple[Path, ...]

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return without(self.layer.init_params(key, dtype), self.paths)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        params = self.layer.init_params(jax.random.split(key)[0], dtype)
        return self._outer_trees(params, self.layer.init_state(key, dtype))[1]

    def _moves(self) -> dict[Path, Home]:
        """Map the path of each frozen param to its home in the state."""
        state = layout(self.layer, "state")
        moves = {}
        for path in self.paths:
            # The param belongs to the deepest layer on its path that has a dict in the state.
            depth = max(n for n in range(len(path)) if isinstance(subtree(state, path[:n]), Mapping))
            moves[path] = Home("state", (*path[:depth], FROZEN, *path[depth:]))
        return moves

    def lux_inner_trees(self, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        weights = {path: home.read(params, state) for path, home in self._moves().items()}
        return with_entries(params, weights), restricted(state, layout(self.layer, "state"))

    def _outer_trees(self, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Convert the wrapped model's params and state to the wrapper's. This is the inverse of `lux_inner_trees`."""
        weights = entries(params)
        frozen = {home.path: weights[path] for path, home in self._moves().items()}
        return without(params, self.paths), with_entries(state, frozen)

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, self.layer), ("paths", tuple(map(dotted, self.paths)))]


class Tied(Transparent):
    """A model with shared weights. For each `(copy, source)` in `ties`, the path `copy` uses the weight at `source`."""

    ties: tuple[tuple[Path, Path], ...]

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return without(self.layer.init_params(key, dtype), self._moves())

    def _moves(self) -> dict[Path, Home]:
        """Map the path of each copy to the home of its source."""
        stored = homes(self.layer)
        return {copy: stored[source] for copy, source in self.ties}

    def lux_inner_trees(self, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        params = copied(params)  # gives plain dicts, even where a part of the params is a ParamVector
        copies = {copy: home.read(params, state) for copy, home in self._moves().items()}
        return with_entries(params, copies), state

    def _outer_trees(self, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        return without(params, self._moves()), state

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        ties = tuple(f"{dotted(copy)} = {dotted(source)}" for copy, source in self.ties)
        return [(None, self.layer), ("ties", ties)]
