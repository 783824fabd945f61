"""The collectives, against what one process computes from both ranks' inputs."""

import pytest
import torch

import roundel.torch as hvd
from tests.python.torch.support import RANKS, assert_equal, noise, on_ranks

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def values(rank, shape=(5, 3), dtype=torch.float64):
    """Small whole numbers, which every type holds exactly."""
    return (noise(*shape, seed=rank).abs() * 3).floor().to(dtype)


def own(**options):
    return values(hvd.rank(), **options)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
@on_ranks
def test_allreduce_in_every_form(dtype):
    for shape in [(), (0, 2), (5, 3), (70, 1000)]:
        a, b = (values(rank, shape, dtype) for rank in RANKS)
        mine = (a, b)[hvd.rank()]
        for op, expected in {
            hvd.Average: ((a + b) / 2 if dtype in FLOATS else (a + b) // 2),
            hvd.Sum: a + b,
            hvd.Min: a.minimum(b),
            hvd.Max: a.maximum(b),
            hvd.Product: a * b,
        }.items():
            assert_equal(hvd.allreduce(mine, op=op), expected)
            assert_equal(hvd.synchronize(hvd.allreduce_async(mine, op=op)), expected)
            copies = [mine.clone() for _ in range(4)]
            assert hvd.allreduce_(copies[0], op=op) is copies[0]
            assert hvd.synchronize(hvd.allreduce_async_(copies[1], op=op)) is copies[1]
            assert hvd.grouped_allreduce_(copies[2:3], op=op)[0] is copies[2]
            hvd.synchronize(hvd.grouped_allreduce_async_(copies[3:], op=op))
            copies += hvd.grouped_allreduce([mine, mine], op=op)
            copies += hvd.synchronize(hvd.grouped_allreduce_async([mine], op=op))
            assert_equal(copies, [expected] * 7)
        assert_equal(mine, own(shape=shape, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *FLOATS], ids=str)
@on_ranks
def test_allgather_broadcast_and_alltoall(dtype):
    a, b = values(0, (4, 3), dtype), values(1, (6, 3), dtype)
    mine = (a, b)[hvd.rank()]
    both = torch.cat([a, b])
    assert_equal(hvd.allgather(mine), both)
    assert_equal(hvd.synchronize(hvd.allgather_async(mine[: 9 * hvd.rank()])), b)
    assert_equal(hvd.grouped_allgather([mine, mine[:0]]), (both, both[:0]))
    assert_equal(hvd.synchronize(hvd.grouped_allgather_async([mine])), [both])

    copies = [mine[:4].clone(), mine[:4].clone()]
    assert hvd.broadcast_(copies[0], 1) is copies[0]
    hvd.synchronize(hvd.broadcast_async_(copies[1], 1))
    copies += [hvd.broadcast(mine[:4], 1), hvd.synchronize(hvd.broadcast_async(mine[:4], 1))]
    assert_equal(copies, [b[:4]] * 4)

    halves = torch.cat([a.chunk(2)[hvd.rank()], b.chunk(2)[hvd.rank()]])
    assert_equal(hvd.alltoall(mine), halves)
    counts = torch.tensor([2, 3], dtype=torch.int32)
    assert_equal(hvd.synchronize(hvd.alltoall_async(mine)), (halves, counts))
    splits = ([1, 2], torch.tensor([0, 6], dtype=torch.int32))[hvd.rank()]
    rows, counts = ((a[:1], [1, 0]), (torch.cat([a[1:3], b]), [2, 6]))[hvd.rank()]
    assert_equal(hvd.alltoall(mine, splits), (rows, torch.tensor(counts, dtype=torch.int32)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, *FLOATS], ids=str)
@on_ranks
def test_reducescatter(dtype):
    mine = own(dtype=dtype)
    share = (values(0, dtype=dtype) + values(1, dtype=dtype)).split(3)[hvd.rank()]
    assert_equal(hvd.reducescatter(mine, op=hvd.Sum), share)
    assert_equal(hvd.reducescatter(mine, prescale_factor=2.0, postscale_factor=3.0), 3 * share)
    assert_equal(hvd.synchronize(hvd.reducescatter_async(mine, None, hvd.Sum)), share)
    assert_equal(hvd.grouped_reducescatter([mine, mine], op=hvd.Sum), [share, share])
    assert_equal(hvd.synchronize(hvd.grouped_reducescatter_async([mine], op=hvd.Sum)), [share])


@on_ranks
def test_which_groups_return_lists_and_which_tuples():
    row = [torch.ones(2)]
    assert type(hvd.grouped_allreduce(row)) is type(hvd.grouped_reducescatter(row)) is list
    assert type(hvd.grouped_allreduce_(row)) is type(hvd.grouped_allgather(row)) is tuple
    assert type(hvd.synchronize(hvd.grouped_allreduce_async(row))) is tuple


@on_ranks
def test_scale_factors_and_the_deprecated_average():
    total = values(0) + values(1)
    assert_equal(hvd.allreduce(own(), None, "x", hvd.Compression.none, hvd.Sum, 2, 4), 8 * total)
    assert_equal(hvd.allreduce_(own(), None, "x", hvd.Average, 2, 4), 4 * total)
    with pytest.deprecated_call():
        assert_equal(hvd.allreduce(own(), average=False), total)
    with pytest.raises(ValueError, match="not both"):
        hvd.allreduce(own(), average=True, op=hvd.Sum)


@on_ranks
def test_a_half_precision_average_near_the_limit_is_finite():
    large = torch.full((2000,), 40000.0)
    assert_equal(hvd.allreduce(large.half()), large.half())
    assert_equal(hvd.allreduce(large, compression=hvd.Compression.fp16), large)


@on_ranks
def test_compression():
    class Rounding(hvd.Compression.fp16):
        @staticmethod
        def compress(tensor):
            return tensor.round().half(), tensor.dtype

    fine = noise(4, seed=0, dtype=torch.float32) * 9
    for compression, expected in {
        hvd.Compression.none: fine,
        hvd.Compression.fp16: fine.half().float(),
        hvd.Compression.bf16: fine.bfloat16().float(),
        Rounding: fine.round(),
    }.items():
        assert_equal(compression.decompress(*compression.compress(fine)), expected)
        assert_equal(hvd.allreduce(fine, compression=compression), expected)
        share = hvd.reducescatter(fine, compression=compression)
        assert_equal(share, expected.chunk(2)[hvd.rank()])
    with pytest.raises(ValueError, match="compression must be"):
        hvd.allreduce(fine, compression="fp16")


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
        lambda tensor: tensor.mT.contiguous().mT,
        lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
        lambda tensor: torch._neg_view(-tensor),
    ],
    ids=["channels last", "transposed", "strided", "lazily negated"],
)
@on_ranks
def test_elements_pair_by_index_when_one_rank_has_another_layout(rearrange):
    a, b = (values(rank, (2, 3, 4, 5)) for rank in RANKS)
    mine = rearrange(b.clone()) if hvd.rank() == 1 else a.clone()
    strides = mine.stride()
    assert_equal(hvd.allgather(mine), torch.cat([a, b]))
    assert_equal(hvd.broadcast(mine, 1), b)
    assert_equal(hvd.allreduce_(mine, op=hvd.Sum), a + b)
    assert_equal(mine, a + b)
    assert mine.stride() == strides


