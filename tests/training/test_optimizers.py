"""Every optax optimizer trains as it does in a hand-written loop, or is refused by name."""

import inspect
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import luxpy as lux
from tests.helpers import assert_close, assert_identical, normal

X, Y = normal(5, 4, 3), normal(5, 4, 2, seed=1)
BATCHES = list(zip(X, Y, strict=True))
PARAMS = {"weight": normal(3, 2, seed=2), "bias": normal(2, seed=3)}
SGD = optax.sgd(0.05, momentum=0.5)
MASK = {"weight": True, "bias": False}

# What a factory's required arguments get. A factory that requires any other is no optimizer.
REQUIRED = {
    **dict.fromkeys(["learning_rate", "clipping", "max_delta", "threshold", "max_norm", "step_size", "eta"], 0.05),
    **dict.fromkeys(["gamma", "decay", "slow_step_size", "l2_norm_clip", "noise_multiplier"], 0.5),
    **dict.fromkeys(["max_consecutive_errors", "max_backtracking_steps", "max_linesearch_steps", "sync_period"], 3),
    **dict.fromkeys(["inner", "tx", "optimizer", "adv_optimizer", "base_optimizer", "fast_optimizer"], SGD),
    **dict.fromkeys(["mask", "freeze_mask", "param_labels"], MASK),
    "transforms": {True: SGD, False: optax.adam(0.1)},
    "should_transform_fn": lambda step: step % 2 == 0,
    "step_size_fn": lambda step: -0.1 / (1 + step),
    "measure_name": "norm",
    "measure": optax.tree.norm,
    "measures": {"norm": optax.tree.norm},
}
# These cannot update a dict of params alone, in plain optax either.
ONLY_PARTS = "measure_with_ema", "scale_by_muon"


def factories():
    for module in optax, contrib:
        for name, make in inspect.getmembers(module, inspect.isfunction):
            arguments = inspect.signature(make).parameters
            required = [each for each, entry in arguments.items() if entry.default is entry.empty]
            if set(required) <= REQUIRED.keys() and not name.startswith("_") and name not in ONLY_PARTS:
                options = {each: REQUIRED[each] for each in required} | ({"key": 0} if "key" in arguments else {})
                if hasattr(optimizer := make(**options), "update"):
                    yield name, optimizer


OPTIMIZERS = dict(factories()) | {
    "opaque sam": contrib.sam(SGD, SGD, opaque_mode=True),
    "forwarded value": optax.conditionally_mask(SGD, lambda step, value: value > 3, forward_extra_args=True),
    "named_chain": optax.named_chain(("clip", optax.clip(1)), ("sgd", SGD)),
    "stateless": optax.stateless(lambda updates, params: optax.tree.scale(-0.1, updates)),
}
REFUSED = "lookahead", "monitor", "dpsgd", "differentially_private_aggregate"
# The keywords that optax's manual says to pass to `update`.
KEYWORDS = {
    **dict.fromkeys(
        ["lbfgs", "scale_by_zoom_linesearch", "scale_by_backtracking_linesearch"], ("value", "grad", "value_fn")
    ),
    **dict.fromkeys(
        ["polyak_sgd", "scale_by_polyak", "momo", "momo_adam", "reduce_on_plateau", "forwarded value"], ("value",)
    ),
    **dict.fromkeys(["sophia", "hutchinson_estimator_diag_hessian"], ("obj_fn",)),
    "opaque sam": ("grad_fn",),
}
WRAPPERS = {
    "alone": lambda inner: inner,
    "MultiSteps": lambda inner: optax.MultiSteps(inner, 2),
    "apply_if_finite": lambda inner: optax.apply_if_finite(inner, 2),
    "inject_hyperparams": lambda inner: optax.inject_hyperparams(lambda rate: optax.chain(inner, optax.scale(rate)))(
        0.5
    ),
    "chain": lambda inner: optax.chain(optax.clip(1.0), inner),
}
# To save time an ordinary optimizer meets one wrapper, unless LUXPY_ALL_OPTIMIZERS is set.
CASES = [
    (name, wrapper)
    for i, name in enumerate(OPTIMIZERS)
    for j, wrapper in enumerate(WRAPPERS)
    if i % len(WRAPPERS) == j
    or name in (*REFUSED, "sam", "opaque sam", "sophia", "momo", "forwarded value")
    or "LUXPY_ALL_OPTIMIZERS" in os.environ
]


def loss_of(params, batch):
    return jnp.mean((batch[0] @ params["weight"] + params["bias"] - batch[1]) ** 2)


def objective(model, params, state, batch):
    return loss_of(params, batch), state, {}


def by_hand(optimizer, batches, keywords=()):
    @jax.jit
    def step(params, opt_state, batch):
        def loss(params):
            return loss_of(params, batch)

        value, grad = jax.value_and_grad(loss)(params)
        offered = {"value": value, "grad": grad, "value_fn": loss, "obj_fn": loss}
        offered["grad_fn"] = lambda params, _: jax.grad(loss)(params)
        updates, opt_state = optimizer.update(grad, opt_state, params, **{name: offered[name] for name in keywords})
        return optax.apply_updates(params, updates), opt_state

    params = jax.device_put(PARAMS)
    opt_state = optimizer.init(params)
    for batch in batches:
        params, opt_state = step(params, opt_state, batch)
    return params


