"""The error control of derivatives, on linear systems whose derivatives follow from a matrix exponential."""

import functools

import diffrax
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import luxpy as lux
from luxpy.diffeq import solve
from tests.helpers import assert_close

FRACTIONS = np.array([0.3, 0.35, 1])
WEIGHTS = np.array([[1, -0.5], [-1, 0.5], [0.7, 1]])
SHIFT = np.array([[0.0, 0], [1, 0]])


def loss(given, system, **options):
    """u' = (A + c SHIFT) u + a B0 + b B1 sin(w t), with `a` in p, `b` in args and `c` in a closure."""
    matrix, inputs, frequency, end = system

    def field(u, a, t, b):
        return (matrix + given["c"] * SHIFT) @ u + a * inputs[0] + b * inputs[1] * jnp.sin(frequency * t)

    options |= {"args": {"b": given["b"]}, "saveat": end * FRACTIONS}
    return jnp.sum(WEIGHTS * solve(field, given["u0"], (0, end), given["a"], **options).u)


def exact_gradient(given, system):
    """The state (u, 1, sin, cos) is linear and autonomous. Return the gradient, and the largest size of each entry."""
    matrix, inputs, frequency, end = system
    generator, directions = np.zeros((5, 5)), {name: np.zeros((5, 5)) for name in "abc"}
    generator[:2, :2], generator[3:, 3:] = matrix, [[0, frequency], [-frequency, 0]]
    directions["a"][:2, 2], directions["b"][:2, 3], directions["c"][:2, :2] = *inputs, SHIFT
    generator += sum(given[name] * direction for name, direction in directions.items())
    start = np.array([*given["u0"], 1, 0, 1])

    def sensitivities(t):
        by = {name: scipy.linalg.expm_frechet(t * generator, t * e)[1][:2] @ start for name, e in directions.items()}
        return by | {"u0": scipy.linalg.expm(t * generator)[:2, :2]}

    rows = [sensitivities(t) for t in end * FRACTIONS]
    path = [*rows, *map(sensitivities, np.linspace(0, end, 14))]
    gradient = {name: sum(w @ row[name] for w, row in zip(WEIGHTS, rows, strict=True)) for name in given}
    return gradient, {name: max(abs(row[name]).max() for row in path) for name in given}


@functools.cache
def compiled(solver, sensealg):
    return jax.jit(jax.vmap(jax.grad(functools.partial(loss, solver=solver, sensealg=sensealg))))


@st.composite
def cases(draw, stiff):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    kinds = [[[-1, 0.5], [0.3, -4]], [[0, 3], [-3, -0.1]], [[0.3, 1], [0, -30]]]
    matrix = np.array(draw(st.sampled_from(kinds + stiff * [[[-1, 1], [0, -1e5]]]))) * rng.uniform(0.7, 1.3, (2, 2))
    inputs = rng.normal(size=(2, 2)) * draw(st.sampled_from([[[1], [1]], [[1e3], [1e-3]], [[1e-6], [1]]]))
    start, drive = draw(st.sampled_from([(0, 0), (1e-9, 0), (1e-9, 1e-9), (0, 1), (1, 0), (1, 1)]))
    a, b = drive * rng.normal(size=2) / abs(inputs).max(axis=1)
    given = {"u0": start * rng.normal(size=2), "a": a, "b": b * draw(st.sampled_from([0, 1])), "c": np.float64(0)}
    return given, (matrix, inputs, rng.uniform(1, 20), draw(st.sampled_from([5.0, 2.0, -0.1 * (not stiff), 0.0])))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("solver", "sensealg"),
    [("auto", "checkpoint"), ("kvaerno5", "forward"), (diffrax.Dopri5(), "checkpoint")],
    ids=["auto", "kvaerno5-forward", "dopri5"],
)
def test_linear_systems_at_rest_near_rest_forced_and_stiff(solver, sensealg):
    @hypothesis.given(st.tuples(*[cases(stiff=solver in ("auto", "kvaerno5"))] * 2))
    def check(pair):
        gradients = compiled(solver, sensealg)(*jax.tree.map(lambda *leaves: np.stack(leaves), *pair))
        for index, (given, system) in enumerate(pair):
            exact, sizes = exact_gradient(given, system)
            for name in given:
                np.testing.assert_allclose(gradients[name][index], exact[name], 0, 1e-3 * sizes[name], err_msg=name)

    check()


def test_float32_with_scales_far_apart_a_tiny_loss_and_a_gradient_that_is_only_rounding_noise():
    def end(p, factor):
        def field(u, p, t):
            nothing = (u * p[2] + 0.3 * p[2]) - (u + 0.3) * p[2] + jnp.sin(u * p[2]) ** 2 + jnp.cos(u * p[2]) ** 2 - 1
            return 1 - u + 1e3 * p[0] + 1e-3 * p[1] * jnp.sin(20 * t) + nothing

        return factor * solve(field, 0.0, (0, 5), p, solver="tsit5").u[0]

    gradient = jax.jit(jax.grad(end))
    exact = [1e3 * (1 - np.exp(-5)), 1e-3 * (np.sin(100) - 20 * np.cos(100) + 20 * np.exp(-5)) / 401]
    for factor in 1.0, 1e-25:
        found = gradient(np.array([0, 0, 0.7]), factor) / factor
        np.testing.assert_allclose(found[:2], exact, 1e-3)
        assert abs(found[2]) < 1e-5
    assert not gradient(np.zeros(3), 0.0).any()


