"""Identify two water tanks from a pump's voltage and the lower tank's level, and simulate a new record.

The pump fills the upper tank, which drains into the lower one. Both can overflow. The upper level is never measured.
Torricelli's law gives the known part of the model, and a small network corrects it. The network sees both levels and
the measured voltage. The test record is simulated from its voltage alone.

Without a file, the script generates its data. A file is an .npz with the arrays train_u, train_y, test_u and test_y.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.flatten_util import ravel_pytree

import luxpy as lux
from luxpy.diffeq import NeuralODE, solve

BRIM = 10.0  # the level at which a tank overflows, in the sensor's volts
PRIOR = 0.1  # the weight of the term that keeps the network small


def voltage_at(t, voltage):
    """The time is counted in samples."""
    return jnp.interp(t, jnp.arange(len(voltage)), voltage)


def tanks(levels, inflow, drains, spill):
    """Return how fast both levels change. A part `spill` of what the upper tank loses over its brim lands below."""
    upper, lower = drains[:2] * jnp.sqrt(jnp.maximum(levels, 0))
    over_upper, over_lower = jax.nn.softplus(10 * (levels - BRIM)) / 10
    return jnp.stack([inflow - upper - over_upper, drains[2] * upper + spill * over_upper - lower - over_lower])


class Physics(lux.Layer):
    def init_params(self, key, dtype):
        return {"log_rates": jnp.log(jnp.array([0.15, 0.2, 0.2, 1.0], dtype)), "spill": jnp.array(0.5, dtype)}

    def __call__(self, x, params, state):
        levels, t, voltage = x
        rates = jnp.exp(params["log_rates"])
        return tanks(levels, rates[0] * voltage_at(t, voltage), rates[1:], params["spill"]), state


def features(levels, t, voltage):
    return jnp.append(levels, 2 * voltage_at(t, voltage)) / 5 - 1


def generate(seed):
    """Return a record of tanks whose pump has a dead zone, which the known part of the model lacks."""
    rng = np.random.default_rng(seed)
    voltage = np.interp(np.arange(512), np.linspace(0, 511, 16), rng.uniform(0.5, 5.5, 16))

    def field(levels, voltage, t):
        return tanks(levels, 0.2 * jnp.maximum(voltage_at(t, voltage) - 1, 0), jnp.array([0.15, 0.17, 1.1]), 0.3)

    level = solve(field, [5.0, 5.0], (0, 511), voltage, saveat=1, solver="tsit5").u[:, 1]
    return voltage, level + 0.03 * rng.normal(size=512)


def model_for(voltage):
    """Return the model that simulates a record of this length, with one fixed step for each sample."""
    network = lux.Chain(lux.MLP((3, 8, 2), lux.tanh), lambda rate: 0.02 * rate)
    span = 0, len(voltage) - 1
    return NeuralODE(network, span, features=features, known=Physics(), saveat=1, dt=1, sensealg="forward")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="an .npz file with two records")
    parser.add_argument("--quick", action="store_true", help="make 10 iterations, not 40")
    parser.add_argument("--plot", default="system_identification.png", metavar="FILE")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    if args.file:
        with np.load(args.file) as file:
            train, test = ((file[f"{name}_u"], file[f"{name}_y"]) for name in ("train", "test"))
    else:
        train, test = generate(0), generate(1)
    weights, state = lux.setup(0, model_for(train[0]), dtype=float)

    def simulate(params, voltage):
        levels, _ = model_for(voltage)((params["start"], None, voltage), params["weights"], state)
        return levels[:, 1]

    def misfit(params, level):
        return simulate(params, train[0]) - level

    def size_of_network(params):
        return PRIOR * ravel_pytree(params["weights"]["model"])[0]

    # Both records start from the same levels, which are fitted too.
    params = {"weights": weights, "start": np.full(2, train[1][0])}
    terms = [(misfit, train[1]), size_of_network]
    params = lux.least_squares(terms, params, maxiters=10 if args.quick else 40).params

    figure, axes = plt.subplots(2, figsize=(10, 6), layout="constrained")
    for axis, name, (voltage, level) in zip(axes, ("training", "test"), (train, test), strict=True):
        simulated = simulate(params, voltage)
        print(f"RMS error on the {name} record, in volts: {np.sqrt(np.mean((simulated - level) ** 2)):.3f}")
        axis.plot(voltage, color="0.7", label="pump")
        axis.plot(level, ".", markersize=3, label="measured level")
        axis.plot(simulated, label="simulated level")
        axis.set(xlabel="sample", ylabel="volts", title=f"The {name} record")
    axes[0].legend()
    figure.savefig(args.plot)


if __name__ == "__main__":
    main()
