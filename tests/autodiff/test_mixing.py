"""The check for mixed points, held to the full Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.autodiff.dependence.verdict import Dependence, Verdict
from luxpy.diffeq import NeuralODE, solve
from tests.autodiff.programs import APART, MIXING, OPAQUE, W, centre, linear_primitive, on_host, repeat, with_rule
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")
ORDERS = [(1,), (0, 1)]


def derive(model, y, orders=ORDERS):
    return lux.derivatives(model, y, *lux.setup(0, model, dtype=float), orders)[0]


def trace(model, y, orders=ORDERS):
    return jax.eval_shape(lambda y: derive(model, y, orders), y)


def follow(f, y, order=2):
    return Dependence(jax.make_jaxpr(f)(y), y.ndim - 1, 1, order)


def from_the_full_jacobian(f, y):
    """Return the derivatives of `ORDERS` by each row's own point, and the largest first one by another point."""

    def along(g, i):
        return lambda y: jax.jacfwd(lambda column: g(y.at[:, i].set(column)))(y[:, i])

    jacobian = jax.jacfwd(f)(y)
    own = jnp.einsum("nkn->nk", jacobian[..., 1]), jnp.einsum("nknn->nk", along(along(f, 0), 1)(y))
    return own, jnp.abs(jacobian * (1 - jnp.eye(len(y)))[:, None, :, None]).max()


def random_program(seed):
    """Return a few steps, each of which reads one or two earlier values, and whether any of them mixes points."""
    rng = np.random.default_rng(seed)
    tables = [MIXING if rng.random() < 0.2 else APART for _ in range(3)]
    steps = [(table[rng.choice(list(table))], rng.integers(at + 1), rng.integers(5)) for at, table in enumerate(tables)]
    wrappers = [lambda f: f, lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda y: repeat(f, y, 1)]

    def program(y):
        values = [y]
        for step, other, wrapper in steps:
            x = values[-1] if other == len(values) - 1 else values[-1] + jnp.sin(values[other] @ W)
            values.append(wrappers[wrapper](step)(x))
        return values[-1]

    return program, any(table is MIXING for table in tables)


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_gives_the_full_jacobians_diagonal_or_is_refused(seed):
    program, may_mix = random_program(seed)
    y = normal(4 + seed % 2, 4, seed=seed, dtype=float)  # if it is square, sizes cannot tell the axes apart
    if may_mix and follow(program, y).verdict == Verdict.MIXED:
        with pytest.raises(lux.StructureError, match="mixes points"):
            trace(lux.WrappedFunction(program), y)
        return
    found, (want, by_others) = jax.jit(
        lambda y: (derive(lux.WrappedFunction(program), y), from_the_full_jacobian(program, y))
    )(y)
    assert by_others < 1e-9
    assert_close(found, want, 1e-7)


@pytest.mark.parametrize("name", APART)
def test_harmless_code_is_proven_so_and_the_points_are_followed_beyond_it(name):
    for points in (4, 5):
        dependence = follow(APART[name], np.ones((points, 4)))
        assert dependence.verdict == Verdict.INDEPENDENT
        (lineage,) = dependence.lineages
        assert (lineage.owners.max(1) == np.arange(points)).all()


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_refused_with_its_layer(name):
    model = lux.Chain(APART["set"], inner=lux.Chain(lux.NoOp(), MIXING[name], jnp.sin))
    with pytest.raises(lux.StructureError, match=r"inner\.layer_2 = .* mixes points"):
        trace(model, np.ones((5, 4)))


@pytest.mark.parametrize("f", [APART["set"], APART["newton"], APART["solve"]])
def test_batchnorm_in_train_mode_is_refused_after_any_readable_operation(f):
    with pytest.raises(lux.StructureError, match=r"layer_2 = BatchNorm.* mixes points"):
        trace(lux.Chain(f, lux.BatchNorm(4)), np.ones((5, 4)))


