import subprocess
import sys

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.interop import FlaxLayer, to_flax
from luxpy.testing import check_layer
from tests.helpers import assert_close, assert_identical, normal

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

X = normal(6, 3)
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _full_precision_for_flax_too():
    with jax.default_matmul_precision("highest"):
        yield


class LinenNet(nn.Module):
    rate: float = 0.5

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(4)(x))
        self.sow("losses", "size", x.sum())
        return nn.Dense(2)(nn.Dropout(self.rate, deterministic=not train)(jnp.tanh(x)))


class NNXNet(nnx.Module):
    def __init__(self, rate=0.5, seed=0):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)])
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        x = self.norm(self.layers[0](x))
        self.size = nnx.Intermediate(x.sum())
        return self.layers[1](self.dropout(jnp.tanh(x)))


def with_gradients(f, *arguments):
    """Return `(y, aux)` of `f`, and the gradients of y's squares with respect to all arguments."""

    def loss(arguments):
        y, aux = f(*arguments)
        return (y**2).sum(), (y, aux)

    return jax.jit(jax.grad(loss, has_aux=True))(arguments)


def is_untouched(new, old):
    return all(a is b for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True))


@pytest.mark.parametrize("make", [LinenNet, NNXNet])
def test_the_contract(make):
    check_layer(lux.Chain(FlaxLayer(make(), X), lux.Dense(2, 1)), X)


@pytest.mark.parametrize("training", [True, False])
def test_linen_outputs_gradients_and_statistics_are_flaxs(training):
    module = LinenNet(0.0)
    layer = FlaxLayer(module, X)
    params, state = lux.setup(0, layer)
    assert set(state) == {"mode", "batch_stats"}
    state = {"mode": lux.Mode(training), "batch_stats": jax.tree.map(lambda a: a + 0.5, state["batch_stats"])}

    def theirs(x, params):
        y, new = module.apply({"params": params, "batch_stats": state["batch_stats"]}, x, training, mutable=True)
        return y, {**state, "batch_stats": new["batch_stats"]}

    assert_close(with_gradients(lambda x, p: layer(x, p, state), X, params), with_gradients(theirs, X, params))


@pytest.mark.parametrize("training", [True, False])
def test_nnx_outputs_gradients_and_statistics_are_flaxs(training):
    module = NNXNet(0.0)
    module.norm.mean[...] += 0.5
    layer = FlaxLayer(module, X)
    params, state = lux.setup(1, layer)
    (_, grads), (y, state) = with_gradients(lambda x, p: layer(x, p, {**state, "mode": lux.Mode(training)}), X, params)
    assert_identical(module.norm.mean[...], np.full(4, 0.5, np.float32))
    (module.train if training else module.eval)()
    want = nnx.grad(lambda module: (module(X) ** 2).sum())(nnx.clone(module))
    assert_close(jax.tree.leaves(grads), jax.tree.leaves(want))
    assert_close(grads["layers"]["1"]["kernel"], want["layers"][1]["kernel"][...])
    assert_close(y, module(X))
    assert_close(state["variables"]["norm"], {"mean": module.norm.mean[...], "var": module.norm.var[...]})


class FlagInAField(nn.Module):
    is_training: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=not self.is_training, rng_collection="noise")(x)


class RngsInTheCall(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.5)

    def __call__(self, x, rngs):
        return self.dropout(x, rngs=rngs)


