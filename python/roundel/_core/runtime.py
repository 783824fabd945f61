"""Joining and leaving the job, and this process's place in it."""

import atexit
import multiprocessing
import multiprocessing.util
import os
from collections.abc import Callable, Iterable
from typing import Protocol

from roundel import _native
from roundel._core import diagnosis, guards, mpi, workers
from roundel._core.registration import forget_all, register_initial
from roundel.errors import NotInitializedError, UsageError
from roundel.process_sets import ProcessSet


class Store(Protocol):
    """Where ranks meet that no known launcher has started; see include/roundel/store.h."""

    host: str
    timeout: float

    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...


#: Each may offer a store, a rank and a size to an `init` that would refuse the launcher.
store_finders: list[Callable[[], tuple[Store, int, int] | None]] = []

_SIZE_FROM_MPI = 0

_placement: workers.Placement | None = None
_members: list[int] | None = None
_met_through_store = False
_kept_by_script = False
# A forked child has copies of the above.
_rank_process = 0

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
    global _kept_by_script, _members, _placement
    initial_sets = _parse_process_sets(process_sets)
    parent = workers.parent_placement()
    if parent is not None and parent.size > 1:
        _placement = parent
        return
    if _placement is None and comm is None and _native.known_launcher_size() is None:
        for found in filter(None, (find() for find in store_finders)):
            join_through(*found)
            break
    diagnosis.report_uncaught_exceptions()
    mpi.prepare_for_init()
    members = (mpi.launcher_ranks(comm) or None) if comm is not None else None
    if _placement is None:
        _members = members
    elif members is not None and members != (_members or list(range(_placement.size))):
        raise UsageError(f"cannot form a job of the ranks {members}: call shutdown() first")
    _settle(_native.init(_members), initial_sets)
    _kept_by_script = True


def join_launchers_job() -> None:
    """Leaves any job, and does what `init` does, but on behalf of a library."""
    global _kept_by_script
    shutdown()
    init()
    _kept_by_script = False


def join_through(store: Store, rank: int, size: int) -> None:
    """Leaves any job, and joins that of the ranks which call this with the same store."""
    global _members, _met_through_store
    shutdown()
    diagnosis.report_uncaught_exceptions()
    _members = None
    _settle(_native.init_through(store, rank, size), [])
    _met_through_store = True
    if multiprocessing.parent_process() is not None:  # If it was forked, it skips `atexit`.
        multiprocessing.util.Finalize(None, shutdown, exitpriority=0)


def _settle(placed: _native.Placement, initial_sets: list[ProcessSet]) -> None:
    global _placement, _rank_process
    mpi.preparer.joined = True
    if _placement is None:
        _rank_process = os.getpid()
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
    global _kept_by_script, _met_through_store, _placement, _rank_process
    _placement, _rank_process = None, 0
    _kept_by_script = _met_through_store = False
    workers.remove_note()
    forget_all()
    _native.shutdown()


def is_initialized() -> bool:
    return _placement is not None


def has_joined() -> bool:
    """Whether this very process is a rank, and not one that a rank has started."""
    return _rank_process == os.getpid()


def is_kept_by_script() -> bool:
    """Whether the script has called `init`, so that no library may change its place."""
    return _kept_by_script and has_joined()


def is_launchers_job() -> bool:
    """Whether the job has all the launcher's ranks, numbered as the launcher numbers them."""
    return _members is None and not _met_through_store


def could_be_launchers_job(ranks: int) -> bool:
    """Whether a job of so many ranks that holds this process may be the one that `init` joins."""
    if has_joined() and is_launchers_job():
        return ranks == size()
    launched = _native.known_launcher_size()
    parent = workers.parent_placement()
    if parent is not None and parent.size > 1:
        return False
    if multiprocessing.parent_process() is not None:  # The launcher's variables are its parent's.
        return ranks == launched == 1
    return launched in (ranks, _SIZE_FROM_MPI)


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
