"""Flags, the log, and what else a user sees."""

import json
import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from harness import LAUNCHER, ROOT
from tests.python.recommender.support import (
    command,
    make_data,
    progress,
    records,
    results,
    run,
    trained,
)

ADULT = Path(os.environ.get("ROUNDEL_TEST_DATA", "/nonexistent")).resolve() / "adult"
# Every flag of NVIDIA's trainer, with DLRM's default.
DEFAULTS = json.loads("""{
    "mode": "train", "seed": null, "epochs": 1, "evals_per_epoch": 1, "max_steps": -1,
    "print_freq": 100, "auc_thresholds": 8000, "log_path": "dlrm_tf_log.json",
    "save_checkpoint_path": null, "restore_checkpoint_path": null, "dataset_path": null,
    "feature_spec": "feature_spec.yaml", "dataset_type": "tf_raw", "data_parallel_input": false,
    "embedding_zeros_initializer": false, "embedding_trainable": true,
    "dist_strategy": "memory_balanced", "column_slice_threshold": 5000000000,
    "row_slice_threshold": 10000000000, "data_parallel_threshold": null,
    "cpu_offloading_threshold_gb": 75, "concat_embedding": false, "use_mde_embeddings": true,
    "amp": false, "loss_scale": 65536, "cpu": false, "xla": false, "run_eagerly": false,
    "tfdata_debug": false, "inter_op_parallelism": null, "intra_op_parallelism": null,
    "profiler_start_step": null, "profiled_rank": 1, "synthetic_dataset_use_feature_spec": false,
    "synthetic_dataset_train_batches": 64008, "synthetic_dataset_valid_batches": 1350,
    "synthetic_dataset_num_numerical_features": 13, "batch_size": 65536, "valid_batch_size": 65536,
    "bottom_mlp_dims": ["512", "256", "128"], "top_mlp_dims": ["1024", "1024", "512", "256", "1"],
    "embedding_dim": "128", "interaction": "dot_custom_cuda", "num_cross_layers": 3,
    "cross_layer_projection_dim": 512, "optimizer": "sgd", "learning_rate": 24, "beta1": 0.9,
    "beta2": 0.999, "warmup_steps": 8000, "decay_start_step": 48000, "decay_steps": 24000
}""")
DCNV2 = {"interaction": "cross", "optimizer": "adam", "learning_rate": 0.0001, "warmup_steps": 100}


def evaluations(result):
    return [
        int(step) for step in re.findall(r"Evaluated \d+ samples after step (\d+)", result.stdout)
    ]


@pytest.mark.parametrize(("network", "own"), [("dlrm", {}), ("dcnv2", DCNV2)])
def test_defaults_and_the_log(network, own):
    Path("dlrm_tf_log.json").write_text("an earlier run\n")
    given = {"dataset_type": "synthetic", "max_steps": 0, "synthetic_dataset_valid_batches": 0}
    arguments = [LAUNCHER, network, *(f"--{name}={value}" for name, value in given.items())]
    arguments += ["--synthetic-dataset-cardinalities", "9"]
    output = subprocess.run(
        arguments, capture_output=True, text=True, timeout=60, check=True
    ).stdout
    parameters, last = records()
    assert list(last) == ["timestamp", "datetime", "elapsedtime", "type", "step", "data"]
    assert (parameters["step"], last["step"], last["type"]) == ("PARAMETER", [], "LOG")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}", last["datetime"])
    expected = DEFAULTS | own | given
    assert {name: parameters["data"][name] for name in expected} == expected
    assert list(last["data"]) == ["throughput", "mean_step_time_ms", "auc", "validation_loss"]
    assert "dist_strategy" not in output


def test_splits_that_are_shorter_than_a_batch_are_still_used(one_hot):
    output = run(one_hot, batch_size=65536, valid_batch_size=None).stdout
    last = records()[-1]
    assert "step=1," in output
    assert "Evaluated 52 samples" in output
    assert last["data"]["throughput"] * last["data"]["mean_step_time_ms"] == pytest.approx(120e3)
    assert f"DLL {last['datetime']} - () throughput : " in output
    assert f"auc : {last['data']['auc']:.6f}  validation_loss : " in output


def test_max_steps_is_exact_across_epochs_and_ends_in_an_evaluation(one_hot):
    result = run(one_hot, epochs=9, max_steps=5)
    assert progress(result, "step") == [1, 2, 3, 4, 5]
    assert evaluations(result) == [3, 5]
    assert "leave out the last 9 of 120 samples" in result.stdout


def test_evaluation_points(one_hot):
    points = [round(k * 5 / 2) + 1 for k in (1, 2)]
    result = run(one_hot, batch_size=20, epochs=2, evals_per_epoch=2)
    assert evaluations(result) == [*points, *(6 + point for point in points)]