class OddFlag(nn.Module):
    norm: bool = False

    @nn.compact
    def __call__(self, x, evaluating=False):
        return nn.BatchNorm(evaluating)(x) if self.norm else nn.Dropout(0.5, deterministic=evaluating)(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: FlaxLayer(nn.Dropout(0.5), x),
        lambda x: FlaxLayer(nn.Dropout(0.5, deterministic=False), x),
        lambda x: FlaxLayer(FlagInAField(), x),
        lambda x: FlaxLayer(OddFlag(), x, call=lambda module, x, training: module(x, not training)),
        lambda x: FlaxLayer(nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))),
        lambda x: FlaxLayer(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), call=lambda module, x, training: module(x)),
        lambda x: FlaxLayer(RngsInTheCall()),
    ],
)
def test_dropout_follows_the_seed_the_state_and_the_mode(make):
    x = jnp.ones(400)
    layer = make(x)
    params, state = lux.setup(0, layer)
    first, advanced = layer(x, params, state)
    assert set(first.tolist()) == {0, 2}
    assert_identical(layer(x, *lux.setup(0, layer))[0], first)
    for other in (advanced, lux.setup(1, layer)[1]):
        assert 0.4 < (layer(x, params, other)[0] != first).mean() < 0.6
    y, same = layer(x, params, lux.testmode(state))
    assert_identical(y, x)
    assert is_untouched(same, state)


@pytest.mark.parametrize("norm", [False, True])
def test_a_module_that_ignores_test_mode_is_refused(norm):
    model = lux.Chain(odd=FlaxLayer(OddFlag(norm), X))
    with pytest.raises(lux.StructureError, match=r"odd = FlaxLayer\(OddFlag\) expects the module to follow test mode"):
        lux.predict(model, X, *lux.setup(0, model))


@pytest.mark.parametrize("make", [lambda: LinenNet(0.0), lambda: NNXNet(0.0)])
def test_state_that_does_not_change_is_the_same_arrays(make):
    layer = FlaxLayer(make(), X)
    params, state = lux.setup(0, layer)
    assert is_untouched(layer(X, params, lux.testmode(state))[1], state)


def test_several_inputs_boxed_params_and_lifted_transforms():
    cell = nn.GRUCell(4, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "x")))
    for module, x in [(cell, (normal(6, 4), X)), (nn.RNN(nn.GRUCell(4)), normal(2, 5, 3))]:
        layer = FlaxLayer(module, jax.eval_shape(lambda x=x: x))
        params, state = lux.setup(0, layer)
        want = module.apply({"params": params}, *(x if module is cell else (x,)))
        assert_close(lux.apply(layer, x, params, state)[0], want)
        assert jax.tree.structure(params) == jax.tree.structure(nn.unbox(params))


