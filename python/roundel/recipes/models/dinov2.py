"""Keeps DINOv2's position embeddings right.

KerasHub's layer holds them twice: on the grid of pretraining, and resized to the model's images,
which are the ones that it uses and trains.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from roundel.recipes import _compat

# Of the cubic kernel at a distance of 1. TensorFlow and JAX take -0.5.
_PYTORCHS_SLOPE = -0.75


def _bicubic_weights(old: int, new: int) -> NDArray[Any]:
    """The matrix that resizes one axis, with the border repeated and without antialiasing."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance, slope = np.abs(taps - centres), _PYTORCHS_SLOPE
    near = (distance - 1) * ((slope + 2) * distance**2 - distance - 1)
    far = slope * (distance - 1) * (distance - 2) ** 2
    matrix = np.zeros((new, old))
    rows = np.arange(new)[:, None]
    np.add.at(matrix, (rows, taps.clip(0, old - 1)), np.where(distance <= 1, near, far))
    return matrix


def resize_positions_as_pytorch_does(backbone: Any) -> None:
    """The weights were trained with that, and Keras' result depends on its back end."""
    used = backbone.embeddings.interpolated_position_embeddings
    stored = keras.ops.convert_to_numpy(backbone.embeddings.position_embeddings)[0]
    old, new = round((len(stored) - 1) ** 0.5), round((used.shape[1] - 1) ** 0.5)
    matrix, grid = _bicubic_weights(old, new), stored[1:].reshape(old, old, -1)
    patches = np.einsum("ia,jb,abc->ijc", matrix, matrix, grid, optimize=True)
    used.assign(np.concatenate([stored[:1], patches.reshape(new * new, -1)])[None])


def _save_variables(layer: Any, store: Any) -> None:
    variables: dict[str, Any] = {}
    keras.layers.Layer.save_own_variables(layer, variables)
    for key, each in variables.items():
        is_unused = each is layer.position_embeddings
        store[key] = layer.interpolated_position_embeddings if is_unused else each


@contextlib.contextmanager
def saving_the_positions_in_use(model: Any) -> Iterator[None]:
    """Within this, the model is saved as if it had been pretrained on its own grid.

    Loading resizes the pretrained embeddings anew, and so would blur or drop what was trained.
    """
    _compat.MODELS.require()
    with contextlib.ExitStack() as undo:
        for backbone in model._flatten_layers():
            if type(backbone).__name__ != "DINOV2Backbone":
                continue
            settings, layer = vars(backbone), backbone.embeddings
            undo.callback(
                settings.update, position_embedding_shape=backbone.position_embedding_shape
            )
            settings["position_embedding_shape"] = backbone.image_shape
            vars(layer)["save_own_variables"] = partial(_save_variables, layer)
            undo.callback(vars(layer).pop, "save_own_variables")
        yield
