"""Ways to subclass and wrap a layer that must leave its checks, its state and its arithmetic right."""

import dataclasses
import pickle
import subprocess
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import ROOT, assert_close, assert_identical, normal

X = normal(3, 5, 4)


def output(model, x=X):
    return model(x, *lux.setup(0, model))[0]


class Tagged(lux.Layer):
    _: dataclasses.KW_ONLY
    tag: str = "a"

    def __post_init__(self):
        self.tag = self.tag.upper()


def test_a_mixin_that_does_not_call_super_leaves_the_checks_on():
    class Dense(lux.Dense, Tagged):
        pass

    assert_identical(output(Dense(4, 2, "relu")), output(lux.Dense(4, 2, "relu")))
    with pytest.raises(lux.ArgumentError, match="out_features"):
        Dense(4, -2)


def test_a_call_that_is_assigned_later_gets_its_own_arithmetic():
    class Doubled(lux.GRUCell):
        pass

    def doubled(self, x, params, state):
        (y, carry), state = lux.GRUCell.__call__(self, x, params, state)
        return (2 * y, carry), state

    Doubled.__call__ = doubled
    assert_close(output(lux.Recurrence(Doubled(4, 2))), 2 * output(lux.Recurrence(lux.GRUCell(4, 2))))


def test_a_subclass_of_a_wrapper_may_hold_another_layer():
    class Activated(lux.Recurrence):
        after: lux.Layer = lux.WrappedFunction(jnp.sin)

        def __call__(self, x, params, state):
            y, state = super().__call__(x, params, state)
            return self.after(y, {}, {})[0], state

    assert_close(output(Activated(lux.GRUCell(4, 2))), np.sin(output(lux.Recurrence(lux.GRUCell(4, 2)))))


def test_a_wrapped_cells_carry_is_reached_through_super():
    class Warm(lux.Remat):
        def initial_carry(self, x, params):
            return tuple(part + 1 for part in super().initial_carry(x, params))

    cell = lux.GRUCell(4, 2)
    assert_close(output(lux.Recurrence(Warm(cell))), output(lux.Recurrence(cell), (X, (np.ones((3, 2)),))))


def test_what_a_wrapper_changes_in_the_state_is_not_stored():
    class Sharper(lux.Wrapper):
        layer: lux.Layer

        def lux_inner_trees(self, params, state):
            waves = state["waves"] | {"frequencies": 2 * state["waves"]["frequencies"]}
            return params, state | {"waves": waves}

    inner = lux.Chain(waves=lux.FourierFeatures(4, 6, scale=0.1), norm=lux.BatchNorm(6))
    params, state = lux.setup(0, inner)
    y, new_state = Sharper(inner)(X, params, state)
    expected, inner_state = inner(2 * X, params, state)
    assert_close((y, new_state["norm"]), (expected, inner_state["norm"]), 1e-4)
    assert_identical(new_state["waves"], state["waves"])


class Critic(lux.Layer):
    net: lux.Layer = lux.Dense(4, 2)

    def __call__(self, x, params, state):
        return self.net(x, params["net"], state["net"])[0], state

    def gap(self, x, params, target_params, state):
        return self(x, params, state)[0] - self(x, target_params, state)[0]

    def along(self, x, direction, params, state):
        return jax.jvp(lambda params: self(x, params, state)[0], (params,), (direction,))[1]

    def inner(self, x, net_params):
        return self.net(x, net_params, {})[0]

    @staticmethod
    def distance(params, other_params):
        return (params["net"]["weight"] - other_params["net"]["weight"]).sum()


class Squared(lux.Wrapper):
    layer: lux.Layer

    def lux_inner_trees(self, params, state):
        return jax.tree.map(jnp.square, params), state


def test_a_wrappers_methods_change_every_set_of_params():
    model = Squared(Critic())
    (a, state), (b, _) = lux.setup(0, model), lux.setup(1, model)
    squares = jax.tree.map(jnp.square, (a, b))
    assert_close(model.gap(X, a, b, state), Critic().gap(X, *squares, state))
    assert_close(model.distance(a, b), Critic.distance(*squares))
    with pytest.raises(lux.StructureError, match="whole params for `inner`"):
        model.inner(X, a["net"])


