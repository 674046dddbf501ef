"""Many copies of one model, which run and train as one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.backend import keys
from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.settings import check_size
from luxpy.core.display import label
from luxpy.core.edits import changes, with_changes
from luxpy.core.errors import ShapeError, StructureError, naming
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.trees import Tree, describe, named_leaves
from luxpy.core.value import checked
from luxpy.core.vector import ParamVector, as_tree
from luxpy.core.wrapper import Wrapper, child_of, is_transparent
from luxpy.training.objective import as_objective, evaluate, named_aux, takes_key


class Ensemble(Wrapper):
    """`count` members with the same architecture and different weights, which all get the same input.

    Args:
        model: The layer that each member is.
        count: The number of members.

    Output: the members' outputs, stacked on a new axis 0.

    Params and state: the model's own, with the members stacked on a new axis 0 of every array. Each member has its own
    initial weights and its own random keys. `jax.tree.map(lambda a: a[i], (params, state))` gives those of member `i`.

    Examples:
        >>> ensemble = lux.Ensemble(lux.MLP((2, 8, 1)), 5)
        >>> params, state = lux.setup(0, ensemble)
        >>> y, state = ensemble(jnp.ones((32, 2)), params, state)
        >>> params["layer_1"]["weight"].shape, y.shape
        ((5, 2, 8), (5, 32, 1))
    """

    model: Layer = checked(check_layer_given)
    count: int = checked(check_size)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return _stacked(lambda key: self.model.init_params(key, dtype), key, self.count)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return _stacked(lambda key: self.model.init_state(key, dtype), key, self.count)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        return _map_members(functools.partial(self.model, x), params, state, self.count)

    def lux_sample_axes(self, x: Any) -> list[Tree]:
        return self.model.lux_sample_axes(x)  # the same axes of the input are free, though the output has one more

    @naming("Ensemble.each")
    def each(self, objective: Any) -> Callable[..., tuple[jax.Array, Tree, dict[str, Any]]]:
        """Return the objective that applies a loss or an objective to every member.

        Its loss is the sum of the members' losses, so each member gets the gradient that it would get alone. With an
        optimizer that treats every number apart, such as SGD or Adam, each then trains as it would alone. Clipping by
        the global norm and L-BFGS tie the members together.

        Args:
            objective: A `Loss`, or an objective written for one member. All members get the same batch, and the same
                `key` if it asks for one. Whatever else is in the params must have the members on axis 0 too.

        Returns:
            An objective for `fit` and `train_step`. Its aux has each member's loss as `"member_loss"`, and each entry
            of the members' own aux, with the members on axis 0.

        Examples:
            >>> ensemble = lux.Ensemble(lux.Dense(1, 1), 3)
            >>> run = lux.TrainState.create(ensemble, *lux.setup(0, ensemble), optax.sgd(0.1))
            >>> x = jnp.linspace(-1, 1, 32)[:, None]
            >>> run, history = lux.fit(run, ensemble.each(lux.MSELoss()), (x, 3 * x), steps=20)
            >>> history.aux["member_loss"].shape
            (20, 3)
        """
        # Partials are compared by their contents, so `train_step` does not compile again for an equal objective.
        return functools.partial(_each_with_key if takes_key(as_objective(objective)) else _each, objective)


def _stacked(make: Callable[[jax.Array], Tree], key: jax.Array, count: int) -> Tree:
    if not is_concrete(key):  # one trace serves all members
        return jax.vmap(make)(jax.random.split(key, count))
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(make, keys.split(key, count)))


def _map_members(
    f: Callable[[Tree, Tree], tuple[Any, Tree]], params: Tree, state: Tree, count: int
) -> tuple[Any, Tree]:
    """Return `f(params, state) -> (result, state)` of every member, stacked."""

    def on_member(params: Tree, state: Tree) -> tuple[Any, Tree]:
        result, new_state = f(params, state)
        return result, changes(new_state, state)

    params = jax.tree.map(as_tree, params, is_leaf=lambda node: isinstance(node, ParamVector))
    for name, leaf in named_leaves({"params": params, "state": state}).items():
        if jnp.shape(leaf)[:1] != (count,):
            raise ShapeError(
                f"expects the {count} members on axis 0 of `{name}`, but got shape {jnp.shape(leaf)}. Set up the "
                f"ensemble, not its model, and give each member a copy of anything else: `jnp.full({count}, 1.0)`."
            )
    result, changed = jax.vmap(on_member, axis_size=count)(params, state)
    return result, with_changes(state, changed)


def _member_of(model: Any) -> tuple[Layer, int]:
    """Return one member and their number. The wrappers around an ensemble, as from `freeze`, go around the member."""
    if isinstance(model, Ensemble):
        return model.model, model.count
    if is_transparent(model):
        member, count = _member_of(child_of(model))
        return model._lux_map_children(lambda *_: member), count
    raise StructureError(
        "expects an Ensemble as the model of an objective from `each`, but got "
        f"{label(model) if isinstance(model, Layer) else describe(model)}. Make the run from the ensemble, and put any "
        "other layer inside it, as in Ensemble(Chain(...), count)."
    )


def _each(objective: Any, model: Any, params: Tree, state: Tree, batch: Any, key: Any = None) -> tuple[Any, ...]:
    member, count = _member_of(model)

    def on_member(params: Tree, state: Tree) -> tuple[Any, Tree]:
        loss, (state, aux) = evaluate(as_objective(objective), member, params, state, batch, lambda: key)
        return named_aux(aux) | {"member_loss": loss}, state

    aux, state = _map_members(on_member, params, state, count)
    return aux["member_loss"].sum(), state, aux


def _each_with_key(objective: Any, model: Any, params: Tree, state: Tree, batch: Any, key: Any) -> tuple[Any, ...]:
    """Do as `_each` does. A `key` without a default is how an objective asks for one."""
    return _each(objective, model, params, state, batch, key)
