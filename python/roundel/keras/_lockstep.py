"""Keeps the ranks of a `fit` together when their data, or their callbacks' decisions, differ.

A rank that ends an epoch early joins, and so feeds zeros into the others' reductions. It misses
those updates, so it then takes the weights of the rank that got furthest.
"""

from typing import Any, NamedTuple

import roundel
from roundel.basics import ProcessSet
from roundel.keras._backend import backend, dialect
from roundel.keras._reduction import Reduction, optimizers_of
from roundel.keras._replicas import broadcast_variables, shared_variables
from roundel.keras._version import keras


class _Status(NamedTuple):
    #: Neither count is enough: overflows skip iterations, and an execution may hold several steps.
    iterations: int
    executions: int
    wants_to_stop: bool
    has_finished: bool


class _Team:
    """The ranks with which some of a model's optimizers reduce."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.optimizers: list[Any] = []
        self.stopped_by: int | None = None

    def meet(self, model: Any, executions: int, has_finished: bool) -> bool:
        """Every meeting is the same exchange, so ranks at different stages of `fit` can hold one.

        Returns whether all have finished.
        """
        backend.join(process_set=self.process_set)
        iterations = sum(int(dialect.read(each.iterations)) for each in self.optimizers)
        own = _Status(iterations, executions, bool(model.stop_training), has_finished)
        everyone = roundel.allgather_object(tuple(own), "roundel.keras.status", self.process_set)
        statuses = dict(zip(self.process_set.ranks, map(_Status._make, everyone), strict=True))

        progress = {rank: (each.iterations, each.executions) for rank, each in statuses.items()}
        if len(set(progress.values())) > 1:
            self.follow(model, max(progress, key=progress.__getitem__))
        if stopping := [rank for rank, each in statuses.items() if each.wants_to_stop]:
            model.stop_training = True
            self.stopped_by = stopping[0] if self.stopped_by is None else self.stopped_by
        return all(each.has_finished for each in statuses.values())

    def follow(self, model: Any, leader: int) -> None:
        weights = model.trainable_weights
        local = []
        for reduction in filter(None, map(Reduction.of, optimizers_of(model))):
            is_local = reduction.reducer.which_are_local(weights)
            local += [each for each, flag in zip(weights, is_local, strict=True) if flag]
        trained = [each for each in weights if self._trains(each)]
        variables = shared_variables(self.optimizers, trained, local)
        broadcast_variables(variables, leader, self.process_set)

    def _trains(self, weight: Any) -> bool:
        return any(dialect.trains(optimizer, weight) for optimizer in self.optimizers)


def _teams_of(model: Any) -> list[_Team]:
    teams: dict[int, _Team] = {}
    for optimizer in optimizers_of(model):
        reduction = Reduction.of(optimizer)
        if reduction and reduction.reducer.member_count() > 1:
            process_set = reduction.reducer.process_set
            team = teams.setdefault(process_set.group.id, _Team(process_set))
            team.optimizers.append(optimizer)
    return [team for _, team in sorted(teams.items())]


class _Callback(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._supports_tf_logs = True  # Spares Keras 2 a conversion of each batch's logs.


class _Opening(_Callback):
    """Runs before the user's callbacks, which then find equal replicas and no rank joined."""

    def __init__(self) -> None:
        super().__init__()
        self.teams: list[_Team] = []
        self._executions = 0
        self._in_epoch = False

    def meet(self, has_finished: bool = False) -> bool:
        executions, self._executions = self._executions, 0
        finished = [team.meet(self.model, executions, has_finished) for team in self.teams]
        return all(finished)

    def _close_epoch(self) -> None:
        if self._in_epoch:
            self._in_epoch = False
            self.meet()

    def on_train_begin(self, logs: Any = None) -> None:
        self.teams = _teams_of(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._in_epoch = True

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._executions += 1

    def on_test_begin(self, logs: Any = None) -> None:
        self._close_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._close_epoch()

    def on_train_end(self, logs: Any = None) -> None:
        while not self.meet(has_finished=True):
            pass  # Another rank has more epochs.


class _Closing(_Callback):
    """Runs after the user's callbacks, and spreads what they decided."""

    def __init__(self, opening: _Opening) -> None:
        super().__init__()
        self._opening = opening

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._opening.meet()

    def on_train_end(self, logs: Any = None) -> None:
        for team in self._opening.teams:
            if team.stopped_by is not None:
                team.follow(self.model, team.stopped_by)  # It may have restored its best weights.


def in_lockstep(callbacks: Any) -> list[Any]:
    """Takes the `callbacks` argument of `fit`."""
    opening = _Opening()
    listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks] if callbacks else []
    return [opening, *listed, _Closing(opening)]
