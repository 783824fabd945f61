"""The ranks among which a dataset is dealt, and how they compare what they hold."""

from dataclasses import dataclass
from typing import Any

from roundel._core import workers
from roundel._core.objects import allgather_object, broadcast_object
from roundel._core.runtime import rank, size
from roundel.errors import MismatchError
from roundel.process_sets import ProcessSet, global_process_set

_NAME = "roundel.shard"

SEED_ALIKE = (
    "seed what orders or splits it alike on all ranks, or shard first and shuffle afterwards; "
    "data that is a rank's own already needs no shard"
)


@dataclass(frozen=True)
class Members:
    """They communicate only within `shard`. Later, ranks are at different points of their loops."""

    index: int
    count: int
    #: None where there is nobody to ask: for one rank, and in a data-loader worker.
    process_set: ProcessSet | None

    @classmethod
    def of(cls, process_set: ProcessSet) -> "Members":
        # Not through the global set's group, which a data-loader worker does not have.
        if process_set is global_process_set:
            index, count = rank(), size()
        else:
            index, count = process_set.group.rank, len(process_set.ranks)
        has_peers = count > 1 and workers.parent_placement() is None
        return cls(index, count, process_set if has_peers else None)

    @property
    def own(self) -> slice:
        return slice(self.index, None, self.count)

    def share_of(self, length: int) -> int:
        return len(range(length)[self.own])

    def gather(self, kind: str, value: Any) -> list[Any]:
        """Every member's value. `kind` says what this one is sharding, and must be the same."""
        if self.process_set is None:
            return [value]
        everyone = allgather_object((kind, value), _NAME, self.process_set)
        for member, (theirs, _) in enumerate(everyone):
            if theirs != everyone[0][0]:
                raise self.refusal(
                    f"rank {self.rank_of(0)} has {everyone[0][0]}, "
                    f"and rank {self.rank_of(member)} has {theirs}",
                    "all ranks must call shard, in the same order and each with the whole dataset",
                )
        return [each for _, each in everyone]

    def from_first(self, value: Any) -> Any:
        if self.process_set is None:
            return value
        return broadcast_object(value, self.rank_of(0), _NAME, self.process_set)

    def rank_of(self, member: int) -> int:
        assert self.process_set is not None
        return self.process_set.ranks[member]

    def difference(self, member: int, what: str) -> MismatchError:
        ranks = f"ranks {self.rank_of(0)} and {self.rank_of(member)}"
        return self.refusal(f"{ranks} differ in {what}", SEED_ALIKE)

    @staticmethod
    def refusal(reason: str, remedy: str) -> MismatchError:
        return MismatchError(f"shard cannot give every sample exactly once: {reason}; {remedy}")
