import copy
import dataclasses
import functools
import inspect
import operator
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import Noisy, assert_close, assert_identical, normal, spiral_classifier


class Times(lux.Layer):
    factor: object

    def __call__(self, x, params, state):
        return x * self.factor, state


class Stack(lux.Layer):
    blocks: tuple
    heads: dict

    def __call__(self, x, params, state):
        for index, block in enumerate(self.blocks, 1):
            x, _ = block(x, params["blocks"][f"layer_{index}"], state["blocks"][f"layer_{index}"])
        return self.heads["mean"](x, params["heads"]["mean"], state["heads"]["mean"])[0], state


class OwnInit(lux.Layer):
    def __init__(self, width, gain):
        self.dense, self.gain = lux.Dense(width, width), gain

    def __call__(self, x, ps, st):
        return self.gain * self.dense(x, ps["dense"], st["dense"])[0], st


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (lux.Dense(2, 3, "tanh"), lux.Dense(np.int64(2), 3, jnp.tanh)),
        (lux.Dense(2, 3, jax.nn.tanh), lux.Dense(2, 3, lux.tanh)),
        (lux.Dense(2, 3, jax.nn.silu), lux.Dense(2, 3, "swish")),
        (lux.Dense(2, 3, lux.identity), lux.Dense(2, 3)),
        (Times([1, [2]]), Times((1, (2,)))),
        (Times(float("nan")), Times(float("nan"))),
        (Times(functools.partial(lux.elu, alpha=2.0)), Times(functools.partial(lux.elu, alpha=2.0))),
        (spiral_classifier(), spiral_classifier()),
        (OwnInit(2, 1.5), OwnInit(2, 1.5)),
    ],
)
def test_layers_built_alike_are_equal(a, b):
    assert a == b
    assert hash(a) == hash(b)
    assert copy.deepcopy(a) == pickle.loads(pickle.dumps(a)) == b


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (Times(2), Times(2.0)),
        (Times((1,)), Times((True,))),
        (Times(0.0), Times(-0.0)),
        (Times(functools.partial(lux.elu, alpha=2)), Times(functools.partial(lux.elu, alpha=3))),
        (lux.WrappedFunction(lambda x: x), lux.WrappedFunction(lambda x: x)),
        (lux.Chain(a=Times(1), b=Times(2)), lux.Chain(b=Times(2), a=Times(1))),
        (OwnInit(2, 1.5), OwnInit(2, 2.5)),
    ],
)
def test_layers_that_may_compute_differently_differ(a, b):
    assert a != b


def test_a_layer_is_a_frozen_dataclass_without_leaves():
    layer = lux.Dense(2, 3)
    assert jax.tree.leaves(layer) == []
    assert dataclasses.replace(layer, out_features=4) == lux.Dense(2, 4)
    assert list(inspect.signature(lux.Dense).parameters)[:3] == ["in_features", "out_features", "activation"]
    with pytest.raises(dataclasses.FrozenInstanceError, match="frozen"):
        layer.out_features = 4


def test_a_redundant_dataclass_decorator_does_no_harm():
    @dataclasses.dataclass(frozen=True)
    class Decorated(lux.Layer):
        inner: lux.Layer

    assert Decorated(lux.Dense(1, 2)) == Decorated(lux.Dense(1, 2))
    assert lux.parameter_count(Decorated(lux.Dense(1, 2))) == 4


def test_a_subclass_can_call_its_base():
    class Doubled(lux.Dense):
        def init_params(self, key, dtype):
            return {"dense": super().init_params(key, dtype)}

        def __call__(self, x, params, state):
            return 2 * super().__call__(x, params["dense"], state)[0], state

    params, state = lux.setup(0, Doubled(2, 3))
    assert_close(Doubled(2, 3)(np.zeros(2), params, state)[0], 2 * params["dense"]["bias"])


@pytest.mark.parametrize("value", [np.ones(2), jnp.ones(()), (1, np.ones(2))])
def test_an_array_as_a_field_is_refused(value):
    with pytest.raises(lux.StructureError, match=r"Times expects no array.*`factor`.*init_params"):
        Times(value)


def test_children_are_found_in_tuples_and_dicts_and_get_their_own_weights():
    model = Stack([lux.Dense(2, 2)] * 2, {"mean": lux.NoOp()})
    params, state = lux.setup(0, model)
    assert state == {"blocks": {"layer_1": {}, "layer_2": {}}, "heads": {"mean": {}}}
    assert not np.allclose(params["blocks"]["layer_1"]["weight"], params["blocks"]["layer_2"]["weight"])
    assert model(np.ones(2), params, state)[0].shape == (2,)


