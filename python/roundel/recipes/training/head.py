"""The classifier on top of a backbone's features."""

from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from roundel.recipes.models.network import Affine

_EPSILON = 1e-30
# Differences below this share of the features' size are rounding, and are not magnified.
_FINEST_SPREAD = 1e-3


def fold(weights: list[NDArray[Any]]) -> Affine:
    """The one dense layer that equals a head with these weights."""
    mean, variance, kernel, bias = (np.asarray(each, np.float64) for each in weights)
    scaled = kernel / np.sqrt(variance + _EPSILON)[:, np.newaxis]
    return scaled.astype(np.float32), (bias - mean @ scaled).astype(np.float32)


class Head:
    """A dense layer on centred features of unit spread, so that one rate suits every backbone.

    It starts at zero: the loss is convex in it, and random weights would only have to be unlearnt.
    """

    def __init__(self, width: int, classes: int, dropout: float) -> None:
        self._standardise = keras.layers.BatchNormalization(
            center=False, scale=False, epsilon=_EPSILON, trainable=False
        )
        self._dense = keras.layers.Dense(classes, kernel_initializer="zeros")
        self._dropout = keras.layers.Dropout(dropout) if dropout else keras.layers.Identity()
        self.model = self.on(keras.Input((width,)))

    def on(self, inputs: Any, features: Any = None) -> Any:
        """A model from the inputs to logits, which shares this head's weights."""
        vector = inputs if features is None else features
        return keras.Model(inputs, self._dense(self._dropout(self._standardise(vector))))

    @property
    def weights(self) -> list[Any]:
        return [*self._standardise.weights, *self._dense.weights]

    def calibrate(self, features: NDArray[Any]) -> None:
        mean = features.mean(axis=0, dtype=np.float64)
        # One spread for all: a feature's own would magnify those that are nearly always zero.
        variance = features.var(axis=0).mean(dtype=np.float64)
        variance = max(variance, _FINEST_SPREAD**2 * np.mean(mean**2), _EPSILON)
        self._standardise.set_weights([mean, np.full_like(mean, variance)])

    @property
    def affine(self) -> Affine:
        return fold([*self._standardise.get_weights(), *self._dense.get_weights()])

    @affine.setter
    def affine(self, value: Affine) -> None:
        kernel, bias = value
        mean, variance = self._standardise.get_weights()
        spread = np.sqrt(variance + _EPSILON)[:, np.newaxis]
        self._dense.set_weights([kernel * spread, bias + mean @ kernel])
