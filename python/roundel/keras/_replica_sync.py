"""Keeps the ranks that reduce together at one model, whatever their data and callbacks do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import roundel
from roundel.basics import Sum, rank
from roundel.errors import MismatchError
from roundel.keras._backend import dialect
from roundel.keras._best_weights import RESTORES_AT_END, BestWeights
from roundel.keras._input_layers import Learnt, compare_applied, take_applied
from roundel.keras._metrics import (
    JobResults,
    Logs,
    MetricState,
    Tally,
    are_equal,
    as_number,
    pool_states,
    weighed,
    weighted_means,
)
from roundel.keras._replicas import (
    Replica,
    batch_statistics,
    broadcast_variables,
    digest_of,
    flattened,
    without,
    write_flattened,
)
from roundel.keras._sync_points import Reports, SyncPoints


class _Steps(NamedTuple):
    #: No count is enough: overflows skip updates, and an execution may hold several steps.
    progress: tuple[int, ...]
    samples: float
    tally: Tally
    #: A generator may first call a layer during the epoch.
    applied: list[Learnt]


class _Changes(NamedTuple):
    #: Of the rates, and if `is_thorough`, of the weights and the optimizers' state after them.
    digests: list[int]
    changed: list[bool]
    is_thorough: bool
    has_new_best: bool
    #: None if this rank has no weights of its own, or they were not watched.
    own_have_changed: bool | None


class ReplicaSync:
    """The methods that take reports conclude synchronisation points, and run on every member."""

    def __init__(self, replica: Replica, callbacks: Sequence[Any]) -> None:
        self.replica = replica
        self.points = SyncPoints(replica.model, replica.process_set)
        self.root = replica.process_set.ranks[0]
        self._best = BestWeights(replica, callbacks)
        self._best_rank: int | None = None
        self._metric_state: MetricState | None = None
        self._digests: list[int] = []
        self._own_digests: list[int] = []
        self._is_thorough = False

    @property
    def _preference(self) -> list[int]:
        """Whose word counts, where the callbacks of several ranks have acted differently."""
        best = [] if self._best_rank is None else [self._best_rank]
        return [*best, *self.points.stopped_by, self.root, *self.replica.process_set.ranks]

    def _broadcast(self, variables: Sequence[Any], leader: int) -> None:
        broadcast_variables(variables, leader, self.replica.process_set)

    def end_steps(self, executions: int, samples: float) -> JobResults:
        """Makes the replicas equal, and returns the job's training metrics."""
        self._metric_state = state = MetricState(self.replica.model)
        applied = take_applied(self.replica.model)
        own = _Steps((*self.replica.progress(), executions), samples, state.tally, applied)
        return self.points.reach(self.conclude_steps, own)

    def conclude_steps(self, reports: Reports) -> JobResults:
        replica = self.replica
        compare_applied({member: each.applied for member, each in reports.items()})
        furthest = max(each.progress for each in reports.values())
        ahead = {m: each.samples for m, each in reports.items() if each.progress == furthest}
        statistics = batch_statistics(replica.model)
        weights = replica.weights()
        shared = without(statistics, without(statistics, weights))
        if shared:
            share = ahead.get(rank(), 0) / sum(ahead.values())
            means = roundel.allreduce(
                share * flattened(shared),
                op=Sum,
                name="roundel.keras.statistics",
                process_set=replica.process_set,
            )
            write_flattened(shared, means)
        if len(ahead) < len(replica.process_set.ranks):  # The others have missed updates.
            variables = without(weights, shared) + replica.state()
            # Those that have missed none keep their values, lest that hide a drift among them.
            broadcast_variables(variables, min(ahead), replica.process_set, rank() in ahead)
        replica.compare()  # Before callbacks save a drift, or hide it under restored weights.
        return self._pool({m: each.tally for m, each in reports.items()}, is_validation=False)

    def _pool(self, tallies: dict[int, Tally], is_validation: bool) -> JobResults:
        state, self._metric_state = self._metric_state, None
        return pool_states(state, tallies, self.replica.process_set, is_validation)

    def end_validation(self, has_validated: bool) -> JobResults:
        self._metric_state = state = MetricState(self.replica.model) if has_validated else None
        return self.points.reach(self.conclude_validation, state and state.tally)

    def conclude_validation(self, reports: Reports) -> JobResults:
        return self._pool({m: each for m, each in reports.items() if each}, is_validation=True)

    def average(self, logs: Logs, samples: float, validation_samples: float) -> Logs:
        """The means of all that any rank gives, less those that this one has already."""
        means = self.points.reach(self.conclude_logs, weighed(logs, samples, validation_samples))
        return {
            key: mean
            for key, mean in means.items()
            if (own := as_number(logs.get(key))) is None or not are_equal(own, mean)
        }

    def conclude_logs(self, reports: Reports) -> Logs:
        return weighted_means(reports.values())

    def _watched(self, is_thorough: bool) -> list[Any]:
        replica = self.replica
        return replica.rates() + (replica.weights() + replica.state() if is_thorough else [])

    def _digests_of_own(self) -> list[int]:
        own = self.replica.own_weights() if self._is_thorough else []
        return [digest_of(each) for each in own if 0 not in tuple(each.shape)]

    def watch(self, is_thorough: bool) -> None:
        """From here on, notices what callbacks do to the rates, or thoroughly to all variables."""
        self._is_thorough = is_thorough
        self._digests = list(map(digest_of, self._watched(is_thorough)))
        self._own_digests = self._digests_of_own()

    def spread_changes(self) -> None:
        """Gives all ranks what callbacks have written on any."""
        digests, own = (
            list(map(digest_of, self._watched(self._is_thorough))),
            self._digests_of_own(),
        )
        if len(digests) == len(self._digests):
            changed = [new != old for new, old in zip(digests, self._digests, strict=True)]
        else:
            changed = [True] * len(digests)
        has_restored = not RESTORES_AT_END and self._best.will_restore()
        own_have_changed = own != self._own_digests if own and not has_restored else None
        self._digests, self._own_digests = digests, own
        has_new_best = self._best.has_improved()
        report = _Changes(digests, changed, self._is_thorough, has_new_best, own_have_changed)
        self.points.reach(self.conclude_changes, report)

    def conclude_changes(self, reports: Reports) -> None:
        first = next(iter(reports.values()))
        if len({len(each.digests) for each in reports.values()}) > 1:
            counts = {member: len(each.digests) for member, each in reports.items()}
            raise MismatchError(f"the ranks' models have different numbers of variables: {counts}")
        order = [each for each in dict.fromkeys(self._preference) if each in reports]
        writers = [each for each in order if any(reports[each].changed)]
        all_are_here = len(reports) == len(self.replica.process_set.ranks)
        by_leader: dict[int, list[int]] = {}
        for index in range(len(first.digests) if writers else 0):
            leader = next((each for each in writers if reports[each].changed[index]), None)
            differ = len({each.digests[index] for each in reports.values()}) > 1
            if leader is not None and (differ or not all_are_here):
                by_leader.setdefault(leader, []).append(index)

        variables = self._watched(first.is_thorough) if by_leader else []
        for leader, indices in by_leader.items():
            self._refuse_half_a_model(reports, leader)
            self._broadcast([variables[index] for index in indices], leader)
            for index in indices if rank() in reports else ():
                self._digests[index] = reports[leader].digests[index]
        self._best.keep({member: each.has_new_best for member, each in reports.items()})

    def _refuse_half_a_model(self, reports: Reports, leader: int) -> None:
        untouched = [member for member, each in reports.items() if each.own_have_changed is False]
        if reports[leader].own_have_changed and untouched and leader != self._best_rank:
            raise MismatchError(
                f"a callback has replaced the weights of rank {leader}, with its shards or local "
                f"variables, but not those of rank {untouched[0]}: give that callback to every rank"
            )

    def end_epochs(self) -> None:
        """Waits for the ranks that have more epochs."""
        model = self.replica.model
        if self.points.reach_remaining(self):
            # `fit` did this too early, before those epochs' weights arrived.
            finalize = getattr(model.optimizer, "finalize_variable_values", None)
            if finalize and dialect.is_built(model.optimizer):
                finalize(model.trainable_weights)

    def choose_best_weights(self) -> None:
        restores = self.points.gather(self._best.will_restore())
        self._best_rank = next((each for each in self._preference if restores[each]), None)
        if self._best_rank is not None:
            self._best.follow(self._best_rank)
            if not RESTORES_AT_END:
                self._broadcast(self.replica.weights(), self._best_rank)
