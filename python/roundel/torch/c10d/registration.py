"""Fits the back end into `init_process_group` and `new_group`.

A back end has no say in how ranks meet, and is not told of a group on the ranks outside it. Roundel
needs both, so these two public functions are diverted. For other back ends they work as before.
"""

import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlparse

import torch.distributed as dist

from roundel._core import runtime
from roundel.torch.c10d import start, stores
from roundel.torch.c10d.group import NAME, RoundelProcessGroup
from roundel.torch.diversion import Function, divert

#: PyTorch lets nobody replace the rendezvous of these schemes, so ours have a prefix.
_SCHEMES = "env", "tcp"
_PREFIX = f"{NAME}+"


def _choosing_our_rendezvous(init_process_group: Function) -> Function:
    signature = inspect.signature(init_process_group)

    def diverted(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        if start.is_ours(given.get("backend")) and given.get("store") is None:
            url = given.get("init_method")
            url = "env://" if url is None else url
            if isinstance(url, str) and urlparse(url).scheme in _SCHEMES:
                given["init_method"] = _PREFIX + url
        return init_process_group(*bound.args, **bound.kwargs)

    return diverted


def _rendezvous(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
    """That of `env://` or `tcp://`. A launcher's job supplies what the script does not."""
    parts = urlparse(url.removeprefix(_PREFIX))
    query = dict(parse_qsl(parts.query))
    if parts.scheme == "env" and (runtime.is_launchers_job() or not runtime.is_kept_by_script()):
        for name in ("rank", "world_size"):
            if os.environ.get(name.upper()):
                query.setdefault(name, os.environ[name.upper()])

    def pytorchs_store(**given: Any) -> dist.Store:
        # Told of the others, rank 0 would wait for them, and could not say which is missing.
        own = urlencode({**query, "world_size": 1})
        return next(dist.rendezvous(f"{parts.scheme}://{parts.netloc}?{own}", **given))[0]

    if not runtime.is_kept_by_script():
        if "world_size" in query and not runtime.could_be_launchers_job(int(query["world_size"])):
            store = pytorchs_store(**options)  # It refuses a missing rank.
            return iter([(store, int(query["rank"]), int(query["world_size"]))])
        start.join_launchers_job()

    rank = int(query.setdefault("rank", str(runtime.rank())))
    size = int(query.setdefault("world_size", str(runtime.size())))
    if runtime.is_kept_by_script():
        start.require_same_place(rank, size)
    if runtime.is_launchers_job():
        _complete_environment()

    if runtime.local_size() == runtime.size():
        store = stores.in_shared_memory()
    elif parts.scheme == "tcp" or (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        query["rank"] = str(runtime.rank())  # The address is that of the launcher's rank 0.
        store = stores.over_tcp(lambda timeout: pytorchs_store(timeout=timeout))
    else:
        store = stores.at_a_free_port()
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


def _joining_first(new_group: Function) -> Function:
    """The job has all ranks of the default group, also those outside the new one."""
    signature = inspect.signature(new_group)

    def diverted(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if dist.is_initialized() and start.is_ours(given.get("backend")):
            start.join_default_group(given.get("timeout"))
        return new_group(*args, **kwargs)

    return diverted


def _create(options: Any, _backend_options: object) -> RoundelProcessGroup:
    start.join(options)
    ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
    return RoundelProcessGroup(ranks, options.group_id, options.timeout, options.store)


@functools.cache
def register() -> None:
    """Also the entry point that PyTorch calls when it meets the name."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    for scheme in _SCHEMES:
        dist.register_rendezvous_handler(_PREFIX + scheme, _rendezvous)
    runtime.store_finders.append(start.torchruns_store)
    divert(dist.init_process_group, _choosing_our_rendezvous)
    divert(dist.new_group, _joining_first)
