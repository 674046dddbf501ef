"""The equation that the solver integrates, in a time that always increases, and its sensitivity equations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from luxpy.core.trees import Tree
from luxpy.diffeq.derivatives import Varied, constant
from luxpy.diffeq.program.switches import Reading
from luxpy.diffeq.time_shifts import shift_of
from luxpy.diffeq.traced import TracedField


def shortest_step(t: jax.Array) -> jax.Array:
    """Return the shortest step that is worth trying at `t`: two to four units in the last place of `t`."""
    info = jnp.finfo(t.dtype)
    return 2 * info.eps * abs(t) + info.tiny / info.eps


def just_after(t: jax.Array) -> jax.Array:
    """Return the next floating-point number after `t`, with the derivatives of `t`."""
    value = jax.lax.stop_gradient(t)
    info = jnp.finfo(t.dtype)
    return jnp.maximum(jnp.nextafter(value, jnp.inf), value + info.tiny / info.eps) + shift_of(t)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class System:
    """The user's field and jumps, with everything that derivatives are taken by, apart from the initial state.

    Attributes:
        f: The user's field.
        jump: The user's jump, or None.
        stops: The stops in the solver's time, or None.
        jump_times: The stops exactly as the user gave them, so that the jump can recognise them. None without a jump.
        direction: 1 for a forward solve and -1 for a backward solve.
        origin: None, or the user's time at the solver's time 0. The user's time is `origin + direction * t`.
        mode_size: The number of entries of the mode. It is 0 if the field has no switches or they are not located.
        stops_move: Whether a derivative is taken with respect to the stops.
    """

    f: TracedField
    jump: TracedField | None
    stops: jax.Array | None
    jump_times: jax.Array | None
    direction: jax.Array
    origin: jax.Array | None
    mode_size: int = dataclasses.field(metadata={"static": True})
    stops_move: bool = dataclasses.field(default=False, metadata={"static": True})

    def users_time(self, t: jax.Array) -> jax.Array:
        return self.direction * t if self.origin is None else self.origin + self.direction * t

    def resolution(self, t: jax.Array) -> jax.Array:
        """Return a length of time near `t` that is just long enough to change the time that the field receives."""
        return shortest_step(constant(t if self.origin is None else abs(self.origin) + abs(t)))

    def rate(self, y: jax.Array, t: jax.Array, mode: jax.Array | None = None) -> jax.Array:
        """Return `dy/dt`. With a `mode`, the switches are held at it."""
        return self.direction * self.f(y, self.users_time(t), mode)

    def read_switches(self, y: jax.Array, t: jax.Array, mode: jax.Array) -> Reading:
        """Read the switches just after `t`. So a switch at a time changes there, whether it uses `<` or `<=`."""
        if not self.mode_size:
            return Reading(mode, mode)
        return self.f.read_switches(y, self.users_time(just_after(t)), mode)

    def mode_at(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return self.read_switches(y, t, jnp.full(self.mode_size, jnp.nan, y.dtype)).results

    def jumped(self, y: jax.Array, index: jax.Array) -> jax.Array:
        """Return the state after the jump at the stop number `index`."""
        if self.jump is None or self.jump_times is None or self.stops is None:
            return y
        return self.jump(y, self.jump_times[index] + self.direction * shift_of(self.stops[index]))

    def next_stop(self, passed: jax.Array) -> jax.Array:
        """Return the time of the stop that follows the first `passed` stops, or infinity."""
        if self.stops is None:
            return jnp.full_like(self.direction, jnp.inf)
        return jnp.where(passed < len(self.stops), constant(self.stops[passed]), jnp.inf)

    def window(self, passed: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        """Return the interval in which the field is evaluated after `passed` stops, or None if there are no stops.

        The interval ends just inside each stop, so the field is never evaluated on the far side of a discontinuity,
        even one that is no switch. Between stops that are too close for such margins, it is their midpoint.
        """
        if self.stops is None:
            return None
        start, end = constant(self.stops[passed - 1]), constant(self.stops[passed])
        low = jnp.where(passed > 0, start + self.resolution(start), -jnp.inf)
        high = jnp.where(passed < len(self.stops), end - self.resolution(end), jnp.inf)
        middle = (start + end) / 2
        return jnp.where(low > high, middle, low), jnp.where(low > high, middle, high)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WithSensitivities:
    """The forward sensitivity equations, for the vector `z = (y, s_1, ..., s_m)`.

        y'   = f(y, p, t)
        s_i' = (df/dy) s_i + (df/dp) e_i

    The first sensitivities are `s_i = dy/dp_i`, where `e_i` is a unit vector. Any further sensitivities are
    derivatives with respect to the initial state, and have `e_i = 0`.

    Attributes:
        system: The equation for `y`. For higher derivatives, it is itself a `WithSensitivities`.
        mask: For each leaf of `system`, whether its entries belong to `p`.
        state_size: The size of `y`.
    """

    system: Any
    mask: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    state_size: int = dataclasses.field(metadata={"static": True})

    def extend(self, f: Callable[[Any, jax.Array], Tree], z: jax.Array) -> Tree:
        """Return the arrays of `f(system, y)`, each with its JVPs along all `(e_i, s_i)` appended on the last axis."""
        varied = Varied(self.system, self.mask)
        rows = z.reshape(-1, self.state_size)  # row 0 is y, and row i is s_i
        directions = jnp.eye(len(rows) - 1, varied.point.size, dtype=varied.point.dtype)

        def jvp_along(direction: jax.Array, sensitivity: jax.Array) -> Tree:
            return jax.jvp(lambda p, y: f(varied.at(p), y), (varied.point, rows[0]), (direction, sensitivity))

        def join(value: jax.Array, derivatives: jax.Array) -> jax.Array:
            flat_derivatives = jnp.moveaxis(derivatives, 0, -2).reshape(*value.shape[:-1], -1)
            return jnp.concatenate([value, flat_derivatives], axis=-1)

        values, derivatives = jax.vmap(jvp_along, out_axes=(None, 0))(directions, rows[1:])
        return jax.tree.map(join, values, derivatives)


def extended(f: Callable[[System, jax.Array], Tree], system: Any, z: jax.Array) -> Tree:
    """Return `f(system, y)` for the user's own system and state, followed by the sensitivities of the result."""
    if isinstance(system, WithSensitivities):
        return system.extend(lambda inner, y: extended(f, inner, y), z)
    return f(system, z)


