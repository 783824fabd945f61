"""Elastic training for Keras. See docs/elastic.md."""

import contextlib
import itertools
import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from roundel.basics import size
from roundel.elastic import ObjectState, State, run
from roundel.errors import UsageError
from roundel.keras import _compat
from roundel.keras._elastic_state import KerasState, TensorFlowKerasState
from roundel.keras._fixed_order import has_fixed_order
from roundel.keras._resumable_data import ResumableData, Span, take_over
from roundel.keras._version import BACKEND, IS_KERAS_3, keras

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "State",
    "TensorFlowKerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

_Logs = dict[str, Any] | None


class _Position(NamedTuple):
    """How far an epoch has come. Stored as a plain tuple."""

    batches: int = 0
    ranks: int = 1
    logs: _Logs = None
    #: Which samples those were, where `ResumableData` has dealt them.
    spans: tuple[tuple[Any, ...], ...] = ()


def _draws_for(batches: int) -> int:
    """How many items a train function takes from its iterator, to train on so many batches."""
    if BACKEND == "torch":
        return 0  # `fit` takes them.
    _compat.ELASTIC.require()
    return 1 if _compat.STACKS_BATCHES else batches


class _StateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, state: Any, counter: str | None = None, is_needed: bool = True) -> None:
        super().__init__()
        if counter and is_needed and not hasattr(state, counter):
            raise UsageError(f"{type(self).__name__} needs a state that was made with {counter}=0")
        self.state = state
        self._counter = counter

    @property
    def _counters(self) -> dict[str, Any]:
        """The callbacks that keep the state's counters in the current `fit`."""
        found: dict[str, Any] = vars(self.state).setdefault("_roundel_counters", {})
        return found

    @property
    def _notes(self) -> dict[str, Any]:
        notes: dict[str, Any] = vars(self.state).setdefault("_roundel_notes", {})
        return notes

    def on_train_begin(self, logs: _Logs = None) -> None:
        if self._counter:
            self._counters[self._counter] = self

    def on_train_end(self, logs: _Logs = None) -> None:
        self._counters.clear()


class CommitStateCallback(_StateCallback):
    """Commits after every `batches_per_commit` batches, and after each epoch.

    It first brings the counters up to date, so the callbacks may be in any order.
    """

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        if not isinstance(batches_per_commit, int | np.integer) or batches_per_commit < 1:
            raise UsageError(
                f"batches_per_commit must be a positive integer, not {batches_per_commit!r}"
            )
        self.batches_per_commit = batches_per_commit
        self.batches_remaining = batches_per_commit

    def on_train_begin(self, logs: _Logs = None) -> None:
        self.batches_remaining = self.batches_per_commit

    def on_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if position := self._counters.get("batch"):
            position.on_batch_end(batch, logs)
            if not position.can_resume_epoch:
                return
            # An epoch that went on from its very end would have no step, and so no metrics.
            if position.is_passing_over or batch + 1 >= (position.steps or math.inf):
                return
        self.batches_remaining -= 1
        if self.batches_remaining <= 0:
            # A commit keeps no gradients, so it waits for the update that uses them.
            if (
                isinstance(self.state, TensorFlowKerasState)
                and self.state._roundel_has_summed_gradients()
            ):
                return
            self.batches_remaining = self.batches_per_commit
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        for counter in self._counters.values():
            counter.on_epoch_end(epoch, logs)
        self.state._roundel_is_ending_epoch = True
        try:
            self.state.commit()
        finally:
            self.state._roundel_is_ending_epoch = False


