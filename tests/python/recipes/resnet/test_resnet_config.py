import subprocess
import sys

import pytest
import yaml

from harness import ROOT, environment
from roundel.errors import UsageError
from roundel.recipes.resnet import cli, sources
from tests.python.recipes.resnet.support import configured

# The shape of the files that classifier_trainer.py's users have.
EXISTING = """
runtime:
  distribution_strategy: 'mirrored'
  num_gpus: 1
train_dataset: &data
  name: 'imagenet2012'
  data_dir: None
  builder: 'records'
  split: 'train'
  num_examples: 1281167
  batch_size: 256
  use_per_replica_batch_size: True
  dtype: 'bfloat16'
  one_hot: False
  mean_subtract: False
  standardize: False
validation_dataset:
  <<: *data
  split: 'validation'
  num_examples: 50000
model:
  name: 'resnet'
  model_params: {rescale_inputs: True}
  optimizer: {name: 'momentum', momentum: 0.9, decay: 0.9, epsilon: 0.001,
              moving_average_decay: 0., lookahead: False}
  loss: {label_smoothing: 0.1}
train:
  callbacks: {enable_checkpoint_and_export: True}
  resume_checkpoint: True
  epochs: 90
evaluation:
  epochs_between_evals: 1
"""


@pytest.fixture
def printed(capsys):
    def settings(*arguments):
        assert cli.main([*map(str, arguments), "--print_config"]) == 0, capsys.readouterr().err
        return yaml.safe_load(capsys.readouterr().out)

    return settings


def test_an_existing_file_is_the_shipped_recipe(tmp_path, printed):
    (tmp_path / "theirs.yaml").write_text(EXISTING)
    theirs = printed(f"--config_file={tmp_path / 'theirs.yaml'}")
    assert theirs["train_dataset"]["data_dir"] is None
    assert theirs["validation_dataset"]["num_examples"] == 50000
    for section in ("train_dataset", "validation_dataset"):
        theirs[section]["num_examples"] = None
    assert theirs == printed("--config_file=imagenet")
    assert list(configured(EXISTING, {"model_dir": "m"}).notices()) == []


def test_shipped_configurations(printed):
    real, dummy, lars = (printed("--config_file", name) for name in ("imagenet", "dummy", "lars"))
    assert (lars["model"]["optimizer"]["name"], real["model"]["optimizer"]["name"]) == (
        "lars",
        "momentum",
    )
    for section in ("train_dataset", "validation_dataset"):
        assert lars[section] == real[section]
        real[section]["builder"] = "synthetic"
    assert dummy == real
    for path in [*sources.SHIPPED.iterdir(), ROOT / "examples/fashion_mnist.yaml"]:
        assert list(configured(str(path), {"model_dir": "m"}).notices()) == []


def test_flags_beat_overrides_and_those_beat_files(tmp_path, printed):
    (tmp_path / "a.yaml").write_text(
        "train: {epochs: 5, steps: 6, time_history: {log_steps: 7}}\ntrain_dataset.data_dir: file"
    )
    common = "-config-file", tmp_path / "a.yaml", "--params_override", '{"train": {"epochs": 8}}'
    result = printed(*common, "--data-dir=flag", "--model_type=ResNet", "--dataset=ImageNet")
    assert [result["train"][key] for key in ("epochs", "steps")] == [8, 6]
    assert result["train"]["time_history"] == {"log_steps": 7}
    assert result["train_dataset"]["data_dir"] == result["validation_dataset"]["data_dir"] == "flag"
    result = printed(*common, "--log_steps=9", "--run_eagerly")
    assert (result["train"]["time_history"]["log_steps"], result["runtime"]["run_eagerly"]) == (
        9,
        1,
    )
    assert not printed("--params_override=runtime.run_eagerly=true", "--norun_eagerly")["runtime"][
        "run_eagerly"
    ]


