"""The trainer on a GPU against itself on the CPU, which other tests hold to PyTorch."""

import csv
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import LAUNCHER, environment
from tests.python.recommender.support import (
    LEFT_ALONE,
    Split,
    arrays,
    assert_same,
    make_data,
    manifest,
    progress,
    results,
    run,
    trained,
    write_data,
)

pytestmark = pytest.mark.in_kit
both_networks = pytest.mark.parametrize("network", ["dlrm", "dcnv2"])

MIXED = {"row_slice_threshold": 1500, "column_slice_threshold": 50, "data_parallel_threshold": 20}
PLACEMENTS = {
    "whole": ({}, r"  rank \d\n"),
    "columns": ({"column_slice_threshold": 20}, "columns 0-"),
    "rows": ({"row_slice_threshold": 1}, "rows 0-"),
    "replicas": ({"data_parallel_threshold": 10**6}, "replicated"),
    "pinned": ({"cpu_offloading_threshold_gb": 0, **MIXED}, r"(?s)rows 0-.*\(pinned\).*replicated"),
}
# With these widths, also when cut in 2, a thread takes 8 columns.
WIDE = {"bottom_mlp_dims": "24,16", "embedding_dim": 16}
# Ranks share the double's GPU under these. Hardware ignores them, and has its own number of GPUs.
SHARED = {"GPU_DOUBLE_ONE_MACHINE": "1", "GPU_DOUBLE_GPUS": "1"}


def on_gpu(gpu, data, network="dlrm", **flags):
    result = run(data, network, env=gpu, **flags)
    assert re.search(r"^Rank 0 uses GPU", result.stdout, re.M), result.stdout
    return result


def check_against_cpu(gpu, data, network, tolerance=2e-4, **flags):
    expected = run(data, network, save_checkpoint_path="cpu", **flags | {"cpu": True, "np": 1})
    expected_loss = results()["validation_loss"]
    actual = on_gpu(gpu, data, network, save_checkpoint_path="gpu", **flags)
    assert progress(actual, "loss") == pytest.approx(progress(expected, "loss"), abs=tolerance / 10)
    assert results()["validation_loss"] == pytest.approx(expected_loss, tolerance)
    assert_same(arrays("gpu"), arrays("cpu"), tolerance)
    return actual


def first_gradients(gpu, data, network, **flags):
    """On the GPU and on the CPU, as one step of SGD at a high rate reveals them."""
    step = {"optimizer": "sgd", "learning_rate": 256, "max_steps": 1}
    exact = flags | {"cpu": True, "np": 1, "amp": False}
    before = trained(data, network, **exact | step | {"max_steps": 0})
    on_gpu(gpu, data, network, save_checkpoint_path="gpu", **flags | step)
    return [
        {name: before[name] - after[name] for name in before}
        for after in (arrays("gpu"), trained(data, network, **exact | step))
    ]


@both_networks
def test_one_seed_draws_the_same_bits(gpu, one_hot, network):
    check_against_cpu(gpu, one_hot, network, max_steps=0, np=2, **MIXED)
    assert_same(arrays("gpu"), arrays("cpu"))


@both_networks
@pytest.mark.parametrize(
    ("source", "flags"), [("one_hot", {}), ("ragged", WIDE | {"np": 2})], ids=["odd-1", "wide-2"]
)
def test_the_gradient_of_every_layer(request, gpu, network, source, flags):
    actual, expected = first_gradients(gpu, request.getfixturevalue(source), network, **flags)
    assert all(np.any(each) for each in expected.values())
    assert_same(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("network", "flags"),
    [("dlrm", WIDE), ("dcnv2", {"embedding_dim": "3,10", "np": 2, "data_parallel_threshold": 9})],
    ids=["dlrm", "dcnv2"],
)
def test_a_batch_beyond_every_level_of_partial_sums(gpu, tmp_path, network, flags):
    data = make_data(tmp_path / "data", (2, 900), sizes=(33_000, 4))
    assert_same(*first_gradients(gpu, data, network, batch_size=33_000, **flags), 5e-4)


