"""An exponential moving average of the params, and the choice of the params that are used for evaluation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from luxpy.core.checks.settings import check_number
from luxpy.core.errors import StructureError, naming
from luxpy.core.trees import Tree, structure_of
from luxpy.training.optimizers import check_optimizer, states_of


class _Fields(NamedTuple):
    inner_state: Tree
    average: Tree
    total_weight: jax.Array
    remainders: tuple[Tree, jax.Array]


class AveragedState(_Fields):
    """The optimizer state of `averaged`.

    The stored average does not include the newest params. They are added when the average is read, or at the next
    update. This way the average is taken over the params that training really used, even if a later part of an
    `optax.chain` or a callback changes them after this optimizer's update.

    Attributes:
        inner_state: The state of the wrapped optimizer.
        average: The average of all params before the newest. Its precision is float32 or higher.
        total_weight: The sum `1 + decay + decay**2 + ...` of the weights so far, with one term per update.
        remainders: What rounding has dropped from `average` and from `total_weight`. With a decay near 1, a step can
            change them by less than their precision, so they are summed by Kahan's method.
    """

    __slots__ = ()
    _lux_added_fields = ("remainders",)  # The checkpoints and pickles of version 0.2.0 do not have this field.

    def __new__(cls, inner_state: Tree, average: Tree, total_weight: Any, remainders: Any = None) -> Self:
        if remainders is None:
            remainders = jax.tree.map(jnp.zeros_like, (average, total_weight))
        return super().__new__(cls, inner_state, average, total_weight, remainders)

    @property
    def hyperparams(self) -> dict[str, Any]:
        """The hyperparameters of the wrapped optimizer, if it was made with `optax.inject_hyperparams`."""
        return self.inner_state.hyperparams


@naming("averaged")
def averaged(optimizer: optax.GradientTransformation, decay: float) -> optax.GradientTransformation:
    """Wrap an optimizer so that it also keeps an exponential moving average of the params.

    The updates are those of `optimizer`. `run.eval_params` returns the average, and `fit` uses it for validation.

    The params from k steps ago have the weight `decay**k`, and the weights are normalised to sum to 1. The initial
    params are left out, so the average is not biased towards them. The model's state, such as the running statistics of
    `BatchNorm`, is not averaged.

    Args:
        optimizer: The optax optimizer that makes the updates.
        decay: A number in `[0, 1)`. The average covers about the last `1 / (1 - decay)` steps.

    Returns:
        An optax optimizer.

    Examples:
        Each step adds 1 to the only parameter, so it takes the values 1 and 2.

        >>> def objective(model, params, state, batch):
        ...     return -params, state, {}
        >>> run = lux.TrainState.create(None, 0.0, {}, lux.averaged(optax.sgd(1.0), decay=0.25))
        >>> run, history = lux.fit(run, objective, (), steps=2)
        >>> float(run.params), round(float(run.eval_params), 3)  # (0.25 * 1 + 2) / 1.25
        (2.0, 1.8)
    """
    check_optimizer(optimizer)
    decay = check_number("decay", decay, "[0, 1)")

    def init(params: Tree) -> AveragedState:
        # The average is at least float32, because half precision would round away the small change at each step.
        average = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.result_type(leaf, jnp.float32)), params)
        common_dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(average))
        real_dtype = jnp.finfo(common_dtype).dtype
        return AveragedState(optimizer.init(params), average, jnp.zeros((), real_dtype))

    # `optimizers.update` reads the signature to learn which keyword arguments the wrapped optimizer takes.
    @functools.wraps(optimizer.update)
    def update(grads: Tree, state: AveragedState, params: Tree = None, **extras: Any) -> tuple[Tree, AveragedState]:
        if params is None:
            raise StructureError("averaged expects the params, but got none. Call `update(grads, state, params)`.")
        updates, inner_state = optimizer.update(grads, state.inner_state, params, **extras)
        weight = state.total_weight
        of_average, of_weight = state.remainders
        pairs = jax.tree.map(functools.partial(_updated, weight), state.average, of_average, params)
        average, of_average = (jax.tree.map(lambda _, pair, i=i: pair[i], state.average, pairs) for i in (0, 1))
        weight, of_weight = _sum_and_remainder(weight, 1 - (1 - decay) * weight + of_weight)
        return updates, AveragedState(inner_state, average, weight, (of_average, of_weight))

    if isinstance(optimizer, optax.GradientTransformationExtraArgs):
        return optax.GradientTransformationExtraArgs(init, update)
    return optax.GradientTransformation(init, update)


def _sum_and_remainder(total: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `total + term`, and the part of `term` that rounding has dropped from that sum."""
    result = total + term
    return result, term - (result - total)


