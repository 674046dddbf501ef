"""Time a training step in luxpy and in its peers, from the same weights and data.

Each contender has a process of its own. They take turns, so that a machine's drift falls on all alike.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np
from measuring import host_peak_megabytes, step_and_call
from workloads import GPU_WORKLOADS, LSTM, WORKLOADS

OURS = {"luxpy fit": "with_luxpy.fit", "luxpy train_step": "with_luxpy.train_step"}
BY_HAND = {"JAX loop": "with_jax.loop", "JAX scan": "with_jax.scan"}
PEERS = {"Flax linen": "with_flax.linen", "Flax NNX": "with_flax.with_nnx", "Equinox": "with_equinox.equinox"}
if importlib.util.find_spec("torch"):
    PEERS["PyTorch"] = "with_torch.eager"
POINTWISE = {"JAX pointwise": "with_jax.pointwise"}

worker = {}


def start(contender, workload):
    """In a fresh process: return the seconds from after the imports to the end of the first step, and two losses."""
    module, name = contender.split(".")
    build = getattr(importlib.import_module(f"contenders.{module}"), name)
    began = time.perf_counter()
    worker["train"] = build(workload)
    losses = [worker["train"](1)]
    seconds = time.perf_counter() - began
    return seconds, [*losses, [worker["train"](1) for _ in range(4)][-1]]


def time_round(steps):
    return step_and_call(worker["train"], steps)


def peak_megabytes():
    """Return the peak on the GPU if one is used, and else that of the process."""
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
        return sys.modules["torch"].cuda.max_memory_allocated() / 1e6
    if "jax" in sys.modules and (device := sys.modules["jax"].devices()[0].memory_stats()):
        return device["peak_bytes_in_use"] / 1e6
    return host_peak_megabytes()


def measure(workload, contenders, rounds):
    """Return for each contender its time to the first step, times a step, peak memory and fixed cost of a call."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in contenders}
        starts = {name: pool.submit(start, contenders[name], workload).result() for name, pool in pools.items()}
        # Some LSTMs train two biases and some their sum, so those agree only before the first update.
        losses = np.array([losses[: 1 if isinstance(workload, LSTM) else 2] for _, losses in starts.values()])
        if not np.allclose(losses, losses[0], rtol=1e-4):
            sys.exit(f"The contenders disagree on the loss: {dict(zip(contenders, losses.tolist(), strict=True))}")
        times = {name: [] for name in contenders}
        for _ in range(1 + rounds):
            for name, pool in pools.items():
                times[name].append(pool.submit(time_round, 4 if name in POINTWISE else workload.steps).result())
                time.sleep(0.02)  # for its threads to stop spinning
        results = {}
        for name, pool in pools.items():
            steps, calls = zip(*times[name][1:], strict=True)
            results[name] = starts[name][0], steps, pool.submit(peak_megabytes).result(), statistics.median(calls)
        return results


def ratios(results, name):
    """Return each round's time over that of luxpy's `fit` in the same round."""
    return np.divide(results[name][1], results["luxpy fit"][1])


def report(title, results):
    print(f"\n| {title} | a step, µs | quartiles | times `fit`'s | a call, ms | first step, s | peak MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (first, times, peak, call) in results.items():
        low, median, high = (1e6 * value for value in statistics.quantiles(times, method="inclusive"))
        ratio = np.median(ratios(results, name))
        step = f"{median:,.0f} | {low:,.0f} to {high:,.0f} | {ratio:.2f}"
        print(f"| {name} | {step} | {1e3 * call:.0f} | {first:.2f} | {peak:.0f} |", flush=True)


def draw(everything, path):
    import matplotlib.pyplot as plt

    rows = -(-len(everything) // 3)
    figure = plt.figure(figsize=(9, 0.4 + 2.3 * rows), layout="constrained")
    for place, (title, results) in enumerate(everything.items(), 1):
        ax = figure.add_subplot(rows, 3, place)
        medians = [np.median(ratios(results, name)) for name in results]
        colors = ["C1" if name in OURS else "silver" for name in results]
        ax.bar_label(ax.barh(list(results), medians, color=colors), fmt=" %.2f", fontsize=9)
        ax.set(title=title, xticks=[], xlim=(0, 1.35 * max(medians)), ylim=(7.6, -0.6))
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("time of a training step, over that of luxpy's fit (shorter is faster)", fontsize=10)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = WORKLOADS | GPU_WORKLOADS
    choices = f"by default all of {', '.join(WORKLOADS)}; for a GPU there are also {', '.join(GPU_WORKLOADS)}"
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=choices)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-peers", action="store_true", help="compare with hand-written JAX alone")
    parser.add_argument("--plot", default="speed.png", metavar="FILE", help="where to save the chart")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(known):
        parser.error(f"there is no workload {unknown.pop()}")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the contenders share one GPU
    os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # and all compute in full float32 there
    print(f"jax {importlib.metadata.version('jax')}, {os.cpu_count()} cores, {args.rounds} rounds")
    everything = {}
    for title in args.workloads or WORKLOADS:
        others = {} if args.no_peers else POINTWISE if title == "physics" else PEERS
        everything[title] = measure(known[title], OURS | BY_HAND | others, args.rounds)
        report(title, everything[title])
    draw(everything, args.plot)


if __name__ == "__main__":
    main()
