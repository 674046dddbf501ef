"""What a stepwise function gets at the masked steps."""

import jax
import jax.numpy as jnp
import pytest

import luxpy as lux
from tests.helpers import assert_close, normal

NORMS = {
    "length": lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    "deviation": lambda x: x / x.std(axis=-1, keepdims=True),
    "logarithm": lambda x: jnp.log(abs(x)),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_an_empty_sequence_adds_nothing_to_the_gradient(norm):
    x = normal(2, 3, 4)

    @jax.jit
    @jax.grad
    def gradient(gain):
        return lux.stepwise(lambda x: gain * norm(x))(lux.Padded(x, [2, 0])).values.sum()

    assert_close(gradient(1.0), norm(x[0, :2]).sum())
