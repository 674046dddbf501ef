"""What the main models do on a GPU: lowered for CUDA everywhere, and run where there is one."""

import functools
import re

import jax
import numpy as np
import optax
import pytest

import luxpy as lux
from luxpy.backend.programs import trace
from luxpy.data.batch import OneBatch
from luxpy.data.placement import Placement
from luxpy.training.fit.device_loop import advance, checked_step, empty_record
from tests.helpers import assert_close, has_gpu, normal, small_deeponet, spiral_classifier, start

JOBS = {
    "spirals": (spiral_classifier(), lux.BinaryCrossEntropyLoss(logits=False), lux.datasets.spirals(128)),
    "deeponet": (small_deeponet(), lux.MSELoss(), ((normal(64, 32), normal(10, 1)), normal(64, 10))),
}
needs_gpu = pytest.mark.skipif(not has_gpu(), reason="there is no GPU")


def for_cuda(f, *arguments):
    return jax.jit(f).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def products(text):
    return re.findall(r"stablehlo\.dot_general.*", text)


@pytest.mark.parametrize("job", JOBS)
def test_training_lowers_for_cuda_with_full_products_and_no_callback(job):
    model, loss, batch = JOBS[job]
    run = start(model, optax.adamw(1e-3))
    placement = Placement.of(run, None)
    step = trace(functools.partial(checked_step, loss, placement), run, batch)
    for text in (
        for_cuda(lux.train_step, run, loss, batch),
        for_cuda(
            advance,
            jax.tree.leaves(run),
            [step],
            OneBatch(jax.tree.leaves(batch)),
            empty_record([step], 10),
            10,
            placement,
        ),
    ):
        assert not re.search("callback|infeed|outfeed", text)
        assert len(products(text)) >= 5
        assert all("precision = [HIGHEST, HIGHEST]" in line for line in products(text))


def test_a_users_own_products_are_full_unless_the_user_chose_otherwise():
    model = lux.Chain(lux.Dense(2, 2), lambda x: x @ x)
    arguments = (model, normal(2, 2), *lux.setup(0, model))
    assert ["HIGHEST" in line for line in products(for_cuda(lux.apply, *arguments))] == [True, True]
    with jax.default_matmul_precision("tensorfloat32"):
        assert ["HIGHEST" in line for line in products(for_cuda(lux.apply, *arguments))] == [False, False]


@needs_gpu
@pytest.mark.parametrize("job", JOBS)
def test_training_on_the_gpu_equals_that_on_the_cpu(job):
    model, loss, batch = JOBS[job]
    run, results = start(model, optax.sgd(0.1)), []
    for move in (lux.gpu_device(required=True), lux.cpu_device()):
        trained, history = lux.fit(move(run), loss, batch, steps=10)
        assert all(leaf.devices() == {move.device} for leaf in jax.tree.leaves(trained))
        results.append((trained.params, history.loss))
    assert_close(*results, 1e-4)


@needs_gpu
@pytest.mark.parametrize(
    ("length", "options"),
    [(64, {"causal": True}), (37, {}), (64, {"mask": np.arange(64) < np.array([40, 0])[:, None, None, None]})],
    ids=["causal", "odd", "padding"],
)
def test_attention_through_cudnn_equals_the_plain_one(length, options):
    q, k, v, cotangent = lux.f16([normal(2, length, 4, 32, seed=seed) for seed in range(4)])

    def value_and_gradients(cudnn):
        attend = functools.partial(lux.kernels.scaled_dot_product_attention, cudnn=cudnn, **options)
        y, pull_back = jax.vjp(attend, q, k, v)
        return y, pull_back(cotangent)

    assert_close(value_and_gradients(True), value_and_gradients(False), 1e-2)


@needs_gpu
def test_a_product_on_the_gpu_is_more_exact_than_tf32():
    x, weight = normal(256, 256), normal(256, 256, seed=1)
    got = lux.kernels.fused_dense_bias_activation(None, *lux.gpu_device(required=True)((x, weight)), None)
    assert np.abs(np.asarray(got) - x.astype(float) @ weight.astype(float)).max() < 5e-4  # TF32 is off by about 2e-2
