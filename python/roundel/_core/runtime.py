"""Joining and leaving the job, and this process's place in it."""

import atexit
import multiprocessing
import os
from collections.abc import Iterable

from roundel import _native
from roundel._core import diagnosis, guards, mpi, workers
from roundel._core.registration import forget_all, register_initial
from roundel.errors import NotInitializedError, UsageError
from roundel.process_sets import ProcessSet

_placement: workers.Placement | None = None
_members: list[int] | None = None

guards.install()


def init(
    comm: object = None, process_sets: Iterable[ProcessSet | Iterable[int]] | str | None = None
) -> None:
    """Joins the job, waiting for its other ranks. With no launcher this is rank 0 of 1.

    `comm`, a list of the launcher's ranks or an mpi4py communicator, makes a job of those ranks
    alone, numbered in that order. On several hosts MPI starts only when all the launcher's ranks
    take part, so the others must call `init` with lists of their own, or import mpi4py.

    `process_sets` lists sets to register at once. Sets can always be added later, so "dynamic" is
    accepted and changes nothing. Calling `init` again is harmless, also after `shutdown`.
    In a process that a rank has started, it only learns that rank's place.
    """
    global _members, _placement
    initial_sets = _parse_process_sets(process_sets)
    parent = workers.parent_placement()
    if parent is not None and parent.size > 1:
        _placement = parent
        return
    diagnosis.report_uncaught_exceptions()
    mpi.prepare_for_init()
    members = (mpi.launcher_ranks(comm) or None) if comm is not None else None
    if _placement is None:
        _members = members
    elif members is not None and members != (_members or list(range(_placement.size))):
        raise UsageError(f"cannot form a job of the ranks {members}: call shutdown() first")
    placed = _native.init(_members)
    mpi.preparer.joined = True
    _placement = workers.Placement(*(getattr(placed, name) for name in workers.Placement._fields))
    workers.leave_note(_placement)
    register_initial(initial_sets, _members)


def _parse_process_sets(
    given: Iterable[ProcessSet | Iterable[int]] | str | None,
) -> list[ProcessSet]:
    if given is None or (isinstance(given, str) and given.lower() == "dynamic"):
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise UsageError(f'process_sets must be a list of ProcessSet or "dynamic", not {given!r}')
    sets = [each if isinstance(each, ProcessSet) else ProcessSet(each) for each in given]
    listed = [tuple(each.ranks) for each in sets if each.mpi_comm is None]
    if len(set(listed)) < len(listed):
        raise UsageError(f"process_sets lists the same ranks twice: {[s.ranks for s in sets]}")
    return sets


@atexit.register
def shutdown() -> None:
    """Leaves the job. Operations that still need this rank fail, here and on the others."""
    global _placement
    _placement = None
    workers.remove_note()
    forget_all()
    _native.shutdown()


def is_initialized() -> bool:
    return _placement is not None


def is_launchers_job() -> bool:
    """Whether the job has all the launcher's ranks, numbered as the launcher numbers them."""
    return _members is None


def default_to_loopback(*libraries: str) -> None:
    """In a job on one host. Left to themselves, NCCL and Gloo listen at its outer address."""
    if local_size() == size():
        for library in libraries:
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")


def _placed() -> workers.Placement:
    if _placement is not None:
        return _placement
    # A spawned worker has not run the `init` that its script keeps under a main guard.
    if multiprocessing.parent_process() is not None and (parent := workers.parent_placement()):
        return parent
    raise NotInitializedError


def rank() -> int:
    """This process's number in the job, from 0."""
    return _placed().rank


def size() -> int:
    """The number of ranks in the job."""
    return _placed().size


def local_rank() -> int:
    """This process's number on its host."""
    return _placed().local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return _placed().local_size


def cross_rank() -> int:
    """This host's number among those that have a process with this local rank."""
    return _placed().cross_rank


def cross_size() -> int:
    """The number of hosts that have a process with this local rank."""
    return _placed().cross_size


def is_homogeneous() -> bool:
    """Whether every host runs the same number of ranks."""
    return _placed().homogeneous
