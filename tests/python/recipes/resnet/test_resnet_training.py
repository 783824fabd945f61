"""Whole runs. Most have a tiny backbone, as ResNet-50 takes long to build and to trace."""

import ast
import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import roundel
from harness import ROOT, environment, launch, python_with
from roundel.errors import UsageError
from roundel.recipes.resnet import checkpoints
from small_disk import small_disk
from tests.python.recipes.resnet import support
from tests.python.recipes.resnet.support import run_tiny, small_run

FIXTURE = Path(__file__).parent / "fixtures" / "model.ckpt-0003.npz"
LARS = {"model.optimizer.name": "lars"}
TIME_HISTORY = (
    r"I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.py:\d+\] "
    r"TimeHistory: \d+\.\d\d seconds, \d+\.\d\d examples/second between steps (\d+) and (\d+)\n"
)


def statistics_in(output):
    return ast.literal_eval(re.search(r"Run stats:\n.*?(\{.*\})", output)[1])


def arrays_of(folder, epoch):
    return checkpoints.read(checkpoints.path_for(folder, epoch)).arrays


@pytest.fixture(scope="module")
def finished(job, colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    histograms = {"train.tensorboard.write_model_weights": True}
    outcomes = job.run(run_tiny, [*small_run(colours, folder, histograms), "--log_steps=10"])
    assert [each.status for each in outcomes] == [0, 0], outcomes
    return folder, outcomes


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def test_a_run_learns_and_reports(finished):
    folder, outcomes = finished
    for outcome in outcomes:
        assert re.findall(TIME_HISTORY, outcome.output) == [("0", "10"), ("10", "20")]
    assert "batch 4 a rank and 8 in all, 3 epoch(s) of 8 steps" in outcomes[0].output
    assert "Run stats" not in outcomes[1].output
    statistics = statistics_in(outcomes[0].output)
    assert (statistics["accuracy_top_1"], statistics["eval_examples"]) == (1, 23)
    assert len(statistics.pop("step_timestamp_log")) == 3
    assert json.loads((folder / "metrics.json").read_text()) == statistics
    assert checkpoints.epochs_in(folder) == [1, 2, 3]


def test_tensorboard_shows_the_curves(job, finished):
    def curves(run):
        import tensorflow as tf
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(finished[0] / run)).Reload()
        return {
            tag: {each.step: tf.make_ndarray(each.tensor_proto) for each in events.Tensors(tag)}
            for tag in events.Tags()["tensors"]
        }

    train, validation = job.run(curves, "train")[0], job.run(curves, "validation")[0]
    assert train["learning_rate"][9] == pytest.approx(0.0999 * (16 / 17) ** 2 + 0.0001)
    assert list(train["epoch_loss"]) == list(train["logits/kernel"]) == [1, 2, 3]
    loss = statistics_in(finished[1][0].output)["eval_loss"]
    assert validation["epoch_loss"][3] == pytest.approx(loss)


def loss_of_saved_model(path, data):
    """Without the recipe's code. The centre of these images is 2 pixels wide."""
    import keras
    import tensorflow as tf

    records = tf.data.TFRecordDataset(str(data / "validation-00000-of-00001"))
    features = [tf.train.Example.FromString(each.numpy()).features.feature for each in records]
    images = np.stack([tf.io.decode_jpeg(f["image/encoded"].bytes_list.value[0]) for f in features])
    labels = [each["image/class/label"].int64_list.value[0] - 1 for each in features]
    is_keras = path.suffix == ".keras"
    saved = keras.models.load_model(path) if is_keras else tf.saved_model.load(str(path))
    probabilities = (saved if is_keras else saved.serve)(
        tf.image.resize(images[:, 5:7, 7:9], (8, 8))
    )
    return -np.log(probabilities.numpy()[range(len(labels)), labels]).mean()


