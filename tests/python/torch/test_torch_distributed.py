"""The back end of torch.distributed, against plain arithmetic and training in one process."""

import copy
import functools
import operator
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import roundel.torch as hvd
from harness import Job
from roundel.errors import MismatchError, UsageError

RANKS = range(3)
IS_OLD = torch.__version__ < "2.6"


@pytest.fixture(scope="module")
def trio():
    with Job(ranks=3, env={"OMP_NUM_THREADS": "1"}, timeout=120, framework="torch") as started:
        yield started


@pytest.fixture(params=["trio", "two_hosts"])
def anywhere(request):
    return request.getfixturevalue(request.param)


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


@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective(anywhere, async_op):
    run(anywhere, collectives, async_op)


@pytest.mark.skipif(not hasattr(dist, "set_timeout"), reason="it sorts ranks, and cannot split")
def test_groups_keep_the_order_of_their_ranks(trio):
    def check(rank):
        group = dist.new_group([2, 0, 1], sort_ranks=False)
        own = [2, 0, 1].index(rank)
        assert dist.get_rank(group) == own
        collectives(own, False, group)
        # Each sends j rows to the j-th of the group.
        output = torch.empty(3 * own, 2)
        dist.all_to_all_single(output, values(own, 3, 2), [own] * 3, [0, 1, 2], group=group)
        equal(output, torch.cat([values(n, 3, 2).split([0, 1, 2])[own] for n in RANKS]))
        dist.monitored_barrier(group)
        if rank == 2:
            dist.send(torch.ones(1), 1, group)
        if rank == 1:
            assert dist.recv(torch.ones(1), group=group) == 2

        part = dist.split_group(group, [[2, 0]], group_desc="ends")
        if rank == 0:
            assert part == dist.GroupMember.NON_GROUP_MEMBER
            return
        assert (dist.get_process_group_ranks(part), part.group_desc) == ([1, 2], "ends")
        dist.all_gather_into_tensor(output := torch.empty(2), torch.tensor([10.0 * rank]), part)
        assert output.tolist() == [10, 20]

    run(trio, check)


def test_bitwise_ops_premultiplied_sums_and_float8(trio):
    def check(rank):
        bits = [0b1110, 0b0111, -0b1001]
        for op, fold in {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}.items():
            dist.all_reduce(tensor := torch.full((999,), bits[rank]), getattr(ReduceOp, op))
            assert tensor.unique().tolist() == [functools.reduce(fold, bits)]

        every = everyones(3, 2)
        total = every[0] + 2 * every[1] + 3 * every[2]
        for factor in (1.0 + rank, torch.tensor([1.0 + rank])):
            op = dist._make_nccl_premul_sum(factor)
            dist.all_reduce(tensor := every[rank].clone(), op)
            equal(tensor, total)
            dist.reduce(tensor := every[rank].clone(), 1, op)
            equal(tensor, total if rank == 1 else every[rank])
            dist.reduce_scatter_tensor(output := torch.empty(1, 2), every[rank], op)
            equal(output[0], total[rank])

        small = every.to(torch.float8_e4m3fn)
        dist.broadcast(tensor := small[rank].clone(), 2)
        equal(tensor.float(), every[2])
        dist.all_gather_into_tensor(output := torch.empty_like(small), small[rank])
        equal(output.float(), every)
        with pytest.raises(UsageError, match="float8_e4m3fn is not supported"):
            dist.all_reduce(tensor)

    run(trio, check)


