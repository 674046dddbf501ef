"""What a part's own code uses to write its section, to fail, and to wait for its turn. It imports no JAX."""

import contextlib
import faulthandler
import importlib
import os
import signal
import sys
import traceback

from gpu_run.runner import HEADLINE, READY, SKIPPED

REHEARSAL = "LUXPY_GPU_REHEARSAL"  # these two are environment variables
SECONDS_TO_COMPILE = "LUXPY_GPU_SECONDS_TO_COMPILE"

_failures = []


class Skipped(Exception):
    """Something optional is missing."""


def command(function, *arguments):
    """Return the command that runs `function`, given as "module.name", as a part."""
    return [sys.executable, "-u", "-c", "from gpu_run.part import main; main()", function, *map(str, arguments)]


def main():
    show_stack_when_stopped()
    module, name = sys.argv[1].split(".")
    try:
        getattr(importlib.import_module(f"gpu_run.{module}"), name)(*sys.argv[2:])
    except Skipped as reason:
        headline(f"Skipped: {reason}")
        sys.exit(SKIPPED)
    sys.exit(1 if _failures else 0)


def show_stack_when_stopped():
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)


def is_rehearsal():
    return os.environ.get(REHEARSAL) == "1"


def require(package):
    """Import an optional package, or raise `Skipped`."""
    try:
        return importlib.import_module(package)
    except Exception as error:  # a package that does not fit this JAX can raise anything
        raise Skipped(f"{package} cannot be imported ({in_one_line(error)}).") from None


def wait_for_turn():
    """Return once no other part is running."""
    print(READY, end="", flush=True)
    if not sys.stdin.readline():
        sys.exit("The runner has ended.")


def headline(text):
    """Write a line that the summary repeats."""
    print(f"\n{HEADLINE}{text}\n")


def fail(text):
    """Make the part fail at its end, and go on."""
    _failures.append(text)
    headline(f"**Failed**: {text}")


def in_one_line(error):
    return " ".join(f"{type(error).__name__}: {error}".split()).replace("|", "/")[:300]


def row(*cells):
    print(f"| {' | '.join(cells)} |")


def table(*titles):
    print()
    row(*titles)
    row("---", *["--:"] * (len(titles) - 1))


@contextlib.contextmanager
def check(name):
    """Write a row of a table: the name, the cells that the block adds to the list, and whether the block raised."""
    cells = [name]
    try:
        yield cells
    except Exception as error:
        traceback.print_exc(limit=-6)
        _failures.append(name)
        row(*cells, f"**failed**: {in_one_line(error)}")
    else:
        row(*cells, "passed")


def demand(condition, message):
    """Raise unless the condition holds. Unlike `assert`, Python's -O does not turn it off."""
    if not condition:
        raise AssertionError(message)
