import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux
from luxpy.testing import check_layer
from tests.helpers import assert_close, normal, small_deeponet


@pytest.mark.parametrize("own_points", [False, True])
@pytest.mark.parametrize(("outputs", "trunk_width"), [(None, 4), (1, 4), (3, 4), (3, 12)])
def test_it_is_the_inner_product_of_branch_and_trunk(outputs, trunk_width, own_points):
    model = lux.DeepONet(lux.NoOp(), lux.NoOp(), outputs=outputs, use_bias=True)
    params, state = lux.setup(0, model)
    params["bias"] = normal(*params["bias"].shape, seed=2)
    count = outputs or 1
    u, y = normal(5, 4 * count), normal(5, 6, trunk_width, seed=1)
    want = np.zeros((5, 6, count))
    for function, point, output in np.ndindex(want.shape):
        basis = y[function * own_points, point].reshape(-1, 4)
        want[function, point, output] = u[function].reshape(count, 4)[output] @ basis[output % len(basis)]
    want = (want if outputs else want[..., 0]) + params["bias"]
    x = u, y if own_points else y[0]
    assert_close(lux.apply(model, x, params, state)[0], want)
    assert_close(lux.predict(model, x, params, state, batch_size=4), want)


def test_predict_keeps_points_apart_from_functions_when_there_are_as_many():
    model, x = small_deeponet(), (normal(10, 32), normal(10, 1))
    trees = lux.setup(0, model)
    for wrapped, marked in ((model, x), (model, (x[0], lux.Shared(x[1])))):
        assert_close(lux.predict(wrapped, marked, *trees, batch_size=5), model(x, *trees)[0])


def test_the_contract():
    model = lux.DeepONet(lux.Dense(3, 4, lux.tanh), lux.Dense(1, 2, lux.tanh), outputs=2, use_bias=True)
    check_layer(model, (normal(2, 3), normal(5, 1)))


ADAMW = optax.adamw(1e-2)


@pytest.mark.parametrize("branch_end", [lux.sigmoid, None])
@pytest.mark.parametrize("trunk_end", [lux.sigmoid, None])
@pytest.mark.slow
def test_it_trains_alike_from_a_tree_and_from_a_vector(branch_end, trunk_end):
    model = small_deeponet(branch_end, trunk_end)
    u, y = normal(64, 32), np.linspace(0, 1, 10)[:, None]
    batch = (u, y), 1 + 0.3 * np.tanh(u[:, :1]) * y[:, 0]
    params, state = lux.setup(0, model)
    runs = [lux.TrainState.create(model, form, state, ADAMW) for form in (params, lux.ParamVector(params))]
    from_tree, from_vector = (lux.compute_gradients(run, lux.MSELoss(), batch)[0] for run in runs)
    assert_close(from_vector.tree(), from_tree)
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(from_tree))
    for run in runs:
        _, history = lux.fit(run, lux.MSELoss(), batch, steps=1000)
        assert history.loss[-1] < 0.5 * batch[1].var()


@pytest.mark.parametrize(
    ("options", "u", "y", "message"),
    [
        ({}, (5, 4), (6, 3), "got 4 and 3"),
        ({"outputs": 2}, (5, 6), (6, 2), "got 6 and 2"),
        ({"outputs": 2}, (5, 5), (6, 5), "got 5 and 5"),
        ({}, (5, 4), (6,), r"y\[:, None\]"),
        ({}, (4,), (6, 4), "batch axis"),
        ({}, (5, 4), (1, 6, 4), "each of 5 functions"),
    ],
)
def test_mistakes_are_named(options, u, y, message):
    model = lux.Chain(net=lux.DeepONet(lux.NoOp(), lux.NoOp(), **options))
    with pytest.raises(lux.ShapeError, match=f"^net = DeepONet.*{message}"):
        model((np.ones(u), np.ones(y)), *lux.setup(0, model))


def test_predict_leaves_shared_points_whole():
    model, u, y = lux.DeepONet(lux.NoOp(), lambda y: y - y.mean()), normal(6, 1), normal(9, 1)
    assert_close(lux.predict(model, (u, lux.Shared(y)), *lux.setup(0, model), batch_size=4), u @ (y - y.mean()).T)


def test_a_frozen_deeponet_refuses_batch_statistics_in_its_trunk_only():
    def normed():
        return lux.Chain(lux.Dense(1, 2, lux.tanh), lux.BatchNorm(2))

    model, x = lux.DeepONet(normed(), normed()), (normal(4, 1), normal(5, 1))
    model, params, state = lux.freeze(model, *lux.setup(0, model), "trunk")
    with pytest.raises(lux.StructureError, match=r"trunk\.layer_2 = BatchNorm\(2\) mixes"):
        lux.derivatives(model, x, params, state, [(0,)])
    state = {**state, "trunk": lux.testmode(state["trunk"])}
    (slopes,), _ = jax.jit(lambda x: lux.derivatives(model, x, params, state, [(0,)]))(x)
    pointwise = jax.jit(jax.jacfwd(lambda y: model((x[0], y), params, state)[0]))(x[1])
    assert_close(slopes, np.einsum("bnn->bn", pointwise[..., 0]))


class Unfoldable(lux.Wrapper):
    layer: lux.Layer

    def __call__(self, x, params, state):
        y, state = self.layer(x, params, state)
        return jnp.copy(y), state