def base_of(system: Any) -> System:
    """Return the user's own system, inside any sensitivity equations."""
    return base_of(system.system) if isinstance(system, WithSensitivities) else system


def order_of(system: Any) -> int:
    """Return the highest order of the derivatives that a system carries."""
    return 1 + order_of(system.system) if isinstance(system, WithSensitivities) else 0


def state_of(system: Any, z: jax.Array) -> jax.Array:
    """Return the user's state, which is the start of `z`. The other entries are sensitivities."""
    return state_of(system.system, z[: system.state_size]) if isinstance(system, WithSensitivities) else z


def with_moving_stops(system: Any, mask: tuple[bool, ...]) -> Any:
    """Note in a system whether its stops are among the leaves that `mask` marks as differentiated."""
    if not base_of(jax.tree.unflatten(jax.tree.structure(system), mask)).stops:
        return system
    moving = functools.partial(dataclasses.replace, stops_move=True)
    return jax.tree.map(moving, system, is_leaf=lambda node: isinstance(node, System))


class Rate(NamedTuple):
    """The right-hand side between two stops and in one mode, where it is smooth.

    Attributes:
        system: A `System` or its sensitivity equations.
        mode: The results at which the switches are held.
        window: The interval to which `t` is clipped, or None.
    """

    system: Any
    mode: jax.Array
    window: tuple[jax.Array, jax.Array] | None

    def __call__(self, z: jax.Array, t: jax.Array) -> jax.Array:
        if self.window is not None:
            t = jnp.clip(constant(t), *self.window) + shift_of(t)  # only the value is clipped, not the derivative
        return extended(lambda system, y: system.rate(y, t, self.mode), self.system, z)


class Reversed(NamedTuple):
    """A field with time reversed. If `y' = f(y, t)`, then `z(s) = y(-s)` solves `z' = -f(z, -s)`."""

    field: Any

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return -self.field(y, -t)