def test_send_and_receive(anywhere):
    def check(rank):
        size = dist.get_world_size()
        after, before = (rank + 1) % size, (rank - 1) % size
        for shape in [(), (0,), (3, 2), (300_001,)]:
            room = torch.empty(shape[::-1]).t()
            ring = [
                dist.P2POp(dist.irecv, room, before),
                dist.P2POp(dist.isend, values(rank, *shape), after),
            ]
            for work in dist.batch_isend_irecv(ring):
                work.wait()
            equal(room, values(before, *shape))

        # Receives that are open hold up no barrier, and tags overtake each other.
        rooms = torch.zeros(2, dtype=torch.complex64)
        works = [dist.irecv(rooms[tag], before, tag=tag) for tag in range(2)]
        dist.barrier()
        assert not any(work.is_completed() for work in works)
        dist.barrier()
        for tag in (1, 0):
            dist.send(torch.tensor(tag + 1j), after, tag=tag)
            works[tag].wait()
        assert rooms.tolist() == [1j, 1 + 1j]

        if rank > 0:
            dist.send(torch.tensor([rank]), 0)
        for _ in range(size - 1 if rank == 0 else 0):
            sender = dist.recv(room := torch.tensor([0]))
            assert sender == room.item()
        if not IS_OLD and rank < 2:
            objects = [{"from": rank}, "x" * 100_000 * (1 - rank)]
            dist.recv_object_list(objects, 0) if rank else dist.send_object_list(objects, 1)
            assert objects == [{"from": 0}, "x" * 100_000]
        if rank < 2:
            with pytest.raises(MismatchError, match="sends 2 elements of float32, but rank 1"):
                dist.recv(torch.ones(3), 0) if rank else dist.send(torch.ones(2), 1)

    run(anywhere, check)


@pytest.mark.skipif(IS_OLD, reason="it has no pipelining")
@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_a_pipeline_equals_one_process(anywhere, schedule):
    def check(rank):
        from torch.distributed import pipelining

        size = dist.get_world_size()
        torch.manual_seed(0)
        whole = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(size)))
        own = copy.deepcopy(whole[rank])
        stage = pipelining.PipelineStage(own, rank, size, torch.device("cpu"))
        steps = getattr(pipelining, schedule)(stage, 4, loss_fn=nn.functional.mse_loss)
        optimizer = torch.optim.SGD([*own.parameters(), *whole.parameters()], lr=0.1)
        for step in range(3):
            inputs, targets = values(step, 2, 8, 5)
            optimizer.zero_grad()
            steps.step(*[inputs][: rank == 0], target=targets if rank == size - 1 else None)
            nn.functional.mse_loss(whole(inputs), targets).backward()
            optimizer.step()
        assert_close(own.state_dict(), whole[rank].state_dict())

    run(anywhere, check)


def test_timeouts_and_aborts_end_one_group_and_say_why(anywhere):
    def check(rank):
        # Too large for an announcement, which would still serve the late rank.
        last, one = dist.get_world_size() - 1, torch.ones(10_000)

        def fails_without_the_last(group, call, message):
            if rank != last:
                with pytest.raises(RuntimeError, match=message):
                    call(group)
            dist.barrier()
            with pytest.raises(RuntimeError, match=message):
                dist.all_reduce(one, group=group)

        short = timedelta(seconds=0.3)
        for wait in (lambda work: work.wait(), lambda work: work.get_future().wait()):
            fails_without_the_last(
                dist.new_group(timeout=short),
                lambda group, wait=wait: wait(dist.all_reduce(one, group=group, async_op=True)),
                r"timeout of 0\.3 s in allreduce",
            )
        if IS_OLD:  # It lets only Gloo have the rest.
            return
        fails_without_the_last(
            dist.new_group(),
            lambda group: dist.monitored_barrier(group, 3 * short),
            f"Rank {last} failed to pass monitoredBarrier in 900 ms",
        )

        group = dist.new_group()
        work = dist.all_reduce(one, group=group, async_op=True) if rank == 0 else None
        dist.barrier()
        if work:
            group.abort()
        with pytest.raises(RuntimeError, match="has left the group: it has aborted it"):
            work.wait() if work else dist.all_reduce(one, group=group)

        group = dist.new_group()
        if rank == last:
            with pytest.raises(RuntimeError, match="timed out"):
                dist.barrier(group, timeout=short)
            dist.destroy_process_group(group)
        dist.barrier()
        if rank != last:
            with pytest.raises(RuntimeError, match=f"rank {last}.* called destroy_process_group"):
                [dist.barrier(group) for _ in range(2)]

    run(anywhere, check)


