"""`fit`, `minimize` and `solve` on the GPU against the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import luxpy as lux
from gpu_run.comparing import TOLERANCE, compare_on_both, cpu, demand_on, gpu, normal
from gpu_run.part import check, demand, require, table

MODEL = lux.MLP((8, 32, 1), lux.tanh)
X = normal(128, 8)
Y = np.sin(X[:, :1])
STEPS = 75


def drawn(key, step):
    x = jax.random.normal(key, (32, 8))
    return x, jnp.sin(x[:, :1])


def fit(data, options, run):
    run, history = lux.fit(run, lux.MSELoss(), data, steps=STEPS, progress=False, **options)
    return run.params, (np.asarray(history.loss), np.asarray(history.validation.get("loss", [])))


def minimize(optimizer, iterations, params, state):
    def loss(params):
        return jnp.mean((MODEL(X, params, state)[0] - Y) ** 2)

    result = lux.minimize(loss, params, optimizer, maxiters=iterations)
    return result.params, np.asarray(result.loss)


def step_of_divergence(run, step):
    """Train on data that turns NaN at `step`, and return the run that the error holds."""

    def spoiled(key, now):
        return X[:32], jnp.where(now == step, jnp.nan, Y[:32])

    try:
        lux.fit(run, lux.MSELoss(), spoiled, steps=STEPS, progress=False)
    except lux.DivergenceError as error:
        return error.run
    raise AssertionError("the training went on through a NaN")


def compare():
    print(f"Each figure is |GPU - CPU| / |CPU| at the end of the training, and must be at most {TOLERANCE:g}.")
    print("L-BFGS magnifies rounding errors, so its limit is 1e-3.")
    with jax.default_device(cpu()):
        trees = lux.setup(0, MODEL)
        run = lux.TrainState.create(MODEL, *trees, optax.adam(1e-3))
    batches = [(X[first : first + 32], Y[first : first + 32]) for first in range(0, 128, 32)]
    kinds = {
        "one batch": (batches[0], {}),
        "a DataLoader": (lux.DataLoader((X, Y), 32, shuffle=True), {}),
        "a list, with validation": (batches[:3], {"validation": batches[3], "evaluate_every": 40}),
        "a function": (drawn, {}),
    }
    table("training", "params", "losses", "result")
    for name, (data, options) in kinds.items():
        with check(f"`fit` on {name}") as cells:
            compare_on_both(cells, functools.partial(fit, data, options), (run,))
    with check("`minimize` with Adam") as cells:
        compare_on_both(cells, functools.partial(minimize, optax.adam(1e-3), STEPS), trees)
    with check("`minimize` with L-BFGS") as cells:
        compare_on_both(cells, functools.partial(minimize, optax.lbfgs(), 5), trees, 1e-3)
    with check("`fit` finds the step of a divergence") as cells:
        cells += ["", ""]
        last_good = step_of_divergence(jax.device_put(run, gpu()), 41)
        demand(int(last_good.step) == 41, f"it kept {int(last_good.step)} steps, not 41")
        demand_on(gpu(), last_good.params)


def lotka_volterra(u, p, t):
    prey, predators = u
    return jnp.stack([p[0] * prey - p[1] * prey * predators, p[2] * prey * predators - p[3] * predators])


def compare_solves():
    require("diffrax")

    @functools.partial(jax.jit, static_argnums=0)
    def solution_and_gradient(solver, u0, p):
        def total(p):
            u = lux.diffeq.solve(lotka_volterra, u0, (0, 3), p, solver=solver, saveat=0.5).u
            return jnp.sum(u**2), u

        gradient, u = jax.grad(total, has_aux=True)(p)
        return u, gradient

    print("The Lotka-Volterra equations in float32. Each figure is |GPU - CPU| / |CPU|.")
    print("The devices may choose different steps, so the limit is 1e-3.")
    table("solver", "solution", "gradient", "result")
    arguments = np.ones(2, np.float32), np.array([1.5, 1, 1, 3], np.float32)
    for solver in ("tsit5", "auto"):
        with check(solver) as cells:
            compare_on_both(cells, functools.partial(solution_and_gradient, solver), arguments, 1e-3)
