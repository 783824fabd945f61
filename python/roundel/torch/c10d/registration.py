"""Fits the back end into `init_process_group` and `new_group`.

A back end has no say in how ranks meet, and is not told of a group on the ranks outside it. Roundel
needs both, so these two public functions are diverted. For other back ends they work as before.
"""

import inspect
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlparse

import torch.distributed as dist

from roundel._core import runtime
from roundel.errors import UsageError
from roundel.torch.c10d import stores
from roundel.torch.c10d.group import NAME, RoundelProcessGroup
from roundel.torch.diversion import Function, divert

#: PyTorch lets nobody replace the rendezvous of these schemes, so ours have a prefix.
_SCHEMES = "env", "tcp"
_PREFIX = f"{NAME}+"


def _is_ours(backend: object) -> bool:
    """It may be named for a device, as in "cpu:roundel"."""
    return any(each.rpartition(":")[2] == NAME for each in str(backend).lower().split(","))


def _choosing_our_rendezvous(init_process_group: Function) -> Function:
    signature = inspect.signature(init_process_group)

    def diverted(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        if _is_ours(given.get("backend")) and given.get("store") is None:
            url = given.get("init_method")
            url = "env://" if url is None else url
            if isinstance(url, str) and urlparse(url).scheme in _SCHEMES:
                given["init_method"] = _PREFIX + url
        return init_process_group(*bound.args, **bound.kwargs)

    return diverted


def _rendezvous(url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
    """That of `env://` or `tcp://`, for which Roundel supplies what the script does not."""
    runtime.init()
    parts = urlparse(url.removeprefix(_PREFIX))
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
        store = stores.over_tcp(lambda timeout: next(dist.rendezvous(url, timeout=timeout))[0])
    return iter([(store, rank, size)])


def _complete_environment() -> None:
    """Libraries on top of torch.distributed read these, and mpirun and srun do not set them."""
    defaults: dict[str, object] = {
        "RANK": runtime.rank(),
        "WORLD_SIZE": runtime.size(),
        "LOCAL_RANK": runtime.local_rank(),
        "LOCAL_WORLD_SIZE": runtime.local_size(),
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))
    runtime.default_to_loopback("GLOO", "NCCL")  # For groups of those back ends.


def _require_same_place(rank: int, size: int) -> None:
    if (rank, size) != (runtime.rank(), runtime.size()):
        raise UsageError(
            f"torch.distributed takes this process for rank {rank} of {size}, but to Roundel it is "
            f"rank {runtime.rank()} of {runtime.size()}; start the job with `roundel run`, mpirun, "
            "srun, or torchrun on one host"
        )


def _create(options: Any, _backend_options: object) -> RoundelProcessGroup:
    runtime.init()
    ranks = list(options.global_ranks_in_group)
    if ranks:
        _require_same_place(dist.get_rank(), dist.get_world_size())
    else:
        _require_same_place(options.group_rank, options.group_size)
        ranks = list(range(options.group_size))
    return RoundelProcessGroup(ranks, options.group_id, options.timeout, options.store)


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    for scheme in _SCHEMES:
        dist.register_rendezvous_handler(_PREFIX + scheme, _rendezvous)
    divert(dist.init_process_group, _choosing_our_rendezvous)
