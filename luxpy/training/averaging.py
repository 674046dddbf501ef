"""A moving average of the params, and the params that a run is evaluated with."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from luxpy.core.checks.settings import check_number
from luxpy.core.errors import StructureError, naming, warn
from luxpy.core.trees import Tree, structure_of
from luxpy.training.optimizers import check_optimizer, states_of


class AveragedState(NamedTuple):
    """The state of `averaged`.

    The average lacks the newest params, which are added when it is read or at the next update. So it holds the params
    that the run really had, even if a later part of an `optax.chain` or a callback has changed them.

    Attributes:
        inner_state: The state of the wrapped optimizer.
        average: The average of the params before the newest, in float32 at least.
        total_weight: The sum of the weights of all the params so far, where the newest have weight 1.
    """

    inner_state: Tree
    average: Tree
    total_weight: jax.Array

    @property
    def hyperparams(self) -> dict[str, Any]:
        """The settings of a wrapped `optax.inject_hyperparams`."""
        return self.inner_state.hyperparams


@naming("averaged")
def averaged(optimizer: optax.GradientTransformation, decay: float) -> optax.GradientTransformation:
    """Return an optimizer that makes the same updates, and keeps a moving average of the params.

    `run.eval_params` is the average, and `fit` validates with it. The params from k steps ago have the weight
    `decay**k`, and the weights are scaled to add up to 1. The initial params do not count, so the average is good from
    the first step on. The model's state, such as BatchNorm's statistics, is not averaged.

    Args:
        optimizer: Any optax optimizer.
        decay: From 0 up to, but not including, 1. The average spans about `1 / (1 - decay)` steps.

    Returns:
        An optax optimizer.

    Examples:
        >>> def slope(model, params, state, batch):
        ...     return -params, state, {}
        >>> run = lux.TrainState.create(None, 0.0, {}, lux.averaged(optax.sgd(1.0), decay=0.25))
        >>> run, history = lux.fit(run, slope, (), steps=2)
        >>> float(run.params), round(float(run.eval_params), 3)  # (0.25 * 1 + 2) / 1.25
        (2.0, 1.8)
    """
    check_optimizer(optimizer)
    decay = check_number("decay", decay, "[0, 1)")

    def init(params: Tree) -> AveragedState:
        # In half precision the small change of each step would be rounded away.
        average = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.result_type(leaf, jnp.float32)), params)
        dtype = jnp.finfo(jnp.result_type(jnp.float32, *jax.tree.leaves(average))).dtype
        return AveragedState(optimizer.init(params), average, jnp.zeros((), dtype))

    @functools.wraps(optimizer.update)  # its signature tells which keywords the wrapped optimizer takes
    def update(grads: Tree, state: AveragedState, params: Tree = None, **extras: Any) -> tuple[Tree, AveragedState]:
        if params is None:
            raise StructureError("averaged expects the params, but got none. Call `update(grads, state, params)`.")
        updates, inner_state = optimizer.update(grads, state.inner_state, params, **extras)
        average = jax.tree.map(functools.partial(_with_newest, state.total_weight), state.average, params)
        return updates, AveragedState(inner_state, average, decay * state.total_weight + 1)

    if isinstance(optimizer, optax.GradientTransformationExtraArgs):
        return optax.GradientTransformationExtraArgs(init, update)
    return optax.GradientTransformation(init, update)


def _with_newest(total_weight: jax.Array, average: jax.Array, param: jax.Array) -> jax.Array:
    moved = average + (param - average) / jnp.maximum(total_weight, 1)
    return jnp.where(total_weight > 1, moved, param).astype(average.dtype)


def _between_iterates(b1: jax.Array, z: jax.Array, param: jax.Array) -> jax.Array:
    """Return the average that a schedule-free optimizer implies (Defazio et al., 2024)."""
    return (param - (1 - b1) * z) / b1


def eval_params(params: Tree, opt_state: Tree) -> Tree:
    """Return the average that an optimizer keeps, or the very same params if it keeps none."""
    kept: list[tuple[Any, jax.Array, Tree]] = []  # each with the formula that reads it
    kept += [(_between_iterates, s.b1, s.z) for s in states_of(opt_state, optax.contrib.ScheduleFreeState)]
    # The outermost average comes last, and so replaces any other.
    kept += [(_with_newest, s.total_weight, s.average) for s in reversed(states_of(opt_state, AveragedState))]
    result = params
    for formula, number, stored in kept:
        if _fits(stored, params):
            result = _read(formula, number, stored, params, result)
        else:
            warn(
                "The optimizer keeps its average in another form than the params, as it does inside optax.flatten. "
                "So `eval_params` and validation do not use it. Make the averaging optimizer the outermost one."
            )
    return result


def _is_masked(node: Any) -> bool:
    """Tell whether `optax.partition` or `optax.masked` has given a part of the params to another optimizer."""
    return isinstance(node, optax.MaskedNode)


def _fits(stored: Tree, params: Tree) -> bool:
    structure = structure_of(stored, _is_masked)
    try:
        pairs = zip(structure.flatten_up_to(stored), structure.flatten_up_to(params), strict=True)
    except ValueError:
        return False
    return all(_is_masked(own) or own.shape == getattr(param, "shape", None) for own, param in pairs)


@functools.partial(jax.jit, static_argnums=0)
def _read(formula: Callable[..., jax.Array], number: jax.Array, stored: Tree, params: Tree, others: Tree) -> Tree:
    def read(own: Any, param: Any, other: Any) -> Any:
        return other if _is_masked(own) else formula(number, own, param).astype(param.dtype)

    return jax.tree.map(read, stored, params, others, is_leaf=_is_masked)
