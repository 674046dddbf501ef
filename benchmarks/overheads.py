"""Measure what luxpy adds to plain JAX, what its fused kernels give, and how its costs grow with a problem's size."""

import argparse
import functools
import statistics
import subprocess
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from contenders import with_jax, with_luxpy
from measuring import host_peak_megabytes, race, race_steps
from workloads import WORKLOADS

import luxpy as lux
import luxpy.training.compiling
from luxpy.diffeq import NeuralODE


def in_new_process(code):
    return [float(word) for word in subprocess.check_output([sys.executable, "-c", code], cwd=sys.path[0]).split()]


def calls():
    workload = WORKLOADS["small-deeponet"]
    run, _, (x, _) = with_luxpy.build(workload)
    plain, weights = jax.jit(functools.partial(with_jax.forward, workload)), jax.device_put(workload.weights())
    model, params, state = run.model, run.params, run.state
    jitted = jax.jit(lambda *arguments: model(*arguments))
    forms = lambda: lux.apply(model, x, params, state), lambda: jitted(x, params, state), lambda: plain(weights, x)
    ours, same, by_hand = race(*forms, calls=500, rounds=101)
    print(
        f"apply: {1e6 * ours:.1f} µs, {ours / same:.2f} times jax.jit of the model, and {ours / by_hand:.2f} times a "
        "hand-written pass on lists of weights, with no state"
    )
    loops = [with_luxpy.train_step(workload), with_luxpy.train_step(workload, lux.ParamVector), with_jax.loop(workload)]
    step = with_jax.adam_step(lambda params, x: model(x, params, state)[0])
    loops.append(with_jax.python_loop(jax.jit(step, donate_argnums=0), with_jax.first_carry(params), workload))
    ours, flat, by_hand, same = race_steps(*loops, steps=200, rounds=101)
    print(
        f"train_step: {1e6 * ours:.0f} µs, {ours / same:.2f} times a hand-written step on the same params, and "
        f"{ours / by_hand:.2f} times one on lists of weights; with a ParamVector, {1e6 * flat:.0f} µs"
    )
    code = "import time, jax, optax; t = time.perf_counter(); import luxpy; print(time.perf_counter() - t)"
    print(f"import luxpy: {statistics.median(in_new_process(code)[0] for _ in range(5)):.3f} s after jax and optax")


def kernels():
    def stack(dense, layers, x):
        return functools.reduce(lambda x, layer: dense(x, *layer), layers, x).sum()

    def kept_megabytes(f):
        _, pullback = jax.vjp(f, layers, x)
        return sum({leaf.unsafe_buffer_pointer(): leaf.nbytes for leaf in jax.tree.leaves(pullback)}.values()) / 1e6

    layers, x = jax.device_put(WORKLOADS["large-deeponet"].weights()["trunk"]), jnp.ones((4096, 2))
    for name in ("relu", "sigmoid", "tanh", "softplus"):
        fused = functools.partial(stack, functools.partial(lux.kernels.fused_dense_bias_activation, name))
        plain = functools.partial(stack, lambda x, weight, bias, name=name: getattr(jax.nn, name)(x @ weight + bias))
        gradients = [functools.partial(jax.jit(jax.grad(f)), layers, x) for f in (fused, plain)]
        ours, theirs = race(*gradients, calls=5)
        print(
            f"fused {name}: the compiled gradient takes {ours / theirs:.2f} times the plain formula's time; "
            f"an eager vjp keeps {kept_megabytes(fused):.1f} MB against {kept_megabytes(plain):.1f}"
        )


def options():
    def untuned(train, steps):
        with mock.patch("luxpy.data.placement.Placement.is_one_cpu", return_value=False):
            return train(steps)

    for name, workload in WORKLOADS.items():
        train = with_luxpy.fit(workload)
        tuned, plain = race_steps(train, functools.partial(untuned, train), steps=workload.steps)
        print(f"{name}: with XLA's default options, fit takes {plain / tuned:.2f} times as long")


def alternating():
    def loop(run, batches):
        for batch in batches:
            run = lux.train_step(run, lux.MSELoss(), batch)[0]
        return run

    def fit(run, batches):
        return lux.fit(run, lux.MSELoss(), batches, epochs=1)[0]

    for model, optimizer, sizes in (
        (lux.Dense(2, 1), optax.sgd(1e-3), (7, 8)),
        (lux.MLP((2, 64, 64, 1)), optax.adam(1e-3), range(20, 40)),
    ):
        run = lux.TrainState.create(model, *lux.setup(0, model), optimizer)
        batches = [(np.ones((size, 2), np.float32), np.ones((size, 1), np.float32)) for size in sizes] * 3000
        trainers = [lambda steps, f=f, run=run, batches=batches: f(run, batches[:steps]) for f in (fit, loop)]
        ours, plain = race_steps(*trainers, steps=3000, rounds=7)
        print(
            f"{len(sizes)} shapes of batch in turn, {lux.parameter_count(model)} params: a step of fit takes "
            f"{1e6 * ours:.0f} µs, {ours / plain:.2f} times that of a loop of train_step"
        )


