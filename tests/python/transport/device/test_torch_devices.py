"""PyTorch's tensors on a device: the cases with results worked out by hand, on two ranks."""

import pytest
import torch

import roundel.torch as hvd
from roundel import _native
from roundel.errors import MismatchError, UsageError
from tests.python.transport.device import routes
from tests.python.transport.device.routes import leaves_idle, on_routes

on_every_route = on_routes(*routes.EVERY_ROUTE, ranks=[2])
on_a_device = on_routes(*routes.ON_A_DEVICE, ranks=[2])


@on_every_route
def test_allreduce(gpu, rank):
    before = gpu.groups()
    tensor = gpu.send([1 + rank, 4])
    gpu.check(hvd.allreduce(tensor), [1.5, 4])
    gpu.check(tensor, [1 + rank, 4])
    gpu.check(hvd.allreduce(tensor, op=hvd.Min, prescale_factor=-2, postscale_factor=3), [-12, -24])
    assert hvd.allreduce_(tensor, op=hvd.Product) is tensor
    gpu.check(tensor, [2, 16])
    gpu.check(hvd.allreduce(gpu.send([2049]), compression=hvd.Compression.fp16), [2048])
    gpu.check(hvd.allreduce(gpu.send([257]), compression=hvd.Compression.bf16), [256])
    dtypes = [torch.int64, torch.float16, torch.bfloat16, torch.float64]
    for result in hvd.grouped_allreduce([gpu.send(rank + 1, each) for each in dtypes], op=hvd.Sum):
        gpu.check(result, 3)
    assert gpu.groups() - before == (6 if gpu.route == "double" else 0)


@on_every_route
@leaves_idle("nccl")
def test_what_nccl_lacks(gpu, rank):
    gpu.check(hvd.allreduce(gpu.send([100 + rank], torch.int8)), [100])
    gpu.check(hvd.allreduce(gpu.send([rank + 1], torch.int16), op=hvd.Sum), [3])
    gpu.check(hvd.allreduce(gpu.send([[2, 0], [0, 3]][rank]), op=hvd.Adasum), [2, 3])


@on_every_route
def test_other_collectives(gpu, rank):
    gpu.check(hvd.allgather(gpu.send([[rank, 7]] * (rank + 1))), [[0, 7], [1, 7], [1, 7]])
    gpu.check(hvd.allgather(gpu.send([])), [])
    gpu.check(hvd.broadcast(gpu.send([rank == 1], torch.bool), 1), [True])
    rows, received = hvd.alltoall(gpu.send([10 * rank, 1, 2]), splits=[[1, 2], [3, 0]][rank])
    gpu.check(rows, [[0, 10, 1, 2], [1, 2]][rank])
    assert received.tolist() == [[1, 3], [2, 0]][rank]
    gpu.check(hvd.reducescatter(gpu.send([rank, 2, 4])), [[0.5, 2], [4]][rank])


@on_every_route
def test_layouts_and_mixed_groups(gpu, rank):
    transposed = gpu.send([[rank, 2], [4, 6]]).T
    hvd.allreduce_(transposed, op=hvd.Sum)
    gpu.check(transposed, [[1, 8], [4, 12]])
    on_host, on_device = hvd.grouped_allgather([torch.tensor([rank]), gpu.send([rank + 5])])
    assert on_host.is_cpu
    assert on_host.tolist() == [0, 1]
    gpu.check(on_device, [5, 6])
    with pytest.raises(UsageError, match="expanded"):
        hvd.allreduce_(gpu.send([1]).expand(3))


@on_a_device
@leaves_idle("ipc", "nccl")
def test_ranks_must_agree_on_the_device(gpu, rank):
    with pytest.raises(MismatchError, match="rank 0 has the CPU, rank 1 has a GPU"):
        hvd.allreduce(gpu.send([1]) if rank else torch.ones(1))


@on_every_route
def test_process_sets_and_join(gpu, rank):
    alone = hvd.add_process_set([1])
    if rank == 1:
        tensor = gpu.send([2049])
        options = {"compression": hvd.Compression.fp16, "postscale_factor": 2, "process_set": alone}
        gpu.check(hvd.allreduce(tensor, **options), [4096])
        gpu.check(hvd.allgather(tensor, process_set=alone), [2049])
    hvd.remove_process_set(alone)
    hvd.allreduce(gpu.send([1]))
    if rank == 1:
        gpu.check(hvd.allreduce(gpu.send([6])), [3])
    assert hvd.join(gpu.device.index or 0) == 1


@on_every_route
def test_gradients_of_collectives(gpu, rank):
    tensor = gpu.send([1.0] * (rank + 1)).requires_grad_()
    (hvd.allgather(hvd.allreduce(tensor.sum()) * tensor) * gpu.send([1, 2, 3])).sum().backward()
    # The mean is 1.5, and its own gradient is the mean of 1 and 2 + 3.
    gpu.check(tensor.grad, [[1.5 + 3], [3 + 3, 4.5 + 3]][rank])


@on_routes(*routes.WITH_CUDA_DRIVER, ranks=[2])
@leaves_idle("ipc", "nccl")
def test_the_libraries_are_reported(gpu, rank):
    assert _native.cuda_available()
    assert (_native.nccl_version() > 0) == (gpu.route in (*routes.ON_CUDA, "double"))
