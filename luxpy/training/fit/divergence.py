"""Finding the step at which a training diverged, and the likely cause."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.errors import DivergenceError, LuxError
from luxpy.core.trees import Tree, named_leaves
from luxpy.data.protocol import Chunk
from luxpy.training.fit.device_loop import stays_finite
from luxpy.training.fit.dispatch import Dispatcher
from luxpy.training.objective import FAILED_SOLVE
from luxpy.training.optimizers import all_finite
from luxpy.training.step import TrainState, objective_at


def healthy_steps(dispatcher: Dispatcher, run: TrainState, chunk: Chunk, steps: int) -> int:
    """Return the number of healthy steps at the start of a chunk, given that one of the first `steps` is not healthy.

    The compiled loop keeps no copy of earlier runs, since that would slow it down. So this function repeats the steps
    from `run`, and finds the number by bisection.
    """
    good, bad = 0, steps  # `good` steps are known to be healthy, and `bad` steps are known to include a failure
    while bad - good > 1:
        # The loop usually stops at the step that fails, so the first guess is that only the last step failed.
        is_first_guess = good == 0 and bad == steps
        guess = bad - 1 if is_first_guess else (good + bad) // 2
        if dispatcher.start(run, chunk, guess).results().is_healthy:
            good = guess
        else:
            bad = guess
    return good


def explain(
    before: TrainState, after: TrainState, loss: float, dispatcher: Dispatcher, chunk: Chunk, index: int
) -> DivergenceError:
    """Return the error for the failed step from `before` to `after`, which is step `index` of the chunk."""
    advice = (
        "Lower the learning rate or clip the gradients. To find a layer that produces NaN, use lux.debug(model). "
        f"{FAILED_SOLVE}"
    )
    old_state = _floats(before.state)
    new_state = _floats(after.state)
    if not np.isfinite(loss):
        symptom = f"the loss is {loss}"
    elif not all_finite(after.params):
        symptom = "the updated params are not finite"
    else:
        names = [name for name in new_state if not stays_finite(old_state[name], new_state[name])]
        symptom = f"the model's state is no longer finite at {names}"
        advice = "Scale the inputs down, or keep the state in a wider dtype, such as float32."

    # Look for a more specific cause. An error during this search must not hide the divergence.
    with contextlib.suppress(Exception):
        batch = chunk.batch(index, before)
        arrays = _floats(jax.tree.map(jnp.asarray, batch))
        bad_arrays = [name for name, array in arrays.items() if not jnp.isfinite(array).all()]
        if bad_arrays:
            advice = (
                f"The batch holds NaN or infinity at {bad_arrays}. Unless those values are padding, clean the data."
            )
        try:  # without jit, a label or index that is out of range raises an error and does not become NaN
            objective_at(before, dispatcher.objective, batch, dispatcher.seed, before.params)
        except LuxError as cause:
            advice = f"The cause: {cause}"

    error = DivergenceError(
        f"Training diverged at step {before.step}: {symptom}. {advice} "
        "This error's `.run` is the train state from before that step."
    )
    error.step = int(before.step)
    error.params = before.params
    return error


def _floats(tree: Tree) -> dict[str, Any]:
    """Return the real and complex floating-point leaves of a pytree, by their paths."""
    return {name: leaf for name, leaf in named_leaves(tree).items() if jnp.issubdtype(leaf.dtype, jnp.inexact)}
