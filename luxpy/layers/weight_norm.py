"""Weights stored as a length and a direction."""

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
    """A layer whose weights are `g * v / |v|`, with one length an output feature (Salimans and Kingma, 2016).

    The output features are on a weight's last axis, or where its layer's `lux_weight_by_output` puts them.

    Args:
        layer: The layer to wrap.
        names: The weights to store in this way. Inside a container they are paths, such as `"layer_1.weight"`.

    Params: the layer's own, with `weight_g (out,)` and `weight_v` in place of `weight`. At first `v` is the layer's
    initial weight and `g` its length. State: the layer's own.

    Examples:
        >>> params, state = lux.setup(0, lux.WeightNorm(lux.Dense(4, 3)))
        >>> params["weight_g"].shape, params["weight_v"].shape
        ((3,), (4, 3))
    """

    names: str | Sequence[str] = ("weight",)

    def __post_init__(self) -> None:
        super().__post_init__()
        names = (self.names,) if isinstance(self.names, str) else self.names
        if not (isinstance(names, tuple | list) and names and all(isinstance(name, str) for name in names)):
            raise ArgumentError(f"expects one or more names, but got {describe(names)}. Give a tuple of strings.")
        self.names = tuple(sorted(set(names)))
        known = {dotted(path): entry for path, entry in entries(layout(self.layer, "params")).items()}
        for name in self.names:
            if not getattr(known.get(name), "shape", ()):
                arrays = [other for other, entry in known.items() if getattr(entry, "shape", ())]
                raise ArgumentError(
                    f"expects `names` among the arrays that {label(self.layer)} trains, {arrays[:8]}, but got {name!r}."
                    + (suggestion(name, arrays) or " Pick from them.")
                )
            if f"{name}_g" in known or f"{name}_v" in known:
                raise ArgumentError(
                    f"expects the names `{name}_g` and `{name}_v` to be free, but one is taken. Rename it."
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
        given, weights = entries(params), {}
        for path in self._paths():
            g, v = jnp.asarray(given[_part(path, "g")]), jnp.asarray(given[_part(path, "v")])
            arranged, put_back = jax.vjp(functools.partial(self._by_output, path), v.astype(jnp.result_type(g, v)))
            scaled, _ = _near_one(arranged)
            weight = scaled * (widened(g).reshape(1, -1) / _length(scaled))
            (weights[path],) = put_back(weight.astype(arranged.dtype))  # a rearrangement's transpose is its inverse
        return with_entries(without(params, [_part(path, part) for path in weights for part in "gv"]), weights), state

    def _paths(self) -> list[Path]:
        return [path for path in entries(layout(self.layer, "params")) if dotted(path) in self.names]

    def _by_output(self, path: Path, v: jax.Array) -> jax.Array:
        """Arrange a weight as a matrix with a column for each output feature."""
        layer, place = owner(self.layer, path)
        arranged = cast(Layer, layer).lux_weight_by_output(dotted(path[len(place) :]), v)
        return arranged.reshape(-1, arranged.shape[-1])


def _part(path: Path, part: str) -> Path:
    return (*path[:-1], f"{path[-1]}_{part}")


def _near_one(columns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Scale each output's weights so that their squares stay in range. Return them with their gain."""
    columns = widened(columns)
    gain = gain_for(largest(columns, 0))
    return columns * gain, gain


def _length(columns: jax.Array) -> jax.Array:
    return jnp.sqrt(abs_squared(columns).sum(axis=0, keepdims=True))
