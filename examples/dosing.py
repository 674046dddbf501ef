"""Recover how a drug is eliminated from a few subjects, each with its own doses and sampling times.

The drug moves between a central and a peripheral compartment. It is given as three injections and one infusion. The
rate of elimination is an unknown function of the concentration, which a network learns. The true function is a
Michaelis-Menten law. The two rates of exchange between the compartments are learned too, and all get error bars.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.flatten_util import ravel_pytree

import luxpy as lux
from luxpy.diffeq import solve

HOURS = 48.0
VOLUME = 10.0  # of the central compartment, in litres
EXCHANGE = np.array([0.4, 0.25])  # per hour, out of the central compartment and back into it
NOISE = 0.03  # relative
WEIGHT_SIZE = 1.0  # the standard deviation of the network's weights before any data is seen


def true_elimination(concentration):
    """Return the rate of elimination in mg per hour, for a concentration in mg per litre."""
    return 24 * concentration / (5 + concentration)


def concentrations(elimination, exchange, subject, times):
    """Return one subject's concentrations in the central compartment at the given times."""

    def field(amounts, subject, t):
        central, peripheral = amounts
        start, end = subject["infusion_times"]
        infusion = jnp.where((start <= t) & (t < end), subject["infusion_rate"], 0)
        outflow = exchange[0] * central - exchange[1] * peripheral
        return [infusion - outflow - elimination(central / VOLUME), outflow]

    def inject(amounts, subject, t):  # at the infusion's start and end no dose is due, so this adds nothing
        dose = jnp.where(subject["dose_times"] == t, subject["doses"], 0).sum()
        return amounts.at[0].add(dose)

    stops = jnp.sort(jnp.concatenate([subject["dose_times"], subject["infusion_times"]]))
    options = {"saveat": times, "tstops": stops, "jump": inject, "solver": "tsit5", "rtol": 1e-5, "atol": 1e-5}
    # The stops tell the solver where the input changes, so its steps need no other limit.
    solution = solve(field, [0.0, 0.0], (0, HOURS), subject, dtmax=np.inf, **options)
    return solution.u[:, 0] / VOLUME


def for_all_subjects(elimination, exchange, subjects, times):
    return jax.vmap(lambda subject, times: concentrations(elimination, exchange, subject, times))(subjects, times)


def draw_subjects(rng, count):
    """Return random dosing plans. Each array has one row for each subject."""
    starts = rng.uniform(30, 36, (count, 1))
    return {
        "dose_times": np.array([0, 10, 20]) + rng.uniform(0, 3, (count, 3)) * [0, 1, 1],
        "doses": np.geomspace(40, 220, count)[:, None] * rng.uniform(0.8, 1.2, (count, 3)),
        "infusion_times": np.hstack([starts, starts + rng.uniform(0.5, 2, (count, 1))]),
        "infusion_rate": rng.uniform(50, 120, count),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="make 25 iterations, not 60")
    parser.add_argument("--plot", default="dosing.png", metavar="FILE")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    rng, count = np.random.default_rng(0), 6
    subjects = draw_subjects(rng, count)
    times = np.sort(rng.uniform(0, HOURS, (count, 20)))
    truth = for_all_subjects(true_elimination, EXCHANGE, subjects, times)
    data = truth * np.exp(NOISE * rng.normal(size=truth.shape))

    network = lux.MLP((1, 12, 1), lux.tanh)
    weights, state = lux.setup(0, network, dtype=jnp.float64)

    def learned(params):
        """Return the elimination law and the rates of exchange that these params describe."""

        def elimination(concentration):
            # The network gives the logarithm of the clearance. So the clearance is positive, and no drug is created.
            log_clearance, _ = network(concentration[..., None] / 10, params["weights"], state)
            return concentration * jnp.exp(log_clearance[..., 0])

        return elimination, jnp.exp(params["log_exchange"])

    def misfit(params, batch):
        subjects, times, measured = batch
        prediction = for_all_subjects(*learned(params), subjects, times)
        return jnp.log(prediction / measured)  # the noise is relative, so compare logarithms

    def prior(params):
        return ravel_pytree(params["weights"])[0]

    # Each term is weighted by its size over its variance, so that every residual counts as much as its noise allows.
    params = {"weights": weights, "log_exchange": np.log([0.2, 0.2])}
    terms = {"samples": (misfit, (subjects, times, data)), "prior": prior}
    term_weights = {"samples": data.size / NOISE**2, "prior": prior(params).size / WEIGHT_SIZE**2}
    result = lux.least_squares(terms, params, weights=term_weights, maxiters=25 if args.quick else 60)
    errors = lux.uncertainty(terms, result.params, weights=term_weights, noise={"prior": WEIGHT_SIZE})
    elimination, exchange = learned(result.params)

    levels = np.linspace(0, data.max(), 100)
    true_law, law = true_elimination(levels), elimination(levels)
    law_error, exchange_error = errors.of(lambda params: (learned(params)[0](levels), learned(params)[1]))
    print(f"mean square of the misfit: {result.losses['samples']:.1e} (the noise alone gives {NOISE**2:.1e})")
    for rate, error, true_rate in zip(exchange, exchange_error, EXCHANGE, strict=True):
        print(f"rate of exchange: {rate:.3f} ± {error:.3f} per hour (true: {true_rate})")
    print(f"relative error of the elimination law: {np.linalg.norm(law - true_law) / np.linalg.norm(true_law):.3f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.5), width_ratios=(3, 2), layout="constrained")
    grid = np.linspace(0, HOURS, 961)
    curves = for_all_subjects(elimination, exchange, subjects, np.tile(grid, (count, 1)))
    for i in range(count):
        left.plot(grid, curves[i], color=f"C{i}", linewidth=1)
        left.plot(times[i], data[i], "o", color=f"C{i}", markersize=4)
    left.set(xlabel="time, h", ylabel="concentration, mg/L", yscale="log", title="The samples and the fitted model")
    right.plot(levels, law, label="learned")
    right.fill_between(levels, law - 1.96 * law_error, law + 1.96 * law_error, alpha=0.3, label="95% band")
    right.plot(levels, true_law, "k:", label="true")
    right.plot(np.ravel(data), np.zeros(data.size), "|", color="0.5", label="sampled concentrations")
    right.set(xlabel="concentration, mg/L", ylabel="elimination, mg/h", title="The elimination law")
    right.legend(loc="center right")
    figure.savefig(args.plot)


if __name__ == "__main__":
    main()
