"""Chooses the Keras that `tf.keras` stands for."""

import os

if os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
    import tf_keras as keras  # type: ignore[import-untyped]
else:
    import keras

# Keras 2 does not always have a `__version__`.
IS_KERAS_3 = hasattr(keras, "ops")
BACKEND: str = keras.backend.backend()

__all__ = ["BACKEND", "IS_KERAS_3", "keras"]
