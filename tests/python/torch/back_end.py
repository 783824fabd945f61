"""Runs functions on the back end of torch.distributed, with inputs that every rank knows."""

import torch
import torch.distributed as dist
from torch.testing import assert_close

import roundel.torch as hvd

RANKS = range(3)
IS_OLD = torch.__version__ < "2.6"


def run(job, function, *args):
    def on_rank():
        dist.init_process_group("roundel")
        assert (dist.get_rank(), dist.get_world_size()) == (hvd.rank(), hvd.size())
        function(dist.get_rank(), *args)
        dist.destroy_process_group()

    job.run(on_rank)


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that sums are exact."""
    generator = torch.Generator().manual_seed(rank)
    real, imaginary = torch.randint(-5, 6, (2, *shape), generator=generator).to(dtype)
    return real + 1j * imaginary if dtype.is_complex else real


def everyones(*shape, dtype=torch.float32):
    return torch.stack([values(rank, *shape, dtype=dtype) for rank in range(dist.get_world_size())])


def equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def collectives(rank, async_op, group=None):
    """`rank` and `last` are numbered within the group, and `root` is the latter in the job."""
    size = dist.get_world_size()
    last = size - 1
    root = last if group is None else dist.get_global_rank(group, last)

    def do(collective, *args, **kwargs):
        if work := collective(*args, **kwargs, group=group, async_op=async_op):
            work.wait()

    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.complex64):
        for shape in [(), (0, 2), (5, 3), (70_001,)]:
            every = everyones(*shape, dtype=dtype)
            total = every.sum(0)

            do(dist.all_reduce, tensor := every[rank].clone())
            equal(tensor, total)
            do(dist.reduce, tensor := every[rank].clone(), root)
            equal(tensor, total if rank == last else every[rank])
            do(dist.broadcast, tensor := every[rank].clone(), root)
            equal(tensor, every[last])
            do(dist.all_gather, list(output := torch.ones_like(every)), every[rank])
            equal(output, every)
            do(dist.all_gather_into_tensor, output := torch.ones_like(every), every[rank])
            equal(output, every)
            output = torch.ones_like(every)  # As FSDP gathers: the input lies in the output.
            do(dist.all_gather_into_tensor, output, output[rank].copy_(every[rank]))
            equal(output, every)
            output = torch.ones_like(every)
            do(dist.gather, every[rank], list(output) if rank == last else None, root)
            equal(output, every if rank == last else torch.ones_like(every))
            output = torch.ones_like(total)
            do(dist.scatter, output, list(every) if rank == last else None, root)
            equal(output, every[rank])

            # Rank i holds table[i, j] for rank j.
            table = everyones(size, *shape, dtype=dtype)
            do(dist.reduce_scatter, output := torch.ones_like(total), list(table[rank]))
            equal(output, table[:, rank].sum(0))
            do(dist.reduce_scatter_tensor, output := torch.ones_like(total), table[rank])
            equal(output, table[:, rank].sum(0))
            do(dist.all_to_all, list(output := torch.ones_like(every)), list(table[rank]))
            equal(output, table[:, rank])
            do(dist.all_to_all_single, output := torch.ones_like(every), table[rank])
            equal(output, table[:, rank])
    do(dist.barrier)