@pytest.mark.parametrize("f", OPAQUE.values(), ids=OPAQUE)
def test_batchnorm_in_train_mode_is_refused_before_an_opaque_operation(f):
    with pytest.raises(lux.StructureError, match=r"layer_1 = BatchNorm.* mixes points"):
        trace(lux.Chain(lux.BatchNorm(4), f), np.ones((5, 4)))


@pytest.mark.parametrize(("points", "after"), [(5, jnp.sin), (4, jnp.sin), (5, lambda h: jnp.sin(centre(h)))])
@pytest.mark.parametrize("name", OPAQUE)
def test_an_opaque_operation_gives_the_full_jacobians_diagonal(name, points, after):
    def f(y):
        return after(OPAQUE[name](jnp.tanh(y @ W)) @ W)

    y = normal(points, 4, dtype=float)
    assert follow(f, y).verdict == Verdict.UNKNOWN
    found, (want, _) = jax.jit(lambda y: (derive(lux.WrappedFunction(f), y), from_the_full_jacobian(f, y)))(y)
    assert_close(found, want, 1e-9)


def test_an_unknown_operation_that_is_written_in_jax_is_read():
    dependence = follow(linear_primitive("twice", lambda y: 2 * y), np.ones((5, 4)))
    assert dependence.verdict == Verdict.INDEPENDENT


@pytest.mark.parametrize("last", [jnp.transpose, lambda h: h])
def test_the_points_axis_is_found_when_the_lengths_are_equal(last):
    model = lux.Chain(jnp.sin, linear_primitive("thrice", lambda y: 3 * y, in_numpy=True), last)
    y = normal(2, 2, dtype=float)
    assert_close(jax.jit(lambda y: derive(model, y, [(0,)]))(y), (last(3 * np.cos(y) * [1, 0]),))


def test_points_that_an_opaque_operation_reorders_are_refused_or_nan():
    model = lux.Chain(jnp.sin, linear_primitive("reverse_in_numpy", lambda y: y[::-1], in_numpy=True))
    y = normal(2, 3, dtype=float)
    with pytest.raises(lux.StructureError, match=r"layer_2 = .* mixes points"):
        derive(model, y, [(0,)])
    assert np.isnan(jax.jit(lambda y: derive(model, y, [(0,)]))(y)).any()


def test_an_opaque_operation_on_one_point_at_a_time_is_proven_harmless():
    f = OPAQUE["own primitive in NumPy"]
    assert follow(lambda y: jax.lax.map(f, y), np.ones((4, 4))).verdict == Verdict.INDEPENDENT


def test_a_layer_that_declares_its_points_independent_takes_one_pass():
    class Declared(lux.Layer):
        def __call__(self, y, params, state):
            return OPAQUE["own primitive in NumPy"](y), state

        def lux_sample_axes(self, y):
            return [0]

    y = normal(7, 2, dtype=float)
    assert "7,7" not in str(jax.make_jaxpr(lambda y: derive(Declared(), y, [(0,)]))(y))
    assert_close(derive(Declared(), y, [(0,)]), (np.tile([3.0, 0], (7, 1)),))
    with pytest.raises(lux.StructureError, match=r"layer_2 = BatchNorm.* mixes points"):
        trace(lux.Chain(Declared(), lux.BatchNorm(2)), y)


def test_a_rule_on_the_host_that_vmap_cannot_batch_runs_point_by_point():
    def weigh(t):
        return jax.pure_callback(lambda t: np.cumsum(t, 0), jax.ShapeDtypeStruct(t.shape, t.dtype), t)

    model, y = lux.WrappedFunction(with_rule(jnp.sin, lambda x, t: x * weigh(t))), normal(3, 1)
    assert_close(jax.jit(lambda y: derive(model, y, [(0,)]))(y), (y,))


