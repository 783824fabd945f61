"""The command line. No framework is imported until the configuration and the data are checked."""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import roundel
from roundel.errors import UsageError
from roundel.recipes.flags import MAX_RESTARTS, Parser
from roundel.recipes.framework import require
from roundel.recipes.ranks import on_all, on_root, require_same
from roundel.recipes.resnet import values
from roundel.recipes.starting import launch, refuse_under_launcher, reporting, restart_flags

if TYPE_CHECKING:
    from roundel.recipes.resnet.config import Config

_PROGRAM = "roundel resnet"
_MAX_RANKS = 512
#: The keys that a flag sets.
_FLAG_KEYS = {
    "mode": ["mode"],
    "model_dir": ["model_dir"],
    "data_dir": ["train_dataset.data_dir", "validation_dataset.data_dir"],
    "log_steps": ["train.time_history.log_steps"],
    "run_eagerly": ["runtime.run_eagerly"],
    "tpu": ["runtime.tpu"],
}


def _parser() -> Parser:
    parser = Parser(
        _PROGRAM,
        "Trains ResNet-50 v1.5 on ImageNet TFRecords or synthetic data. Flags win over overrides, "
        "and those over files.",
    )
    add = parser.add_argument
    add("-np", "--np", metavar="N", help="start N ranks on this host; not under a launcher")
    add(
        "--max-restarts",
        metavar="N",
        help="after a failure, start the ranks again, at most N times",
    )
    for name, placeholder, meaning in (
        ("config-file", "FILE", "a YAML file, or a shipped one: imagenet, dummy or lars"),
        ("params-override", "TEXT", "YAML, JSON, key=value,key=value or a file"),
    ):
        add(f"--{name}", metavar=placeholder, action="append", default=[], help=meaning)
    add("--data-dir", metavar="DIR", help="holds the TFRecord files train* and validation*")
    add("--model-dir", metavar="DIR", help="for checkpoints, logs and the trained model")
    add("--mode", help="train_and_eval (default) or export_only")
    add("--model-type", metavar="NAME", default="resnet", help="resnet")
    add("--dataset", metavar="NAME", default="imagenet", help="imagenet")
    add("--log-steps", metavar="N", help="steps between TimeHistory lines (default: 100)")
    add("--run-eagerly", nargs="?", const="true", metavar="BOOL", help="build no graph")
    add("--norun-eagerly", dest="run_eagerly", action="store_const", const="false")
    add("--tpu", help=argparse.SUPPRESS)
    add("--print-config", action="store_true", help="print every setting as YAML, and exit")
    return parser


def _configure(flags: argparse.Namespace) -> "Config":
    require("yaml")
    from roundel.recipes.resnet import sources
    from roundel.recipes.resnet.config import Config

    if flags.model_type.lower() != "resnet":
        raise UsageError(
            f"--model_type must be resnet, not {flags.model_type!r}; "
            "`roundel train` offers EfficientNet and others"
        )
    if flags.dataset.lower() != "imagenet":
        raise UsageError(
            f"--dataset must be imagenet, not {flags.dataset!r}; "
            "that reads any images in ImageNet's TFRecord format"
        )
    layers = [sources.from_file(name) for name in flags.config_file if name]
    layers += [sources.from_override(text) for text in flags.params_override]
    for flag, keys in _FLAG_KEYS.items():
        typed = getattr(flags, flag)
        # Job scripts pass an empty --data_dir with synthetic data.
        if typed is not None and (typed or flag != "data_dir"):
            layers += [sources.from_flag(f"--{flag}", key, typed) for key in keys]
    return Config(layers)


def _notify(message: str) -> None:
    if roundel.rank() == 0:
        print(f"{_PROGRAM}: note: {message}", file=sys.stderr)


def _set_up_tensorflow(config: "Config") -> None:
    """These are read when the frameworks are imported."""
    if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
        _notify("KERAS_BACKEND has no effect: this recipe runs on TensorFlow")
    if os.environ.pop("TF_USE_LEGACY_KERAS", "0").lower() in ("1", "true"):
        _notify("TF_USE_LEGACY_KERAS has no effect: this recipe uses Keras 3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    for variable, key in (
        ("TF_GPU_THREAD_MODE", "gpu_thread_mode"),
        ("TF_GPU_THREAD_COUNT", "per_gpu_thread_count"),
        ("TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT", "batchnorm_spatial_persistent"),
    ):
        if value := config[f"runtime.{key}"]:
            os.environ[variable] = "1" if value is True else str(value)


