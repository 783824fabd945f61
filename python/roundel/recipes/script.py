"""The recipe with the flags and the output of `run_train_tf.py`, for ranks that are already up."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import roundel
from roundel.errors import UsageError
from roundel.recipes import flags as shared
from roundel.recipes import framework
from roundel.recipes.cli import data_options, session_of
from roundel.recipes.flags import DATA_FLAGS, MODEL_FLAGS, Parser, check_data, collect, given
from roundel.recipes.ranks import on_all, say, warn
from roundel.recipes.starting import reporting

_PROGRAM = "run_train_tf.py"
# The default flags multiply it by 11.3, and a pretrained transformer bears little above 1e-4.
_FINE_TUNING_RATE = 1e-5
_NOT_FOR_SAVED_OBJECTS = ("model_name", *MODEL_FLAGS, "fine_tune", *DATA_FLAGS, "validation_file")


def main(arguments: Sequence[str]) -> int:
    return reporting(_PROGRAM, lambda: _run(_parse(arguments)))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        _PROGRAM,
        "Train an image or text classifier on TensorFlow, under horovodrun or mpirun.",
        f"horovodrun -np 2 python {_PROGRAM} --use-case image_classification "
        "--model-name efficientnet_b0 --dataset-name cifar10",
    )
    add = parser.add_argument
    add(
        "--use-case", type=shared.use_case, required=True, metavar="NAME", help="See `roundel list`"
    )
    add(
        "--output-dir",
        type=shared.path,
        metavar="DIR",
        help="Default: output, in the temporary folder",
    )
    add(
        "--tlt-saved-objects-dir",
        type=shared.path,
        metavar="DIR",
        help="A compiled .keras model and saved tf.data sets, in place of a named model and data",
    )
    add("--shuffle", action="store_true", help="Samples are shuffled in any case")
    add("--k8", action="store_true", help="Downloads need no lock file in any case")
    shared.add_model(parser, required=False)
    shared.add_data(parser, has_validation_file=True)
    shared.add_scaling(parser, batch_size=128, denominator="1", warmup="3")
    flags = parser.parse(arguments)

    temporary = Path(tempfile.gettempdir())
    flags.framework, flags.output_dir = "tensorflow", flags.output_dir or temporary / "output"
    if flags.tlt_saved_objects_dir is None:
        if flags.model_name is None or not given(
            flags, "dataset_name", "dataset_dir", "dataset_file"
        ):
            raise UsageError("give --model-name and --dataset-name, or --tlt_saved_objects_dir")
        if flags.dataset_name:
            flags.dataset_dir = flags.dataset_dir or temporary / "data"
        check_data(flags)
    return flags


def _run(flags: argparse.Namespace) -> None:
    roundel.init()
    on_all(lambda: framework.require("keras", "PIL"))
    print("******Distributed Training*****", flush=True)
    if flags.shuffle:
        warn("--shuffle has no effect: samples are shuffled at every epoch in any case")
    if flags.k8:
        warn("--k8 has no effect: one rank downloads, and needs no lock file")
    if flags.scaling == "strong" and flags.batch_denom:
        warn("--batch_denom has no effect with strong scaling")

    started = time.monotonic()
    metrics = _train(flags)
    seconds = time.monotonic() - started
    results = {
        "Total elapsed time in seconds": seconds,
        "Total elapsed time in minutes": seconds / 60,
        "Total epochs": metrics["epochs"],
        "Time per epoch in seconds": seconds / metrics["epochs"],
        "Maximum validation accuracy": metrics["best_val_accuracy"],
    }
    say("\n".join(f"{title} =  {value}" for title, value in results.items()))


def _train(flags: argparse.Namespace) -> dict[str, Any]:
    from roundel.recipes.models.network import ModelOptions
    from roundel.recipes.training.command import train
    from roundel.recipes.training.options import TrainOptions

    own = {"batch_denom": flags.batch_denom or 1, "keeps_best": True, "has_horovod_schedule": True}
    options = collect(TrainOptions, flags, **own)
    if flags.tlt_saved_objects_dir is None:
        model, data = collect(ModelOptions, flags), data_options(flags)
        splits = "train", "validation", "test"
        return train(model, data, options, session_of(flags), splits, _FINE_TUNING_RATE)

    if unused := given(flags, *_NOT_FOR_SAVED_OBJECTS):
        warn(f"with --tlt_saved_objects_dir these have no effect: {', '.join(unused)}")
    on_all(lambda: framework.choose(options.framework))
    on_all(framework.load)
    from roundel.recipes.training.saved_objects import train_saved

    return train_saved(flags.tlt_saved_objects_dir, options, session_of(flags))
