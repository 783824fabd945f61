"""Loads the op library into TensorFlow."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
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


@functools.cache
def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_physical_devices())


def on_host(build: Callable[..., Any]) -> Callable[..., Any]:
    """Places the ops that `build` makes on the CPU, whatever device scope it is called in.

    The library has kernels for no other device, and soft placement may be off. TensorFlow copies
    the inputs from their devices, and the outputs to wherever they are used.
    """

    def placed(*inputs: Any, **attrs: Any) -> Any:
        if not _has_accelerator():
            return build(*inputs, **attrs)
        with tf.device("CPU:0"):
            return build(*inputs, **attrs)

    return placed


wrappers: Any = SimpleNamespace(
    **{name: on_host(op) for name, op in vars(_load()).items() if name.startswith("roundel_")}
)

has_async_kernels: bool = hasattr(wrappers, "roundel_allreduce")
