"""`make demo`."""

import re
import subprocess
import sys

import pytest

from harness import ROOT, environment

# All that it may print.
OUTPUT = r"""Building Roundel.*
Training a small network on Fashion-MNIST with 2 ranks\. Loading Keras\.\.\.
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


def demo(*arguments):
    command = ["make", "--no-print-directory", "--assume-old=build", "--assume-old=dataset", "demo"]
    return subprocess.run(
        [*command, f"PY={sys.executable}", f"DEMO_FLAGS={' '.join(arguments)}"],
        cwd=ROOT,
        env=environment({"MAKEFLAGS": ""}),
        capture_output=True,
        text=True,
        timeout=570,
        check=False,
    )


def accuracy_of(*arguments, images):
    result = demo(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    found = re.fullmatch(OUTPUT, result.stdout.replace("[0]<stdout>:", ""))
    assert found, result.stdout
    assert int(found["images"]) == images
    return float(found["accuracy"])


def test_a_brief_run_learns():
    # An odd count, which gives one rank a step more than the other.
    assert accuracy_of("--epochs=1", "--samples=1537", images=1537) > 0.45


def test_a_failure_is_shown_and_fails_make():
    result = demo("--epochs=0")
    assert result.returncode != 0
    assert "needs at least one epoch" in result.stderr


@pytest.mark.long
def test_the_full_run_reaches_its_accuracy():
    assert accuracy_of(images=10000) >= 0.87
