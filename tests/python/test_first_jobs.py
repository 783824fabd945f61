"""The manual's first jobs, run as they are printed."""

import re
import shlex
import sys

import pytest

from harness import ROOT, launch


@pytest.mark.parametrize(("page", "saved"), [("pytorch", "model.pt"), ("keras", "model.keras")])
def test_the_first_job_learns(tmp_path, page, saved):
    text = (ROOT / "docs" / f"first-job-{page}.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL))
    (tmp_path / "train.py").write_text(blocks["python"])
    *start, ranks, python, script = shlex.split(blocks["sh"])
    assert [*start, python] == ["roundel", "run", "-np", "python"]

    job = launch(ranks, sys.executable, script, cwd=tmp_path, timeout=300)
    assert job.returncode == 0, job.stderr
    (accuracy,) = re.findall(r"Accuracy (\S+) on 2 ranks", job.stdout)
    assert float(accuracy) > 0.93  # The commoner label alone gives 0.52.
    assert (tmp_path / saved).is_file()
