import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import luxpy as lux
from luxpy.kernels import bias_activation, fused_dense_bias_activation
from tests.helpers import assert_close, normal

sigmoid = scipy.special.expit
SELU = 1.0507009873554805, 1.6732632423543772
FORMULAS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: SELU[0] * np.where(x > 0, x, SELU[1] * np.expm1(x)),
    "gelu": lambda x: x * sigmoid(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)),
    "gelu_erf": lambda x: x * scipy.special.ndtr(x),
    "sigmoid": sigmoid,
    "log_sigmoid": scipy.special.log_expit,
    "hard_sigmoid": lambda x: np.clip((x + 3) / 6, 0, 1),
    "tanh": np.tanh,
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "swish": lambda x: x * sigmoid(x),
    "hard_swish": lambda x: x * np.clip((x + 3) / 6, 0, 1),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "softshrink": lambda x: np.sign(x) * np.maximum(np.abs(x) - 0.5, 0),
    "tanhshrink": lambda x: x - np.tanh(x),
    "trelu": lambda x: x * (x > 1),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "lisht": lambda x: x * np.tanh(x),
    "logcosh": lambda x: np.log(np.cosh(x)),
    "softmax": scipy.special.softmax,
    "log_softmax": scipy.special.log_softmax,
    "glu": lambda x: x[: len(x) // 2] * sigmoid(x[len(x) // 2 :]),
}
FROM_OUTPUT = [
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "celu",
    "selu",
    "sigmoid",
    "log_sigmoid",
    "hard_sigmoid",
    "tanh",
    "softplus",
]


def forward(f):
    return lambda t: jax.jvp(f, (t,), (jnp.ones_like(t),))[1]


def reverse(f):
    return jax.grad(lambda t: f(t).sum())


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", FORMULAS)
def test_each_activation_equals_its_formula_and_stays_finite(name):
    def fused(x):
        return bias_activation(name, x, None)

    @jax.jit
    def measure(x, far):
        f = getattr(lux, name)
        return f(x), fused(x), forward(fused)(x), [(g(far), reverse(g)(far)) for g in (f, fused)], f(x * jnp.nan)

    x, far = np.linspace(-7.05, 7.05, 30), np.float32([-1e4, -100, 0, 0, 100, 1e4])
    plain, value, slope, extremes, of_nan = measure(x, far)
    assert_close((plain, value), (FORMULAS[name](x),) * 2, 1e-12)
    assert_close(slope, (FORMULAS[name](x + 1e-6) - FORMULAS[name](x - 1e-6)) / 2e-6, 1e-7)
    assert all(np.isfinite(leaf).all() and leaf.dtype == np.float32 for leaf in jax.tree.leaves(extremes))
    assert np.isnan(of_nan).all()


@pytest.mark.usefixtures("x64")
def test_second_arguments():
    x = np.array([-2.0, 0.3, 2.0])
    assert_close(lux.elu(x, 3), np.array([3 * np.expm1(-2), 0.3, 2]))
    assert_close(lux.celu(x, 4), np.array([4 * np.expm1(-0.5), 0.3, 2]))
    assert_close(lux.softshrink(x, 1.5), np.array([-0.5, 0, 0.5]))
    np.testing.assert_allclose(lux.logcosh(1e-10), 0.5e-20)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "activation", [*FROM_OUTPUT, "identity", "gelu", jnp.sin, functools.partial(lux.elu, alpha=2.0)]
)
def test_every_path_equals_the_plain_formula_up_to_third_derivatives(activation):
    plain = getattr(lux, activation) if isinstance(activation, str) else activation
    point, line = ([3 * normal(*shape, seed=seed, dtype=float) for shape in ((4, 2), (2, 3), (3,))] for seed in (0, 1))

    def derivatives(f):
        def along_the_line(t):  # the cube makes every order depend on all those below it
            return (f(*(p + t * d / 9 for p, d in zip(point, line, strict=True))) ** 3).mean()

        results = []
        for modes in ((forward,) * 3, (reverse,) * 3, (reverse, forward, reverse)):
            g = along_the_line
            for mode in modes:
                g = mode(g)
                results.append(g(jnp.zeros(())))
        return results

    want = derivatives(lambda x, w, b: plain(x @ w + b))
    assert_close(derivatives(lambda x, w, b: fused_dense_bias_activation(activation, x, w, b)), want, 1e-9)
    assert_close(derivatives(lambda x, w, b: bias_activation(activation, x @ w, b)), want, 1e-9)


def kept(f, *arguments):
    """Return the output, and the arrays that are kept for the backward pass."""
    y, pullback = jax.vjp(f, *map(jnp.asarray, arguments))
    return y, jax.tree.leaves(pullback)


