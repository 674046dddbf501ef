"""A run that is saved and resumed in another process ends with the same bits as one that never stopped."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

import luxpy as lux
from gpu_run.comparing import cpu, demand_on, gpu
from gpu_run.part import check, demand, table
from gpu_run.workers import new_process

DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
STEPS, STOP = 100, 45

# Without the flag, the gradients of the embedding and the pooling add their terms in no fixed order on a GPU.
MODEL = lux.Chain(
    lux.Embedding(10, 16),
    lux.Conv(16, 16, (3,), padding="same"),
    lux.BatchNorm(16, lux.tanh),
    lux.MaxPool((3,), stride=2),
    lux.Dropout(0.1),
    lux.Recurrence(lux.GRUCell(16, 16)),
    lux.Dense(16, 1),
)


class Stop(Exception):
    """Ends a run before its last step."""


def train(checkpoint=None, stop=None):
    """Train up to `stop`, or to the end. Return the steps at which the callback ran, and the bytes of the result."""
    tokens = np.random.default_rng(0).integers(10, size=(256, 17))
    batches = lux.DataLoader((tokens, (tokens[:, -3:-2] / 10).astype(np.float32)), 64, shuffle=True)
    with jax.default_device(cpu()):
        run = lux.TrainState.create(MODEL, *lux.setup(0, MODEL), optax.adam(1e-2))
    seen = []

    def watch(run, history):
        seen.append(int(run.step))
        if seen[-1] == stop:
            raise Stop

    options = {} if checkpoint is None else {"checkpoint": checkpoint, "resume": True}
    run = jax.device_put(run, gpu())
    try:
        run, history = lux.fit(run, lux.MSELoss(), batches, steps=STEPS, evaluate_every=15, callbacks=watch, **options)
    except Stop:
        return seen, None
    demand_on(gpu(), run.params)
    return seen, [as_bytes(leaf) for leaf in jax.tree.leaves((run, history.loss))]


def as_bytes(leaf):
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()


def compare():
    print(f"Three processes run with `{DETERMINISTIC}`. One makes {STEPS} steps. One stops at step {STOP}, and the")
    print("third resumes from its checkpoint. The params, state, optimizer's state and losses must have equal bits.")
    table("check", "arrays that differ", "result")
    with (
        check("save and resume") as cells,
        tempfile.TemporaryDirectory() as folder,
        new_process(DETERMINISTIC) as whole,
        new_process(DETERMINISTIC) as first_half,
        new_process(DETERMINISTIC) as second_half,
    ):
        checkpoint = Path(folder, "run.safetensors")
        unbroken = whole.submit(train)
        first_half.submit(train, checkpoint, STOP).result()
        seen, got = second_half.submit(train, checkpoint).result()
        differing = sum(a != b for a, b in zip(got, unbroken.result()[1], strict=True))
        cells.append(f"{differing} of {len(got)}")
        demand(seen[0] >= STOP, "the third process started again from the beginning")
        demand(differing == 0, "the bits differ")