@pytest.mark.parametrize("y", [normal(40, 2), normal(3, 40, 2)], ids=["shared", "own"])
@pytest.mark.parametrize(("outputs", "use_bias"), [(None, True), (1, True), (2, True), (2, False)])
def test_a_linear_last_layer_is_folded_into_the_coefficients_with_the_same_results(y, outputs, use_bias):
    trunk, u = lux.Chain(lux.Dense(2, 5, lux.tanh), lux.Dense(5, 6, use_bias=use_bias)), normal(3, 6 * (outputs or 1))
    trees, results, flops = lux.setup(0, lux.DeepONet(lux.NoOp(), trunk)), [], []
    for model in (lux.DeepONet(lux.NoOp(), each, outputs=outputs) for each in (trunk, Unfoldable(trunk))):
        f = jax.jit(jax.value_and_grad(lambda params, model=model: jnp.sin(model((u, y), params, trees[1])[0]).mean()))
        results.append(f(trees[0]))
        flops.append(f.lower(trees[0]).cost_analysis()["flops"])
    assert_close(*results)
    assert flops[0] < flops[1]


def test_a_folded_layer_is_still_checked_and_listed():
    x = normal(3, 6), normal(40, 2)
    assert "(40, 6)" in lux.summary(lux.DeepONet(lux.NoOp(), lux.MLP((2, 5, 6))), x).splitlines()[-3]
    model = lux.DeepONet(lux.NoOp(), lux.Chain(lux.Dense(2, 4), lux.Dense(5, 6)))
    with pytest.raises(lux.ShapeError, match=r"(?s)^trunk.layer_2 = Dense\(5, 6\) expects 5.*trunk.layer_1"):
        model(x, *lux.setup(0, model))


FOLDING = lux.DeepONet(lux.MLP((5, 32)), lux.MLP((1, 24, 32)))


def test_a_folded_trunk_keeps_the_precision_of_wider_points():
    params, state = lux.setup(0, FOLDING, dtype=jnp.bfloat16)
    u, y = jnp.asarray(normal(3, 5), jnp.bfloat16), normal(200, 1)
    branch, trunk = (
        getattr(FOLDING, name)(x, params[name], state[name])[0] for name, x in (("branch", u), ("trunk", y))
    )
    assert_close(FOLDING((u, y), params, state)[0], np.asarray(branch, np.float32) @ np.asarray(trunk).T)


def test_summary_and_debug_see_the_layer_that_would_be_folded():
    x, (params, state) = (normal(3, 5), normal(200, 1)), lux.setup(0, FOLDING)
    assert "(200, 32)" in next(row for row in lux.summary(FOLDING, x).splitlines() if row.startswith("trunk "))
    params["trunk"]["layer_2"]["weight"] *= np.nan
    with pytest.raises(lux.DivergenceError) as caught:
        lux.debug(FOLDING)(x, params, state)
    assert caught.value.path == "trunk.layer_2"


@pytest.mark.parametrize("y", [normal(40, 2), normal(3, 40, 2)], ids=["shared", "own"])
@pytest.mark.parametrize("use_bias", [True, False])
def test_a_split_trunk_has_a_basis_for_each_output_and_is_folded(y, use_bias):
    trunk, u = lux.Chain(lux.Dense(2, 5, lux.tanh), lux.Dense(5, 24, use_bias=use_bias)), normal(3, 12)
    model = lux.DeepONet(lux.NoOp(), trunk, outputs=2)
    params, state = lux.setup(0, model)

    def by_hand(params):
        basis = trunk(y, params["trunk"], state["trunk"])[0]
        return jnp.stack([(u[:, None] * part).sum(axis=-1) for part in (basis[..., :12], basis[..., 12:])], axis=-1)

    def with_gradient(f):
        return jax.jit(jax.value_and_grad(lambda params: (f(params) * normal(3, 40, 2, seed=1)).mean()))

    folded, plain = (
        with_gradient(lambda params, net=net: net((u, y), params, state)[0])
        for net in (model, lux.DeepONet(lux.NoOp(), Unfoldable(trunk), outputs=2))
    )
    assert_close(folded(params), with_gradient(by_hand)(params))
    assert_close(lux.predict(model, (u, y), params, state, batch_size=16), by_hand(params))
    assert folded.lower(params).cost_analysis()["flops"] < plain.lower(params).cost_analysis()["flops"]


def test_a_mionet_with_a_split_trunk_has_the_right_derivatives_and_export(tmp_path):
    model = lux.MIONet([lux.NoOp(), lux.NoOp()], lux.MLP((1, 3, 12)), outputs=3, use_bias=True)
    params, state = lux.setup(0, model)
    params["bias"] = normal(3)
    u1, u2, y = normal(2, 4), normal(2, 4, seed=1), normal(30, 1)
    first, last = jax.device_get([params["trunk"]["layer_1"], params["trunk"]["layer_2"]])
    hidden = np.tanh(y @ first["weight"] + first["bias"])
    bases = hidden @ last["weight"] + last["bias"], ((1 - hidden**2) * first["weight"]) @ last["weight"]
    s, s_y = (np.einsum("bp,nop->bno", u1 * u2, basis.reshape(30, 3, 4)) for basis in bases)

    got, _ = jax.jit(lambda x: lux.derivatives(model, x, params, state, [(), (0,)]))((u1, u2, y))
    assert_close(list(got), [s + params["bias"], s_y])
    lux.interop.export(model, (u1, u2, y), params, state, tmp_path / "net.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "net.jax").read_bytes()))
    assert_close(exported.call((u1[:1], u2[:1], y[:7])), s[:1, :7] + params["bias"])
