"""A batch of a sharded embedding layer, in a framework's own operations.

So ids, vectors and gradients stay where the framework has them, and it differentiates the whole.

    ids ─▶ alltoall ─▶ each owner pools its shards ─▶ alltoall ─▶ slices are added or joined

The host needs to know only sizes. A size is an integer, or a scalar tensor while a graph is traced.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from roundel._core import runtime
from roundel.sharded_tables import Shard, ShardedTables

#: Takes two numbers, and gives a size.
Sizes = Callable[[int, int], Any]


class Operations(Protocol):
    """What the framework supplies. A tensor is flat unless it is said to be a matrix."""

    def split(self, values: Any, sizes: Sequence[Any]) -> Sequence[Any]: ...

    def send_ids(self, parts: Sequence[Any], traffic: Sizes) -> Any:
        """An alltoall of the parts end to end, of which `traffic(sender, receiver)` go each way."""

    def send_vectors(self, parts: Sequence[Any], traffic: Sizes) -> Any:
        """Likewise, and on the path to the gradient of every table, also of one held elsewhere."""

    def pool(self, shard: Shard, ids: Sequence[Any], lengths: Sequence[Any]) -> Any:
        """The vectors of the bags, end to end. Ids outside the shard count as zeros."""

    def as_matrix(self, slices: Sequence[tuple[Any, int]]) -> Any:
        """Takes the values and the width of each slice of columns."""


class Bags(NamedTuple):
    ids: Any
    #: Of each bag.
    lengths: Any


class _Lookup(NamedTuple):
    """What an owner pools from one of its shards for one input of one rank."""

    owner: int
    shard: Shard
    input: int
    consumer: int


class DeviceLookup:
    def __init__(self, tables: ShardedTables, rank: int) -> None:
        strategy = tables.strategy
        self._rank, self._inputs, self._dp_input = rank, len(tables.widths), tables.dp_input
        ranks = range(strategy.world_size)
        #: By owner and consumer, in the order in which their parts travel.
        self._between: dict[tuple[int, int], list[_Lookup]] = {
            pair: [] for pair in itertools.product(ranks, ranks)
        }
        for (owner, consumer), lookups in self._between.items():
            lookups += (
                _Lookup(owner, shard, position, consumer)
                for shard in strategy.shards[owner]
                if shard.rows > 0 and (owner == consumer or not shard.replicated)
                for position, table in enumerate(strategy.input_table_map)
                if table == shard.table
            )
        self._served = [each for other in ranks for each in self._between[rank, other]]
        #: No input looks these up, but they get their gradient of zeros.
        self._idle = [
            shard
            for shard in strategy.shards[rank]
            if shard.rows > 0 and shard.table not in strategy.input_table_map
        ]
        self._wanted = [each for other in ranks for each in self._between[other, rank]]

    def run(
        self, operations: Operations, given: Mapping[int, Bags], bags: Sizes, ids: Sizes
    ) -> list[Any]:
        """Returns a matrix for each input. `bags(rank, input)` and `ids` are the batch's counts."""

        def floats(lookup: _Lookup) -> Any:
            return bags(lookup.consumer, lookup.input) * lookup.shard.columns

        if self._dp_input:
            arrived = self._fetch_ids(operations, given, bags, ids)
        else:  # The owner has the bags of all ranks, in their order.
            arrived = {each: given[each.input] for each in self._served if each.consumer == 0}

        pooled: dict[_Lookup, Any] = {}
        for shard, group in itertools.groupby(sorted(self._served), lambda each: each.shard):
            lookups = list(group)
            work = [arrived[each] for each in lookups if each in arrived]
            vectors = operations.pool(shard, [x.ids for x in work], [x.lengths for x in work])
            parts = operations.split(vectors, list(map(floats, lookups)))
            pooled.update(zip(lookups, parts, strict=True))

        nothing = [operations.pool(shard, [], []) for shard in self._idle]
        received = operations.send_vectors(
            [*(pooled[each] for each in self._served), *nothing],
            lambda owner, consumer: sum(map(floats, self._between[owner, consumer])),
        )
        parts = operations.split(received, list(map(floats, self._wanted)))
        slices: list[dict[tuple[int, int], list[Any]]] = [{} for _ in range(self._inputs)]
        for (_, shard, position, _), part in zip(self._wanted, parts, strict=True):
            slices[position].setdefault((shard.first_column, shard.columns), []).append(part)
        return [
            operations.as_matrix(
                [(functools.reduce(operator.add, each[key]), key[1]) for key in sorted(each)]
            )
            for each in slices
        ]

    def _fetch_ids(
        self, operations: Operations, given: Mapping[int, Bags], bags: Sizes, ids: Sizes
    ) -> dict[_Lookup, Bags]:
        def sizes(lookups: Sequence[_Lookup]) -> list[Any]:
            return [count(each.consumer, each.input) for each in lookups for count in (ids, bags)]

        received = operations.send_ids(
            [part for each in self._wanted for part in given[each.input]],
            lambda consumer, owner: sum(sizes(self._between[owner, consumer])),
        )
        parts = operations.split(received, sizes(self._served)) if self._served else []
        return dict(zip(self._served, map(Bags, parts[::2], parts[1::2]), strict=True))


_planned: "weakref.WeakKeyDictionary[ShardedTables, DeviceLookup]" = weakref.WeakKeyDictionary()


def of(tables: ShardedTables) -> DeviceLookup:
    """It is kept apart from them, since users pickle those."""
    if tables not in _planned:
        _planned[tables] = DeviceLookup(tables, runtime.rank())
    return _planned[tables]
