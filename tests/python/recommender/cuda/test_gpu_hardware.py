"""What only the GPU kit can check."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import LAUNCHER, ROOT, environment
from tests.python.recommender.support import LEFT_ALONE, Data, results, run

pytestmark = [pytest.mark.in_kit, pytest.mark.long]
both_networks = pytest.mark.parametrize("network", ["dlrm", "dcnv2"])


@both_networks
@pytest.mark.timeout(90)
def test_compute_sanitizer_finds_nothing(real_gpu, ragged, network):
    if (sanitizer := shutil.which("compute-sanitizer")) is None:
        pytest.skip("there is no compute-sanitizer")
    before = [sanitizer, "--target-processes=all", "--report-api-errors=no"]
    said = run(ragged, network, env=real_gpu, before=before, amp=network == "dlrm").stdout
    if "Device not supported" in said:
        pytest.skip("compute-sanitizer does not work on this machine")
    assert "Rank 0 uses GPU" in said
    assert "ERROR SUMMARY: 0 errors" in said


@both_networks
def test_the_census_data_is_learnt(real_gpu, network, record_property):
    adult = Path(os.environ.get("ROUNDEL_TEST_DATA", ROOT)) / "adult"
    if not adult.is_dir():
        pytest.skip("ROUNDEL_TEST_DATA had no census data when the kit was made")
    files = [f"--train={adult}/adult.data", f"--test={adult}/adult.test", "--output=data"]
    subprocess.run([LAUNCHER, "data", "csv", *files, "--label=14"], check=True, timeout=30)
    data = Data(Path("data"), "tf_raw", None, None)
    flags = LEFT_ALONE | {"seed": 1, "amp": network == "dcnv2"}
    assert "Rank 0 uses GPU" in run(data, network, env=real_gpu, **flags).stdout
    record_property("note", f"AUC {results()['auc']:.4f}")
    assert results()["auc"] >= 0.91


@both_networks
@pytest.mark.timeout(150)
def test_timings(request, kit_device, network, record_property):
    """No time is asserted on."""
    if kit_device == "cuda":
        variables, flags = request.getfixturevalue("real_gpu"), []
    else:
        variables, flags = {}, ["--device=cpu", "--rows=100", "--batch=64", "--steps=2"]
        flags.append("--rounds=1")
    program = [sys.executable, ROOT / "benchmarks/recommender/gpu.py", "--only", network, *flags]
    report = subprocess.check_output(program, env=environment(variables), text=True, timeout=150)
    record_property("figures", report)
    (row,) = [line for line in report.splitlines() if line.startswith(f"| {network} |")]
    assert all(float(cell.replace(",", "")) > 0 for cell in row.split("|")[2:5])
