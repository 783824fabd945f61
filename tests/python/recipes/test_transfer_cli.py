"""What the commands do before they need a framework."""

import json
import shutil
import sys

import pytest

from roundel.errors import UsageError
from roundel.recipes import framework, parsers
from roundel.recipes.inference.benchmark import summarise
from roundel.recipes.models.catalog import find_source
from roundel.recipes.models.description import Description, find_saved_model
from roundel.recipes.starting import launcher_flags
from tests.python.recipes import kit

TRAIN = ["train", "--model-name", "resnet18", "--dataset-dir", "d", "--output-dir", "o"]
SAVED = kit.FIXTURES / "saved-1"


def test_help_lists_and_usage_errors_load_no_framework():
    program = """
import sys
from roundel.recipes import cli, script
for name in ("train", "eval", "predict", "benchmark", "list"):
    assert cli.main([name, "--help"]) == 0
    assert cli.main([name, "--nonsense"]) == 2
assert cli.main(["list", "models"]) == 0
assert script.main([]) == 2
assert not {"keras", "tensorflow", "torch", "jax", "matplotlib", "PIL"} & set(sys.modules)
"""
    result = kit.shell(sys.executable, "-c", program)
    assert result.status == 0, result.err


def test_the_benchmark_of_a_named_model_follows_keras_backend(monkeypatch):
    def refuse(name):
        raise UsageError(f"chose {name}")

    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setattr(framework, "choose", refuse)
    assert "chose pytorch" in kit.here("benchmark", "--model-name", "ResNet50").err


def test_lists():
    assert kit.here("list", "use_cases").out == "image_classification\ntext_classification\n"
    assert kit.here("list", "frameworks").out == "tensorflow\npytorch\njax\n"
    lines = kit.here(
        "list", "models", "-f", "pytorch", "--use_case", "text_classification"
    ).out.split("\n")
    assert lines[:3] == ["-" * 30, "TEXT CLASSIFICATION", "-" * 30]
    assert "google_bert_uncased_L-2_H-128_A-2 (PyTorch model from Hugging Face)" in lines
    assert "image_size: 600" in kit.here("list", "models", "--verbose").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quantize"], "Roundel does not offer it"),
        (["train"], "required: --output-dir, --model-name"),
        ([*TRAIN, "stray"], "unrecognized arguments: stray"),
        ([*TRAIN, "--epoch", "2"], "unrecognized arguments: --epoch"),
        ([*TRAIN, "--epochs", "0"], "--epochs: must be a whole number from 1"),
        ([*TRAIN, "--learning-rate", "nan"], "must be a number"),
        ([*TRAIN, "--use-case", "text_generation"], "'text_generation' is not offered"),
        ([*TRAIN, "--lora_rank", "8"], "belongs to text generation"),
        ([*TRAIN, "--cutpaste"], "belongs to anomaly detection"),
        ([*TRAIN, "--ipex-optimize", "-f", "jax"], "is for PyTorch"),
        ([*TRAIN, "--dataset-catalog", "torchvision"], "torchvision is not offered"),
        ([*TRAIN, "--validation-file", "v.csv"], "--validation-file needs --dataset-file"),
        ([*TRAIN, "--dataset-name", "a", "--dataset-file", "b"], "not both"),
        ([*TRAIN, "--class-names", "a,a"], "distinct names"),
        ([*TRAIN, "--encoding", "rot13"], "not a text encoding"),
        ([*TRAIN, "--nnodes", "2"], "needs a --hostfile"),
        ([*TRAIN, "--hostfile", "missing"], "missing is not a file"),
        ([*TRAIN, "-np", "3", "--nproc_per_node", "2"], "-np 3 is not"),
        (["eval", "--model-dir", "missing", "--dataset-dir", "d"], "missing does not exist"),
        (["benchmark"], "either --model-dir or --model-name"),
        (["benchmark", "--model-dir", SAVED, "--image-size", "64"], "needs --model-name"),
        (["list", "frameworks", "--verbose"], "is for `list models`"),
    ],
)
def test_usage_errors(arguments, message):
    result = kit.here(*arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", None),
        ("-np 3", "-np 3"),
        ("-d --use_horovod --nproc_per_node 2", "-np 2"),
        ("-d --hostfile F", "-np 1 --hostfile=F --nnodes 1 --nproc-per-node 1"),
        ("--hostfile F -np 6", "-np 6 --hostfile=F"),
        ("--hostfile F --nnodes 2 -np 6", "-np 6 --hostfile=F --nnodes 2 --nproc-per-node 3"),
        ("-np 2 --hvd-start-timeout 9", "-np 2 --start-timeout 9.0"),
        ("-np 2 --max_restarts 3", "-np 2 --max-restarts 3"),
        ("--max-restarts 3", "-np 1 --max-restarts 3"),
        ("--max-restarts 0", None),
    ],
)
def test_what_the_launcher_is_asked(tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "F").touch()
    asked = launcher_flags(parsers.train("tlt").parse([*TRAIN[1:], *flags.split()]))
    assert (asked and " ".join(asked)) == expected


