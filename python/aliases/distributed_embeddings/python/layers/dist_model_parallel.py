"""`roundel.tensorflow.embedding`."""

from roundel.tensorflow.embedding import *  # noqa: F403
from roundel.tensorflow.embedding import __all__ as __all__
