"""Hands `predict` for a recommender to the native program, which needs no framework."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

import roundel
from roundel import _native
from roundel._core.programs import become
from roundel.errors import UsageError
from roundel.recipes.flags import Parser, path

#: The flags of `predict` that mean nothing for images and text.
FLAGS = ("dataset_path", "decimal", "missing", "cpu", "cpu_offloading_threshold_gb", "offload_dir")


def _model_dir(arguments: Sequence[str]) -> Path | None:
    """None too if the help is asked for."""
    parser = Parser("roundel predict", "")
    parser.add_argument("--model-dir", "--model_dir", type=path)
    if {"-h", "--help"} & set(arguments):
        return None
    flags: argparse.Namespace = parser.parse_known_args(arguments)[0]
    return flags.model_dir  # type: ignore[no-any-return]


def hand_over(arguments: Sequence[str], is_own_rank: bool = False) -> None:
    """Returns only if the model is not a recommender.

    `is_own_rank` says that the flags which ask for ranks have started this one.
    """
    if (folder := _model_dir(arguments)) is None or roundel.is_initialized():
        return
    # Only rank 0 need see a checkpoint, whereas every rank reads a Keras model.
    is_rank = _native.launcher_size() > 1 or _native.mpi_launched()
    if not _native.is_checkpoint(folder) and (folder.exists() or not is_rank):
        return
    become("roundel-recommender", "predict-rank" if is_own_rank else "predict", *arguments)


def announce_keras_model() -> None:
    """The first collective of both programs. A rank that cannot see the model learns its kind."""
    if not roundel.broadcast([True], 0, "predict.is_keras")[0]:
        raise UsageError("rank 0 has another model in --model-dir than this rank, or none")


def refuse_checkpoint(folder: Path, mode: str) -> None:
    """For the commands whose work the recommenders do under `--mode`."""
    if _native.is_checkpoint(folder):
        raise UsageError(
            f"{folder} is a recommender's checkpoint; run `roundel dlrm --mode {mode} "
            f"--restore_checkpoint_path {shlex.quote(str(folder))} --dataset_path DATA`, which "
            "serves DCNv2 too, or score raw rows with `roundel predict`"
        )