@pytest.mark.parametrize(
    ("name", "listed", "origin"),
    [
        (
            "https://tfhub.dev/google/efficientnet/b1/feature-vector/1",
            "efficientnet_b1",
            "EfficientNetB1",
        ),
        (
            "https://tfhub.dev/google/imagenet/resnet_v2_50/feature_vector/5",
            "resnet_v2_50",
            "ResNet50V2",
        ),
        (
            "https://tfhub.dev/google/imagenet/efficientnet_v2_imagenet1k_s/feature_vector/2",
            "efficientnetv2-s",
            "EfficientNetV2S",
        ),
        (
            "https://tfhub.dev/tensorflow/small_bert/bert_en_uncased_L-4_H-256_A-4/2",
            "google_bert_uncased_L-4_H-256_A-4",
            "google/bert_uncased_L-4_H-256_A-4",
        ),
        ("bert-base-uncased", "bert-base-uncased", "google-bert/bert-base-uncased"),
        ("hf://timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
    ],
)
def test_model_names(name, listed, origin):
    source = find_source(name)
    assert (source.name, source.application or source.repository) == (listed, origin)


def test_unknown_model_names():
    with pytest.raises(UsageError, match=r"did you mean .*efficientnet_b0"):
        find_source("EfficientNet-B0")
    with pytest.raises(UsageError, match="not the TF Hub address of a listed model"):
        find_source("https://tfhub.dev/google/efficientnet/b10/feature-vector/1")


def test_bad_data_on_ranks_is_one_message_and_status_2(tmp_path):
    (tmp_path / "only").mkdir()
    (tmp_path / "only" / "a.png").touch()
    flags = "--dataset-dir", tmp_path, "--output-dir", tmp_path / "out"
    result = kit.shell(*kit.TLT, "train", "--model-name", "MobileNet", *flags, "-np", 2)
    assert result.status == 2
    assert result.err.count("needs two classes or more") == 1
    assert "Traceback" not in result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [(404, 2, "neither a folder nor a model"), (403, 1, "cannot download nobody/model")],
)
def test_a_model_that_the_hub_refuses(tmp_path, code, status, message):
    with kit.refusing_hub(code, tmp_path) as env:
        result = kit.shell(*kit.ROUNDEL, "benchmark", "--model-name", "nobody/model", env=env)
    assert result.status == status
    assert message in result.err


def test_the_newest_version_is_found(tmp_path):
    for version in ("2", "10"):
        shutil.copytree(SAVED, tmp_path / "model" / version)
    newest = tmp_path / "model" / "10"
    for given in (tmp_path, newest.parent, newest, newest / "model.keras"):
        assert find_saved_model(given) == newest
    shutil.copytree(newest, tmp_path / "other" / "1")
    with pytest.raises(UsageError, match="several models"):
        find_saved_model(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 3}, "format version 3"), ({"class_names": "ab"}, "valid class_names")],
)
def test_a_description_is_checked(tmp_path, change, message):
    content = json.loads((SAVED / "model_info.json").read_text())
    (tmp_path / "model_info.json").write_text(json.dumps(content | change))
    with pytest.raises(UsageError, match=message):
        Description.read(tmp_path)


def test_the_total_rate_is_over_the_slowest_rank():
    report = summarise([[0.1, 0.1, 0.3], [0.2, 0.4, 0.4]], batch_size=10)
    assert [each["samples_per_second"] for each in report["per_rank"]] == pytest.approx([60, 30])
    assert [each["latency_ms"]["p50"] for each in report["per_rank"]] == pytest.approx([100, 400])
    assert report["total"]["samples_per_second"] == pytest.approx(60)
    assert report["total"]["latency_ms"] == pytest.approx({"p50": 250, "p90": 400, "p99": 400})
