"""The machine and the versions."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import jax

import luxpy as lux
from gpu_run.part import headline, row, table

PACKAGES = ("jax", "jaxlib", "numpy", "optax", "diffrax", "flax", "equinox", "torch", "matplotlib")


def version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def output_of(*command):
    """Return what a command prints, on one line, or None if it is missing or fails."""
    try:
        result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return "; ".join(result.stdout.splitlines()) if result.returncode == 0 else None


def describe(facts_file):
    """Write the section, and a JSON file with what the plan depends on."""
    device = jax.devices()[0]
    has_gpu = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    card = output_of("nvidia-smi", "--query-gpu=name,driver_version,memory.total,memory.used", "--format=csv,noheader")
    (jax.numpy.ones(2) + 1).block_until_ready()  # if this fails, so would every part

    table("what", "value")
    row("JAX's device", f"{device.device_kind} ({' '.join(device.client.platform_version.split())})")
    row("nvidia-smi: name, driver, memory, used", card or "no answer")
    row("host", f"{platform.platform()}, {cores} cores")
    row("Python", platform.python_version())
    row("luxpy", f"{lux.__version__}, commit {output_of('git', 'describe', '--always', '--dirty') or 'unknown'}")
    for package in PACKAGES:
        row(package, version(package))
    row("XLA_FLAGS", os.environ.get("XLA_FLAGS") or "none")

    if card and not has_gpu:
        headline("nvidia-smi sees a GPU, but JAX does not. Install `jax[cuda13]` or `jax[cuda12]`, or set PYTHON=.")
    if jax.__version_info__ < (0, 11, 2):
        headline(f"These parts are written for JAX 0.11.2 or later, but this is {jax.__version__}.")
    memory = (device.memory_stats() or {}).get("bytes_limit", 0) / 0.75  # JAX's limit is three quarters of the card
    Path(facts_file).write_text(json.dumps({"is_rehearsal": not has_gpu, "cores": cores, "gigabytes": memory / 1e9}))
