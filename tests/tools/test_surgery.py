import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import luxpy as lux
from luxpy.testing import check_layer
from tests.helpers import assert_close, assert_identical, normal
from tests.layers.small_layers import Counter, Pair, gradient

X = normal(4, 3)
DENSE = lux.Dense(3, 3, lux.tanh)


@lux.compact(a=DENSE, b=DENSE, count=Counter())
def block(m, x):
    return m.b(m.count(m.a(x))) + m.a.params["bias"]


MODEL = Pair(block, lux.Chain(DENSE, lux.relu, lux.Dense(3, 2)))
PARAMS, STATE = lux.setup(0, MODEL)
A, B, C = "first.a", "first.b", "second.layer_1"


def output(model, params, state):
    return model(X, params, state)[0]


def test_contract():
    model, params = lux.share_parameters(MODEL, PARAMS, (A, C))
    check_layer(lux.freeze(model, params, STATE, B, "gain")[0], X)


def test_freeze_moves_weights_to_the_state():
    model, params, state = lux.freeze(MODEL, PARAMS, STATE, "first", "second.layer_3.bias")
    assert params["first"] == {"a": {}, "b": {}, "count": {}}
    assert set(params["second"]["layer_3"]) == {"weight"}
    assert_identical(state["first"]["a"]["frozen_params"], PARAMS["first"]["a"])
    assert jax.tree.structure(lux.setup(1, model)) == jax.tree.structure((params, state))
    assert lux.parameter_count(model) == lux.ParamVector(params).data.size == 12 + 6 + 1
    assert_identical(output(model, params, state), output(MODEL, PARAMS, STATE))
    assert_identical((PARAMS, STATE), lux.setup(0, MODEL))


def test_frozen_weights_survive_weight_decay():
    model, params, state = lux.freeze(MODEL, PARAMS, STATE, "first")
    optimizer = optax.adamw(0.1, weight_decay=0.5)

    def step(loop, _):
        params, state, moments = loop
        updates, moments = optimizer.update(gradient(model, X, params, state), moments, params)
        return (optax.apply_updates(params, updates), model(X, params, state)[1], moments), None

    (params, state, _), _ = jax.lax.scan(step, (params, state, optimizer.init(params)), length=3)
    thawed, params, state = lux.unfreeze(model, params, state)
    assert thawed == MODEL
    assert_identical(params["first"], PARAMS["first"])
    assert params["gain"] != PARAMS["gain"]
    assert state["first"]["count"]["count"] == 3


def test_modes_are_left_alone_and_within_reach():
    model, params, state = lux.freeze(MODEL, PARAMS, STATE)
    assert not jax.tree.leaves(params)
    assert state["first"]["count"]["mode"].training
    assert model(X, params, lux.testmode(state))[1]["first"]["count"]["count"] == 0


def test_freezing_twice_is_freezing_once():
    twice = lux.freeze(*lux.freeze(MODEL, PARAMS, STATE, f"{A}.bias", B), A, B)
    once = lux.freeze(MODEL, PARAMS, STATE, "first")
    assert twice[0] == once[0]
    assert_identical(twice[1:], once[1:])


def test_a_path_matches_whole_names():
    model = lux.Chain(*[lux.Dense(1, 1)] * 11)
    assert lux.parameter_count(lux.freeze(model, *lux.setup(0, model), "layer_1")[0]) == 20


def test_a_vector_comes_back_as_a_vector():
    model, vector = lux.share_parameters(MODEL, lux.ParamVector(PARAMS), (A, B))
    model, frozen, state = lux.freeze(model, vector, STATE, C)
    assert (vector.data.size, frozen.data.size) == (33, 21)
    model, mapped, state = lux.layer_map(lambda *args: args[:3], model, frozen, state)
    assert_identical(lux.unfreeze(model, mapped, state)[1], vector)


def test_unfreeze_finds_a_nested_model():
    inner, params, state = lux.freeze(MODEL, PARAMS, STATE, f"{A}.bias")
    outer = lux.Chain(lux.Remat(inner), lux.NoOp())
    trees = {"layer_1": params, "layer_2": {}}, {"layer_1": state, "layer_2": {}}
    model, params, state = lux.freeze(outer, *trees, f"layer_1.{A}")
    assert set(state["layer_1"]["first"]["a"]["frozen_params"]) == {"weight", "bias"}
    assert_close(output(model, params, state), output(MODEL, PARAMS, STATE))
    model, params, state = lux.unfreeze(model, params, state)
    assert model == lux.Chain(lux.Remat(MODEL), lux.NoOp())
    assert_identical((params["layer_1"], state["layer_1"]), (PARAMS, STATE))


