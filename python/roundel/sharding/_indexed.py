"""Shards datasets that have a length and take an index."""

import contextlib
import numbers
from typing import Any

from roundel.errors import UsageError
from roundel.sharding._attributes import Attribute, Snapshot, attributes_of
from roundel.sharding._fingerprints import (
    Column,
    Fingerprint,
    agreeing,
    columns_of,
    is_sequence,
    length_of,
)
from roundel.sharding._members import Members
from roundel.sharding._randomness import SharedRandomness

_PROBES = 16


def _lists_of(dataset: Any) -> dict[str, Attribute]:
    """The attributes that may list the samples, or their order."""
    lists = {}
    for each in attributes_of(dataset):
        with contextlib.suppress(TypeError, ValueError):  # Such as a spec of an unknown shape.
            if is_sequence(each.value) and length_of(each.value) > 1:
                lists[each.path] = each
    return lists


def _fingerprints_of(lists: dict[str, Attribute]) -> dict[str, Fingerprint]:
    fingerprints = {}
    for path, each in lists.items():
        with contextlib.suppress(Exception):  # An attribute may be anything.
            fingerprints[path] = Fingerprint.of(each.value)
    return fingerprints


def orders_of(dataset: Any) -> dict[str, Fingerprint]:
    """Of the lists that have an entry for each index. Arrays with more axes are costly to read, and
    their labels move with them."""

    def has_entry_for_each(each: Attribute) -> bool:
        with contextlib.suppress(TypeError):
            is_flat = len(getattr(each.value, "shape", ())) < 2
            return is_flat and length_of(each.value) >= len(each.owner)
        return False

    lists = _lists_of(dataset).items()
    return _fingerprints_of({path: each for path, each in lists if has_entry_for_each(each)})


def reordered(before: dict[str, Fingerprint], after: dict[str, Fingerprint]) -> list[str]:
    return [path for path in before if path in after and after[path].is_reordering_of(before[path])]


def adopt_first_order(dataset: Any, kind: str, members: Members) -> bool:
    """Where a rank's lists are the first member's in another order, overwrites them with those.

    Returns whether all lists were alike to begin with.
    """
    if members.process_set is None:
        return True
    lists = _lists_of(dataset)
    first, *others = members.gather(kind, _fingerprints_of(lists))
    if paths := {path for theirs in others for path in reordered(first, theirs)}:
        values = members.from_first({path: lists[path].value for path in paths & lists.keys()})
        for path in paths & lists.keys():
            lists[path].assign(values[path])
    return all(
        theirs.keys() == first.keys() and all(theirs[path].resembles(first[path]) for path in first)
        for theirs in others
    )


def compare_samples(dataset: Any, length: int | None, members: Members) -> None:
    """Raises unless some samples are alike on all members, in the parts that are not random."""
    if members.process_set is None:
        return
    length = _PROBES if length is None else length
    indices = range(0, length, max(length // _PROBES, 1))[:_PROBES]
    randomness, untouched = SharedRandomness(dataset, members), Snapshot(dataset)

    def probe() -> list[Column]:
        randomness.start_over()
        try:
            return columns_of([randomness.run(dataset.__getitem__, index) for index in indices])
        except Exception:
            return []  # It may need a worker's set-up. If not, the error comes again in training.
        finally:
            untouched.restore()

    columns = probe()
    everyone = members.gather("a dataset", (columns, agreeing(columns, probe())))
    first = everyone[0][0]
    is_random = {i for _, repeats in everyone for i, repeated in enumerate(repeats) if not repeated}
    for member, (theirs, _) in enumerate(everyone):
        differing = {i for i, agrees in enumerate(agreeing(first, theirs)) if not agrees}
        if differing - is_random:
            raise members.difference(member, "the samples or their order")


def agree_on_samples(dataset: Any, members: Members) -> None:
    adopt_first_order(dataset, f"a dataset of length {len(dataset)}", members)
    compare_samples(dataset, len(dataset), members)


class IndexedShard:
    """Every N-th sample of a dataset."""

    def __init__(self, dataset: Any, members: Members) -> None:
        agree_on_samples(dataset, members)
        self.dataset = dataset
        self.indices = range(len(dataset))[members.own]
        self._orders = orders_of(dataset) if members.count > 1 else {}

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        is_once_an_epoch = isinstance(index, numbers.Integral) and index == 0
        if is_once_an_epoch and self._orders:
            self._refuse_later_shuffle()
        return self.dataset[self.indices[index]]

    def _refuse_later_shuffle(self) -> None:
        if paths := reordered(self._orders, orders_of(self.dataset)):
            raise UsageError(
                f"the dataset's {paths[0]} was shuffled after shard had dealt it, so ranks may "
                "have the same samples: call shard again after each shuffle"
            )
