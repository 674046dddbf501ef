import functools
import re

import jax
import jax.numpy as jnp
import pytest

import luxpy as lux
from luxpy.kernels import scanning
from tests.helpers import assert_close, normal


def step(carry, inputs):
    carry = jnp.tanh(carry * inputs["gain"] + inputs["x"])
    return carry, {"y": 2 * carry, "nothing": None}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [2, 10, 11])
def test_the_form_for_a_gpu_equals_a_plain_scan(length, reverse):
    plain = functools.partial(jax.lax.scan, step, reverse=reverse)
    arguments = normal(3), {"x": normal(length, 3, seed=1), "gain": normal(length, seed=2)}

    def results(scan):
        return jax.jit(lambda *given: (scan(*given), jax.jacrev(scan, (0, 1))(*given)))(*arguments)

    assert_close(results(functools.partial(scanning._unrolled, plain, length, reverse)), results(plain))


class OwnCell(lux.LSTMCell):
    def __call__(self, x, params, state):
        return super().__call__(x, params, state)


@pytest.mark.parametrize("cell", [lux.LSTMCell(2, 3), OwnCell(2, 3)])
def test_the_platform_that_is_lowered_for_decides_how_many_steps_a_pass_makes(cell):
    model = lux.Recurrence(cell)
    traced = jax.jit(lux.apply).trace(model, normal(32, 35, 2), *lux.setup(0, model))  # too tiny a cell for C++
    for platform, passes in (("cpu", 35), ("cuda", 7)):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert re.findall(r"cond \{\s+%\w+ = stablehlo.constant dense<(\d+)>", text) == [str(passes)]