def test_the_profiler_shows_operations_with_their_shapes(trio):
    def check(rank):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(7))
            dist.isend(torch.ones(5), (rank + 1) % 3)  # It outlives the profiler.
            dist.recv(torch.ones(5), (rank - 1) % 3)
        shown = {event.name: event.input_shapes for event in profile.events()}
        assert [shown[f"roundel:{name}"] for name in ("all_reduce", "send", "recv")] == [
            [[7]],
            [[5]],
            [[5]],
        ]

    run(trio, check)


def test_power_sgd_pairs_its_buckets_as_on_gloo(anywhere):
    def check(rank):
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

        def gradients(group, bucket_megabytes):
            torch.manual_seed(0)
            layers = nn.Sequential(*(nn.Linear(20 + n, 21 + n) for n in range(6))).double()
            model = DistributedDataParallel(
                layers, process_group=group, bucket_cap_mb=bucket_megabytes
            )
            state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, random_seed=1)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
            for step in range(4):
                model.zero_grad()
                time.sleep(0.02 * rank)
                model(values(10 * step + rank, 3, 20).double()).square().sum().backward()
            return [each.grad for each in layers.parameters()]

        def one_at_a_time(*args, **kwargs):
            work = all_reduce(*args, **kwargs)
            work.wait()
            return work

        # Gloo pairs a hook's collectives rightly only if each ends before the next begins.
        all_reduce = dist.all_reduce
        with mock.patch.object(dist, "all_reduce", one_at_a_time):
            expected = gradients(dist.new_group(backend="gloo"), 1e-3)
        assert_close(gradients(dist.new_group(), 1e-3), expected)

    run(anywhere, check)


def test_ops_layouts_and_uneven_sizes(trio):
    def check(rank):
        every = everyones(4, 6)
        for op, expected in [
            (ReduceOp.AVG, every.mean(0)),
            (ReduceOp.MIN, every.amin(0)),
            (ReduceOp.MAX, every.amax(0)),
            (ReduceOp.PRODUCT, every.prod(0)),
        ]:
            dist.all_reduce(tensor := every[rank].clone(), op)
            assert_close(tensor, expected)
            dist.reduce_scatter_tensor(output := torch.empty(8), every[rank].flatten(), op)
            assert_close(output, expected.view(3, 8)[rank])

        tensor = every[rank].T.contiguous().T if rank == 1 else every[rank].clone()
        dist.all_reduce(tensor.requires_grad_(), async_op=True).wait()
        equal(tensor, every.sum(0))
        dist.all_gather_into_tensor(output := torch.empty(6, 12).T, every[rank])
        equal(output, every.view(12, 6))
        # As sharded training does it: the input lies within the output.
        output = torch.zeros_like(every)
        dist.all_gather_into_tensor(output, output[rank].copy_(every[rank]))
        equal(output, every)
        table = everyones(3, 70_001)
        tensor = table[rank].clone()
        dist.reduce_scatter_tensor(tensor[2 - rank], tensor)
        equal(tensor[2 - rank], table[:, rank].sum(0))
        dist.all_to_all_single(tensor, tensor.copy_(table[rank]))
        equal(tensor, table[:, rank])

        pair = [every[rank].clone(), every[rank, 0].clone()]
        dist.all_reduce_coalesced(pair)
        equal(pair, [every.sum(0), every[:, 0].sum(0)])
        outputs = [[torch.empty(4, 6), torch.empty(6)] for _ in RANKS]
        dist.all_gather_coalesced(outputs, [every[rank], every[rank, 0]])
        equal(outputs, [[each, each[0]] for each in every])
        if hasattr(dist, "gather_single"):
            output = torch.zeros_like(every)
            dist.gather_single(every[rank], output if rank == 1 else None, dst=1)
            equal(output, every if rank == 1 else torch.zeros_like(every))

        dist.all_gather(outputs := [torch.empty(n, 2) for n in RANKS], values(rank, rank, 2))
        equal(outputs, [values(n, n, 2) for n in RANKS])
        # Rank i sends j rows to rank j.
        output = torch.empty(3 * rank, 2)
        dist.all_to_all_single(output, values(rank, 3, 2), [rank] * 3, [0, 1, 2])
        equal(output, torch.cat([values(n, 3, 2).split([0, 1, 2])[rank] for n in RANKS]))

        dist.all_gather_object(objects := [None] * 3, "x" * rank)
        assert objects == ["", "x", "xx"]
        dist.broadcast_object_list(objects := [{"from": rank}], 2)
        assert objects == [{"from": 2}]

    run(trio, check)


