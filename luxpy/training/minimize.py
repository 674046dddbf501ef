"""Minimising a function of params, with no model and no batches."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from luxpy.core.arrays import widened
from luxpy.core.checks import check_number, check_size
from luxpy.core.dtypes import full_precision
from luxpy.core.errors import DivergenceError, StructureError, naming
from luxpy.core.programs import trace
from luxpy.core.trees import Tree, describe
from luxpy.training import optimizers
from luxpy.training.callbacks import asks_to_stop
from luxpy.training.compiling import Compiled
from luxpy.training.loop import steps_for_next_call
from luxpy.training.objective import check_scalar

_STALL = 3  # after one failed line search L-BFGS often recovers


@dataclasses.dataclass(frozen=True)
class MinimizeResult:
    """What `minimize` found.

    Attributes:
        params: The last params.
        loss: Their loss.
        iterations: The number of updates made.
        grad_norm: The norm of their gradient.
        stop_reason: `"tolerance"`, `"maxiters"` or `"callback"`; or `"stalled"`, when a line search can no longer
            move the params, as happens at the limit of their precision.
    """

    params: Tree = dataclasses.field(repr=False)
    loss: float
    iterations: int
    grad_norm: float
    stop_reason: str


class _Point(NamedTuple):
    params: Tree
    opt_state: Tree
    loss: jax.Array
    grads: Tree
    grad_norm: jax.Array
    iterations: jax.Array
    unmoved: jax.Array
    update_failed: jax.Array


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
    loss_of = _traced_once(loss, params)

    def begin(params: Tree, opt_state: Tree) -> _Point:
        value, grads = jax.value_and_grad(loss_of)(params)
        return _Point(params, opt_state, value, grads, _norm(grads), jnp.int32(0), jnp.int32(0), jnp.bool_(False))

    @Compiled
    def advance(point: _Point, until: int, tolerance: float) -> _Point:
        def goes_on(point: _Point) -> jax.Array:
            has_ended = point.update_failed | (point.grad_norm < tolerance) | (point.unmoved >= _STALL)
            return (point.iterations < until) & jnp.isfinite(point.loss) & ~has_ended

        return jax.lax.while_loop(goes_on, lambda point: _iterate(point, optimizer, loss_of), point)

    point = Compiled(begin)(params, opt_state)
    steps, done, asked_to_stop = 1, 0, False
    while True:
        value, grad_norm = float(point.loss), float(point.grad_norm)
        if point.update_failed or not math.isfinite(value):
            raise _diverged(point)
        if callback is not None and int(point.iterations) > done:
            asked_to_stop = asks_to_stop(callback, callback(point.params, value))
        done = int(point.iterations)
        reasons = {
            "tolerance": bool(point.grad_norm < tolerance),
            "callback": asked_to_stop,
            "maxiters": done >= maxiters,
            "stalled": int(point.unmoved) >= _STALL,
        }
        if reason := next((name for name, holds in reasons.items() if holds), None):
            return MinimizeResult(point.params, value, done, grad_norm, reason)
        began = time.perf_counter()
        point = jax.block_until_ready(advance(point, min(done + steps, maxiters), tolerance))
        steps = 1 if callback else steps_for_next_call(steps, time.perf_counter() - began)


def _traced_once(loss: Callable[[Tree], Any], params: Tree) -> Callable[[Tree], jax.Array]:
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


def _iterate(point: _Point, optimizer: optax.GradientTransformation, loss_of: Any) -> _Point:
    params, opt_state = optimizers.update(optimizer, point.opt_state, point.params, point.grads, point.loss, loss_of)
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
    failed = ~optimizers.all_finite(params)
    params = jax.tree.map(lambda new, old: jnp.where(failed, old, new), params, point.params)
    return _Point(params, opt_state, loss, grads, _norm(grads), point.iterations + ~failed, unmoved, failed)


def _diverged(point: _Point) -> DivergenceError:
    what = "the updated params are not finite" if point.update_failed else f"the loss is {point.loss}"
    error = DivergenceError(
        f"minimize diverged at step {point.iterations}: {what}. Lower the learning rate, or start from params whose "
        "loss and gradient are finite. This error's `.params` are from before that step."
    )
    error.step, error.params = int(point.iterations), point.params
    return error
