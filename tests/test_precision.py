"""No float32 product is left to a GPU's default, TF32. The tests read the lowered programs, and need no GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux
from luxpy.diffeq import NeuralODE, solve
from tests.helpers import normal, start

A, SGD = normal(3, 3) / 3, optax.sgd(0.05)


def assert_full_precision(text):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution)\b.*xf32>.*", text)
    assert products
    assert [line for line in products if line.count("HIGHEST") < 2 and "algorithm" not in line] == []


def for_cuda(f, *arguments):
    return jax.jit(f).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("sensealg", "solver"), [("checkpoint", "auto"), ("backsolve", "tsit5"), ("forward", "kvaerno5")]
)
def test_the_gradient_of_a_solve(sensealg, solver):
    def end(p):
        return solve(lambda u, p, t: -p * jnp.sin(u), jnp.ones(3), (0, 1), p, solver=solver, sensealg=sensealg).u.sum()

    assert_full_precision(for_cuda(jax.value_and_grad(end), jnp.ones(3)))


def test_the_gradient_of_a_neural_ode_through_apply():
    model = NeuralODE(lux.Dense(3, 3, lux.tanh), (0, 1))
    params, state = lux.setup(0, model)
    assert_full_precision(for_cuda(jax.grad(lambda params: lux.apply(model, A, params, state)[0].sum()), params))


@jax.custom_vjp
def product(x):
    return x @ A


product.defvjp(lambda x: (x @ A, None), lambda _, cotangent: (cotangent @ A.T,))


def objective(model, params, state, batch):
    return jnp.mean(product(params * batch) ** 2), state, {}


def draw(rows):
    return lambda key, _: jax.random.normal(key, (rows, 3)) @ A


def run_of(rows):
    return lux.TrainState.create(None, normal(rows, 3), {}, SGD)


# Each has its own number of rows, so that it compiles its own programs.
USES = {
    "fit": lambda: lux.fit(run_of(11), objective, draw(11), steps=1, validation=draw(11)),
    "train_step": lambda: lux.train_step(run_of(12), objective, 1.0),
    "compute_gradients": lambda: lux.compute_gradients(run_of(13), objective, 1.0),
    "minimize": lambda: lux.minimize(lambda x: product(x).sum() ** 2, normal(14, 3), optax.lbfgs(), maxiters=2),
    "least_squares": lambda: lux.least_squares([(lambda p, x: product(p * x), draw(15))], np.ones(3), maxiters=1),
    "batched_jacobian": lambda: lux.batched_jacobian(product, normal(16, 3)),
}


@pytest.mark.parametrize("use", USES)
def test_a_users_backward_pass_and_data_function(use, tmp_path):
    before = jax.config.read("jax_dump_ir_to")
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        USES[use]()
    finally:
        jax.config.update("jax_dump_ir_to", before)
    assert_full_precision("\n".join(path.read_text() for path in tmp_path.glob("*.mlir")))


@pytest.mark.parametrize("layer", [lux.Conv, lux.ConvTranspose])
@pytest.mark.parametrize("preset", ["BF16_BF16_F32_X6", "TF32_TF32_F32_X3"])
def test_a_convolution_under_a_preset_that_it_cannot_follow(preset, layer):
    run = start(layer(4, 4, (3, 3)), SGD)
    total = jax.grad(lambda params, x: jnp.sum(run.model(x, params, run.state)[0] ** 2), (0, 1))
    with jax.default_matmul_precision(preset):
        assert_full_precision(for_cuda(total, run.params, normal(2, 8, 8, 4)))
