import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.diffeq import NeuralODE
from tests.helpers import assert_close, normal

X = normal(4, 3)


@pytest.mark.parametrize("outputs", [2, 3, 5])
def test_equals_the_closed_form_and_differentiates(outputs):
    weight, scale = normal(3, outputs, seed=1), normal(4, 1, seed=2)

    def found(weight):
        return lux.batched_jacobian(lambda x: scale * jnp.sin(x @ weight), X)

    def closed(weight):
        return (scale * jnp.cos(X @ weight))[:, :, None] * weight.T

    with jax.default_matmul_precision("highest"):
        assert_close(found(weight), closed(weight))
        assert_close(*(jax.jit(jax.grad(lambda w, f=f: (f(w) ** 2).sum()))(weight) for f in (found, closed)), 1e-4)


def test_further_axes_are_flattened():
    x = np.arange(12).reshape(2, 2, 3)
    assert_close(lux.batched_jacobian(lambda x: (x**2).sum((1, 2)), x), 2.0 * x.reshape(2, 1, 6))


def test_a_complex_output():
    assert_close(lux.batched_jacobian(lambda x: 1j * x, [[1.0], [2.0]]), np.full((2, 1, 1), 1j))


@pytest.mark.parametrize(
    ("f", "x", "message"),
    [
        (lux.Dense(3, 2), X, "lux.Stateful"),
        (jnp.sin, X[0], r"x\[None\]"),
        (lambda x: (x, {}), X, "Drop the state"),
        (lambda x: x.sum(0), X, "batch axis first"),
        (lambda x: x.argmax(1), X, "no derivative"),
    ],
)
def test_mistakes(f, x, message):
    with pytest.raises(lux.LuxError, match=f"^batched_jacobian expects.*{message}"):
        lux.batched_jacobian(f, x)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x - x.mean(0),
        lambda x: jnp.tile(x.cumsum(0), 2),
        lambda x: x - x[0],
        lambda x: jnp.tile(x - x[1], 2),
        lambda x: x + jnp.roll(x, 2, axis=0),
        lambda x: x.at[3].add(x[1]),
        lambda x: jnp.pad(x, ((0, 0), (0, 1))).T,
    ],
)
def test_samples_that_affect_each_other_give_the_diagonal_blocks(f):
    want = np.einsum("bibj->bij", jax.jacobian(f)(X))
    assert_close(lux.batched_jacobian(f, X), want)
    assert_close(jax.jit(lambda x: lux.batched_jacobian(f, x))(X), want)


def test_independent_samples_need_no_proof():
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, cotangent: (2 * x * cotangent,))

    def sorted_and_restored(x):
        order = jnp.argsort(x[:, 0])
        return (x[order] ** 2)[jnp.argsort(order)]

    for f in (square, sorted_and_restored):
        assert_close(jax.jit(lambda x, f=f: lux.batched_jacobian(f, x))(X), 2 * X[:, :, None] * np.eye(3))


def test_a_dependence_that_cancels_is_allowed():
    def softmax(x):
        shifted = jnp.exp(x - x.max())
        return shifted / shifted.sum(-1, keepdims=True)

    assert_close(jax.jit(lambda x: lux.batched_jacobian(softmax, x))(X), jax.vmap(jax.jacobian(jax.nn.softmax))(X))


@pytest.mark.parametrize("outputs", [2, 4])
@pytest.mark.parametrize("first", [lux.Dense(3, 3, lux.gelu), NeuralODE(lux.Dense(3, 3), (0, 1), sensealg="forward")])
def test_independent_samples_share_their_passes(first, outputs):
    net = lux.Chain(first, lux.Dense(3, outputs))
    f = lux.Stateful(net, *lux.setup(0, net))
    program = jax.make_jaxpr(lambda x: lux.batched_jacobian(f, x))(X)
    assert "scan" not in [eqn.primitive.name for eqn in program.eqns]
