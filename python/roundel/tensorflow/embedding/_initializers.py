"""Initial values for a shard, as the initializer would have drawn them for the whole table."""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from roundel.keras._version import keras
from roundel.sharded_tables import Shard

#: Maps what is uniform in (-1, 1) to a distribution.
_Shaper = Callable[[tf.Tensor], tf.Tensor]

_WITHIN_TWO_DEVIATIONS = math.erf(math.sqrt(2))
_DEVIATION_OF_TRUNCATED = 0.87962566103423978


def _uniform(low: float, high: float) -> _Shaper:
    return lambda values: values * ((high - low) / 2) + (high + low) / 2


def _normal(mean: float, deviation: float, mass: float = 1.0) -> _Shaper:
    return lambda values: tf.math.erfinv(values * mass) * (math.sqrt(2) * deviation) + mean


def _is(initializer: Any, name: str) -> bool:
    return bool(type(initializer).__call__ is getattr(keras.initializers, name).__call__)


def _shaper_of(initializer: Any, rows: int, width: int) -> _Shaper | None:
    if _is(initializer, "RandomUniform"):
        return _uniform(initializer.minval, initializer.maxval)
    if _is(initializer, "RandomNormal"):
        return _normal(initializer.mean, initializer.stddev)
    if _is(initializer, "TruncatedNormal"):
        return _normal(initializer.mean, initializer.stddev, _WITHIN_TWO_DEVIATIONS)
    if not _is(initializer, "VarianceScaling") or getattr(initializer, "input_axes", None):
        return None
    fan = {"fan_in": rows, "fan_out": width, "fan_avg": (rows + width) / 2}[initializer.mode]
    deviation = math.sqrt(initializer.scale / fan)
    return {
        "uniform": _uniform(-math.sqrt(3) * deviation, math.sqrt(3) * deviation),
        "untruncated_normal": _normal(0, deviation),
        "truncated_normal": _normal(0, deviation / _DEVIATION_OF_TRUNCATED, _WITHIN_TWO_DEVIATIONS),
    }[initializer.distribution]


def initializer_of(embedding: Any, shard: Shard) -> Any:
    """An initializer that is not one of Keras' distributions sees the shard's shape."""
    initializer = embedding.embeddings_initializer
    whole = embedding.input_dim, embedding.output_dim
    seed = getattr(initializer, "seed", None)
    # Drawn on every rank, so that those with the same seed stay in step.
    key = seed if isinstance(seed, int) else random.getrandbits(63)
    if shard.rows == 0:
        return "zeros"
    if _is(initializer, "Constant"):
        value = np.broadcast_to(initializer.value, whole)[shard.first_row :, shard.first_column :]
        return lambda shape, dtype=None: tf.constant(value[: shape[0], : shape[1]], dtype)
    shaper = _shaper_of(initializer, *whole)
    if shaper is None:
        return initializer

    def initialize(shape: Any, dtype: Any = None) -> tf.Tensor:
        with tf.init_scope():  # A graph would keep the values, as a constant.
            return shaper(tf.convert_to_tensor(shard.draw(key)))

    return initialize