def test_the_log_describes_the_saved_model_and_not_the_best_one(one_hot):
    result = run(one_hot, "dcnv2", epochs=30, save_checkpoint_path="out")
    logged = results()
    assert logged["validation_loss"] > min(map(float, re.findall(r", loss (\S+)", result.stdout)))
    run(one_hot, "dcnv2", mode="eval", restore_checkpoint_path="out")
    assert results() == {"auc": logged["auc"], "test_loss": logged["validation_loss"]}


def test_throughputs_follow_from_each_split_own_batch_and_steps(one_hot):
    result = run(one_hot, epochs=4, valid_batch_size=13)
    lines = re.findall(r"(\w*)throughput=(\S+)M, step_time=([\d.]+)", result.stdout)
    assert len(lines) == 12 + 4 * 4
    for prefix, millions, milliseconds in lines:
        batch = float(millions) * float(milliseconds) * 1e3
        bound = 0.051 * float(milliseconds) + 0.51 * float(millions)  # The printed digits.
        assert batch == pytest.approx(13 if prefix else 37, abs=bound)
    steps = [float(milliseconds) for prefix, _, milliseconds in lines if not prefix]
    assert results()["mean_step_time_ms"] == pytest.approx(np.mean(steps[2:]), abs=1e-3)


@pytest.mark.parametrize("batches", [1, 13])
def test_inference_reports_latencies_however_few_the_batches(one_hot, batches):
    result = run(one_hot, mode="inference", valid_batch_size=2, max_steps=batches)
    assert "the weights are random" in result.stderr
    kept = np.array(progress(result, "step_time")[-3:]) / 1e3
    expected = {"mean_inference_latency": kept.mean()}
    expected |= {f"p{q}_inference_latency": np.percentile(kept, q) for q in (90, 95, 99)}
    assert list(results()) == ["mean_inference_throughput", *expected, "auc"]
    assert {name: results()[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert results()["mean_inference_throughput"] == pytest.approx(
        2 / results()["mean_inference_latency"]
    )


def test_what_is_undefined_is_logged_as_null(tmp_path):
    result = run(make_data(tmp_path / "data", sizes=(5, 0)), max_steps=0)
    assert "the test split is empty" in result.stderr
    assert set(results().values()) == {None}


def test_tables_can_be_frozen(one_hot):
    before = trained(one_hot, "dcnv2", max_steps=0)
    after = trained(one_hot, "dcnv2", np=2, embedding_trainable=False)
    unchanged = {name for name in after if np.array_equal(after[name], before[name])}
    assert unchanged == {f"feature_{i}" for i in range(5)}


def test_synthetic_flags_decide_the_data(one_hot):
    lengths = {"synthetic_dataset_train_batches": 4, "synthetic_dataset_valid_batches": 2}
    shape = {
        "synthetic_dataset_cardinalities": "6,9",
        "synthetic_dataset_num_numerical_features": 20,
    }
    result = run(None, save_checkpoint_path="out", **lengths, **shape)
    assert "Evaluated 50 samples after step 4" in result.stdout
    assert np.load("out/dense/bottom_0_kernel.npy").shape == (24, 21)
    assert np.load("out/sparse/feature_1.npy").shape == (9, 10)

    spec = (one_hot.path / "feature_spec.yaml").read_text()
    Path("feature_spec.yaml").write_text(spec.replace('"hotness": 1', '"hotness": 2, "alpha": 1.2'))
    assert trained(None, dataset_path=".", **lengths)["feature_2"].shape == (40, 10)


def test_widths_from_a_file(one_hot):
    Path("widths.json").write_text("\ufeff[2, 3,\r\n 4, 5, 6]\r\n")
    weights = trained(one_hot, "dcnv2", embedding_dim="widths.json")
    assert [weights[f"feature_{i}"].shape[1] for i in range(5)] == [2, 3, 4, 5, 6]
    Path("widths.json").write_text("[2, 3.5]")
    result = run(one_hot, embedding_dim="widths.json", status=2)
    assert "'widths.json': item 2 must be a positive whole number, not 3.5" in result.stderr


def test_no_flag_is_ignored_in_silence(one_hot):
    assert run(one_hot).stderr == ""
    unused = dict.fromkeys(["xla", "run_eagerly", "tfdata_debug", "concat_embedding"], True)
    unused |= {"use_mde_embeddings": False, "loss_scale": 8, "inter_op_parallelism": 2}
    unused |= {"beta1": 0.5, "num_cross_layers": 1, "checkpoint_freq": 9, "profiled_rank": 0}
    unused |= {"synthetic_dataset_alpha": 1, "synthetic_dataset_train_batches": 3}
    errors = run(one_hot, np=2, **unused).stderr
    assert [name for name in unused if len(re.findall(f"--{name}.* no effect", errors)) != 1] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"top_mlp_dims": "8,2"}, "--top_mlp_dims must end in 1"),
        ({"bottom_mlp_dims": ""}, "--bottom_mlp_dims must list 1 to"),
        ({"embedding_dim": 9}, "the dot interaction needs equal widths"),
        ({"embedding_dim": "10,10"}, "gives 2 widths, but the data set has 5 tables"),
        ({"embedding_dim": "10,,x"}, "is not a positive width, a list of them, or a file"),
        ({"mode": "eval"}, "--mode eval needs --restore_checkpoint_path"),
        ({"dataset_path": None}, "--dataset_path is required"),
        ({"dataset_path": "nowhere"}, "nowhere"),
        ({"restore_checkpoint_path": "nowhere"}, "it does not exist"),
        ({"batch_size": 0}, "batch_size"),
        ({"learning_rate": "nan"}, "learning_rate"),
        ({"beta2": 1}, "must be below 1"),
        ({"log_path": "nowhere/log"}, "cannot write --log_path"),
        ({"predictions": "."}, "--predictions must name a plain file"),
        ({"profiler_start_step": 0, "profiled_rank": 2}, "the last rank is 1"),
        ({"cpu_offloading_threshold_gb": 0, "offload_dir": "nowhere"}, "is not a directory"),
    ],
)
def test_bad_usage_is_refused_once_and_before_training(one_hot, flags, message):
    result = run(one_hot, np=2, status=2, **flags)
    assert len([line for line in result.stderr.splitlines() if message in line]) == 1
    assert "step=" not in result.stdout


