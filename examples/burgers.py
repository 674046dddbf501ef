"""Compare a DeepONet, a POD-DeepONet and a Fourier neural operator (FNO) on Burgers' equation.

Each learns the map from s(x, 0) to s(x, 1) for s_t + s s_x = 0.01 s_xx, which is periodic in x with period 1. All
three train on the same 1,000 solutions on a grid of 128 points. The DeepONet and the FNO are then also tested on a grid
of 512 points, with no further training.
"""

import argparse
import math
import time

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import luxpy as lux

FUNCTIONS, GRID, FINE_GRID = 1000, 128, 512
WIDTH, BASIS, WAVES = 64, 32, 4
STEPS = {"DeepONet": 1, "POD-DeepONet": 1.5, "FNO": 0.25}  # multiples of --steps that take about equal time on a CPU


def periodic(x):
    """Return sines and cosines of x. A trunk that reads only these is exactly periodic."""
    angles = 2 * jnp.pi * x * jnp.arange(1, WAVES + 1)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def make_models(s):
    """Return the models by name. Each maps `(u, y)` to s, so that one loop can train them all."""

    def sensors(u):  # a branch always reads the training grid
        return u[:, :: u.shape[1] // GRID]

    branch = lux.Chain(sensors, lux.MLP((GRID, WIDTH, WIDTH, WIDTH, BASIS), lux.swish))
    trunk = lux.Chain(periodic, lux.MLP((2 * WAVES, WIDTH, WIDTH, BASIS), lux.swish))
    pod, _, _ = lux.PODDeepONet.from_snapshots(0, branch, s, BASIS)
    fno = lux.FourierNeuralOperator(1, 1, width=16, modes=12, activation=lux.swish)
    return {
        "DeepONet": lux.DeepONet(branch, trunk),
        "POD-DeepONet": lux.Chain(lambda inputs: inputs[0], pod),
        "FNO": lux.Chain(lambda inputs: inputs[0][..., None], fno, lambda s: s[..., 0]),
    }


def evaluate(run, data):
    """Return the predictions, and the relative L2 error of each function."""
    u, y, s = data
    prediction = np.asarray(lux.predict(run.model, (u, y), run.params, run.state))
    return prediction, np.linalg.norm(prediction - s, axis=1) / np.linalg.norm(s, axis=1)


def compare(steps, unseen, seed):
    """Train the models and print a table. Return `unseen` test functions, and each model's results on them."""
    data = lux.datasets.burgers(FUNCTIONS, sensors=GRID, seed=0)
    test = lux.datasets.burgers(unseen, sensors=GRID, seed=seed)
    fine = lux.datasets.burgers(unseen, sensors=FINE_GRID, seed=seed)  # the same functions, on the finer grid
    batches = lux.OperatorBatches(*data, functions=32)
    results = {}
    print(f"model         parameters   steps  wall s  CPU s  error at {GRID}  error at {FINE_GRID}")
    for name, model in make_models(data.s).items():
        model_steps = math.ceil(steps * STEPS[name])
        rate = optax.warmup_cosine_decay_schedule(0, 1e-2, model_steps // 20, model_steps + 1)
        began, began_cpu = time.perf_counter(), time.process_time()
        run = lux.TrainState.create(model, *lux.setup(0, model), optax.contrib.muon(rate))
        run, history = lux.fit(run, lux.RelativeL2Loss(), batches, steps=model_steps)
        wall, cpu = time.perf_counter() - began, time.process_time() - began_cpu

        prediction, errors = evaluate(run, test)
        finer = ""
        if name != "POD-DeepONet":  # the POD basis exists only on the training grid
            _, fine_errors = evaluate(run, fine)
            finer = f"{fine_errors.mean():14.2e}"
        size = lux.parameter_count(run.params)
        print(f"{name:14}{size:10}{model_steps:8}{wall:8.1f}{cpu:7.1f}{errors.mean():14.2e}{finer}")
        results[name] = prediction, errors, history
    return test, results


def draw(test, results, path):
    figure, (first, second, third) = plt.subplots(1, 3, figsize=(14, 3.8), layout="constrained")
    u, x, s = test
    median = np.argsort(results["FNO"][1])[len(u) // 2]
    first.plot(x, u[median], ":", color="gray", label="t = 0")
    first.plot(x, s[median], color="silver", linewidth=5, label="t = 1")
    for name, (prediction, _, history) in results.items():
        first.plot(x, prediction[median], "--", label=name)
        second.plot(x, prediction[median] - s[median])
        third.semilogy(history.loss, linewidth=0.5)
    first.set(xlabel="x", ylabel="s", title="a test function")
    second.set(xlabel="x", title="prediction minus solution")
    third.set(xlabel="step", title="relative L2 error in training")
    first.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000, help="the DeepONet's steps; the others scale with it")
    parser.add_argument("--quick", action="store_const", const=400, dest="steps", help="the same as --steps 400")
    parser.add_argument("--plot", default="burgers.png", metavar="FILE", help="where to save the figure")
    args = parser.parse_args()

    test, results = compare(args.steps, unseen=200, seed=1)
    draw(test, results, args.plot)
    print(f"saved {args.plot}")
    print(f"largest mean relative L2 error of the three: {max(errors.mean() for _, errors, _ in results.values()):.2e}")


if __name__ == "__main__":
    main()