def test_point_by_point_keeps_the_state_the_layout_and_the_gradient():
    def network(middle):
        return lux.DeepONet(lux.Chain(lux.Dense(3, 4), lux.BatchNorm(4)), lux.Chain(lux.Dense(2, 4), middle, jnp.sin))

    @jax.jit
    def results(model, x):
        def loss(params):
            found, new_state = lux.derivatives(model, x, params, state, [(), (0, 0)])
            return (found[1] ** 2).sum(), (found, new_state)

        params, state = lux.setup(0, model, dtype=float)
        return jax.grad(loss, has_aux=True)(params)

    x = normal(3, 3, dtype=float), normal(3, 5, 2, dtype=float)
    opaque = OPAQUE["own primitive in NumPy"]
    assert_close(results(network(opaque), x), results(network(lambda y: 3 * y), x), 1e-9)


@pytest.mark.parametrize("f", [lambda y: y[:, ::-1], lambda y: jax.lax.map(lambda row: row[::-1], y), centre])
def test_each_leading_axis_counts_points(f):
    with pytest.raises(lux.StructureError, match="layer_2"):
        trace(lux.Chain(jnp.sin, f), np.ones((3, 3, 2)))


@pytest.mark.parametrize(
    "f", [jnp.transpose, jnp.ravel, lambda y: jnp.concatenate([y, y**2]), lambda y: y.reshape(2, 3, 2), jnp.stack]
)
def test_the_output_may_arrange_the_points_in_any_way_that_keeps_their_order(f):
    assert follow(f, np.ones((6, 2))).verdict == Verdict.INDEPENDENT


def test_points_are_followed_through_the_blocks_of_a_shard_map():
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    y = np.ones((8, 4))

    def sharded(f, before, after):
        return follow(jax.shard_map(f, mesh=mesh, in_specs=jax.P(*before), out_specs=jax.P(*after)), y)

    for spec in ([("a", "b")], ["b", "a"]):
        dependence = sharded(jnp.sin, spec, spec)
        assert dependence.verdict == Verdict.INDEPENDENT
    assert sharded(centre, ["a"], ["a"]).verdict == Verdict.MIXED
    assert sharded(jnp.sin, [("a", "b")], [("b", "a")]).verdict == Verdict.MIXED
    assert sharded(lambda y: y - jax.lax.pmean(y, "a"), ["a"], ["a"]).verdict == Verdict.UNKNOWN


def test_a_model_under_debug_is_proven_independent():
    model = lux.debug(lux.Dense(4, 2, lux.tanh))
    assert follow(lambda y: model(y, *lux.setup(0, model))[0], np.ones((5, 4))).verdict == Verdict.INDEPENDENT


def test_one_point_may_have_its_coordinates_picked_apart():
    for f in (lambda y: jnp.stack([y[0] ** 2, y[1]]), lambda y: y[np.array([0, 1])] ** np.array([2, 1])):
        assert_close(derive(lux.WrappedFunction(f), np.array([3.0, 4.0]), [(0,)]), (np.array([6.0, 0.0]),))


def test_the_number_of_functions_may_be_symbolic():
    model = lux.DeepONet(lux.Dense(3, 4), lux.MLP((2, 4, 4)))
    u = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), float)
    assert jax.eval_shape(lambda u: derive(model, (u, np.ones((5, 2)))), u)[0].shape == (u.shape[0], 5)


@pytest.mark.parametrize(
    "f",
    [
        lambda y: y - jax.lax.stop_gradient(y.mean(0)),
        lambda y: jnp.asarray(W)[y.argmax(0)].sum(0) * y,
        APART["newton"],
        APART["switch"],
        APART["statistics without a derivative"],
    ],
)
def test_at_order_zero_the_values_are_followed_where_no_derivative_passes(f):
    y = np.ones((5, 4))
    assert follow(f, y, order=1).verdict == Verdict.INDEPENDENT
    assert follow(f, y, order=0).verdict == Verdict.MIXED


def test_at_order_zero_code_under_vmap_keeps_points_apart():
    for name in ("newton under vmap", "cond under vmap", "set under vmap", "table", "solve"):
        assert follow(APART[name], np.ones((5, 4)), order=0).verdict == Verdict.INDEPENDENT


reverse_sine = jax.custom_vjp(lambda x: jnp.sin(x))
reverse_sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))