def test_tfrecords_without_their_flag_are_refused_with_its_name(tmp_path):
    data = make_data(tmp_path / "data", longest=3)
    errors = run(data, status=2, dataset_type=None).stderr
    assert "give --dataset_type split_tfrecords" in errors


def test_the_ranks_of_np_print_the_lines_of_a_single_process(one_hot):
    lines = run(one_hot, np=2).stdout.splitlines()
    assert lines[0].startswith("Using the CPU: ")
    assert lines[1].startswith("table")
    assert lines[-1].startswith("DLL ")


def test_an_id_out_of_range_on_one_rank_ends_the_job(tmp_path):
    data = make_data(tmp_path / "data", sizes=(1100, 52))
    ids = np.fromfile(data.path / "train/c2.bin", np.int32)
    ids[300] = 40  # Not among the samples that ranks compare at the start.
    ids.tofile(data.path / "train/c2.bin")
    assert "c2.bin" in run(data, np=3, status=2).stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_profiler_traces_a_hundred_steps(one_hot, ranks):
    run(one_hot, np=ranks, epochs=40, profiler_start_step=4)
    events = json.loads(Path("logdir/trace.json").read_text())["traceEvents"]
    steps = [event for event in events if event["name"] == "step"]
    assert [event["args"]["step"] for event in steps] == list(range(4, 104))
    assert {event["pid"] for event in events} == {ranks - 1}
    assert {"look up", "update dense layers", "update tables"} < {each["name"] for each in events}
    assert "no trace was written" in run(one_hot, np=ranks, profiler_start_step=4).stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_gets_a_progress_bar(one_hot, ranks):
    screen, terminal = pty.openpty()
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    subprocess.run(command(one_hot, np=ranks), stderr=terminal, timeout=60, check=True, **quiet)
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
        while chunk := stream.read(4096):
            shown += chunk
    assert b"train [########                ] 1/3" in shown
    assert shown.endswith(b"\r\x1b[K")


@pytest.mark.skipif(not ADULT.exists(), reason="ROUNDEL_TEST_DATA has no census data")
def test_the_commands_in_the_manual_learn_the_census_data():
    names = ",".join(f"column_{i}" for i in range(14)) + ",clicked\n"
    Path("clicks.csv").write_text(names + (ADULT / "adult.data").read_text())
    new = (ADULT / "adult.test").read_text().split("\n", 1)[1]
    Path("new.csv").write_text(names + new)
    labels = [">" in line for line in new.splitlines() if line]
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/recommender.md").read_text(), re.S)[1]
    for network in ("dlrm", "dcnv2"):
        for line in script.replace("dlrm", f"{network} --seed 1").splitlines():
            program, *arguments = shlex.split(line)
            assert program == "roundel"
            subprocess.run(
                [LAUNCHER, *arguments], stdout=subprocess.DEVNULL, timeout=120, check=True
            )
        assert roc_auc_score(labels, pd.read_csv("scores.csv")["score"]) >= 0.905
