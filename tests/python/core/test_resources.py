"""Large tensors, many ranks, and what a rank costs when it has nothing to do."""

import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

import roundel
from harness import Job

MIB = 1 << 20


def status_field(name, task="self"):
    return int(re.search(rf"^{name}:\s+(\d+)", Path(f"/proc/{task}/status").read_text(), re.M)[1])


@pytest.mark.long
def test_tensors_over_2_gib():
    def body():
        rank = roundel.rank()
        # An odd period, so that a block in the wrong place shows.
        period = np.arange(101, dtype=np.uint8)
        values = np.empty((2**31 // 101 + 1000, 101), np.uint8)

        def holds(array, row):
            return all((array[at : at + 65536] == row).all() for at in range(0, len(array), 65536))

        values[:] = period + rank
        assert holds(roundel.allreduce_(values, op=roundel.Sum), 2 * period + 1)
        values[:] = period + rank
        assert holds(roundel.broadcast_(values.reshape(-1), 1).reshape(-1, 101), period + 1)
        gathered = roundel.allgather(values[: len(values) if rank == 0 else 1])
        assert gathered.shape == (len(values) + 1, 101)
        assert holds(gathered, period + 1)

    with Job(2, timeout=300) as job:
        job.run(body)


@pytest.mark.parametrize("direct_read", ["never", "always"])
def test_extra_memory_does_not_grow_with_the_tensor(direct_read):
    def extra_bytes():
        roundel.shutdown()
        values = np.ones(128 * MIB // 4, np.float32)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = status_field("VmRSS")
        roundel.init()
        roundel.allreduce_(values)
        roundel.allreduce_(values, compression=roundel.Compression.bf16)
        roundel.allreduce_(values, op=roundel.Adasum)
        roundel.broadcast_(values, 0)
        assert (values[::1000] == 1).all()
        return (status_field("VmHWM") - before) * 1024

    with Job(3, env={"ROUNDEL_DIRECT_READ": direct_read}) as job:
        assert max(job.run(extra_bytes)) < 32 * MIB


def test_removed_process_sets_give_their_memory_back():
    def shared_kib():
        values = np.ones(MIB, np.float32)
        for _ in range(20):
            pair = roundel.add_process_set([0, 1])
            if pair.included():
                roundel.allreduce_(values, process_set=pair)
            roundel.remove_process_set(pair)
        roundel.barrier()
        files = [
            fd for fd in Path("/proc/self/fd").iterdir() if "memfd:roundel" in str(fd.resolve())
        ]
        return files[0].stat().st_blocks // 2

    with Job(3) as job:
        assert max(job.run(shared_kib)) < 256


def test_only_the_watchdog_of_an_idle_rank_wakes():
    def wakeups():
        roundel.synchronize(roundel.allreduce_async(np.ones(1000)))
        tasks = [
            f"self/task/{task.name}"
            for task in Path("/proc/self/task").iterdir()
            if (task / "comm").read_text().startswith("roundel")
            and (task / "comm").read_text() != "roundel-dog\n"
        ]
        assert len(tasks) == 2
        for task in tasks:
            while "sleeping" not in Path(f"/proc/{task}/status").read_text():
                time.sleep(0.01)
        time.sleep(0.3)
        before = [status_field("voluntary_ctxt_switches", task) for task in tasks]
        time.sleep(1)
        return [status_field("voluntary_ctxt_switches", task) for task in tasks] != before

    with Job(2) as job:
        assert job.run(wakeups) == [False, False]


def test_many_more_ranks_than_cores():
    def body():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        totals = [roundel.allreduce(np.full(n, roundel.rank()), op=roundel.Sum) for n in (1, 10**5)]
        return [np.unique(total).tolist() for total in totals]

    with Job(12) as job:
        assert job.run(body) == [[[66], [66]]] * 12
