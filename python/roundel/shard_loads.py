"""Finds out whether the ranks of a sharded layer have all resumed, each with its own shards.

Frameworks load on one rank at a time, so a layer only takes notes then. The ranks compare them at
its next collective call.
"""

import copy
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from roundel.errors import MismatchError

#: Takes a table and two row numbers, and gives those rows of this rank's shard.
Read = Callable[[int, int, int], Any]

REMEDY = (
    "a file holds one rank's shards, so let each rank save and load its own, or move whole "
    "tables with the layer's get_weights and set_weights"
)
_CHUNK = 1 << 20


class _Contents(NamedTuple):
    checksum: int
    is_constant: bool


class Report(NamedTuple):
    has_shards: bool
    has_loaded: bool
    #: By the load. A rank that reads back what it has just written leaves the tables as they were.
    has_changed: bool
    #: Of all its shards, if the file did not say whose they are and they tell files apart.
    checksum: int | None
    #: The number of backward passes, as the file had it and as it is now.
    stored_updates: int | None
    updates: int
    #: The rest of the layer was restored from a file that lacks this rank's shards.
    was_passed_over: bool = False


class Loads:
    """What has been written into this rank's shards from outside since the last comparison."""

    def __init__(self, shapes: dict[int, tuple[int, int]]) -> None:
        """`shapes` are those of the shards, by table, with the empty ones and without replicas."""
        self._shapes = shapes
        self.updates = 0
        self.forget()

    def forget(self) -> None:
        #: By table, the checksum from before the first load, if that is known.
        self._before: dict[int, int | None] = {}
        self._is_own = True
        self._stored_updates: int | None = None
        self._was_passed_over = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer that is unpickled has been loaded, and knows its own rank."""
        vars(self).update(state)
        self._before = dict.fromkeys(self._shapes)
        self._stored_updates = self.updates

    def __deepcopy__(self, memo: dict[int, Any]) -> "Loads":
        twin = object.__new__(Loads)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @property
    def is_pending(self) -> bool:
        return self._was_passed_over or len(self._before) == len(self._shapes) > 0

    def _contents(self, table: int, read: Read) -> _Contents:
        rows, columns = self._shapes[table]
        step = max(_CHUNK // columns, 1)
        checksum, extremes = 0, set()
        for first in range(0, rows, step):
            values = np.ascontiguousarray(read(table, first, min(first + step, rows)))
            checksum = zlib.crc32(values.reshape(-1).data, checksum)
            extremes |= {float(values.min()), float(values.max())}
        return _Contents(checksum, len(extremes) < 2)

    def _remember(self, table: int, read: Read) -> None:
        self._was_passed_over = False
        if table in self._shapes and table not in self._before:
            self._before[table] = self._contents(table, read).checksum

    def before_own_file(self, read: Read, updates: int | None) -> None:
        """For a file whose names show that it is this rank's."""
        for table in self._shapes:
            self._remember(table, read)
        self._is_own, self._stored_updates = True, updates
        self.updates = self.updates if updates is None else updates

    def before_assignment(self, table: int, read: Read) -> None:
        """For values that may be any rank's."""
        self._remember(table, read)
        self._is_own, self._stored_updates = False, None

    def after_unknown_file(self) -> None:
        self.forget()
        self._before, self._is_own = dict.fromkeys(self._shapes), False

    def after_file_without_them(self) -> None:
        self.forget()
        self._was_passed_over = any(rows > 0 for rows, _ in self._shapes.values())

    def report(self, read: Read) -> Report:
        tables = [table for table, (rows, _) in self._shapes.items() if rows > 0]
        if self._was_passed_over or not self.is_pending:
            return Report(
                bool(tables), False, False, None, None, self.updates, self._was_passed_over
            )
        now = {table: self._contents(table, read) for table in tables}
        has_changed = any(each.checksum != self._before[table] for table, each in now.items())
        is_telling = not self._is_own and not all(each.is_constant for each in now.values())
        checksum = zlib.crc32(repr(now).encode()) if is_telling else None
        return Report(bool(tables), True, has_changed, checksum, self._stored_updates, self.updates)

    def settle(self, reports: Sequence[Report]) -> None:
        """Takes every rank's report. If it raises, so does each later call until that is mended."""
        changed = [rank for rank, each in enumerate(reports) if each.has_changed]
        for rank, each in enumerate(reports):
            if each.was_passed_over:
                raise MismatchError(
                    f"rank {rank} has restored a checkpoint that lacks its shards: {REMEDY}"
                )
            if changed and each.has_shards and not each.has_loaded:
                raise MismatchError(
                    f"rank {changed[0]} has loaded its embedding shards, but rank {rank} has not, "
                    f"and no broadcast can supply them: {REMEDY}"
                )
        first_with: dict[int, int] = {}
        for rank, each in enumerate(reports):
            if each.checksum is not None:
                twin = first_with.setdefault(each.checksum, rank)
                if twin != rank and (rank in changed or twin in changed):
                    raise MismatchError(
                        f"ranks {twin} and {rank} have loaded the same embedding shards: {REMEDY}"
                    )
        stored = {each.stored_updates: rank for rank, each in enumerate(reports) if each.has_shards}
        stored.pop(None, None)
        if len(stored) > 1:
            (one, first), (other, second), *_ = stored.items()
            raise MismatchError(
                f"ranks {first} and {second} have loaded embedding shards from after {one} and "
                f"{other} backward passes: go on from files that all ranks wrote together"
            )
        self.forget()
        self.updates = max(each.updates for each in reports)
