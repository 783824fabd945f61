"""Shards what can only be read from start to end. Each rank reads all, and keeps every N-th."""

import contextlib
import copy
import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from roundel.sharding._attributes import Snapshot
from roundel.sharding._fingerprints import are_same_samples, columns_of
from roundel.sharding._indexed import adopt_first_order
from roundel.sharding._members import Members
from roundel.sharding._randomness import SharedRandomness

_PROBES = 16
#: A program that takes more looks in a row draws its batches that way, and needs new ones.
_MOST_LOOKS = 8


def _detached(item: Any) -> Any:
    """A generator may fill the same buffer again for its next item."""
    with contextlib.suppress(Exception):
        return copy.deepcopy(item)
    return item


def _failing(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


class _BegunPass:
    """A pass of which the first items have been read."""

    def __init__(self, dataset: Iterable[Any], randomness: SharedRandomness) -> None:
        self._process = os.getpid()
        self._dataset, self._randomness = dataset, randomness
        self._before = self._after = Snapshot(dataset)
        self.items: list[Any] = []
        # Calls `iter` at the first `next`, and so with shared random numbers.
        self.rest: Iterator[Any] = itertools.chain(dataset)

    def read(self, items: int) -> None:
        """Until there are that many."""
        try:
            while len(self.items) < items:
                self.items.append(_detached(self._randomness.run(next, self.rest)))
        except StopIteration:
            self.rest = iter(())
        except Exception as error:  # It may need a worker's set-up, and then starts again there.
            self.rest = _failing(error)
        self._after = Snapshot(self._dataset)

    def can_go_on(self) -> bool:
        """Not in a worker, nor if the program has changed the dataset, as `set_epoch` does."""
        return self._process == os.getpid() and self._after.is_current()

    def undo(self) -> None:
        self._before.restore_unless_changed_since(self._after)


class StreamedShard:
    """It can be iterated as often as the dataset can. That draws shared random numbers, which
    follow from the number of the pass, so a shuffle is alike on all ranks and new in each epoch.

    A pass that has only been looked into is not over: the next iteration goes on with it. So
    comparing the ranks' first items loses none, and a rank that alone takes one stays in step.
    """

    def __init__(self, dataset: Iterable[Any], members: Members, keeps_all: bool = False) -> None:
        self.dataset = dataset
        self._first, self._stride = (0, 1) if keeps_all else (members.index, members.count)
        self._passes = self._looks = 0
        #: How many items a look at the shard takes.
        self.look = 1
        self._begun: _BegunPass | None = None
        self._randomness: SharedRandomness | None = None
        if members.process_set is None:
            return
        adopt_first_order(dataset, "an iterable", members)
        self._randomness = SharedRandomness(dataset, members)
        self._begun = _BegunPass(dataset, self._randomness)
        self._begun.read(_PROBES)
        first, *others = members.gather("an iterable", columns_of(self._begun.items))
        for member, theirs in enumerate(others, 1):
            if not are_same_samples(first, theirs):
                raise members.difference(member, "the first samples or their order")

    def __getstate__(self) -> dict[str, Any]:
        self._drop_begun()
        return vars(self)

    def _drop_begun(self) -> None:
        if self._begun is not None:
            self._begun.undo()
            self._begun = None

    def _start_over(self, randomness: SharedRandomness) -> None:
        randomness.start_over(self._passes)

    def _may_look(self) -> bool:
        self._looks += 1
        return self._looks <= _MOST_LOOKS

    def __iter__(self) -> Generator[Any, None, None]:
        randomness = self._randomness
        if randomness is None:
            yield from itertools.islice(self.dataset, self._first, None, self._stride)
            return
        begun = self._begun
        if begun is None or not (isinstance(self.dataset, Iterator) or begun.can_go_on()):
            self._drop_begun()
            self._start_over(randomness)
            begun = self._begun = _BegunPass(self.dataset, randomness)
        look = self.look if self._may_look() else 0
        begun.read(self._first + 1 + (look - 1) * self._stride)
        ready = begun.items[self._first :: self._stride]
        yield from ready[:look]
        self._begun = None
        self._passes += 1
        self._looks = 0 if look else self._looks
        yield from ready[look:]
        skipped = (self._first - len(begun.items)) % self._stride
        own = itertools.islice(begun.rest, skipped, None, self._stride)
        del begun, ready
        while (item := randomness.run(next, own, self)) is not self:
            yield item
