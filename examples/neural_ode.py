"""Learn the vector field of a damped pendulum from short trajectories, each observed at its own irregular times.

The model then predicts a new trajectory, which is five times as long as those in the training data.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import luxpy as lux
from luxpy.diffeq import NeuralODE


def pendulum(u):
    angle, velocity = u[..., 0], u[..., 1]
    return jnp.stack([velocity, -jnp.sin(angle) - 0.2 * velocity], axis=-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for 300 steps, not 1500")
    parser.add_argument("--plot", default="neural_ode.png", metavar="FILE")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    u0 = rng.uniform(-2, 2, (64, 2))
    times = np.sort(rng.uniform(0, 3, (64, 8)))
    trajectories = lux.predict(NeuralODE(pendulum, (0, 3)), (u0, times), {}, {})  # a function has no params or state
    data = trajectories + 0.02 * rng.normal(size=trajectories.shape)

    field = lux.MLP((2, 32, 2), lux.tanh)
    model = NeuralODE(field, (0, 3), rtol=1e-4, atol=1e-4)
    steps = 300 if args.quick else 1500
    run = lux.TrainState.create(model, *lux.setup(0, model), optax.adam(optax.cosine_decay_schedule(3e-2, steps)))
    run, history = lux.fit(run, lux.MSELoss(), ((u0, times), data), steps=steps)

    # A NeuralODE has only the params of its vector field, so the trained params work for any time span.
    start, long = np.array([2.0, 0.0]), np.linspace(0, 15, 151)
    truth = lux.predict(NeuralODE(pendulum, (0, 15), saveat=long), start, {}, {})
    learned = lux.predict(NeuralODE(field, (0, 15), saveat=long), start, run.params, run.state)
    print(f"training loss {history.loss[-1]:.1e} (the noise alone gives {0.02**2:.1e})")
    print(f"RMS error on the new trajectory: {np.sqrt(np.mean((learned - truth) ** 2)):.3f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    grid = np.stack(np.meshgrid(*[np.linspace(-3, 3, 31)] * 2), axis=-1)
    rates = jax.device_get(lux.predict(field, grid, run.params, run.state))
    left.streamplot(grid[..., 0], grid[..., 1], rates[..., 0], rates[..., 1], color="0.75", linewidth=0.7)
    left.plot(*data.reshape(-1, 2).T, ".", color="C2", markersize=3)
    left.set(xlabel="angle", ylabel="velocity", xlim=(-3, 3), ylim=(-3, 3), title="The data and the learned field")
    right.plot(long, learned, label=["angle", "velocity"])
    right.plot(long, truth, "k:", label=["truth", None])
    right.set(xlabel="t", title="A new trajectory")
    right.legend()
    figure.savefig(args.plot)


if __name__ == "__main__":
    main()
