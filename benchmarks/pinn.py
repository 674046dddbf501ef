"""Solve Burgers' equation and the Allen-Cahn equation with `least_squares`, and measure the relative L2 error.

The networks see only the equations and their initial and boundary values. The reference solutions come from other
methods, and are used for the final error alone. Their own convergence is printed first. docs/accuracy.md has the results.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

import luxpy as lux
from luxpy.training.least_squares import least_squares, STATS
import os

E = lambda n, d: type(d)(os.environ.get(n, d))

jax.config.update("jax_enable_x64", True)

VISCOSITY = 0.01 / np.pi
DIFFUSION = 1e-4
X, T = np.linspace(-1, 1, 513), np.linspace(0, 1, 101)  # the grid of the error


def burgers_reference(resolution):
    """Return u on the grid by the Cole-Hopf formula, a mean of u(x - y, 0) that the trapezoid rule gives."""
    rows = [-np.sin(np.pi * X)]
    z = np.linspace(-13, 13, resolution)
    for t in T[1:]:
        source = np.pi * (X[:, None] - np.sqrt(4 * VISCOSITY * t) * z)
        weights = softmax(-(z**2) - np.cos(source) / (2 * np.pi * VISCOSITY), axis=1)
        rows.append(-(np.sin(source) * weights).sum(axis=1))
    return np.stack(rows)


def allen_cahn_reference(resolution):
    """Return u on the grid by Strang splitting. Both parts are exact: diffusion of Fourier modes, and the reaction."""
    x = np.linspace(-1, 1, resolution, endpoint=False)
    steps = resolution // 1024  # between two times of the grid
    dt = T[1] / steps
    decay = np.exp(-DIFFUSION * dt * (np.pi * np.arange(resolution // 2 + 1)) ** 2)

    def react(u):  # for half a step
        return u / np.sqrt(u**2 + (1 - u**2) * np.exp(-5 * dt))

    u, rows = x**2 * np.cos(np.pi * x), []
    for _ in T:
        rows.append(np.append(u[:: resolution // 512], u[0]))
        for _ in range(steps):
            u = react(np.fft.irfft(decay * np.fft.rfft(react(u))))
    return np.stack(rows)


def burgers(width, depth):
    @lux.compact(net=lux.MLP((2, *[width] * depth, 1), lux.tanh))
    def model(m, y):
        x, t = y.T
        free = m.net(jnp.stack([x, 2 * t - 1], axis=-1))[:, 0]
        return -jnp.sin(jnp.pi * x) + t * (1 - x**2) * free  # the initial and boundary values hold exactly

    def equation(u, u_t, u_x, u_xx):
        return u_t + u * u_x - VISCOSITY * u_xx

    return model, equation


def allen_cahn(width, depth):
    @lux.compact(net=lux.MLP((3, *[width] * depth, 1), lux.tanh))
    def model(m, y):
        x, t = y.T
        free = m.net(jnp.stack([jnp.cos(jnp.pi * x), jnp.sin(jnp.pi * x), 2 * t - 1], axis=-1))[:, 0]
        # The periodic u(x, 0) has a kink at x = ±1, where its slope jumps by 4. Diffusion rounds it off at once, which
        # no smooth network can follow. So the start is rounded here as diffusion alone would round it.
        s = (1 - jnp.abs(x)) / jnp.sqrt(4 * DIFFUSION * t + 1e-300)
        rounding = jnp.sqrt(4 * DIFFUSION * t) * (jnp.exp(-(s**2)) / jnp.sqrt(jnp.pi) - s * jax.lax.erfc(s))
        return x**2 * jnp.cos(jnp.pi * x) + 2 * rounding + t * free

    def equation(u, u_t, u_x, u_xx):
        return u_t - DIFFUSION * u_xx - 5 * u + 5 * u**3

    return model, equation


def solve(model, equation, points, iterations, seed, reference):
    params, state = lux.setup(seed, model, dtype=jnp.float64)

    def residual(params, y):
        return equation(*lux.derivatives(model, y, params, state, [(), (1,), (0,), (0, 0)])[0])

    @jax.jit
    def draw(key, params):
        """Draw points, more of them where the residual is large."""
        first, second = jax.random.split(key)
        candidates = jax.random.uniform(first, (E("CAND", 10) * points, 2), minval=jnp.array([-1, 0]))
        size = jnp.abs(residual(params, candidates)) ** E("POW", 1.0)
        return jax.random.choice(second, candidates, (points,), replace=False, p=size / size.mean() + E("BASE", 1.0))

    grid = np.stack(np.meshgrid(X, T), axis=-1).reshape(-1, 2)

    def error(params):
        return relative_error(lux.predict(model, grid, params, state).reshape(reference.shape), reference)

    n = [0]
    t0 = time.process_time()
    w0 = time.time()

    def cb(p, l):
        n[0] += 1
        if n[0] % E("EVERY", 25) == 0:
            print(
                n[0],
                f"{l:.2e} err {error(p):.2e} cpu {time.process_time() - t0:.0f} wall {time.time() - w0:.0f}",
                STATS,
                flush=True,
            )

    result = least_squares([(residual, draw)], params, maxiters=iterations, seed=seed, callback=cb)
    print(result)


def relative_error(found, reference):
    return np.linalg.norm(found - reference) / np.linalg.norm(reference)


if __name__ == "__main__":
    name = E("P", "burgers")
    f = f"/tmp/{name}.npy"
    if not os.path.exists(f):
        g, rs = {
            "burgers": (burgers_reference, [256, 512, 1024]),
            "allen_cahn": (allen_cahn_reference, [2**14, 2**15, 2**16]),
        }[name]
        a = [g(r) for r in rs]
        print([relative_error(x, a[-1]) for x in a])
        np.save(f, a[-1])
    solve(*globals()[name](E("W", 16), E("D", 3)), E("N", 2000), E("IT", 100), E("SEED", 0), np.load(f))
