"""A first model: fit a small network to noisy samples of x² - 2x."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import optax

import luxpy as lux


def polynomial(x):
    return x**2 - 2 * x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for 600 steps, not 1000")
    parser.add_argument("--plot", default="polynomial_fit.png", metavar="FILE", help="where to save the figure")
    args = parser.parse_args()

    # Samples are rows and features are columns, so 128 numbers have the shape (128, 1).
    x = np.linspace(-2, 2, 128)[:, None]
    y = polynomial(x) + np.random.default_rng(0).normal(0, 0.1, x.shape)

    # A model only describes a function. Its weights are in `params`, a dict that you own.
    model = lux.Chain(lux.Dense(1, 16, lux.tanh), lux.Dense(16, 1))
    params, state = lux.setup(0, model)
    print(model)

    # A train state adds the optimizer. `fit` gives back a new one, and leaves this one as it is.
    run = lux.TrainState.create(model, params, state, optax.adam(0.03))
    run, history = lux.fit(run, lux.MSELoss(), (x, y), steps=600 if args.quick else 1000)
    prediction = lux.predict(model, x, run.params, run.state)

    _, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    left.plot(x, y, ".", color="silver", label="samples")
    left.plot(x, polynomial(x), label="x² - 2x")
    left.plot(x, prediction, "--", label="network")
    left.set(xlabel="x", ylabel="y")
    left.legend()
    history.plot(args.plot, axes=[right])
    print(f"saved {args.plot}")
    print(f"RMS distance from the polynomial: {np.sqrt(np.mean((prediction - polynomial(x)) ** 2)):.4f}")


if __name__ == "__main__":
    main()
