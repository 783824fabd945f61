"""ResNet-50 v1.5: Keras Applications' network, set up for training from scratch."""

from typing import Any

import keras
import numpy as np

from roundel.recipes.resnet.config import Config

_L2 = 1e-4
_MEAN = 255 * np.array([0.485, 0.456, 0.406])
_DEVIATION = 255 * np.array([0.229, 0.224, 0.225])
_RESCALING_MEAN = np.array([123.68, 116.78, 103.94])


def _template(channels: int) -> Any:
    return keras.applications.ResNet50(
        include_top=False, weights=None, input_shape=(None, None, channels)
    )


def _backbone(channels: int, policy: str, regularizer: Any) -> Any:
    """Keras' ResNet50 is v1, set up for its pretrained weights. Its layers are made again, with
    other settings."""
    keras.config.set_image_data_format("channels_last")
    template = _template(channels)

    def remade(layer: Any) -> Any:
        if layer.name == "pool1_pad":  # The pooling pads instead.
            return keras.layers.Identity(dtype=policy, name=layer.name)
        settings = layer.get_config() | {"dtype": policy}
        if isinstance(layer, keras.layers.MaxPooling2D):
            settings |= {"padding": "same"}
        if isinstance(layer, keras.layers.BatchNormalization):
            settings |= {"momentum": 0.9, "epsilon": 1e-5}
        if isinstance(layer, keras.layers.Conv2D):
            settings |= {"kernel_initializer": "he_normal", "kernel_regularizer": regularizer}
            settings |= {"use_bias": False}
        # What makes it v1.5: a block's stride moves from its first convolution to the 3x3 one.
        if layer.name.endswith("_1_conv"):
            settings |= {"strides": 1}
        if layer.name.endswith("_2_conv"):
            first = template.get_layer(layer.name.removesuffix("_2_conv") + "_1_conv")
            settings |= {"strides": first.strides}
        return type(layer).from_config(settings)

    backbone = keras.models.clone_model(template, clone_function=remade)
    backbone.name = "backbone"
    return backbone


def _normalisation(config: Config) -> Any:
    offset, divisor = np.zeros(3), np.ones(3)
    if config["model.model_params.rescale_inputs"]:
        offset = _RESCALING_MEAN
    if config["train_dataset.mean_subtract"]:
        offset = _MEAN
    if config["train_dataset.standardize"]:
        divisor = _DEVIATION
    if config["train_dataset.num_channels"] == 1:
        offset, divisor = offset.mean(keepdims=True), divisor.mean(keepdims=True)
    scale = 1 / divisor
    return keras.layers.Rescaling(
        scale.tolist(), (-offset * scale).tolist(), dtype="float32", name="normalisation"
    )


def build_model(config: Config, dtype: str) -> Any:
    """Maps pixels from 0 to 255 to float32 logits. It has only Keras' own layers."""
    policy = dtype if dtype == "float32" else f"mixed_{dtype}"
    uses_l2 = config["model.model_params.use_l2_regularizer"]
    regularizer = keras.regularizers.L2(_L2) if uses_l2 else None
    size, channels = config["train_dataset.image_size"], config["train_dataset.num_channels"]
    size = size if size == config["validation_dataset.image_size"] else None

    images = keras.Input((size, size, channels), name="images")
    features = _backbone(channels, policy, regularizer)(_normalisation(config)(images))
    pooled = keras.layers.GlobalAveragePooling2D("channels_last", dtype=policy)(features)
    logits = keras.layers.Dense(
        config["model.num_classes"],
        kernel_initializer=keras.initializers.RandomNormal(stddev=0.01),
        kernel_regularizer=regularizer,
        bias_regularizer=regularizer,
        dtype=policy,
        name="logits",
    )(pooled)
    return keras.Model(images, keras.layers.Activation("linear", dtype="float32")(logits))


def with_softmax(model: Any) -> Any:
    probabilities = keras.layers.Softmax(dtype="float32", name="probabilities")(model.output)
    return keras.Model(model.input, probabilities, name="resnet50")
