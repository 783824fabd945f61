"""Subsets of the job's ranks that run collectives among themselves."""

import operator
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from roundel import _native
from roundel._core import mpi, workers
from roundel.errors import NotInitializedError, UsageError


class ProcessSet:
    """A set of ranks, usable once `init` or `add_process_set` has registered it.

    Given an mpi4py communicator, each rank passes the one that holds it, as `Split` returns them,
    or `COMM_NULL`. `ranks` is then empty until the set is registered.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm = ranks_or_comm if mpi.is_communicator(ranks_or_comm) else None
        try:
            listed = ranks_or_comm if self.mpi_comm is None else []
            self.ranks = sorted(operator.index(rank) for rank in listed)
        except TypeError:
            raise UsageError(
                f"a process set takes a list of ranks or a communicator, not {ranks_or_comm!r}"
            ) from None

    @cached_property
    def group(self) -> _native.Group:
        """The engine's handle for this set. It is cached because every collective asks for it."""
        group = self._find_group()
        if group is None:
            _require_initialized()
            raise UsageError(f"{self} is not registered; pass it to add_process_set")
        _holding_a_group.add(self)
        return group

    def _find_group(self) -> _native.Group | None:
        if self.process_set_id in (None, 0):
            return _groups.get(self.process_set_id)
        # By ranks: a copy may come from a job, or an earlier `init`, that numbered sets otherwise.
        return find_group(self.ranks)

    def __getstate__(self) -> dict[str, object]:
        """Lets a set be copied or pickled along with an optimizer or layer that refers to it."""
        state = {name: value for name, value in vars(self).items() if name != "group"}
        return state | {"mpi_comm": None}

    def size(self) -> int | None:
        """The number of members, or None if the set is not registered."""
        return None if self.process_set_id is None else len(self.group.ranks)

    def rank(self) -> int | None:
        """This rank's index among the members, or None if the set is not registered."""
        return None if self.process_set_id is None else self.group.rank

    def included(self) -> bool | None:
        """Whether this rank is a member, or None if the set is not registered."""
        return None if self.process_set_id is None else self.group.included

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

_groups: dict[int | None, _native.Group] = {}
_registered: list[ProcessSet] = []
# By rank: its number with the launcher, and so in MPI's world.
_launcher_ranks: list[int] = []
_holding_a_group: weakref.WeakSet[ProcessSet] = weakref.WeakSet()


def find_group(ranks: list[int]) -> _native.Group | None:
    """The registered set of exactly these ranks, which are in ascending order."""
    return next((group for group in _groups.values() if group.ranks == ranks), None)


def is_registered(process_set_id: int | None) -> bool:
    return process_set_id in _groups


def _drop_cached_groups() -> None:
    while _holding_a_group:
        vars(_holding_a_group.pop()).pop("group", None)


def _require_initialized() -> None:
    if _groups:
        return
    parent = workers.parent_placement()
    if parent is not None and parent.size > 1:
        raise UsageError(
            f"this process was started by rank {parent.rank} and cannot communicate for it"
        )
    raise NotInitializedError


def _attach(process_set: ProcessSet, group: _native.Group) -> None:
    process_set.process_set_id = group.id
    _groups[group.id] = group
    _registered.append(process_set)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. Every rank of the job calls this, member or not, in the same order."""
    _require_initialized()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is None:
        _attach(process_set, _native.add_process_set(process_set.ranks))
    else:
        _add_communicators(process_set)
    return process_set


def _gather_from_all(items: list[Any]) -> list[Any]:
    from roundel._core.objects import allgather_object  # That module builds on this one.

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
        _groups[group.id] = group
        # A rank outside every communicator gets the first, of which it is not a member.
        if list(listed) == sorted(own) or (not own and process_set.process_set_id is None):
            process_set.ranks = ranks
            _attach(process_set, group)


def remove_process_set(process_set: ProcessSet) -> bool:
    """Undoes `add_process_set`, and is called in the same way.

    Returns False for the global set and for one that is not registered.
    """
    _require_initialized()
    group = process_set._find_group()
    ids = [] if group is None else [group.id]
    if process_set.mpi_comm is not None:
        ids = _gather_from_all(ids)  # Each rank names its own communicator's set.
    removable = sorted(set(ids) - {0})
    for number in removable:
        group = _groups[number]
        _native.remove_process_set(group)
        del _groups[number]
        for holder in (process_set, *_registered):
            if holder.ranks == group.ranks:
                holder.process_set_id = None
    _drop_cached_groups()
    _registered[:] = [each for each in _registered if each.process_set_id is not None]
    return bool(removable)


def register_initial(process_sets: list[ProcessSet], launcher_ranks: list[int] | None) -> None:
    """Registers the global set, and those of `process_sets` that an earlier `init` has not."""
    _groups[0] = _native.world()
    global_process_set.ranks = _groups[0].ranks
    _launcher_ranks[:] = launcher_ranks or _groups[0].ranks
    for process_set in process_sets:
        if process_set.mpi_comm is not None:
            if process_set.process_set_id is None:
                _add_communicators(process_set)
            continue
        twins = [group for group in _groups.values() if group.ranks == process_set.ranks]
        if twins and twins[0].id != 0:
            _attach(process_set, twins[0])
        elif process_set is not global_process_set:
            add_process_set(process_set)


def forget_all() -> None:
    """Unregisters every set, as the runtime shuts down."""
    for process_set in _registered:
        process_set.process_set_id = None
    _registered.clear()
    _groups.clear()
    _drop_cached_groups()
