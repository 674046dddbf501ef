"""Train 16 networks in one call, and draw their spread as an error band.

The members differ only in their initial weights. They agree where there are samples, and disagree where there are
none. So the band shows where the data does not determine the function. It is not a calibrated confidence interval.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import optax

import luxpy as lux

MEMBERS = 16
SAMPLED = [(-2.0, -0.7), (0.7, 2.0)]  # there is a gap in the middle


def truth(x):
    return np.sin(3 * x) + 0.3 * x


def draw(path, samples, grid, predictions, member_losses):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), width_ratios=(3, 2), layout="constrained")
    mean, spread = predictions.mean(axis=0), predictions.std(axis=0, ddof=1)
    left.fill_between(grid, mean - 2 * spread, mean + 2 * spread, alpha=0.25, label="± 2 standard deviations")
    left.plot(grid, predictions.T, color="C0", linewidth=0.4, alpha=0.4)
    left.plot(grid, mean, color="C0", label=f"mean of {MEMBERS} members")
    left.plot(grid, truth(grid), "--", color="C1", label="truth")
    left.plot(*samples, ".", color="black", markersize=3, label="samples")
    left.set(xlabel="x", ylabel="y")
    left.legend(fontsize="small")
    right.semilogy(member_losses, color="C0", linewidth=0.5, alpha=0.5)
    right.set(xlabel="step", ylabel="each member's loss")
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for 600 steps, not 3000")
    parser.add_argument("--plot", default="ensemble.png", metavar="FILE", help="where to save the figure")
    args = parser.parse_args()
    steps = 600 if args.quick else 3000

    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(low, high, (32, 1)) for low, high in SAMPLED])
    y = truth(x) + rng.normal(0, 0.05, x.shape)

    # Every array of the params has the members on axis 0. `each` gives every member its own loss.
    ensemble = lux.Ensemble(lux.MLP((1, 24, 24, 1), lux.tanh), MEMBERS)
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, steps))
    run = lux.TrainState.create(ensemble, *lux.setup(0, ensemble), optimizer)
    run, history = lux.fit(run, ensemble.each(lux.MSELoss()), (x, y), steps=steps)

    # The output has the members on axis 0 too: (members, points, 1).
    grid = np.linspace(-3, 3, 301)
    predictions = np.asarray(lux.predict(ensemble, grid[:, None], run.params, run.state))[..., 0]
    draw(args.plot, (x, y), grid, predictions, history.aux["member_loss"])
    print(f"saved {args.plot}")

    spread = predictions.std(axis=0, ddof=1)
    is_sampled = np.any([(low <= grid) & (grid <= high) for low, high in SAMPLED], axis=0)
    error = (predictions.mean(axis=0) - truth(grid))[is_sampled]
    print(f"RMS error of the mean near the samples: {np.sqrt(np.mean(error**2)):.3f}")
    ratio = spread[~is_sampled].mean() / spread[is_sampled].mean()
    print(f"spread away from the samples, divided by the spread near them: {ratio:.1f}")


if __name__ == "__main__":
    main()
