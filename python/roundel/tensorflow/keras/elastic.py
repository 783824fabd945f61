"""`roundel.keras.elastic`, under the name that scripts for `tf.keras` use."""

from roundel.keras.elastic import *  # noqa: F403
from roundel.keras.elastic import __all__ as __all__
