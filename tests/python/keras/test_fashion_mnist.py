import re
import sys
from pathlib import Path

import pytest

from harness import launch

EXAMPLE = Path(__file__).parents[3] / "examples" / "fashion_mnist.py"
# All that it may print.
OUTPUT = r"""Training a small network on Fashion-MNIST with 2 ranks\. Loading Keras\.\.\.
Reading the images\.\.\.
Training on \d+ images, 64 a step\.\.\.
Step +1/(?P<steps>\d+): .*
(Step +\d+/(?P=steps): loss [\d.]+, accuracy [\d.]+, \d+ s
){10,20}Step (?P=steps)/(?P=steps): .*
Testing on \d+ other images\.\.\.
Throughput: \d+ images/s on 2 ranks
Replicas: all 2 hold the same bits
Done\. Test accuracy: (?P<accuracy>[\d.]+) on (?P<images>\d+) images
"""


def accuracy_of(*arguments, images):
    result = launch(2, sys.executable, EXAMPLE, *arguments, timeout=570)
    assert (result.returncode, result.stderr) == (0, "")
    found = re.fullmatch(OUTPUT, result.stdout.replace("[0]<stdout>:", ""))
    assert found, result.stdout
    assert int(found["images"]) == images
    return float(found["accuracy"])


def test_a_brief_run_learns():
    # An odd count, which gives one rank a step more than the other.
    assert accuracy_of("--epochs=1", "--samples=1537", images=1537) > 0.45


@pytest.mark.long
def test_the_full_run_reaches_its_accuracy():
    assert accuracy_of(images=10000) >= 0.87