def test_subgroups(trio):
    def check(rank):
        lists = [[0, 2], [1, 2], [2, 0], [1], [0, 1, 2]]
        groups = [
            (index, sorted(ranks), dist.new_group(ranks)) for index, ranks in enumerate(lists)
        ]
        groups = [each for each in groups if rank in each[1]]
        # Groups are independent, even those of the same ranks, and so is Horovod's API.
        started = []
        for index, ranks, group in groups[:: -1 if rank == 2 else 1]:
            tensor = torch.tensor([10**rank, index])
            expected = [sum(10**member for member in ranks), len(ranks) * index]
            started.append((dist.all_reduce(tensor, group=group, async_op=True), tensor, expected))
        assert hvd.allreduce(torch.ones(2), op=hvd.Sum).tolist() == [3, 3]
        for work, tensor, expected in started:
            work.wait()
            assert tensor.tolist() == expected

        for _, ranks, group in groups:
            assert (group.rank(), group.size()) == (ranks.index(rank), len(ranks))
            dist.broadcast(tensor := torch.tensor(rank), ranks[-1], group)
            assert tensor == ranks[-1]
            dist.reduce(tensor := torch.tensor(rank), ranks[-1], group=group)
            assert tensor == (sum(ranks) if rank == ranks[-1] else rank)
            dist.destroy_process_group(group)

        with pytest.raises((ValueError, RuntimeError), match=r"world size|out of range"):
            dist.new_group([0, 3])
        if rank < 2:
            pair = dist.new_group([0, 1], use_local_synchronization=True)
            with dist._coalescing_manager(pair, torch.device("cpu"), async_ops=True) as manager:
                for tensor in (tensors := [torch.ones(2), torch.ones(3)]):
                    dist.all_reduce(tensor, group=pair)
            manager.wait()
            assert torch.cat(tensors).tolist() == [2] * 5

    run(trio, check)


def test_works_and_futures(trio):
    def check(rank):
        side = dist.new_group()
        tensor = torch.ones(2)
        if rank > 0:
            dist.barrier(side)
        work = dist.all_reduce(tensor, async_op=True)

        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0] + 1

        if rank == 0:
            assert not work.is_completed()
            with pytest.raises(RuntimeError, match="has not ended after"):
                work.wait(timedelta(milliseconds=5))
        future = work.get_future().then(again)
        if rank == 0:
            assert not future.done()
            dist.barrier(side)
        assert future.wait().tolist() == [10, 10]
        assert work.is_completed()
        assert work.result()[0] is tensor

        outputs = torch.zeros(200, 3)
        for output in outputs:
            dist.all_gather_into_tensor(output, torch.tensor([1.0 + rank]), async_op=True)
        dist.barrier()
        assert outputs.tolist() == [[1, 2, 3]] * 200
        for thread in threading.enumerate():
            if thread.name == "futures":
                thread.join(30)
                assert not thread.is_alive()

    run(trio, check)


