"""Callbacks for `Model.fit` on several ranks."""

import contextlib
import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import roundel
from roundel.basics import global_process_set, rank, size
from roundel.errors import UsageError
from roundel.keras._backend import backend, dialect
from roundel.keras._batches import BatchAgreement, scale_velocities
from roundel.keras._metrics import weighed, weighted_means
from roundel.keras._preprocessing import broadcast_learnt
from roundel.keras._reduction import optimizers_of
from roundel.keras._replicas import (
    broadcast_variables,
    build_optimizer,
    shared_variables,
    weights_of,
)
from roundel.keras._version import keras
from roundel.sharded_tables import refuse_to_broadcast_shards

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

_Logs = dict[str, Any] | None


class _Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives type checkers a base class that they know."""


def _note_unused(device: str) -> None:
    if device:
        warnings.warn("device has no effect: collectives run on the CPU", stacklevel=3)


class BroadcastGlobalVariablesCallback(_Callback):
    """Gives all ranks the weights and optimizer state of `root_rank` before a model's first step.

    `fit` does the same without it, from rank 0. Random generators keep their own state, so that
    ranks draw different dropout masks.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        _note_unused(device)
        self.root_rank = root_rank
        self._local: list[Any] = []
        self._served: weakref.WeakSet[keras.Model] = weakref.WeakSet()
        self._in_first_batch = True
        for variable in local_variables or ():
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leaves a variable, and the optimizer's state for it, out of the broadcast."""
        if not dialect.is_variable(var):
            raise UsageError(f"expected a Keras variable, not a {type(var).__name__}")
        self._local.append(var)

    def _check_root(self) -> None:
        if not 0 <= self.root_rank < size():
            raise UsageError(f"root_rank {self.root_rank} is not one of the {size()} ranks")

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._check_root()
        model = self.model
        if size() > 1 and model not in self._served:
            broadcast_learnt(model, self.root_rank, global_process_set)
            backend.before_first_step(
                model, lambda: build_optimizer(model), self._variables, self._broadcast
            )
        self._in_first_batch = True

    def on_batch_end(self, batch: int, logs: _Logs = None) -> None:
        # A custom loop that calls its callbacks never runs the step that `on_train_begin` hooks.
        if self._in_first_batch and size() > 1 and self.model not in self._served:
            self._broadcast()
        self._in_first_batch = False

    def _variables(self) -> list[Any]:
        return shared_variables(optimizers_of(self.model), weights_of(self.model), self._local)

    def _broadcast(self) -> None:
        variables = self._variables()
        refuse_to_broadcast_shards(variables)
        broadcast_variables(variables, self.root_rank)
        self._served.add(self.model)


class MetricAverageCallback(_Callback):
    """At the end of an epoch, replaces each metric by its mean over the ranks that logged it.

    `fit` does that without it. Where Keras counts no samples, as in a custom loop, ranks weigh
    equally unless each gives its `samples`, and its `validation_samples` for the `val_` metrics.
    """

    def __init__(
        self, device: str = "", *, samples: float = 1, validation_samples: float = 1
    ) -> None:
        super().__init__()
        _note_unused(device)
        for name, count in (("samples", samples), ("validation_samples", validation_samples)):
            if not isinstance(count, numbers.Real) or not 0 <= float(count) < math.inf:
                raise UsageError(f"{name} must be a count, not {count!r}")
        self.samples = samples
        self.validation_samples = validation_samples

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        logs = {} if logs is None else logs
        own = weighed(logs, self.samples, self.validation_samples)
        means = weighted_means(roundel.allgather_object(own))
        logs.update({key: mean for key, mean in means.items() if key in own})


class LearningRateScheduleCallback(_Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)` from `start_epoch` until before
    `end_epoch`. A number m as multiplier stands for `m ** (epoch - start_epoch)`.

    With `staircase` the rate changes once an epoch; without, at each batch, with fractional epochs.
    `momentum_correction` rescales the velocity of SGD and RMSprop, which has the old rate in it.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise UsageError("initial_lr is required")
        self.initial_lr = initial_lr
        self.multiplier: Callable[[float], float] = (
            multiplier if callable(multiplier) else lambda e: multiplier ** (e - start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._epoch = 0
        self._steps_of_job: int | None = None
        self._agreement: BatchAgreement | None = None

    @contextlib.contextmanager
    def _within(self, steps: int | None, agreement: BatchAgreement | None) -> Iterator[None]:
        """In a `fit` on several ranks, an epoch lasts as long as that of any rank."""
        self._steps_of_job, self._agreement = steps, agreement
        try:
            yield
        finally:
            self._steps_of_job = self._agreement = None

    @property
    def _steps(self) -> int:
        steps = self.steps_per_epoch or self._steps_of_job or self.params.get("steps")
        if not steps and self.params.get("samples") and self.params.get("batch_size"):
            steps = self.params["samples"] // self.params["batch_size"]
        if not steps:
            raise UsageError(
                f"{type(self).__name__} cannot tell how long an epoch is: pass steps_per_epoch"
            )
        return int(steps)

    @property
    def _learning_rate(self) -> float:
        return float(dialect.read(self.model.optimizer.learning_rate))

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or ended or (self.staircase and batch != 0):
            return
        epoch = self._epoch if self.staircase else self._epoch + batch / self._steps
        old, new = self._learning_rate, self.initial_lr * self.multiplier(epoch)
        dialect.set_learning_rate(self.model.optimizer, new)
        factor = new / old if self.momentum_correction and old != 0 else 1
        if self._agreement:
            self._agreement.note_new_rate(factor)
        elif factor != 1:
            scale_velocities(self.model.optimizer, factor)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._learning_rate


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate linearly from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            progress = min((epoch + 1 / self._steps) / warmup_epochs, 1.0)
            return (1 + progress * (size() - 1)) / size()

        super().__init__(
            initial_lr,
            multiplier,
            end_epoch=warmup_epochs,
            staircase=False,
            momentum_correction=momentum_correction,
            steps_per_epoch=steps_per_epoch,
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            rate = self._learning_rate
            print(f"\nEpoch {epoch + 1}: finished gradual learning rate warmup to {rate:g}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """A `ModelCheckpoint` that keeps only the best model. Set its `filepath` before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(
            "unset.weights.h5" if save_weights_only else "unset.keras",  # Keras checks the suffix.
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath: str | None = None

    def on_train_begin(self, logs: _Logs = None) -> None:
        if self.filepath is None:
            raise UsageError("set the filepath of BestModelCheckpoint before training")
        super().on_train_begin(logs)
