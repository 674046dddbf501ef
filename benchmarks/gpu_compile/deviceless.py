"""Compile for an H100 on a machine with no GPU, and count what the compiled program asks of the host and the device.

XLA's CUDA plugin does the compiling, from a description of the device. Nothing runs, so nothing is autotuned. The
counts come from the list of "thunks" that XLA writes out: the operations that its runtime would start, in order.
"""

import collections
import dataclasses
import functools
import pathlib
import re
import tempfile
import time

import jax
from jax.experimental import topologies

# NVIDIA's figures for the H100 SXM, in the form that XLA reads.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "dnn_version": '"9.10.0"',
}
SOFTWARE = 'platform_name: "CUDA" runtime_version { major: 13 } dnn_version_info { major: 9 minor: 10 }'

GROUPS = {"Sequential", "AsyncStart", "AsyncDone"}  # these thunks hold or order others, and launch nothing themselves


@functools.cache
def h100():
    """Return the sharding of an array on the described device."""
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    target = f'gpu_device_info {{ {fields} }} device_description_str: "NVIDIA H100 80GB HBM3" {SOFTWARE}'
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
    return jax.sharding.make_single_device_sharding(device)


@dataclasses.dataclass
class Thunk:
    """An operation of XLA's runtime. `parts` has its inner thunks, under a heading such as "body" or "true_branch"."""

    kind: str
    kernel: str = ""
    trips: int | None = None
    parts: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(list))

    def walk(self):
        yield self
        for inner in self.parts.values():
            for thunk in inner:
                yield from thunk.walk()


@dataclasses.dataclass
class Compiled:
    """A program for the H100: its thunks, the most bytes that a call needs, and the compiler's seconds of CPU time."""

    thunks: list
    peak_bytes: int
    seconds: float

    @property
    def counts(self):
        return count(self.thunks)


def in_tf32(text):
    """Return the float32 products in a lowered program that ask for neither full precision nor an algorithm."""
    products = re.findall(r"stablehlo\.(?:dot_general|convolution)\b.*xf32>.*", text)
    return [line for line in products if line.count("HIGHEST") < 2 and "algorithm" not in line]


def compile_for_h100(f, *arguments, donate=()):
    shapes = jax.tree.map(lambda shape: shape.update(sharding=h100()), jax.eval_shape(lambda: arguments))
    lowered = jax.jit(f, donate_argnums=donate).lower(*shapes)
    if products := in_tf32(lowered.as_text()):
        raise AssertionError(f"{len(products)} float32 products would run in TF32. The first is {products[0]}")
    with tempfile.TemporaryDirectory() as name:
        began = time.process_time()
        compiled = lowered.compile({"xla_dump_to": name})
        seconds = time.process_time() - began
        # There is a second list, with a longer name, if XLA has gathered some thunks into CUDA graphs.
        sequence = max(pathlib.Path(name).glob("*.thunk_sequence*.txt"), key=lambda path: len(path.name))
        (metadata,) = pathlib.Path(name).glob("*.thunk_metadata.txt")
        thunks = parse(sequence.read_text(), trip_counts(compiled.as_text(), metadata.read_text()))
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Compiled(thunks, held + memory.temp_size_in_bytes, seconds)


def trip_counts(hlo, metadata):
    """Return the length of each loop whose length the compiler knows, by the number of its thunk."""
    by_name = dict(re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', hlo))
    thunks = re.findall(r'profile_annotation: "(\S+)"\s+thunk_id: (\d+)', metadata)
    return {int(number): int(by_name[name]) for name, number in thunks if name in by_name}


def parse(text, trips):
    """Return the outermost thunks of a dump. A thunk is indented further than the one that holds it."""
    top = Thunk("Sequential")
    around, heading = [(-1, top, None)], None
    for line in text.splitlines():
        if found := re.fullmatch(r"\s*(\w+):\s*", line):
            heading = found[1]
        elif found := re.match(r"( *)(\d+): k(\w+)(?:.*kernel=(\w+))?", line):
            depth, part = len(found[1]), ""
            while around[-1][0] >= depth:
                _, _, part = around.pop()  # the last one is this thunk's neighbour, under the same heading
            thunk, part = Thunk(found[3], found[4] or "", trips.get(int(found[2]))), heading or part
            around[-1][1].parts[part].append(thunk)
            around.append((depth, thunk, part))
            heading = None
    return top.parts[""]


def count(thunks, in_graph=False):
    """Count kernels (copies and library calls included), the host's launches, and its waits for the device.

    A CUDA graph is one launch. A loop of unknown length counts as one pass, and a branch as the largest of its sides.
    """
    total = collections.Counter()
    for thunk in thunks:
        parts = {name: count(inner, in_graph or thunk.kind == "CommandBuffer") for name, inner in thunk.parts.items()}
        if thunk.kind == "While" and thunk.trips is not None:
            total.update({name: thunk.trips * number for name, number in parts["body"].items()})
            continue
        if thunk.kind == "Conditional":
            parts = {"largest": max(parts.values(), key=lambda counts: counts["kernels"], default={})}
        for counts in parts.values():
            total.update(counts)
        if thunk.kind in ("While", "Conditional"):
            total["waits"] += not in_graph
        elif thunk.kind not in GROUPS:
            total["launches"] += not in_graph
            total["kernels"] += thunk.kind != "CommandBuffer"
    return total
