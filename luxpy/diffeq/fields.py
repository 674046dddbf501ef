"""The right-hand sides that the solver integrates. Each is a callable pytree that maps `(y, t)` to `dy/dt`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import Varied, by_jacobian
from luxpy.diffeq.traced import TracedField


class Rate(NamedTuple):
    """The user's field between two stops, written in a time that always increases.

    Attributes:
        f: The user's field.
        direction: 1 for a forward solve and -1 for a backward solve. The user's time is `direction * t`.
        window: The interval to which `t` is clipped, or None. It lies just inside the stops, so the field is never
            evaluated on the far side of a discontinuity.
    """

    f: TracedField
    direction: jax.Array
    window: tuple[jax.Array, jax.Array] | None = None

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        if self.window is not None:
            value = jax.lax.stop_gradient(t)
            t = jnp.clip(value, *self.window) + (t - value)  # only the value is clipped, so the derivative stays 1
        return self.direction * self.f(y, self.direction * t)


class Reversed(NamedTuple):
    """A field with time reversed. If `y' = f(y, t)`, then `z(s) = y(-s)` solves `z' = -f(z, -s)`."""

    field: Any

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return -self.field(y, -t)


class _ByReverseMode(NamedTuple):
    """A field whose JVP is computed from its reverse-mode Jacobian, because it contains a `custom_vjp`."""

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
    """Wrap each `TracedField` in a pytree that contains a `custom_vjp`, so that forward mode can differentiate it."""

    def is_traced_field(node: Any) -> bool:
        return isinstance(node, TracedField | _ByReverseMode)

    def wrap(node: Any) -> Any:
        if isinstance(node, TracedField) and node.has_custom_vjp:
            return _ByReverseMode(node)
        return node

    return jax.tree.map(wrap, field, is_leaf=is_traced_field)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WithSensitivities:
    """The field of the forward sensitivity equations, for the vector `z = (y, s_1, ..., s_m)`.

        y'   = f(y, p, t)
        s_i' = (df/dy) s_i + (df/dp) e_i

    The first sensitivities are `s_i = dy/dp_i`, where `e_i` is a unit vector. Any further sensitivities are
    derivatives with respect to the initial state, and have `e_i = 0`.

    Attributes:
        field: The field `f`. For higher derivatives, it is itself a `WithSensitivities`.
        mask: For each leaf of `field`, whether its entries belong to `p`.
        state_size: The size of `y`.
    """

    field: Any
    mask: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    state_size: int = dataclasses.field(metadata={"static": True})

    def __call__(self, z: jax.Array, t: jax.Array) -> jax.Array:
        return self.extend(lambda field, y: field(y, t), z)

    def extend(self, f: Callable[[Any, jax.Array], Tree], z: jax.Array) -> Tree:
        """Return the arrays of `f(field, y)`, each with its JVPs along all `(e_i, s_i)` appended on the last axis."""
        varied = Varied(self.field, self.mask)
        rows = z.reshape(-1, self.state_size)  # row 0 is y, and row i is s_i
        directions = jnp.eye(len(rows) - 1, varied.point.size, dtype=varied.point.dtype)

        def jvp_along(direction: jax.Array, sensitivity: jax.Array) -> Tree:
            return jax.jvp(lambda p, y: f(varied.at(p), y), (varied.point, rows[0]), (direction, sensitivity))

        def join(value: jax.Array, derivatives: jax.Array) -> jax.Array:
            flat_derivatives = jnp.moveaxis(derivatives, 0, -2).reshape(*value.shape[:-1], -1)
            return jnp.concatenate([value, flat_derivatives], axis=-1)

        values, derivatives = jax.vmap(jvp_along, out_axes=(None, 0))(directions, rows[1:])
        return jax.tree.map(join, values, derivatives)


def state_size(field: Any, z: jax.Array) -> int:
    """Return how many of the first entries of `z` are the user's state. The other entries are sensitivities."""
    if isinstance(field, WithSensitivities):
        return state_size(field.field, z[: field.state_size])
    return z.size
