"""The implementation of `to_flax`."""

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
    """The module that `to_flax` returns. Its variables hold no modes or random keys, so each call supplies those."""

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
        # Without a stream, a placeholder key is enough for as long as the model draws nothing, as in test mode.
        key = self.make_rng("dropout") if has_stream and is_random else jax.random.key(0)
        set_mode = trainmode if train else testmode
        state = set_mode(self._get(_STATE, "state", key))
        y, new_state = self.model(x, self._get("params", "params", key), state)

        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True)
        changed = [old for old, new in pairs if old is not new]
        if not has_stream and any(map(is_key, changed)):
            self.make_rng("dropout")  # the model drew from the placeholder key, so raise Flax's error for no stream
        if not self.is_initializing() and not all(map(is_key, changed)):
            self._put_state(new_state)
        return y

    @nn.nowrap
    def _put(self, collection: str, tree: Tree) -> None:
        for name, entry in tree.items():
            self.put_variable(collection, name, entry)

    @nn.nowrap
    def _put_state(self, state: Tree) -> None:
        arrays = {path: leaf for path, leaf in by_path(state).items() if not is_key(leaf)}
        self._put(_STATE, nest(arrays))

    @nn.nowrap
    def _get(self, collection: str, kind: str, key: jax.Array) -> Tree:
        """Build the model's params or state (`kind`) from a Flax collection. Random keys are derived from `key`."""
        shapes = layout(self.model, kind)
        stored = self.variables.get(collection, {})
        leaves = []
        for index, (path, shape) in enumerate(by_path(shapes).items()):
            leaf = new_keys(key, index, shape.shape) if is_key(shape) else subtree(stored, path)
            if leaf is None:
                raise StructureError(
                    f"The module from to_flax expects `{dotted(path)}` in the {collection!r} collection, but it is "
                    "missing. Pass all the variables that the module's `init` returned."
                )
            leaves.append(leaf)
        return jax.tree.unflatten(structure_of(shapes), leaves)
