"""The spiral and DeepONet examples, run as a user runs them."""

import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_run.part import fail, headline, is_rehearsal, require
from gpu_run.plan import ROOT


def last_figure(name, *options):
    """Run an example, write the end of its output, and return the number that ends it."""
    require("matplotlib")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, ROOT / "examples" / name, "--plot", Path(folder, "figure.png"), *options]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    lines = [line for line in output.splitlines() if not line.startswith("saved")]
    print(f"`python examples/{' '.join([name, *options])}` ends as below. Other parts ran beside it.\n")
    print("```text", *lines[-3:], "```", sep="\n")
    return float(output.split()[-1])


def spirals():
    accuracy = last_figure("simple_rnn.py")
    (headline if accuracy >= 0.99 else fail)(f"The accuracy is {accuracy:.3f}, and must be at least 0.99.")


def deeponet():
    error, limit = (
        (last_figure("deeponet.py", "--quick"), 0.1) if is_rehearsal() else (last_figure("deeponet.py"), 0.02)
    )
    (headline if error <= limit else fail)(f"The relative error is {error:.2e}, and must be at most {limit}.")