def test_shared_weights_are_stored_once_and_get_the_summed_gradient():
    model, params = lux.share_parameters(MODEL, PARAMS, (B, A, C))
    assert params["first"]["a"] == params["second"]["layer_1"] == {}
    assert jax.tree.structure(lux.setup(1, model)[0]) == jax.tree.structure(params)
    weights = PARAMS["first"]["b"]
    full = PARAMS | {"first": PARAMS["first"] | {"a": weights}, "second": PARAMS["second"] | {"layer_1": weights}}
    apart = gradient(MODEL, X, full, STATE)
    summed = jax.tree.map(lambda *g: sum(g), apart["first"]["a"], apart["first"]["b"], apart["second"]["layer_1"])
    assert_close(gradient(model, X, params, STATE)["first"]["b"], summed)
    assert_identical(PARAMS, lux.setup(0, MODEL)[0])


LAYERS = st.sampled_from([A, B, C])
STEPS = st.one_of(st.tuples(LAYERS), st.tuples(LAYERS, LAYERS).filter(lambda p: p[0] != p[1]), st.just(()))


@settings(max_examples=40)
@given(st.lists(STEPS, min_size=2, max_size=5))
def test_any_order_of_freezing_and_sharing(steps):
    """A step freezes one path, shares two, or unfreezes. The reference tracks whose weights each layer uses."""
    model, params, state = MODEL, PARAMS, STATE
    uses, frozen = {A: A, B: B, C: C}, set()
    for step in steps:
        if not step:
            (model, params, state), frozen = lux.unfreeze(model, params, state), set()
        elif len(step) == 1:
            model, params, state = lux.freeze(model, params, state, *step)
            frozen.add(uses[step[0]])
        elif uses[step[1]] in frozen - {uses[step[0]]}:
            with pytest.raises(lux.ArgumentError, match="share before freezing"):
                lux.share_parameters(model, params, step)
        else:
            model, params = lux.share_parameters(model, params, step)
            uses = {path: uses[step[0]] if used == uses[step[1]] else used for path, used in uses.items()}
    full = jax.tree.map(lambda leaf: leaf, PARAMS)
    for path, used in uses.items():
        (outer, inner), (source_outer, source_inner) = path.split("."), used.split(".")
        full[outer][inner] = PARAMS[source_outer][source_inner]
    assert_identical(output(model, params, state), output(MODEL, full, STATE))
    assert lux.parameter_count(params) == lux.parameter_count(model) == 9 + 12 * len(set(uses.values()) - frozen)


def test_summary_repr_and_errors_keep_the_paths():
    inner = lux.Chain(encode=lux.Dense(3, 3), middle=lux.Dense(3, 3), decode=lux.Dense(3, 2))
    params, state = lux.setup(0, inner)
    model, params = lux.share_parameters(inner, params, ("encode", "middle"))
    model, params, state = lux.freeze(model, params, state, "decode.weight")
    rows = {line.split()[0]: line.split()[-4:] for line in lux.summary(lux.debug(model), X).splitlines()}
    assert (rows["middle"], rows["decode"]) == (["(4,", "3)", "0", "0"], ["(4,", "2)", "2", "6"])
    assert "paths=('decode.weight',)" in repr(model)
    assert "'middle.bias = encode.bias'" in repr(model)
    assert repr(model).endswith("# 14 parameters")
    with pytest.raises(lux.ShapeError, match=r"^encode = Dense\(3, 3\) expects 3 features"):
        model(X[:, :2], params, state)
    with pytest.raises(lux.StructureError, match=r"^decode = Dense\(3, 2\).*frozen_params.*missing"):
        model(X, params, lux.setup(0, inner)[1])


def test_layer_map_visits_the_leaves_in_order_and_may_replace_them():
    paths = []

    def f(layer, params, state, path):
        paths.append(path)
        params.clear()
        return (lux.Dense(3, 5), *lux.setup(1, lux.Dense(3, 5))) if path == "second.layer_3" else (jnp.sin, {}, {})

    model = Pair(lux.Remat(lux.Chain(b=DENSE, a=Counter())), MODEL.second)
    trees = lux.setup(0, model)
    new, params, state = lux.layer_map(f, model, *trees)
    assert paths == [B, A, C, "second.layer_2", "second.layer_3"]
    head = lux.setup(1, lux.Dense(3, 5))[0]
    want = np.sin(np.sin(np.sin(np.sin(X)))) @ np.asarray(head["weight"]) + head["bias"]
    assert_close(output(new, params, state), 1.5 * want)
    assert_identical(trees, lux.setup(0, model))


