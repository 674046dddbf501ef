"""How the state and its derivatives pass through a stop or a switch.

Both happen at a time that may move with the parameters. So the state is moved to that time by the field before it, and
back to the fixed time by the field after it (`time_shifts.py`). Only a jump changes the value. At a switch, this adds

    (f_before - f_after) * d(time of the switch)

to a derivative, which is zero where the field is continuous.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from luxpy.diffeq.derivatives import Varied, constant
from luxpy.diffeq.system import System
from luxpy.diffeq.time_shifts import moved, shift_of, shift_of_root


def through_stop(
    system: System, y: jax.Array, index: jax.Array, modes: tuple[jax.Array, jax.Array], *, is_linear: bool
) -> jax.Array:
    """Return the state after the stop number `index`. `modes` holds the modes before and after the stop."""
    if not system.stops_move or system.stops is None:
        return system.jumped(y, index)
    t, shift = constant(system.stops[index]), shift_of(system.stops[index])
    y = _moved(system, modes[0], y, t - system.resolution(t), shift, is_linear)
    return _moved(system, modes[1], system.jumped(y, index), t + system.resolution(t), -shift, is_linear)


def _moved(system: System, mode: jax.Array, y: jax.Array, t: jax.Array, shift: jax.Array, is_linear: bool) -> jax.Array:
    return moved(functools.partial(system.rate, mode=mode), y, t, shift, is_linear=is_linear)


class Crossing(NamedTuple):
    """A change of the mode. None of these values has derivatives.

    Attributes:
        t: The time of the change.
        near: A state just before the change.
        beyond: A state just after the change.
        old: The mode before the change.
        new: The mode after the change.
    """

    t: jax.Array
    near: jax.Array
    beyond: jax.Array
    old: jax.Array
    new: jax.Array


class Root(NamedTuple):
    """One switch that reaches its threshold in a crossing: its place in the mode, and the modes around it."""

    place: jax.Array
    before: jax.Array
    after: jax.Array


def fold_roots(system: System, crossing: Crossing, step: Callable[[Any, Root], Any], initial: Any) -> Any:
    """Call `carry = step(carry, root)` for each switch that reaches its own threshold in a crossing.

    Several switches may do so at once, each with its own derivative of the time. The other entries of the mode that
    change only follow from these, as a comparison does when the remainder before it wraps around.
    """
    system = constant(system)
    t, _, beyond, old, new = crossing
    differs = old != new
    is_root = differs & (system.read_switches(beyond, t, old).results != old)
    is_root |= differs & (jnp.cumsum(differs) == 1)  # the first one follows from no other

    def one_root(loop: Any) -> Any:
        is_waiting, before, carry = loop
        index = jnp.argmax(is_waiting)
        is_waiting = is_waiting.at[index].set(False)
        held = jnp.where(is_root, jnp.where(is_waiting, old, new), jnp.nan)
        between = jnp.where(is_root, held, system.read_switches(beyond, t, held).results)
        after = jnp.where(is_waiting.any(), between, new)
        return is_waiting, after, step(carry, Root(index, before, after))

    return jax.lax.while_loop(lambda loop: loop[0].any(), one_root, (is_root, old, initial))[2]


def through_root(
    system: System, y: jax.Array, first: jax.Array, crossing: Crossing, root: Root, *, is_linear: bool
) -> jax.Array:
    """Return the state `y` with its derivatives after one root. `first` is the state before the first root."""
    t, near, beyond, old, _ = crossing
    earlier, later = t - system.resolution(t), t + system.resolution(t)

    def margin(system: System, y: jax.Array, t: jax.Array) -> jax.Array:
        return system.read_switches(y, t, old).margins[root.place]

    # The margin may be flat on one side of the threshold, as it is in `maximum(u, 0) > 0`. The other side is used.
    fixed = constant(system)
    tangents = fixed.rate(near, earlier, old), jnp.ones_like(t)
    states, times = jnp.stack([near, beyond]), jnp.stack([earlier, later])
    slopes = jax.vmap(lambda *point: jax.jvp(functools.partial(margin, fixed), point, tangents)[1])(states, times)
    side = jnp.where(abs(slopes[0]) > 0, 0, 1)
    slope = jnp.where(abs(slopes[side]) > 0, slopes[side], jnp.inf)
    rate, g = functools.partial(system.rate, mode=old), functools.partial(margin, system)
    shift = shift_of_root(rate, g, states[side] + shift_of(first), times[side], slope, is_linear=is_linear)

    arrived = _moved(system, root.before, near + shift_of(y), earlier, shift, is_linear)
    left = _moved(system, root.after, beyond + shift_of(arrived), later, -shift, is_linear)
    return constant(y) + shift_of(left)


def through_crossing(system: System, y: jax.Array, crossing: Crossing, *, is_linear: bool) -> jax.Array:
    """Return the state `y`, with the derivatives that it has after a crossing. This works in forward mode only."""

    def step(state: jax.Array, root: Root) -> jax.Array:
        return through_root(system, state, y, crossing, root, is_linear=is_linear)

    return fold_roots(system, crossing, step, y)


def pull_back_stop(varied: Varied, adjoint: jax.Array, y: jax.Array, index: jax.Array, modes: Any) -> Any:
    """Return what a stop adds to the gradient, and the adjoint before it. `y` is the state before the stop."""

    def after(parameters: jax.Array, y: jax.Array) -> jax.Array:
        return through_stop(varied.at(parameters), y, index, modes, is_linear=True)

    return jax.vjp(after, varied.point, y)[1](adjoint)


def pull_back_crossing(varied: Varied, adjoint: jax.Array, crossing: Crossing) -> Any:
    """Return what a crossing adds to the gradient, and the adjoint before it. Each root adds its own term to both."""

    def step(total: Any, root: Root) -> Any:
        def after(parameters: jax.Array, first: jax.Array) -> jax.Array:
            return through_root(varied.at(parameters), crossing.beyond, first, crossing, root, is_linear=True)

        return jax.tree.map(jnp.add, total, jax.vjp(after, varied.point, crossing.beyond)[1](adjoint))

    return fold_roots(varied.at(varied.point), crossing, step, (jnp.zeros_like(varied.point), adjoint))
