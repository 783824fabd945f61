"""The store that PyTorch demands of a job whose ranks have met without one.

Only other back ends use it, to find each other. So a job that cannot have one still runs,
until something needs it.
"""

import contextlib
import ctypes
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from roundel._core import runtime
from roundel._core.collectives import barrier
from roundel._core.objects import allgather_object, broadcast_object
from roundel.errors import UsageError

_NAME = "torch.distributed.store"
_MFD_CLOEXEC = 1
# The ranks have just met, so none is late.
_TIME_TO_CONNECT = timedelta(seconds=20)
_NAME_A_PLACE = (
    "set MASTER_ADDR to an address of rank 0 that all hosts reach, and MASTER_PORT to a free port "
    "there"
)


class _NoStore(dist.Store):  # type: ignore[misc]
    remedy = ""

    def _refuse(self, *arguments: object) -> NoReturn:
        raise UsageError(
            f"this job has no torch.distributed store, which other back ends need; {self.remedy}"
        )

    add = check = compare_set = delete_key = get = num_keys = set = wait = _refuse


# PyTorch holds only the C++ half of a store.
_NO_STORE = _NoStore()


def _absent(remedy: str) -> dist.Store:
    _NO_STORE.remedy = remedy
    return _NO_STORE


def in_shared_memory() -> dist.Store:
    """For a job on one host. PyTorch's own store would listen on every interface.

    This one is a file with no name, which no other user can open and which ends with the ranks.
    Each keeps a descriptor of it for good, because PyTorch opens the path anew for every call.
    """
    source = None
    if runtime.rank() == 0:
        # conda's Python is built without `os.memfd_create`.
        memory = ctypes.CDLL(None).memfd_create(_NAME.encode(), _MFD_CLOEXEC)
        source = (f"/proc/{os.getpid()}/fd/{memory}", os.fstat(memory))
    path, status = broadcast_object(source, root_rank=0, name=_NAME)

    def open_store() -> dist.Store:
        # In another container, that path leads elsewhere.
        if not os.path.samestat(os.stat(path), status):  # noqa: PTH116
            raise OSError(f"{path} is not rank 0's")
        own = memory if runtime.rank() == 0 else os.open(path, os.O_RDWR)
        return dist.FileStore(f"/proc/self/fd/{own}", runtime.size())

    return _on_all_or_none(open_store, "start the ranks in one container")


def over_tcp(connect: Callable[[timedelta], dist.Store]) -> dist.Store:
    """For a job on several hosts. `connect` opens PyTorch's own store within a time limit."""
    barrier()
    return _on_all_or_none(lambda: connect(_TIME_TO_CONNECT), _NAME_A_PLACE)


def at_a_free_port() -> dist.Store:
    """For a job on several hosts that names no address."""
    server, place = None, None
    if runtime.rank() == 0:
        with contextlib.suppress(RuntimeError):
            server = dist.TCPStore("localhost", 0, is_master=True, timeout=_TIME_TO_CONNECT)
            place = _own_address(), server.port
    place = broadcast_object(place, root_rank=0, name=_NAME)

    def open_store() -> dist.Store:
        if place is None:
            raise OSError("no port is free")
        return server or dist.TCPStore(*place, timeout=_TIME_TO_CONNECT)

    return _on_all_or_none(open_store, _NAME_A_PLACE)


def _own_address() -> str:
    """Other hosts may not know this one's name, and it may itself take that for loopback."""
    name = socket.gethostname()
    try:
        address = socket.gethostbyname(name)
    except OSError:
        return name
    return name if address.startswith("127.") else address


def _on_all_or_none(open_store: Callable[[], dist.Store], remedy: str) -> dist.Store:
    store, fault = None, ""
    try:
        store = open_store()
    except (OSError, RuntimeError) as error:
        fault = f"rank {runtime.rank()} could not open it: {str(error).splitlines()[0]}"
    faults = [each for each in allgather_object(fault, name=_NAME) if each]
    return _absent(f"{remedy} ({faults[0]})") if faults else store
