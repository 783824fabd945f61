"""The GPU kit's table and time limits, on checks that pass, fail, cannot run and hang."""

import subprocess
import sys

from harness import ROOT, environment

CHECKS = """
import time
import pytest
from harness import Job

def test_passes(record_property):
    record_property("note", "a | b")
    record_property("figures", "the figures")

def test_fails():
    with Job(1) as job:
        job.run(lambda: 1 / 0)

def test_cannot_run():
    pytest.skip("it lacks a GPU")

@pytest.mark.timeout(1)
@pytest.mark.parametrize("setup", ["stuck"])
class TestHangs:
    def test_once(self, setup):
        with Job(2) as job:
            job.run(lambda: time.sleep(600))

    def test_twice(self, setup):
        time.sleep(600)

    def test_no_more(self, setup):
        pass

def test_goes_on(): pass

def test_uses_up_the_time(request):
    request.config.pluginmanager.get_plugin("table")._deadline = 0

def test_is_too_late(): pass
"""
PROGRAM = """
import sys, time, pytest
from table import Table

with open("rows", "w") as rows:
    table = Table(lambda line: print(line, file=rows), time.monotonic() + 100)
    table.__name__ = "table"
    options = ["-p", "no:timeout", "--continue-on-collection-errors"]
    sys.exit(pytest.main(options, plugins=[table]))
"""


def test_each_check_gets_a_row_and_a_hang_costs_one(tmp_path):
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    (tmp_path / "test_checks.py").write_text(CHECKS)
    variables = environment()
    variables["PYTHONPATH"] += f":{ROOT / 'scripts' / 'gpu-kit'}"
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=variables, timeout=120
    )
    assert result.returncode == 1

    table, figures = (tmp_path / "rows").read_text().split("\n\n", 1)
    rows = [line.removeprefix("| ").removesuffix(" |").split(" | ") for line in table.splitlines()]
    assert [(check, result, note) for check, _, result, _, note in rows[2:]] == [
        ("test_broken.py", "FAILED", "E ModuleNotFoundError: No module named 'no_such_module'"),
        ("passes", "passed", r"a \| b"),
        ("fails", "FAILED", "ZeroDivisionError: division by zero"),
        ("cannot run", "not run", "it lacks a GPU"),
        ("once", "FAILED", "Failed: no end after 1 s"),
        ("twice", "FAILED", "Failed: no end after 1 s"),
        ("no more", "FAILED", "Failed: not tried: checks on this setup keep hanging"),
        ("goes on", "passed", ""),
        ("uses up the time", "passed", ""),
        ("is too late", "FAILED", "Failed: not tried: the kit's time is up"),
    ]
    assert "the figures" in figures
