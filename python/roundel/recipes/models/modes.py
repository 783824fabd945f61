"""Makes a model that a user built run in the mode that its caller means.

Keras' image layers, from Resizing to RandomFlip, default to training mode. Keras 3.15 hands that
default on to every later layer, and records it in the saved graph, where Keras 3.16 obeys it even
in `predict`.
"""

import inspect
from typing import Any

import keras

from roundel.recipes import _compat

_WRAPPER = "inference_only"


def for_training(model: Any) -> Any:
    """The model, whose layers now follow the mode of each call. Undoes `for_inference`."""
    _compat.MODELS.require()
    if model.name == _WRAPPER:
        model = model.layers[-1]
    for layer in model._flatten_layers():
        for node in layer._inbound_nodes:
            # False stays where the user must have written it, as on a frozen backbone.
            if node.arguments.kwargs.get("training") in (True, _default_mode(layer)):
                node.arguments.kwargs.pop("training", None)
    return model


def for_inference(model: Any) -> Any:
    """The model, within one that calls it in inference mode if a plain call would not."""
    model = for_training(model)
    if not any(each._inbound_nodes and _default_mode(each) for each in model._flatten_layers()):
        return model
    inputs = keras.tree.map_structure(
        lambda each: keras.Input(batch_shape=each.shape, dtype=each.dtype, name=each.name),
        entries_of(model),
    )
    # Left uncompiled, so that `fit` fails rather than train in the wrong mode.
    return keras.Model(inputs, model(inputs, training=False), name=_WRAPPER)


def entries_of(model: Any) -> Any:
    """Its symbolic inputs, in the structure that it takes."""
    _compat.MODELS.require()
    return (model._functional if isinstance(model, keras.Sequential) else model).input


def _default_mode(layer: Any) -> bool | None:
    parameter = inspect.signature(layer.call).parameters.get("training")
    return parameter.default if parameter and isinstance(parameter.default, bool) else None
