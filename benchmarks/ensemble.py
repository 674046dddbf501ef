"""Time 16 seeds of a small MLP in one call of fit, against one call for each seed."""

import argparse
import functools

import jax
import numpy as np
import optax
from measuring import race, seconds_for

import luxpy as lux

MEMBERS = 16
# the layers' widths, and the batch size
CASES = [((1, 16, 1), 32), ((1, 16, 16, 1), 32), ((1, 32, 32, 1), 32), ((1, 64, 64, 1), 128)]


def one_call(ensemble, trees, data, steps):
    """Train all the members as an ensemble. Return each one's last loss."""
    run = lux.TrainState.create(ensemble, *trees, optax.adam(1e-3))
    return lux.fit(run, ensemble.each(lux.MSELoss()), data, steps=steps)[1].aux["member_loss"][-1]


def many_calls(model, members, data, steps):
    """Train the same members one after another. Return each one's last loss."""
    losses = []
    for params, state in members:
        run = lux.TrainState.create(model, params, state, optax.adam(1e-3))
        losses.append(lux.fit(run, lux.MSELoss(), data, steps=steps)[1].loss[-1])
    return np.array(losses)


def members_of(trees):
    return [jax.tree.map(lambda array, i=i: array[i], trees) for i in range(MEMBERS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="the steps of each training")
    parser.add_argument("--rounds", type=int, default=5, help="how often each is timed")
    args = parser.parse_args()
    x = np.linspace(-1, 1, 256)[:, None]
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {args.steps} steps of Adam\n")
    print(f"| MLP | batch | one call, s | {MEMBERS} calls, s | ratio | ratio with compiling | losses differ by |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for widths, batch_size in CASES:
        model, data = lux.MLP(widths, lux.tanh), lux.DataLoader((x, np.sin(3 * x)), batch_size, shuffle=True)
        ensemble = lux.Ensemble(model, MEMBERS)
        trees = lux.setup(0, ensemble)
        together = functools.partial(one_call, ensemble, trees, data)
        apart = functools.partial(many_calls, model, members_of(trees), data)
        first = seconds_for(together, args.steps) / seconds_for(apart, args.steps)
        one, many = race(lambda f=together: f(args.steps), lambda f=apart: f(args.steps), rounds=args.rounds)
        difference = np.abs(together(100) / apart(100) - 1).max()  # early, before rounding errors have grown
        figures = f"{one:.2f} | {many:.2f} | {one / many:.2f} | {first:.2f} | {difference:.0e}"
        print(f"| {widths} | {batch_size} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
