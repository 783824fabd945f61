"""Runs the four TensorFlow examples briefly, with Fashion-MNIST in place of MNIST."""

import os
import re
import statistics
import subprocess

import pytest

from harness import ROOT, environment, launch, python_with

DATA = ["--data-dir", "/usr/share/datasets/fashion-mnist"]
TINY_BENCHMARK = ["--model=MobileNet", "--image-size=32", "--batch-size=2"]
TINY_BENCHMARK += ["--num-batches-per-iter=2", "--num-iters=3"]
NUMBER = r"(\d+\.\d)"


def example(name):
    return [python_with("tensorflow"), str(ROOT / "examples" / f"tensorflow2_{name}.py")]


def output_of(result):
    assert result.returncode == 0, result.stderr
    return re.sub(r"(?m)^\[\d+\](<stdout>:)? ?", "", result.stdout)


@pytest.mark.long
def test_mnist_starts_its_own_ranks_and_learns(tmp_path):
    env = environment()
    env["PYTHONPATH"] += os.pathsep + str(ROOT / "python" / "aliases")
    command = [*example("mnist"), "2", "localhost:2", "gloo", *DATA, "--steps=11"]
    output = output_of(
        subprocess.run(
            command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False
        )
    )
    loss = r"\tLoss: (\d\.\d{6})\n"
    match = re.fullmatch(
        f"Running training through horovod.run\nStep #0{loss}Step #10{loss}", output
    )
    assert match, output
    assert float(match[1]) > 2 > 1.6 > float(match[2])
    assert (tmp_path / "checkpoints-1.index").is_file()


def test_keras_mnist_warms_up_and_saves_each_epoch(tmp_path):
    command = [*example("keras_mnist"), *DATA, "--epochs=3", "--steps=2"]
    output = output_of(launch(2, *command, cwd=tmp_path, timeout=300))
    assert output.count("Epoch 3: finished gradual learning rate warmup to 0.002.") == 1
    assert "accuracy" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        f"checkpoint-{epoch}.h5" for epoch in (1, 2, 3)
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "flags", "announcements", "uncounted"),
    [
        (
            "synthetic_benchmark",
            ["--num-warmup-batches=1", "--fp16-allreduce", "--no-xpu"],
            "Running warmup...\nRunning benchmark...\n",
            0,
        ),
        ("keras_synthetic_benchmark", ["--no-cuda"], "", 1),
    ],
    ids=["tape", "keras"],
)
def test_synthetic_benchmarks_print_their_report(name, flags, announcements, uncounted):
    output = output_of(launch(2, *example(name), *TINY_BENCHMARK, *flags, timeout=300))
    match = re.fullmatch(
        f"Model: MobileNet\nBatch size: 2\nNumber of CPUs: 2\n{announcements}"
        + "".join(f"Iter #{i}: {NUMBER} img/sec per CPU\n" for i in range(3))
        + rf"Img/sec per CPU: {NUMBER} \+-{NUMBER}\n"
        + rf"Total img/sec on 2 CPU\(s\): {NUMBER} \+-{NUMBER}\n",
        output,
    )
    assert match, output
    figures = [float(figure) for figure in match.groups()]
    rates = figures[uncounted:3]
    mean, margin = statistics.mean(rates), 1.96 * statistics.pstdev(rates)
    assert figures[3:] == pytest.approx([mean, margin, 2 * mean, 2 * margin], abs=0.3)
