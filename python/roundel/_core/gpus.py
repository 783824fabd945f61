"""What the adapters share about CUDA GPUs."""

import contextlib
import ctypes
import functools
import importlib.util
import os
from pathlib import Path
from typing import NamedTuple

from roundel._native import cuda_available

_NCCL = "libnccl.so.2"
NO_DRIVER = "Roundel finds no driver for CUDA 11.8 or later"


class Route(NamedTuple):
    """How a framework's tensors reach the engine, for `roundel doctor`."""

    #: With the reason.
    text: str
    #: Set if they do not stay on a GPU, although that can be helped.
    remedy: str = ""


def without_gpu(framework: str, package: str) -> Route:
    """Beside NVIDIA's driver, the usual cause is a build of the framework that lacks CUDA."""
    remedy = f"install {package}, and check CUDA_VISIBLE_DEVICES" if cuda_available() else ""
    return Route(f"tensors are in host memory: {framework} sees no GPU", remedy)


def without_driver() -> Route | None:
    if cuda_available():
        return None
    return Route(
        f"CUDA tensors go through host memory: {NO_DRIVER}",
        "update NVIDIA's driver, or correct ROUNDEL_CUDA_LIBRARY",
    )


@functools.cache
def load_nccl() -> None:
    """Loads that of NVIDIA's package, which lies outside the loader's path, unless one is loaded.

    PyTorch does so by itself. TensorFlow and JAX wait until they need it.
    """
    package = importlib.util.find_spec("nvidia")
    if package is None or "ROUNDEL_NCCL_LIBRARY" in os.environ:
        return
    with contextlib.suppress(OSError):
        ctypes.CDLL(_NCCL, os.RTLD_NOLOAD)
        return
    for folder in package.submodule_search_locations or ():
        with contextlib.suppress(OSError):  # The engine says what is wrong if it needs NCCL.
            ctypes.CDLL(str(Path(folder, "nccl", "lib", _NCCL)))
            return