@pytest.mark.parametrize(
    "text",
    [
        "train: {epochs: 3, metrics: [top_5, acc]}",
        '{\n\t"train": {"epochs":3, "metrics":["top_5","acc"]}\n}',
        "train.epochs=3,train.metrics=[top_5,acc]",
        "---\ntrain:\r\n  epochs: '3'\r\n  metrics:\r\n  - TOP_5\r\n  - acc\r\n---\n",
    ],
)
@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
def test_forms_of_an_override(text, encoding, tmp_path):
    if encoding and "=" not in text:
        (tmp_path / "o.yaml").write_bytes(text.encode(encoding))
        text = str(tmp_path / "o.yaml")
    config = configured(text)
    assert (config["train.epochs"], config["train.metrics"]) == (3, ["top_5", "accuracy"])


def test_the_key_decides_what_a_value_means():
    config = configured(
        "model.optimizer.epsilon: 1e-4\nmodel_dir: no\nruntime.distribution_strategy: off\n"
        "train.epochs: 010\ntrain_dataset.num_examples: 1_281_167"
    )
    keys = "model.optimizer.epsilon", "model_dir", "train.epochs", "train_dataset.num_examples"
    assert [config[key] for key in keys] == [0.0001, "no", 10, 1281167]


@pytest.mark.parametrize("name", ["imagenet", "lars"])
def test_saved_settings_give_the_same_run(name):
    config = configured(name, {"model_dir": "caf\u00e9: #1", "train_dataset.data_dir": "none/"})
    assert configured(config.as_yaml()).as_yaml() == config.as_yaml()
    assert configured(config.given_as_json()).as_yaml() == config.as_yaml()
    assert list(configured(config.as_yaml()).notices()) == []


def test_lars_has_defaults_of_its_own():
    keys = "optimizer.weight_decay", "optimizer.epsilon", "model_params.use_l2_regularizer"
    lars, adam = (configured({"model.optimizer.name": name}) for name in ("lars", "adam"))
    assert [lars[f"model.{key}"] for key in keys] == [0.0002, 0, False]
    assert [adam[f"model.{key}"] for key in keys] == [None, 0.001, True]


def test_settings_without_effect_are_named():
    config = configured(
        "model_dir=m,runtime.num_gpus=8,model.optimizer.beta_1=0.5,model.optimizer.momentum=0.5,"
        "model.learning_rate.name=cosine_with_warmup,model.learning_rate.initial_lr=3"
    )
    idle = "model.learning_rate.initial_lr, model.optimizer.beta_1, runtime.num_gpus"
    assert list(config.notices()) == [f"no effect in this run: {idle}"]


def test_a_forgotten_value_is_pointed_out():
    assert list(configured("model_dir: m\nmodel.optimizer.name:").notices()) == [
        "model.optimizer.name has no value, so it is momentum"
    ]


