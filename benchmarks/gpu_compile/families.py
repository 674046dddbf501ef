"""A model and an input for each family of layers."""

import numpy as np

import luxpy as lux
from luxpy import bijectors


def ones(*shape):
    return np.ones(shape, np.float32)


ROWS, IMAGES, SEQUENCES = ones(256, 32), ones(16, 32, 32, 8), ones(16, 40, 32)
FAMILIES = {
    "dense": (lux.MLP((32, 64, 64, 1), lux.gelu), ROWS),
    "convolution": (lux.Chain(lux.Conv(8, 16, (3, 3), lux.relu), lux.ConvTranspose(16, 8, (3, 3))), IMAGES),
    "pooling": (lux.Chain(lux.Dense(8, 8), lux.MaxPool((2, 2)), lux.Upsample("linear", scale=2)), IMAGES),
    "normalization": (lux.Chain(lux.BatchNorm(8), lux.GroupNorm(8, 2), lux.LayerNorm(8), lux.RMSNorm(8)), IMAGES),
    "dropout": (lux.Chain(lux.Dense(32, 32), lux.Dropout(0.5)), ROWS),
    "embedding": (lux.Embedding(1000, 32), np.zeros((16, 40), np.int32)),
    "attention": (lux.MultiHeadAttention(32, 4, causal=True), SEQUENCES),
    "recurrent": (lux.BidirectionalRNN(lux.RNNCell(32, 32)), lux.Padded(SEQUENCES, [40, 7] * 8)),
    "DeepONet": (lux.DeepONet(lux.MLP((32, 64, 32)), lux.MLP((2, 64, 32))), (ROWS, ones(256, 100, 2))),
    "Fourier": (lux.FourierNeuralOperator(8, 1, 16, (8, 8), layers=2), IMAGES),
    "flow": (bijectors.Flow(bijectors.AffineCoupling([True, False] * 16, lux.MLP((16, 64, 32))), 32), ROWS),
}
