"""The right-hand sides that the solver sees. Each is a pytree, and a function of a real vector and a time."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import Varied, by_jacobian
from luxpy.diffeq.traced import TracedField


class Rate(NamedTuple):
    """The user's field between two stops, in a time that increases: the user's time is `direction * t`.

    The field is read only within `window`, so that it never sees the far side of a discontinuity at a stop.
    """

    f: TracedField
    direction: jax.Array
    window: tuple[jax.Array, jax.Array] | None = None

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        if self.window is not None:
            value = jax.lax.stop_gradient(t)
            t = jnp.clip(value, *self.window) + (t - value)  # the derivative by t stays 1
        return self.direction * self.f(y, self.direction * t)


class Reversed(NamedTuple):
    """A field in a time that runs the other way."""

    field: Any

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return -self.field(y, -t)


class _ByReverseMode(NamedTuple):
    """A field whose forward-mode derivative comes from its reverse-mode Jacobian."""

    field: Any

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return by_jacobian((self.field, y, t), f=_call, jacobian=jax.jacrev)[0]


def _call(inputs: Tree) -> tuple[jax.Array, None]:
    field, y, t = inputs
    return field(y, t), None


def reads_time(field: TracedField | _ByReverseMode) -> bool:
    """Tell whether the user's field depends on the time."""
    return reads_time(field.field) if isinstance(field, _ByReverseMode) else field.reads_time


def with_forward_mode(field: Any) -> Any:
    """Return the field in a form that forward mode can differentiate, even if it holds a `custom_vjp`."""

    def is_traced(node: Any) -> bool:
        return isinstance(node, TracedField | _ByReverseMode)

    def mend(node: Any) -> Any:
        return _ByReverseMode(node) if isinstance(node, TracedField) and node.has_custom_vjp else node

    return jax.tree.map(mend, field, is_leaf=is_traced)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WithSensitivities:
    """The field of a state and of its derivatives: s' = (df/dy) s + (df/dp) e for each direction e.

    Its vector holds the state and then one derivative after another. The first are by the numbers in those leaves of
    `field` that `mask` marks. Any others are by the initial state.
    """

    field: Any
    mask: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    state_size: int = dataclasses.field(metadata={"static": True})

    def __call__(self, z: jax.Array, t: jax.Array) -> jax.Array:
        return self.extend(lambda field, y: field(y, t), z)

    def extend(self, f: Callable[[Any, jax.Array], Tree], z: jax.Array) -> Tree:
        """Return the arrays of `f(field, y)`, each with its derivatives appended on the last axis."""
        varied, rows = Varied(self.field, self.mask), z.reshape(-1, self.state_size)
        directions = jnp.eye(len(rows) - 1, varied.point.size, dtype=varied.point.dtype)

        def along(direction: jax.Array, s: jax.Array) -> Tree:
            return jax.jvp(lambda p, y: f(varied.at(p), y), (varied.point, rows[0]), (direction, s))

        def join(value: jax.Array, derivatives: jax.Array) -> jax.Array:
            return jnp.concatenate([value, jnp.moveaxis(derivatives, 0, -2).reshape(*value.shape[:-1], -1)], axis=-1)

        values, derivatives = jax.vmap(along, out_axes=(None, 0))(directions, rows[1:])
        return jax.tree.map(join, values, derivatives)


def state_size(field: Any, z: jax.Array) -> int:
    """Return how many entries at the start of a field's vector are the user's state."""
    return state_size(field.field, z[: field.state_size]) if isinstance(field, WithSensitivities) else z.size