@pytest.mark.parametrize("activation", [None, "identity", lux.identity])
def test_the_identity_keeps_nothing(activation):
    assert kept(functools.partial(bias_activation, activation), normal(5, 3), normal(3))[1] == []


@pytest.mark.parametrize("activation", [*FROM_OUTPUT, jnp.tanh, jax.nn.sigmoid, jax.nn.relu])
def test_these_keep_only_their_output(activation):
    y, arrays = kept(functools.partial(bias_activation, activation), normal(5, 3), normal(3))
    assert_close(arrays, [y], 0)


@pytest.mark.parametrize("activation", ["gelu", "gelu_erf", "swish", "mish", "lisht", "logcosh"])
def test_on_a_grid_these_keep_only_their_input(activation):
    x, bias = normal(1, 2, 5, 3), normal(3)
    assert_close(kept(functools.partial(bias_activation, activation), x, bias)[1], [x + bias], 0)


def test_sigmoid_keeps_its_relative_accuracy_far_below_zero():
    x = np.linspace(-87, 20, 50, dtype=np.float32)
    np.testing.assert_allclose(bias_activation("sigmoid", x, None), sigmoid(x.astype(float)), rtol=1e-6)


def test_a_stack_keeps_one_array_a_layer():
    model = lux.MLP((2, 3, 4, 5), lux.tanh, final_activation=lux.relu)
    params, state = lux.setup(0, model)
    _, pullback = jax.vjp(lambda params: model(jnp.ones((7, 2)), params, state)[0], params)
    distinct = {leaf.unsafe_buffer_pointer(): leaf.shape for leaf in jax.tree.leaves(pullback) if leaf.shape[0] == 7}
    assert sorted(distinct.values()) == [(7, 2), (7, 3), (7, 4), (7, 5)]


@pytest.mark.skipif(not hasattr(jax.config, "jax_remat3"), reason="this JAX has only one kind of checkpoint")
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("activation", ["tanh", "relu", "softplus"])
def test_with_the_new_checkpoint_derivatives_hold_and_only_the_output_is_kept(activation):
    x, bias = normal(2, 3, dtype=float), normal(3, seed=1, dtype=float)

    def derivatives(f):
        def total(x):
            return (f(x) ** 3).sum()

        def scanned(x):
            return jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0].sum()

        third = jax.grad(lambda x: forward(forward(total))(x))
        ways = jax.grad(total), jax.hessian(total), third, jax.grad(jax.checkpoint(total)), jax.grad(scanned)
        return jax.jit(lambda x: [way(x) for way in (*ways, jax.vmap(forward(f), 0), jax.jacfwd(f))])(x)

    want = derivatives(lambda x: getattr(lux, activation)(x + bias))
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        got = derivatives(lambda x: bias_activation(activation, x, bias))
        y, arrays = kept(functools.partial(bias_activation, activation), x, bias)
    finally:
        jax.config.update("jax_remat3", before)
    assert_close(got, want, 1e-9)
    assert_close(arrays, [y], 0)


@pytest.mark.parametrize(
    ("shape", "axis", "message"), [((4,), 1, "has the axis 1"), ((), -1, "has the axis -1"), ((3,), 0, "an even size")]
)
def test_glu_names_an_axis_that_it_cannot_split(shape, axis, message):
    with pytest.raises(lux.ShapeError, match=message):
        lux.glu(np.ones(shape), axis)


def test_a_dead_relu_stops_an_infinite_gradient():
    assert jax.grad(lambda x: jnp.sqrt(bias_activation("relu", x, None)))(-1.0) == 0


def test_a_users_function_may_close_over_a_traced_or_changing_value():
    assert jax.grad(lambda a: bias_activation(lambda x: a * x, 2.0, 1.0))(5.0) == 3
    gain = [1.0]

    def activation(x):
        return gain[0] * x

    first, gain[0] = bias_activation(activation, 2.0, None), 3.0
    assert (first, bias_activation(activation, 2.0, None)) == (2, 6)


@given(leading=st.lists(st.integers(1, 3), max_size=2), use_bias=st.booleans())
def test_dense_takes_any_leading_axes(leading, use_bias):
    x, weight, bias = normal(*leading, 3), normal(3, 2), normal(2) if use_bias else None
    assert_close(fused_dense_bias_activation("tanh", x, weight, bias), np.tanh(x @ weight + (bias if use_bias else 0)))


def test_a_bias_may_not_enlarge_the_output():
    with pytest.raises(lux.ShapeError, match="bias_activation expects a bias that fits"):
        bias_activation(None, np.ones((5, 1)), np.ones(5))
