"""Every collective, type and op on a device, against arithmetic on all ranks' inputs.

Each input is still being written when the call is made, and each output is read on another stream.
"""

import functools
import itertools

import torch

import roundel.torch as hvd
from roundel import _native
from roundel.torch import forms, handles
from tests.python.transport.device import routes
from tests.python.transport.device.routes import leaves_idle, on_routes

on_every_route = on_routes(*routes.EVERY_ROUTE)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
TYPES = [torch.bool, *INTEGERS, *FLOATS]
FOLDS = {
    hvd.Sum: torch.add,
    hvd.Average: torch.add,
    hvd.Min: torch.minimum,
    hvd.Max: torch.maximum,
    hvd.Product: torch.mul,
}


def everyones(dtype, rows):
    """By rank, whole numbers so small that every type holds each result. `rows` takes a rank."""
    lowest, past = (0, 2) if dtype == torch.bool else (-2 if dtype.is_signed else 0, 4)
    generators = [torch.Generator().manual_seed(rank) for rank in range(hvd.size())]
    return [
        torch.randint(lowest, past, (rows(rank), 37), generator=generator).double()
        for rank, generator in enumerate(generators)
    ]


def reduced(inputs, op, dtype):
    total = functools.reduce(FOLDS[op], inputs)
    if op == hvd.Average:
        total = total / len(inputs)
    return total if dtype.is_floating_point else total.trunc()


def check(gpu, start, dtype, own, expected):
    with gpu.new_stream():
        handle = start(gpu.send(own, dtype))
        gpu.send([0])  # Work that follows the call, and must neither delay nor disturb it.
    with gpu.new_stream():
        result = hvd.synchronize(handle)
        result = result[0] if isinstance(result, tuple) else result
        assert (result.device, result.dtype) == (gpu.device, dtype)
        assert result.tolist() == expected.to(dtype).tolist(), (dtype, start)


def types_and_ops():
    pairs = itertools.product(TYPES, FOLDS)
    return [pair for pair in pairs if pair != (torch.bool, hvd.Average)]


@on_every_route
def test_allreduce_of_every_type_and_op(gpu, rank):
    for index, (dtype, op) in enumerate(types_and_ops()):
        inputs = everyones(dtype, lambda _: 7)
        start = functools.partial([hvd.allreduce_async, hvd.allreduce_async_][index % 2], op=op)
        check(gpu, start, dtype, inputs[rank], reduced(inputs, op, dtype))


@on_every_route
def test_reducescatter_of_every_type_and_op(gpu, rank):
    def start(tensor, op):
        # Horovod's own function takes only Sum and Average. torch.distributed's come this way.
        group, form = hvd.global_process_set.group, forms.REDUCESCATTER_ASYNC
        return handles.register(_native.call(group, form, tensor, None, op, 1.0, 1.0, 0), [tensor])

    for index, (dtype, op) in enumerate(types_and_ops()):
        inputs = everyones(dtype, lambda _, even=index % 2: 8 if even else 7)
        share = reduced(inputs, op, dtype).tensor_split(hvd.size())[rank]
        form = hvd.reducescatter_async if op in (hvd.Sum, hvd.Average) else start
        check(gpu, functools.partial(form, op=op), dtype, inputs[rank], share)


@on_every_route
@leaves_idle("ipc", "nccl")
def test_adasum_adds_orthogonal_vectors(gpu, rank):
    vectors = torch.diag(torch.arange(1.0, hvd.size() + 1))
    for dtype in FLOATS:
        start = functools.partial(hvd.allreduce_async, op=hvd.Adasum)
        check(gpu, start, dtype, vectors[rank], vectors.sum(0))


@on_every_route
def test_scaling_and_compression(gpu, rank):
    wires = [hvd.Compression.none, hvd.Compression.fp16, hvd.Compression.bf16]
    for dtype, wire in itertools.product(FLOATS, wires):
        inputs = everyones(dtype, lambda _: 8)
        expected = (2 * reduced(inputs, hvd.Average, dtype)).tolist()
        options = {"compression": wire, "prescale_factor": 0.5, "postscale_factor": 4}
        gpu.check(hvd.allreduce(gpu.send(inputs[rank], dtype), **options), expected)


@on_every_route
def test_broadcast_of_every_type(gpu, rank):
    for index, dtype in enumerate(TYPES):
        inputs, root = everyones(dtype, lambda _: 3), index % hvd.size()
        form = [hvd.broadcast_async, hvd.broadcast_async_][index // 4 % 2]
        check(gpu, functools.partial(form, root_rank=root), dtype, inputs[rank], inputs[root])


@on_every_route
def test_allgather_of_every_type(gpu, rank):
    for dtype, rows in itertools.product(TYPES, [lambda _: 2, lambda rank: (rank + 2) % 3]):
        inputs = everyones(dtype, rows)
        check(gpu, hvd.allgather_async, dtype, inputs[rank], torch.cat(inputs))


@on_every_route
def test_alltoall_of_every_type(gpu, rank):
    ranks = range(hvd.size())
    even = [[2 for _ in ranks] for _ in ranks]
    uneven = [[(sender + 2 * receiver + 1) % 3 for receiver in ranks] for sender in ranks]
    for dtype, splits in itertools.product(TYPES, [even, uneven]):
        inputs = everyones(dtype, lambda sender, splits=splits: sum(splits[sender]))
        arriving = torch.cat([inputs[sender].split(splits[sender])[rank] for sender in ranks])
        start = functools.partial(hvd.alltoall_async, splits=splits[rank])
        check(gpu, start, dtype, inputs[rank], arriving)


@on_routes(*routes.REAL)
def test_a_large_group(gpu, rank):
    lengths = [4_000_003, 1, 0, 65_537]
    ramps = [torch.arange(length, device=gpu.device).float() % 1024 for length in lengths]
    sums = hvd.grouped_allreduce([gpu.copy_late(each + rank) for each in ramps], op=hvd.Sum)
    for ramp, total in zip(ramps, sums, strict=True):
        assert torch.equal(total, ramp * hvd.size() + sum(range(hvd.size())))


@on_routes(*routes.EVERY_ROUTE, ranks=[2, 4])
def test_a_joined_rank_changes_no_result(gpu, rank):
    hvd.allreduce(gpu.send([1]))
    if rank == 0:
        for dtype, op in itertools.product([torch.int64, *FLOATS], FOLDS.keys() - {hvd.Average}):
            gpu.check(hvd.allreduce(gpu.send([-3, 2, 5], dtype), op=op), [-3, 2, 5])
    hvd.join()