def test_initial_weights_may_depend_on_the_example():
    class Centred(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x - self.param("centre", lambda _: x.mean(0))

    assert_close(lux.setup(0, FlaxLayer(Centred(), X))[0], {"centre": X.mean(0)})


def test_layers_are_equal_only_if_they_compute_the_same():
    def twice(shared):
        dense = nn.Dense(3)
        return FlaxLayer(nn.Sequential([dense, dense if shared else nn.Dense(3)]), X)

    assert len({twice(True), twice(True), twice(False), twice(False)}) == 2
    assert len({FlaxLayer(module) for module in (NNXNet(), NNXNet(), NNXNet(seed=1), NNXNet(0.1))}) == 3


def test_the_weights_are_those_at_wrapping_and_survive_donation():
    module = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    layer, before = FlaxLayer(module), np.array(module.kernel[...])
    module.kernel[...] += 1
    lux.setup(0, layer)[0]["kernel"].delete()
    assert_identical(lux.setup(0, layer)[0]["kernel"], before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FlaxLayer(nn.Dense, X), "FlaxLayer expects a linen or NNX module, but got the class Dense. Call it"),
        (lambda: FlaxLayer(lux.Dense(3, 1), X), "need no wrapping"),
        (lambda: FlaxLayer(nn.Dense(1)), "FlaxLayer expects an example input"),
        (lambda: FlaxLayer(nn.Dense(1).bind({}), X), "unbind"),
        (lambda: FlaxLayer(nn.Dense(1), X, call="encode"), "a function for `call`"),
        (lambda: FlaxLayer(nnx.Module()), "has none"),
        (lambda: FlaxLayer(nnx.eval_shape(NNXNet)), "only a shape"),
        (lambda: FlaxLayer(nn.Dropout(0.0), X)(lux.Padded(X, [1] * 6), {}, {"mode": lux.Mode()}), "padding"),
        (lambda: to_flax(nn.Dense(1)), "to_flax expects a layer"),
        (lambda: to_flax(lux.Dense(3, 1), *lux.setup(0, lux.Dense(3, 2))), "to have shape"),
        (lambda: to_flax(lux.Dense(3, 1)).apply({}, X), "`bias` in the 'params' collection"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(lux.LuxError, match=message):
        make()


class Noisy(lux.Layer):
    """In train mode it adds noise, and counts its calls."""

    def init_state(self, key, dtype):
        return {"key": key, "mode": lux.Mode(), "calls": (jnp.zeros((), dtype),)}

    def __call__(self, x, params, state):
        if not state["mode"].training:
            return x + state["calls"][0], state
        key, used = jax.random.split(state["key"])
        return x + jax.random.normal(used, x.shape), {**state, "key": key, "calls": (state["calls"][0] + 1,)}


MODEL = lux.Chain(lux.Dense(3, 4), lux.tanh, Noisy(), lux.Dense(4, 2))


def test_to_flax_gives_the_models_outputs_and_gradients():
    module = to_flax(MODEL)
    variables = module.init(KEY, X, train=True)
    params, state = lux.setup(0, MODEL)
    assert jax.tree.structure(variables["params"]) == jax.tree.structure(params)
    assert_identical(variables["batch_stats"], {"layer_3": {"calls": {"0": np.float32(0)}}})
    got = with_gradients(lambda x, p: (module.apply({**variables, "params": p}, x), None), X, params)
    assert_close(got, with_gradients(lambda x, p: (MODEL(x, p, lux.testmode(state))[0], None), X, params))


def test_to_flax_trains_by_flaxs_rules():
    module = to_flax(MODEL)
    variables = module.init(KEY, X)

    def step(seed):
        return module.apply(variables, X, train=True, rngs={"dropout": jax.random.key(seed)}, mutable=["batch_stats"])

    y, new = step(0)
    assert_identical(step(0)[0], y)
    assert (step(1)[0] != y).all()
    assert new["batch_stats"]["layer_3"]["calls"]["0"] == 1
    assert variables["batch_stats"]["layer_3"]["calls"]["0"] == 0
    with pytest.raises(flax.errors.InvalidRngError):
        module.apply(variables, X, train=True, mutable=["batch_stats"])
    with pytest.raises(flax.errors.ModifyScopeVariableError):
        module.apply(variables, X, train=True, rngs={"dropout": KEY})


def test_to_flax_carries_trained_weights_into_linen_and_nnx_and_back():
    params, state = lux.setup(3, MODEL)
    state = MODEL(X, params, state)[1]
    module, want = to_flax(MODEL, lux.ParamVector(params), state), lux.predict(MODEL, X, params, state)
    outer = nn.Sequential([module, jnp.sin])
    assert_close(outer.apply(outer.init(KEY, X), X), jnp.sin(want))
    assert_close(nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(X)(X), want)
    again = FlaxLayer(module, X)
    assert_close(lux.predict(again, X, *lux.setup(0, again)), want)


def test_a_module_that_is_called_twice_keeps_one_set_of_weights():
    module = to_flax(lux.Dense(3, 3))
    y, variables = module.init_with_output(KEY, X, method=lambda module, x: module(module(x)))
    assert_close(y, module.apply(variables, module.apply(variables, X)))


def test_flax_is_imported_only_when_needed():
    script = """
import sys, luxpy as lux, luxpy.interop, pytest
assert "flax" not in sys.modules
sys.modules["flax"] = None
for function in (luxpy.interop.FlaxLayer, luxpy.interop.to_flax):
    with pytest.raises(ImportError, match=r"needs flax, from luxpy's .flax. extra"):
        function(lux.NoOp())
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=f"{lux.__path__[0]}/..")
