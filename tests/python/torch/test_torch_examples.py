import re

import pytest

from harness import ROOT, launch, python_with


def run(example, *arguments, ranks=2):
    return launch(ranks, python_with("torch"), ROOT / "examples" / example, *arguments, timeout=570)


def accuracy_of(*arguments, images):
    result = run("pytorch_mnist.py", *arguments)
    assert result.returncode == 0, result.stderr
    assert "all 2 hold the same bits" in result.stdout
    return float(re.findall(rf"accuracy ([\d.]+) on {images} images", result.stdout)[-1])


def test_mnist_learns_in_a_brief_run():
    # An odd count, which gives the ranks test shares of different sizes.
    assert accuracy_of("--epochs=2", "--samples=2001", "--batch-size=32", images=2001) > 0.6


@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["--fp16-allreduce"]])
def test_mnist_reaches_its_accuracy(options):
    assert accuracy_of(*options, images=10000) >= 0.85


def test_mnist_names_the_file_that_it_lacks(tmp_path):
    result = run("pytorch_mnist.py", "--data-dir", tmp_path, ranks=1)
    assert result.returncode == 1
    assert f"neither {tmp_path}/train-images-idx3-ubyte nor" in result.stderr


def test_synthetic_benchmark():
    result = run(
        "pytorch_synthetic_benchmark.py",
        *("--batch-size=2", "--image-size=32", "--num-warmup-batches=0"),
        *("--num-batches-per-iter=1", "--num-iters=2", "--fp16-allreduce", "--use-adasum"),
    )
    assert result.returncode == 0, result.stderr
    assert "resnet50, 25557032 parameters" in result.stdout
    each = float(re.search(r"Img/sec per CPU: ([\d.]+)", result.stdout)[1])
    total = float(re.search(r"Total img/sec on 2 CPU\(s\): ([\d.]+)", result.stdout)[1])
    assert total == pytest.approx(2 * each, abs=0.2)
