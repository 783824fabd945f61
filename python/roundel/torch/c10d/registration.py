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
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlparse

import torch.distributed as dist
from torch.distributed import distributed_c10d

from roundel._core import runtime
from roundel._core.registration import add_process_set
from roundel.errors import UsageError
from roundel.process_sets import ProcessSet, find_group
from roundel.torch.c10d import stores
from roundel.torch.c10d.group import NAME, RoundelProcessGroup

Meeting = Iterator[tuple[dist.Store, int, int]]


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
    """The rendezvous `env://` or `tcp://`, for which Roundel supplies what the script does not."""
    if not _is_ours(_backend_being_initialized()):
        return meet_as_usual(url, **options)
    runtime.init()
    parts = urlparse(url)
    query = dict(parse_qsl(parts.query))
    given = os.environ if runtime.is_launchers_job() and parts.scheme == "env" else {}
    rank = int(query.setdefault("rank", given.get("RANK") or str(runtime.rank())))
    size = int(query.setdefault("world_size", given.get("WORLD_SIZE") or str(runtime.size())))
    _require_same_place(rank, size)
    if runtime.is_launchers_job():
        _complete_environment()

    if runtime.local_size() == size:
        store = stores.in_shared_memory()
    elif parts.scheme == "env" and not os.environ.get("MASTER_ADDR"):
        store = stores.absent("set MASTER_ADDR and MASTER_PORT before init_process_group")
    else:
        url = f"{parts.scheme}://{parts.netloc}?{urlencode(query)}"
        store = stores.over_tcp(lambda timeout: next(meet_as_usual(url, timeout=timeout))[0])
    return iter([(store, rank, size)])


def _complete_environment() -> None:
    """Libraries on top of torch.distributed read these, and mpirun and srun do not set them."""
    defaults: dict[str, object] = {
        "RANK": runtime.rank(),
        "WORLD_SIZE": runtime.size(),
        "LOCAL_RANK": runtime.local_rank(),
        "LOCAL_WORLD_SIZE": runtime.local_size(),
    }
    if runtime.local_size() == runtime.size():
        # Or else a group of another back end would listen at the host's own address.
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))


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
    for scheme in handlers.keys() & {"env", "tcp"}:
        handlers[scheme] = partial(_meet, handlers[scheme])
    if new_group := getattr(distributed_c10d, "_new_group_with_tag", None):
        distributed_c10d._new_group_with_tag = _adding_process_sets(new_group)