def test_errors_name_their_cause_and_leave_the_job_usable(trio):
    def check(rank):
        one, three = torch.ones(1), torch.ones(3)

        def wrong_on_rank_1(call, message):
            with pytest.raises(UsageError if rank == 1 else MismatchError, match=message):
                call(rank == 1)

        wrong_on_rank_1(
            lambda wrong: dist.all_reduce(one if wrong else one.int(), ReduceOp.BXOR),
            "BitwiseXor takes integers or bool",
        )
        wrong_on_rank_1(
            lambda wrong: dist.all_gather_into_tensor(torch.ones(3 + wrong), one),
            "has 4 elements, but the input calls for 3",
        )
        wrong_on_rank_1(
            lambda wrong: dist.reduce_scatter_tensor(one.double() if wrong else one, three),
            "one dtype",
        )
        wrong_on_rank_1(
            lambda wrong: dist.all_to_all_single(three.clone(), three, None, [1, 1, 1 + wrong]),
            "does not split 3 rows",
        )
        wrong_on_rank_1(
            lambda wrong: dist.all_gather(list(torch.ones(3 - wrong, 1)), one),
            "2 tensors for 3 ranks",
        )
        with pytest.raises(MismatchError, match="shape"):
            dist.all_reduce(torch.ones(1 + rank))
        with pytest.raises(RuntimeError, match="shape"):
            dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future().wait()
        with pytest.raises(MismatchError, match=r"sent \[1, 1, 1\] elements"):
            dist.all_to_all_single(three.clone(), three, [3, 0, 0])
        room = torch.zeros(4)
        with pytest.raises(MismatchError, match="3 elements arrived for outputs that hold 2"):
            dist.all_to_all_single(room[:2], three, [1, 1, 0])
        equal(room, torch.zeros(4))
        with pytest.raises(UsageError, match="complex64"):
            dist.reduce(one.to(torch.complex64), 0, ReduceOp.PRODUCT)
        own = torch.ones((3, 2) if rank else (2, 3))
        lengths = [[1, 3, 2], [3, 2, 1], [3, 1, 2]][rank]
        with pytest.raises(MismatchError, match="shape"):
            dist.all_gather([torch.empty_like(own) for _ in RANKS], own)
        with pytest.raises(MismatchError, match=r"sent the shape \[.\], but its output here"):
            dist.all_gather([torch.empty(n) for n in lengths], torch.ones(lengths[rank]))
        dist.all_reduce(one)
        assert one == 3

    run(trio, check)


def test_what_init_process_group_accepts(trio):
    def check():
        with pytest.raises(UsageError, match=r"rank 0 of 7, but to Roundel it is rank . of 3"):
            dist.init_process_group("roundel", rank=0, world_size=7)
        options = {} if IS_OLD else {"device_id": torch.device("cpu", 0)}
        dist.init_process_group("cpu:roundel", rank=hvd.rank(), world_size=3, **options)
        dist.all_reduce(tensor := torch.ones(1), group=dist.new_group([0, 1, 2]))
        dist.destroy_process_group()
        return tensor.item()

    assert trio.run(check) == [3, 3, 3]