@pytest.mark.usefixtures("x64")
def test_a_long_solve_is_replayed_from_its_checkpoints():
    def end(frequency, length):
        def field(u, w, t):
            return [w * u[1], -w * u[0]]

        solution = solve(field, [0.0, 1], (0, length), frequency, solver="tsit5", dtmax=0.01)
        return solution.u[0, 0], solution.steps

    gradient = jax.jit(jax.grad(end, has_aux=True))
    for length in 1.27, 1.3, 7.0, 100.0:  # the last has more steps between two checkpoints than are kept
        slope, steps = gradient(1.0, length)
        assert steps >= length / 0.01
        assert_close(slope, length * np.cos(length), 1e-8)


@pytest.mark.usefixtures("x64")
def test_backsolve_is_right_or_nan_and_has_second_derivatives():
    def end(rate, drive):
        def field(u, p, t):
            return p[0] * (1 - u) + p[1] * jnp.sin(20 * t)

        return solve(field, 2.0, (0, 3), (rate, drive), solver="tsit5", sensealg="backsolve").u[0]

    @jax.jit
    def derivatives(rate):
        by_rate, curvature = jax.value_and_grad(jax.grad(end))(rate, 0.0)
        return by_rate, curvature

    assert_close(derivatives(1.0), (-3 * np.exp(-3), 9 * np.exp(-3)), 1e-4)
    assert np.isnan(derivatives(20.0)[0]), "the retraced state drifts by a factor of exp(60)"


@pytest.mark.parametrize(("solver", "sensealg"), [("tsit5", "checkpoint"), ("kvaerno5", "forward")])
def test_a_field_with_a_custom_vjp(solver, sensealg):
    def on_host(x):
        return jax.pure_callback(lambda x: 3 * np.asarray(x), x, x) if solver == "tsit5" else 3 * x

    tripled = jax.custom_vjp(lambda x: x)
    tripled.defvjp(lambda x: (x, None), lambda _, cotangent: (on_host(cotangent),))

    def end(p):
        return solve(lambda u, p, t: tripled(p) - u, 0.0, (0, 20), p, solver=solver, sensealg=sensealg).u[0]

    assert_close(jax.jit(jax.grad(end))(0.0), 3.0, 1e-3)


@pytest.mark.parametrize("sensealg", [diffrax.DirectAdjoint(), diffrax.ImplicitAdjoint()])
def test_an_adjoint_without_error_control_is_refused(sensealg):
    with pytest.raises(lux.ArgumentError, match="a `sensealg` that controls the error"):
        solve(lambda u, p, t: -p * u, 1.0, (0, 1), 1.0, sensealg=sensealg)


def test_a_saturated_unit_does_not_use_up_the_steps():
    """Its weights' gradients are rounding noise in float32."""
    rng = np.random.default_rng(0)
    weights = {"in": rng.normal(size=(2, 32)), "bias": np.linspace(-9, 9, 32), "out": rng.normal(size=(32, 2)) / 8}

    def gradient(dtype, **options):
        def end(p):
            def field(u, p, t):
                return jnp.tanh(u @ p["in"] + p["bias"]) @ p["out"]

            return solve(field, jnp.array([0.5, -0.5], dtype), (0, 1), p, solver="tsit5", **options).u[-1].sum()

        return jax.jit(jax.grad(end))(jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), weights))

    found = gradient(jnp.float32, rtol=1e-4, atol=1e-4, max_steps=40)
    with jax.enable_x64():
        exact = jax.device_get(gradient(jnp.float64, dt=1e-3))
    for name in weights:
        assert abs(found[name] - exact[name]).max() < 1e-3 * abs(exact[name]).max()


def test_a_large_parameter_in_a_long_array_keeps_its_own_accuracy():
    """The last one is in units that are 1e6 times as small. It drives an input that the state's steps do not see."""
    rates = jnp.append(jnp.ones(15, jnp.float32), 1e6)

    def end(p):
        def field(u, p, t):
            return (p[:15] - 1).sum() + (p[15] / 1e6 - 1) * jnp.sin(200 * t) - u

        return solve(field, jnp.float32(0), (0, 1), p, solver="tsit5", dtmax=np.inf).u[-1]

    exact = (np.sin(200) - 200 * np.cos(200) + 200 / np.e) / (1 + 200**2) / 1e6
    assert abs(jax.grad(end)(rates)[15] / exact - 1) < 1e-2
