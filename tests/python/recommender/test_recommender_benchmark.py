"""The benchmark runs and fills its tables. Nothing here tests speed."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT


@pytest.mark.parametrize("part", ["scaling", pytest.param("speed", marks=pytest.mark.long)])
def test_the_table_has_a_figure_for_each_contender(part):
    flags = ["--part", part, "--only", "multi-hot", "--rows=100", "--rounds=1", "--seconds=0"]
    script = ROOT / "benchmarks/recommender/compare.py"
    subprocess.run([sys.executable, script, *flags, "--output=table.md"], timeout=300, check=True)
    lines = Path("table.md").read_text().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| multi-hot")]
    assert len(rows) == {"scaling": 1, "speed": 2}[part]
    assert all(float(cell.split()[0].replace(",", "")) > 0 for row in rows for cell in row[1:4])