class Net(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(20, 6, sparse=sparse)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.register_buffer("scale", torch.rand(6))

    def forward(self, ids, skip):
        hidden = self.table(ids) * self.scale
        for index, layer in enumerate(self.layers):
            hidden = hidden if index == skip else layer(hidden).tanh()
        return hidden.square().mean()


def train(rank, case):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    size = dist.get_world_size()
    torch.manual_seed(0)
    reference = Net(sparse=False).double()
    torch.manual_seed(rank)
    network = Net(sparse=case == "sparse").double()
    model = DistributedDataParallel(
        network,
        bucket_cap_mb=1e-4,
        find_unused_parameters=case in ("unused", "join"),
        gradient_as_bucket_view=case == "views",
        static_graph=case == "static",
    )
    if case == "hook":
        model.register_comm_hook(None, allreduce_hook)

    def batch(member, step):
        skip = (member + step) % 3 if case == "unused" else None
        return values(10 * step + member, 4).long().abs(), skip

    def steps(member):
        return range(2 + member if case == "join" else 4)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with model.join(enable=case == "join", divide_by_initial_world_size=False):
        for step in steps(rank):
            optimizer.zero_grad()
            model(*batch(rank, step)).backward()
            optimizer.step()

    optimizer = torch.optim.SGD(reference.parameters(), lr=0.5)
    for step in steps(size - 1):
        optimizer.zero_grad()
        losses = [reference(*batch(n, step)) for n in range(size) if step in steps(n)]
        (sum(losses) / len(losses)).backward()
        optimizer.step()
    assert_close(network.state_dict(), reference.state_dict())
    hvd.check_replicas(network)


@pytest.mark.parametrize("case", ["plain", "views", "unused", "static", "sparse", "hook", "join"])
def test_distributed_data_parallel_trains_like_one_process(anywhere, case):
    run(anywhere, train, case)


def test_a_failed_bucket_raises_from_the_backward_pass(anywhere):
    def check(rank):
        def uneven(_, bucket):
            future = dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future()
            return future.then(lambda done: done.value()[0])

        model = DistributedDataParallel(nn.Linear(2, 2))
        model.register_comm_hook(None, uneven)
        with pytest.raises(RuntimeError, match="disagree on the shape"):
            model(torch.ones(2)).sum().backward()

    run(anywhere, check)


def test_a_future_from_a_backward_pass_is_left_pending_between_hosts(two_hosts):
    def check(rank):
        side, futures = dist.new_group(), []

        def hook(gradient):
            if rank == 1:
                dist.barrier(side)
            futures.append(dist.all_reduce(gradient.clone(), async_op=True).get_future())
            if rank == 0:
                assert not futures[0].done()
                dist.barrier(side)

        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(hook)
        (3 * weight).backward()
        assert futures[0].wait()[0] == 6

    run(two_hosts, check)


@pytest.mark.skipif(IS_OLD, reason="it has no fully_shard")
def test_a_device_mesh_serves_distributed_tensors_and_sharded_training(trio):
    def check(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        reference = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
        model = fully_shard(copy.deepcopy(reference), mesh=init_device_mesh("cpu", (3,)))
        model(values(rank, 2, 4)).mean().backward()
        reference(everyones(2, 4)).mean().backward()
        for sharded, whole in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(sharded.grad.full_tensor(), whole.grad)

    run(trio, check)


@pytest.mark.skipif(IS_OLD, reason="it has no fully_shard")
def test_a_sharded_model_and_its_optimizer_are_saved_and_restored(trio, tmp_path):
    def check(rank):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import state_dict as states
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        def sharded(seed):
            torch.manual_seed(seed)
            model = fully_shard(nn.Linear(4, 5), mesh=init_device_mesh("cpu", (3,)))
            return model, torch.optim.Adam(model.parameters())

        def whole(pair):
            options = states.StateDictOptions(full_state_dict=True)
            weights, moments = states.get_state_dict(*pair, options=options)
            return weights, moments["state"]

        trained = model, optimizer = sharded(0)
        model(values(rank, 2, 4)).square().mean().backward()
        optimizer.step()
        saved = dict(enumerate(states.get_state_dict(*trained)))
        dcp.async_save(saved, checkpoint_id=tmp_path).result()

        restored = sharded(1)
        dcp.load(
            loaded := dict(enumerate(states.get_state_dict(*restored))), checkpoint_id=tmp_path
        )
        states.set_state_dict(*restored, model_state_dict=loaded[0], optim_state_dict=loaded[1])
        equal(whole(restored), whole(trained))

        weights, spread = whole(trained)[0], sharded(2)
        options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        states.set_model_state_dict(spread[0], dict(weights) if rank == 0 else {}, options=options)
        equal(whole(spread)[0], weights)

    run(trio, check)
