"""Loads the XLA handlers, which JAX and TensorFlow share. Imports neither."""

import ctypes
import itertools
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from roundel import _native

#: The custom calls of src/bindings/xla, less the prefix "roundel_".
TARGETS = (
    *("allgather", "allreduce", "alltoall", "barrier", "broadcast", "reduce", "reducescatter"),
    *("call_host", "check_replicas"),
)
#: Takes a tensor's place among the call's, a type, and a range of elements, and returns those.
ReadOperand = Callable[[int, Any, int, int], Any]

_Server = ctypes.CFUNCTYPE(None, c_int64, c_void_p)
_library = ctypes.CDLL(str(Path(_native.__file__).parent / "lib" / "libroundel_xla.so"))
_library.roundel_xla_handler.argtypes = [c_char_p, c_bool]
_library.roundel_xla_handler.restype = c_void_p
_library.roundel_xla_register.argtypes = [c_void_p, c_char_p, c_char_p, c_void_p]
_library.roundel_xla_register.restype = c_char_p
_library.roundel_xla_fail.argtypes = [c_void_p, c_char_p]
_library.roundel_xla_read.argtypes = [c_void_p, c_size_t, c_size_t, c_size_t, c_void_p]
_library.roundel_xla_read.restype = c_bool

_host_functions: dict[int, Callable[[ReadOperand], None]] = {}
_numbers = itertools.count()


def handler(target: str, on_cuda: bool) -> c_void_p:
    """The address of the handler for a custom call, such as "roundel_allreduce"."""
    address = _library.roundel_xla_handler(target.encode(), on_cuda)
    if address is None:
        raise LookupError(f"Roundel has no XLA handler named {target!r}")
    return c_void_p(address)


def register(api: int) -> None:
    """Registers every handler, given the address of a runtime's XLA_FFI_Api table."""
    for name, platform in itertools.product(TARGETS, ("Host", "CUDA")):
        target = f"roundel_{name}"
        address = handler(target, on_cuda=platform == "CUDA")
        failure = _library.roundel_xla_register(api, target.encode(), platform.encode(), address)
        if failure:
            raise RuntimeError(f"XLA refused Roundel's handlers: {failure.decode()}")


def number_host_function(function: Callable[[ReadOperand], None]) -> int:
    """The attribute by which "roundel_call_host" calls it. It is kept for good."""
    number = next(_numbers)
    _host_functions[number] = function
    return number


@_Server  # type: ignore[untyped-decorator]
def _serve(number: int, call: int) -> None:
    def read(operand: int, dtype: Any, start: int, stop: int) -> Any:
        values = np.empty(stop - start, dtype)
        offset, host = start * values.itemsize, values.ctypes.data
        if not _library.roundel_xla_read(call, operand, offset, values.nbytes, host):
            raise RuntimeError("the call has failed, and knows why")
        return values

    try:
        _host_functions[number](read)
    except BaseException as error:  # Or ctypes would print it, and the function would go on.
        message = f"{type(error).__name__}: {error}"
        _library.roundel_xla_fail(call, message.encode(errors="backslashreplace"))


_library.roundel_xla_serve_host_calls(_serve)
