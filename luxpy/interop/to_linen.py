"""A layer behind linen's interface."""

from typing import Any

import flax.linen as nn
import jax

from luxpy.backend.leaves import is_key
from luxpy.core.edits import nest
from luxpy.core.errors import StructureError
from luxpy.core.layer import Layer
from luxpy.core.layout import layout
from luxpy.core.model import setup
from luxpy.core.modes import testmode, trainmode
from luxpy.core.trees import Tree, dotted, structure_of, subtree
from luxpy.interop.bridge import Snapshot, by_path, new_keys

_STATE = "batch_stats"


class LuxModule(nn.Module):
    """What `to_flax` returns. Modes and keys are not among its variables: each call puts them in."""

    model: Layer
    initial: Snapshot | None = None

    @nn.compact
    def __call__(self, x: Any, train: bool = False) -> Any:
        if self.is_initializing() and not any(self.variables.values()):
            key = self.make_rng("params")
            params, state = setup(key, self.model) if self.initial is None else self.initial.tree(key)
            self._put("params", params)
            self._put_state(state)
        has_stream = self.has_rng("dropout") or self.has_rng("params")
        is_random = any(map(is_key, jax.tree.leaves(layout(self.model, "state"))))
        key = self.make_rng("dropout") if has_stream and is_random else jax.random.key(0)
        state = (trainmode if train else testmode)(self._get(_STATE, "state", key))
        y, new_state = self.model(x, self._get("params", "params", key), state)
        changed = [a for a, b in zip(jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True) if a is not b]
        if not has_stream and any(map(is_key, changed)):
            self.make_rng("dropout")  # raises Flax's own error, as a made-up key was drawn from
        if not self.is_initializing() and not all(map(is_key, changed)):
            self._put_state(new_state)
        return y

    @nn.nowrap
    def _put(self, collection: str, tree: Tree) -> None:
        for name, entry in tree.items():
            self.put_variable(collection, name, entry)

    @nn.nowrap
    def _put_state(self, state: Tree) -> None:
        self._put(_STATE, nest({path: leaf for path, leaf in by_path(state).items() if not is_key(leaf)}))

    @nn.nowrap
    def _get(self, collection: str, kind: str, key: jax.Array) -> Tree:
        shapes, stored, leaves = layout(self.model, kind), self.variables.get(collection, {}), []
        for index, (path, shape) in enumerate(by_path(shapes).items()):
            leaves.append(new_keys(key, index, shape.shape) if is_key(shape) else subtree(stored, path))
            if leaves[-1] is None:
                raise StructureError(
                    f"The module from to_flax expects `{dotted(path)}` in the {collection!r} collection, but it is "
                    "missing. Pass all the variables that its `init` gave."
                )
        return jax.tree.unflatten(structure_of(shapes), leaves)
