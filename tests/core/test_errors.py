import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import Noisy, spiral_classifier

RUNNERS = {
    "eager": lambda model, *arguments: model(*arguments),
    "apply": lux.apply,
    "predict": lux.predict,
    "grad": lambda model, x, params, state: jax.grad(lambda params: model(x, params, state)[0].sum())(params),
}


@pytest.fixture(params=RUNNERS)
def call(request):
    return RUNNERS[request.param]


def test_a_wrong_width_names_the_layer_and_the_one_before(call):
    model = lux.DeepONet(lux.Chain(lux.Dense(32, 16, "sigmoid"), lux.Dense(8, 8, "sigmoid")), lux.Dense(1, 8))
    with pytest.raises(lux.ShapeError) as caught:
        call(model, (np.ones((64, 32)), np.ones((10, 1))), *lux.setup(0, model))
    first, second = str(caught.value).splitlines()
    assert first.startswith(
        "branch.layer_2 = Dense(8, 8, sigmoid) expects 8 features on the last axis, but got shape (64, 16)."
    )
    assert second == "The layer before it, branch.layer_1 = Dense(32, 16, sigmoid), gives 16."
    assert caught.value.path == "branch.layer_2"
    assert isinstance(caught.value, ValueError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@lux.compact(body=lux.Chain(lux.Dense(2, 3), lux.Dense(2, 3)))
def compact_model(m, x):
    return m.body(x)


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (lux.Chain(net=spiral_classifier()), np.ones((4, 5, 3)), r"^net.lstm = LSTMCell\(2, 8\) expects 2 features"),
        (compact_model, np.ones(2), r"^body.layer_2 = Dense\(2, 3\)"),
        (lux.Chain(*[lux.Dense(2, 3)] * 3), np.ones(2), r"^layer_2 = Dense\(2, 3\)"),
        (
            lux.BidirectionalRNN(lux.GRUCell(2, 3), lux.GRUCell(4, 3)),
            np.ones((1, 2, 2)),
            r"^backward = GRUCell\(4, 3\)",
        ),
        (lux.Parallel(lux.Dense(2, 1), lux.NoOp(), lux.NoOp()), np.ones(2), r"^connection = Dense.*a tuple of 2"),
        (lux.Dense(3, 2), np.ones((3, 7)), r"moveaxis\(x, 0, -1\)"),
        (lux.Dense(1, 2), np.ones(7), r"x\[..., None\]"),
        (lux.Dense(3, 2), (np.ones(3), {}), "unpack it"),
        (lux.Recurrence(lux.GRUCell(3, 2)), (np.ones((1, 2, 3)), {}), "unpack it"),
        (lux.DeepONet(lux.Dense(3, 2), lux.Dense(1, 2)), (np.ones((1, 3)), {}), "unpack it"),
        (lux.Parallel(None, lux.Dense(3, 2), lux.Dense(3, 2)), (np.ones(3), {}), "unpack it"),
        (lux.Parallel(None, lux.Dense(3, 2), lux.NoOp()), (np.ones(3),) * 3, "expects 2 inputs.*a tuple of 3"),
        (lux.Parallel(operator.add, lux.Dense(3, 2), lux.NoOp()), np.ones(3), r"one shape.*\(2,\), \(3,\)"),
        (lux.Parallel(operator.add, lux.NoOp(), lux.NoOp()), (np.ones(3), np.ones((3, 1))), "one shape"),
        (lux.Parallel(operator.sub, *[lux.NoOp()] * 3), np.ones(3), "connection to take 3 outputs"),
        (lux.Parallel(operator.sub, lux.NoOp(), lux.NoOp()), (np.ones(3), np.ones((3, 1))), "one shape"),
        (lux.Chain(lux.Dense(3, 2)), np.ones((0, 3)), r"^layer_1 = Dense.*at least one sample"),
        (lux.Chain(jnp.sin), lux.Padded(np.ones((1, 2, 1)), [1]), r"^layer_1 = .*a Padded"),
        (lux.Dense(2, 2), [[1.0, 2.0], [3.0]], "differ in shape"),
    ],
)
def test_a_wrong_input_is_named(call, model, x, message):
    with pytest.raises(lux.LuxError, match=message):
        call(model, x, *lux.setup(0, model))


def edited(params, **entries):
    layer = {name: value for name, value in {**params["layer_2"], **entries}.items() if value is not None}
    return {**params, "layer_2": layer}


