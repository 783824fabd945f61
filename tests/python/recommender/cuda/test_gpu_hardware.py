"""What only the GPU kit can check."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import LAUNCHER, ROOT, environment
from tests.python.recommender.support import LEFT_ALONE, Data, command, results, run

pytestmark = [pytest.mark.in_kit, pytest.mark.long]
both_networks = pytest.mark.parametrize("network", ["dlrm", "dcnv2"])


@both_networks
@pytest.mark.timeout(90)
def test_compute_sanitizer_finds_nothing(real_gpu, ragged, network):
    if (sanitizer := shutil.which("compute-sanitizer")) is None:
        pytest.skip("there is no compute-sanitizer")
    before = [sanitizer, "--target-processes=all", "--report-api-errors=no"]
    arguments = [*before, *command(ragged, network, amp=network == "dlrm")]
    result = subprocess.run(
        arguments, env=environment(real_gpu), capture_output=True, text=True, timeout=85
    )
    said = result.stdout + result.stderr
    if "Device not supported" in said:
        pytest.skip("compute-sanitizer does not work on this machine")
    assert result.returncode == 0, said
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
