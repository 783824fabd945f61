"""Five collectives at four sizes, against the faster MPI in each cell."""

import statistics

from driver.contenders import INTEL_MPI, OPEN_MPI, ROUNDEL, STAGING, Contender
from driver.hosts import KIB, MIB
from driver.results import Estimate, Results

COLLECTIVES = ("allreduce", "reducescatter", "broadcast", "allgather", "alltoall")
#: Of each rank's input.
SIZES = {"8B": 8, "256KiB": 256 * KIB, "4MiB": 4 * MIB, "64MiB": 64 * MIB}
MPIS = (OPEN_MPI, INTEL_MPI)
CONTENDERS = (ROUNDEL, STAGING, *MPIS)


def case_of(collective: str, size: str) -> str:
    return f"grid:{collective}-{size}"


CELLS = {case_of(each, size): (each, SIZES[size]) for each in COLLECTIVES for size in SIZES}


def lead(results: Results, case: str, ours: Contender = ROUNDEL) -> Estimate | None:
    """How many times as fast as the faster MPI."""
    ratios = filter(None, (results.ratio(case, each.name, ours.name) for each in MPIS))
    return min(ratios, key=lambda each: each.median, default=None)


def summary(results: Results, ours: Contender = ROUNDEL) -> tuple[float, float] | None:
    """The lowest lead and their geometric mean, if all cells have run."""
    leads = [each.median for case in CELLS if (each := lead(results, case, ours))]
    return (min(leads), statistics.geometric_mean(leads)) if len(leads) == len(CELLS) else None
