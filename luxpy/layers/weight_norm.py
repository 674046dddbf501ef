"""Weight normalization, which stores a weight as a length and a direction."""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.core.checks.values import check_values
from luxpy.core.display import label
from luxpy.core.dtypes import widened
from luxpy.core.edits import entries, with_entries, without
from luxpy.core.errors import ArgumentError, suggestion
from luxpy.core.layer import Layer
from luxpy.core.layout import layout, owner
from luxpy.core.trees import Path, Tree, describe, dotted
from luxpy.kernels.ranges import abs_squared, gain_for, largest
from luxpy.layers.wrappers import Transparent


class WeightNorm(Transparent):
    """Stores a layer's weight as a length `g` and a direction `v`: `weight = g * v / |v|` (Salimans and Kingma, 2016).

    There is one length per output feature. The output features are on the weight's last axis, unless the layer's
    `lux_weight_by_output` says otherwise.

    - Input: whatever `layer` takes.
    - Output: the output of `layer`.
    - Params: the params of `layer`, with `weight_g (out_features,)` and `weight_v` in place of `weight`. Initially `v`
      is the layer's initial weight, and `g` is the length of `v`.
    - State: the state of `layer`.

    Args:
        layer: The layer to wrap.
        names: The name or names of the weights to store in this way. For a container, pass paths such as
            `"layer_1.weight"`.

    Examples:
        >>> params, state = lux.setup(0, lux.WeightNorm(lux.Dense(4, 3)))
        >>> params["weight_g"].shape, params["weight_v"].shape
        ((3,), (4, 3))
    """

    names: str | Sequence[str] = ("weight",)

    def __post_init__(self) -> None:
        super().__post_init__()
        names = (self.names,) if isinstance(self.names, str) else self.names
        are_strings = isinstance(names, tuple | list) and all(isinstance(name, str) for name in names)
        if not (are_strings and names):
            raise ArgumentError(f"expects one or more names, but got {describe(names)}. Pass a tuple of strings.")
        self.names = tuple(sorted(set(names)))
        known = {dotted(path): entry for path, entry in entries(layout(self.layer, "params")).items()}
        arrays = [name for name, entry in known.items() if getattr(entry, "shape", ())]  # a scalar has no direction
        for name in self.names:
            if name not in arrays:
                raise ArgumentError(
                    f"expects `names` among the arrays that {label(self.layer)} trains, {arrays[:8]}, but got {name!r}."
                    + (suggestion(name, arrays) or " Pass one of these names.")
                )
            if f"{name}_g" in known or f"{name}_v" in known:
                raise ArgumentError(
                    f"expects the names `{name}_g` and `{name}_v` to be free, but the layer already has a param with "
                    "one of these names. Rename that param."
                )

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        params = self.layer.init_params(key, dtype)
        weights = entries(params)
        parts: dict[Path, jax.Array] = {}
        for path in self._paths():
            v = weights[path]
            scaled, gain = _near_one(self._by_output(path, v))
            length = (_length(scaled) / gain).ravel()
            expected = f"the initial `{dotted(path)}` of WeightNorm to have a length above 0 for each output"
            check_values(
                length, lambda length: length > 0, expected, "Zeros have no direction: use another initializer."
            )
            parts |= {_part(path, "g"): length.astype(v.dtype), _part(path, "v"): v}
        return with_entries(without(params, self._paths()), parts)

    def lux_inner_trees(self, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        stored = entries(params)
        weights = {}
        for path in self._paths():
            g = jnp.asarray(stored[_part(path, "g")])
            v = jnp.asarray(stored[_part(path, "v")])
            # `_by_output` only permutes the entries, so its transpose, which `jax.vjp` gives, is its inverse.
            columns, restore_layout = jax.vjp(functools.partial(self._by_output, path), v.astype(jnp.result_type(g, v)))
            scaled, _ = _near_one(columns)
            weight = scaled * (widened(g).reshape(1, -1) / _length(scaled))
            (weights[path],) = restore_layout(weight.astype(columns.dtype))
        part_paths = [_part(path, part) for path in weights for part in ("g", "v")]
        return with_entries(without(params, part_paths), weights), state

    def _paths(self) -> list[Path]:
        """Return the paths of the normalized weights in the wrapped layer's params."""
        return [path for path in entries(layout(self.layer, "params")) if dotted(path) in self.names]

    def _by_output(self, path: Path, v: jax.Array) -> jax.Array:
        """Arrange a weight as a matrix with a column for each output feature."""
        layer, place = owner(self.layer, path)
        arranged = cast(Layer, layer).lux_weight_by_output(dotted(path[len(place) :]), v)
        return arranged.reshape(-1, arranged.shape[-1])


def _part(path: Path, part: str) -> Path:
    """Return the path at which the part `"g"` or `"v"` of a weight is stored."""
    return (*path[:-1], f"{path[-1]}_{part}")


def _near_one(columns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Scale each column by a power of two, so that its squares stay in range. Return the result and the factors."""
    columns = widened(columns)
    gain = gain_for(largest(columns, 0))
    return columns * gain, gain


def _length(columns: jax.Array) -> jax.Array:
    """Return the Euclidean norm of each column, with shape `(1, columns)`."""
    return jnp.sqrt(abs_squared(columns).sum(axis=0, keepdims=True))
