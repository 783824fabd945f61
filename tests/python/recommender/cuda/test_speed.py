"""Runs the benchmark of the recommender on a GPU. No time is asserted on."""

import subprocess
import sys

import pytest

from harness import ROOT, environment

pytestmark = [pytest.mark.in_kit, pytest.mark.long]


@pytest.mark.parametrize("network", ["dlrm", "dcnv2"])
@pytest.mark.timeout(220)
def test_timings(request, kit_device, network, record_property):
    if kit_device == "cuda":
        variables, flags = request.getfixturevalue("real_gpu"), []
    else:
        variables, flags = {}, ["--device=cpu", "--rows=100", "--batch=64", "--steps=2"]
        flags.append("--rounds=1")
    program = [
        sys.executable,
        ROOT / "benchmarks/recommender/gpu_compare.py",
        "--only",
        network,
        *flags,
    ]
    report = subprocess.check_output(program, env=environment(variables), text=True, timeout=220)
    record_property("figures", report)
    (row,) = [line for line in report.splitlines() if line.startswith(f"| {network} |")]
    assert all(float(cell.replace(",", "")) > 0 for cell in row.split("|")[2:5])
