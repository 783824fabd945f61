"""Loads the op library into TensorFlow."""

import ctypes
from pathlib import Path
from typing import Any

import tensorflow as tf

from roundel import _native


def _load() -> Any:
    path = str(Path(_native.__file__).parent / "lib" / "libroundel_tensorflow.so")
    wrappers = tf.load_op_library(path)
    load_error = ctypes.CDLL(path).roundel_tensorflow_load_error
    load_error.restype = ctypes.c_char_p
    if reason := load_error().decode():
        raise ImportError(f"Roundel cannot add its ops to TensorFlow {tf.__version__}: {reason}")
    return wrappers


#: The callers place them, since each has kernels for some devices only; see _devices.py.
wrappers: Any = _load()

has_async_kernels: bool = hasattr(wrappers, "roundel_allreduce")
