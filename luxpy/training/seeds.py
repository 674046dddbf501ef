"""The random keys that training derives from its `seed`. Each use gets a different key.

A key depends only on the seed and the step number. It is therefore the same in `fit`, in `train_step`, and after
resuming from a checkpoint.
"""

from typing import Any

import jax

from luxpy.backend import keys

# These numbers are folded into the seed, as step numbers are for a data function. No int32 step can equal them.
_VALIDATION = 2**32 - 1
_OBJECTIVE = 2**32 - 2


def for_objective(seed: jax.Array | None, step: Any) -> jax.Array:
    """Return the key that an objective gets at a step. A `seed` of None means the seed 0."""
    seed = keys.from_seed(0) if seed is None else seed
    return jax.random.fold_in(keys.fold_in(seed, _OBJECTIVE), step)


def for_validation_data(seed: jax.Array) -> jax.Array:
    """Return the key for a function that draws the validation data. It is the same at every evaluation."""
    return keys.fold_in(keys.fold_in(seed, _VALIDATION), 0)


def for_validation_objective(seed: jax.Array) -> jax.Array:
    """Return the key that an objective gets during validation. It is the same at every evaluation."""
    return keys.fold_in(keys.fold_in(seed, _VALIDATION), 1)
