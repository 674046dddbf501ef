"""One epoch of `fit` over a large file: the memory that it adds to the process, and its time.

The targets are less than 300 MB, and at most 1.5 times the longer of reading the same batches and making the steps.
Each case has a process of its own. The files are written to a temporary folder, so the system's cache holds them.
The memory is measured on Linux only, and counts the compilation and the pages of a memory map.
"""

import argparse
import contextlib
import json
import pathlib
import re
import subprocess
import sys
import tempfile

import h5py
import numpy as np
import optax
import zarr
from measuring import seconds_for

import luxpy as lux

FEATURES, BATCH, CHUNK = 4096, 64, 64  # a row has 16 kB, and a batch and a chunk have 1 MB
FORMATS = "memmap", "hdf5", "hdf5-lzf", "zarr"
READS_TIMED = 40  # of a compressed file, where reading a shuffled epoch batch by batch would take minutes


def write(kind, path, rows):
    block = np.random.default_rng(0).normal(size=(16 * CHUNK, FEATURES)).round(1).astype(np.float32)
    shape, chunks = (rows, FEATURES), (CHUNK, FEATURES)
    with contextlib.ExitStack() as stack:
        if kind == "memmap":
            array = np.lib.format.open_memmap(path, "w+", np.float32, shape)
        elif kind == "zarr":
            array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4")
        else:
            options = {"chunks": chunks, "compression": "lzf"} if kind == "hdf5-lzf" else {}
            array = stack.enter_context(h5py.File(path, "w")).create_dataset("x", shape, "f4", **options)
        for start in range(0, rows, len(block)):
            array[start : start + len(block)] = block[: rows - start]


def open_array(kind, path):
    if kind == "memmap":
        return np.load(path, mmap_mode="r")
    return zarr.open_array(path, mode="r") if kind == "zarr" else h5py.File(path)["x"]


def megabytes(name):
    status = pathlib.Path("/proc/self/status")
    return int(re.search(rf"{name}:\s+(\d+)", status.read_text())[1]) / 1000 if status.exists() else np.nan


def measure(kind, path, shuffle, width):
    x = open_array(kind, path)
    rows = x.shape[0]
    target, model = np.zeros((rows, 1), np.float32), lux.MLP((FEATURES, width, 1))
    run = lux.TrainState.create(model, *lux.setup(0, model), optax.adam(1e-4))
    steps = rows // BATCH

    def train(data, steps):
        return lux.fit(run, lux.MSELoss(), data, steps=steps, progress=False)

    before = megabytes("VmRSS")
    train(lux.DataLoader((x, target), BATCH), 1)  # compiles
    epoch = seconds_for(lambda: train(lux.DataLoader((x, target), BATCH, shuffle=shuffle), steps))
    added = megabytes("VmHWM") - before

    in_memory = lux.DataLoader((np.array(x[: 16 * BATCH]), target[: 16 * BATCH]), BATCH, shuffle=shuffle)
    train(in_memory, 1)
    stepping = seconds_for(lambda: train(in_memory, steps))

    batches = [np.sort(batch) for batch in lux.DataLoader(np.arange(rows), BATCH, shuffle=shuffle)]
    timed = batches[:READS_TIMED] if shuffle and kind in ("hdf5-lzf", "zarr") else batches

    def read():
        for batch in timed:
            np.asarray(x[batch]) if shuffle else np.require(x[batch[0] : batch[-1] + 1], requirements="O")

    return {"added": added, "epoch": epoch, "steps": stepping, "read": seconds_for(read) * steps / len(timed)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2.0, help="the size of the data")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["memmap", "hdf5", "zarr"])
    parser.add_argument("--width", type=int, default=64, help="of the model's hidden layer, which sets a step's time")
    parser.add_argument("--folder", help="where to make the temporary folder")
    parser.add_argument("--case", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        kind, path, order = args.case
        print(json.dumps(measure(kind, path, order == "shuffled", args.width)))
        return

    rows, has_missed = max(16, round(args.gigabytes * 1e9 / (4 * FEATURES * BATCH))) * BATCH, False
    print(
        "| format | order | added MB | epoch s | reading s | steps s | epoch / longer |\n|---|---|--:|--:|--:|--:|--:|"
    )
    for kind in args.formats:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            path = f"{folder}/data"
            write(kind, path, rows)
            for order in ("in order", "shuffled"):
                command = [sys.executable, __file__, "--width", str(args.width), "--case", kind, path, order]
                found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
                ratio = found["epoch"] / max(found["read"], found["steps"])
                has_missed |= found["added"] >= 300 or ratio > 1.5
                seconds = " | ".join(f"{found[name]:.2f}" for name in ("epoch", "read", "steps"))
                print(f"| {kind} | {order} | {found['added']:.0f} | {seconds} | {ratio:.2f} |", flush=True)
    print(f"Shuffled reading of a compressed file is scaled up from its first {READS_TIMED} batches.")
    print("A target was missed." if has_missed else "Both targets were met in every case.")


if __name__ == "__main__":
    main()
