"""The parts of the report, with their environments and time limits."""

import os
from pathlib import Path

from workloads import GPU_WORKLOADS, WORKLOADS

from gpu_run.part import REHEARSAL, SECONDS_TO_COMPILE, command
from gpu_run.runner import Part

ROOT = Path(__file__).resolve().parents[2]

# In seconds. A timed part compiles no further contender after the first of these, and times those that it has.
COMPILING, LIMIT, TURN_LIMIT = 240, 300, 60

# Each part's function and arguments. The timed ones get their turns in this order.
PARTS = {
    **{f"layers-{group}": ("layers.compare", group) for group in ("dense", "images", "sequences", "operators")},
    "training": ("training.compare",),
    "solve": ("training.compare_solves",),
    "example-spirals": ("examples.spirals",),
    "example-deeponet": ("examples.deeponet",),
    "resume": ("resume.compare",),
    **{name: ("benchmark.against_peers", name) for name in WORKLOADS | GPU_WORKLOADS},
    "cudnn-attention": ("attention.compare",),
    "tensor-cores": ("options.tensor_cores",),
    "cuda-graph": ("options.cuda_graph",),
}


def _environment():
    paths = [str(ROOT), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONIOENCODING": "utf-8",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or the first process would take most of the GPU's memory
        "MPLBACKEND": "Agg",
    }


def machine(facts_file, patience):
    """Return the part that finds out whether there is a GPU."""
    return Part("machine", command("machine.describe", facts_file), _environment(), patience * LIMIT)


def parts(names, is_rehearsal, patience):
    environment = _environment() | {REHEARSAL: str(int(is_rehearsal)), SECONDS_TO_COMPILE: str(patience * COMPILING)}
    if is_rehearsal:
        # A second CPU device stands for the GPU, and PyTorch must not use a GPU that JAX does not see.
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "CUDA_VISIBLE_DEVICES": ""}
        environment["OMP_NUM_THREADS"] = "1"  # on a busy CPU, PyTorch's threads mostly wait for each other
    else:
        # A process that cannot start the GPU then raises, where it would fall back to the CPU.
        environment |= {"JAX_PLATFORMS": "cuda,cpu"}
    return [Part(name, command(*PARTS[name]), environment, patience * LIMIT, patience * TURN_LIMIT) for name in names]


def jobs_for(facts):
    """Return how many parts to start together: as many as the cores and the GPU's memory allow."""
    if facts["is_rehearsal"]:
        return max(1, facts["cores"] // 4)
    return max(1, min(facts["cores"] * 3 // 2, int(facts["gigabytes"] // 3)))
