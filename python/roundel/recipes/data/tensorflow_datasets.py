"""Reads a classification data set from TensorFlow Datasets, downloading it if need be."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from roundel.errors import UsageError
from roundel.recipes import framework
from roundel.recipes.data.samples import Input, RawSplit
from roundel.recipes.ranks import RecipeError, say

#: Samples are held in memory, as they are encoded.
MAX_BYTES = 2**32


def read_catalog(
    name: str, folder: Path, wants_images: bool, splits: Collection[str]
) -> tuple[dict[str, RawSplit], list[str]]:
    """Those of the splits that exist and have labels, and the names of the classes."""
    framework.require("tensorflow_datasets", "tensorflow")
    framework.load()  # PyTorch must come before TensorFlow, and a GPU be chosen before its use.
    import tensorflow as tf
    import tensorflow_datasets as tfds

    builder = _builder(tfds, name, folder)
    kind = tfds.features.Image if wants_images else tfds.features.Text
    input_key = _feature(builder, kind, 0, "image" if wants_images else "text")
    label_key = _feature(builder, tfds.features.ClassLabel, 1, "label")
    if not builder.is_prepared():
        say(f"Downloading {name} to {folder}")
        try:
            builder.download_and_prepare()
        except Exception as error:  # Each data set has its own code, and so its own errors.
            raise RecipeError(f"cannot download the data set {name}: {error}") from None

    names = list(builder.info.features[label_key].names)
    present = [each for each in splits if each in builder.info.splits]
    if sum(builder.info.splits[each].num_bytes for each in present) > MAX_BYTES:
        raise UsageError(
            f"{name} is larger than the limit of {MAX_BYTES >> 30} GiB; use class folders"
        )
    decoders = {input_key: tfds.decode.SkipDecoding()} if wants_images else None
    found: dict[str, RawSplit] = {}
    for split in present:
        inputs: list[Input] = []
        labels = []
        with tf.device("CPU"):
            records = builder.as_dataset(split=split, decoders=decoders, shuffle_files=False)
            pairs = records.map(lambda each: (each[input_key], each[label_key])).batch(1024)
            for contents, numbers in pairs.as_numpy_iterator():
                for content, number in zip(contents, numbers, strict=True):
                    if number >= 0:  # A hidden test label is -1.
                        inputs.append(content if wants_images else content.decode(errors="replace"))
                        labels.append(names[number])
        if inputs:
            found[split] = inputs, labels
    return found, names


def _builder(tfds: Any, name: str, folder: Path) -> Any:
    try:
        return tfds.builder(name, data_dir=str(folder))
    except (tfds.core.registered.DatasetNotFoundError, ValueError) as error:
        if name != name.lower():  # torchvision's spelling, such as CIFAR10.
            return _builder(tfds, name.lower(), folder)
        # The message of the first lists every data set there is.
        reason = f": {error}" if type(error) is ValueError else ""
        raise UsageError(f"TensorFlow Datasets has no data set {name!r}{reason}") from None


def _feature(builder: Any, kind: type, position: int, noun: str) -> str:
    features = builder.info.features
    keys = [key for key in features.keys() if isinstance(features[key], kind)]  # noqa: SIM118
    supervised = builder.info.supervised_keys
    if supervised and supervised[position] in keys:
        return str(supervised[position])
    if len(keys) != 1:
        raise UsageError(
            f"the data set {builder.name} has {len(keys)} {noun} features, and this model needs one"
        )
    return str(keys[0])
