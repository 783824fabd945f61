"""Makes the calls of `fit` on a process set's ranks one training run.

It stands before and behind the user's callbacks. These find equal replicas and the job's metrics,
and what they decide on any rank holds for all.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from roundel.errors import MismatchError
from roundel.keras._backend import dialect
from roundel.keras._batches import BatchAgreement
from roundel.keras._callback_kinds import Mark, Powers, common_marks, marks_of
from roundel.keras._checkpoint_parts import Loaded, check_parts, take_loaded
from roundel.keras._files import Writers
from roundel.keras._input_layers import compare_applied, take_applied
from roundel.keras._metrics import JobResults, Logs, are_equal, numbers_in, samples_seen
from roundel.keras._replica_sync import ReplicaSync
from roundel.keras._replicas import Replica
from roundel.keras._start import Start
from roundel.keras._version import keras
from roundel.keras.callbacks import LearningRateScheduleCallback, MetricAverageCallback
from roundel.keras.elastic import UpdateBatchStateCallback


class Hooks(keras.callbacks.Callback):  # type: ignore[misc]
    """Has only the hooks that it is given, since Keras spares itself work for the others."""

    def __init__(self, **hooks: Callable[..., None]) -> None:
        super().__init__()
        for name, hook in hooks.items():
            setattr(self, name, hook)
        self._supports_tf_logs = True  # Spares Keras 2 a conversion of each batch's logs.


class Request(NamedTuple):
    """What a broadcast callback asks for."""

    root_rank: int
    is_first: bool


class _Entry(NamedTuple):
    initial_epoch: int
    request: Request | None
    powers: Powers
    marks: list[Mark | None]
    loaded: Loaded | None


class Run:
    def __init__(
        self,
        replica: Replica,
        callbacks: Sequence[Any],
        initial_epoch: int,
        request: Request | None,
        undo: contextlib.ExitStack,
    ) -> None:
        """Every member makes one. `undo` is closed when `fit` ends, however it does."""
        self._model, self._undo = replica.model, undo
        self._sync = sync = ReplicaSync(replica, callbacks)
        in_parts = self._model.built and bool(replica.own_weights())
        self._writers = Writers(sync.points, callbacks, in_parts)
        self._callbacks = own = self._writers.arrange(undo)
        loaded = take_loaded(replica)
        entry = _Entry(initial_epoch, request, Powers.of(own), marks_of(own), loaded)
        entries: dict[int, _Entry] = sync.points.gather(entry)
        check_parts({member: each.loaded for member, each in entries.items()})

        requests = [each.request for each in entries.values() if each.request]
        if len(roots := {each.root_rank for each in requests}) > 1:
            raise MismatchError(f"the broadcast callbacks name different roots: {sorted(roots)}")
        sync.root = roots.pop() if roots else sync.root
        self.initial_epoch = entries[sync.root].initial_epoch
        self.start: Start | None = Start(sync, any(each.is_first for each in requests))
        self._powers = Powers.of_any(each.powers for each in entries.values())
        self._common_marks = common_marks([each.marks for each in entries.values()])
        custom = entry.powers.acts_before_batches or entry.powers.acts_after_batches
        self._agreement: BatchAgreement | None = BatchAgreement(replica, custom)

        self._opening = Hooks()
        self._steps: int | None = None
        self._at_once = 1
        self._executions = 0
        self._is_stepping = self._has_validated = False
        self._samples = self._validation_samples = 1.0
        self._training = self._validation = JobResults({}, {})
        self._averaged: Logs = {}
        self._positions = [each for each in own if isinstance(each, UpdateBatchStateCallback)]
        self._given = next((each for each in own if type(each) is MetricAverageCallback), None)

    def callbacks(self) -> list[Any]:
        opening: dict[str, Callable[..., None]] = {
            "on_train_begin": self._open_training,
            "on_epoch_begin": self._open_epoch,
            "on_train_batch_begin": self._count_execution,
            "on_test_begin": self._end_steps,
            "on_test_end": self._end_validation,
            "on_epoch_end": self._share_logs,
            "on_train_end": self._end_epochs,
        }
        closing: dict[str, Callable[..., None]] = {
            "on_train_begin": self._agree_on_start,
            "on_epoch_begin": self._agree_on_epoch,
            "on_epoch_end": self._close_epoch,
            "on_train_end": self._close_training,
        }
        powers = self._powers
        if powers.schedules_batches or powers.acts_before_batches:
            closing["on_train_batch_begin"] = self._agree_before_batch
        if powers.acts_after_batches:
            opening["on_train_batch_end"] = self._share_batch_logs
            closing["on_train_batch_end"] = self._agree_after_batch
        self._opening = Hooks(**opening)
        arranged = [self._opening]
        for callback, mark in zip(self._callbacks, marks_of(self._callbacks), strict=True):
            if type(callback) is not MetricAverageCallback:
                arranged.append(callback)
            if mark in self._common_marks:
                arranged.append(Hooks(on_epoch_end=self._share_added_logs))
        return [*arranged, Hooks(**closing)]

    @property
    def _is_pending(self) -> bool:
        return self.start is not None and self.start.is_pending

    def _open_training(self, logs: Any = None) -> None:
        compare_applied(self._sync.points.gather(take_applied(self._model)))
        self._steps = self._opening.params.get("steps")
        self._at_once = int(getattr(self._model, "steps_per_execution", None) or 1)
        lengths = self._sync.points.gather((self._steps, self._at_once))
        steps, at_once = zip(*lengths.values(), strict=True)
        if len(set(at_once)) > 1 or (self._at_once > 1 and None in steps):
            self._agreement = None  # No rank can tell whether the others' executions end with its.
        for callback in self._callbacks:
            if isinstance(callback, LearningRateScheduleCallback):
                longest = max(filter(None, steps), default=None)
                self._undo.enter_context(callback._within(longest, self._agreement))
        if self.start:
            self.start.send_what_exists()

    def _agree_on_start(self, logs: Any = None) -> None:
        if not self._powers.loads_at_start:
            return
        own = dialect.resume_point(self._model, self._steps)
        points = self._sync.points.gather(own)
        latest = max(points.values())
        if self._writers.in_parts and len(set(points.values())) > 1:
            raise MismatchError(
                "the ranks hold shards or local variables, and their backups are from different "
                f"epochs and batches: {points}; remove the backups, and load a checkpoint instead"
            )
        if latest != own:
            self._undo.enter_context(dialect.resuming_at(self._model, latest))
        if self.start:
            if points[self.start.leader] != latest:
                self.start.leader = max(points, key=points.__getitem__)
            self.start.send_what_exists()

    def _watch(self) -> None:
        self._sync.watch(self._powers.writes_between_epochs and not self._is_pending)

    def _open_epoch(self, epoch: int, logs: Any = None) -> None:
        if not self._averaged:  # Otherwise the last epoch's end has left the watch running.
            self._watch()
        self._is_stepping, self._has_validated, self._executions = True, False, 0

    def _agree_on_epoch(self, epoch: int, logs: Any = None) -> None:
        self._sync.spread_changes()
        if self._agreement:
            self._agreement.begin_epoch()

    def _count_execution(self, batch: int, logs: Any = None) -> None:
        self._executions += 1

    def _takes_step(self, batch: int) -> bool:
        return not any(each.passes_over(batch) for each in self._positions)

    def _agree_before_batch(self, batch: int, logs: Any = None) -> None:
        if self._agreement and self._takes_step(batch):
            self._agreement.agree("roundel.keras.before_batch")

    def _can_agree_after(self, batch: int) -> bool:
        """After an execution that was cut short, the others may still wait for its gradients."""
        steps = self._steps or 0
        return self._takes_step(batch) and not (steps % self._at_once and batch + 1 >= steps)

    def _share_batch_logs(self, batch: int, logs: Logs) -> None:
        if self._agreement and self._can_agree_after(batch):
            self._agreement.pool(logs)

    def _agree_after_batch(self, batch: int, logs: Any = None) -> None:
        if self._agreement and self._can_agree_after(batch):
            self._agreement.agree("roundel.keras.after_batch")

    def _end_steps(self, logs: Any = None) -> None:
        if self._is_stepping:
            self._is_stepping = False
            given = self._given.samples if self._given else 1
            guess = given if given != 1 else self._executions
            self._samples = samples_seen(self._model) or guess or 1
            self._training = self._sync.end_steps(self._executions, self._samples)
            self._watch()

    def _end_validation(self, logs: Logs) -> None:
        self._has_validated = True
        given = self._given.validation_samples if self._given else 1
        self._validation_samples = samples_seen(self._model) or given
        self._validation = self._sync.end_validation(has_validated=True)
        self._validation.put_into(logs)

    def _share_logs(self, epoch: int, logs: Logs) -> None:
        self._end_steps()
        if not self._has_validated:
            self._validation = self._sync.end_validation(has_validated=False)
        self._training.put_into(logs)
        self._validation.put_into(logs, "val_")
        logs.update(self._sync.average(logs, self._samples, self._validation_samples))
        self._averaged = numbers_in(logs)

    def _share_added_logs(self, epoch: int, logs: Logs) -> None:
        """What callbacks have added is averaged among the ranks that have it."""
        added = {
            key: value
            for key, value in numbers_in(logs).items()
            if key not in self._averaged or not are_equal(value, self._averaged[key])
        }
        means = self._sync.average(added, self._samples, self._validation_samples)
        logs.update({key: mean for key, mean in means.items() if key in added})
        self._averaged = numbers_in(logs)

    def _close_epoch(self, epoch: int, logs: Logs) -> None:
        self._share_added_logs(epoch, logs)
        self._sync.spread_changes()

    def _end_epochs(self, logs: Any = None) -> None:
        self._sync.end_epochs()
        self._sync.choose_best_weights()
        self._sync.watch(self._powers.writes_at_end and not self._is_pending)

    def _close_training(self, logs: Any = None) -> None:
        self._sync.spread_changes()
        self._writers.share_records()
