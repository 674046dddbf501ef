"""Each family of layers on the GPU against the CPU: values, state and gradients, in train mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import luxpy as lux
from gpu_run.comparing import TOLERANCE, compare_on_both, cpu, normal
from gpu_run.part import check, table
from luxpy import bijectors

# The products are wide enough for a GPU to use tensor cores, if it were allowed to.
ROWS, SEQUENCES, IMAGES, POINTS = normal(64, 32), normal(16, 12, 32), normal(4, 16, 16, 16), normal(48, 2)
DENSE = lux.Dense(32, 32, lux.tanh)


class Derivatives(lux.Layer):
    """A model's value, and derivatives of it by its two coordinates, as a physics-informed loss takes them."""

    model: lux.Layer

    def __call__(self, x, params, state):
        y, own = lux.derivatives(self.model, x, params["model"], state["model"], [(), (1,), (0, 0)])
        return y, {"model": own}


def dense():
    couplings = (
        bijectors.AffineCoupling([True, False] * 2, lux.MLP((2, 32, 4), lux.tanh)),
        bijectors.SplineCoupling([False, True] * 2, lux.Dense(2, 22), bins=4),
    )
    return {
        "Dense, Scale": (lux.Chain(DENSE, lux.Dense(32, 32, lux.gelu), lux.Scale(32, lux.sigmoid)), ROWS),
        "Bilinear": (lux.Bilinear(32, 32, 8), (ROWS, normal(64, 32, seed=1))),
        "containers, wrappers": (
            lux.Chain(lux.SkipConnection(lux.Remat(DENSE), jnp.add), lux.RepeatedLayer(lux.WeightNorm(DENSE), 2)),
            ROWS,
        ),
        "dropout": (lux.Chain(lux.Dropout(0.3), lux.AlphaDropout(0.2)), ROWS),
        "Embedding": (lux.Embedding(10, 32), np.arange(640).reshape(32, 20) % 7),
        "bijectors": (bijectors.Flow(bijectors.Compose(*couplings), 4), normal(64, 4)),
    }


def images():
    norms = lux.BatchNorm(16, lux.tanh), lux.InstanceNorm(16), lux.GroupNorm(16, 4), lux.LayerNorm(16), lux.RMSNorm(16)
    pools = lux.MaxPool((3, 3), stride=2), lux.MeanPool((2, 2)), lux.LPPool((2, 2)), lux.AdaptiveMeanPool((3, 3))
    return {
        "Conv": (lux.Conv(16, 32, (3, 3), lux.tanh, padding="same"), IMAGES),
        "ConvTranspose": (lux.ConvTranspose(16, 16, (2, 2), stride=2), IMAGES),
        "norms": (lux.BranchLayer(*norms), IMAGES),
        "pools": (lux.BranchLayer(*pools, lux.GlobalMaxPool()), IMAGES),
        "Upsample, PixelShuffle": (lux.Chain(lux.Upsample("linear", scale=2), lux.PixelShuffle(2)), IMAGES),
    }


def sequences():
    lengths = 1 + np.arange(16) % 12
    real = np.arange(12) < lengths[:, None]
    return {
        "LSTM, small": (lux.Recurrence(lux.LSTMCell(32, 8)), SEQUENCES),
        "LSTM, large": (lux.Recurrence(lux.LSTMCell(32, 64), return_sequence=True), SEQUENCES),
        "GRU, padded": (lux.Recurrence(lux.GRUCell(32, 16)), lux.Padded(SEQUENCES, lengths)),
        "BidirectionalRNN": (lux.BidirectionalRNN(lux.RNNCell(32, 32), lux.RNNCell(32, 32)), SEQUENCES),
        "attention": (lux.MultiHeadAttention(32, 2, causal=True), (*[SEQUENCES] * 3, real[:, None, None])),
        "rotary positions": (lux.RotaryPositionalEmbedding(16), IMAGES),
    }


def operators():
    deeponet = lux.DeepONet(DENSE, lux.MLP((2, 32, 32), lux.tanh))
    return {
        "DeepONet": (deeponet, (ROWS, POINTS)),
        "derivatives of a DeepONet": (Derivatives(deeponet), (ROWS, POINTS)),
        "FourierNeuralOperator": (lux.FourierNeuralOperator(16, 1, 16, (4, 4), layers=1), IMAGES),
    }


@functools.partial(jax.jit, static_argnums=0)
def value_and_gradients(model, x, params, state):
    def weighted_sum(x, params):
        y, new_state = model(x, params, state)
        terms = [jnp.sum(leaf * normal(*leaf.shape, seed=7)) for leaf in jax.tree.leaves(y)]
        return sum(terms), (y, new_state)

    (by_x, by_params), values = jax.grad(weighted_sum, (0, 1), has_aux=True, allow_int=True)(x, params)
    by_x = [leaf for leaf in jax.tree.leaves(by_x) if leaf.dtype != jax.dtypes.float0]
    return *values, by_params, by_x


def compare(group):
    print(f"Each figure is |GPU - CPU| / |CPU| in float32, and must be at most {TOLERANCE:g}.")
    table("layers", "output", "state", "gradient by params", "gradient by input", "result")
    with jax.default_device(cpu()):
        cases = {"dense": dense, "images": images, "sequences": sequences, "operators": operators}[group]()
    for name, (model, x) in cases.items():
        with check(name) as cells:
            with jax.default_device(cpu()):
                params, state = jax.jit(lux.setup)(0, model)
            # Some layers start with zero weights, which would hide an error.
            params = jax.tree.map(lambda leaf: np.asarray(leaf) + 0.02 * normal(*leaf.shape), params)
            compare_on_both(cells, functools.partial(value_and_gradients, model), (x, params, state))
