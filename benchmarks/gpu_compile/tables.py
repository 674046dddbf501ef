"""The tables of `make gpu-compile`. Each function prints one, and yields a sentence for each target that is missed."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from contenders import with_jax, with_luxpy
from workloads import GPU_WORKLOADS, WORKLOADS, DeepONet

import luxpy as lux
from gpu_compile.deviceless import compile_for_h100, count
from gpu_compile.families import FAMILIES
from gpu_compile.watching import bytes_of_history, counts_of_a_step, watching
from luxpy.activations import BY_NAME
from luxpy.diffeq import solve
from luxpy.training.blocks import BLOCK

MOST_WAITS = 1 / 32
MOST_MEMORY = 1.1
MOST_COMPILE_TIME = 2.5

# XLA puts only a chain of operations, each with one reader, into a product's kernel. The other activations read their
# input twice, or combine features, and so cost one kernel. That misses the target of none; two would be a new fault.
ACTIVATIONS_IN_A_CHAIN = {"identity", "relu", "relu6", "sigmoid", "hard_sigmoid", "tanh"}


def heading(title, *columns):
    print(f"\n## {title}\n\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")


def row(*cells):
    print(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)


def body_of(compiled):
    """Return the thunks of one pass of a program's outermost loop."""
    return next(thunk for top in compiled.thunks for thunk in top.walk() if thunk.kind == "While").parts["body"]


def kernels_in(compiled):
    """Return a step's kernels in their order, without the numbers that XLA adds to make their names unique."""
    return [re.sub(r"[_\d]+$", "", thunk.kernel) or thunk.kind for top in body_of(compiled) for thunk in top.walk()]


def hand_written(workload, steps=100):
    step = with_jax.adam_step(functools.partial(with_jax.forward, workload))

    def many_steps(carry, batch):
        return jax.lax.scan(lambda carry, _: step(carry, batch), carry, length=steps)

    with jax.default_matmul_precision("highest"):  # as in luxpy
        compiled = compile_for_h100(many_steps, with_jax.first_carry(workload.weights()), workload.batch(), donate=0)
    return compiled, {name: compiled.counts[name] / steps for name in ("launches", "waits")}


def workloads():
    heading("A step of `fit`, and of hand-written JAX in a scan", "workload", "kernels", "launches", "waits", "peak MB")
    for name, workload in (WORKLOADS | GPU_WORKLOADS).items():
        with watching() as programs:
            with_luxpy.fit(workload)(1)
        longest = max(programs, key=lambda program: program.length)
        ours, (theirs, their_counts) = longest.for_h100, hand_written(workload)
        kernels = count(body_of(ours))["kernels"], count(body_of(theirs))["kernels"]
        peaks = (ours.peak_bytes - bytes_of_history(longest)) / 1e6, theirs.peak_bytes / 1e6
        launches, waits = ((ours.counts[what] / longest.length, their_counts[what]) for what in ("launches", "waits"))
        row(name, *("{:.4g} / {:.4g}".format(*pair) for pair in (kernels, launches, waits, peaks)))

        if waits[0] > MOST_WAITS:
            yield f"{name}: the host waits {waits[0]} times a step."
        if isinstance(workload, DeepONet) and kernels[0] > kernels[1]:
            yield f"{name}: a step has {kernels[0]} kernels, and the scan {kernels[1]}."
        if peaks[0] > MOST_MEMORY * peaks[1]:
            yield f"{name}: a step needs {peaks[0] / peaks[1]:.2f} times the scan's memory."
        if any(kernels_in(program.for_h100) != kernels_in(ours) for program in programs):
            yield f"{name}: a single step and a step within a block have different kernels, and so perhaps other bits."