def test_layer_map_goes_through_frozen_and_shared_weights():
    def double(layer, params, state, path):
        return layer, jax.tree.map(lambda leaf: 2 * leaf, params), state

    shared, params = lux.share_parameters(MODEL, PARAMS, (A, B))
    frozen = lux.freeze(shared, params, STATE, B)
    mapped = lux.layer_map(double, *frozen)
    assert mapped[0] == frozen[0]
    assert_identical(lux.unfreeze(*mapped)[1], jax.tree.map(lambda leaf: 2 * leaf, params) | {"gain": params["gain"]})
    with pytest.raises(lux.StructureError, match="one value for a shared weight"):
        lux.layer_map(lambda *args: double(*args) if args[3] == B else args[:3], *frozen)
    with pytest.raises(lux.StructureError, match="no longer fits"):
        lux.layer_map(lambda *args: (lux.NoOp(), {}, {}), *frozen)


def test_layer_map_takes_a_weight_norm_whole():
    model, seen = lux.Chain(lux.WeightNorm(DENSE)), []
    lux.layer_map(lambda *args: seen.append((args[0], sorted(args[1]))) or args[:3], model, *lux.setup(0, model))
    assert seen == [(lux.WeightNorm(DENSE), ["bias", "weight_g", "weight_v"])]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: lux.freeze(MODEL, PARAMS, STATE, "secnod"),
            "^freeze expects.*matches no weight. Did you mean 'second'",
        ),
        (lambda: lux.freeze(MODEL, PARAMS, STATE, "layer_3"), "Did you mean 'second.layer_3'"),
        (lambda: lux.freeze(MODEL, PARAMS, STATE, "first.count"), "leads to weights"),
        (lambda: lux.freeze(MODEL, PARAMS, STATE, [A, B]), "each path as a separate string"),
        (lambda: lux.freeze(MODEL, STATE, PARAMS, A), "swapped"),
        (lambda: lux.freeze(MODEL, PARAMS, A), "`state` to be a dict"),
        (lambda: lux.unfreeze(PARAMS, MODEL, STATE), "expects a layer"),
        (lambda: lux.unfreeze(lux.freeze(MODEL, PARAMS, STATE, A)[0], PARAMS, STATE), "^first.a = Dense.*unknown"),
        (lambda: lux.share_parameters(MODEL, PARAMS, A, B), "tuple of two or more"),
        (lambda: lux.share_parameters(MODEL, PARAMS), "tuple of two or more"),
        (lambda: lux.share_parameters(MODEL, PARAMS, (A, "first.bb")), "Did you mean 'first.b'"),
        (lambda: lux.share_parameters(MODEL, PARAMS, (A, "second.layer_3")), r"\(3, 3\).*\(3, 2\)"),
        (lambda: lux.share_parameters(MODEL, PARAMS, (A, B), (f"{C}.bias", f"{B}.bias")), "`first.b.bias` again"),
        (lambda: lux.share_parameters(MODEL, PARAMS, (A, A)), "again"),
        (lambda: lux.layer_map(MODEL, MODEL, PARAMS, STATE), "a function as its first argument"),
        (lambda: lux.layer_map(lambda *args: args[1], MODEL, PARAMS, STATE), "from `f` for first.a"),
        (lambda: lux.layer_map(lambda *args: (lux.NoOp(), *args[1:3]), MODEL, PARAMS, STATE), "^first.a = NoOp"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(lux.LuxError, match=message):
        mistake()


def test_a_layer_without_weights_may_be_frozen_beside_one_with():
    model = lux.Chain(lux.Dense(2, 2), lux.NoOp(), lux.Dense(2, 1))
    trees = lux.setup(0, model)
    assert lux.parameter_count(lux.freeze(model, *trees, "layer_1", "layer_2")[1]) == 3
    for paths in (["layer_2"], ["layer_1", "layer_4"]):
        with pytest.raises(lux.ArgumentError, match="matches no weight"):
            lux.freeze(model, *trees, *paths)
