"""`roundel.keras.optimizers`, under the name that scripts for `tf.keras` use."""

from roundel.keras.optimizers import *  # noqa: F403
from roundel.keras.optimizers import __all__ as __all__
