"""Measuring time and memory."""

import functools
import pathlib
import re
import resource
import statistics
import sys
import time

import numpy as np


def race(*functions, calls=1, rounds=15):
    """Return the median seconds a call of each function, taking turns, after one round that compiles."""
    import jax  # not at the top, since PyTorch's process measures its memory here too

    times = [[] for _ in functions]
    for _ in range(1 + rounds):
        for f, series in zip(functions, times, strict=True):
            began = time.perf_counter()
            for _ in range(calls):
                result = f()
            jax.block_until_ready(result)
            series.append((time.perf_counter() - began) / calls)
    return [statistics.median(series[1:]) for series in times]


def race_steps(*trainers, steps, rounds=15):
    """Return the seconds a step of each `train(steps)`, as the difference between two lengths of run."""
    short = max(2, steps // 3)
    runs = [functools.partial(train, length) for train in trainers for length in (short, short + steps)]
    seconds = race(*runs, rounds=rounds)
    return [(long - short) / steps for short, long in zip(seconds[::2], seconds[1::2], strict=True)]


def seconds_for(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def step_and_call(train, steps):
    """Return the seconds a step, from two runs that differ by `steps`, and the fixed seconds of a repeated call."""
    short = max(2, steps // 3)
    step = (seconds_for(train, short + steps) - seconds_for(train, short)) / steps
    return step, seconds_for(train, 1) - step


def steps_that_take(seconds, train, guess):
    """Return how many steps take about so long. A short trial is noisy, so the most is 8 times `guess`."""
    trial = max(2, guess // 3)
    train(trial)  # a scan compiles once for each length
    step = (seconds_for(train, trial) - seconds_for(train, 1)) / (trial - 1)
    return max(2, round(seconds / max(step, seconds / (8 * guess))))


def peak_flops():
    """Return the operations a second of a large float32 matrix product: the best of a few, in JAX and in NumPy."""
    import jax

    def rate(product, matrix):
        return 2 * len(matrix) ** 3 / min(seconds_for(product, matrix) for _ in range(4))

    rng, size = np.random.default_rng(0), 2048 if jax.default_backend() == "cpu" else 8192
    in_jax = rate(lambda a: (a @ a).block_until_ready(), jax.device_put(rng.random((size, size), np.float32)))
    other = rng.random((2048, 2048), np.float32)
    return max(in_jax, rate(lambda a: a @ other, other.copy()))


def host_peak_megabytes():
    """Return this process's peak memory. On Linux, `getrusage` would count that of its parent too."""
    if sys.platform == "linux":
        return int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
