"""Decides when an optimizer's gradients are reduced.

That is normally as the backward pass ends, so that whatever reads them before the step (clipping, a
loss scaler) finds the same values on every rank. But ranks may differ in how many passes they run
and in which optimizers those reach, and must not then wait for each other in different places. So
they vote, under one name for all optimizers. A rank whose pass has ended votes once, and reduces
for those optimizers that are due on every rank. A rank that is about to step votes until all are,
and then all reduce whatever is left.

Where that pays, a pass that is going to vote sends buckets of gradients ahead. Their results are
used only if the vote then calls for a reduction, so the outcome is the same without them.
"""

import itertools
import operator
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from roundel.errors import CollectiveError, UsageError
from roundel.options import Average
from roundel.torch.backward import BackwardPasses, Watch
from roundel.torch.ballot import NOT_DUE, NOT_REDUCED, NOT_STEPPING, OVERLAPS, flights_of, vote
from roundel.torch.buckets import BucketPlan, can_send_early, store_gradient
from roundel.torch.exchange import GradientExchange
from roundel.torch.flights import Landed

_gradient_of = operator.attrgetter("grad")


class _Witness(NamedTuple):
    """One gradient as a pass left it. It shows whether `model.zero_grad()` was called since."""

    position: int
    gradient: Tensor
    version: int


_serials: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)
_reducers: weakref.WeakSet["Reducer"] = weakref.WeakSet()


class Reducer:
    """Follows the gradients of one optimizer from the first backward pass to the step."""

    def __init__(self, exchange: GradientExchange, passes_per_step: int) -> None:
        self.exchange = exchange
        self.passes_per_step = passes_per_step
        self.parameters: list[Tensor] = []
        #: Whether the user has called `synchronize` since the last pass or step.
        self.synchronized = False
        #: Whether `finish` has run for a loss scaler since then, and so for the step too.
        self.finished_for_scaler = False
        #: Whether passes may be added or thrown away without it being a mistake.
        self.lenient = False
        #: Whether passes go unnoticed.
        self.paused = False
        self._serial = next(_serials[tuple(exchange.process_set.ranks)])
        self._seat = NOT_DUE[self._serial % len(NOT_DUE)]
        self._superseded = False
        #: The reducers with which this one has parameters in common.
        self._rivals: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self._watch: Watch = _backward_passes.watch(self, [])
        self._plan = BucketPlan(self._serial, [])
        self._passes: list[set[int]] = []
        self._witness: _Witness | None = None
        #: By parameter, the gradient that is known to be reduced.
        self._reduced: list[Tensor | None] = []

    def follow(self, parameters: list[Tensor]) -> None:
        """Sets the parameters, in an order that all ranks share."""
        known = dict(zip(map(id, self.parameters), self._reduced, strict=True))
        self.parameters = parameters
        self._reduced = [known.get(id(parameter)) for parameter in parameters]
        self._restart_count()
        self._watch.end()
        self._watch = _backward_passes.watch(self, parameters)
        self._plan = BucketPlan(self._serial, parameters)
        # An optimizer that was replaced may linger, and must not reduce by its own settings.
        own = set(map(id, parameters))
        for other in _reducers:
            if other._serial < self._serial and own.issuperset(map(id, other.parameters)):
                other._superseded = True
            if other is not self and not own.isdisjoint(map(id, other.parameters)):
                self._rivals.add(other)
                other._rivals.add(self)
        _reducers.add(self)

    @property
    def is_accumulating(self) -> bool:
        """Whether there has been a pass that no reduction has followed."""
        return bool(self._passes) and any(each is not None for each in self._unreduced())

    def finish(self) -> None:
        """Waits until every rank is here, and reduces what any has not."""
        if self.lenient and self.passes_per_step == 1 and self.exchange.op != Average:
            # The extra passes were not thrown away after all, so the first has been summed twice.
            self._check_count()
        process_set = self.exchange.process_set
        reduced = all(map(operator.is_, map(_gradient_of, self.parameters), self._reduced))
        votes, _ = vote(process_set, stepping=True, reduced=reduced)
        while votes[NOT_STEPPING]:
            votes, _ = vote(process_set, stepping=True, reduced=reduced)
        if votes[NOT_REDUCED]:
            self._reduce()
        self._restart_count()

    def reset(self) -> None:
        """Begins a new step, in which every gradient counts as this rank's own."""
        self._reduced = [None] * len(self.parameters)
        self.synchronized = self.finished_for_scaler = False
        self._restart_count()

    def check_discard(self) -> None:
        """Raises if the gradients of a whole step are about to be thrown away for no reason."""
        if self.lenient or self._was_cleared(set()) or self._most_passes() < self.passes_per_step:
            return
        gradients = (each for each in map(_gradient_of, self.parameters) if each is not None)
        if all(is_finite(gradient) for gradient in gradients):
            raise AssertionError(
                "optimizer.zero_grad() was called after loss.backward() but before "
                "optimizer.step() or optimizer.synchronize(), which would lose the gradients"
            )

    def _restart_count(self) -> None:
        self._passes = []
        self._witness = None
        self.lenient = False

    def _most_passes(self) -> int:
        return max(Counter(itertools.chain.from_iterable(self._passes)).values(), default=0)

    def _was_cleared(self, reached: set[int]) -> bool:
        if self._witness is None:
            return False
        position, gradient, version = self._witness
        expected = version + (position in reached)
        return self.parameters[position].grad is not gradient or gradient._version != expected

    def _note_witness(self, reached: set[int]) -> None:
        self._witness = None
        for position in reached:
            gradient = self.parameters[position].grad
            # Only a dense gradient is always accumulated in place.
            if gradient is not None and not gradient.is_sparse:
                self._witness = _Witness(position, gradient, gradient._version)
                return

    def _count_pass(self, reached: set[int], shared: bool) -> None:
        if self._was_cleared(reached):
            self._restart_count()
        self._passes.append(reached)
        self.synchronized = self.finished_for_scaler = False
        # In a GAN, the pass that trains one network leaves unwanted gradients in the other.
        self.lenient |= shared
        for position in reached:
            self._reduced[position] = None

    def _check_count(self) -> None:
        limit = self.passes_per_step
        if len(self._passes) > limit and self._most_passes() > limit:
            raise AssertionError(
                "Gradients were computed more than backward_passes_per_step times before call to "
                f"step(). It is {limit}; increase it to accumulate gradients locally"
            )

    def _is_due_after(self, n_passes: int) -> bool:
        if self._superseded or n_passes % self.passes_per_step != 0:
            return False
        # Passes may reach different parameters, and then more are to come. An average can be taken
        # again after those, but a sum cannot.
        return self.passes_per_step == 1 or self.exchange.op == Average

    def _unreduced(self) -> list[Tensor | None]:
        gradients = map(_gradient_of, self.parameters)
        return [
            None if gradient is reduced else gradient
            for gradient, reduced in zip(gradients, self._reduced, strict=True)
        ]

    def _reduce(self) -> None:
        self._watch.streams.wait_for()
        self._reduced = self.exchange.run(self.parameters, self._unreduced())

    def _overlaps(self) -> bool:
        # A rival's reduction would change the gradients after they were sent, and leave no trace.
        return self.exchange.gains_from_overlap(self.parameters) and all(
            rival._superseded for rival in self._rivals
        )

    def _send_ahead(self, index: int) -> None:
        """Runs within a pass, which has just filled the bucket."""
        if self.paused or not self._overlaps():
            return
        counts_on = self._passes and not self._was_cleared(set(self._watch.arrivals.order))
        bucket = self._plan.buckets[index]
        parameters = [self.parameters[position] for position in bucket.positions]
        if self._is_due_after(len(self._passes) + 1 if counts_on else 1) and all(
            map(can_send_early, map(_gradient_of, parameters))
        ):
            self._watch.streams.wait_for(bucket.positions)
            flights_of(self.exchange.process_set).start(bucket.key, parameters, self.exchange.start)

    def _reduce_with_buckets(self, landed: Landed, order: list[int]) -> None:
        """Reduces what has not `landed`, and plans the buckets of the next pass."""
        self._watch.streams.wait_for()
        early: dict[int, Tensor] = {}
        for key, positions in self._plan.buckets:
            if key in landed:
                early.update(zip(positions, landed[key], strict=True))
        process_set = self.exchange.process_set
        finish_revising = self._plan.start_revising(process_set, order if self._overlaps() else [])
        late = [None if i in early else each for i, each in enumerate(self._unreduced())]
        try:
            self._reduced = self.exchange.run(self.parameters, late)
        finally:
            if finish_revising():
                self._watch.follow_devices()
                self._watch.arrivals.expect([bucket.positions for bucket in self._plan.buckets])
        for position, reduced in early.items():
            self._reduced[position] = store_gradient(self.parameters[position], reduced)
        self._watch.follow_other_hooks()

    def _learn_from(self, other: "Reducer") -> None:
        """Takes note of the shared parameters that `other` has just reduced."""
        if other.exchange.process_set.ranks == self.exchange.process_set.ranks:
            known = dict(zip(map(id, other.parameters), other._reduced, strict=True))
            self._reduced = list(map(known.get, map(id, self.parameters), self._reduced))