def fit(optimizer, batches=BATCHES, **options):
    return lux.fit(lux.TrainState.create(None, PARAMS, {}, optimizer), objective, batches, **{"epochs": 1} | options)


@pytest.mark.parametrize(("name", "wrapper"), CASES)
def test_it_trains_as_in_a_hand_written_loop(name, wrapper):
    optimizer = WRAPPERS[wrapper](OPTIMIZERS[name])
    if name in REFUSED:
        with pytest.raises(lux.StructureError, match=name):
            fit(optimizer)
    else:
        assert_close(fit(optimizer)[0].params, by_hand(optimizer, BATCHES, KEYWORDS.get(name, ())), 1e-4)


def test_the_search_for_optimizers_finds_them():
    assert {"adam", "muon", "schedule_free", "dog", "sophia", "partition"} <= OPTIMIZERS.keys()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.apply_if_finite(SGD, 2)),
        optax.chain(optax.zero_nans(), SGD),
        optax.MultiSteps(SGD, 2, should_skip_update_fn=optax.skip_not_finite),
    ],
)
def test_an_optimizer_that_skips_bad_batches_may(optimizer):
    bad = X[0], Y[0] * np.nan
    run, history = fit(optimizer, [BATCHES[0], bad, *BATCHES])
    assert_close(run.params, by_hand(optimizer, [BATCHES[0], bad, *BATCHES]))
    assert np.isnan(history.loss).nonzero()[0].tolist() == [1]
    with pytest.raises(lux.DivergenceError, match="skipped all"):
        fit(optimizer, [bad])


def test_it_is_a_divergence_when_apply_if_finite_gives_up():
    with pytest.raises(lux.DivergenceError, match="step 7"):
        fit(optax.apply_if_finite(SGD, 2), BATCHES + [(X[0], Y[0] * np.nan)] * 9)


def test_a_state_that_would_be_cut_to_an_integer_is_refused():
    optimizer = optax.GradientTransformation(lambda _: 0, lambda grads, state, params: (grads, state + 0.5))
    with pytest.raises(lux.DTypeError, match="from int32 to float32"):
        fit(optimizer)


def test_a_line_search_that_pauses_is_not_taken_for_stalled():
    optimizer = optax.MultiSteps(optax.lbfgs(), 4)
    result = lux.minimize(lambda p: (p - 2) ** 2, 0.0, optimizer, maxiters=40, tolerance=1e-5)
    assert result.stop_reason == "tolerance"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("first", "kind"), [(0.1, float), (0.1, np.float64), (0.1, jnp.asarray), (0, float)])
def test_a_rate_that_a_callback_sets_is_used_and_resumed(first, kind, tmp_path):
    def halve(run, history):
        run.opt_state.hyperparams["learning_rate"] = kind(0.1 / 2 ** (int(run.step) // 5))

    optimizer = optax.inject_hyperparams(optax.sgd)(first)
    options = {"callbacks": halve, "validation": BATCHES[0], "patience": 9}
    for epochs in 1, 3:
        resumed, _ = fit(optimizer, epochs=epochs, checkpoint=tmp_path / "job", resume=True, **options)
    assert_identical(resumed.params, fit(optimizer, epochs=3, **options)[0].params)
    scheduled = optax.sgd(lambda step: jnp.where(step < 5, first, 0.1 / 2 ** (step // 5)))
    assert_close(fit(optimizer, epochs=3, callbacks=halve)[0].params, by_hand(scheduled, BATCHES * 3))


@pytest.mark.filterwarnings("error")
def test_a_rate_that_the_script_has_changed_is_used_from_the_saved_step(tmp_path):
    def train(rate, epochs, path):
        optimizer = optax.chain(optax.clip(9), optax.inject_hyperparams(optax.sgd)(rate))
        return fit(optimizer, epochs=epochs, checkpoint=tmp_path / path, resume=True)

    train(0.1, 1, "fixed")
    stepped = optax.chain(optax.clip(9), optax.sgd(lambda step: jnp.where(step < len(BATCHES), 0.1, 0.01)))
    for epochs in 2, 3:
        assert_close(train(0.01, epochs, "fixed")[0].params, by_hand(stepped, BATCHES * epochs))
    for epochs in 1, 2:  # a schedule is code, so the script's own is used
        train(optax.linear_schedule(0.1 / epochs, 0, 20), epochs, "scheduled")


def test_a_rate_in_the_initial_state_cannot_take_effect_and_is_refused(tmp_path):
    options = {"checkpoint": tmp_path / "job", "resume": True}
    fit(optax.rprop(0.1), **options)
    with pytest.raises(lux.CheckpointError, match="differ in the optimizer state"):
        fit(optax.rprop(0.001), epochs=9, **options)