@pytest.mark.parametrize("f", [reverse_sine, jax.checkpoint(reverse_sine), lambda y: repeat(reverse_sine, y)])
def test_a_custom_vjp_is_refused_with_its_layer(f):
    with pytest.raises(lux.StructureError, match=r"layer_2 = .* has a `jax.custom_vjp`.*custom_jvp") as caught:
        trace(lux.Chain(jnp.sin, f, jnp.sin), np.ones((5, 4)))
    assert caught.value.path == "layer_2"


def test_a_custom_vjp_that_is_not_differentiated_is_accepted():
    y = normal(3, 1, dtype=float)
    for f in (
        lambda y: reverse_sine(1.0) + jnp.sin(y),
        with_rule(reverse_sine, lambda x, t: jnp.cos(x) * t),
        lambda y: jnp.sin(y) + on_host(jnp.floor(y)),
    ):
        assert_close(derive(lux.WrappedFunction(f), y, [(0, 0)]), (-np.sin(y),))


def test_a_mutable_array_is_refused_with_its_layer():
    def through_a_ref(y):
        ref = jax.new_ref(jnp.zeros_like(y))
        ref[...] = y
        return ref[...]

    with pytest.raises(lux.StructureError, match=r"layer_2 = .* mutable"):
        trace(lux.Chain(jnp.sin, through_a_ref), np.ones((5, 4)))


@pytest.mark.parametrize("remat3", [False, True])
def test_remat_changes_neither_the_derivatives_nor_the_check(remat3):
    if remat3 and "jax_remat3" not in jax.config.values:
        pytest.skip("this JAX has only one implementation of checkpoint")
    net, y = lux.Chain(lux.Dense(2, 3), jnp.sin, lux.Dense(3, 1)), normal(5, 2, dtype=float)
    params, state = lux.setup(0, net, dtype=float)

    def results(model):
        def loss(params):
            return sum((s**2).sum() for s in lux.derivatives(model, y, params, state, ORDERS)[0])

        return jax.jit(jax.value_and_grad(loss))(params)

    want, before = results(net), jax.config.values.get("jax_remat3")
    if remat3:
        jax.config.update("jax_remat3", True)
    try:
        assert_close(results(lux.Remat(net)), want, 1e-10)
        with pytest.raises(lux.StructureError, match=r"layer_2 = BatchNorm.* mixes points"):
            trace(lux.Remat(lux.Chain(jnp.sin, lux.BatchNorm(2))), y)
    finally:
        if remat3:
            jax.config.update("jax_remat3", before)


def test_a_neural_ode_in_forward_mode_gives_the_flows_jacobian():
    model = NeuralODE(lux.WrappedFunction(lambda u: -(u**2)), (0, 1), solver="tsit5", sensealg="forward", rtol=1e-9)
    y = np.array([[0.5], [1.0], [2.0]])
    assert_close(jax.jit(lambda y: derive(model, y, [(0,)]))(y), (1 / (1 + y) ** 2,))


@pytest.mark.parametrize(
    ("field", "sensealg", "text"), [(centre, "forward", "mixes points"), (jnp.sin, "checkpoint", 'sensealg="forward"')]
)
def test_a_neural_ode_that_couples_the_points_or_has_no_forward_mode_is_refused(field, sensealg, text):
    model = lux.Chain(jnp.sin, NeuralODE(lux.WrappedFunction(field), (0, 1), solver="tsit5", sensealg=sensealg))
    with pytest.raises(lux.StructureError, match=f"layer_2.* = .*{text}"):
        trace(model, np.ones((3, 2)), [(0,)])


def test_the_points_may_be_the_saved_times_of_a_solve():
    def decay(y):
        return solve(lambda u, p, t: -u, 1.0, (0, 1), saveat=y[:, 0], solver="tsit5", sensealg="forward").u

    y = np.array([[0.2], [0.5], [0.9]])
    assert_close(jax.jit(lambda y: derive(lux.WrappedFunction(decay), y, [(0,)]))(y), (-np.exp(-y[:, 0]),), 1e-5)