def slow_loaders():
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # a call then blocks, as one with a loop does on a GPU
    run, objective, batch = with_luxpy.build(WORKLOADS["large-deeponet"]._replace(functions=64))
    batch = jax.device_get(batch)

    def from_memory(steps):
        return lux.fit(run, objective, batch, steps=steps)[0]

    def from_loader(steps):
        return lux.fit(run, objective, loader(steps), steps=steps)[0]

    def only_reading(steps):
        return sum(1 for _ in loader(steps))

    def loader(steps):
        for _ in range(steps):
            time.sleep(delay)  # as for a disk or a database
            yield batch

    (delay,) = race_steps(from_memory, steps=300, rounds=3)
    print(*race_steps(from_memory, only_reading, from_loader, steps=300, rounds=7))


def overlap():
    step, read, both = in_new_process("import overheads; overheads.slow_loaders()")
    print(
        f"with synchronous dispatch, a step of {1e3 * step:.1f} ms and a read of {1e3 * read:.1f} ms take "
        f"{1e3 * both:.1f} ms in fit, which is {both / (step + read):.2f} of their sum"
    )


def retracing():
    """Time what a user's callback adds to each evaluation of `fit`, and to each iteration of `minimize`."""

    def added(train):
        def lengths(callback):
            return [functools.partial(train, count, callback) for count in (5, 25)]

        short, long, short_without, long_without = race(*lengths(lambda *_: None), *lengths(None), rounds=3)
        return f"{1e3 * ((long - short) - (long_without - short_without)) / 20:.1f} ms"

    def with_fit(model, objective, batch):
        run = lux.TrainState.create(model, *lux.setup(0, model), optax.adam(1e-3))
        options = {"evaluate": lambda run: {}, "evaluate_every": 1}
        return added(
            lambda steps, callback: lux.fit(run, objective, batch, steps=steps, callbacks=callback, **options)[0]
        )

    def misfit(model, params, state, batch):
        y, state = model(batch[0], params, state)
        return jnp.mean((y - batch[1]) ** 2), state, {}

    def poisson(model, params, state, batch):
        curvature = jax.vmap(jax.hessian(lambda point: model(point, params, state)[0][0]))(batch[0])
        return jnp.mean((jnp.trace(curvature, axis1=1, axis2=2) - 1) ** 2), state, {}

    mlp, batch = lux.MLP((2, 32, 32, 32, 2), lux.tanh), (jnp.ones((64, 2)), jnp.zeros((64, 2)))
    print(f"a built-in model and loss: {with_fit(mlp, lux.MSELoss(), batch)}")
    loader = lux.DataLoader((np.ones((6_250_000, 2), np.float32),) * 2, 64)
    print(f"the same, with 100 MB of NumPy arrays in a DataLoader: {with_fit(mlp, lux.MSELoss(), loader)}")
    for name, model, objective in [
        ("MLP", mlp, misfit),
        ("PINN", mlp, poisson),
        ("ODE", NeuralODE(mlp, (0, 1)), misfit),
    ]:
        plain, jitted = (with_fit(model, f, batch) for f in (objective, jax.jit(objective)))
        params, state = lux.setup(0, model)

        def loss(params, objective=objective, model=model, state=state):
            return objective(model, params, state, batch)[0]

        search = functools.partial(lux.minimize, loss, params, optax.adam(1e-3))
        in_minimize = added(lambda count, callback, search=search: search(maxiters=count, callback=callback).params)
        print(f"{name} with an objective: {plain}, or {jitted} with jax.jit around it; in minimize {in_minimize}")


def predicting():
    """Time a call of `predict`, which traces a user's code each time, against `apply`, which keeps its trace."""
    mlp, x = lux.MLP((2, 32, 32, 32, 2), lux.tanh), jnp.ones((64, 2))
    for name, model in [
        ("a built-in MLP", mlp),
        ("the MLP followed by a function", lux.Chain(mlp, lambda y: 2 * y)),
        ("a NeuralODE with a function as `known`", NeuralODE(mlp, (0, 1), known=lambda u, t: -u)),
    ]:
        trees = lux.setup(0, model)
        predicted, applied = race(
            *(functools.partial(f, model, x, *trees) for f in (lux.predict, lux.apply)), rounds=25
        )
        print(f"{name}: predict {1e3 * predicted:.2f} ms, apply {1e3 * applied:.2f} ms")