def test_the_seed_decides_the_weights():
    model = lux.Dense(2, 3)
    for same in (np.int64(7), jax.random.key(7), jax.random.PRNGKey(7)):
        assert_identical(lux.setup(same, model), lux.setup(7, model))
    assert len({float(lux.setup(seed, model)[0]["bias"][0]) for seed in (7, 8, -7, 7 + 2**32)}) == 4


def test_an_initializer_may_use_numpy():
    class FromNumpy(lux.Layer):
        def init_params(self, key, dtype):
            return {"weight": np.linalg.qr(np.asarray(jax.random.normal(key, (2, 2), dtype)))[0]}

        def __call__(self, x, params, state):
            return x @ params["weight"], state

    y, _ = lux.apply(FromNumpy(), [3.0, 4.0], *lux.setup(0, FromNumpy()))
    assert_close(jnp.linalg.norm(y), 5.0)


def test_modes_reach_every_layer_and_stay_static_under_jit():
    model = Stack((lux.Chain(Noisy()),), {"mean": Noisy()})
    params, state = lux.setup(0, model)
    x = normal(3)
    assert not np.allclose(lux.apply(model.blocks[0], x, {"layer_1": {}}, state["blocks"]["layer_1"])[0], x)
    with pytest.raises(lux.StructureError, match=r"new state of blocks\.layer_1.*testmode"):
        lux.apply(model, x, params, state)
    assert_close(lux.apply(model, x, params, lux.testmode(state))[0], x)
    assert_identical(lux.trainmode(lux.testmode(state)), state)
    with pytest.raises(lux.StructureError, match=r"state = lux.testmode\(state\)"):
        lux.testmode(model)


def test_a_long_chain_runs_in_order_and_deep_nesting_is_refused():
    model = lux.Chain(*[functools.partial(operator.add, float(i % 3)) if i % 2 else jnp.negative for i in range(1000)])
    expected = functools.reduce(lambda x, i: x + i % 3 if i % 2 else -x, range(1000), 1.0)
    assert lux.apply(model, 1.0, *lux.setup(0, model))[0] == expected
    model = lux.Dense(1, 1)
    for _ in range(99):
        model = lux.Chain(model)
    assert lux.apply(model, [1.0], *lux.setup(0, model))[0].shape == (1,)
    assert pickle.loads(pickle.dumps(model)) == model
    assert repr(model).count("Chain") == 99
    with pytest.raises(lux.StructureError, match="at most 100 deep"):
        lux.Chain(model)


def test_the_repr_is_a_tree_with_counts():
    assert repr(spiral_classifier()).splitlines() == [
        "SpiralClassifier(",
        "    lstm=Recurrence(LSTMCell(2, 8)),  # 384 parameters",
        "    head=Dense(8, 1, sigmoid),  # 9 parameters",
        ")  # 393 parameters",
    ]
    assert repr(lux.Dense(2, 3, use_bias=False)) == "Dense(2, 3, use_bias=False)"


def test_summary_and_counts_make_no_weights():
    model = lux.Chain(wide=lux.Dense(10**6, 10**6), noise=Noisy())
    assert lux.parameter_count(model) == 10**12 + 10**6
    rows = lux.summary(model, jax.ShapeDtypeStruct((7, 10**6), jnp.float32)).splitlines()
    assert rows[3].split() == ["wide", "Dense(1000000,", "1000000)", "(7,", "1000000)", "1,000,001,000,000", "0"]
    params, _ = lux.setup(0, spiral_classifier())
    assert lux.parameter_count(params) == lux.parameter_count(lux.ParamVector(params)) == 393


@pytest.mark.slow
def test_importing_changes_no_setting_and_starts_nothing():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
import luxpy
assert dict(jax.config.values) == before
assert not {"diffrax", "flax", "matplotlib", "equinox"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises if a back end has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "name", ["_depth", "_key", "_hash", "_fields", "_children", "_place", "_cuts", "_seal", "_replace", "_arguments"]
)
def test_a_layers_private_attributes_are_its_own(name):
    class Scaled(lux.Layer):
        inner: lux.Layer
        factor: int

        def __post_init__(self):
            setattr(self, name, self.factor)

        def __call__(self, x, params, state):
            y, inner = self.inner(x, params["inner"], state["inner"])
            return getattr(self, name) * y, {"inner": inner}

    model = lux.Chain(Scaled(lux.NoOp(), 5))
    assert lux.predict(model, jnp.ones((3, 1)), *lux.setup(0, model), batch_size=2).tolist() == [[5]] * 3
    assert "Scaled" in repr(model)
    assert Scaled(lux.NoOp(), 5) == Scaled(lux.NoOp(), 5) != Scaled(lux.NoOp(), 6)


def test_the_classes_that_users_extend_keep_only_prefixed_private_names():
    for value in lux.Layer(), lux.Loss(max):
        assert [name for name in dir(value) if name.startswith("_") and not name.startswith(("__", "_lux_"))] == []
