"""Measuring time and memory."""

import functools
import pathlib
import re
import resource
import statistics
import sys
import time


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


def step_and_call(train, steps):
    """Return the seconds a step, from two runs that differ by `steps`, and the fixed seconds of a repeated call."""

    def seconds_for(steps):
        began = time.perf_counter()
        train(steps)
        return time.perf_counter() - began

    short = max(2, steps // 3)
    step = (seconds_for(short + steps) - seconds_for(short)) / steps
    return step, seconds_for(1) - step


def host_peak_megabytes():
    """Return this process's peak memory. On Linux, `getrusage` would count that of its parent too."""
    if sys.platform == "linux":
        return int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