@on_ranks
def test_in_place_on_parameters_and_inference_tensors():
    parameter = torch.nn.Parameter(own().T)
    assert_equal(hvd.broadcast_(parameter, 1).detach(), values(1).T)
    with torch.inference_mode():
        inferred = own().T
    assert_equal(hvd.broadcast_(inferred, 1), values(1).T)


@on_ranks
def test_handles_and_names():
    order = ["a", "b"][:: (1, -1)[hvd.rank()]]
    handles = {name: hvd.allreduce_async(torch.tensor(ord(name)), name=name) for name in order}
    namesake = hvd.allgather_async(torch.ones(1), name="a")
    assert len(hvd.synchronize(namesake)) == 2
    hvd.barrier()
    for name, handle in handles.items():
        assert type(handle) is int
        assert hvd.poll(handle)
        assert hvd.synchronize(handle) == ord(name)
        assert hvd.synchronize(handle) is None
        with pytest.raises(ValueError, match="handle"):
            hvd.poll(handle)

    if hvd.rank() == 0:
        handle = hvd.allreduce_async(own(), name="twice")
        assert not hvd.poll(handle)
        with pytest.raises(ValueError, match="still in flight"):
            hvd.allreduce_async(own(), name="twice")
    hvd.barrier()
    if hvd.rank() == 1:
        handle = hvd.allreduce_async(own(), name="twice")
    assert_equal(hvd.synchronize(handle), (values(0) + values(1)) / 2)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@on_ranks
