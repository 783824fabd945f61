"""Loads the XLA handlers, which JAX and TensorFlow share. Imports neither."""

import ctypes
from pathlib import Path

from roundel import _native

_library = ctypes.CDLL(str(Path(_native.__file__).parent / "lib" / "libroundel_xla.so"))
_library.roundel_xla_handler.argtypes = [ctypes.c_char_p]
_library.roundel_xla_handler.restype = ctypes.c_void_p
_library.roundel_xla_register.argtypes = [ctypes.c_void_p]
_library.roundel_xla_register.restype = ctypes.c_char_p


def handler(target: str) -> ctypes.c_void_p:
    """The address of the handler for a custom call, such as "roundel_allreduce"."""
    address = _library.roundel_xla_handler(target.encode())
    if address is None:
        raise LookupError(f"Roundel has no XLA handler named {target!r}")
    return ctypes.c_void_p(address)


def register(api: int) -> None:
    """Registers every handler for the CPU, given the address of a runtime's XLA_FFI_Api table."""
    if failure := _library.roundel_xla_register(api):
        raise RuntimeError(f"XLA refused Roundel's handlers: {failure.decode()}")