@pytest.mark.parametrize(
    ("network", "tables", "numerical", "flags"),
    [
        ("dlrm", (), 9, {}),
        ("dcnv2", (9, 4), 0, {"num_cross_layers": 1}),
        ("dcnv2", (9, 4), 2, {"num_cross_layers": 0}),
        ("dcnv2", (9, 4), 2, {"num_cross_layers": 3, "top_mlp_dims": 1, "bottom_mlp_dims": 3}),
        ("dlrm", (9, 4), 2, {"embedding_trainable": False, "optimizer": "adam"}),
    ],
    ids=["no-tables", "no-numbers", "no-cross", "no-hidden", "frozen"],
)
def test_models_that_lack_a_part(gpu, tmp_path, network, tables, numerical, flags):
    data = make_data(tmp_path / "data", tables, numerical)
    check_against_cpu(gpu, data, network, np=2, embedding_dim=10, learning_rate=0.01, **flags)


@both_networks
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("widths", [{}, WIDE], ids=["odd", "wide"])
def test_each_step_of_each_optimizer(gpu, ragged, network, optimizer, widths):
    flags = {"optimizer": optimizer, "learning_rate": 0.02, "beta1": 0.8, "beta2": 0.95}
    check_against_cpu(gpu, ragged, network, epochs=3, warmup_steps=2, **flags, **widths)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("network", "flags"),
    [("dlrm", WIDE | {"np": 2}), ("dcnv2", {"np": 3, "data_parallel_input": True})],
    ids=["sgd-2", "adam-3"],
)
def test_every_placement(gpu, ragged, placement, network, flags):
    thresholds, in_plan = PLACEMENTS[placement]
    result = check_against_cpu(gpu, ragged, network, epochs=2, **flags, **thresholds)
    assert re.search(in_plan, result.stdout)
    assert "go through host memory" not in result.stderr


@pytest.mark.parametrize(
    "variables",
    [{}, {"ROUNDEL_NCCL_SHARE_GPU": "1"}, {"ROUNDEL_GPU_TRANSPORT": "host"}],
    ids=["ipc", "nccl", "staged"],
)
def test_ranks_that_share_a_gpu(gpu, ragged, variables):
    variables = gpu | SHARED | variables | {"CUDA_VISIBLE_DEVICES": "0"}
    result = check_against_cpu(variables, ragged, "dcnv2", np=2, print_freq=3, epochs=2, **MIXED)
    assert "Rank 1 uses GPU 0" in result.stdout
    assert "go through host memory" not in result.stderr


@both_networks
@pytest.mark.parametrize(
    ("flags", "least", "most"), [({}, 1e-5, 1e-3), ({"amp": True}, 3e-4, 1e-2)], ids=["tf32", "amp"]
)
def test_factors_are_rounded(gpu, tmp_path, network, flags, least, most):
    """Scores, unlike gradients, do not jump where rounding switches a ReLU."""
    data = make_data(tmp_path / "data", (50, 9), sizes=(4, 1024))
    # So large that cuBLASLt has every reason to use tensor cores.
    shape = {"bottom_mlp_dims": "128,128", "embedding_dim": 128, "top_mlp_dims": "128,1"}
    shape |= {"max_steps": 0, "valid_batch_size": 1024, "predictions": "scores"}
    run(data, network, cpu=True, **shape)
    expected = np.loadtxt("scores")
    variables = {name: value for name, value in gpu.items() if name != "NVIDIA_TF32_OVERRIDE"}
    on_gpu(variables, data, network, **shape, **flags)
    assert least < np.abs(np.loadtxt("scores") - expected).max() < most


def test_one_seed_gives_the_same_bits_twice(gpu, tmp_path):
    data = make_data(tmp_path / "data", (2, 40, 900), sizes=(4400, 4))
    flags = WIDE | {"batch_size": 2200, "amp": True, "np": 2, "data_parallel_threshold": 32}
    for name in "first", "second":
        on_gpu(gpu, data, "dcnv2", save_checkpoint_path=name, **flags)
    assert_same(arrays("second"), arrays("first"))


