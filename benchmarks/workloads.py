"""The models and data that every contender trains, with Adam on a mean squared error in float32."""

import itertools
from typing import NamedTuple

import numpy as np

RATE = 1e-3
DIFFUSION = REACTION = 0.01


class DeepONet(NamedTuple):
    """Every layer but the last of branch and trunk has the activation. With `physics`, the loss is a PDE's residual."""

    branch: tuple[int, ...]
    trunk: tuple[int, ...]
    activation: str
    functions: int
    points: int
    steps: int
    physics: bool = False

    def weights(self):
        return {"branch": _dense_stack(self.branch), "trunk": _dense_stack(self.trunk)}

    def batch(self):
        u, y = _normal(self.functions, self.branch[0]), _normal(self.points, self.trunk[0])
        return (u, y), _normal(self.functions, self.points)


class LSTM(NamedTuple):
    """An LSTM, and a dense head with a sigmoid on its last output."""

    features: int
    hidden: int
    sequences: int
    length: int
    steps: int

    def weights(self):
        shapes = {"weight_ih": (self.features, 4 * self.hidden), "weight_hh": (self.hidden, 4 * self.hidden)}
        cell = {
            name: _normal(*shape) / self.hidden**0.5 for name, shape in (shapes | {"bias": (4 * self.hidden,)}).items()
        }
        return {"cell": cell, "head": _dense_stack((self.hidden, 1))[0]}

    def batch(self):
        return _normal(self.sequences, self.length, self.features), (_normal(self.sequences, 1) > 0).astype(np.float32)


class FNO(NamedTuple):
    """A 2-D Fourier neural operator with GELU, from three fields on a square grid to one.

    It keeps the frequencies from 1 - `modes` to `modes` - 1. A spectral weight has its real and imaginary part first.
    """

    width: int
    modes: int
    layers: int
    functions: int
    grid: int
    steps: int

    def weights(self):
        shape = (self.layers, 2, 2 * self.modes - 1, self.modes, self.width, self.width)
        return {
            "lift": _dense_stack((3, self.width))[0],
            "spectral": list(_normal(*shape) / self.width**0.5),
            "pointwise": _dense_stack([self.width] * (self.layers + 1)),
            "project": _dense_stack((self.width, 2 * self.width, 1)),
        }

    def batch(self):
        return _normal(self.functions, self.grid, self.grid, 3), _normal(self.functions, self.grid, self.grid, 1)


# `steps` is the difference between the lengths of two timed runs.
WORKLOADS = {
    "small-deeponet": DeepONet((32, 8, 8, 8), (1, 4, 8), "sigmoid", 64, 10, steps=6000),
    "large-deeponet": DeepONet((100, 128, 128, 128), (2, 128, 128, 128), "tanh", 256, 1024, steps=180),
    "small-lstm": LSTM(2, 8, 128, 50, steps=450),
    "large-lstm": LSTM(32, 128, 64, 100, steps=9),
    "physics": DeepONet((100, 128, 128, 128), (2, 128, 128, 128), "tanh", 50, 200, steps=300, physics=True),
}
# These are large enough to fill a GPU. On a CPU they run only when they are asked for by name.
GPU_WORKLOADS = {
    "deep-deeponet": DeepONet((100, *[100] * 7), (2, *[100] * 7), "tanh", 100, 50_000, steps=6),
    "fno": FNO(width=32, modes=12, layers=4, functions=16, grid=128, steps=3),
}


def _normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _dense_stack(widths):
    return [(_normal(a, b) / a**0.5, _normal(b) / a**0.5) for a, b in itertools.pairwise(widths)]
