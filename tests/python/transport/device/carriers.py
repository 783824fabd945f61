"""What has carried a rank's tensors. It loads no framework, since some crash beside each other."""

import contextlib
import ctypes
import functools
import os

from roundel import _native

#: "alone" is one rank on a GPU, which needs neither a connection nor staging.
ON_CUDA = ("alone", "ipc", "nccl", "staged")
ON_THE_DOUBLE = ("double", "double-ipc", "double-without-nccl")
#: Those on which tensors never leave the GPU, with the counter of what carries them.
DIRECT = {"alone": None, "ipc": "ipc", "nccl": "nccl", "double-ipc": "ipc", "double": "nccl"}


def launches():
    return {"ipc": _native.ipc_launches(), "nccl": _native.nccl_launches()}


@contextlib.contextmanager
def carried_by(route, at_least_once=True):
    """Checks that what is called within this takes the route, and no other."""
    before = launches()
    yield
    used = {name for name, count in launches().items() if count > before[name]}
    expected = {DIRECT.get(route)} - {None}
    assert used >= expected or not at_least_once, "the tensors were staged; see the ranks' warning"
    assert used <= expected


def the_double():
    library = ctypes.CDLL(os.environ["ROUNDEL_CUDA_LIBRARY"])
    library.gpu_double_downloaded_bytes.restype = ctypes.c_size_t
    library.gpu_double_xla_handler.restype = ctypes.c_void_p
    return library


@functools.cache
def run_xla_on_the_double():
    """Before an adapter registers its handlers: XLA's CPU then gets those for CUDA."""
    from roundel._core import xla

    for_cuda = functools.partial(xla.handler, on_cuda=True)
    wrap = the_double().gpu_double_xla_handler
    xla.handler = lambda target, on_cuda: (
        for_cuda(target) if on_cuda else ctypes.c_void_p(wrap(for_cuda(target)))
    )
