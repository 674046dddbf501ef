"""The train state, and one step of training."""

import dataclasses
import functools
from typing import Any, Self

import jax
import numpy as np
import optax

from luxpy.backend.host import to_jax
from luxpy.backend.programs import jit_for_users_code
from luxpy.core.checks.settings import as_key
from luxpy.core.dtypes import with_firm_dtypes
from luxpy.core.errors import ShapeError, StructureError, naming
from luxpy.core.inputs import as_host_tree
from luxpy.core.layer import check_layer_given
from luxpy.core.layout import count
from luxpy.core.trees import Tree, describe, dotted, structure_of
from luxpy.training import averaging, optimizers, seeds
from luxpy.training.objective import as_objective, evaluate


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["params", "state", "opt_state", "step"],
    meta_fields=["model", "optimizer"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TrainState:
    """All that training carries from one step to the next, as a pytree. Make one with `create`.

    Attributes:
        model: The layer.
        params: What trains: the model's params, a ParamVector, or any larger tree that the objective understands.
        state: The model's state.
        optimizer: The optax optimizer.
        opt_state: Its state.
        step: The number of steps taken, a scalar array.
    """

    model: Any
    params: Tree
    state: Tree
    optimizer: optax.GradientTransformation
    opt_state: Tree
    step: jax.Array

    @classmethod
    @naming("TrainState.create")
    def create(cls, model: Any, params: Tree, state: Tree, optimizer: optax.GradientTransformation) -> Self:
        """Return the train state before the first step."""
        for layer in jax.tree.leaves(model):  # layers have no leaves, and several may come in a tuple or dict
            check_layer_given(layer)
        params, opt_state = optimizers.start(optimizer, params)
        return cls(model, params, with_firm_dtypes(state), optimizer, opt_state, to_jax(np.int32(0)))

    @property
    def eval_params(self) -> Tree:
        """The params to predict with: the average that `lux.averaged` or a schedule-free optimizer keeps, or `params`.

        Examples:
            >>> model = lux.Dense(2, 1)
            >>> run = lux.TrainState.create(model, *lux.setup(0, model), lux.averaged(optax.adam(1e-3), 0.99))
            >>> lux.predict(model, jnp.ones((5, 2)), run.eval_params, run.state).shape
            (5, 1)
        """
        return averaging.eval_params(self.params, self.opt_state)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some attributes changed. For another optimizer, use `create`."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        return f"TrainState({type(self.model).__name__}, {count(self.params):,} parameters, step={self.step})"


def check_run(run: Any) -> None:
    """Require a train state."""
    if not isinstance(run, TrainState):
        fix = "Unpack the result of the call before, or make one with" if isinstance(run, tuple) else "Make one with"
        raise StructureError(
            f"expects a TrainState first, but got {describe(run)}. "
            f"{fix} lux.TrainState.create(model, params, state, optimizer)."
        )


def objective_at(
    run: TrainState, objective: Any, batch: Any, seed: jax.Array | None, params: Tree
) -> tuple[jax.Array, Any]:
    """Return `loss, (state, aux)` at some params, with the state and the key that the run's next step has."""
    return evaluate(objective, run.model, params, run.state, batch, lambda: seeds.for_objective(seed, run.step))


def _as_seed(seed: Any) -> jax.Array | None:
    """Return a seed as a key. The default is None, since making a key would slow down every small step."""
    return None if type(seed) is int and seed == 0 else as_key(seed)


def _gradients(
    run: TrainState, objective: Any, batch: Any, seed: jax.Array | None
) -> tuple[Tree, jax.Array, Any, TrainState]:
    at = functools.partial(objective_at, run, objective, batch, seed)
    (loss, (state, aux)), grads = jax.value_and_grad(at, has_aux=True)(run.params)
    return grads, loss, aux, run.replace(state=state)


def _updated(run: TrainState, grads: Tree, *loss_and_its_function: Any) -> TrainState:
    params, opt_state = optimizers.update(run.optimizer, run.opt_state, run.params, grads, *loss_and_its_function)
    return run.replace(params=params, opt_state=opt_state, step=run.step + 1)


def step_with(run: TrainState, objective: Any, batch: Any, seed: jax.Array | None) -> tuple[TrainState, jax.Array, Any]:
    """Make one step, with arguments that have been checked. It is not compiled."""

    def loss_of(params: Tree) -> jax.Array:  # from the old state, so that every trial draws the same masks
        return objective_at(run, objective, batch, seed, params)[0]

    grads, loss, aux, after = _gradients(run, objective, batch, seed)
    return _updated(after, grads, loss, loss_of), loss, aux


_compiled_gradients = jit_for_users_code(_gradients)
_compiled_step = jit_for_users_code(step_with)
_donating_step = jit_for_users_code(step_with, donate_argnums=0)


@naming("compute_gradients")
def compute_gradients(
    run: TrainState, objective: Any, batch: Any, *, seed: Any = 0
) -> tuple[Tree, jax.Array, Any, TrainState]:
    """Return `(grads, loss, aux, run)`, compiled. The new run has the model's new state, and the old params.

    `objective`, `batch` and `seed` are as for `train_step`. The objective's key changes only with `seed` and
    `run.step`. So to add up the gradients of several batches before one update, give each batch its own `seed`.
    """
    check_run(run)
    return _compiled_gradients(run, as_objective(objective), as_host_tree(batch), _as_seed(seed))


@jit_for_users_code
def _apply_gradients(run: TrainState, grads: Tree) -> TrainState:
    if structure_of(grads) != structure_of(run.params):
        raise StructureError(
            f"expects gradients with the structure of the params, {structure_of(run.params)}, but got "
            f"{structure_of(grads)}. Pass the first result of compute_gradients."
        )
    for (path, grad), param in zip(jax.tree.leaves_with_path(grads), jax.tree.leaves(run.params), strict=True):
        if grad.shape != param.shape:
            raise ShapeError(
                f"expects shape {param.shape} for the gradient of `{dotted(path)}`, but got {grad.shape}. "
                "Average gradients over any axis that vmap has added."
            )
    return _updated(run, grads)


@naming("apply_gradients")
def apply_gradients(run: TrainState, grads: Tree) -> TrainState:
    """Return the run after one update by its optimizer, with gradients as `compute_gradients` or `jax.grad` gives."""
    check_run(run)
    return _apply_gradients(run, grads)


@naming("train_step")
def train_step(
    run: TrainState, objective: Any, batch: Any, *, donate: bool = False, seed: Any = 0
) -> tuple[TrainState, jax.Array, Any]:
    """Make one compiled step, and return `(run, loss, aux)`. The loss is that from before the update.

    It does not wait for the device, and so does not check that the loss is finite. `fit` does, and is faster.

    It follows the rule of `jax.jit`: the objective, the model and the optimizer are traced once, so a later change in
    what they close over is not seen. Pass such a value in the batch. `fit` traces them again at each call.

    Args:
        run: The train state.
        objective: A `Loss`, or a function `objective(model, params, state, batch) -> (loss, state, aux)`. With a
            further parameter `key`, it gets a fresh random key at each step.
        batch: Any tree of arrays; for a `Loss`, `(x, target)`.
        donate: Reuse the memory of `run`, whose arrays can then no longer be read.
        seed: With `run.step`, decides the objective's key. `fit` gives the same key for the same two.
    """
    check_run(run)
    step = _donating_step if donate else _compiled_step
    return step(run, as_objective(objective), as_host_tree(batch), _as_seed(seed))
