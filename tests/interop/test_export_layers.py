"""Every family of layers exports with a free batch size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.interop import export
from tests.helpers import assert_close, normal

IMAGES, SEQUENCES, SENSORS = normal(3, 4, 4, 2), normal(3, 5, 4), normal(3, 4)
NORMS = lux.BatchNorm(2), lux.InstanceNorm(2), lux.GroupNorm(2, 2), lux.LayerNorm(2), lux.RMSNorm(2), lux.Dropout(0.5)
CASES = {
    "conv": (lux.Chain(lux.Conv(2, 2, (3, 3), padding="circular"), lux.ConvTranspose(2, 2, (3, 3)), *NORMS), IMAGES),
    "pool": (lux.Chain(lux.MaxPool((2, 2)), lux.Upsample("linear", scale=2), lux.GlobalMeanPool()), IMAGES),
    "shape": (lux.Chain(lux.AdaptiveMeanPool((3, 3)), lux.Flatten(), lux.Reshape((2, 9)), lux.Select(1, 0)), IMAGES),
    "attention": (lux.MultiHeadAttention(4, 2, causal=True), SEQUENCES),
    "mask": (lux.MultiHeadAttention(4, 2), (SEQUENCES, SEQUENCES, SEQUENCES, normal(3, 1, 5, 5) > -1)),
    "rotary": (lux.RotaryPositionalEmbedding(2), IMAGES),
    "embedding": (lux.Embedding(3, 2), np.arange(3)),
    "deeponet": (lux.DeepONet(lux.Dense(4, 4), lux.Dense(4, 4), outputs=2), (SENSORS, SEQUENCES)),
    "nomad": (lux.NOMAD(lux.Dense(4, 4), lux.Dense(8, 1)), (SENSORS, SEQUENCES)),
    "fourier": (lux.FourierNeuralOperator(2, 1, 2, (2, 2), layers=1), IMAGES),
}


@pytest.mark.parametrize(("model", "x"), CASES.values(), ids=CASES)
def test_another_batch_size_gives_the_models_numbers(model, x, tmp_path):
    trees = jax.jit(lux.setup)(0, model)
    function = export(model, jax.tree.map(lambda array: array[:2], x), *trees, tmp_path / "model.jax")
    assert_close(function.call(x), lux.predict(model, x, *trees))


def test_a_connection_of_ones_own_takes_a_padded_in_an_export(tmp_path):
    model, x = lux.SkipConnection(lux.Dense(2, 2), jnp.maximum), lux.Padded(normal(3, 5, 2), [1, 3, 5])
    trees = lux.setup(0, model)
    values, _ = lux.interop.export(model, x, *trees, tmp_path / "model.jax").call((x.values, x.mask))
    assert_close(values, model(x, *trees)[0].values)
