"""Image classifiers on the backbones of Keras Applications and KerasHub."""

import sys
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from roundel.errors import UsageError
from roundel.recipes.data.feeds import Feed, ImageFeed
from roundel.recipes.data.samples import Input
from roundel.recipes.files import read_json
from roundel.recipes.models.catalog import Source
from roundel.recipes.models.dinov2 import resize_positions_as_pytorch_does
from roundel.recipes.models.network import ModelOptions, Network
from roundel.recipes.models.pretrained import RANDOM, first_line, loading, read_config
from roundel.recipes.ranks import RecipeError

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
_DEFAULT_SIZE = 224


class ImageNetwork(Network):
    def __init__(self, whole: Any) -> None:
        features = whole.get_layer("features")
        super().__init__(whole, features, whole.get_layer("probabilities"), features.input.shape[1])
        #: Whether an image of another shape is cut to its middle, and not padded.
        self.crops = bool(whole.operations[1].crop_to_aspect_ratio)

    def feed(
        self, inputs: Sequence[Input], augmentations: Collection[str] = (), seed: int = 0
    ) -> Feed:
        return ImageFeed(inputs, self.input_size, self.crops, augmentations, seed)

    def synthetic_batch(self, batch_size: int) -> Any:
        shape = batch_size, self.input_size, self.input_size, 3
        return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def from_application(source: Source, options: ModelOptions, classes: int) -> ImageNetwork:
    weights = options.weights
    size = options.image_size or source.image_size or _DEFAULT_SIZE
    constructor = getattr(keras.applications, str(source.application))
    chosen = None if weights == RANDOM else _weights_file(Path(weights)) if weights else "imagenet"
    with loading(f"{source.name} with {weights or 'ImageNet'} weights"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`input_shape` is undefined or non-square")
        try:
            backbone = constructor(include_top=False, weights=chosen, input_shape=(size, size, 3))
        except Exception as error:
            if "URL fetch failure" not in str(error) and not isinstance(error, ConnectionError):
                raise
            raise RecipeError(
                f"cannot download the weights of {source.name}: {first_line(error)}\n"
                "Without a network, give that file as --weights."
            ) from None

    # Each application's preprocessing scales and shifts the channels, and may reverse them.
    preprocess = sys.modules[constructor.__module__].preprocess_input
    black, *primaries = np.asarray(preprocess(255 * np.eye(4, 3, -1).reshape(4, 1, 1, 3)))[:, 0, 0]
    matrix = (np.array(primaries) - black) / 255
    pixels = keras.Input((size, size, 3), name="pixels")
    ordered = keras.ops.flip(pixels, axis=-1) if matrix[0, 0] == 0 else pixels
    scaled = keras.layers.Rescaling(matrix.sum(axis=0).tolist(), black.tolist())(ordered)
    vector = keras.layers.GlobalAveragePooling2D()(backbone(scaled))
    return _assemble(pixels, vector, options.resize or "pad", classes)  # As `tlt` has it.


def _weights_file(path: Path) -> str:
    files = sorted(path.glob("*.h5")) if path.is_dir() else [path]
    if len(files) != 1:
        raise UsageError(f"--weights {path} must hold one .h5 file, and holds {len(files)}")
    return str(files[0])


def from_preset(folder: Path, options: ModelOptions, classes: int) -> ImageNetwork:
    import keras_hub

    config = read_config(folder)
    kind = config.get("model_type", "")
    with loading(folder):
        own_size, scale, offset = _preprocessing(folder, config)
        size = options.image_size or own_size
        overrides: dict[str, Any] = {}
        if kind.startswith("dinov2"):
            overrides = {"image_shape": (size, size, 3), "apply_layernorm": True}
        backbone = keras_hub.models.Backbone.from_preset(
            str(folder.resolve()), load_weights=options.weights != RANDOM, **overrides
        )
        if kind == "dinov2":  # The kind with registers antialiases, as Keras does.
            resize_positions_as_pytorch_does(backbone)
    entry = keras.tree.flatten(backbone.input)[0]
    if entry.shape[1] not in (None, size):
        raise UsageError(f"this model takes only --image-size {entry.shape[1]}")

    pixels = keras.Input((size, size, 3), name="pixels")
    scaled = keras.layers.Rescaling(scale, offset)(pixels)
    with loading(f"{folder} for images of {size} pixels"):
        if all(type(each).__module__.startswith("keras.") for each in backbone.operations):
            # Without KerasHub's class around them, these layers load where that is not installed.
            maps = keras.Model(entry, backbone.output, name="backbone")(scaled)
        else:
            maps = backbone(keras.tree.pack_sequence_as(backbone.input, [scaled]))
    if len(maps.shape) == 4:
        vector = keras.layers.GlobalAveragePooling2D()(maps)
    elif "Swin" in type(backbone).__name__:
        vector = keras.layers.GlobalAveragePooling1D()(maps)
    else:
        vector = maps[:, 0]  # A vision transformer's class token.
    # These models were trained and evaluated on crops, and have never seen a black border.
    return _assemble(pixels, vector, options.resize or "crop", classes)


def _preprocessing(folder: Path, config: dict[str, Any]) -> tuple[int, Any, Any]:
    """The image size, and the scale and offset for values from 0 to 255."""
    if (path := folder / "image_converter.json").is_file():
        converter = read_json(path)["config"]
        size = (converter.get("image_size") or [_DEFAULT_SIZE])[0]
        return size, converter.get("scale") or 1.0, converter.get("offset") or 0.0
    if "pretrained_cfg" in config:
        timm = config["pretrained_cfg"]
        size, mean, deviation = timm["input_size"][-1], timm["mean"], timm["std"]
    else:
        path = folder / "preprocessor_config.json"
        settings = read_json(path) if path.is_file() else {}
        mean = settings.get("image_mean", _IMAGENET_MEAN)
        deviation = settings.get("image_std", _IMAGENET_DEVIATION)
        size = config.get("image_size", _DEFAULT_SIZE)
        if config.get("model_type", "").startswith("dinov2"):  # It takes any size.
            size = settings.get("crop_size", {}).get("height", _DEFAULT_SIZE)
    return size, (1 / (255 * np.array(deviation))).tolist(), (-np.divide(mean, deviation)).tolist()


def _assemble(pixels: Any, vector: Any, resize: str, classes: int) -> ImageNetwork:
    features = keras.Model(pixels, vector, name="features")
    output_layer = keras.layers.Dense(classes, activation="softmax", name="probabilities")
    return _at_any_size(features, output_layer, resize == "crop")


def from_format_1(whole: Any) -> ImageNetwork:
    """Format 1 starts with Keras' Resizing layer. The layers after it are taken as they are."""
    stored = ImageNetwork(whole)
    return _at_any_size(stored.features, stored.output_layer, stored.crops)


def _at_any_size(features: Any, output_layer: Any, crops: bool) -> ImageNetwork:
    images = keras.Input((None, None, 3), name="images")
    shaping = {"crop_to_aspect_ratio": crops, "pad_to_aspect_ratio": not crops}
    # An operation has no mode. The Resizing layer defaults to training, and Keras 3.15 hands that
    # on to every later layer, and writes it into the file.
    fitted = keras.ops.image.resize(images, features.input.shape[1:3], antialias=True, **shaping)
    output = output_layer(features(fitted))
    return ImageNetwork(keras.Model(images, output, name="image_classifier"))