class UpdateBatchStateCallback(_StateCallback):
    """Keeps the index of the last finished batch in `state.batch`, and 0 between epochs.

    An epoch that was interrupted goes on with the samples that it has not trained on.
    """

    _is_in_state = True

    def __init__(self, state: Any) -> None:
        super().__init__(state, "batch", self._is_in_state)
        self.steps: int | None = None
        #: Whether the last step has only taken its data.
        self.is_passing_over = False
        self._replaced: tuple[Any, Any] | None = None
        self._data: ResumableData | None = None
        self.can_resume_epoch = True
        self._passed = 0
        self._epochs = 0

    @contextlib.contextmanager
    def _dealing(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        """Takes the arguments of `fit`, whose own shuffle could not be resumed."""
        data, is_one_pass = arguments["x"], arguments["steps_per_epoch"] is None
        self._data = take_over(model, arguments)
        are_arrays = self._data is not None and not isinstance(data, keras.utils.Sequence)
        self.can_resume_epoch = are_arrays or not is_one_pass or has_fixed_order(data)
        self._deal()
        try:
            yield
        finally:
            self._data, self.can_resume_epoch = None, True
            self._stop_passing_over()

    @property
    def _position(self) -> _Position | None:
        position = _Position(*self._notes.get("position", ()))
        if self._is_in_state:  # The script may have set it.
            return position if position.batches == self.state.batch + 1 else None
        return position if position.batches else None

    def _deal(self) -> None:
        """Comes before `on_epoch_begin`, by which time Keras 2 is already reading ahead."""
        if self._data:
            spans = self._position.spans if self._position else ()
            self._data.begin_epoch(self._notes.get("epochs", 0), [Span(*each) for each in spans])

    def passes_over(self, batch: int) -> bool:
        return batch < self._passed

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        self.steps = params.get("steps")

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self.is_passing_over = False
        self._passed, self._epochs = 0, self._notes.get("epochs", 0)
        position = self._position
        steps_through_function = getattr(self.model, "train_function", None) is not None and (
            IS_KERAS_3 or hasattr(self.model, "_steps_per_execution")
        )
        if position and position.spans and self._data:
            self._pass_over(self._data.batches_to_pass_over, position.logs)
        elif position and steps_through_function:
            # Rounded down, so that another number of ranks leaves out no sample.
            done = position.batches * position.ranks // size()
            self._pass_over(min(done, self.steps - 1) if self.steps else done, position.logs)
        elif self.steps and self._is_in_state:
            self.params["steps"] = self.steps - self.state.batch  # For a loop that goes by that.

    def on_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if self.is_passing_over:
            return
        self._count(batch)
        scalars = {k: float(v) for k, v in (logs or {}).items() if isinstance(v, numbers.Real)}
        spans = tuple(map(tuple, self._data.spans_after(batch))) if self._data else ()
        self._notes["position"] = tuple(_Position(batch + 1, size(), scalars, spans))

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self._stop_passing_over()
        self._count(0)
        self._notes.pop("position", None)
        self._notes["epochs"] = self._epochs + 1
        self._deal()

    def _count(self, batch: int) -> None:
        if self._is_in_state:
            self.state.batch = batch

    def _pass_over(self, batches: int, logs: _Logs) -> None:
        model = self.model
        at_once = int(getattr(model, "steps_per_execution", None) or 1)
        self._passed = batches // at_once * at_once
        calls = itertools.count(1)
        train_function = model.train_function
        self._replaced = model, train_function

        def take_data(*arguments: Any) -> Any:
            self.is_passing_over = next(calls) * at_once <= batches
            if not self.is_passing_over:
                self._stop_passing_over()
                return train_function(*arguments)
            for _ in range(_draws_for(at_once)):
                next(arguments[-1])
            return (dict(logs or {}), arguments[0]) if BACKEND == "jax" else dict(logs or {})

        model.train_function = take_data

    def _stop_passing_over(self) -> None:
        # On JAX, reading `self.model` would hand it the arrays that this step is about to use up.
        if self._replaced:
            model, train_function = self._replaced
            model.train_function = train_function
            self._replaced = None


class _PositionKeeper(UpdateBatchStateCallback):
    """For a script that commits within epochs, and has no counter of batches."""

    _is_in_state = False


def _missing_callbacks(callbacks: list[Any]) -> list[Any]:
    counted = [each.state for each in callbacks if isinstance(each, UpdateEpochStateCallback)]
    return [_PositionKeeper(state) for state in counted[:1] if not hasattr(state, "batch")]


class UpdateEpochStateCallback(_StateCallback):
    """Counts finished epochs in `state.epoch`, on from its value when `fit` began.

    Give `fit` either `epochs=total - state.epoch` or `initial_epoch=state.epoch`.
    """

    def __init__(self, state: Any) -> None:
        super().__init__(state, "epoch")
        self.initial_epoch = state.epoch
        self._is_first = True

    def on_train_begin(self, logs: _Logs = None) -> None:
        super().on_train_begin(logs)
        self.initial_epoch = self.state.epoch
        self._is_first = True

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        if self._is_first and epoch == 0:
            self._check_epochs((self.params or {}).get("epochs"))
        if self._is_first and epoch == self.initial_epoch:
            self.initial_epoch = 0  # Keras counts from there already.
        self._is_first = False

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.state.epoch = self.initial_epoch + epoch + 1

    def on_train_end(self, logs: _Logs = None) -> None:
        super().on_train_end(logs)
        self._notes.pop("total epochs", None)

    def _check_epochs(self, epochs: int | None) -> None:
        """For a `fit` that counts from 0. Only one that was interrupted leaves its total behind."""
        done = self.state.epoch
        if done == 0:
            self._notes["total epochs"] = epochs
        elif epochs and done < epochs == self._notes.get("total epochs"):
            raise UsageError(
                f"{done} of the {epochs} epochs were done before the restart, and fit would train "
                f"{epochs} more; give it initial_epoch=state.epoch"
            )
