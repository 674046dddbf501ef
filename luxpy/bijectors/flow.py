"""Normalizing flows."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.bijectors.base import Bijector, accumulate, check_bijector_given
from luxpy.core.checks.inputs import with_features
from luxpy.core.checks.settings import as_key, check_size
from luxpy.core.errors import naming
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.core.wrapper import Wrapper


class Flow(Wrapper):
    """The distribution of `bijector(z)` for a standard normal `z`, as a layer that gives the log density of its input.

    It maps `(..., features)` to `(...)`, through the bijector's inverse. Outside the support the log density is -inf,
    or NaN where an `Elementwise` sets the support. The bijector must be defined for all real inputs.

    Params and state: the bijector's own.

    Examples:
        >>> flow = lux.bijectors.Flow(lux.bijectors.Exp(), features=1)  # the log-normal distribution
        >>> params, state = lux.setup(0, flow)
        >>> log_density, state = flow(jnp.array([[1.0], [-1.0]]), params, state)
        >>> [round(value, 3) for value in log_density.tolist()]
        [-0.919, -inf]
        >>> samples, state = flow.sample(0, 100, params, state)
        >>> samples.shape
        (100, 1)
    """

    bijector: Bijector = checked(check_bijector_given)
    features: int = checked(check_size)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = with_features(x, self.features)
        (z, logdet), state = self.bijector.inverse_with_logabsdet_jacobian(x, params, state)
        return accumulate(logdet, -0.5 * (jnp.square(z) + math.log(2 * math.pi)).sum(-1)), state

    @naming("Flow.sample")
    def sample(self, key: Any, count: int, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        """Return `(samples, state)`, with samples of shape `(count, features)`. `key` is a JAX key or a seed.

        They have the dtype of the params and state or, with no floats in those, JAX's default.
        """
        leaves = [leaf for leaf in jax.tree.leaves((params, state)) if hasattr(leaf, "dtype")]
        dtype = jnp.result_type(float, *(leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)))
        shape = check_size("count", count), self.features
        # Half precision has too few random bits to reach the tails.
        z = jax.random.normal(as_key(key), shape, jnp.promote_types(dtype, jnp.float32)).astype(dtype)
        return self.bijector(z, params, state)