def test_sparse_allreduce(op):
    a, b = values(0), values(1).triu()
    result = hvd.sparse_allreduce_async((a, b)[hvd.rank()].to_sparse(), "sparse", op)()
    assert not result.is_coalesced()
    assert result._nnz() == a.count_nonzero() + b.count_nonzero()
    assert_equal(result.to_dense(), (a + b) / (2 if op == hvd.Average else 1))


@on_ranks
def test_join():
    if hvd.rank() == 0:
        assert_equal(hvd.allreduce(own()), own() / 2)
        with pytest.raises(hvd.HorovodInternalError, match="join"):
            hvd.allgather(own())
    assert hvd.join(-1) == 0


@on_ranks
def test_a_process_set():
    second = hvd.add_process_set([1])
    if hvd.rank() == 1:
        assert_equal(hvd.allreduce(own(), process_set=second), own())
        assert_equal(hvd.broadcast(own(), 1, process_set=second), own())
        assert hvd.join(process_set=second) == 1
    else:
        with pytest.raises(ValueError, match="not in process set"):
            hvd.allreduce(own(), process_set=second)
    weight = torch.zeros(1, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0), process_set=second)
    (weight * (hvd.rank() + 1)).backward()
    optimizer.step()
    assert weight == -(hvd.rank() + 1)
    hvd.remove_process_set(second)


@on_ranks
def test_faults_have_horovods_types_and_leave_the_job_usable():
    rank, row = hvd.rank(), torch.ones(4)
    uneven = torch.ones(2 + rank)
    for message, mistake in [
        ("shape", lambda: hvd.allreduce(uneven)),
        ("shape", lambda: hvd.sparse_allreduce_async(uneven.to_sparse(), "s", hvd.Sum)()),
        ("dtype", lambda: hvd.allgather(row.to(FLOATS[rank]))),
        ("root", lambda: hvd.broadcast(row, rank)),
        ("reduce op", lambda: hvd.synchronize(hvd.allreduce_async(row, op=rank))),
        ("scalar", lambda: hvd.allgather(row[0])),
        ("Average or Sum", lambda: hvd.reducescatter(row, op=hvd.Adasum)),
    ]:
        with pytest.raises(hvd.HorovodInternalError, match=message):
            mistake()
    for message, mistake in [
        ("root", lambda: hvd.broadcast(row, 2)),
        ("3 splits", lambda: hvd.alltoall(row, [1, 1, 1])),
        ("more than 4 rows", lambda: hvd.alltoall(row, [3, 3])),
        ("integers", lambda: hvd.alltoall(row, torch.ones(2))),
        ("integers", lambda: hvd.alltoall(row, torch.ones(2, 1, dtype=torch.int32))),
        ("do not divide", lambda: hvd.alltoall(row[:3])),
        ("scalar", lambda: hvd.reducescatter(row[0])),
        ("complex64", lambda: hvd.allreduce(row.cfloat())),
        ("sparse_coo", lambda: hvd.allreduce(row.to_sparse())),
        ("sparse_coo", lambda: hvd.sparse_allreduce_async(row, "s", hvd.Sum)),
        ("Average or Sum", lambda: hvd.sparse_allreduce_async(row.to_sparse(), "s", hvd.Max)),
        ("expanded", lambda: hvd.allreduce_(row.expand(2, 4))),
        ("not a float", lambda: hvd.allreduce(1.0)),
        ("list or tuple", lambda: hvd.grouped_allreduce(row)),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
    with pytest.raises((hvd.HorovodInternalError, ValueError)[rank], match="not a list"):
        hvd.allreduce((row, [1.0])[rank])
    assert_equal(hvd.allreduce(row), row)


def gradient_of(collective, rows=5):
    """With `values(10 + rank)` as the incoming gradient."""
    tensor = own(shape=(rows, 3)).requires_grad_()
    output = collective(tensor)
    output += 0  # An output can be changed in place.
    output.backward(values(10 + hvd.rank(), output.shape))
    return tensor.grad


@on_ranks
def test_gradients():
    rank = hvd.rank()

    def incoming(*rows):
        return [values(10 + member, (count, 3)) for member, count in enumerate(rows)]

    total = sum(incoming(5, 5))
    assert_equal(gradient_of(hvd.allreduce), total / 2)
    scaled = gradient_of(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=4.0))
    assert_equal(scaled, 4 * total)
    assert_equal(gradient_of(lambda x: hvd.broadcast(x, 1)), rank * total / 2)
    assert_equal(gradient_of(hvd.allgather, 2 + rank), (total / 2).split([2, 3])[rank])
    joined = torch.cat(incoming(3, 2))
    assert_equal(gradient_of(hvd.reducescatter), joined)
    scaled = gradient_of(lambda x: hvd.reducescatter(x, op=hvd.Sum, postscale_factor=4.0))
    assert_equal(scaled, 8 * joined)
    # Each sends 1 row to rank 0 and 3 to rank 1, and keeps its last to itself.
    first, second = incoming(2, 6)
    expected = torch.cat([first.chunk(2)[rank], second.chunk(2)[rank], torch.zeros(1, 3)])
    assert_equal(gradient_of(lambda x: hvd.alltoall(x, [1, 3])[0]), expected)


