"""Bijectors that are built from other bijectors."""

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
    """The inverse of a bijector: `Inverse(b)` maps the output of `b` back to its input.

    - Input: an array `(..., features)`.
    - Output: an array of the same shape.
    - Params: those of `b`.
    - State: that of `b`.

    Args:
        b: The bijector to invert.

    Examples:
        >>> from luxpy.bijectors import Affine, Inverse, with_logabsdet_jacobian
        >>> x, logdet = with_logabsdet_jacobian(Inverse(Affine(shift=1.0, scale=2.0)), [5.0])
        >>> x.tolist()
        [2.0]
    """

    b: Bijector = checked(check_bijector_given)

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        return self.b.inverse_with_logabsdet_jacobian(x, params, state)

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        return self.b.with_logabsdet_jacobian(y, params, state)


def _name_bijectors(bijectors: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Check the bijectors, and return them under the names that their params and state have."""
    for index, bijector in enumerate(bijectors):
        check_bijector_given(bijector, positional_name(index))
    for name, bijector in named.items():
        check_bijector_given(bijector, name)
    return name_layers(bijectors, named)


class Compose(Bijector):
    """Bijectors applied one after another: `Compose(a, b)` computes `b(a(x))`. Their log-determinants are added.

    - Input: an array `(..., features)`.
    - Output: an array of the same shape.
    - Params: one entry per bijector, under its name.
    - State: one entry per bijector, under its name.

    Args:
        *bijectors: The bijectors, in the order in which they are applied. They are named `layer_1`, `layer_2`, ...
        **named: Further bijectors, which are named by their keywords and are applied after the positional bijectors.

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
        steps = {name: b.inverse_with_logabsdet_jacobian for name, b in reversed(list(self.bijectors.items()))}
        return _in_a_row(steps, y, params, state)

    def _lux_place(self, address: Path) -> Path:
        return address[1:] if address[0] == "bijectors" else address

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return layer_arguments(self.bijectors)


def _in_a_row(steps: Mapping[str, Any], x: jax.Array, params: Tree, state: Tree) -> Result:
    """Apply the forward or inverse methods in `steps` in order, and add their log-determinants."""
    total = jnp.zeros(x.shape[:-1], x.dtype)
    new_state = {}
    for name, step in steps.items():
        (x, logdet), new_state[name] = step(x, params[name], state[name])
        total = accumulate(total, logdet)
    return (x, total), new_state


class Stacked(Bijector):
    """Bijectors applied side by side, each to its own slice of the features. Their log-determinants are added.

    - Input: an array `(..., sum(sizes))`.
    - Output: an array of the same shape.
    - Params: one entry per bijector, named `layer_1`, `layer_2`, ...
    - State: one entry per bijector, with the same names.

    Args:
        bijectors: A list of bijectors.
        sizes: The number of features for each bijector. The first bijector maps the first `sizes[0]` features, the
            second maps the next `sizes[1]` features, and so on.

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
                "For example, write Stacked([Exp(), Tanh()], sizes=[2, 1])."
            )
        _name_bijectors(self.bijectors, {})
        self.sizes = check_shape("sizes", self.sizes)
        if len(self.sizes) != len(self.bijectors):
            raise ArgumentError(
                f"expects {len(self.bijectors)} `sizes`, one per bijector, but got {self.sizes}. "
                "Pass the number of features that each bijector maps."
            )

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        return self._side_by_side([b.with_logabsdet_jacobian for b in self.bijectors], x, params, state)

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        return self._side_by_side([b.inverse_with_logabsdet_jacobian for b in self.bijectors], y, params, state)

    def _side_by_side(self, steps: Sequence[Any], x: jax.Array, params: Tree, state: Tree) -> Result:
        *boundaries, features = itertools.accumulate(self.sizes)
        if x.shape[-1] != features:
            raise ShapeError(
                f"expects {features} features on the last axis, the sum of its sizes {self.sizes}, but got shape "
                f"{x.shape}. Make the sizes cover every feature, and use Identity() for features that do not change."
            )
        parts = jnp.split(x, boundaries, axis=-1)
        outputs, logdets, new_state = [], [], {}
        for index, (step, part) in enumerate(zip(steps, parts, strict=True)):
            name = positional_name(index)
            (y, logdet), new_state[name] = step(part, params[name], state[name])
            outputs.append(y)
            logdets.append(logdet)
        return (jnp.concatenate(outputs, axis=-1), functools.reduce(operator.add, logdets)), new_state

    def _lux_place(self, address: Path) -> Path:
        return address[1:] if address[0] == "bijectors" else address
