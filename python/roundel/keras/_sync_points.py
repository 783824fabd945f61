"""The points of `fit` at which ranks exchange reports.

A rank that comes to one has joined, and so feeds zeros into the reductions of those that still
train. Every point begins with the same exchange, so that a rank whose `fit` is over can take part
in those of the others without knowing which comes next.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import roundel
from roundel.basics import ProcessSet
from roundel.errors import MismatchError
from roundel.keras._backend import backend

Result = TypeVar("Result")
#: By rank, from those that are still in their epochs.
Reports = dict[int, Any]


class SyncPoints:
    def __init__(self, model: Any, process_set: ProcessSet) -> None:
        self._model = model
        self._process_set = process_set
        #: The ranks whose callbacks were the first to stop training.
        self.stopped_by: list[int] = []

    def gather(self, report: Any) -> Reports:
        """For the points that every member reaches, with no step in between."""
        everyone = roundel.allgather_object(report, "roundel.keras.meeting", self._process_set)
        return dict(zip(self._process_set.ranks, everyone, strict=True))

    def _exchange(self, topic: str | None, report: Any) -> tuple[str | None, Reports]:
        backend.join(process_set=self._process_set)
        everyone = self.gather((topic, bool(self._model.stop_training), report))
        if stopping := [rank for rank, (_, stops, _) in everyone.items() if stops]:
            self._model.stop_training = True
            self.stopped_by = self.stopped_by or stopping
        topics = {rank: each[0] for rank, each in everyone.items() if each[0]}
        if len(set(topics.values())) > 1:
            raise MismatchError(f"the ranks are at different points of fit: {topics}")
        return next(iter(topics.values()), None), {rank: everyone[rank][2] for rank in topics}

    def reach(self, conclude: Callable[[Reports], Result], report: Any) -> Result:
        """Every member calls `conclude`, which may communicate, with the same reports."""
        return conclude(self._exchange(conclude.__name__, report)[1])

    def reach_remaining(self, owner: object) -> bool:
        """Returns whether there were any. Their conclusions are methods of `owner`."""
        were_any = False
        while (point := self._exchange(None, None))[0]:
            getattr(owner, point[0])(point[1])
            were_any = True
        return were_any
