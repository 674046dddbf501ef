"""The random keys that training derives from its `seed`. No two uses share one.

A key depends only on the seed and the step. So it is the same in `fit`, in `train_step` and after a resume.
"""

from typing import Any

import jax

from luxpy.backend import keys

# `run.step` is an int32, so it never reaches these numbers.
_VALIDATION = 2**32 - 1
_OBJECTIVE = 2**32 - 2


def for_data(seed: jax.Array, step: Any) -> jax.Array:
    """Return a data function's key at a step."""
    return jax.random.fold_in(seed, step)


def for_objective(seed: jax.Array | None, step: Any) -> jax.Array:
    """Return an objective's key at a step. None stands for the seed 0."""
    seed = keys.from_seed(0) if seed is None else seed
    return jax.random.fold_in(keys.fold_in(seed, _OBJECTIVE), step)


def for_validation_data(seed: jax.Array) -> jax.Array:
    """Return the one key of a function that draws the validation data."""
    return keys.fold_in(keys.fold_in(seed, _VALIDATION), 0)


def for_validation_objective(seed: jax.Array) -> jax.Array:
    """Return the one key that an objective gets in validation."""
    return keys.fold_in(keys.fold_in(seed, _VALIDATION), 1)