def growth():
    def measure(workload, samples=None):
        run, objective, data = with_luxpy.build(workload)
        batch = data
        if samples:
            (u, y), s = workload._replace(functions=samples).batch()
            data = lux.DataLoader(((u, lux.Shared(y)), s), workload.functions, shuffle=True)

        def first_step():
            jax.clear_caches()
            luxpy.training.compiling._slot.cache_clear()
            return lux.fit(run, objective, data, steps=1)[0]

        (compiling,) = race(first_step, rounds=3)
        trainers = lambda steps: lux.fit(run, objective, data, steps=steps)[0], with_jax.scan(workload)
        seconds = race_steps(*trainers, steps=workload.steps, rounds=5)
        step = jax.jit(lux.train_step).lower(run, objective, batch).compile()
        return np.array([compiling, step.memory_analysis().temp_size_in_bytes, *seconds])

    lstm, deeponet = WORKLOADS["small-lstm"]._replace(steps=50), WORKLOADS["large-deeponet"]._replace(steps=20)
    small = WORKLOADS["small-deeponet"]._replace(steps=10_000)
    bases = {"LSTM": measure(lstm), "DeepONet": measure(deeponet), "DataLoader": measure(small, 6400)}
    print("| 10 times the | first step | a step's memory | a step's time | a hand-written scan's time |")
    print("|---|--:|--:|--:|--:|")
    for base, what, larger in [
        ("LSTM", "length", measure(lstm._replace(length=10 * lstm.length))),
        ("LSTM", "batch", measure(lstm._replace(sequences=10 * lstm.sequences))),
        ("DeepONet", "points", measure(deeponet._replace(points=10 * deeponet.points))),
        ("DataLoader", "samples", measure(small, 64_000)),
    ]:
        cells = [f"{ratio:.1f}" for ratio in larger / bases[base]]
        cells[-1] *= base != "DataLoader"  # the scan has one batch, however many samples there are
        print(f"| {base}'s {what} | {' | '.join(cells)} |")


def long_fit():
    model = lux.Dense(4, 4)
    run = lux.TrainState.create(model, *lux.setup(0, model), optax.adam(1e-3))
    batches = lux.DataLoader((np.ones((1000, 4)),) * 2, 8, shuffle=True)
    for steps in (20_000, 1_000_000):
        lux.fit(run, lux.MSELoss(), batches, steps=steps)
        print(host_peak_megabytes())


def large_prediction():
    run, _, ((u, _), _) = with_luxpy.build(WORKLOADS["large-deeponet"]._replace(functions=16))
    points = np.ones((1_000_000, 2), np.float32)
    for count, size in ((20_000, 10_000), (len(points), 10_000), (len(points), None)):
        lux.predict(run.model, (u, points[:count]), run.params, run.state, batch_size=size).block_until_ready()
        print(host_peak_megabytes())


def sweep():
    model = lux.Dense(4, 4)

    def objective(model, params, state, batch):
        return weight * jnp.mean((model(data, params, state)[0] - batch) ** 2), state, {}

    for weight in range(1, 501):
        data = jnp.full((50_000, 4), 1 / weight)
        lux.fit(lux.TrainState.create(model, *lux.setup(0, model), optax.adam(1e-3)), objective, 0.0, steps=2)
        if weight in (100, 500):
            print(host_peak_megabytes())


def memory():
    before, after = in_new_process("import overheads; overheads.long_fit()")
    print(f"fit: the host's peak grows by {after - before:.0f} MB over a million steps, whose history is 4 MB")
    before, after = in_new_process("import overheads; overheads.sweep()")
    print(f"fit: the peak is {before:.0f} MB after 100 runs, each with new code and data, and {after:.0f} MB after 500")
    before, after, whole = in_new_process("import overheads; overheads.large_prediction()")
    print(
        f"predict: the host's peak grows by {after - before:.0f} MB for a million points in pieces, whose result is "
        f"64 MB, and by {whole - before:.0f} MB in one piece"
    )


PARTS = {
    part.__name__: part
    for part in (calls, kernels, options, alternating, overlap, retracing, predicting, growth, memory)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}")
    for name in parser.parse_args().parts:
        PARTS[name]()


if __name__ == "__main__":
    main()
