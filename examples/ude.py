"""Recover the interaction terms of the Lotka-Volterra equations from noisy data, and extrapolate.

The prey's growth rate and the predator's death rate are known. A network represents the other terms. It is trained
through the ODE solver, by Adam and then L-BFGS, on a little more than one cycle of data. A sparse regression then
turns the network into a formula.
After Rackauckas et al. (2020), Universal Differential Equations for Scientific Machine Learning.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import luxpy as lux
from luxpy.diffeq import multiple_shooting, solve

KNOWN = np.array([1.3, -1.8])
INTERACTION = np.array([-0.9, 0.8])  # times x y
TERMS = {"1": (0, 0), "x": (1, 0), "y": (0, 1), "x²": (2, 0), "xy": (1, 1), "y²": (0, 2)}


def monomials(u):
    return jnp.stack([u[..., 0] ** i * u[..., 1] ** j for i, j in TERMS.values()], axis=-1)


def polynomial_field(u, coefficients, t):
    return KNOWN * u + monomials(u) @ coefficients


def sparse_fit(features, target):
    """Fit by least squares. Drop the weakest term and fit again, until each term explains a tenth of the target."""
    kept = list(range(features.shape[1]))
    while True:
        weights = np.linalg.lstsq(features[:, kept], target)[0]
        shares = abs(weights) * np.linalg.norm(features[:, kept], axis=0) / np.linalg.norm(target)
        if len(kept) == 1 or shares.min() > 0.1:
            return np.bincount(kept, weights, minlength=features.shape[1])
        del kept[shares.argmin()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for a third of the steps")
    parser.add_argument("--plot", default="ude.png", metavar="FILE")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    times, seen = np.linspace(0, 20, 201), 51
    true_coefficients = np.outer([name == "xy" for name in TERMS], INTERACTION)
    truth = solve(polynomial_field, [0.8, 2.5], (0, 20), true_coefficients, saveat=times, solver="tsit5").u
    data = truth[:seen] + 0.02 * np.random.default_rng(0).normal(size=(seen, 2))

    network = lux.MLP((2, 16, 2), lux.tanh)
    weights, state = lux.setup(0, network, dtype=jnp.float64)

    def missing(u, weights):
        return network(u / 2 - 1, weights, state)[0]

    def field(u, weights, t):
        return KNOWN * u + missing(u, weights)

    @jax.jit
    def loss(params):  # the data is noisy, so the states that the segments start from are learned too
        options = {"segment_length": 10, "starts": params["starts"], "solver": "tsit5"}
        misfit, _ = multiple_shooting(field, data, times[:seen], params["weights"], **options)
        return misfit + 1e-6 * optax.tree.norm(params["weights"], squared=True)

    params = {"weights": weights, "starts": data[:-1:10]}
    for name, optimizer, steps in (("Adam", optax.adam(3e-2), 300), ("L-BFGS", optax.lbfgs(), 1500)):
        result = lux.minimize(loss, params, optimizer, maxiters=steps // 3 if args.quick else steps, tolerance=1e-7)
        params = result.params
        print(f"{name}: loss {result.loss:.2e} after {result.iterations} iterations, stopped by {result.stop_reason}")

    start = params["starts"][0]
    learned = solve(field, start, (0, 20), params["weights"], saveat=times, solver="tsit5").u
    terms = missing(learned[:seen], params["weights"])
    features = np.asarray(monomials(learned[:seen]))
    coefficients = np.stack([sparse_fit(features, term) for term in np.asarray(terms).T])
    for name, row, true in zip("xy", coefficients, INTERACTION, strict=True):
        formula = " ".join(f"{weight:+.3f} {term}" for weight, term in zip(row, TERMS, strict=True) if weight)
        print(f"missing from d{name}/dt: {formula} (true: {true:+.3f} xy)")
    print(f"RMS error beyond the data: {np.sqrt(np.mean((learned - truth)[seen:] ** 2)):.3f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4), width_ratios=(2, 1), layout="constrained")
    for i, name in enumerate(("prey, x", "predator, y")):
        left.plot(times[:seen], data[:, i], ".", color=f"C{i}")
        left.plot(times, learned[:, i], color=f"C{i}", label=name)
        right.plot(times[:seen], terms[:, i], color=f"C{i}")
    left.plot(times, truth, "k:", label=["truth", None])
    right.plot(times[:seen], truth[:seen].prod(axis=1, keepdims=True) * INTERACTION, "k:")
    left.axvspan(0, times[seen - 1], color="0.92", label="training data")
    left.set(xlabel="t", ylabel="population", title="Fit and extrapolation")
    right.set(xlabel="t", title="The learned interaction terms")
    figure.legend(loc="outside lower center", ncols=4)
    figure.savefig(args.plot)


if __name__ == "__main__":
    main()
