"""Measure the spiral script in a fresh process: the programs that XLA compiles, and the time to the result.

The time runs from the end of the imports until both classifiers are trained. The figure is not drawn.
"""

import argparse
import contextlib
import io
import json
import os
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def measure(source):
    """Run a checkout's spiral script in this process, which must not have imported luxpy."""
    sys.path.insert(0, str(source))
    import jax

    main = runpy.run_path(str(source / "examples" / "simple_rnn.py"))["main"]
    main.__globals__["draw"] = lambda *_: None
    if not Path(sys.modules["luxpy"].__file__).is_relative_to(source):
        sys.exit(f"luxpy was imported from {sys.modules['luxpy'].__file__}, and not from {source}.")
    programs = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            programs.append((details["fun_name"], seconds))

    jax.monitoring.register_event_duration_secs_listener(listen)
    sys.argv[1:] = []
    began, cpu_began = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main()
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_began
    return {"programs": programs, "seconds": seconds, "cpu": cpu, "result": printed.getvalue().splitlines()[-1]}


def in_fresh_process(source):
    environment = os.environ | {"MPLBACKEND": "Agg", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    return json.loads(subprocess.check_output([sys.executable, __file__, "--measure", source], env=environment))


def report(runs, *, lists_programs):
    """Print the medians of each checkout's runs."""
    print("| checkout | programs | seconds | of which compiling | CPU seconds | seconds, over the first's | result |")
    print("|---|--:|--:|--:|--:|--:|---|")
    seconds = {source: statistics.median(run["seconds"] for run in own) for source, own in runs.items()}
    first = next(iter(seconds.values()))
    for source, own in runs.items():
        compiling = statistics.median(sum(duration for _, duration in run["programs"]) for run in own)
        cpu = statistics.median(run["cpu"] for run in own)
        print(
            f"| {source} | {max(len(run['programs']) for run in own)} | {seconds[source]:.2f} | {compiling:.2f} "
            f"| {cpu:.2f} | {seconds[source] / first:.2f} | {own[-1]['result']} |"
        )
    if lists_programs:
        for source, own in runs.items():
            print(f"\n{source}, in its last run:")
            for name, duration in own[-1]["programs"]:
                print(f"{duration:7.3f} s  {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--source",
        type=Path,
        action="append",
        default=[],
        metavar="FOLDER",
        help="another checkout, which takes turns with this one; may be given more than once",
    )
    parser.add_argument("--rounds", type=int, default=5, help="the number of runs of each checkout")
    parser.add_argument("--programs", action="store_true", help="list each program with its compile time")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
        return
    runs = {source.resolve(): [] for source in (*args.source, ROOT)}
    for _ in range(args.rounds):
        for source, own in runs.items():
            own.append(in_fresh_process(source))
    report(runs, lists_programs=args.programs)


if __name__ == "__main__":
    main()
