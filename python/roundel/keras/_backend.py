"""Chooses the two modules that hold what differs between installations of Keras.

`backend` knows the framework below Keras, and `dialect` knows Keras 2 from Keras 3. The
alternatives for each define the same names, and only the chosen ones are imported.
"""

from typing import TYPE_CHECKING

from roundel._core.gpus import Route
from roundel.keras._version import BACKEND, IS_KERAS_3

if TYPE_CHECKING or BACKEND == "tensorflow":
    from roundel.keras import _tensorflow as backend
elif BACKEND == "torch":
    from roundel.keras import _torch as backend
elif BACKEND == "jax":
    from roundel.keras import _jax as backend
else:
    raise ImportError(
        f"roundel.keras does not support Keras' {BACKEND} back end: "
        "set KERAS_BACKEND to tensorflow, torch or jax"
    )

if TYPE_CHECKING or IS_KERAS_3:
    from roundel.keras import _keras3 as dialect
else:
    from roundel.keras import _keras2 as dialect

__all__ = ["backend", "dialect"]


def describe_route() -> Route:
    return Route(f"tensors take the route of its back end, {BACKEND}")
