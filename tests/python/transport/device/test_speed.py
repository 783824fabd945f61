"""Runs the benchmark of GPUs, which checks its own results. No time is asserted on."""

import re

import pytest

from harness import ROOT, launch, python_with

pytestmark = pytest.mark.long


@pytest.mark.timeout(120)
def test_timings(timed_setup, record_property):
    device = "cpu" if timed_setup.route == "cpu" else "cuda"
    program = [python_with("torch"), ROOT / "benchmarks" / "gpu.py", "--device", device]
    result = launch(timed_setup.ranks, *program, env=timed_setup.variables())
    report = "\n".join(re.findall(r"\[0\]<stdout>:(.*)", result.stdout))
    record_property("figures", report)
    assert result.returncode == 0, result.stderr
    assert "| 256 MiB |" in report
    assert "| DistributedOptimizer |" in report
    assert "go through host memory" not in result.stderr
