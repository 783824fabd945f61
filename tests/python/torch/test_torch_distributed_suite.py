"""PyTorch's own tests for back ends: whatever Gloo passes, Roundel does."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

RUNNER = Path(__file__).with_name("pytorch_suite.py")


@pytest.mark.long
@pytest.mark.timeout(1900)
def test_roundel_passes_whatever_gloo_passes(tmp_path, capsys):
    outcomes = {}
    for library in ("gloo", "roundel"):
        output = tmp_path / f"{library}.json"
        subprocess.run([sys.executable, RUNNER, library, output], check=True, timeout=900)
        outcomes[library] = json.loads(output.read_text())
        counts = Counter(
            each if each in ("passed", "skipped") else "failed"
            for each in outcomes[library].values()
        )
        with capsys.disabled():
            print(f"\nPyTorch's tests on {library}: {dict(counts)}")

    wanted = [name for name, outcome in outcomes["gloo"].items() if outcome == "passed"]
    assert len(wanted) > 100
    assert {name: outcomes["roundel"][name] for name in wanted} == dict.fromkeys(wanted, "passed")
