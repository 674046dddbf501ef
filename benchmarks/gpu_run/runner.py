"""Running parts, each in its own process, so that one which fails or hangs loses no other.

A part prints Markdown, and its exit status tells how it went. Parts start together, since most of their time goes to
compiling. One that measures time prints `READY` once it has compiled, and waits for a line on its standard input. It
gets that line when nothing else is running.
"""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

READY = "<!-- ready to be timed -->\n"
SKIPPED = 77  # the exit status of a part that lacks an optional package
HEADLINE = "> "  # a line that starts so is repeated in the summary
LOG_LINES = 40


class Part(NamedTuple):
    """A command, the seconds that it may take to end or to be ready, and the seconds that its turn may take."""

    name: str
    command: list
    environment: dict
    limit: float
    turn_limit: float = 0


class Outcome(NamedTuple):
    """How a part ended. The status is "passed", "skipped", "failed" or "timed out"."""

    name: str
    status: str
    seconds: float
    text: str

    @property
    def has_failed(self):
        return self.status not in ("passed", "skipped")


class Report:
    """A Markdown file that is complete up to the last part that ended."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.write_text("")

    def add(self, text):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text.strip() + "\n\n")

    def add_outcome(self, outcome):
        self.add(f"## {outcome.name}: {outcome.status}\n\n{outcome.text.strip()}")
        print(f"{outcome.name}: {outcome.status}, {outcome.seconds:.0f} s", flush=True)


class Running:
    """A part that has started, with every process that it starts."""

    def __init__(self, part, folder):
        self.part, self.seconds = part, 0.0
        self.output, self.log = Path(folder, f"{part.name}.md"), Path(folder, f"{part.name}.log")
        with self.output.open("w") as output, self.log.open("w") as log:
            self.process = subprocess.Popen(
                part.command,
                env=os.environ | part.environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )
        self._start_clock(part.limit)

    def _start_clock(self, limit):
        self.began, self.limit = time.monotonic(), limit

    def stop_clock(self):
        self.seconds += time.monotonic() - self.began

    def is_ready(self):
        return READY in _read(self.output)

    def is_over(self):
        return self.process.poll() is not None or time.monotonic() - self.began > self.limit

    def give_turn(self):
        self._start_clock(self.part.turn_limit)
        with contextlib.suppress(BrokenPipeError):  # it died while it waited
            self.process.stdin.write(b"\n")

    def finish(self):
        """End the part if it still runs, and return its outcome."""
        self.stop_clock()
        code = self.process.poll()
        self.kill()
        status = {0: "passed", SKIPPED: "skipped", None: "timed out"}.get(code, "failed")
        text = _read(self.output).replace(READY, "")
        if code not in (0, SKIPPED):
            cause = f"It was stopped after {self.limit:g} s." if code is None else f"Its exit status was {code}."
            log = "\n".join(line[:400] for line in _read(self.log).splitlines()[-LOG_LINES:])
            text += f"\n{cause} Its log ends:\n\n```text\n{log}\n```"
        return Outcome(self.part.name, status, self.seconds, text)

    def kill(self):
        if self.process.poll() is None:
            self._signal(signal.SIGTERM)  # at which a part writes to its log where it was
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
        self._signal(signal.SIGKILL)
        self.process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver may never end
            self.process.wait(5)

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


def _read(path):
    return path.read_text(encoding="utf-8", errors="replace")


def run(parts, jobs, folder, on_outcome):
    """Run the parts in groups of `jobs`, and call `on_outcome` as each one ends."""
    for first in range(0, len(parts), jobs):
        _run_together(parts[first : first + jobs], folder, on_outcome)


def _run_together(parts, folder, on_outcome):
    alive = []

    def finish(running):
        outcome = running.finish()
        alive.remove(running)
        on_outcome(outcome)

    try:
        alive.extend(Running(part, folder) for part in parts)
        busy = list(alive)
        while busy:
            time.sleep(0.05)
            for running in list(busy):
                if running.is_ready():
                    running.stop_clock()
                    busy.remove(running)
                elif running.is_over():
                    finish(running)
                    busy.remove(running)
        for running in list(alive):
            running.give_turn()
            while not running.is_over():
                time.sleep(0.05)
            finish(running)
    finally:
        for running in alive:
            running.kill()


def summary(outcomes):
    """Return a table of the outcomes, and each part's headlines."""
    lines = ["| part | result | seconds |", "|---|---|--:|"]
    lines += [f"| {outcome.name} | {outcome.status} | {outcome.seconds:.0f} |" for outcome in outcomes]
    lines.append("")
    for outcome in outcomes:
        headlines = [line for line in outcome.text.splitlines() if line.startswith(HEADLINE)]
        lines += [f"- {outcome.name}: {line.removeprefix(HEADLINE)}" for line in headlines]
    return "\n".join(lines)
