"""Bijectors made of others: backwards, in a row, and side by side."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.bijectors.base import Bijector, Result, accumulate, check_bijector_given
from luxpy.core.checks.settings import check_shape
from luxpy.core.errors import ArgumentError, ShapeError, StructureError
from luxpy.core.node import positional_name
from luxpy.core.trees import Path, Tree, describe
from luxpy.core.value import checked
from luxpy.core.wrapper import Wrapper
from luxpy.layers.containers import layer_arguments, name_layers


class Inverse(Bijector, Wrapper):
    """The bijector `b`, run backwards. Params and state are its own."""

    b: Bijector = checked(check_bijector_given)

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        return self.b.inverse_with_logabsdet_jacobian(x, params, state)

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        return self.b.with_logabsdet_jacobian(y, params, state)


def _name_bijectors(bijectors: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in [*((positional_name(index), b) for index, b in enumerate(bijectors)), *named.items()]:
        check_bijector_given(value, name)
    return name_layers(bijectors, named)


class Compose(Bijector):
    """Bijectors applied one after another, first to last, as in a Chain. Their log-determinants add up.

    Params and state: one entry a bijector, `layer_1`, `layer_2`, ... for those given by position, and else its keyword.

    Examples:
        >>> from luxpy.bijectors import Affine, Compose, Exp, with_logabsdet_jacobian
        >>> y, logdet = with_logabsdet_jacobian(Compose(Exp(), Affine(shift=3.0)), [0.0])
        >>> y.tolist()
        [4.0]
    """

    bijectors: Mapping[str, Bijector]

    def __init__(self, /, *bijectors: Bijector, **named: Bijector) -> None:
        self.bijectors = _name_bijectors(bijectors, named)

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        steps = {name: b.with_logabsdet_jacobian for name, b in self.bijectors.items()}
        return _in_a_row(steps, x, params, state)

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        steps = {name: b.inverse_with_logabsdet_jacobian for name, b in list(self.bijectors.items())[::-1]}
        return _in_a_row(steps, y, params, state)

    def _lux_place(self, address: Path) -> Path:
        return address[1:] if address[0] == "bijectors" else address

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return layer_arguments(self.bijectors)


def _in_a_row(steps: Mapping[str, Any], x: jax.Array, params: Tree, state: Tree) -> Result:
    total, new_state = jnp.zeros(x.shape[:-1], x.dtype), {}
    for name, step in steps.items():
        (x, logdet), new_state[name] = step(x, params[name], state[name])
        total = accumulate(total, logdet)
    return (x, total), new_state


class Stacked(Bijector):
    """Bijectors side by side: the first maps the first `sizes[0]` features, the second the next `sizes[1]`, and so on.

    Params and state: one entry a bijector, `layer_1`, `layer_2`, ...

    Examples:
        >>> from luxpy.bijectors import Exp, Identity, Sigmoid, Stacked, with_logabsdet_jacobian
        >>> y, logdet = with_logabsdet_jacobian(Stacked([Identity(), Exp(), Sigmoid()], [2, 1, 1]), jnp.zeros(4))
        >>> y.tolist()
        [0.0, 0.0, 1.0, 0.5]
    """

    bijectors: Sequence[Bijector]
    sizes: Sequence[int]

    def __post_init__(self) -> None:
        if not (isinstance(self.bijectors, tuple | list) and self.bijectors):
            raise StructureError(
                f"expects a list of one or more bijectors, but got {describe(self.bijectors)}. "
                "Write, say, Stacked([Exp(), Tanh()], sizes=[2, 1])."
            )
        _name_bijectors(self.bijectors, {})
        self.sizes = check_shape("sizes", self.sizes)
        if len(self.sizes) != len(self.bijectors):
            raise ArgumentError(
                f"expects {len(self.bijectors)} `sizes`, one a bijector, but got {self.sizes}. "
                "Give the number of features that each maps."
            )

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        return self._side_by_side([b.with_logabsdet_jacobian for b in self.bijectors], x, params, state)

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        return self._side_by_side([b.inverse_with_logabsdet_jacobian for b in self.bijectors], y, params, state)

    def _side_by_side(self, steps: Sequence[Any], x: jax.Array, params: Tree, state: Tree) -> Result:
        *cuts, features = itertools.accumulate(self.sizes)
        if x.shape[-1] != features:
            raise ShapeError(
                f"expects {features} features on the last axis, the sum of its sizes {self.sizes}, but got shape "
                f"{x.shape}. Make the sizes cover every feature, with Identity() for those that stay as they are."
            )
        pairs, new_state = [], {}
        for index, (step, part) in enumerate(zip(steps, jnp.split(x, cuts, axis=-1), strict=True)):
            name = positional_name(index)
            pair, new_state[name] = step(part, params[name], state[name])
            pairs.append(pair)
        parts, logdets = zip(*pairs, strict=True)
        return (jnp.concatenate(parts, axis=-1), functools.reduce(operator.add, logdets)), new_state

    def _lux_place(self, address: Path) -> Path:
        return address[1:] if address[0] == "bijectors" else address