def _check_libraries(config: "Config") -> None:
    has_board = config["model_dir"] and config["train.callbacks.enable_tensorboard"]
    require("tensorflow", *(["tensorboard"] if has_board else []))


def _export(config: "Config") -> None:
    from roundel.recipes.resnet import checkpoints, model_dir

    source = model_dir.checkpoint_to_export(config)
    arrays = checkpoints.read(source).arrays
    _set_up_tensorflow(config)
    from roundel.recipes.resnet import export

    export.write_model(export.for_inference(config, arrays), Path(config["export.destination"]))
    print(f"Exported {source} to {config['export.destination']}")


def _train(config: "Config") -> None:
    from roundel.recipes.resnet.model_dir import ModelDir
    from roundel.recipes.resnet.plan import make_plan

    plan = make_plan(config, roundel.size(), _notify)
    with contextlib.closing(ModelDir(config, _notify)) as folder:
        folder.checkpoint_to_resume()  # Refuses one that does not fit, before the slow imports.
        _set_up_tensorflow(config)
        from roundel.recipes.resnet.trainer import Trainer

        Trainer(config, plan, folder).run()


def _become_launcher(config: "Config", ranks: int, restarts: int | None) -> NoReturn:
    """The checks run here first, so that bad input gives status 2 and one message."""
    from roundel.recipes.resnet.model_dir import ModelDir
    from roundel.recipes.resnet.plan import make_plan

    def silent(notice: str) -> None:
        """Rank 0 will say it."""

    make_plan(config, ranks, silent)
    with contextlib.closing(ModelDir(config, silent)) as folder:
        folder.checkpoint_to_resume()
    # The ranks get the merged settings, since a file may have been a pipe that is now empty.
    settings = f"--params_override={config.given_as_json()}"
    launch(["-np", str(ranks), *restart_flags(restarts)], "roundel.recipes.resnet", [settings])


def _count(flag: str, typed: str | None, lowest: int, highest: int) -> int | None:
    try:
        return None if typed is None else int(values.whole(lowest, highest)(typed))
    except ValueError as error:
        raise UsageError(f"{flag} must be {error}, not {typed!r}") from None


def _saves_checkpoints(config: "Config") -> bool:
    keys = ("enable_checkpoint_and_export", "enable_backup_and_restore")
    return bool(config["model_dir"]) and any(config[f"train.callbacks.{key}"] for key in keys)


def _run(flags: argparse.Namespace) -> None:
    ranks = _count("-np", flags.np, 1, _MAX_RANKS)
    restarts = _count("--max-restarts", flags.max_restarts, 0, MAX_RESTARTS)
    launching = [flag for flag, count in (("-np", ranks), ("--max-restarts", restarts)) if count]
    config = _configure(flags)
    if flags.print_config:
        print(config.as_yaml(), end="")
        return
    from roundel.recipes.resnet.model_dir import check_destination

    roundel.init()
    refuse_under_launcher(launching)
    require_same(config.as_yaml(), "configurations")
    on_all(lambda: _check_libraries(config))
    on_root(lambda: check_destination(config))
    is_export = config["mode"] == "export_only"
    if launching and not is_export:
        if restarts and not _saves_checkpoints(config):
            _notify("this run writes no checkpoints, so a restart begins at the first epoch")
        _become_launcher(config, ranks or 1, restarts)
    for notice in config.notices():
        _notify(notice)
    if not is_export:
        _train(config)
    else:
        for flag in launching:
            _notify(f"{flag} has no effect: one process exports")
        on_root(lambda: _export(config))


def main(arguments: list[str]) -> int:
    """Takes the arguments after `roundel resnet`, and returns the exit status."""
    try:
        return reporting(_PROGRAM, lambda: _run(_parser().parse(arguments, one_dash=True)))
    except SystemExit as request:  # Of --help.
        return int(request.code or 0)