def test_a_wrapper_never_changes_an_argument_that_only_looks_like_params():
    params, state = lux.setup(0, Critic())
    direction, _ = lux.setup(1, Critic())
    assert_close(lux.Remat(Critic()).along(X, direction, params, state), Critic().along(X, direction, params, state))
    for model in Squared(Critic()), lux.Remat(Squared(Critic())):
        with pytest.raises(lux.StructureError, match="`along`, in a parameter named `params`"):
            model.along(X, direction, params, state)


def test_other_arguments_of_a_forwarded_method_may_have_the_names_of_params_and_state():
    class Physics(lux.Dense):
        def rate(self, state, params):
            return self(state, params, {})[0]

        def residual(self, x, pde_params, params, state):
            return pde_params["gain"] * self(x, params, state)[0]

        def encode(self, x, p, s):
            return self(x, p, s)

    net = Physics(4, 2)
    params, state = lux.setup(0, net)
    assert_close(lux.Remat(net).rate(X, params), net.rate(X, params))
    assert_close(lux.Remat(net).residual(X, {"gain": 2.0}, params, state), 2 * net.rate(X, params))
    frozen, *trees = lux.freeze(net, params, state)
    with pytest.raises(lux.StructureError, match="Rename the method's parameters"):
        frozen.encode(X, *trees)


def test_weight_norm_asks_a_wrapper_how_its_weight_is_stored():
    class Transposed(lux.Wrapper):
        layer: lux.Layer

        def init_params(self, key, dtype):
            return jax.tree.map(jnp.transpose, self.layer.init_params(key, dtype))

        def lux_inner_trees(self, params, state):
            return jax.tree.map(jnp.transpose, params), state

        def lux_weight_by_output(self, name, weight):
            return weight.T

    plain, wrapped = lux.WeightNorm(lux.Dense(4, 3)), lux.WeightNorm(Transposed(lux.Dense(4, 3)))
    assert_close(lux.setup(0, wrapped)[0]["weight_g"], lux.setup(0, plain)[0]["weight_g"])


def test_a_subclass_with_its_own_call_does_not_inherit_transparency():
    class Residual(lux.Remat):
        def __call__(self, x, params, state):
            y, state = super().__call__(x, params, state)
            return x + y, state

    class Declared(Residual):
        lux_transparent = True

    class Renamed(lux.Remat):
        pass

    assert [hasattr(kind(lux.Dense(2, 2)), "in_features") for kind in (Residual, Declared, Renamed)] == [0, 1, 1]


def test_a_flow_samples_the_density_that_it_scores_although_a_bijector_has_its_own_call():
    class Shifted(lux.bijectors.Identity):
        def __call__(self, x, params, state):
            return x + 5, state

    flow = lux.bijectors.Flow(Shifted(), 1)
    assert abs(flow.sample(0, 2000, *lux.setup(0, flow))[0].mean()) < 0.1


def test_cloudpickle_sends_a_layer_whose_class_cannot_be_imported():
    class Gain(lux.Layer):
        inner: lux.Layer
        gain: float = 1.0

        def __call__(self, x, params, state):
            y, inner = self.inner(x, params["inner"], state["inner"])
            return self.gain * y, {"inner": inner}

    code = (
        "import sys, pickle, luxpy as lux; model = pickle.loads(sys.stdin.buffer.read()); "
        "again = type(model)(lux.NoOp(), 2.0); assert again == model; "
        "print(lux.predict(model, 3.0, *lux.setup(0, model)))"
    )
    sent = cloudpickle.dumps(Gain(lux.NoOp(), 2.0))
    assert pickle.loads(sent) == Gain(lux.NoOp(), 2.0)
    result = subprocess.run([sys.executable, "-c", code], input=sent, cwd=ROOT, capture_output=True)
    assert result.stdout.strip() == b"6.0", result.stderr.decode()
