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
from roundel.errors import MismatchError, UsageError
from tests.python.torch.back_end import IS_OLD, RANKS, collectives, equal, everyones, run, values


@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective(anywhere, async_op):
    run(anywhere, collectives, async_op)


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


def test_work_that_nobody_waits_for_is_delivered_or_raises(trio):
    def check(rank):
        def mismatched(group=None):
            return dist.all_reduce(torch.ones(2 + rank), group=group, async_op=True)

        for later in (dist.all_reduce, lambda x: dist.all_reduce(x, async_op=True).wait()):
            dist.all_gather(list(outputs := torch.zeros(3, 2)), torch.ones(2), async_op=True)
            later(torch.ones(1))
            equal(outputs, torch.ones(3, 2))

        def poll(work):
            while not work.is_completed():
                time.sleep(0.001)

        with pytest.raises(MismatchError, match="shape"):
            poll(mismatched())
        mismatched()
        with pytest.raises(MismatchError, match="shape"):
            dist.barrier()
        dist.barrier()  # Each error is raised once.
        if not IS_OLD:
            mismatched(group := dist.new_group())
            with pytest.raises(MismatchError, match="shape"):
                group.shutdown()

    run(trio, check)


def test_axes_of_length_1_need_not_agree(trio):
    def check(rank):
        tensor = torch.full([(), (1,), (1, 1)][rank], 1.0 + rank)
        dist.all_reduce(tensor)
        assert tensor.item() == 6
        dist.broadcast(tensor.fill_(rank), 2)
        assert tensor.item() == 2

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


def test_a_scripts_future_from_a_backward_pass_is_left_pending(anywhere):
    def check(rank):
        side, futures = dist.new_group(), []

        def hook(gradient):
            if rank > 0:
                dist.barrier(side)
            futures.append(dist.all_reduce(gradient.clone(), async_op=True).get_future())
            if rank == 0:
                assert not futures[0].done()
                dist.barrier(side)

        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(hook)
        (3 * weight).backward()
        assert futures[0].wait()[0] == 3 * dist.get_world_size()

    run(anywhere, check)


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
