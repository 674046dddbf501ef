"""What is minimised: a loss or a user's function, in one form, with its results checked."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.backend.equality import Static
from luxpy.core.dtypes import full_precision
from luxpy.core.errors import DTypeError, ShapeError, StructureError
from luxpy.core.samples import unshare
from luxpy.core.trees import Tree, describe, dotted, named_leaves, structure_of
from luxpy.core.value import show
from luxpy.losses.base import Loss
from luxpy.training.signatures import accepts, asks_for

_FORM = "`objective(model, params, state, batch) -> (loss, state, aux)`"


def as_objective(objective: Any) -> Loss | Static:
    """Return a loss or a function as something that can be an argument of a jitted function."""
    return objective if isinstance(objective, Loss) else Static(objective)


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Require the `(x, target)` that a loss or a metric needs."""
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise StructureError(
            f"expects each batch to be (x, target), for a loss or a metric, but got {describe(batch)}. Pass a tuple, "
            "with several inputs nested, as in ((u, y), target). For several batches, pass a DataLoader or a "
            "list of such tuples. A list of arrays counts as a list of batches."
        )
    return batch[0], batch[1]


def evaluate(
    objective: Loss | Static, model: Any, params: Tree, state: Tree, batch: Any, make_key: Callable[[], jax.Array]
) -> tuple[jax.Array, Any]:
    """Return `loss, (state, aux)`. The key is made only for an objective that asks for one."""
    batch = unshare(batch)
    with full_precision():
        if isinstance(objective, Loss):
            x, target = split_batch(batch)
            prediction, new_state = model(x, params, state)
            result: Any = objective(prediction, target), new_state, {}
        else:
            keywords = {"key": make_key()} if takes_key(objective) else {}
            result = objective.value(model, params, state, batch, **keywords)
    if not (isinstance(result, tuple) and len(result) == 3):
        raise StructureError(
            f"expects {_FORM}, but it returned {describe(result)}. End it with `return loss, state, {{}}`."
        )
    loss, new_state, aux = result
    return check_scalar(loss), (_like_old_state(new_state, state), aux)


def takes_key(objective: Loss | Static) -> bool:
    """Tell whether an objective asks for a random key, and raise if it is no objective."""
    if isinstance(objective, Loss):
        return False
    f = objective.value
    if isinstance(f, type) or not callable(f):
        raise StructureError(f"expects a loss or {_FORM}, but got {describe(f)}. Pass one such as lux.MSELoss().")
    keywords = ["key"] if asks_for(f, "key", after=4) else []
    if not accepts(f, 4, *keywords):
        raise StructureError(
            f"expects a loss or {_FORM}, but got {show(f)}, which does not take those four. "
            "Wrap a function of (prediction, target) in lux.Loss. Only a further parameter named `key` is filled in; "
            "bind any other with functools.partial."
        )
    return bool(keywords)


def named_aux(aux: Tree) -> dict[str, Any]:
    """Return the arrays of an aux under the names that the history gives them."""
    return {name or "aux": leaf for name, leaf in named_leaves(aux).items()}


def check_scalar(loss: Any) -> jax.Array:
    """Require one real number."""
    if not (hasattr(loss, "shape") or isinstance(loss, int | float)) or jnp.shape(loss) != ():
        raise ShapeError(f"expects a scalar loss, but got {describe(loss)}. Reduce it with a mean or a sum.")
    loss = jnp.asarray(loss)
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        raise DTypeError(
            f"expects a real floating loss, but got {loss.dtype}. Of a complex residual, take `abs(r) ** 2`."
        )
    return loss.astype(loss.dtype)  # not weakly typed


def _like_old_state(new: Tree, old: Tree) -> Tree:
    """Require the state to come out as it went in."""
    if structure_of(new) != structure_of(old):
        changed = sorted(named_leaves(new).keys() ^ named_leaves(old).keys())
        found = f"one that differs at {changed[:8]}" if changed else f"{structure_of(new)} for {structure_of(old)}"
        raise StructureError(
            f"expects the new state to have the structure of the old, but got {found}. Return every child's state "
            "from a layer, and the model's state, in the mode that it came in, second from an objective."
        )

    def check(path: Any, leaf: Any, like: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf)
        if getattr(leaf, "weak_type", False) and jnp.result_type(leaf, like) == like.dtype:
            leaf = leaf.astype(like.dtype)
        if (leaf.shape, leaf.dtype) != (like.shape, like.dtype):
            raise (DTypeError if leaf.shape == like.shape else ShapeError)(
                f"expects `state.{dotted(path)}` to stay {like.dtype}{list(like.shape)}, but got "
                f"{leaf.dtype}{list(leaf.shape)}. Have the layer return it in the shape and dtype that it came in."
            )
        return leaf

    return jax.tree.map_with_path(check, new, old)


FAILED_SOLVE = "With a differential equation in the loss, a failed solve is a likely cause: see `solution.reason`."
