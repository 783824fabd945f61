"""`roundel.keras.callbacks`, under the name that scripts for `tf.keras` use."""

from roundel.keras.callbacks import *  # noqa: F403
from roundel.keras.callbacks import __all__ as __all__