@pytest.mark.parametrize("name", ["allreduce", "allgather", "reducescatter"])
@on_ranks
def test_a_group_has_the_gradients_of_its_members(name):
    single, grouped = getattr(hvd, name), getattr(hvd, f"grouped_{name}")
    actual = gradient_of(lambda x: grouped([x.long(), x[:2].float(), x])[2])
    assert_equal(actual, gradient_of(single))


@on_ranks
def test_second_derivative():
    tensor = own().requires_grad_()
    (first,) = torch.autograd.grad(hvd.allreduce(tensor).pow(3).sum(), tensor, create_graph=True)
    first.sum().backward()
    assert_equal(tensor.grad, 3 * (values(0) + values(1)))
    assert not hvd.synchronize(hvd.allreduce_async(tensor)).requires_grad


@on_ranks
def test_a_write_during_an_asynchronous_operation_is_refused():
    for start in [
        hvd.allreduce_async,
        hvd.allreduce_async_,
        hvd.allgather_async,
        hvd.alltoall_async,
        hvd.reducescatter_async,
        lambda tensor: hvd.broadcast_async(tensor, 0),
        lambda tensor: hvd.grouped_allreduce_async([own(), tensor]),
    ]:
        tensor = own(shape=(4, 3))
        handle = start(tensor)
        tensor[0] += 1
        while hvd.rank() == 0 and not hvd.poll(handle):
            pass
        with pytest.raises(ValueError, match="changed while an asynchronous operation"):
            hvd.synchronize(handle)


@on_ranks
def test_writes_that_an_asynchronous_operation_cannot_see_are_allowed():
    total = values(0) + values(1)
    buffer = own()
    handle = hvd.allreduce_async(buffer[:2], op=hvd.Sum)
    buffer[2:] = 0
    assert_equal(hvd.synchronize(handle), total[:2])

    transposed = own().T
    handle = hvd.allreduce_async_(transposed, op=hvd.Sum)
    while not hvd.poll(handle):
        pass
    transposed += 1
    assert_equal(hvd.synchronize(handle), total.T + 1)

    with torch.inference_mode():
        assert_equal(hvd.synchronize(hvd.allreduce_async(own(), op=hvd.Sum)), total)
