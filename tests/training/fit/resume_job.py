"""A job for test_resume.py to kill: `python -m tests.training.fit.resume_job CHECKPOINT OPTIMIZER [SIGNAL]`."""

import os
import signal
import sys

import numpy as np
import optax

import luxpy as lux
from tests.helpers import normal, start

OPTIMIZERS = {"adam": optax.adam(optax.cosine_decay_schedule(0.05, 400)), "lbfgs": optax.lbfgs()}
MODEL = lux.Chain(lux.Dense(3, 16), lux.BatchNorm(16, lux.tanh), lux.Dropout(0.1), lux.Dense(16, 1))


def train(optimizer, **options):
    x = normal(50, 3)
    y = np.sin(x[:, :1]) + normal(50, 1, seed=1)
    batches = lux.DataLoader((x[:26], y[:26]), 10, shuffle=True, drop_last=optimizer == "lbfgs")
    run = start(MODEL, OPTIMIZERS[optimizer])
    return lux.fit(run, lux.MSELoss(), batches, epochs=100, validation=(x[26:], y[26:]), patience=12, **options)


if __name__ == "__main__":
    path, optimizer, name = sys.argv[1:]

    def kill(run, history):
        if len(history.validation_steps) == 10:
            os.kill(os.getpid(), getattr(signal, name))

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell turns it off for jobs in the background
    train(optimizer, checkpoint=path, checkpoint_every=7, callbacks=[kill])
