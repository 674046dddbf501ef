"""Settings of XLA and JAX that may make `fit` faster on a GPU, each tried on and off."""

import jax
import numpy as np

import luxpy as lux
from gpu_run.comparing import normal, relative_error
from gpu_run.part import check, demand, headline, is_rehearsal, table
from gpu_run.race import Entry, Process, race, time_over, write_table

# "+WHILE" adds loops to what XLA captures by default. Without the second flag it leaves out a loop that stands among
# fewer than five operations.
WHOLE_LOOP = "--xla_gpu_enable_command_buffer=+WHILE --xla_gpu_graph_min_graph_size=1"
NEAR_FLOAT32 = ("TF32_TF32_F32_X3", "BF16_BF16_F32_X6")


def time_fit(workloads, processes):
    """Time `fit` in each process, and say how each compares with the first."""
    entries = [
        Entry(workload, process.name, "with_luxpy.fit", process) for workload in workloads for process in processes
    ]
    everything = race(entries)
    for workload, results in everything.items():
        write_table(workload, results)
    base, *others = (process.name for process in processes)
    for name in others:
        timed = {workload: results for workload, results in everything.items() if {base, name} <= set(results)}
        ratios = [f"{time_over(results[name], results[base]):.2f} on {workload}" for workload, results in timed.items()]
        if ratios:
            headline(f"A step's time with {name}, over that with {base}: {', '.join(ratios)}.")


def cuda_graph():
    print(f'`fit` with `XLA_FLAGS="{WHOLE_LOOP}"`, which asks for each loop as one CUDA graph.')
    processes = [Process("the default flags"), Process("the loop in one graph", WHOLE_LOOP)]
    time_fit(("small-deeponet", "small-lstm", "large-lstm", "large-deeponet"), processes)


def tensor_cores():
    print("`jax.default_matmul_precision` chooses how a float32 product is computed. The errors are those of a dense")
    print("layer of 512 features against NumPy's float64. All but `tensorfloat32` must be below 2e-5.")
    precisions = ["highest", *NEAR_FLOAT32]
    if is_rehearsal():
        precisions.remove("TF32_TF32_F32_X3")
        headline("Skipped TF32_TF32_F32_X3, which JAX refuses on a CPU.")

    model, x, weight = lux.Dense(512, 512, use_bias=False), normal(512, 512), normal(512, 512, seed=1)
    table("precision", "relative error", "result")
    for precision in [*precisions, "tensorfloat32"]:
        with check(f"`{precision}`") as cells, jax.default_matmul_precision(precision):
            error = relative_error(lux.apply(model, x, {"weight": weight}, {})[0], x.astype(np.float64) @ weight)
            cells.append(f"{error:.1e}")
            demand(error < (2e-3 if precision == "tensorfloat32" else 2e-5), "the error is too large")
    time_fit(("deep-deeponet", "large-deeponet", "large-fno"), [Process(name, precision=name) for name in precisions])
