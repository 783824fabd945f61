"""The main job: the PyTorch example, on real images, beside one process on the CPU."""

import re

import pytest
import torch

from harness import ROOT, launch, python_with
from tests.python.transport.device import routes

pytestmark = pytest.mark.long

CARRIED = ROOT / "fashion-mnist"
IMAGES = 6000
# Dropout draws other numbers in each run. Over seeds, accuracies on the CPU lie within this.
TOLERANCE = 0.03


def train(setup, *options):
    data = ["--data-dir", CARRIED] if CARRIED.is_dir() else []
    program = [python_with("torch"), ROOT / "examples" / "pytorch_mnist.py", *data, *options]
    result = launch(
        setup.ranks, *program, f"--samples={IMAGES}", "--epochs=6", env=setup.variables()
    )
    assert result.returncode == 0, result.stderr
    assert f"all {setup.ranks} hold the same bits" in result.stdout
    return result, float(re.findall(rf"accuracy ([\d.]+) on {IMAGES} images", result.stdout)[-1])


@pytest.mark.timeout(120)
def test_the_example_trains_on_two_ranks(kit_device, record_property):
    device = kit_device or ("cuda" if torch.cuda.device_count() > 0 else "cpu")
    result, accuracy = train(
        routes.Setup("torch", "cpu" if device == "cpu" else "ipc", 2), "--lr=0.01"
    )
    assert f"Training on {device}" in result.stdout
    # The example multiplies the rate by the number of ranks.
    _, expected = train(routes.Setup("torch", "cpu", 1), "--batch-size=128", "--lr=0.02")
    route = ", staged" if "go through host memory" in result.stderr else ""
    record_property("note", f"accuracy {accuracy} on {device}{route}; one CPU process {expected}")
    assert expected > 0.75
    assert accuracy == pytest.approx(expected, abs=TOLERANCE)
