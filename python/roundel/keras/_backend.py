"""Chooses the module that holds all that depends on Keras' back end.

Such a module provides the names imported below. The rest of the package uses only those and Keras.
"""

import keras

if int(keras.__version__.split(".")[0]) < 3:
    raise ImportError(
        f"roundel.keras needs Keras 3, not {keras.__version__}; "
        "roundel.tensorflow.DistributedGradientTape works with any Keras"
    )
if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"roundel.keras does not support Keras' {keras.backend.backend()} back end: "
        "set KERAS_BACKEND=tensorflow"
    )

from roundel.keras._tensorflow import (
    Compression,
    GradientReducer,
    Groups,
    before_first_step,
    collectives,
    no_autograph,
    outside_trace,
    resolve_groups,
)

__all__ = [
    "Compression",
    "GradientReducer",
    "Groups",
    "before_first_step",
    "collectives",
    "no_autograph",
    "outside_trace",
    "resolve_groups",
]
