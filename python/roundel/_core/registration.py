"""Registers process sets with the engine, which all ranks do together."""

from collections.abc import Iterable
from typing import Any

from roundel import _native
from roundel._core import mpi
from roundel._core.objects import allgather_object
from roundel.errors import UsageError
from roundel.process_sets import (
    ProcessSet,
    drop_cached_groups,
    find_group,
    global_process_set,
    groups,
    require_initialized,
)

_registered: list[ProcessSet] = []
# By rank: its number with the launcher, and so in MPI's world.
_launcher_ranks: list[int] = []


def _attach(process_set: ProcessSet, group: _native.Group) -> None:
    process_set.process_set_id = group.id
    groups[group.id] = group
    _registered.append(process_set)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. Every rank of the job calls this, member or not, in the same order."""
    require_initialized()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is None:
        _attach(process_set, _native.add_process_set(process_set.ranks))
    else:
        _add_communicators(process_set)
    return process_set


def _gather_from_all(items: list[Any]) -> list[Any]:
    return [item for each in allgather_object(items, "roundel.communicators") for item in each]


def _add_communicators(process_set: ProcessSet) -> None:
    """Registers each rank's communicator on all ranks, and attaches this rank's own."""
    own = mpi.launcher_ranks(process_set.mpi_comm) if process_set.mpi_comm else []
    everybody = _gather_from_all([sorted(own)])
    if strangers := {rank for ranks in everybody for rank in ranks} - set(_launcher_ranks):
        raise UsageError(f"a communicator holds MPI's ranks {sorted(strangers)}, outside this job")
    for listed in sorted({tuple(ranks) for ranks in everybody if ranks}):
        ranks = sorted(_launcher_ranks.index(rank) for rank in listed)
        group = find_group(ranks) or _native.add_process_set(ranks)
        groups[group.id] = group
        # A rank outside every communicator gets the first, of which it is not a member.
        if list(listed) == sorted(own) or (not own and process_set.process_set_id is None):
            process_set.ranks = ranks
            _attach(process_set, group)


def remove_process_set(process_set: ProcessSet) -> bool:
    """Undoes `add_process_set`, and is called in the same way.

    Returns False for the global set and for one that is not registered.
    """
    require_initialized()
    group = process_set.registered_group()
    ids = [] if group is None else [group.id]
    if process_set.mpi_comm is not None:
        ids = _gather_from_all(ids)  # Each rank names its own communicator's set.
    removable = sorted(set(ids) - {0})
    for number in removable:
        group = groups[number]
        _native.remove_process_set(group)
        del groups[number]
        for holder in (process_set, *_registered):
            if holder.ranks == group.ranks:
                holder.process_set_id = None
    drop_cached_groups()
    _registered[:] = [each for each in _registered if each.process_set_id is not None]
    return bool(removable)


def register_initial(process_sets: list[ProcessSet], launcher_ranks: list[int] | None) -> None:
    """Registers the global set, and those of `process_sets` that an earlier `init` has not."""
    groups[0] = _native.world()
    global_process_set.ranks = groups[0].ranks
    _launcher_ranks[:] = launcher_ranks or groups[0].ranks
    for process_set in process_sets:
        if process_set.mpi_comm is not None:
            if process_set.process_set_id is None:
                _add_communicators(process_set)
            continue
        twins = [group for group in groups.values() if group.ranks == process_set.ranks]
        if twins and twins[0].id != 0:
            _attach(process_set, twins[0])
        elif process_set is not global_process_set:
            add_process_set(process_set)


def forget_all() -> None:
    """Unregisters every set, as the runtime shuts down."""
    for process_set in _registered:
        process_set.process_set_id = None
    _registered.clear()
    groups.clear()
    drop_cached_groups()