def loops():
    heading("A step of luxpy's loops", "loop", "kernels", "launches", "waits", "calls from Python")
    model, steps = lux.MLP((2, 64, 64, 1)), 64 * BLOCK
    run = lux.TrainState.create(model, *lux.setup(0, model), optax.adam(1e-3))
    x = np.random.default_rng(0).normal(size=(1024, 2)).astype(np.float32)
    y = x[:, :1]

    def fit(data, optimizer=None):
        start = lux.TrainState.create(model, run.params, run.state, optimizer) if optimizer else run
        return lambda: int(lux.fit(start, lux.MSELoss(), data, steps=steps)[0].step)

    def minimize(optimizer):
        def loss(params):
            return lux.MSELoss()(model(x, params, run.state)[0], y)

        return lambda: lux.minimize(loss, run.params, optimizer, maxiters=steps).iterations

    def draw(key, step):
        points = jax.random.normal(key, (64, 2))
        return points, points[:, :1]

    cases = {
        "`fit`, one batch": fit((x, y)),
        "`fit`, a function": fit(draw),
        "`fit`, a DataLoader": fit(lux.DataLoader((x, y), 64, shuffle=True)),
        "`fit`, a DataLoader whose 16th and last batch is short": fit(lux.DataLoader((x[:1000], y[:1000]), 64)),
        "`fit`, a streamed DataLoader": fit(lux.DataLoader((x, y), 64, stream=True)),
        "`fit`, a list of batches": fit(list(lux.DataLoader((x, y), 64))),
        "`minimize`, Adam": minimize(optax.adam(1e-3)),
    }
    for name, train in cases.items():
        with watching() as programs:
            made = train()
        counts = counts_of_a_step(programs, made)
        row(name, *(float(counts[what]) for what in ("kernels", "launches", "waits", "calls")))
        if counts["waits"] > MOST_WAITS:
            yield f"{name}: the host waits {counts['waits']} times a step."

    heading("Loops whose length is data, each counted as one pass", "loop", "kernels", "launches", "waits")
    for name, train, is_gpu in (
        ("`fit`'s loop for the CPU, for comparison", fit((x, y)), False),
        ("`minimize`, L-BFGS with its line search", minimize(optax.lbfgs()), True),
    ):
        with watching(is_gpu=is_gpu) as programs:
            train()
        counts = programs[-1].for_h100.counts
        row(name, counts["kernels"], counts["launches"], counts["waits"])
        if not counts["waits"]:
            yield f"{name}: no wait was found, so this tool no longer reads XLA's output correctly."

    def final_size(rate):
        return solve(lambda u, rate, t: -rate * u, jnp.ones(3), (0.0, 1.0), rate, solver="tsit5").u[-1].sum()

    for name, f in (("an adaptive `solve`, Tsit5", final_size), ("its gradient", jax.grad(final_size))):
        counts = compile_for_h100(f, 1.0).counts
        row(name, counts["kernels"], counts["launches"], counts["waits"])


def training_step(model, x):
    """Compile `train_step` under a plain `jax.jit`, which knows the platform only when it is lowered."""

    def objective(model, params, state, x):
        y, state = model(x, params, state)
        return sum(jnp.mean(leaf**2) for leaf in jax.tree.leaves(y)), state, {}

    run = lux.TrainState.create(model, *lux.setup(0, model), optax.adam(1e-3))
    return compile_for_h100(lambda run, x: lux.train_step(run, objective, x), run, x, donate=0)


def recurrent():
    heading("A time step, both passes", "cell, batch and length", "kernels", "launches", "compile time, relative")
    for cell, batch, length in (
        (lux.LSTMCell(2, 8), 128, 50),
        (lux.LSTMCell(32, 128), 64, 100),
        (lux.GRUCell(2, 8), 128, 50),
        (lux.GRUCell(32, 128), 64, 100),
        (lux.GRUCell(32, 128), 64, 37),
    ):
        x = jnp.ones((batch, length, cell.in_features))
        ours = training_step(lux.Recurrence(cell), x)
        jax.clear_caches()
        with mock.patch("luxpy.kernels.scanning._STEPS_A_PASS", (1,)):
            ratio = ours.seconds / training_step(lux.Recurrence(cell), x).seconds
        jax.clear_caches()
        name, launches = f"{cell}, {batch} sequences of {length}", ours.counts["launches"] / length
        row(name, ours.counts["kernels"] / length, launches, ratio)
        if launches > 1 or ratio > MOST_COMPILE_TIME:
            yield f"{name}: {launches:.2f} launches a time step, for {ratio:.1f} times the compile time."


def activations():
    heading("Kernels that a bias and its activation add to a product, forward", "activations", "kernels", "target")
    x, weight, bias = jnp.ones((1024, 128)), jnp.ones((128, 128)), jnp.ones(128)
    product = compile_for_h100(functools.partial(jnp.matmul, precision="highest"), x, weight).counts["kernels"]
    added = {}
    for name in BY_NAME:
        dense = functools.partial(lux.kernels.fused_dense_bias_activation, name)
        added[name] = compile_for_h100(dense, x, weight, bias).counts["kernels"] - product
        if added[name] > (0 if name in ACTIVATIONS_IN_A_CHAIN else 1):
            yield f"{name}: it adds {added[name]} kernels to a product."
    for number in sorted(set(added.values())):
        row(", ".join(name for name in added if added[name] == number), number, "MISSED, as known" if number else "met")


def families():
    heading("`train_step` for each family of layers", "family", "kernels", "launches", "waits", "peak MB")
    for name, (model, x) in FAMILIES.items():
        compiled = training_step(model, x)
        counts = compiled.counts
        row(name, counts["kernels"], counts["launches"], counts["waits"], compiled.peak_bytes / 1e6)
        if counts["waits"]:
            yield f"{name}: the host waits {counts['waits']} times a step."


TABLES = {table.__name__: table for table in (workloads, loops, recurrent, activations, families)}
