"""Which samples each rank trains on in an epoch that has been through restarts.

Sample i of rank r among n ranks is taken to be number `i * n + r` of the data set, as `shard`
deals them. With the same number of ranks throughout, nothing depends on that.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class Span(NamedTuple):
    """A stretch of an epoch without a restart. Stored as a plain tuple."""

    #: By rank, the number of samples.
    counts: tuple[int, ...]
    #: By rank, the number of batches in a whole epoch.
    steps: tuple[int, ...]
    batch_size: int
    steps_per_execution: int
    shuffle: bool
    #: How many batches each rank has trained on in it.
    trained: int = 0


def _cut(samples: Indices, batches: int, batch_size: int) -> list[Indices]:
    if -(-len(samples) // batch_size) == batches:
        return [samples[start : start + batch_size] for start in range(0, len(samples), batch_size)]
    # A batch is empty only where an execution must be filled, and Keras takes no empty one.
    return [each if len(each) else samples[:1] for each in np.array_split(samples, batches)]


def _deal(
    epoch: int, span: Span, done: NDArray[np.bool_], ranks: Sequence[int]
) -> list[list[Indices]]:
    """For each of the `ranks`, the batches with which its epoch ends."""
    size, at_once = len(span.counts), span.steps_per_execution
    used = int(done.sum())

    def remaining(rank: int) -> int:
        count, quota = span.counts[rank], span.steps[rank] * span.batch_size
        left = count - int(done[rank::size][:count].sum())
        return left if quota >= count else min(left, max(quota - used // size, 0))

    left = list(map(remaining, range(size)))
    spare = min(steps + (-n // span.batch_size) for steps, n in zip(span.steps, left, strict=True))
    dealt = []
    for rank in ranks:
        count, steps = span.counts[rank], span.steps[rank]
        random = np.random.default_rng([epoch, rank, size])
        order = random.permutation(count) if span.shuffle else np.arange(count)
        samples = order[~done[order * size + rank]][: left[rank]]
        # All ranks pass over equally many batches, unless one has too few samples for the rest.
        passed = max(spare, steps - len(samples)) // at_once * at_once
        dealt.append(_cut(samples, steps - passed, span.batch_size) if len(samples) else [])
    return dealt


def remaining_batches(epoch: int, past: Sequence[Span], now: Span, rank: int) -> list[Indices]:
    """The indices into this rank's samples."""
    done = np.zeros(max(max(each.counts) * len(each.counts) for each in (*past, now)), bool)
    for span in past:
        size = len(span.counts)
        for member, batches in enumerate(_deal(epoch, span, done, range(size))):
            for batch in batches[: span.trained]:
                done[batch * size + member] = True
    return _deal(epoch, now, done, [rank])[0]
