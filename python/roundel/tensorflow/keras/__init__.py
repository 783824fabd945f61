"""`roundel.keras`, under the name that scripts for `tf.keras` use."""

from roundel.keras import *
from roundel.keras import __all__ as __all__
