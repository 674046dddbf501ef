"""Learn the density of two moons with RealNVP (Dinh et al., 2017), and draw new samples from it.

Each coupling layer keeps one coordinate and transforms the other. Successive layers swap the two roles. Training
maximizes the log density of the data.
"""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import luxpy as lux
from luxpy.bijectors import AffineCoupling, Compose, Flow

NOISE = 0.08


def arcs(angle):
    """Return the points at these angles on the upper moon's arc, and their mirror images on the lower one's."""
    upper = np.stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25], axis=-1)
    return np.concatenate([upper, -upper])


def two_moons(rng, count):
    points = arcs(rng.uniform(0, np.pi, count // 2))
    return (points + rng.normal(0, NOISE, points.shape)).astype(np.float32)


def true_log_density(x):
    """Return what a perfect model would give: the noise's density, averaged along the arcs."""
    centres = arcs((np.arange(200) + 0.5) * np.pi / 200)
    squares = np.square(x[:, None] - centres).sum(-1)
    return np.log(np.exp(-squares / (2 * NOISE**2)).mean(-1) / (2 * np.pi * NOISE**2))


def make_flow(couplings, width):
    # The conditioner's last layer starts at zero, so each coupling starts as the identity map.
    zeros = jax.nn.initializers.zeros
    conditioner = lux.Chain(
        lux.Dense(1, width, lux.tanh),
        lux.Dense(width, width, lux.tanh),
        lux.Dense(width, 2, init_weight=zeros, init_bias=zeros),
    )
    masks = [[index % 2 == 0, index % 2 == 1] for index in range(couplings)]
    return Flow(Compose(*(AffineCoupling(mask, conditioner) for mask in masks)), features=2)


def negative_log_likelihood(flow, params, state, x):
    log_density, state = flow(x, params, state)
    return -log_density.mean(), state, {}


def plot(run, data, path):
    grid = np.stack(np.meshgrid(np.linspace(-2, 2, 200), np.linspace(-1.4, 1.4, 140)), axis=-1)
    density = np.exp(lux.predict(run.model, grid, run.params, run.state))
    samples, _ = jax.jit(run.model.sample, static_argnums=1)(jax.random.key(1), len(data), run.params, run.state)
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.2), sharey=True, layout="constrained")
    axes[0].scatter(*data.T, s=2)
    figure.colorbar(axes[1].pcolormesh(grid[..., 0], grid[..., 1], density), ax=axes[1])
    axes[2].scatter(*samples.T, s=2, color="C1")
    for panel, title in zip(axes, ["Held-out data", "Learned density", "Samples from the flow"], strict=True):
        panel.set(title=title, xlim=(-2, 2), ylim=(-1.4, 1.4), aspect="equal")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train a small flow for a few steps")
    parser.add_argument("--plot", default="realnvp.png", metavar="FILE", help="where to save the figure")
    args = parser.parse_args()
    couplings, width, steps = (2, 16, 200) if args.quick else (8, 32, 4000)

    rng = np.random.default_rng(0)
    train, test = two_moons(rng, 16_384), two_moons(rng, 2000)
    flow = make_flow(couplings, width)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(3e-3, steps)))
    run = lux.TrainState.create(flow, *lux.setup(0, flow), optimizer)
    run, _ = lux.fit(run, negative_log_likelihood, lux.DataLoader(train, 256, shuffle=True), steps=steps)

    learned = lux.predict(flow, test, run.params, run.state).mean()
    plot(run, test, args.plot)
    print(f"saved {args.plot}")
    print(f"the true density gives {true_log_density(test).mean():.3f} nats per point")
    print(f"held-out log density: {learned:.3f}")


if __name__ == "__main__":
    main()
