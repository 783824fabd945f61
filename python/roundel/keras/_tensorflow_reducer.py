"""Reduces the gradients that an optimizer is about to apply, unless that has been done.

A script may get its gradients from a `DistributedGradientTape` or from `compute_gradients`, and
then hand them, perhaps clipped or unscaled, to a distributed optimizer. So each of those leaves a
receipt on the variable. The very tensor on a receipt needs nothing more. Any other gradient for
that variable is averaged: this leaves equal values as they are, and keeps the replicas equal if the
gradient came from a plain tape after all.
"""

import copy
from collections.abc import Sequence
from typing import Any

from roundel.basics import Average
from roundel.tensorflow._replica_watch import ReplicaWatch
from roundel.tensorflow.compression import Compression
from roundel.tensorflow.reducer import GradientReducer, receipt_on


def _averaging_like(reducer: GradientReducer) -> GradientReducer:
    """Keeps the process set and the local variables."""
    averaging = copy.copy(reducer)
    averaging.op = Average
    averaging.compression = Compression.none
    averaging.scale_local_gradients = False
    return averaging


class Reducer(GradientReducer):
    def reduce_for_update(
        self,
        gradients: Sequence[Any],
        sources: Sequence[Any],
        as_given: Sequence[Any],
        values: Sequence[Any] | None,
    ) -> list[Any]:
        """`gradients` are the ones `as_given` to the optimizer, or sums that end with them.

        `values` is for the back ends whose updates can be stateless.
        """
        receipts: list[Any] = [receipt_on(source) for source in sources]
        if not any(receipts):
            return self.reduce_without_receipts(gradients, sources)

        fresh: list[int] = []
        changed: dict[int, list[int]] = {}
        for index, receipt in enumerate(receipts):
            if receipt is None or gradients[index] is None:
                fresh.append(index)
            elif as_given[index] is None or receipt.gradient() is not as_given[index]:
                changed.setdefault(id(receipt.reducer), []).append(index)
        parts = [(_averaging_like(receipts[part[0]].reducer), part) for part in changed.values()]
        results = list(gradients)
        for reducer, part in [(self, fresh), *parts] if fresh else parts:
            reduced = reducer.reduce_without_receipts(
                [gradients[i] for i in part], [sources[i] for i in part]
            )
            for index, gradient in zip(part, reduced, strict=True):
                results[index] = gradient
        return results

    def compare_replicas(self, sources: Sequence[Any]) -> None:
        """Raises on all members if the variables that the optimizer trains have drifted apart."""
        ReplicaWatch(self.process_set, self.replicated(sources, sources)).compare()
