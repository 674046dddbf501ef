"""Time a training step with and without the native kernels, over many sizes of layer."""

import argparse
from unittest import mock

import jax
import numpy as np
import optax
from measuring import race

import luxpy as lux
from luxpy.training.tuning import compile_tuned

# batch, steps, features, hidden
CELLS = [(1, 200, 3, 16), (1, 50, 64, 512), (8, 50, 10, 50), (32, 4, 256, 256), (512, 30, 2, 6), (512, 30, 2, 9)]
CELLS += [(256, 30, 8, 32), (32, 30, 128, 512)]
# batch, space, kernel, in, out, stride
CONVOLUTIONS = [
    (1, (128, 128), 3, 16, 16, 1),
    (16, (64, 64), 3, 16, 4, 1),
    (16, (64, 64), 3, 3, 8, 1),
    (32, (32, 32), 5, 16, 32, 2),
    (32, (16, 16), 1, 64, 64, 1),
    (16, (8, 8), 3, 256, 256, 1),
    (32, (512,), 7, 8, 16, 1),
    (4, (16, 16, 16), 3, 8, 16, 1),
]


def cases():
    for cell in (lux.LSTMCell, lux.GRUCell):
        for batch, steps, features, hidden in CELLS:
            yield lux.Recurrence(cell(features, hidden)), (batch, steps, features)
    for batch, space, kernel, inputs, outputs, stride in CONVOLUTIONS:
        layer = lux.Conv(inputs, outputs, (kernel,) * len(space), lux.relu, stride=stride, padding="same")
        yield lux.Chain(lux.Scale(inputs), layer), (batch, *space, inputs)  # so that x needs its gradient too


def compiled_steps(model, x, steps=3):
    """Return a function that makes a few steps in one compiled loop, with the options that `fit` would use."""
    run = lux.TrainState.create(model, *lux.setup(0, model), optax.sgd(1e-3))

    def train(run, x):
        return jax.lax.fori_loop(0, steps, lambda _, run: lux.train_step(run, lux.MSELoss(), (x, 0.0))[0], run)

    compiled = compile_tuned(jax.jit(train).trace(run, x))
    return lambda: compiled(run, x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the layers to time, such as Conv")
    only = parser.parse_args().only
    print(f"jax {jax.__version__}, {lux.kernels.native_status()}\n")
    print("| layer | input | a step, ms | times as fast as without |\n|---|---|--:|--:|")
    for model, shape in cases():
        name = repr(model.cell if isinstance(model, lux.Recurrence) else model[-1])
        if only in name:
            x = jax.device_put(np.random.default_rng(0).normal(size=shape).astype(np.float32))
            native = compiled_steps(model, x)
            jax.clear_caches()
            with mock.patch("luxpy.kernels.native.library.lanes", return_value=0):
                plain = compiled_steps(model, x)
            jax.clear_caches()
            ours, theirs = race(native, plain, rounds=7)
            print(f"| {name} | {shape} | {1e3 * ours / 3:.2f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
