"""`check_bijector` and its rules, which a bijector should follow in addition to those of a layer."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.bijectors.base import Bijector, as_real, check_bijector_given
from luxpy.core.errors import ShapeError, naming
from luxpy.core.model import apply, setup
from luxpy.core.modes import testmode
from luxpy.core.trees import Tree
from luxpy.testing.rules import blame, close, is_inexact, require, rules_without


@naming("check_bijector")
def check_bijector(bijector: Bijector, x: Any, *, skip: Collection[str] = ()) -> None:
    """Test the log-determinant and the inverse of a bijector.

    Values are compared in float64 and in test mode. Each rule is tested with the initial params and with slightly
    perturbed params, because a bijector that starts as the identity would hide its mistakes. These are the rules:

    - `call`: The output is finite. The plain call gives the same `y` as `with_logabsdet_jacobian`, and each sample
      gives the same `y` alone as in the batch.
    - `logdet`: The log-determinant is finite, and equals `slogdet` of the Jacobian from `jax.jacfwd`.
    - `inverse`: The inverse maps `y` back to `x`, and its log-determinant is the negative of the forward map's.

    Use `check_layer` to test the rules that hold for every layer.

    Args:
        bijector: The bijector to test.
        x: The points to test at, of shape `(..., features)`. They must lie in the bijector's domain.
        skip: The names of the rules to leave out. Pass `"inverse"` for a bijector that has no inverse.

    Raises:
        AssertionError: If the bijector breaks a rule. The message names the rule.

    Examples:
        >>> lux.testing.check_bijector(lux.bijectors.Exp(), np.ones((2, 1)))  # passes, so it raises nothing
    """
    bijector = check_bijector_given(bijector, "bijector")
    rules = rules_without(skip, _RULES)
    with jax.enable_x64():
        x = jnp.atleast_1d(as_real(x)).astype(jnp.float64)
        if x.size == 0:
            raise ShapeError(f"expects points to test at, but got shape {x.shape}. Pass at least one point.")
        params, state = setup(0, bijector, dtype=jnp.float64)
        rng = np.random.default_rng(0)

        def perturb(leaf: Any) -> Any:
            return leaf + rng.normal(0, 0.01, np.shape(leaf)) if is_inexact(leaf) else leaf

        perturbed_params = jax.tree.map(perturb, params)
        for name, rule in rules.items():
            with blame(bijector, name):
                for trial_params in (params, perturbed_params):
                    rule(bijector, x, trial_params, testmode(state))


@jax.jit
def _forward(bijector: Bijector, x: jax.Array, params: Tree, state: Tree) -> Tree:
    return bijector.with_logabsdet_jacobian(x, params, state)[0]


@jax.jit
def _backward(bijector: Bijector, y: jax.Array, params: Tree, state: Tree) -> Tree:
    return bijector.inverse_with_logabsdet_jacobian(y, params, state)[0]


@jax.jit
def _one_by_one(bijector: Bijector, x: jax.Array, params: Tree, state: Tree) -> Tree:
    """Run each sample in a batch of size 1. Return the outputs, and the log-determinants of the full Jacobians."""

    def output(sample: jax.Array) -> jax.Array:
        y, _ = _forward(bijector, jax.lax.broadcast_to_rank(sample, x.ndim), params, state)
        return y.ravel()

    samples = x.reshape(-1, x.shape[-1])
    jacobians = jax.vmap(jax.jacfwd(output))(samples)
    _, logdets = jnp.linalg.slogdet(jacobians)
    outputs = jax.vmap(output)(samples)
    return outputs.reshape(x.shape), logdets.reshape(x.shape[:-1])


def _same_output(bijector: Bijector, x: jax.Array, params: Tree, state: Tree) -> None:
    y, _ = _forward(bijector, x, params, state)
    require(bool(np.isfinite(y).all()), "its output is not finite. Check that `x` lies in its domain.")
    close(apply(bijector, x, params, state)[0], y, "the plain call's output")
    close(_one_by_one(bijector, x, params, state)[0], y, "the output of each sample on its own", 1e-6)


def _logdet(bijector: Bijector, x: jax.Array, params: Tree, state: Tree) -> None:
    _, logdet = _forward(bijector, x, params, state)
    require(bool(np.isfinite(logdet).all()), "its log-determinant is not finite")
    want = _one_by_one(bijector, x, params, state)[1]
    close(logdet.astype(want.dtype), want, "the log-determinant, compared with slogdet(jacfwd)", 1e-6)


def _round_trip(bijector: Bijector, x: jax.Array, params: Tree, state: Tree) -> None:
    y, logdet = _forward(bijector, x, params, state)
    recovered_x, inverse_logdet = _backward(bijector, y, params, state)
    close(recovered_x, x, "the inverse of the output, compared with `x`", 1e-6)
    close(inverse_logdet.astype(logdet.dtype), -logdet, "the inverse's log-determinant", 1e-6)


_RULES = {"call": _same_output, "logdet": _logdet, "inverse": _round_trip}
