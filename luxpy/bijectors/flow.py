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
    """A normalizing flow: the distribution of `x = bijector(z)`, where `z` is standard normal.

    As a layer, it computes the log density `log p(x) = log N(z; 0, I) + log |det dz/dx|`, using the bijector's inverse.

    - Input: an array `(..., features)`.
    - Output: the log density `(...)`. Outside the support it is -inf, or NaN if an `Elementwise` limits the support.
    - Params: those of `bijector`.
    - State: that of `bijector`.

    Args:
        bijector: The map from the normal distribution to the data. It must be defined for all real inputs.
        features: The dimension of the distribution.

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
        normal_log_density = -0.5 * (jnp.square(z) + math.log(2 * math.pi)).sum(-1)
        return accumulate(logdet, normal_log_density), state

    @naming("Flow.sample")
    def sample(self, key: Any, count: int, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        """Draw samples from the distribution.

        Args:
            key: A JAX random key, or an integer seed.
            count: The number of samples.
            params: The flow's params.
            state: The flow's state.

        Returns:
            `(samples, state)`, where `samples` has the shape `(count, features)`. Its dtype is that of the params and
            the state, or JAX's default float if they hold no floating-point arrays.
        """
        arrays = [leaf for leaf in jax.tree.leaves((params, state)) if hasattr(leaf, "dtype")]
        floats = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
        dtype = jnp.result_type(float, *floats)
        shape = check_size("count", count), self.features
        # Half precision has too few random bits to sample the tails, so z is drawn in at least float32.
        z = jax.random.normal(as_key(key), shape, jnp.promote_types(dtype, jnp.float32)).astype(dtype)
        # A subclass may have its own `__call__`, but the density follows the methods with the log-determinant.
        (x, _), state = self.bijector.with_logabsdet_jacobian(z, params, state)
        return x, state