@pytest.mark.parametrize("starts_on_cpu", [True, False], ids=["to-gpu", "to-cpu"])
def test_a_checkpoint_moves(gpu, ragged, starts_on_cpu):
    expected = trained(ragged, "dcnv2", epochs=2, cpu=True)
    both = {"save_checkpoint_path": "model", "restore_checkpoint_path": "model", "epochs": 2}
    run(ragged, "dcnv2", env=gpu, cpu=starts_on_cpu, max_steps=4, np=2, **both, **MIXED)
    result = run(ragged, "dcnv2", env=gpu, cpu=not starts_on_cpu, np=3, **both)
    assert ("uses GPU" in result.stdout) == starts_on_cpu
    assert progress(result, "step") == [5, 6]
    assert_same(arrays("model"), expected, 2e-4)


@pytest.mark.parametrize(("mode", "ranks"), [("eval", 3), ("inference", 1)])
def test_every_test_row_is_scored_in_order(gpu, ragged, mode, ranks):
    trained(ragged, cpu=True, predictions="expected")
    expected_auc = results()["auc"]
    # The last batch has two rows, so one of three ranks has none.
    on_gpu(gpu, ragged, mode=mode, np=ranks, restore_checkpoint_path="out", predictions="scores")
    np.testing.assert_allclose(np.loadtxt("scores"), np.loadtxt("expected"), atol=1e-6)
    assert results()["auc"] == pytest.approx(expected_auc, abs=2e-3)


def test_predict(gpu):
    def roundel(line):
        command = [LAUNCHER, *line.split()]
        return subprocess.check_output(command, env=environment(gpu), text=True, timeout=60)

    def scores(flags):
        said = roundel(f"predict --model-dir model --input rows.csv --output scores.csv {flags}")
        assert ("Rank 0 uses GPU" in said) == (flags != "--cpu")
        with Path("scores.csv").open() as file:
            return [float(row["score"]) for row in csv.DictReader(file)]

    rows = [f"u{i % 23},{i % 7 / 2},{int(i % 23 < 9)}" for i in range(301)]
    Path("rows.csv").write_text("\n".join(["user,price,clicked", *rows]))
    roundel("data csv --train rows.csv --label clicked --output data")
    roundel("dcnv2 --cpu --seed 1 --dataset_path data --save_checkpoint_path model")
    expected = scores("--cpu")
    assert len(set(expected)) > 20
    assert scores("-np 2 --batch-size 50") == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("network", "flags"),
    [("dlrm", {}), ("dcnv2", {"np": 2, "data_parallel_threshold": 200})],
    ids=["dlrm-1", "dcnv2-2"],
)
def test_a_tuned_run(gpu, tmp_path, network, flags):
    """It draws rows as they are first used, leaves a table out, and returns to its best weights."""
    random = np.random.default_rng(0)
    columns = [np.arange(440), random.integers(0, 6, 440), random.integers(0, 50, 440)]
    labels = random.random(440) < np.where(columns[1] < 3, 0.75, 0.25)
    whole = Split(np.zeros((440, 0), np.float16), [each[:, None] for each in columns], labels)
    data = write_data(tmp_path / "data", (440, 9, 60), whole[:400], whole[400:])
    flags = LEFT_ALONE | {"seed": 2, "epochs": 5, "batch_size": 100, "learning_rate": 0.02} | flags
    result = check_against_cpu(gpu, data, network, tolerance=2e-2, **flags)
    assert "'c0' is not trained on" in result.stdout
    last, kept = map(int, re.search(r"after step (\d+), and kept .* (\d+)", result.stdout).groups())
    assert manifest("cpu")["position"]["step"] == kept < last
    weights = arrays("gpu")
    assert not weights["feature_0"].any()
    assert weights["feature_1"].any(1).tolist() == [True] * 6 + [False] * 3
