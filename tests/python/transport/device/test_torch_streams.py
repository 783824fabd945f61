"""The order of streams, and the lifetime of memory, around a collective on a GPU."""

import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import roundel.torch as hvd
from tests.python.transport.device import routes
from tests.python.transport.device.routes import on_routes

with_cuda_driver = on_routes(*routes.WITH_CUDA_DRIVER)
never_waiting = on_routes(*routes.DIRECT)


def rank_sum():
    return sum(range(hvd.size()))


@contextlib.contextmanager
def back_end():
    dist.init_process_group("roundel")
    yield
    dist.destroy_process_group()


def connect(gpu):
    """Does what only a first operation does, some of which waits for the GPU."""
    tensor = gpu.send([1])
    for result in hvd.allreduce(tensor), hvd.allgather(tensor), gpu.copy_late(tensor):
        assert set(result.tolist()) == {1}
    hvd.barrier()


@never_waiting
def test_the_host_does_not_wait_for_the_gpu(gpu, rank):
    connect(gpu)
    tensor = gpu.send([rank])
    hvd.barrier()
    with gpu.stalled():
        result = hvd.allgather(hvd.allreduce(hvd.allreduce_(tensor), op=hvd.Sum))
    gpu.check(result, [rank_sum()] * hvd.size())


@with_cuda_driver
def test_handles_follow_the_current_stream(gpu, rank):
    with gpu.new_stream():
        transposed = gpu.send([[rank, 2], [4, 6]]).T
        handles = [hvd.allgather_async(gpu.send([rank])), hvd.allreduce_async_(transposed)]
    gpu.check(hvd.synchronize(handles[0]), list(range(hvd.size())))
    gpu.check(hvd.synchronize(handles[1]), [[rank_sum() / hvd.size(), 4], [2, 6]])


@never_waiting
def test_every_stream_that_waits_is_ordered(gpu, rank):
    def check(start, waits):
        with gpu.new_stream():
            tensor = gpu.send([rank + 1])
            gpu.check(tensor, [rank + 1])
            hvd.barrier()
            copies = []
            with gpu.stalled():
                operation = start(tensor)
                for wait in waits:
                    with gpu.new_stream():
                        wait(operation)
                        copies.append((gpu.streams.current_stream(), gpu.copy_late(tensor)))
                hvd.barrier()
        for stream, copy in copies:
            with gpu.streams.stream(stream):
                gpu.check(copy, [rank_sum() + hvd.size()])

    def spin(is_done):
        return lambda operation: any(is_done(operation) for _ in range(10**7))

    connect(gpu)
    check(lambda each: hvd.allreduce_async_(each, op=hvd.Sum), [spin(hvd.poll), hvd.synchronize])
    waits = [lambda work: work.wait()] * 2 + [spin(lambda work: work.is_completed())]
    if gpu.route in routes.ON_CUDA:  # A future knows no device that is defined in Python.
        waits += [lambda work: work.get_future().wait()] * 2
    with back_end():
        check(lambda each: dist.all_reduce(each, async_op=True), waits)


@on_routes(*routes.DIRECT, ranks=[2, 4])
def test_a_future_holds_up_neither_the_host_nor_the_stream(gpu, rank):
    """As DistributedDataParallel asks for one in the middle of a backward pass."""
    connect(gpu)
    tensors = [gpu.send([rank + 1]), gpu.send([rank + 1])]
    gpu.check(torch.cat(tensors), [rank + 1] * 2)
    total = [rank_sum() + hvd.size()]

    def start():
        return [dist.all_reduce(each, async_op=True) for each in tensors]

    with back_end():
        if rank == 0:
            works = start()
            read = works[0].get_future().then(lambda x: gpu.copy_late(x.value()[0]).tolist())
        hvd.barrier()  # Only now do the others begin, and their GPUs later still.
        with gpu.stalled() if rank > 0 else contextlib.nullcontext():
            if rank > 0:
                works = start()
            hvd.barrier()
            if rank == 0:
                works[1].get_future()  # By now that one is queued on the GPU.
                gpu.check(gpu.copy_late(gpu.send([7])), [7])
            hvd.barrier()
        assert rank > 0 or read.wait() == total
        for work, tensor in zip(works, tensors, strict=True):
            work.wait()
            gpu.check(tensor, total)


@never_waiting
def test_a_barrier_orders_the_stream_after_what_came_before(gpu, rank):
    connect(gpu)
    tensor = gpu.send([rank + 1])
    with back_end():
        with gpu.new_stream():
            late = gpu.send([rank + 1])
            dist.all_reduce(late, async_op=True)
        dist.all_reduce(tensor, async_op=True)
        dist.barrier()
        gpu.check(torch.cat([tensor, late]), [rank_sum() + hvd.size()] * 2)


