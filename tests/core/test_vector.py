import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import luxpy as lux
from tests.helpers import assert_close, assert_identical, normal, start

SHAPES = st.lists(st.integers(0, 3), max_size=2).map(lambda shape: normal(*shape, seed=sum(shape)))
pytestmark = pytest.mark.filterwarnings("error:.*ParamVector", "error::pytest.PytestUnraisableExceptionWarning")
TREES = st.recursive(SHAPES, lambda inner: st.dictionaries(st.sampled_from("abc"), inner), max_leaves=4)


@given(TREES)
def test_a_vector_holds_the_leaves_in_order_and_gives_them_back(tree):
    vector = lux.ParamVector(tree)
    assert_identical(vector.data, np.concatenate([np.float32([]), *map(np.ravel, jax.tree.leaves(tree))]))
    assert_identical(pickle.loads(pickle.dumps(vector)).tree(), tree)
    assert len(jax.tree.leaves(vector)) == 1


def test_it_is_indexed_like_the_tree_and_takes_new_data():
    vector = lux.ParamVector({"b": {"weight": np.ones((1, 2))}, "a": 5.0})
    changed = dict(vector.with_data([1, 2, 3]))
    assert_close(changed | {"b": dict(changed["b"])}, {"a": 1.0, "b": {"weight": np.array([[2.0, 3.0]])}})
    assert_close(jax.grad(lambda v: 2 * v["a"] + v["b"]["weight"][0, 1])(vector).data, np.array([2.0, 0, 1]))
    assert "a" in vector
    with pytest.raises(KeyError, match="one of the keys"):
        vector["c"]
    with pytest.raises(lux.ShapeError, match=r"shape \(3,\), but got \(4,\)"):
        vector.with_data(np.ones(4))
    with pytest.raises(lux.StructureError, match=r"\.data"):
        np.asarray(vector)


def test_it_may_stand_for_a_part_of_the_params():
    model = lux.MLP((2, 3, 1))
    params, state = lux.setup(0, model)
    mixed = {**params, "layer_2": lux.ParamVector(params["layer_2"])}
    assert_close(model(np.ones(2), mixed, state), model(np.ones(2), params, state))
    assert_identical(lux.ParamVector(mixed), lux.ParamVector(params))


@pytest.mark.parametrize("other", [jnp.ones(1, jnp.bfloat16), jnp.arange(2), jnp.ones(1, complex)])
def test_mixed_dtypes_are_refused(other):
    with pytest.raises(lux.DTypeError, match=r"one floating dtype.*`b`"):
        lux.ParamVector({"a": jnp.ones(2), "b": other})


NESTED = {"net": {"inner": {"w": normal(2, 3), "b": normal(3)}, "list": [normal(2), normal(1)], "empty": {}}}


@pytest.mark.parametrize(
    "write",
    [
        lambda net: operator.setitem(net, "inner", {}),
        lambda net: operator.setitem(net["inner"], "b", net["inner"]["b"] + 1),
        lambda net: operator.delitem(net["inner"], "b"),
        lambda net: operator.ior(net["inner"], {"b": 0}),
        lambda net: net["inner"].update(b=0),
        lambda net: net["inner"].pop("b"),
        lambda net: net["inner"].popitem(),
        lambda net: net.clear(),
        lambda net: operator.setitem(net["empty"], "new", 0),
        lambda net: net["inner"].setdefault("new", 0),
    ],
)
def test_a_write_into_a_subtree_raises(write):
    vector = lux.ParamVector(NESTED)
    for transform in (lambda f: f), jax.jit:
        with pytest.raises(lux.StructureError, match=r"read-only.*vector\.tree\(\)"):
            transform(lambda vector: write(vector["net"]))(vector)
    with pytest.raises(TypeError):
        vector["net"]["list"][0] = 0
    assert_identical(vector.tree(), NESTED)


def test_copies_may_be_written_into():
    vector = lux.ParamVector(NESTED)
    net = vector["net"]
    for other in (vector.tree()["net"], copy.copy(net), copy.deepcopy(net), dict(net)):
        other["inner"] = 0
    for other in (copy.copy(vector), copy.deepcopy(vector), pickle.loads(pickle.dumps(vector))):
        assert set(vars(other)) == {"_layout", "data"}
        assert_identical(other, vector)


def test_a_subtree_serves_as_params(tmp_path):
    model, x = lux.Chain(net=lux.MLP((2, 3, 1))), normal(4, 2)
    params, state = lux.setup(0, model)
    net, plain = lux.ParamVector(params)["net"], params["net"]
    assert_identical(model(x, {"net": net}, state), model(x, params, state))
    assert_identical(lux.ParamVector(net), lux.ParamVector(plain))
    run = lux.TrainState.create(model[0], net, state["net"], optax.adam(0.1))
    trained = lux.fit(run, lux.MSELoss(), (x, 0.0), steps=2)[0]
    expected = lux.fit(start(model, optax.adam(0.1)), lux.MSELoss(), (x, 0.0), steps=2)[0]
    assert_close(jax.tree.leaves(trained.params), jax.tree.leaves(expected.params))
    lux.save(tmp_path / "net.safetensors", net)
    assert_identical(lux.load(tmp_path / "net.safetensors", plain), plain)
    assert_identical(pickle.loads(pickle.dumps(net)), plain)
