"""Decides when an optimizer's gradients are reduced.

That is normally as the backward pass ends, so that whatever reads them before the step finds the
same values on every rank. But ranks may differ in how many passes they run and in which optimizers
those reach, and must not then wait for each other in different places. So they vote, under one name
for all optimizers:

- A rank whose pass has ended votes once, and reduces for the optimizers that no rank refuses.
- One that is about to edit gradients votes until no rank is in a pass, and has them reduced.
- One that is about to step votes until all are, and then all reduce whatever is left.

A rank that waits with no gradients *stands in*, as one that has joined does: it adds zeros and
keeps nothing, since it cannot know what the others go on to do with the result. The ranks that keep
it are its *holders*, and the others get it from them as their wait ends.

A reducer that *defers*, for a sharded optimizer, does not vote as a pass ends. It has the gradients
reduced if the script is about to use them, and otherwise leaves that to the step itself.

Where that pays, a pass that is going to vote sends buckets of gradients ahead. Their results are
used only if the vote then calls for a reduction, so the outcome is the same without them.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from roundel._native import checks_replicas
from roundel.errors import (
    CollectiveError,
    NotInitializedError,
    PeerLostError,
    ShutdownError,
    UsageError,
)
from roundel.options import Average, Sum
from roundel.process_sets import ProcessSet
from roundel.torch import handover, voting
from roundel.torch.backward import BackwardPasses, Watch
from roundel.torch.buckets import store_gradient
from roundel.torch.discards import Discards
from roundel.torch.early_buckets import ReducedBuckets
from roundel.torch.gradient_allreduce import GradientAllreduce
from roundel.torch.gradient_check import NO_PROBE, REPLACED, compare_gradients, probes_agree
from roundel.torch.interception import can_observe, has_aliases, unobserved
from roundel.torch.local_gradients import DueGradients, LocalGradients, SpentGradients, refusal
from roundel.torch.overlap import Overlap
from roundel.torch.pass_count import PassCount
from roundel.torch.reduced_gradients import ReducedGradients
from roundel.torch.voting import COMPARES, EDITING, IN_PASS, NOT_REDUCED, STEPPING, WANTS, WILLING

_serials: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)
_reducers: weakref.WeakSet["Reducer"] = weakref.WeakSet()


class Reducer:
    """Follows the gradients of one optimizer from the first backward pass to the step."""

    def __init__(
        self,
        allreduce: GradientAllreduce,
        passes_per_step: int,
        names: dict[int, str] | None = None,
    ) -> None:
        self.allreduce = allreduce
        self.passes_per_step = passes_per_step
        self.parameters: list[Tensor] = []
        #: The `id` of each.
        self.held: set[int] = set()
        self.passes = PassCount([])
        self.reductions = 0
        #: Whether the user has called `synchronize` since the last pass or step.
        self.synchronized = False
        #: Whether passes go unnoticed.
        self.paused = False
        self.defers = False
        #: Whether `finish` has left each rank's own part of the gradients for the step to reduce.
        self.is_deferred = False
        self._names = names or {}
        self._serial = next(_serials[tuple(allreduce.process_set.ranks)])
        self._slot = voting.SLOTS[self._serial % len(voting.SLOTS)]
        self._superseded = False
        #: The reducers with which this one has parameters in common.
        self._co_owners: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self._watch: Watch = _backward_passes.watch(self, [])
        self._overlap = Overlap(self._serial, [], allreduce, self._watch)
        self._local: LocalGradients | None = None
        self._spent: SpentGradients | None = None
        self._discards = Discards()
        #: How often the gradients were cleared since the ranks last met to step or join.
        self._clearings = 0
        self._reduced = ReducedGradients([])
        #: The factor that makes those this rank's part of another reduction, if they need one.
        self._share: float | None = None
        #: The position of a gradient that a wait has left ready, so that `settle` need not vote.
        self._settled: int | None = None
        #: Whether the others hold a result that this rank has not kept.
        self._has_stood_in = False
        #: Whether the ranks may have changed the reduced gradients in different ways.
        self._is_in_doubt = False
        #: Whether a pass has added to a minimum, maximum or product, which cannot be taken again.
        self._is_spoilt = False

    def follow(self, parameters: list[Tensor]) -> None:
        """Sets the parameters, in an order that all ranks share."""
        self.stop_guarding()
        self.parameters = parameters
        self.held = set(map(id, parameters))
        self.passes, self._settled = PassCount(parameters), None
        previous, self._reduced = self._reduced, ReducedGradients(parameters)
        self._reduced.adopt(previous)
        self._watch.end()
        self._watch = _backward_passes.watch(self, parameters)
        self._overlap = Overlap(self._serial, parameters, self.allreduce, self._watch)
        self._set_share(self._share)
        # An optimizer that was replaced may linger, and must not reduce by its own settings.
        for other in _reducers:
            if other._serial < self._serial and self.held >= other.held:
                other._superseded = True
                other.stop_guarding()
            if other is not self and not self.held.isdisjoint(other.held):
                self._co_owners.add(other)
                other._co_owners.add(self)
        _reducers.add(self)

    def reset(self) -> None:
        """Begins a new step, in which every gradient counts as this rank's own."""
        self._clearings += 1
        self._discards.note_cleared()
        self._forget()

    def _forget(self) -> None:
        self.stop_guarding()
        self.passes.restart()
        self.synchronized = self.is_deferred = False
        self._reduced.forget()
        self._share = self._settled = None
        self._has_stood_in = self._is_in_doubt = self._is_spoilt = False
        if self.allreduce.op != Sum:
            self._watch.end_before_accumulation()

    def finish(self, for_step: bool = False) -> None:
        """Waits until every rank is here, and reduces what any has not."""
        if self.defers and self._local is not None and self._has_aliases():
            self._before_use()
        self._wait(STEPPING)
        if self.is_deferred and not for_step:
            self.reduce_deferred()
        self.passes.restart()
        self._clearings = 0
        self._discards.restart()

    def reduce_deferred(self) -> None:
        self.is_deferred = False
        self._reduce()
        self._note_settled()

    def guard_spent(self) -> None:
        """After a step that has used the gradients without leaving their reduction."""
        self._spent = SpentGradients(self.parameters)

    def finish_again(self) -> None:
        """`finish`, after a `finish` whose gradients each rank may have added to in its own way."""
        for position, gradient in enumerate(self._reduced.known):
            if gradient is not None:
                self._reduced.known[position] = gradient.detach()  # As if it had been replaced.
        self.finish()

    def confirm(self) -> None:
        """Waits until every rank is here, and takes the gradients for reduced if they agree."""
        self._reduced.known = self._reduced.current()
        self.finish()

    def settle(self) -> None:
        """Has the gradients reduced, so that the caller can edit them. Every rank calls it."""
        settled = self._settled
        if settled is None or self.parameters[settled].grad is not self._reduced.known[settled]:
            # A script may go on alone once the job is over. A distributed step would report it.
            with suppress(NotInitializedError, PeerLostError, ShutdownError):
                self._wait(EDITING)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """For code that only reads the gradients, though it writes to them too."""
        if self._spent is not None:
            yield
            return
        if self._reduces_on_use():
            self.settle()
        was_guarding = self._local is not None
        self._check_replacements(after_pass=False)
        self.stop_guarding()
        try:
            with self.passes.tolerating_writes():
                yield
        finally:
            if was_guarding:
                self._guard().were_measured = True

    # Waiting for the other ranks.

    def _wait(self, stage: int) -> None:
        self._check_replacements(after_pass=False)
        self.stop_guarding()
        if self._is_spoilt:
            raise AssertionError(
                "Gradients were computed more than backward_passes_per_step times before call to "
                f"step(). It is {self.passes_per_step}; increase it to accumulate gradients locally"
            )
        self._discards.look(after_pass=False)
        while not self._vote_while_waiting(stage):
            pass
        self._note_settled()

    def _note_settled(self) -> None:
        known = enumerate(self._reduced.known)
        self._settled = next((i for i, each in known if each is not None), None)

    def _vote_while_waiting(self, stage: int) -> bool:
        """Returns whether the wait is over."""
        process_set = self.allreduce.process_set
        by_slot = {each._slot: each for each in reducers_in(process_set)}
        offered = {slot: each for slot, each in by_slot.items() if each._can_stand_in()}
        stands_in = set(offered.values())
        offered[self._slot] = self
        flags, slots = [stage], dict.fromkeys(offered, WILLING)
        if self._has_stood_in or not self._reduced.are_all():
            flags.append(NOT_REDUCED)
            slots[self._slot] = WANTS
            # What has replaced a sum may be made from it, or be this rank's own.
            if self._share is not None and REPLACED in self._reduced.fates():
                flags.append(COMPARES)
        if self._is_in_doubt and stage == STEPPING:
            flags.append(COMPARES)
        # Without the check of replicas, a `join` does not make the ranks' records equal.
        if stage == STEPPING and not self._co_owners and checks_replicas():
            flags += self._discards.flags()
        probe = self._reduced.probe() if stage == STEPPING or NOT_REDUCED in flags else NO_PROBE
        votes, buckets = voting.vote(process_set, flags, slots, probe)

        if votes[voting.HANDS_OVER]:
            handover.receive([*reducers_in(process_set)], self not in stands_in, process_set)
            return False
        if not votes[IN_PASS] and not votes[EDITING]:
            self._discards.check(votes)
            self._compare_if_in_doubt(votes)
            if votes[NOT_REDUCED] and self.defers:
                self._watch.streams.wait_for()
                self._take_share()
                self.is_deferred = True
            elif votes[NOT_REDUCED]:
                self._reduce()
            return True
        is_over = stage == EDITING and not votes[IN_PASS]
        self._is_in_doubt |= bool(votes[STEPPING])
        for each in sorted(offered.values(), key=lambda each: -each._serial):
            if votes[each._slot] == WANTS:
                keeps = each not in stands_in or (is_over and each is self)
                (each._take_part if keeps else each._stand_in)(votes, buckets, [])
        if is_over and NOT_REDUCED in flags and votes[self._slot] != WANTS:
            raise UsageError(
                "the ranks are at the gradients of different optimizers; wrap the optimizers, and "
                "clip or unscale their gradients, in the same order on every rank"
            )
        return is_over

    def _can_stand_in(self) -> bool:
        return not self.passes.value and self._reduced.are_blank()

    def _stand_in(self, votes: bytearray, buckets: ReducedBuckets, order: list[int]) -> None:
        own = self._reduced.current()
        self._forget()
        for parameter in self.parameters:
            parameter.grad = None
        try:
            self._take_part(votes, buckets, order, keeps=False)
        finally:
            for parameter, gradient in zip(self.parameters, own, strict=True):
                parameter.grad = gradient
        self._forget()
        self._has_stood_in = True
        self._discards.abstain()

    # Joining.

    def handover_key(self) -> handover.Key:
        return self._serial, self._clearings + self.passes.were_cleared()

    def own_part(self) -> dict[int, Tensor]:
        if not self.passes.value or self.passes.were_cleared():
            return {}
        self._check_replacements(after_pass=False)
        self.stop_guarding()
        self._watch.streams.wait_for()
        self._take_share()
        gradients = enumerate(self._reduced.current())
        return {position: each for position, each in gradients if each is not None}

    def add_to_own_part(self, position: int, gradient: Tensor) -> None:
        self._watch.streams.wait_for([position])
        self._take_share()
        parameter = self.parameters[position]
        with unobserved():
            if parameter.grad is None:
                same_layout = torch.empty_like(parameter)
                parameter.grad = gradient if gradient.is_sparse else same_layout.copy_(gradient)
            elif parameter.grad.is_sparse:
                parameter.grad = gradient + parameter.grad
            else:
                parameter.grad.data.add_(gradient)
        self._reduced.known[position] = self._settled = None

    def end_offer(self, was_taken: bool) -> None:
        if was_taken:
            for parameter in self.parameters:
                parameter.grad = None
            self._forget()
        elif not self._reduced.are_all():
            self._guard()

    def count_from(self, passes: int | None) -> None:
        """After a `join`, all must find the same pass to be the last of the next step."""
        self.reductions = self._clearings = 0
        self._discards.restart()
        if passes is not None:
            self.passes.restart(passes)

    # Gradients that are not reduced yet.

    def _guard(self) -> LocalGradients:
        self.stop_guarding()
        averages = self.allreduce.op == Average
        unreduced = self._reduced.unreduced_parameters()
        if self._reduces_on_use():
            self._local = DueGradients(unreduced, self._before_use, averages)
        else:
            self._local = LocalGradients(unreduced, self._before_write, averages)
        return self._local

    def stop_guarding(self) -> None:
        if self._local is not None:
            self._local.end()
            self._local = None
        if self._spent is not None:
            self._spent.end()
            self._spent = None

    def _reduces_on_use(self) -> bool:
        return self.defers and self.passes.value >= self.passes_per_step

    def _check_replacements(self, after_pass: bool) -> None:
        if self._local is not None:
            self._local.check_replacements(after_pass)

    def _before_write(self) -> None:
        were_measured = self._local is not None and self._local.were_measured
        self._before_use()
        # What is written may follow from a measure of this rank's own part. Only an average that
        # all ranks hold will show that, by differing between them.
        self._is_in_doubt = True
        if were_measured and (self._share is not None or not self._is_linear()):
            raise refusal("gradients were to be changed after a look at")

    def _before_use(self) -> None:
        """The script holds the gradients already, so they have to stay the same objects."""
        held = self._reduced.current()
        self._wait(EDITING)
        for position, (parameter, gradient) in enumerate(zip(self.parameters, held, strict=True)):
            if gradient is not None and parameter.grad is not gradient:
                if not (gradient.is_sparse and parameter.grad.is_sparse):
                    raise refusal("a change was to be made to")
                gradient.copy_(parameter.grad)
                parameter.grad = self._reduced.known[position] = gradient
        self._discards.note_kept(self.parameters, self._reduced.known)

    # Gradients that are.

    def _is_linear(self) -> bool:
        return self.allreduce.op in (Average, Sum)

    def _compare_if_in_doubt(self, votes: bytearray) -> None:
        if not votes[COMPARES] and probes_agree(votes[voting.PROBE]):
            return
        process_set, fates = self.allreduce.process_set, self._reduced.fates()
        for position in compare_gradients(self.parameters, fates, self._names, process_set):
            if not self.synchronized:
                self._reduced.known[position] = None
        self._is_in_doubt = False

    def _set_share(self, share: float | None) -> None:
        self._share = share
        if share is not None:
            self._watch.call_before_accumulation(self._before_accumulation)

    def _before_accumulation(self) -> None:
        if self._share is not None:
            self._take_share()

    def _take_share(self) -> None:
        """Turns reduced gradients into this rank's part of them, to which more can be added."""
        share, self._share, self._settled = self._share, None, None
        if share is None:
            return
        self.stop_guarding()
        self._reduced.make_own(share)
        self._tell_co_owners()

    def _tell_co_owners(self) -> None:
        """Has those of the same ranks take note of what is reduced now."""
        for co_owner in self._co_owners:
            theirs, own = co_owner.allreduce, self.allreduce
            co_owner.stop_guarding()
            if co_owner.paused or theirs.process_set.ranks != own.process_set.ranks:
                continue
            co_owner._reduced.adopt(self._reduced)
            if co_owner._superseded:
                continue
            if self._share is not None:
                co_owner._set_share(self._share)
            if co_owner.passes.value and not co_owner._reduced.are_all():
                co_owner._guard()

    # Reducing.

    def _take_part(
        self, votes: bytearray, buckets: ReducedBuckets, order: list[int], keeps: bool = True
    ) -> None:
        self._compare_if_in_doubt(votes)
        self._is_in_doubt |= bool(votes[STEPPING])
        if votes[voting.OVERLAPS] or buckets:
            early = self._overlap.results(buckets)
            with self._overlap.planning(order if self._overlaps() else []):
                self._reduce(early, keeps)
        else:
            self._reduce(keeps=keeps)

    def _reduce(self, early: dict[int, Tensor] | None = None, keeps: bool = True) -> None:
        """Reduces all but the gradients that were reduced `early`, and stores those."""
        self.stop_guarding()
        self._watch.streams.wait_for()
        self._take_share()
        gradients = self._reduced.own()
        for position in early or ():
            gradients[position] = None
        self._reduced.known, holders = self.allreduce.run(self.parameters, gradients, keeps)
        for position, values in (early or {}).items():
            self._reduced.known[position] = store_gradient(self.parameters[position], values)
        self._has_stood_in = False
        self.reductions += 1
        if keeps:
            self._discards.note_kept(self.parameters, self._reduced.known)
            self._set_share(self.allreduce.share_of(holders))
            self._tell_co_owners()

    def _overlaps(self) -> bool:
        # A co-owner's reduction would change the gradients after they were sent, without a trace.
        return self.allreduce.gains_from_overlap(self.parameters) and all(
            co_owner._superseded for co_owner in self._co_owners
        )

    # Backward passes.

    def _is_due_after(self, n_passes: int) -> bool:
        # More may follow, and then only a mean or a sum can be taken again.
        can_repeat = self._is_linear() or self.passes_per_step == 1
        if not can_repeat or n_passes < self.passes_per_step or self._superseded:
            return False
        return not self.defers or self._has_aliases()

    def _has_aliases(self) -> bool:
        """Whether the script could use a gradient unnoticed, as through a view that it has kept."""
        with unobserved():
            gradients = (each.grad for each in self.parameters if each.grad is not None)
            return any(not each.is_sparse and has_aliases(each) for each in gradients)

    def _send_ahead(self, index: int) -> None:
        """Runs within a pass, which has just filled the bucket."""
        if self.paused or self.defers or not self._overlaps() or not can_observe():
            return
        if self._is_due_after(self.passes.with_pass(self._watch.arrivals.order)):
            self._overlap.send(index)

    def _count_pass(self, reached: list[int]) -> None:
        self._check_replacements(after_pass=True)
        self.stop_guarding()
        self._discards.look(after_pass=True)
        self._clearings += self.passes.were_cleared(reached)
        self.passes.value = self.passes.with_pass(reached)
        self.passes.note_sample(reached)
        self.synchronized, self._settled = False, None
        if not self._is_linear():
            self._is_spoilt = self.passes.value > 1 and (
                self._is_spoilt or any(self._reduced.known[each] is not None for each in reached)
            )
        known = self._reduced.known
        for position in reached:
            known[position] = None