def _updated(total_weight: jax.Array, average: jax.Array, remainder: Any, param: jax.Array) -> tuple[jax.Array, ...]:
    """Add the newest value of a parameter, with weight 1, to its weighted average. Return that and its remainder."""
    change = (param - average - remainder) / jnp.maximum(total_weight, 1)
    moved, remainder = _sum_and_remainder(average, (change + remainder).astype(average.dtype))
    has_earlier = total_weight > 1
    return jnp.where(has_earlier, moved, param).astype(average.dtype), jnp.where(has_earlier, remainder, 0)


def _with_newest(total_weight: jax.Array, average: jax.Array, param: jax.Array) -> jax.Array:
    """Return the average that includes the newest value of a parameter."""
    return _updated(total_weight, average, 0, param)[0]


def _between_iterates(b1: jax.Array, z: jax.Array, param: jax.Array) -> jax.Array:
    """Return the average x of a schedule-free optimizer (Defazio et al., 2024).

    That optimizer does not store x. It stores the iterate z, and trains at `param = (1 - b1) * z + b1 * x`.
    """
    return (param - (1 - b1) * z) / b1


def eval_params(params: Tree, opt_state: Tree) -> Tree:
    """Return the average of the params that the optimizer keeps. If it keeps none, return the object `params`."""
    # Each entry is the function that computes an average, and the scalar and the pytree that it needs from the state.
    averages: list[tuple[Any, jax.Array, Tree]] = []
    for state in states_of(opt_state, optax.contrib.ScheduleFreeState):
        averages.append((_between_iterates, state.b1, state.z))
    # A later entry overwrites an earlier one, so the outermost `averaged` is put last.
    for state in reversed(states_of(opt_state, AveragedState)):
        averages.append((_with_newest, state.total_weight, state.average))

    result = params
    for formula, coefficient, stored in averages:
        if not _fits(stored, params):
            raise StructureError(
                "`eval_params` expects the optimizer's average to have the structure and shapes of the params, but it "
                "has others, as it does inside optax.flatten. Put the averaging optimizer outermost, as in "
                "lux.averaged(optax.flatten(...), decay)."
            )
        result = _read(formula, coefficient, stored, params, result)
    return result


def _is_masked(node: Any) -> bool:
    """Return whether a node marks params that `optax.partition` or `optax.masked` hides from an optimizer."""
    return isinstance(node, optax.MaskedNode)


def _fits(stored: Tree, params: Tree) -> bool:
    """Return whether a pytree from the optimizer state has the structure and shapes of the params, where not masked."""
    structure = structure_of(stored, _is_masked)
    try:
        pairs = zip(structure.flatten_up_to(stored), structure.flatten_up_to(params), strict=True)
    except ValueError:
        return False
    return all(_is_masked(leaf) or leaf.shape == getattr(param, "shape", None) for leaf, param in pairs)


@functools.partial(jax.jit, static_argnums=0)
def _read(formula: Callable[..., jax.Array], number: jax.Array, stored: Tree, params: Tree, others: Tree) -> Tree:
    """Compute `formula(number, stored, params)` leaf by leaf. Where `stored` is masked, return `others` instead."""

    def read(stored_leaf: Any, param: Any, other: Any) -> Any:
        if _is_masked(stored_leaf):
            return other
        return formula(number, stored_leaf, param).astype(param.dtype)

    return jax.tree.map(read, stored, params, others, is_leaf=_is_masked)
