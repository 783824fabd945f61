"""What a rank costs besides time: CPU while it has nothing to do, and memory."""

from __future__ import annotations

import time
from pathlib import Path

from workloads import collectives
from workloads.libraries import Library
from workloads.workload import Call


def _cpu_share(activity: Call) -> float:
    """The CPU time of all threads, as a share of one core."""
    wall, cpu = time.perf_counter(), time.process_time()
    activity()
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


def idle_share(library: Library, seconds: float, waiting: bool) -> float:
    """While all ranks sleep, or with `waiting`, while the others wait for rank 0's allreduce."""
    allreduce = collectives.allreduce(library, 4).call
    if waiting and library.rank != 0:
        return _cpu_share(allreduce)
    share = _cpu_share(lambda: time.sleep(seconds))
    allreduce()
    return share


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def extra_memory(library: Library, nbytes: int) -> int:
    """How far `init` and three allreduces raise the resident size, shared pages included."""
    own, total = collectives.pattern(library.rank), collectives.summed_pattern(library.size)
    array = collectives.tiled(nbytes // 4, own)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status_bytes("VmRSS")
    library.init()
    allreduce = library.allreduce(array)
    for _ in range(3):
        collectives.fill(array, own)
        allreduce()
    peak = _status_bytes("VmHWM")
    collectives.check_tiled(array, total)
    return peak - before
