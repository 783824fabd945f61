"""The flags of `roundel export`. Only the kind of model at hand decides what is imported."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from roundel._native import is_checkpoint
from roundel.errors import UsageError
from roundel.recipes.files import make_writable_folder
from roundel.recipes.flags import Parser, given, path, whole
from roundel.recipes.framework import require
from roundel.recipes.models.saving import is_free_for_saved_model
from roundel.recipes.ranks import say
from roundel.recipes.starting import reporting

ONNX_HINT = "in Roundel's checkout, pip install '.[onnx]'"

_VOCABULARY_MB = 512
_MOST_VOCABULARY_MB = 1024  # With inline weights, the graph stays below protobuf's 2 GiB.
_OTHER_FORMATS = (".h5", ".hdf5", ".ort", ".pb", ".pt", ".pt2", ".pth", ".safetensors", ".tflite")


def main(arguments: Sequence[str], program: str = "roundel") -> int:
    name = f"{program} export"
    try:
        return reporting(name, lambda: _export(_parser(name).parse(arguments)))
    except SystemExit as stop:  # Of --help.
        return int(stop.code or 0)


def _parser(name: str) -> Parser:
    parser = Parser(
        name,
        "Writes a trained model in a form that is served without Roundel.",
        f"{name} --model-dir model --output model.onnx",
    )
    parser.add_argument(
        "--model-dir",
        type=path,
        required=True,
        metavar="DIR",
        help="a checkpoint of dlrm or dcnv2, or what train or resnet saved",
    )
    parser.add_argument(
        "--output",
        type=path,
        required=True,
        metavar="PATH",
        help="a name that ends in .onnx; for images and text also in .keras, or a folder for a "
        "SavedModel",
    )
    group = parser.add_argument_group("recommenders")
    group.add_argument(
        "--dataset-path",
        type=path,
        metavar="DIR",
        help="the prepared training data of a checkpoint that has no vocabularies of its own",
    )
    group.add_argument(
        "--external-data",
        action="store_const",
        const=True,
        help="put the weights in a file beside the graph, even if they would fit in it",
    )
    group.add_argument(
        "--max-vocabulary-mb",
        type=whole(0, _MOST_VOCABULARY_MB),
        metavar="N",
        help=f"the graph holds so many MiB of vocabularies ({_VOCABULARY_MB}); the largest go "
        "beside it until the rest fit",
    )
    return parser


def _export(flags: argparse.Namespace) -> None:
    model, output = flags.model_dir, flags.output
    if not model.exists():
        raise UsageError(f"--model-dir {model} does not exist")
    if is_checkpoint(model):
        _export_recommender(flags)
    else:
        if stray := given(flags, "dataset_path", "external_data", "max_vocabulary_mb"):
            raise UsageError(f"{stray[0]} is for a recommender's checkpoint, and {model} is none")
        from roundel.export import classifiers

        source = classifiers.find(model)
        if output.resolve() == source.file.resolve():
            raise UsageError(f"--output {output} is the model itself; give another name")
        if output.suffix == ".onnx":
            require("onnx", "onnxruntime", "tf2onnx", hint=ONNX_HINT)
        _check_output(output)
        classifiers.export(source, output)
    say(f"Exported: {output}")


def _export_recommender(flags: argparse.Namespace) -> None:
    if flags.output.suffix != ".onnx":
        raise UsageError(
            f"a recommender is exported as ONNX only, so --output must end in .onnx, and "
            f"{flags.output} does not"
        )
    require("onnx", hint=ONNX_HINT)
    from roundel.export import recommender

    _check_output(flags.output)
    limit = _VOCABULARY_MB if flags.max_vocabulary_mb is None else flags.max_vocabulary_mb
    recommender.export(
        flags.model_dir, flags.dataset_path, flags.output, bool(flags.external_data), limit << 20
    )


def _check_output(output: Path) -> None:
    if output.suffix in (".onnx", ".keras"):
        if output.exists() and not output.is_file():
            raise UsageError(f"--output {output} exists, and is not a file")
    elif output.suffix.lower() in (*_OTHER_FORMATS, ".onnx", ".keras"):
        raise UsageError(
            f"Roundel writes no {output.suffix} files; --output may end in .onnx or .keras, or "
            "name a folder for a SavedModel"
        )
    elif not is_free_for_saved_model(output):
        raise UsageError(
            f"--output {output} exists, and is not a SavedModel; name a new folder, or a file "
            "that ends in .onnx or .keras"
        )
    make_writable_folder(output.resolve().parent)
