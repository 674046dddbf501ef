"""Finding the step at which training stopped being finite, and why."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.errors import DivergenceError, LuxError
from luxpy.core.trees import Tree, named_leaves
from luxpy.training.fit.advance import stays_finite
from luxpy.training.fit.loop import Loop
from luxpy.training.fit.sources import Chunk
from luxpy.training.objective import FAILED_SOLVE
from luxpy.training.optimizers import all_finite
from luxpy.training.step import TrainState, objective_at


def healthy_steps(loop: Loop, run: TrainState, chunk: Chunk, steps: int) -> int:
    """Return how many steps of a chunk come before the first bad one, which is among the first `steps`.

    The loop keeps no copy of the run from step to step, so that it stays fast. It is replayed instead.
    """
    good, bad = 0, steps
    while bad - good > 1:
        middle = bad - 1 if bad == steps and good == 0 else (good + bad) // 2  # most often it is the last
        good, bad = (middle, bad) if loop.start(run, chunk, middle).results().is_healthy else (good, middle)
    return good


def explain(
    before: TrainState, after: TrainState, loss: float, loop: Loop, chunk: Chunk, index: int
) -> DivergenceError:
    """Return the error for the step from `before` to `after`, which is step `index` of the chunk."""
    advice = (
        f"Lower the learning rate or clip the gradients; lux.debug(model) finds a layer that makes NaN. {FAILED_SOLVE}"
    )
    old, new = _floats(before.state), _floats(after.state)
    if not np.isfinite(loss):
        what = f"the loss is {loss}"
    elif not all_finite(after.params):
        what = "the updated params are not finite"
    else:
        names = [name for name in new if not stays_finite(old[name], new[name])]
        what = f"the model's state is no longer finite at {names}"
        advice = "Scale the inputs down, or keep the state in a wider dtype, such as float32."
    with contextlib.suppress(Exception):  # a second opinion must not hide the first
        batch = chunk.batch(index, before)
        arrays = _floats(jax.tree.map(jnp.asarray, batch))
        if places := [name for name, array in arrays.items() if not jnp.isfinite(array).all()]:
            advice = f"The batch holds NaN or infinity at {places}. If that is not padding, clean the data."
        try:  # run eagerly, a value out of range raises rather than turning into NaN
            objective_at(before, loop.objective, batch, loop.seed, before.params)
        except LuxError as cause:
            advice = f"The cause: {cause}"
    error = DivergenceError(
        f"Training diverged at step {before.step}: {what}. {advice} This error's `.run` is from before that step."
    )
    error.step, error.params = int(before.step), before.params
    return error


def _floats(tree: Tree) -> dict[str, Any]:
    return {name: leaf for name, leaf in named_leaves(tree).items() if jnp.issubdtype(leaf.dtype, jnp.inexact)}