def test_the_saved_and_exported_models_are_the_one_that_was_scored(job, colours, finished, copy):
    reported = statistics_in(finished[1][0].output)["eval_loss"]
    decayed = ("conv/kernel", "logits/kernel", "logits/bias")
    l2 = 1e-4 * sum(np.square(arrays_of(copy, 3)[f"model/{name}"]).sum() for name in decayed)
    flags = ["--mode=export_only", f"--config_file={copy}/params.yaml", f"--model_dir={copy}"]
    outcome = job.run(run_tiny, [*flags, f"--params_override=export.destination={copy}/served"])[0]
    assert outcome.status == 0, outcome.output
    for name in ("model.keras", "served"):
        loss = job.run(loss_of_saved_model, copy / name, colours)[0]
        assert loss + l2 == pytest.approx(reported, rel=1e-4)


def test_the_model_gives_one_answer_in_a_call_and_as_onnx(job, finished, tmp_path):
    def answers():
        import keras
        import onnxruntime

        from roundel.export import cli

        if roundel.rank() != 0:
            return None
        file = str(tmp_path / "model.onnx")
        assert cli.main(["--model-dir", str(finished[0]), "--output", file]) == 0
        images = np.random.default_rng(0).uniform(0, 255, (5, 8, 8, 3)).astype(np.float32)
        model = keras.saving.load_model(finished[0] / "model.keras")
        served = onnxruntime.InferenceSession(file).run(None, {"images": images})[0]
        return model(images).numpy(), served, model.predict(images, verbose=0)

    called, served, predicted = job.run(answers)[0]
    np.testing.assert_allclose([called, served], [predicted] * 2, atol=1e-5)


def test_a_killed_run_resumes_to_the_same_bits(job, colours, finished, tmp_path):
    arguments = small_run(colours, tmp_path)
    program = python_with("tensorflow"), support.__file__
    killed = launch(2, *program, *arguments, env=support.TENSORFLOW)
    assert "killed by SIGKILL" in killed.stderr
    assert checkpoints.epochs_in(tmp_path) == [1]
    assert len(list(tmp_path.glob(".partial*"))) == 1

    outcome = job.run(run_tiny, [*arguments, "--log_steps=16"])[0]
    assert "Resuming after epoch 1" in outcome.output
    assert re.findall(TIME_HISTORY, outcome.output) == [("0", "16")]
    assert list(tmp_path.glob(".partial*")) == []
    np.testing.assert_equal(arrays_of(tmp_path, 3), arrays_of(finished[0], 3))


def test_a_checkpoint_of_format_1_still_resumes(job, colours, tmp_path):
    shutil.copy(FIXTURE, tmp_path)
    outcome = job.run(run_tiny, small_run(colours, tmp_path))[0]
    assert "Resuming after epoch 3" in outcome.output
    assert statistics_in(outcome.output)["accuracy_top_1"] == 1
    assert arrays_of(tmp_path, 3)["optimizer/iteration"] == 24


