"""Messages between pairs of ranks, through torch.distributed."""

from __future__ import annotations

import torch
import torch.distributed as dist

from workloads.collectives import check_tiled, pattern, tiled
from workloads.libraries import Library
from workloads.workload import Workload


def ping_pong(library: Library, nbytes: int) -> Workload:
    """There and back: each even rank sends to the next, which returns what it has received."""
    rank, peer = library.rank, library.rank ^ 1
    if peer == library.size:
        return Workload(lambda: None, nbytes)
    array = tiled(nbytes // 4, pattern(rank))
    tensor = torch.from_numpy(array)

    def serve() -> None:
        dist.send(tensor, peer)
        dist.recv(tensor, peer)

    def answer() -> None:
        dist.recv(tensor, peer)
        dist.send(tensor, peer)

    if rank < peer:
        dist.send(tensor, peer)
        tensor.zero_()
        dist.recv(tensor, peer)
    else:
        answer()
    check_tiled(array, pattern(min(rank, peer)))
    return Workload(serve if rank < peer else answer, nbytes)
