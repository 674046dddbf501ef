"""The runner of `make gpu`, with small programs as its parts."""

import importlib
import sys
import textwrap

import pytest

from tests.helpers import ROOT


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_run.runner")


@pytest.fixture
def run(runner, tmp_path):
    """A function that runs programs as parts, and returns the outcomes by name and the report."""

    def run(programs, limits=None):
        report, outcomes, parts = runner.Report(tmp_path / "report.md"), {}, []
        environment = {"PYTHONPATH": str(ROOT / "benchmarks")}
        for name, program in programs.items():
            code = f"import os, sys, time\nfrom gpu_run import part\nos.chdir(sys.argv[1])\n{textwrap.dedent(program)}"
            command = [sys.executable, "-u", "-c", code, tmp_path]
            parts.append(runner.Part(name, command, environment, *(limits or {}).get(name, (60, 60))))

        def on_outcome(outcome):
            outcomes[outcome.name] = outcome
            report.add_outcome(outcome)

        runner.run(parts, len(parts), tmp_path, on_outcome)
        return outcomes, report.path.read_text()

    return run


def test_a_part_that_fails_or_hangs_loses_no_other(runner, run):
    outcomes, report = run(
        {
            "raises": "print('a first result'); raise ValueError('a bad kernel')",
            "is-killed": "os.kill(os.getpid(), 9)",
            "hangs": "time.sleep(600)",
            "hangs-in-its-turn": "part.wait_for_turn(); print('a timed result'); time.sleep(600)",
            "skips": "sys.exit(part.SKIPPED)",
            "passes": "part.wait_for_turn(); part.headline('the goal is met')",
        },
        limits={"hangs": (0.5, 0), "hangs-in-its-turn": (60, 1)},
    )
    assert {name: (outcome.status, outcome.has_failed) for name, outcome in outcomes.items()} == {
        "raises": ("failed", True),
        "is-killed": ("failed", True),
        "hangs": ("timed out", True),
        "hangs-in-its-turn": ("timed out", True),
        "skips": ("skipped", False),
        "passes": ("passed", False),
    }
    for text in ("a first result", "ValueError: a bad kernel", "a timed result", "## passes: passed"):
        assert text in report
    assert "- passes: the goal is met" in runner.summary(outcomes.values())


def test_a_timed_part_runs_alone(run):
    timed = """
        part.wait_for_turn()
        assert os.path.exists("untimed has ended")
        os.mkdir("a turn")
        time.sleep(0.2)
        os.rmdir("a turn")
    """
    outcomes, _ = run({"first": timed, "second": timed, "untimed": "time.sleep(0.4); os.mkdir('untimed has ended')"})
    assert [(name, outcome.status) for name, outcome in outcomes.items()] == [
        (name, "passed") for name in ("untimed", "first", "second")
    ]


def test_a_check_that_fails_loses_no_other_and_fails_its_part(run):
    program = """
        def checks():
            for name, error in {"rough": 1, "exact": 0}.items():
                with part.check(name) as cells:
                    cells.append(str(error))
                    part.demand(error == 0, "too large")

        part.checks, sys.argv[1] = checks, "part.checks"
        part.main()
    """
    outcomes, report = run({"checks": program})
    assert outcomes["checks"].status == "failed"
    assert "| rough | 1 | **failed**: AssertionError: too large |\n| exact | 0 | passed |" in report
