"""One update by any optax optimizer, line searches included."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from luxpy.backend.host import with_fills_from_host
from luxpy.core.dtypes import full_precision, with_firm_dtypes
from luxpy.core.errors import DTypeError, LuxError, StructureError
from luxpy.core.inputs import as_host_tree
from luxpy.core.trees import Tree, describe, dotted, named_leaves

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
_WITH_PAUSES = optax.MultiStepsState, optax.ConditionallyMaskState, optax.ConditionallyTransformState
_WITH_HYPERPARAMS = optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState

# The optimizers that need a loop of their own, by the class of their state.
_REFUSED = {
    optax.LookaheadState: "optax.lookahead, which keeps a fast and a slow copy of the params",
    optax.MonitorState: "optax.monitor, whose state changes its structure, unlike that of optax.snapshot",
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "optax.contrib.dpsgd or differentially_private_aggregate, which needs a gradient for each sample"
    ),
}


def check_optimizer(optimizer: Any) -> None:
    """Require an optax optimizer."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        fix = "Call it, as in optax.adam(1e-3)." if callable(optimizer) else "Pass one such as optax.adam(1e-3)."
        raise StructureError(f"expects an optax optimizer, but got {describe(optimizer)}. {fix}")


def start(optimizer: Any, params: Tree) -> tuple[Tree, Tree]:
    """Return the params as JAX arrays, and the optimizer's first state."""
    check_optimizer(optimizer)
    params = checked_params(params)
    opt_state = with_firm_dtypes(with_fills_from_host(optimizer.init, params))
    for kind, name in _REFUSED.items():
        if states_of(opt_state, kind):
            raise StructureError(
                f"expects an optimizer that fits a compiled training step, but got {name}. "
                "Use it in a loop of your own, with jax.grad and optax.apply_updates."
            )
    return _distinct((params, opt_state))


def checked_params(params: Tree) -> Tree:
    """Return the params as JAX arrays of real or complex numbers."""
    if params is None or callable(params):
        raise StructureError(f"expects params, but got {describe(params)}. Pass the first result of lux.setup.")
    params = with_firm_dtypes(as_host_tree(params))
    for name, leaf in named_leaves(params).items():
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise DTypeError(
                f"expects floating params, but `{name or 'params'}` is {leaf.dtype}. Write 1.0 for 1, keep what does "
                "not train in the state, and check that params come before state."
            )
    return params


def _distinct(tree: Tree) -> Tree:
    """Copy any array that stands in a tree twice, as in L-BFGS's first state. It could not be donated."""
    leaves, structure = jax.tree.flatten(tree)
    first = {id(leaf): index for index, leaf in reversed(list(enumerate(leaves)))}
    return jax.tree.unflatten(structure, [x if first[id(x)] == i else jnp.copy(x) for i, x in enumerate(leaves)])


def states_of(opt_state: Tree, kind: Any) -> list[Any]:
    """Return the states of a class, at any depth. They tell which optimizers a combined one is made of."""
    found = []

    def note(node: Any) -> bool:
        if isinstance(node, kind):
            found.append(node)
        return False

    jax.tree.leaves(opt_state, is_leaf=note)
    return found


def has_line_search(opt_state: Tree) -> bool:
    """Tell whether any part of an optimizer is a line search."""
    return bool(states_of(opt_state, _LINE_SEARCHES))


def searches_a_line(opt_state: Tree) -> bool:
    """Tell whether an optimizer has a line search, and makes it at every step."""
    return has_line_search(opt_state) and not states_of(opt_state, _WITH_PAUSES)


def skips_bad_gradients(opt_state: Tree) -> bool:
    """Tell whether an optimizer was built to train on after a gradient that is not finite."""
    return bool(states_of(opt_state, (optax.ApplyIfFiniteState, optax.ZeroNansState))) or any(
        jax.tree.leaves(state.skip_state) for state in states_of(opt_state, optax.MultiStepsState)
    )


