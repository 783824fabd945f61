"""Looks a batch up with TensorFlow's ops, so that it stays on a GPU, and XLA can compile it."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from roundel._core.runtime import rank, size
from roundel.device_lookup import Sizes
from roundel.sharded_tables import Shard, ShardedTables
from roundel.tensorflow._compiled import is_compiling
from roundel.tensorflow.collectives import alltoall
from roundel.tensorflow.embedding._layers import Bags, pool_bags, range_of

_NAME = "roundel.embedding"


def device_of(shard: Shard) -> Any:
    return tf.device("CPU:0") if shard.offloaded else contextlib.nullcontext()


def _join_ids(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.zeros([0], tf.int64), *parts], 0)


def summarize(given: Sequence[Bags]) -> tf.Tensor:
    """For `ShardedTables.count`, flat."""
    facts = []
    for ids, offsets, *_ in given:
        count = tf.size(ids, tf.int64)
        rise = tf.reduce_all(offsets[1:] >= offsets[:-1])
        is_valid = tf.cast(rise & (offsets[0] == 0) & (offsets[-1] == count), tf.int64)
        bags = tf.size(offsets, tf.int64) - 1
        facts.append(tf.stack([bags, count, *range_of(ids), is_valid]))
    return tf.ensure_shape(_join_ids(facts), [5 * len(given)])


def _split(values: tf.Tensor, sizes: Sequence[Any]) -> list[tf.Tensor]:
    if values.dtype.is_floating:
        return list(tf.split(values, tf.stack(sizes), num=len(sizes)))
    # That op has no kernel for integers on a GPU.
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [values[start:stop] for start, stop in bounds]


def _alltoall(values: tf.Tensor, traffic: Sizes) -> tf.Tensor:
    ranks, own = range(size()), rank()
    sent = [traffic(own, other) for other in ranks]
    if not is_compiling():
        return alltoall(values, tf.stack(sent), _NAME, ignore_name_scope=True)[0]
    if size() == 1:
        return values
    # A compiled alltoall has equal parts, so each is padded to the longest. The ranks have batches
    # of one shape, so the parts between rank 0 and the others are of every length that there is.
    pairs = [(0, 1), (1, 0), *(pair for other in ranks[2:] for pair in ((0, other), (other, 0)))]
    longest = tf.reduce_max(tf.stack([traffic(*pair) for pair in pairs]))
    parts = _split(values, sent)
    padded = [
        tf.zeros([longest], values.dtype)
        if other == own
        else tf.pad(parts[other], [[0, longest - sent[other]]])
        for other in ranks
    ]
    received = alltoall(tf.concat(padded, 0), name=_NAME, ignore_name_scope=True)
    rows = tf.reshape(received, [size(), longest])
    arrived = [parts[own] if x == own else rows[x, : traffic(x, own)] for x in ranks]
    return tf.concat(arrived, 0)


class Operations:
    """Those of `roundel.device_lookup`. `after_backward` makes ops that count a backward pass."""

    def __init__(
        self, tables: ShardedTables, held: Sequence[Any], after_backward: Callable[[], Any]
    ) -> None:
        self._tables, self._held, self._after_backward = tables, held, after_backward

    def split(self, values: tf.Tensor, sizes: Sequence[Any]) -> Sequence[tf.Tensor]:
        return _split(values, sizes)

    def send_ids(self, parts: Sequence[tf.Tensor], traffic: Sizes) -> tf.Tensor:
        return _alltoall(_join_ids(parts), traffic)

    def send_vectors(self, parts: Sequence[tf.Tensor], traffic: Sizes) -> tf.Tensor:
        def counted(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[Any], tf.Tensor]]:
            def backward(gradients: Any) -> tf.Tensor:
                with tf.control_dependencies(self._after_backward()):
                    return tf.identity(gradients)

            return tf.identity(values), backward

        # An empty variable puts the exchange on the path to its table's gradient.
        anchors = [tf.reshape(each, [-1]) for each in self._held if each.shape[0] == 0]
        joined = tf.concat([tf.zeros([0]), *parts, *anchors], 0)
        return _alltoall(tf.custom_gradient(counted)(joined), traffic)

    def pool(self, shard: Shard, ids: Sequence[Any], lengths: Sequence[Any]) -> tf.Tensor:
        is_cut = shard.rows < self._tables.strategy.shapes[shard.table][0]
        with device_of(shard):
            pooled = pool_bags(
                self._held[shard.table],
                _join_ids(ids) - shard.first_row,
                _join_ids(lengths),
                mean=self._tables.combiners[shard.table] == "mean",
                has_foreign_rows=is_cut,
            )
            return tf.reshape(pooled, [-1])

    def as_matrix(self, slices: Sequence[tuple[tf.Tensor, int]]) -> tf.Tensor:
        return tf.concat([tf.reshape(values, [-1, width]) for values, width in slices], 1)
