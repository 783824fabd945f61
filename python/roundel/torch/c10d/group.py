"""A process group from its making to its end, and what PyTorch asks of it beside collectives."""

import sys
import time
import weakref
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from roundel._native import Group, make_group
from roundel.torch.c10d.buffers import Tensors, only
from roundel.torch.c10d.callers import is_blocking_call
from roundel.torch.c10d.collectives import Collectives
from roundel.torch.c10d.messages import Messages
from roundel.torch.c10d.work import CombinedWork, PendingWork, Work

NAME = "roundel"

#: A send that takes longer than this may well have no receive.
_SECONDS_FOR_SENDS = 1.0


def _finish_and_leave(group: Group, collectives: PendingWork, sends: PendingWork) -> None:
    """Other ranks may be waiting for an operation whose work this one has dropped.

    A rank that is handling an exception waits for nothing, so that nothing hides that.
    """
    if (error := sys.exc_info()[1]) is not None and not _is_clean_exit(error):
        group.leave(f"it has called destroy_process_group after {type(error).__name__}: {error}")
        return
    try:
        deadline = time.monotonic() + _SECONDS_FOR_SENDS
        for send in sends.outstanding():
            send.ends_within(deadline - time.monotonic())
        for work in collectives.outstanding():
            work.settle()
        collectives.check_earlier()
    finally:
        group.leave("it has called destroy_process_group")


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code


class _Backend:
    """PyTorch asks the part of a group that serves a device what else it can do."""

    supports_splitting = True
    supports_coalescing = False

    def __init__(self, owner: Collectives, group: Group) -> None:
        self._owner = weakref.proxy(owner)
        self._group = group
        self.options = SimpleNamespace()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def name(self) -> str:
        return NAME

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)
        self.options._timeout = timeout

    def eager_connect_single_device(self, device: torch.device) -> None:
        """GPUs connect at their first operation."""


class RoundelProcessGroup(Collectives):
    """Only its members make it. `ranks` are numbered within the job, and may be in any order."""

    def __init__(self, ranks: list[int], name: str, timeout: timedelta, store: Any) -> None:
        super().__init__(make_group(ranks), ranks)
        self._name = name
        self._description = "undefined"
        self._store = store
        self._messages = Messages(self._group, ranks)
        self._before_coalescing: set[Work] = set()
        self._backend = _Backend(self, self._group)
        self.set_timeout(timeout)
        # Older versions of PyTorch destroy a group by dropping it.
        self._close = weakref.finalize(
            self, _finish_and_leave, self._group, self._pending, self._messages.sends
        )
        self._close.atexit = False

    def shutdown(self) -> None:
        self._close()

    def abort(self) -> None:
        self._group.leave("it has aborted it")

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend._set_default_timeout(timeout)

    @property
    def _timeout(self) -> timedelta:
        timeout: timedelta = self._backend.options._timeout
        return timeout

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "RoundelProcessGroup | None":
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._name}:split:{ranks}"
        store = dist.PrefixStore(f"{name}/", self._store)
        members = [self._ranks[rank] for rank in ranks]
        part = RoundelProcessGroup(members, name, timeout or self._timeout, store)
        part._set_group_desc(group_desc or f"{self._description}:split")
        return part

    def barrier(self, opts: Any = None) -> Work:
        timeout = getattr(opts, "timeout", timedelta())
        if timeout <= timedelta():
            return self._barrier(opts)
        return self._barrier().limit_to(timeout)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        limit = self._timeout if timeout is None else timeout
        self._messages.monitored_barrier(limit, wait_all_ranks)
        self._pending.check_earlier()

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._messages.send(only(tensors), dstRank, tag, is_blocking_call())

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._messages.receive(only(tensors), srcRank, tag, is_blocking_call())

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._messages.receive(only(tensors), None, tag, is_blocking_call())

    recvAnysource = recv_anysource

    def _outstanding(self) -> list[Work]:
        kinds = self._pending, self._messages.sends, self._messages.receives
        return [work for pending in kinds for work in pending.outstanding()]

    # Operations start at once, and the engine fuses those that are ready together.
    def _start_coalescing(self, device: torch.device) -> None:
        self._before_coalescing = set(self._outstanding())

    def _end_coalescing(self, device: torch.device) -> CombinedWork:
        before, self._before_coalescing = self._before_coalescing, set()
        return CombinedWork([work for work in self._outstanding() if work not in before])

    @property
    def _device_types(self) -> list[torch.device]:
        """A group that has some while it is being made gets a hook that only C++ can serve."""
        try:
            dist.get_backend(self)
        except ValueError:
            return []
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]

    def _get_backend(self, device: torch.device) -> _Backend:
        return self._backend

    get_backend = _get_backend

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