def is_finite(gradient: Tensor) -> bool:
    return bool((gradient._values() if gradient.is_sparse else gradient).isfinite().all())


def _reduce_those_due(reducers: list[Reducer], orders: dict[Reducer, list[int]]) -> None:
    """Takes reducers of one process set."""
    due = [reducer for reducer in reducers if reducer._is_due_after(len(reducer._passes))]
    if not due:
        return
    try:
        votes, landed = vote(
            due[0].exchange.process_set,
            stepping=False,
            overlaps=any(map(Reducer._overlaps, due)),
            due=(reducer._seat for reducer in due),
        )
    except (CollectiveError, UsageError):
        # The job is over. That is no fault of a backward pass, and a step would report it.
        return
    for reducer in due:
        if votes[reducer._seat]:
            continue
        if votes[OVERLAPS] or landed:
            reducer._reduce_with_buckets(landed, orders[reducer])
        else:
            reducer._reduce()
        for other in reducers:
            if other is not reducer:
                other._learn_from(reducer)


def _end_pass(orders: dict[Reducer, list[int]]) -> None:
    reached = {reducer: set(order) for reducer, order in orders.items() if not reducer.paused}
    by_set = defaultdict(list)
    for reducer in sorted(reached, key=lambda each: -each._serial):
        reducer._count_pass(reached[reducer], shared=len(reached) > 1)
        if not reducer.lenient:
            reducer._check_count()
        by_set[tuple(reducer.exchange.process_set.ranks)].append(reducer)
    for ranks in sorted(by_set):
        _reduce_those_due(by_set[ranks], orders)
    for reducer, positions in reached.items():
        reducer._note_witness(positions)


_backward_passes = BackwardPasses(Reducer._send_ahead, _end_pass)
