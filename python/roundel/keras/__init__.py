"""Horovod's API for Keras 3, on any of its training back ends, and Keras 2. See docs/keras.md."""

from roundel._core.objects import *
from roundel.basics import *
from roundel.keras import callbacks as callbacks
from roundel.keras import elastic as elastic
from roundel.keras import optimizers as optimizers
from roundel.keras._backend import backend as _framework
from roundel.keras._hooks import install_hooks as _install_hooks
from roundel.keras.functions import *
from roundel.keras.optimizer import *

_install_hooks()

# On JAX these two first wait for compiled collectives.
shutdown = _framework.collectives.shutdown
remove_process_set = _framework.collectives.remove_process_set