def test_damaged_and_newer_checkpoints_are_refused(tmp_path, monkeypatch):
    path, content = tmp_path / FIXTURE.name, FIXTURE.read_bytes()
    kernel = content.index(arrays_of(FIXTURE.parent, 3)["model/conv/kernel"].tobytes())
    flipped = content[:kernel] + bytes([content[kernel] ^ 1]) + content[kernel + 1 :]
    for damaged in (b"", content[:-30], flipped):
        path.write_bytes(damaged)
        with pytest.raises(UsageError, match=r"0003\.npz is damaged"):
            checkpoints.read(path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "VERSION", 2)
        checkpoints.write(path, checkpoints.Checkpoint(3, {}, {}))
    with pytest.raises(UsageError, match="has format version 2, and this Roundel reads version 1"):
        checkpoints.read(path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_another_run_cannot_spoil_a_folder(job, colours, copy):
    before = contents(copy)
    outcomes = job.run(run_tiny, small_run(colours, copy, LARS))
    assert [each.status for each in outcomes] == [2, 2]
    assert "model.optimizer.name is lars, but" in outcomes[0].output
    assert outcomes[1].output == ""
    synthetic = {"train_dataset": {"builder": "synthetic", "num_examples": 17}}
    outcomes = job.run(run_tiny, small_run(colours, copy, synthetic))
    assert "train_dataset.builder is synthetic, but" in outcomes[0].output
    with (copy / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another run is writing" in job.run(run_tiny, small_run(colours, copy))[0][1]
    assert contents(copy) == before


def test_starting_afresh_in_bfloat16_on_synthetic_data_keeps_the_earlier_run(job, copy):
    before = contents(copy)
    synthetic = {"builder": "synthetic", "num_examples": 17}
    overrides = {
        "train_dataset": synthetic | {"dtype": "bf16"},
        "validation_dataset": synthetic,
        "train": {"epochs": 1, "resume_checkpoint": False},
    }
    outcome = job.run(run_tiny, small_run("", copy, LARS, overrides))[0]
    assert "in bfloat16: batch 4 a rank and 8 in all, 1 epoch(s) of 2 steps" in outcome.output
    assert statistics_in(outcome.output)["eval_examples"] == 17
    assert checkpoints.epochs_in(copy) == [1]
    assert contents(copy / "previous-1") | {".lock": b""} == before


def test_a_users_files_in_a_folder_without_checkpoints_are_kept(job, colours, tmp_path):
    theirs = {"params.yaml": "# Mine.\n", "model.keras": "another", ".lock": "a note"}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    settings = {"train": {"epochs": 1, "steps": 1}, "evaluation.skip_eval": True}
    assert job.run(run_tiny, small_run(colours, tmp_path, settings))[0].status == 0
    assert (tmp_path / ".lock").read_text() == theirs.pop(".lock")
    assert {each.name: each.read_text() for each in tmp_path.glob("previous-1/*")} == theirs


def test_a_restart_takes_up_only_its_own_fresh_start(job, colours, copy):
    def attempt(epochs):
        afresh = {"train": {"epochs": epochs, "resume_checkpoint": False}}
        with mock.patch.dict(os.environ, ROUNDEL_LAUNCH_ID="x", ROUNDEL_RESTART_COUNT=str(epochs)):
            return run_tiny(small_run(colours, copy, afresh))

    # Attempt 0 died before it had touched the folder.
    assert "starting afresh" in job.run(attempt, 1)[0].output
    assert "Resuming after epoch 1" in job.run(attempt, 2)[0].output
    assert checkpoints.epochs_in(copy) == [1, 2]
    assert checkpoints.epochs_in(copy / "previous-1") == [1, 2, 3]


def test_a_full_disk_ends_all_ranks_and_spares_what_was_saved(job, colours, finished, tmp_path):
    run, earlier = tmp_path / "run", finished[0]
    no_board = {"train.callbacks.enable_tensorboard": False}
    with small_disk(job, tmp_path) as disk:
        disk.on_rank_0(lambda: shutil.copytree(earlier, run))
        before = disk.files("run/model.*")
        for name, overrides in {
            "train": [{"train.epochs": 4, "train.tensorboard.write_model_weights": True}],
            "model.ckpt-0004.npz": [{"train.epochs": 4}, no_board],
            "model.keras": [no_board],
        }.items():
            disk.leave(4096)  # For params.yaml.
            outcomes = job.run(run_tiny, small_run(colours, run, *overrides))
            assert [each.status for each in outcomes] == [1, 1]
            assert outcomes[0].output.endswith(f"{run / name}: No space left on device\n")
            assert disk.files("run/model.*") == before
        flags = ["--mode=export_only", f"--params_override=export.destination={run}/served"]
        outcomes = job.run(run_tiny, [*small_run(colours, run), *flags])
        assert [each.status for each in outcomes] == [1, 1]
        assert outcomes[0].output.endswith(f"{run}/served: No space left on device\n")
        assert disk.files("run/.partial*") == disk.files("run/.partial*/*") == {}


def test_divergence_stops_all_ranks_and_saves_nothing(job, colours, tmp_path):
    overrides = {"model.learning_rate.initial_lr": 1e30, "runtime.run_eagerly": True}
    outcomes = job.run(run_tiny, small_run(colours, tmp_path, overrides))
    assert [each.status for each in outcomes] == [1, 1]
    assert "training diverged by step 8" in outcomes[0].output
    assert checkpoints.epochs_in(tmp_path) == []


def test_a_bad_training_record_stops_all_ranks(job, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    job.run(lambda: roundel.rank() or support.write_records(data / "train-9", [(b"junk", 1)]))
    outcomes = job.run(run_tiny, small_run(data, tmp_path / "run", {"runtime.run_eagerly": True}))
    assert [each.status for each in outcomes] == [2, 2]
    assert f"{data}/train-9, record 1: Unknown image file format" in outcomes[0].output


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [
        {"runtime.enable_xla": True},
        {"train_dataset.dtype": "float16"},
        {"train_dataset.dtype": "float16", "runtime.loss_scale": "dynamic"},
        {"train_dataset.dtype": "bfloat16", "model.optimizer.moving_average_decay": 0.5},
        {
            "model.optimizer": {"name": "adamw", "lookahead": True},
            "validation_dataset.image_size": 9,
        },
        {"model.optimizer.name": "rmsprop", "runtime.dataset_num_private_threads": 1},
    ],
    ids=json.dumps,
)
def test_other_settings_learn_and_resume(job, colours, tmp_path, overrides):
    for epochs in (2, 3):
        outcome = job.run(
            run_tiny, small_run(colours, tmp_path, overrides, {"train.epochs": epochs})
        )
        assert outcome[0].status == 0, outcome[0].output
    assert "Resuming after epoch 2" in outcome[0].output
    assert statistics_in(outcome[0].output)["accuracy_top_1"] > 0.9


def run_command(*command, timeout):
    result = subprocess.run(
        list(map(str, command)), env=environment(), capture_output=True, text=True, timeout=timeout
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


BRIEF = (
    "--config_file=dummy",
    "--params_override=train.epochs=1,train.steps=1,evaluation.skip_eval=true",
    "--params_override=train_dataset: {image_size: 8, batch_size: 2, dtype: float32}",
    *("--run_eagerly", "--log_steps=1"),
)


@pytest.mark.long
def test_np_starts_ranks_that_train_resnet_50():
    output = run_command(sys.executable, "-m", "roundel", "resnet", "-np", 2, *BRIEF, timeout=300)
    assert re.findall(TIME_HISTORY, output) == [("0", "1")] * 2
    assert output.count("note: there is no --model_dir") == 1


@pytest.mark.long
def test_the_script_runs_under_mpirun_on_two_hosts(cluster, tmp_path):
    mpirun = cluster.mpirun("mpich", {"a": 1, "b": 1}, environment())
    script = ROOT / "examples/classifier_trainer.py"
    flags = ["--mode=train_and_eval", "--model_type=resnet", "--dataset=imagenet", "--data_dir=."]
    output = run_command(
        *mpirun, sys.executable, script, *flags, f"--model_dir={tmp_path}", *BRIEF, timeout=500
    )
    assert re.findall(TIME_HISTORY, output) == [("0", "1")] * 2
    assert checkpoints.epochs_in(tmp_path) == [1]
    assert len(list((tmp_path / "train").iterdir())) == 1  # The hosts share the folder.


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_resnet_50_learns_fashion_mnist(tmp_path):
    run_command(sys.executable, ROOT / "examples/fashion_mnist_records.py", tmp_path, timeout=600)
    output = run_command(
        *(sys.executable, "-m", "roundel", "resnet", "-np=2", f"--data_dir={tmp_path}"),
        f"--config_file={ROOT / 'examples/fashion_mnist.yaml'}",
        timeout=3000,
    )
    statistics = statistics_in(output)
    assert statistics["eval_examples"] == 10_000
    assert statistics["accuracy_top_1"] > 0.5  # Chance gives 0.1 and 0.5.
    assert statistics["accuracy_top_5"] > 0.9