LAUGHS = "train: {<<: [&a0 {epochs: 1}, " + "".join(
    f"&a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}, " for n in range(9)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  epoch: 3", ":2:3: unknown key 'train.epoch'; did you mean epochs?"),
        ("train:\nepochs: 3", ":2:1: unknown key 'epochs'; did you mean train.epochs?"),
        ("train:\n  epochs: 2.5", ":2:11: train.epochs must be a whole number from 1 to 9999"),
        ("train_dataset.num_examples: 50.000", ":1:29: train_dataset.num_examples must be a whole"),
        ("train:\n  epochs: [1]", ":2:11: train.epochs must be a single value, not a list"),
        ("train: 3", ":1:8: train must hold lines of the form"),
        ("train:\n  epochs: 1\n  epochs: 2", ":3:3: 'epochs' was already given on line 2"),
        ("train:\n\tepochs: 1", ":2:2: YAML is indented with spaces, not tabs"),
        ("mode: train", ":1:7: mode must be one of train_and_eval, export_only, not 'train'"),
        (
            "model.loss.label_smoothing: 0,1",
            "must be a number of at least 0 and below 1, not '0,1'",
        ),
        ("model.learning_rate.initial_lr: .nan", "must be a number of at least 0, not '.nan'"),
        ("model.learning_rate.boundaries: [1]", ":1:1: model.learning_rate.boundaries leaves 1 b"),
        ("model.learning_rate.boundaries: [3, 2, 1]", "must increase"),
        ("model.learning_rate.name: exponential", "needs model.learning_rate.decay_epochs"),
        ("model.num_classes: 5\ntrain_dataset.num_classes: 6", ":1:1: model.num_classes is 5, but"),
        (
            "model.model_params.rescale_inputs: true\ntrain_dataset.standardize: true",
            ":2:1: train_dataset.standardize and model.model_params.rescale_inputs would both",
        ),
        ("# nothing\n", ": the file has no settings"),
        ("runtime.tpu: pod", "Roundel does not run on TPUs"),
        ("model_dir: gs://bucket/run", "must be a path in the file system"),
        ("mode: export_only\n---\nmode: export_only", ":3:1: a second document"),
        ("train: \1", ":1:8: this is not a text file"),
        ('{"train": {"epochs": 3}},', ":1:25: this is not YAML"),
        ("model_dir: 'run\ntrain.epochs: 3\n", "a quote is never closed"),
        pytest.param("train: " + "[" * 100_000, "deeper than the limit of 32 levels", id="deep"),
        pytest.param("#" * 2**20 + "\n", "limit of 1 MiB", id="long"),
        pytest.param(LAUGHS + "]}", "exceeds the limit of 32 MiB", id="aliases"),
        ("train: &loop {<<: *loop}", "an alias contains itself"),
    ],
)
def test_a_wrong_file_is_refused_with_place_and_cause(text, message, tmp_path):
    path = tmp_path / "wrong.yaml"
    path.write_text(text)
    with pytest.raises(UsageError) as caught:
        configured(str(path))
    assert str(caught.value).lstrip("'").startswith(str(path))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--data_dir is needed"),
        (["stray"], "unrecognized arguments: stray"),
        (["--mode=eval"], "--mode must be one of train_and_eval, export_only, not 'eval'"),
        (["--model_type=efficientnet"], "--model_type must be resnet"),
        (["--dataset=cifar10"], "--dataset must be imagenet"),
        (["--log_steps=0"], "--log_steps must be a whole number"),
        (["-np", "0"], "-np must be a whole number from 1 to 512"),
        (["--config_file=absent"], "the shipped configurations are dummy, imagenet, lars"),
        (["--data_dir=absent"], "--data_dir: train_dataset.data_dir is absent, which is not a"),
        (["--data_dir=.", "-np=2"], "which has no files named train*"),
        (["--mode=export_only", "--model_dir=."], "export.destination is needed"),
        (
            ["--mode=export_only", "--model_dir=.", "--params_override=export.destination=m.keras"],
            "has no checkpoint to export",
        ),
        (["--config_file=dummy", "--model_dir=note.txt/m"], "cannot use note.txt/m as --model_dir"),
        (["--params_override=export.destination=note.txt"], "something else is in the way"),
        (
            [
                *("-np=3", "--config_file=dummy"),
                "--params_override=train_dataset.use_per_replica_batch_size=no",
            ],
            "dummy:4:3: train_dataset.batch_size is 256 for all ranks together",
        ),
    ],
)
def test_bad_usage_gives_status_2(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.execv", lambda *_: pytest.fail("the ranks were started"))
    (tmp_path / "note.txt").write_text("kept")
    assert cli.main(arguments) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["note.txt"]


@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--data_dir=/absent", 2)])
def test_help_and_errors_import_no_framework(flag, status):
    command = [sys.executable, "-Ximporttime", ROOT / "examples/classifier_trainer.py", flag]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "roundel.recipes.resnet.cli" in imported
    assert not imported & {"keras", "tensorflow", "torch", "jax"}
