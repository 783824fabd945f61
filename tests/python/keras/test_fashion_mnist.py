import re
import sys
from pathlib import Path

import pytest

from harness import launch

EXAMPLE = Path(__file__).parents[3] / "examples" / "fashion_mnist.py"


def accuracy_of(*arguments, images):
    result = launch(2, sys.executable, str(EXAMPLE), *arguments, timeout=570)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Throughput: \d+ images/s on 2 ranks", result.stdout)
    assert "all 2 hold the same bits" in result.stdout
    return float(re.search(rf"Test accuracy: ([\d.]+) on {images} images", result.stdout)[1])


def test_a_brief_run_learns():
    # An odd count, which gives one rank a step more than the other.
    assert accuracy_of("--epochs=1", "--samples=1537", images=1537) > 0.45


@pytest.mark.long
def test_the_full_run_reaches_its_accuracy():
    assert accuracy_of(images=10000) >= 0.87
