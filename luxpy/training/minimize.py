"""Minimising a function of params, with no model and no batches."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from luxpy.backend.platforms import tracing_for
from luxpy.backend.programs import Program, trace
from luxpy.core.checks.settings import check_number, check_size
from luxpy.core.dtypes import full_precision, widened
from luxpy.core.errors import DivergenceError, StructureError, naming
from luxpy.core.trees import Tree, describe
from luxpy.training import optimizers
from luxpy.training.blocks import FixedLengths, block_length, repeat, steps_for_next_call
from luxpy.training.callbacks import asks_to_stop
from luxpy.training.compiling import Compiled, is_debugging
from luxpy.training.objective import FAILED_SOLVE, check_scalar
from luxpy.training.placement import Placement

_STALL = 3  # after one failed line search L-BFGS often recovers
_MOST_WASTED_STEPS = 64  # on a GPU, after the tolerance is reached


@dataclasses.dataclass(frozen=True)
class MinimizeResult:
    """What `minimize` or `least_squares` found.

    Attributes:
        params: The last params.
        loss: Their loss.
        iterations: The number of updates made.
        grad_norm: The norm of their gradient.
        stop_reason: `"tolerance"`, `"maxiters"` or `"callback"`; or `"stalled"`, when the search can no longer
            move the params, as happens at the limit of their precision.
    """

    params: Tree = dataclasses.field(repr=False)
    loss: float
    iterations: int
    grad_norm: float
    stop_reason: str


class _Point(NamedTuple):
    """Params with their loss and gradient. While `iterations` is -1, those are not yet computed."""

    params: Tree
    opt_state: Tree
    loss: jax.Array
    grads: Tree
    grad_norm: jax.Array
    iterations: jax.Array
    unmoved: jax.Array
    update_failed: jax.Array


_Advance: TypeAlias = Callable[[_Point, int, int], _Point]


@naming("minimize")
def minimize(
    loss: Callable[[Tree], Any],
    params: Tree,
    optimizer: optax.GradientTransformation,
    *,
    maxiters: int,
    tolerance: float | None = None,
    callback: Callable[[Tree, float], Any] | None = None,
) -> MinimizeResult:
    """Minimise `loss(params)` with any optax optimizer, `optax.lbfgs()` included, in a compiled loop.

    Args:
        loss: A function from params to a real scalar. It is traced at each call of `minimize`, and compiled only if
            the traced program is new.
        params: Where to start: any tree of real or complex arrays, or a ParamVector.
        optimizer: An optax optimizer.
        maxiters: The most updates to make.
        tolerance: Stop when the gradient's norm is below this.
        callback: Called as `callback(params, loss)` after each update. It stops the search by returning True.

    Raises:
        DivergenceError: The loss or the updated params are not finite. A trial step of a line search may be.

    Examples:
        >>> result = lux.minimize(lambda p: (p["k"] - 2) ** 2, {"k": 0.0}, optax.lbfgs(), maxiters=9, tolerance=1e-6)
        >>> round(float(result.params["k"]), 4), result.stop_reason
        (2.0, 'tolerance')
    """
    if not callable(loss):
        raise StructureError(f"expects a function of the params first, but got {describe(loss)}. Check the order.")
    maxiters = check_size("maxiters", maxiters, least=0)
    tolerance = 0.0 if tolerance is None else check_number("tolerance", tolerance, "[0, inf)")

    params, opt_state = optimizers.start(optimizer, params)
    placement, searches = Placement.of(params, None), optimizers.has_line_search(opt_state)
    with tracing_for(gpu=placement.is_gpu()):
        loss_of = _traced_once(loss, params)

    # A first point of placeholders would misguide a line search, upset JAX's checks for NaN, and lose a mesh's layout.
    evaluates = searches or is_debugging() or placement.mesh is not None
    point = Compiled(functools.partial(_begin, loss_of, evaluates=evaluates))(params, opt_state)
    iterate = trace(functools.partial(_iterate, optimizer, loss_of), point)
    # A line search waits for the host anyway, and it would be costly to make one that is not needed.
    if placement.is_gpu() and not searches:
        advance = _in_fixed_lengths(iterate, point, tolerance, has_blocks=callback is None)
    else:
        advance = _in_one_loop(iterate, tolerance)
    if point.iterations < 0:
        point = advance(point, -1, 0)

    steps, done, asked_to_stop = 1, 0, False
    while True:
        seen = jax.device_get(point._replace(params=None, opt_state=None, grads=None))
        value, grad_norm = float(seen.loss), float(seen.grad_norm)
        if seen.update_failed or not math.isfinite(value):
            raise _diverged(point)
        if callback is not None and seen.iterations > done:
            asked_to_stop = asks_to_stop(callback, callback(point.params, value))
        done = int(seen.iterations)
        reasons = {
            "tolerance": bool(seen.grad_norm < tolerance),
            "callback": asked_to_stop,
            "maxiters": done >= maxiters,
            "stalled": seen.unmoved >= _STALL,
        }
        if reason := next((name for name, holds in reasons.items() if holds), None):
            return MinimizeResult(point.params, value, done, grad_norm, reason)
        began = time.perf_counter()
        point = advance(point, done, min(done + steps, maxiters))
        made = int(point.iterations) - done  # this waits for the device
        steps = 1 if callback else steps_for_next_call(made, time.perf_counter() - began)


def _in_one_loop(iterate: Program, tolerance: float) -> _Advance:
    """Return a function that takes a point from one count of iterations to another, or until the search has ended."""

    @Compiled
    def loop(point: _Point, until: int, tolerance: float) -> _Point:
        return jax.lax.while_loop(lambda point: (point.iterations < until) & _goes_on(point, tolerance), iterate, point)

    return lambda point, _, until: loop(point, until, tolerance)


def _in_fixed_lengths(iterate: Program, first: _Point, tolerance: float, *, has_blocks: bool) -> _Advance:
    """The same for a GPU, by the method in `blocks`. After the search has ended, an iteration changes nothing."""

    def loop(length: int, point: _Point, tolerance: float) -> _Point:
        def unless_ended(old: _Point) -> _Point:
            new = iterate(old)
            old = old._replace(opt_state=new.opt_state, grads=new.grads)  # nothing reads these after the end
            return _choose(_goes_on(old, tolerance), new, old)

        return repeat(unless_ended, point, length)

    def compile_loop(length: int) -> Compiled:
        compiled = Compiled(functools.partial(loop, length))
        compiled.compile(first, bound)
        return compiled

    def advance(point: _Point, done: int, until: int) -> _Point:
        steps = min(until - done, _MOST_WASTED_STEPS) if tolerance else until - done
        for compiled in loops.calls(steps):
            point = compiled(point, bound)
        return point

    bound = jax.device_put(tolerance)
    loops = FixedLengths(compile_loop, block_length(iterate) if has_blocks else 1)
    return advance


def _goes_on(point: _Point, tolerance: float) -> jax.Array:
    has_ended = point.update_failed | (point.grad_norm < tolerance) | (point.unmoved >= _STALL)
    return jnp.isfinite(point.loss) & ~has_ended


def _choose(condition: jax.Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), new, old)


def _traced_once(loss: Callable[[Tree], Any], params: Tree) -> Program:
    """Return the checked loss. An optimizer may evaluate it in several places, and they all share one trace."""

    def checked(params: Tree) -> jax.Array:
        with full_precision():
            return check_scalar(loss(params))

    return trace(checked, params)


def _norm(grads: Tree) -> jax.Array:
    sizes = [jnp.abs(widened(leaf)) for leaf in jax.tree.leaves(grads)]
    largest = jnp.array([0.0, *(size.max(initial=0) for size in sizes)]).max()
    tiny = jnp.finfo(jnp.float32).tiny
    unit = jnp.clip(largest, tiny, 1 / tiny)  # in this unit the squares neither vanish nor overflow
    return unit * jnp.sqrt(sum(((size / unit) ** 2).sum() for size in sizes))


def _begin(loss_of: Program, params: Tree, opt_state: Tree, *, evaluates: bool) -> _Point:
    """Return the first point. Without `evaluates` it leaves the loss to the loop, so the loss is compiled only once."""
    if evaluates:
        loss, grads = jax.value_and_grad(loss_of)(params)
        grad_norm, iterations = _norm(grads), 0
    else:
        loss, grads = jax.tree.map(jnp.zeros_like, (loss_of.code.outputs, params))
        grad_norm, iterations = jnp.full_like(_norm(grads), jnp.inf), -1
    return _Point(params, opt_state, loss, grads, grad_norm, jnp.int32(iterations), jnp.int32(0), jnp.bool_(False))


def _iterate(optimizer: optax.GradientTransformation, loss_of: Program, point: _Point) -> _Point:
    """Update the params, and compute the loss and the gradient there."""
    params, opt_state = optimizers.update(optimizer, point.opt_state, point.params, point.grads, point.loss, loss_of)
    has_gradient = point.iterations >= 0
    if not optimizers.has_line_search(opt_state):
        params, opt_state = _choose(has_gradient, (params, opt_state), (point.params, point.opt_state))
    last = opt_state
    while type(last) is tuple and last:
        last = last[-1]
    if isinstance(last, optax.ScaleByZoomLinesearchState):  # it has just evaluated the point that it chose
        loss, grads = last.value.astype(point.loss.dtype), last.grad
    else:
        loss, grads = jax.value_and_grad(loss_of)(params)
    unmoved = point.unmoved
    if optimizers.searches_a_line(opt_state):
        same = jax.tree.leaves(jax.tree.map(lambda new, old: (new == old).all(), params, point.params))
        unmoved = jnp.where(jnp.array(same).all(), unmoved + 1, 0)
    failed = has_gradient & ~optimizers.all_finite(params)
    params = _choose(failed, point.params, params)
    return _Point(params, opt_state, loss, grads, _norm(grads), point.iterations + ~failed, unmoved, failed)


def _diverged(point: _Point) -> DivergenceError:
    what = "the updated params are not finite" if point.update_failed else f"the loss is {point.loss}"
    error = DivergenceError(
        f"minimize diverged at step {point.iterations}: {what}. Lower the learning rate, or start from params whose "
        f"loss and gradient are finite. {FAILED_SOLVE} This error's `.params` are from before that step."
    )
    error.step, error.params = int(point.iterations), point.params
    return error
