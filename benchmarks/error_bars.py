"""Count how often the 95% intervals of `uncertainty` hold the truth, over many draws of the noise.

docs/accuracy.md has the results.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import luxpy as lux
from luxpy.diffeq import solve


def ode():
    """The rate and the capacity of logistic growth, from 40 counts."""
    times, truth = np.linspace(0.2, 5, 40), np.array([1.5, 2])

    @jax.jit
    def misfit(p, batch):
        growth = solve(lambda u, p, t: p[0] * u * (1 - u / p[1]), 0.1, (0, 5), p, saveat=batch[0], solver="tsit5")
        return growth.u - batch[1]

    def estimate(random):
        terms = [(misfit, (times, 2 / (1 + 19 * np.exp(-1.5 * times)) + random.normal(0, 0.05, 40)))]
        params = lux.least_squares(terms, np.ones(2), maxiters=50).params
        return params, lux.uncertainty(terms, params).stderr

    return estimate, truth


def two_terms():
    """A decay that is measured 30 times with a noise of 0.3, and 600 times with a noise of 0.03."""
    truth = np.array([3.0, 2])

    def misfit(p, batch):
        return p[0] * jnp.exp(-p[1] * batch[0]) - batch[1]

    def estimate(random):
        terms = []
        for size, noise in (30, 0.3), (600, 0.03):
            times = np.linspace(0, 1, size)
            terms.append((misfit, (times, 3 * np.exp(-2 * times) + random.normal(0, noise, size))))
        params = lux.least_squares(terms, np.ones(2), maxiters=50).params
        return params, lux.uncertainty(terms, params).stderr

    return estimate, truth


def heat(weights=None):
    """The diffusivity of the heat equation, fitted with a network from random weights to 200 noisy values."""
    model = lux.MLP((2, 10, 10, 1), lux.tanh)
    state = lux.setup(0, model)[1]

    @jax.jit
    def equation(params, points):
        (u_t, u_xx), _ = lux.derivatives(model, points, params["net"], state, [(1,), (0, 0)])
        return u_t - params["diffusivity"] * u_xx

    @jax.jit
    def misfit(params, batch):
        return model(batch[0], params["net"], state)[0] - batch[1]

    def estimate(random):
        inside, places = random.uniform(size=(400, 2)), random.uniform(size=(200, 2))
        exact = np.sin(np.pi * places[:, :1]) * np.exp(-0.1 * np.pi**2 * places[:, 1:])
        terms = [(equation, inside), (misfit, (places, exact + random.normal(0, 0.01, (200, 1))))]
        start = {"net": lux.setup(int(random.integers(10**6)), model, dtype=jnp.float64)[0], "diffusivity": 0.2}
        result = lux.least_squares(terms, start, maxiters=60, weights=weights)
        errors = lux.uncertainty(terms, result.params, weights=result.weights)
        return result.params["diffusivity"], errors.stderr["diffusivity"]

    return estimate, np.array(0.1)


PROBLEMS = {"ode": ode, "two-terms": two_terms, "heat": heat, "heat-auto": lambda: heat("auto")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--draws", type=int, default=200)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    print("| problem | intervals that hold the truth, % | median error bar / spread of the estimates |\n|---|--:|--:|")
    for name in args.problems:
        estimate, truth = PROBLEMS[name]()
        found, errors = np.array([estimate(np.random.default_rng(seed)) for seed in range(args.draws)]).swapaxes(0, 1)
        coverage = np.atleast_1d(100 * np.mean(abs(found - truth) < 1.96 * errors, axis=0))
        ratios = np.atleast_1d(np.median(errors, axis=0) / np.sqrt(np.mean((found - truth) ** 2, axis=0)))
        print(
            f"| {name} | {', '.join(f'{x:.1f}' for x in coverage)} | {', '.join(f'{x:.2f}' for x in ratios)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
