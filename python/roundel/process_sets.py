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
        group = self.registered_group()
        if group is None:
            require_initialized()
            raise UsageError(f"{self} is not registered; pass it to add_process_set")
        _holding_a_group.add(self)
        return group

    def registered_group(self) -> _native.Group | None:
        if self.process_set_id in (None, 0):
            return groups.get(self.process_set_id)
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

#: The registered sets, by their ids. `_core.registration` keeps it.
groups: dict[int | None, _native.Group] = {}
_holding_a_group: weakref.WeakSet[ProcessSet] = weakref.WeakSet()


def find_group(ranks: list[int]) -> _native.Group | None:
    """The registered set of exactly these ranks, which are in ascending order."""
    return next((group for group in groups.values() if group.ranks == ranks), None)


def is_registered(process_set_id: int | None) -> bool:
    return process_set_id in groups


def drop_cached_groups() -> None:
    while _holding_a_group:
        vars(_holding_a_group.pop()).pop("group", None)


def require_initialized() -> None:
    if groups:
        return
    parent = workers.parent_placement()
    if parent is not None and parent.size > 1:
        raise UsageError(
            f"this process was started by rank {parent.rank} and cannot communicate for it"
        )
    raise NotInitializedError