def reducers_in(process_set: ProcessSet) -> list[Reducer]:
    """Those in use whose reductions a rank's part can be added to later, the oldest first."""
    current = [
        each
        for each in _reducers
        if each.allreduce.process_set is process_set and each._is_linear()
        if not (each.paused or each._superseded)
    ]
    return sorted(current, key=lambda each: each._serial)


def reducers_of(parameters: list[Tensor]) -> list[Reducer]:
    """Those in use that hold any of the parameters, in an order that all ranks share."""
    current = [
        each
        for each in _reducers
        if not (each.paused or each._superseded or each.held.isdisjoint(map(id, parameters)))
    ]
    return sorted(current, key=lambda each: (each.allreduce.process_set.ranks, -each._serial))


def receive_handovers(process_set: ProcessSet) -> None:
    """Every rank that has not joined calls it, once it is known that one has an offer."""
    while voting.vote(process_set, [], {})[0][voting.HANDS_OVER]:
        handover.receive([*reducers_in(process_set)], True, process_set)


def _reduce_those_due(reducers: list[Reducer], orders: dict[Reducer, list[int]]) -> list[Reducer]:
    """Takes reducers of one process set, and returns those that have reduced."""
    due = [reducer for reducer in reducers if reducer._is_due_after(reducer.passes.value)]
    if not due:
        return []
    flags = [IN_PASS, voting.OVERLAPS] if any(map(Reducer._overlaps, due)) else [IN_PASS]
    process_set, slots = due[0].allreduce.process_set, {reducer._slot: WANTS for reducer in due}
    try:
        votes, buckets = voting.vote(process_set, flags, slots)
        while votes[voting.HANDS_OVER]:
            handover.receive([*reducers_in(process_set)], True, process_set)
            votes, buckets = voting.vote(process_set, flags, slots)
    except (CollectiveError, UsageError):
        # The job is over. That is no fault of a backward pass, and a step would report it.
        return due
    agreed = [reducer for reducer in due if votes[reducer._slot] == WANTS]
    for reducer in agreed:
        reducer._take_part(votes, buckets, orders[reducer])
    return agreed


def _end_pass(orders: dict[Reducer, list[int]]) -> None:
    reached = sorted((each for each in orders if not each.paused), key=lambda each: -each._serial)
    by_set = defaultdict(list)
    for reducer in reached:
        reducer._count_pass(orders[reducer])
        by_set[tuple(reducer.allreduce.process_set.ranks)].append(reducer)
    done = [each for ranks in sorted(by_set) for each in _reduce_those_due(by_set[ranks], orders)]
    for reducer in reached:
        reducer.passes.note_sample(orders[reducer])  # A reduction may have replaced it.
    for reducer in reached:
        if reducer not in done and not reducer._superseded and not reducer._reduced.are_all():
            reducer._guard()


_backward_passes = BackwardPasses(Reducer._send_ahead, _end_pass)