@on_routes(*routes.EVERY_ROUTE, ranks=[2, 4])
def test_sends_go_round_a_ring_in_the_order_of_their_streams(gpu, rank):
    after, before = (rank + 1) % hvd.size(), (rank - 1) % hvd.size()
    with back_end():
        with gpu.new_stream():
            room = gpu.send([-1] * 300)
            works = [dist.irecv(room, before), dist.isend(gpu.send([rank] * 300), after)]
        with gpu.new_stream():
            for work in works:
                work.wait()
            gpu.check(room, [before] * 300)
            if rank == 0:
                dist.send(gpu.send([7] * 300), 1, tag=2)
            if rank == 1:
                assert dist.recv(room, tag=2) == 0
                gpu.check(room, [7] * 300)


@on_routes("double-ipc", ranks=[2])
def test_a_future_raises_if_the_gpu_has_failed(gpu, rank):
    with back_end():
        work = dist.all_reduce(gpu.send([1]), async_op=True)
        with mock.patch.object(gpu.fake.Stream, "record_event", side_effect=RuntimeError("sticky")):
            future = work.get_future()
            with pytest.raises(RuntimeError, match="sticky"):
                future.wait()


@never_waiting
def test_an_input_may_be_dropped_on_another_stream_than_made_it(gpu, rank):
    connect(gpu)
    tensor = gpu.send([rank] * 300)
    gpu.check(tensor, [rank] * 300)
    home = gpu.streams.current_stream()
    hvd.barrier()
    with gpu.new_stream():
        with gpu.stalled():
            result = hvd.allreduce(tensor, op=hvd.Sum)
            del tensor
            with gpu.streams.stream(home):
                gpu.reuse_free_memory(result)
            hvd.barrier()
        gpu.check(result, [rank_sum()] * 300)


@never_waiting
def test_an_output_may_be_dropped_on_the_stream_that_waited(gpu, rank):
    connect(gpu)
    home = gpu.streams.current_stream()
    handle = hvd.allreduce_async(gpu.send([rank] * 300), op=hvd.Sum)
    with gpu.new_stream():
        result = hvd.synchronize(handle)
        gpu.check(result, [rank_sum()] * 300)
        with gpu.stalled():
            copy = gpu.copy_late(result)
            del result
            with gpu.streams.stream(home):
                gpu.reuse_free_memory(copy)
        gpu.check(copy, [rank_sum()] * 300)


@on_routes(*routes.DIRECT, ranks=[4])
def test_ranks_use_process_sets_in_any_order(gpu, rank):
    added = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2, 3])]
    own = [each for each in [hvd.global_process_set, *added] if each.included()]
    shuffle = random.Random(rank).shuffle
    for step in range(4):
        shuffle(own)
        handles = [
            hvd.allreduce_async(gpu.send([rank + step]), op=hvd.Sum, process_set=each)
            for each in own
        ]
        for each, handle in zip(own, handles, strict=True):
            gpu.check(hvd.synchronize(handle), [sum(each.ranks) + step * each.size()])
    for each in added:
        hvd.remove_process_set(each)


@with_cuda_driver
def test_gathers_write_into_pytorchs_memory(gpu, rank):
    ranks = list(range(hvd.size()))
    count = gpu.fake.double.gpu_double_allocations if gpu.fake else int
    with back_end():
        connect(gpu)
        dist.all_reduce(gpu.send([1]))  # The group has a communicator of its own.
        before = count()
        gpu.check(hvd.allgather(gpu.send([rank])), ranks)
        gpu.check(hvd.alltoall(gpu.send([rank] * hvd.size())), ranks)
        gpu.check(hvd.reducescatter(gpu.send(ranks)), [rank])
        whole = gpu.send([rank if each == rank else -1 for each in ranks])
        dist.all_gather_into_tensor(whole, whole[rank : rank + 1])  # As FSDP does.
        gpu.check(whole, ranks)
        parts = [gpu.send([0] * (each + 1)) for each in ranks]
        dist.all_gather(parts, gpu.send([rank] * (rank + 1)), async_op=True).wait()
        gpu.check(torch.cat(parts), [each for each in ranks for _ in range(each + 1)])
        share = gpu.send([0])
        dist.reduce_scatter_tensor(share, gpu.send(ranks))
        gpu.check(share, [rank * hvd.size()])
        dist.all_to_all_single(whole, gpu.send([10 * rank] * hvd.size()))
        gpu.check(whole, [10 * each for each in ranks])
    assert count() == before, "memory was taken from the driver"
