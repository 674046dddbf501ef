"""Learn the solution operator of s_t = 0.01 s_xx + 0.01 s² + u(x) from the equation alone, with no labels.

The DeepONet maps a source u to s(x, t), for x and t in [0, 1]. Its form makes s zero at t = 0 and at both ends, so the
loss is only the equation's residual. Solutions are computed for the unseen sources alone, to measure the error.
"""

import argparse
import operator
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import luxpy as lux

MODES, WAVES, WIDTH, BASIS = 12, 8, 64, 64
FUNCTIONS, POINTS = 64, 256  # in each step


def make_branch(u):
    """Return an MLP with a linear path beside it, on the whitened principal components of the training inputs.

    Neighbouring sensors read almost the same value, so the raw inputs are badly conditioned.
    """
    _, lengths, directions = np.linalg.svd(u, full_matrices=False)
    whiten = directions[:MODES].T / lengths[:MODES] * (len(u) / MODES) ** 0.5
    paths = lux.Parallel(operator.add, lux.Dense(MODES, BASIS), lux.MLP((MODES, WIDTH, WIDTH, BASIS), lux.swish))
    return lux.Chain(lambda u: u @ whiten, paths)


@lux.compact(net=lux.MLP((2 + 2 * WAVES, WIDTH, WIDTH, WIDTH, BASIS), lux.swish))
def trunk(m, y):
    x, t = y[..., :1], y[..., 1:]
    angles = jnp.pi / 2 * x * jnp.arange(1, WAVES + 1)
    features = jnp.concatenate([2 * y - 1, jnp.sin(angles), jnp.cos(angles)], axis=-1)
    # This factor is zero at t = 0 and at both ends. It rises steeply, because the solution's boundary layers are thin.
    envelope = t * jnp.tanh(20 * x) * jnp.tanh(20 * (1 - x))
    return envelope * m.net(features)


def residual(model, params, state, batch):
    """Return the mean square of the equation's residual, divided by the mean square of each source."""
    u, y = batch
    (s, s_t, s_xx), state = lux.derivatives(model, (u, y), params, state, [(), (1,), (0, 0)])
    source = jax.vmap(lambda u: jnp.interp(y[:, 0], jnp.linspace(0, 1, len(u)), u))(u)
    squares = (s_t - 0.01 * s_xx - 0.01 * s**2 - source) ** 2
    return jnp.mean(squares / jnp.mean(u**2, axis=1, keepdims=True)), state, {}


def train(model, objective, data, steps):
    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 20, steps + 1)
    run = lux.TrainState.create(model, *lux.setup(0, model), optax.contrib.muon(rate))
    return lux.fit(run, objective, data, steps=steps)


def collocation(u, dim):
    """Return a data function for `fit`. Each step gets some of the functions `u`, and new collocation points."""
    u = jnp.asarray(u)

    def batch(key, step):
        first, second = jax.random.split(key)
        return jax.random.choice(first, u, (FUNCTIONS,)), jax.random.uniform(second, (POINTS, dim))

    return batch


def draw(u, s, prediction, history, path):
    figure, (first, *panels, last) = plt.subplots(1, 5, figsize=(18, 3.4), layout="constrained")
    first.plot(np.linspace(0, 1, len(u)), u)
    first.set(xlabel="x", title="unseen source u, of median error")
    fields = {"solver": s, "DeepONet": prediction, "difference": prediction - s}
    for ax, (title, field) in zip(panels, fields.items(), strict=True):
        top = np.abs(field if title == "difference" else s).max()
        grid = field.reshape(100, 100).T
        figure.colorbar(ax.imshow(grid, "RdBu_r", vmin=-top, vmax=top, origin="lower", extent=(0, 1, 0, 1)))
        ax.set(xlabel="x", ylabel="t", title=title)
    history.plot(path, axes=[last])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--quick", action="store_const", const=300, dest="steps", help="train for 300 steps")
    parser.add_argument("--plot", default="physics_informed_deeponet.png", metavar="FILE", help="where to save it")
    args = parser.parse_args()

    sources = lux.datasets.gaussian_random_field(5000, seed=0)
    model = lux.DeepONet(make_branch(sources), trunk)
    began = time.perf_counter()
    run, history = train(model, residual, collocation(sources, 2), args.steps)
    print(f"trained on {len(sources)} sources for {args.steps} steps in {time.perf_counter() - began:.1f} s")

    u, y, s = lux.datasets.diffusion_reaction(200, seed=1)
    prediction = np.asarray(lux.predict(model, (u, y), run.params, run.state))
    errors = np.linalg.norm(prediction - s, axis=1) / np.linalg.norm(s, axis=1)
    median = np.argsort(errors)[len(errors) // 2]
    draw(u[median], s[median], prediction[median], history, args.plot)
    print(f"saved {args.plot}")
    print(f"relative L2 error: {errors.mean():.2e}")


if __name__ == "__main__":
    main()
