"""Making and leaving groups of torch.distributed, and sending within them."""

import copy
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from roundel.errors import MismatchError
from tests.python.torch.back_end import IS_OLD, RANKS, collectives, equal, run, values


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

        with pytest.raises((ValueError, RuntimeError), match=r"within the|out of range"):
            dist.new_group([0, 3])
        if rank < 2:
            pair = dist.new_group([0, 1], use_local_synchronization=True)
            with dist._coalescing_manager(pair, torch.device("cpu"), async_ops=True) as manager:
                for tensor in (tensors := [torch.ones(2), torch.ones(3)]):
                    dist.all_reduce(tensor, group=pair)
            manager.wait()
            assert torch.cat(tensors).tolist() == [2] * 5

    run(trio, check)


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
        if work:
            group.abort()
        dist.barrier()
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


@pytest.mark.skipif(IS_OLD, reason="it tells no group of its end")
def test_a_rank_that_raises_leaves_its_group_without_waiting(trio):
    def check(rank):
        group = dist.new_group()

        def fail():
            try:
                dist.isend(torch.ones(1), 1, group)
                dist.barrier(group, async_op=True)
                raise KeyError("label")
            finally:
                dist.destroy_process_group(group)

        if rank == 0:
            with pytest.raises(KeyError):
                fail()
        dist.barrier()
        if rank > 0:
            with pytest.raises(RuntimeError, match="destroy_process_group after KeyError: 'label'"):
                [dist.barrier(group) for _ in range(2)]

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
        # Nor do they keep later ones in memory.
        room = torch.zeros(1)
        later, is_held = dist.irecv(room, before, tag=9), weakref.ref(room)
        dist.send(torch.ones(1), after, tag=9)
        later.wait()
        del later, room
        assert is_held() is None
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
