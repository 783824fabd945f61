"""Exports an image or text model that `roundel train` or `roundel resnet` saved."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from roundel.errors import UsageError
from roundel.recipes import framework
from roundel.recipes.models.building import load_saved
from roundel.recipes.models.description import (
    DESCRIPTION_FILE,
    FORMAT_VERSION,
    MODEL_FILE,
    Description,
    find_saved_model,
)
from roundel.recipes.models.network import Network
from roundel.recipes.models.pretrained import loading
from roundel.recipes.models.saving import write_keras_file, write_saved_model
from roundel.recipes.ranks import say


class Source(NamedTuple):
    file: Path
    #: None for a Keras file on its own, as `roundel resnet` leaves it.
    description: Description | None


def find(path: Path) -> Source:
    file = path / MODEL_FILE if path.is_dir() else path
    is_described = file.name == MODEL_FILE and file.with_name(DESCRIPTION_FILE).exists()
    if file.is_file() and file.suffix == ".keras" and not is_described:
        return Source(file, None)
    if path.is_dir() and any(path.glob("model.ckpt-*.npz")):
        raise UsageError(
            f"the run in {path} has not ended, and has no {MODEL_FILE}; `roundel resnet "
            "--mode=export_only` makes one from a checkpoint"
        )
    folder = find_saved_model(path)
    return Source(folder / MODEL_FILE, Description.read(folder))


def export(source: Source, output: Path) -> None:
    file, description = source
    say(f"Model: {file}")
    # A Keras file loads on any back end, and the other formats are made by TensorFlow.
    is_keras = output.suffix == ".keras"
    framework.require("keras", "PIL")
    framework.choose(description.framework if description and is_keras else "tensorflow")
    framework.load()
    network = None
    if description and description.input_size:
        network = load_saved(file.parent, description)
    model = network.whole if network else _load_other(file)

    if is_keras:
        write_keras_file(model, output.resolve())
    elif output.suffix == ".onnx":
        from roundel.export import classifier_onnx

        classifier_onnx.export(model, network, description, output)
    else:
        write_saved_model(
            lambda folder: _fill_saved_model(folder, model, network, description), output.resolve()
        )


def _load_other(file: Path) -> Any:
    import keras

    from roundel.recipes.models.modes import for_inference

    with loading(file):
        return for_inference(keras.saving.load_model(file))


def _fill_saved_model(
    folder: Path, model: Any, network: Network | None, description: Description | None
) -> None:
    import keras
    import tensorflow as tf

    if network and description and not description.takes_images:
        # The model's own export would leave out its tokenizer.
        framework.require("tensorflow_text")
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint(
            "serve",
            lambda texts: model(model.preprocessor(texts), training=False),
            [tf.TensorSpec([None], tf.string, "texts")],
        )
        archive.write_out(str(folder), verbose=False)
    else:
        model.export(str(folder), verbose=False)
    if description:
        extra = folder / "assets.extra"  # Where a SavedModel keeps what TensorFlow does not read.
        extra.mkdir()
        dataclasses.replace(description, format_version=FORMAT_VERSION).write(extra)
