"""`--max-restarts` of both trainers, from the command line to the launcher's second attempt."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import environment, python_with, stop
from tests.python.recipes import kit


def leaves(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for file in lists for word in file.read_text().split()]
    return [leaf for child in children for leaf in leaves(child)] or [pid]


def losing_a_rank(marker, *arguments):
    """Kills the last rank when the marker is printed. Returns all that is printed afterwards."""
    command = list(
        map(
            str,
            (python_with("tensorflow"), "-m", "roundel", *arguments, "-np", 2, "--max-restarts", 1),
        )
    )
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as job:
        try:
            assert any(marker in line for line in job.stdout)
            os.kill(leaves(job.pid)[-1], signal.SIGKILL)
            output = job.stdout.read()
            assert job.wait(60) == 0, output
        finally:
            stop(job)
    return output


def test_a_failure_is_tried_again_and_bad_usage_is_not(photos, tmp_path):
    flags = "--dataset-dir", photos, "--output-dir", tmp_path, "-np", 2, "--max-restarts", 2
    command = *kit.ROUNDEL, "train", "--model-name", "nobody/model", *flags
    for code, status, attempts in ((403, 1, 3), (404, 2, 1)):
        with kit.refusing_hub(code, tmp_path) as variables:
            result = kit.shell(*command, env=variables)
        assert (result.status, result.out.count("Model name: ")) == (status, attempts), result.err


@pytest.mark.long
def test_train_goes_on_after_a_rank_is_killed(convnet, photos, tmp_path):
    data = "--model-name", convnet, "--dataset-dir", photos, "--output-dir", tmp_path
    output = losing_a_rank("Epoch 3/", "train", *data, "--batch-size", 2, "--epochs", 200)
    assert "Resuming after epoch" in output
    assert "Epoch 1/" not in output
    (saved,) = (tmp_path / convnet.name).iterdir()
    history = json.loads((saved / "metrics.json").read_text())["history"]
    assert [each["epoch"] for each in history] == list(range(1, 201))


@pytest.mark.long
def test_resnet_goes_on_from_its_fresh_start_after_a_rank_is_killed(tmp_path):
    settings = {
        "train": {"epochs": 2, "steps": 2, "resume_checkpoint": False},
        "train_dataset": {"image_size": 8, "batch_size": 2, "dtype": "float32"},
        "evaluation.skip_eval": True,
    }
    output = losing_a_rank(
        *("Epoch 1/2", "resnet", "--config_file=dummy", f"--model_dir={tmp_path}", "--run_eagerly"),
        f"--params_override={json.dumps(settings)}",
    )
    assert "Resuming after epoch 1" in output
    assert "Epoch 2/2" in output
    assert not list(tmp_path.glob("previous-*"))