@pytest.mark.parametrize("runner", ["eager", "apply", "predict"])
@pytest.mark.parametrize(
    ("trees", "message"),
    [
        (lambda p, s: (s, p), "got them swapped"),
        (lambda p, s: (None, s), "expects `params` to be a dict.*got None.*lux.setup"),
        (lambda p, s: (p, None), "expects `state` to be a dict.*got None"),
        (lambda p, s: ((p, s), s), "got a tuple of 2"),
        (lambda p, s: (edited(p, bias=None), s), r"^layer_2 = Dense\(3, 4\) expects.*\['bias'\] missing"),
        (lambda p, s: (edited(p, wieght=np.ones((3, 4))), s), r"^layer_2 = .*Did you mean 'weight'"),
        (
            lambda p, s: (edited(p, bias=np.ones(1)), s),
            r"^layer_2 = .*`params.bias` to have shape \(4,\), but got \(1,\)",
        ),
        (lambda p, s: (edited(p, weight=np.ones((4, 3))), s), "Transpose it"),
        (lambda p, s: (lux.ParamVector(edited(p, bias=np.ones(1))), s), r"^layer_2 = .*params.bias"),
        (lambda p, s: (p, {**s, "layer_3": {}}), r"^layer_3 = Noisy\(\) expects `state`"),
        (lambda p, s: (p, {**s, "layer_3": {**s["layer_3"], "mode": False}}), "to be a Mode"),
    ],
)
def test_wrong_trees_are_named(runner, trees, message):
    model = lux.Chain(lux.Dense(2, 3), lux.Dense(3, 4), Noisy())
    with pytest.raises(lux.LuxError, match=message):
        RUNNERS[runner](model, np.ones(2), *trees(*lux.setup(0, model)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lux.Chain(lux.NoOp(), lux.Dense), r"layer for `layer_2`, but got the class Dense. Call it"),
        (lambda: lux.Chain([lux.NoOp()]), r"Chain\(\*layers\)"),
        (lambda: lux.Chain(lux.NoOp(), layer_1=lux.NoOp()), "distinct"),
        (lambda: lux.Chain(lux.LSTMCell(2, 3), lux.Dense(3, 1)), r"layer_1 = .*Recurrence\(LSTMCell\(2, 3\)\)"),
        (lambda: type(spiral_classifier())(lux.Recurrence, lux.NoOp()), "for `lstm`, but got the class"),
        (lambda: lux.Recurrence(lux.Dense(2, 3)), "a recurrent cell"),
        (lambda: lux.Dense(2, 3, "ReLU"), "Did you mean 'relu'"),
        (lambda: lux.Dense(2, 3, 4), "a function, a name or None"),
        (lambda: lux.Dense(2, 3, lux.NoOp()), "put it next in a Chain"),
        (lambda: lux.Dense(0, 3), "Dense expects `in_features` to be at least 1, but got 0"),
        (lambda: lux.LSTMCell(2, -1), "`hidden_features` to be at least 1"),
        (lambda: lux.Dense(2, 3.0), "Write 3"),
        (lambda: lux.Dense(2, 3, use_bias="no"), "True or False"),
        (lambda: lux.Parallel(sum, lux.NoOp()), "operator.add"),
        (lambda: lux.MLP(3), "two or more widths"),
        (lambda: lux.setup(lux.NoOp(), 0), "seed or a JAX key first"),
        (lambda: lux.setup(0, lux.Dense), "the class Dense"),
        (lambda: lux.setup(0, lux.NoOp(), dtype=jnp.float64), "jax_enable_x64"),
        (lambda: lux.setup(0, lux.NoOp(), dtype=jnp.int32), "a floating dtype"),
        (
            lambda: lux.setup(0, lux.Dense(2, 3, init_weight=lambda *_: jnp.ones(3))),
            r"shape \(2, 3\) from the initializer",
        ),
        (lambda: lux.setup(0, lux.Dense(2, 3, init_weight=jax.nn.initializers.he_normal)), r"he_normal\(\)"),
        (lambda: lux.Dense(2, 3)(np.ones(2)), r"layer\(x, params, state\)"),
        (lambda: lux.Chain(lux.NoOp())[1], "index from -1 to 0"),
    ],
)
def test_a_mistake_in_building_is_named(build, message):
    with pytest.raises(lux.LuxError, match=message):
        build()


def test_a_layer_that_forgets_its_state_is_named():
    class Forgetful(lux.Layer):
        def __call__(self, x, params, state):
            return x

    model = lux.Chain(Forgetful())
    with pytest.raises(lux.StructureError, match=r"^layer_1 = Forgetful\(\).*return y, state"):
        model(np.ones((2, 3)), *lux.setup(0, model))  # two rows would unpack without a word


def test_any_other_error_keeps_its_type_and_gets_the_path_as_a_note():
    model = lux.Chain(inner=lux.Chain(lambda x: 1 / 0))
    with pytest.raises(ZeroDivisionError) as caught:
        model(np.ones(2), *lux.setup(0, model))
    assert sum("Raised in inner.layer_1" in note for note in caught.value.__notes__) == 1


def test_the_checks_add_nothing_to_compiled_code():
    model = lux.MLP((2, 3, 4), None)
    params, state = lux.setup(0, model)
    flops = jax.jit(model).lower(np.ones((5, 2)), params, state).cost_analysis()["flops"]
    assert flops == 5 * (2 * 2 * 3 + 3 + 2 * 3 * 4 + 4)


def test_an_unknown_keyword_lists_the_arguments_of_the_public_class():
    with pytest.raises(TypeError, match=r"The arguments of BatchNorm are: .*epsilon"):
        lux.BatchNorm(3, eps=1e-3)


def test_a_target_on_a_grid_is_told_to_be_flattened():
    with pytest.raises(lux.ShapeError, match=r"`target.reshape\(-1, 12, 2\)`"):
        lux.MSELoss()(np.ones((5, 12, 2)), np.ones((5, 3, 4, 2)))
