"""The hooks of the contract, and the methods that a wrapper passes on."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import ROOT, assert_close, normal


def flops(model, x, *trees):
    return jax.jit(model).lower(x, *(trees or lux.setup(0, model))).cost_analysis()["flops"]


class Linear(lux.Layer):
    def init_params(self, key, dtype):
        return {"matrix": jax.random.normal(key, (32, 32), dtype)}

    def __call__(self, x, params, state):
        return x @ params["matrix"].T, state

    def lux_affine(self, params, state):
        return params["matrix"].T, None


class Squared(Linear):
    def __call__(self, x, params, state):
        return super().__call__(x, params, state)[0] ** 2, state


class DoubledDense(lux.Dense):
    def __call__(self, x, params, state):
        return 2 * super().__call__(x, params, state)[0], state


HEAD = lux.Dense(32, 32)
LAST_LAYERS = {
    "own": (Linear(), True),
    "nested": (lux.Chain(lux.Chain(HEAD)), True),
    "compact": (lux.compact(head=HEAD)(lambda m, x: m.head(x)), True),
    "weight norm": (lux.WeightNorm(HEAD), True),
    "own, overridden": (Squared(), False),
    "dense, overridden": (DoubledDense(32, 32), False),
    "changed afterwards": (lux.compact(head=HEAD)(lambda m, x: m.head(x) + 1), False),
    "not the last call": (lux.compact(a=HEAD, b=HEAD)(lambda m, x: (m.a(x), m.b(x))[0] ** 3), False),
}


@pytest.mark.parametrize(("last", "folds"), LAST_LAYERS.values(), ids=LAST_LAYERS)
def test_a_trunk_is_folded_exactly_if_its_output_is_that_of_an_affine_layer(last, folds):
    model, x = lux.DeepONet(lux.NoOp(), lux.Chain(lux.Dense(1, 32, lux.tanh), last)), (normal(2, 32), normal(500, 1))
    params, state = lux.setup(0, model)
    basis, _ = model.trunk(x[1], params["trunk"], state["trunk"])
    assert_close(lux.apply(model, x, params, state)[0], x[0] @ np.asarray(basis, float).T, 1e-3)
    product = 2 * 500 * 32 * 32
    assert (flops(model, x) < product) == folds
    assert (flops(*lux.freeze(model, params, state)[:1], x, *lux.freeze(model, params, state)[1:]) < product) == folds


class Halved(lux.LSTMCell):
    def __call__(self, x, params, state):
        (y, carry), state = super().__call__(x, params, state)
        return (y / 2, carry), state


class Summing(lux.Layer):
    def initial_carry(self, x, params):
        return jnp.zeros_like(x)

    def __call__(self, x, params, state):
        return (x[0] + x[1],) * 2, state

    def lux_scan(self, x, mask, carry, params, state, *, reverse, return_sequence):
        return None if return_sequence or mask is not None else (carry + x.sum(1),) * 2


def test_a_cell_that_overrides_the_call_gets_its_own_arithmetic():
    x, plain = normal(3, 5, 2), lux.Recurrence(lux.LSTMCell(2, 8))
    trees = lux.setup(0, plain)
    assert_close(lux.apply(lux.Recurrence(Halved(2, 8)), x, *trees)[0], lux.apply(plain, x, *trees)[0] / 2)


def test_a_cell_may_run_whole_sequences_itself():
    x = normal(3, 5, 2)
    assert "scan" not in str(jax.make_jaxpr(lux.Recurrence(Summing()))(x, {}, {}))
    assert_close(lux.Recurrence(Summing())(x, {}, {})[0], x.sum(1))
    assert_close(lux.Recurrence(Summing(), return_sequence=True)(x, {}, {})[0], x.cumsum(1))


def test_a_frozen_cell_keeps_its_kernel():
    cell, x = lux.GRUCell(2, 8), normal(3, 5, 2)
    trees = lux.setup(0, cell)
    frozen, *frozen_trees = lux.freeze(cell, *trees, "weight_hh")

    def operations(cell, trees):
        return [eqn.primitive for eqn in jax.make_jaxpr(lux.Recurrence(cell))(x, *trees).eqns]

    assert operations(frozen, frozen_trees) == operations(cell, trees)
    assert_close(lux.Recurrence(frozen)(x, *frozen_trees)[0], lux.Recurrence(cell)(x, *trees)[0])


def test_weight_norm_goes_by_the_layers_own_axis_of_outputs():
    class OutputsFirst(Linear):
        def lux_weight_by_output(self, name, weight):
            return weight.T

    model = lux.WeightNorm(lux.Chain(OutputsFirst()), "layer_1.matrix")
    params, state = lux.setup(0, model)
    params["layer_1"]["matrix_g"] = jnp.arange(1.0, 33)
    assert_close(np.linalg.norm(model(np.eye(32), params, state)[0], axis=0), np.arange(1.0, 33))


class Coder(lux.Layer):
    encoder: lux.Dense
    noise: lux.Dropout
    width: int = 2

    def encode(self, x, ps, st, gain=1):
        y, encoder = self.encoder(x, ps["encoder"], st["encoder"])
        y, noise = self.noise(y, ps["noise"], st["noise"])
        return gain * y, {"encoder": encoder, "noise": noise}

    def code(self, params, state, x):
        return self.encode(x, params, state)[0]

    def penalty(self, params):
        return (params["encoder"]["weight"] ** 2).sum()

    def offset(self, params):
        return params["encoder"]["bias"]

    def describe(self):
        return f"{self.width} wide"

    def __call__(self, x, params, state):
        return self.encode(x, params, state)


CODER, X = Coder(lux.Dense(2, 2), lux.Dropout(0.5)), normal(4, 2)


@pytest.mark.parametrize("around", [lambda model: model, lux.Remat, lux.debug], ids=["frozen", "remat", "debug"])
def test_a_frozen_model_keeps_its_methods_whatever_their_arguments(around):
    trees = lux.setup(0, CODER)
    model, params, state = lux.freeze(CODER, *trees, "encoder.weight")
    model, want = around(model), CODER.encode(X, *trees, 3)
    y, new_state = model.encode(X, st=state, ps=params, gain=3)
    assert_close((y, new_state["noise"]), (want[0], want[1]["noise"]))
    assert jax.tree.structure(new_state) == jax.tree.structure(state)
    assert_close(model.code(lux.ParamVector(params), state, X), want[0] / 3)
    assert (model.describe(), model.width, model.encoder) == ("2 wide", 2, CODER.encoder)
    assert_close(model.offset(params), CODER.offset(trees[0]))
    assert_close(model.penalty(params, state), CODER.penalty(trees[0]))
    with pytest.raises(lux.StructureError, match="`penalty` reads frozen weights"):
        model.penalty(params)
    with pytest.raises(AttributeError, match="decode"):
        _ = model.decode


def test_a_wrapper_with_its_own_call_passes_methods_on_only_if_it_says_so():
    class Twice(lux.Wrapper):
        inner: lux.Layer

        def __call__(self, x, params, state):
            return self.inner(x, params, state)

    class Transparent(Twice):
        lux_transparent = True

    cell = lux.GRUCell(2, 3)
    assert_close(lux.setup(0, Twice(cell)), lux.setup(0, cell))
    with pytest.raises(lux.StructureError, match="expects a recurrent cell"):
        lux.Recurrence(Twice(cell))
    x, trees = normal(2, 4, 2), lux.setup(0, cell)
    assert_close(lux.Recurrence(Transparent(cell))(x, *trees), lux.Recurrence(cell)(x, *trees))


def test_a_wrapper_needs_exactly_one_child():
    class Pair(lux.Wrapper):
        first: lux.Layer
        second: lux.Layer

    with pytest.raises(lux.StructureError, match="exactly one layer"):
        Pair(lux.Dense(2, 2), lux.Dense(2, 3))


def test_a_subclass_keeps_a_fields_check_when_it_changes_the_default():
    class Rectified(lux.Dense):
        activation: str = "relu"

    assert Rectified(2, 2).activation is lux.relu
    with pytest.raises(lux.ArgumentError, match="Did you mean 'relu'"):
        Rectified(2, 2, "rellu")


def test_the_manual_names_every_function_that_a_call_of_dense_passes():
    model, x, seen = lux.Dense(7, 5, lux.tanh), jnp.ones((3, 7)), set()
    trees = lux.setup(0, model)
    model(x[0], *trees)

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("luxpy."):
            seen.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        model(x, *trees)
    finally:
        sys.setprofile(None)
    section = (ROOT / "docs/architecture.md").read_text().split("## A call of Dense")[1].split("\n## ")[0]
    assert {name for name in seen if f"`{name}`" not in section and not name.startswith(("<", "__"))} == set()
