"""Check and time luxpy on a GPU, and write one report. With no GPU, rehearse that on the CPU at small sizes."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

CANNOT_RUN = f"{sys.executable} cannot run luxpy. Choose a Python that has JAX and optax with `make gpu PYTHON=...`."

try:
    from gpu_run import plan, runner
except ImportError as error:
    sys.exit(f"{error}. {CANNOT_RUN}")

REHEARSAL = (
    "**This is a rehearsal on a CPU. Nothing in it ran on a GPU.** The sizes are small, a second CPU device stands for "
    "the GPU, and CUDA graphs, tensor cores and cuDNN are not used. It shows that the parts run. Ignore its times."
)


def arguments():
    parser = argparse.ArgumentParser(prog="make gpu ARGS=...", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all of {', '.join(plan.PARTS)}")
    parser.add_argument("--report", default="gpu-report.md", metavar="FILE", help="where to write the report")
    parser.add_argument("--jobs", type=int, help="how many parts start together; by default as many as fit")
    parser.add_argument("--patience", type=float, default=1, help="multiply every time limit by this")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(plan.PARTS):
        parser.error(f"there is no part {unknown.pop()}; the parts are {', '.join(plan.PARTS)}")
    if args.patience <= 0 or (args.jobs is not None and args.jobs <= 0):
        parser.error("--jobs and --patience must be positive")
    return args


def run_parts(args, report, folder):
    """Write each part's section as it ends, and return the outcomes and whether it was a rehearsal."""
    outcomes, facts_file = [], Path(folder, "facts.json")
    runner.run([plan.machine(facts_file, args.patience)], 1, folder, outcomes.append)
    if not facts_file.exists():
        report.add_outcome(outcomes[0])
        sys.exit(f"{outcomes[0].text}\n\n{CANNOT_RUN}")
    facts = json.loads(facts_file.read_text())
    if facts["is_rehearsal"]:
        report.add(REHEARSAL)
        print("JAX finds no NVIDIA GPU, so this is a rehearsal on the CPU.")
    report.add_outcome(outcomes[0])

    def on_outcome(outcome):
        outcomes.append(outcome)
        report.add_outcome(outcome)

    names = [name for name in plan.PARTS if name in args.parts or not args.parts]
    jobs = min(len(names), args.jobs or plan.jobs_for(facts))
    print(f"Running {len(names)} parts, {jobs} at a time.", flush=True)
    if jobs > 1:
        report.add(
            f"Up to {jobs} parts compile at once, and then each is timed alone. XLA chooses its kernels by timing them "
            "while it compiles, so other parts can disturb that choice. `--jobs 1` avoids this, and takes longer."
        )
    runner.run(plan.parts(names, facts["is_rehearsal"], args.patience), jobs, folder, on_outcome)
    return outcomes, facts["is_rehearsal"]


def main():
    args, began = arguments(), time.monotonic()
    for number in (signal.SIGTERM, signal.SIGHUP):  # end the parts too, as on Ctrl-C
        signal.signal(number, signal.default_int_handler)
    os.environ.pop("JAX_DEFAULT_MATMUL_PRECISION", None)  # the comparisons are of luxpy's own default
    try:
        report = runner.Report(args.report)
    except OSError as error:
        sys.exit(f"Cannot write the report: {error}")
    report.add(f"# luxpy's GPU report, {time.strftime('%Y-%m-%d %H:%M %Z')}")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            outcomes, is_rehearsal = run_parts(args, report, folder)
        except KeyboardInterrupt:
            report.add("The run was interrupted here.")
            sys.exit(f"Interrupted. {report.path} has the parts that ended.")

    failed = [outcome.name for outcome in outcomes if outcome.has_failed]
    verdict = f"These parts failed: {', '.join(failed)}." if failed else "No part failed."
    kind = "rehearsal on the CPU" if is_rehearsal else "run"
    summary = f"{runner.summary(outcomes)}\n\nThe {kind} took {time.monotonic() - began:.0f} s. {verdict}"
    report.add(f"## Summary\n\n{summary}")
    print(f"\n{summary}\nThe report is {report.path}.")
    sys.exit(1 if failed else 0)


main()
