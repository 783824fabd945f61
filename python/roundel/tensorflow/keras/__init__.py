"""`roundel.keras`, with the argument order of `horovod.tensorflow.keras`."""

from roundel.keras import *
from roundel.tensorflow.keras.optimizer import *  # type: ignore[assignment]