def hyperparams(opt_state: Tree) -> dict[str, Any]:
    """Return the settings that `optax.inject_hyperparams` keeps in the state, without those that follow a schedule."""
    states = states_of(opt_state, _WITH_HYPERPARAMS)
    return {
        name if len(states) == 1 else f"{name} of optimizer {number}": value
        for number, state in enumerate(states, 1)
        for name, value in state.hyperparams.items()
        if name not in getattr(state, "hyperparams_states", ())
    }


def without_hyperparams(opt_state: Tree, filler: Any = None) -> Tree:
    """Return a state with `filler` in place of every injected setting."""
    copy = jax.tree.map(lambda leaf: leaf, opt_state)  # new dicts, to write in
    for state in states_of(copy, _WITH_HYPERPARAMS):
        state.hyperparams.update(dict.fromkeys(state.hyperparams, filler))
    return copy


def update(
    optimizer: optax.GradientTransformation,
    opt_state: Tree,
    params: Tree,
    grads: Tree,
    loss: jax.Array | None = None,
    loss_of: Callable[[Tree], jax.Array] | None = None,
) -> tuple[Tree, Tree]:
    """Return the next params and optimizer state. Some optimizers need `loss`, or the function `loss_of`."""
    grads = _ascent(grads)
    failure = None
    for extras in _extra_arguments(optimizer, opt_state, grads, loss, loss_of):
        try:
            with full_precision():
                updates, new_state = optimizer.update(grads, opt_state, params, **extras)
        except TypeError as error:
            failure = failure or error
        else:
            return optax.apply_updates(params, updates), _like_old_state(new_state, opt_state)
    if isinstance(failure, LuxError):
        raise failure
    fix = "Check how it is built." if loss_of else "If it needs the loss, use train_step, fit or minimize."
    raise StructureError(
        f"expects an optimizer that can update these params, but it raised: {failure}. {fix}"
    ) from failure


def _ascent(grads: Tree) -> Tree:
    """JAX's gradient of a complex parameter is the conjugate of the direction of steepest ascent."""
    return jax.tree.map(lambda grad: grad.conj() if jnp.iscomplexobj(grad) else grad, grads)


def _extra_arguments(optimizer: Any, opt_state: Tree, grads: Tree, loss: Any, loss_of: Any) -> list[dict[str, Any]]:
    """Return the sets of keywords to try on `optimizer.update`, the largest first.

    A wrapper such as `optax.chain` hands all its keywords on, so no signature tells which ones its parts take.
    """
    if loss_of is None:
        if has_line_search(opt_state):
            raise StructureError(
                "expects an optimizer that needs only gradients, but got one with a line search, which must evaluate "
                "the loss. Use train_step, fit or minimize."
            )
        return [{}]
    needed = {}
    if states_of(opt_state, (optax.contrib.SophiaState, optax.contrib.HutchinsonState)):
        needed["obj_fn"] = loss_of
    if states_of(opt_state, optax.contrib.SAMState):
        needed["grad_fn"] = lambda params, _: _ascent(jax.grad(loss_of)(params))
    offers = [{"value": loss, "grad": grads, "value_fn": loss_of} | needed, {"value": loss} | needed, needed, {}]
    accepted = inspect.signature(optimizer.update).parameters
    if any(entry.kind is entry.VAR_KEYWORD for entry in accepted.values()):
        return offers
    return [{name: value for name, value in offers[0].items() if name in accepted}]


def _like_old_state(new: Tree, old: Tree) -> Tree:
    """Give the state its old dtypes, which a compiled loop needs. Refuse a cast that would change its values."""

    def cast(path: Any, leaf: Any, like: Any) -> jax.Array:
        was, now = jnp.result_type(like), jnp.result_type(leaf)
        kinds = jnp.inexact, jnp.complexfloating
        if any(jnp.issubdtype(now, kind) and not jnp.issubdtype(was, kind) for kind in kinds):
            raise DTypeError(
                f"expects the optimizer's state to keep its kind of numbers, but `opt_state.{dotted(path)}` goes from "
                f"{was} to {now}. Have the optimizer's `init` give it as {now}."
            )
        return jnp.asarray(leaf, was)

    return jax.tree.map_with_path(cast, new, old)


def all_finite(tree: Tree) -> jax.Array:
    """Tell whether every number in a tree is finite."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()
