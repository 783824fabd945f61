"""Has this process join the job that `torch.distributed` says it is in.

That is the launcher's job where the two agree. In any other, the ranks meet through the store.
"""

import os
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from roundel._core import runtime
from roundel._core.objects import allgather_object
from roundel.errors import UsageError
from roundel.torch import _compat
from roundel.torch.c10d.group import NAME, RoundelProcessGroup

_TIMEOUT_UNDER_TORCHRUN = timedelta(seconds=120)

# The default groups, of other back ends, whose ranks the job has.
_worlds: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()
# The launcher's job has been joined for a default group that is yet to be made.
_is_unused = False


class _MeetingPlace:
    """PyTorch's store as a `runtime.Store`."""

    def __init__(self, store: dist.Store, timeout: timedelta) -> None:
        self._store = store
        self.timeout = timeout.total_seconds()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self.host: str = store.host if isinstance(store, dist.TCPStore) else ""

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        if not hasattr(self._store, "check"):  # In PyTorch 2.1. Its `get` would wait.
            return self._store.compare_set(key, "", "") or None
        return self._store.get(key) if self._store.check([key]) else None


def join(options: Any) -> None:
    """For the group that PyTorch is making with these options, be it the default one or not."""
    if options.global_ranks_in_group:
        join_default_group(options.timeout)
    else:
        _join(options.store, options.group_rank, options.group_size, options.timeout)


def join_default_group(timeout: timedelta | None) -> None:
    """Under a default group of another back end, the job starts when a group of ours needs it."""
    world = dist.group.WORLD
    if runtime.has_joined() and (world in _worlds or isinstance(world, RoundelProcessGroup)):
        require_same_place(dist.get_rank(), dist.get_world_size())
        return
    _compat.BACK_END_BESIDE_OTHERS.require()
    store = dist.distributed_c10d._get_default_store()
    _join(store, dist.get_rank(), dist.get_world_size(), timeout or dist.default_pg_timeout)
    _worlds.add(world)


def join_launchers_job() -> None:
    """Each default group gets a new job, since ranks may have left the last, or lost one."""
    global _is_unused
    if not (_is_unused and runtime.has_joined() and runtime.is_launchers_job()):
        runtime.join_launchers_job()
    _is_unused = True


def _join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    global _is_unused
    if runtime.is_kept_by_script():
        require_same_place(rank, size)
        return
    try:
        if runtime.could_be_launchers_job(size):
            join_launchers_job()
            is_in_place = (rank, size) == (runtime.rank(), runtime.size())
            if all(allgather_object(is_in_place, name="torch.distributed.start")):
                return
        runtime.join_through(_MeetingPlace(store, timeout), rank, size)
    finally:
        _is_unused = False


def require_same_place(rank: int, size: int) -> None:
    if (rank, size) != (runtime.rank(), runtime.size()):
        raise UsageError(
            f"torch.distributed takes this process for rank {rank} of {size}, but to Roundel it is "
            f"rank {runtime.rank()} of {runtime.size()}; call roundel.init() after "
            "init_process_group, or roundel.shutdown() before it"
        )


def torchruns_store() -> tuple[runtime.Store, int, int] | None:
    """For `roundel.init()` under a torchrun on several hosts."""
    if not os.environ.get("TORCHELASTIC_RUN_ID"):
        return None
    store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT_UNDER_TORCHRUN))
    return _MeetingPlace(store, _TIMEOUT_UNDER_TORCHRUN), rank, size


def is_ours(backend: object) -> bool:
    """It may be named for a device, as in "cpu:roundel"."""
    return any(each.rpartition(":")[2] == NAME for each in str(backend).lower().split(","))
