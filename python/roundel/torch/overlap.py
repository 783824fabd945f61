"""Sends buckets of an optimizer's gradients while a backward pass goes on."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from roundel.torch import voting
from roundel.torch.backward import Watch
from roundel.torch.buckets import BucketPlan, can_send_early
from roundel.torch.early_buckets import ReducedBuckets
from roundel.torch.gradient_allreduce import GradientAllreduce


class Overlap:
    def __init__(
        self, serial: int, parameters: list[Tensor], allreduce: GradientAllreduce, watch: Watch
    ) -> None:
        self._plan = BucketPlan(serial, parameters)
        self._parameters = parameters
        self._allreduce = allreduce
        self._watch = watch

    def send(self, index: int) -> None:
        """Runs within a pass, which has just filled the bucket."""
        key, positions = self._plan.buckets[index]
        parameters = [self._parameters[position] for position in positions]
        newest = self._parameters[self._watch.arrivals.order[-1]]
        unseen = None if self._watch.has_other_hooks(newest) else newest
        if all(can_send_early(each.grad, is_unseen=each is unseen) for each in parameters):
            self._watch.streams.wait_for(positions)
            started = voting.early_buckets_of(self._allreduce.process_set)
            started.start(key, parameters, self._allreduce.start)

    def results(self, buckets: ReducedBuckets) -> dict[int, Tensor]:
        """By the position of their parameters."""
        early: dict[int, Tensor] = {}
        for key, positions in self._plan.buckets:
            if key in buckets:
                early.update(zip(positions, buckets[key], strict=True))
        return early

    @contextmanager
    def planning(self, order: list[int]) -> Iterator[None]:
        """Meanwhile, the ranks agree on the buckets of the next pass. Every member enters it."""
        finish_revising = self._plan.start_revising(self._allreduce.process_set, order)
        try:
            yield
        finally:
            if finish_revising():
                self._watch.follow_devices()
                self._watch.arrivals.expect([bucket.positions for bucket in self._plan.buckets])
        self._watch.follow_other_hooks()
