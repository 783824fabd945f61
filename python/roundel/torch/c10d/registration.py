"""Fits the back end into `init_process_group` and `new_group`.

A back end has no say in how ranks meet, and is not told of a group on the ranks outside it. Roundel
needs both, so two of PyTorch's functions are wrapped. For other back ends they work as before.
"""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import distributed_c10d

from roundel import runtime
from roundel.errors import UsageError
from roundel.process_sets import ProcessSet, add_process_set, find_group
from roundel.torch.c10d.group import NAME, RoundelProcessGroup

Meeting = Iterator[tuple[dist.Store, int, int]]


class _NoStore(dist.Store):  # type: ignore[misc]
    """PyTorch demands a store. The engine has no use for one, nor for the port that it opens."""

    def _refuse(self, *arguments: object) -> NoReturn:
        raise UsageError(
            "this job has no torch.distributed store, which other back ends need; set MASTER_ADDR "
            "and MASTER_PORT before init_process_group"
        )

    add = check = compare_set = delete_key = get = num_keys = set = wait = _refuse


# PyTorch holds only the C++ half of a store.
_NO_STORE = _NoStore()


def _is_ours(backend: object) -> bool:
    """It may be named for a device, as in "cpu:roundel"."""
    return any(each.rpartition(":")[2] == NAME for each in str(backend).lower().split(","))


def _backend_being_initialized() -> object:
    """PyTorch does not pass it to the rendezvous."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(distributed_c10d) and "backend" in frame.f_locals:
            return frame.f_locals["backend"]
    return None


def _meet(meet_as_usual: Callable[..., Meeting], url: str, **options: Any) -> Meeting:
    """The rendezvous `env://`, for which Roundel supplies what the environment does not."""
    if not _is_ours(_backend_being_initialized()):
        return meet_as_usual(url, **options)
    runtime.init()
    query = dict(parse_qsl(urlparse(url).query))
    rank = int(query.setdefault("rank", os.environ.get("RANK") or str(runtime.rank())))
    size = int(query.setdefault("world_size", os.environ.get("WORLD_SIZE") or str(runtime.size())))
    _require_same_place(rank, size)
    if os.environ.get("MASTER_ADDR"):
        return meet_as_usual(f"env://?{'&'.join(map('='.join, query.items()))}", **options)
    return iter([(_NO_STORE, rank, size)])


def _require_same_place(rank: int, size: int) -> None:
    if (rank, size) != (runtime.rank(), runtime.size()):
        raise UsageError(
            f"torch.distributed takes this process for rank {rank} of {size}, but to Roundel it is "
            f"rank {runtime.rank()} of {runtime.size()}; start the job with `roundel run`, mpirun, "
            "srun, or torchrun on one host"
        )


def _adding_process_sets(new_group: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(new_group)

    @wraps(new_group)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        if (
            given.get("ranks") is not None
            and not given.get("use_local_synchronization")
            and _is_ours(given.get("backend") or dist.get_backend())
        ):
            runtime.init()
            _require_same_place(dist.get_rank(), dist.get_world_size())
            given["ranks"] = list(given["ranks"])
            process_set = ProcessSet(given["ranks"])
            if find_group(process_set.ranks) is None:
                add_process_set(process_set)
        return new_group(*bound.args, **bound.kwargs)

    return wrapper


def _create(options: Any, _backend_options: object) -> RoundelProcessGroup:
    runtime.init()
    ranks = list(options.global_ranks_in_group)
    if ranks:
        _require_same_place(dist.get_rank(), dist.get_world_size())
    else:
        _require_same_place(options.group_rank, options.group_size)
        ranks = list(range(options.group_size))
    if ranks != sorted(ranks):
        raise UsageError(f"the ranks of a group must be in ascending order, unlike {ranks}")
    group = find_group(ranks)
    if group is None:
        raise UsageError(
            f"every rank of the job must call new_group({ranks}), without use_local_synchronization"
        )
    return RoundelProcessGroup(group, options.group_id)


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    # These two are private. A PyTorch without them must still be able to import the adapter.
    handlers = getattr(sys.modules[dist.rendezvous.__module__], "_rendezvous_handlers", {})
    if "env" in handlers:
        handlers["env"] = partial(_meet, handlers["env"])
    if new_group := getattr(distributed_c10d, "_new_group_with_tag", None):
        distributed_c10d._new_group_with_tag = _adding_process_sets(new_group)
