"""Finds out what a rank's callbacks can do, so that `fit` guards against no more than that."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from roundel.keras._version import keras
from roundel.keras.callbacks import LearningRateScheduleCallback, MetricAverageCallback

_BATCH_BEGIN = "on_batch_begin", "on_train_batch_begin"
_BATCH_END = "on_batch_end", "on_train_batch_end"
_BETWEEN_EPOCHS = "on_epoch_begin", "on_epoch_end", "on_test_begin", "on_test_end"

#: A callback's `on_epoch_end`, and how many before it have the same.
Mark = tuple[str, int]


def is_ours(callback: Any) -> bool:
    return any(each.__module__.startswith("roundel.") for each in type(callback).__mro__)


def _is_custom(hook: Any) -> bool:
    package = (getattr(hook, "__module__", None) or "").partition(".")[0]
    return package not in (keras.__name__, "roundel")


def _has_custom(callback: Any, hooks: Iterable[str]) -> bool:
    return any(_is_custom(getattr(callback, each)) for each in hooks)


def _is_keras(callback: Any, *names: str) -> bool:
    return isinstance(callback, tuple(getattr(keras.callbacks, each, ()) for each in names))


def _judges_batches(callback: Any) -> bool:
    if _is_keras(callback, "ModelCheckpoint") and callback.save_freq != "epoch":
        return bool(callback.save_best_only)
    return _is_keras(callback, "TerminateOnNaN", "CallbackList")


def marks_of(callbacks: Sequence[Any]) -> list[Mark | None]:
    """Those that may add to an epoch's logs, or ask for their means, get one."""
    seen: collections.Counter[str] = collections.Counter()
    marks: list[Mark | None] = []
    for callback in callbacks:
        hook = callback.on_epoch_end
        if _is_custom(hook) or isinstance(callback, MetricAverageCallback):
            line = getattr(getattr(hook, "__code__", None), "co_firstlineno", 0)
            place = f"{getattr(hook, '__qualname__', type(hook).__name__)}:{line}"
            marks.append((place, seen[place]))
            seen[place] += 1
        else:
            marks.append(None)
    return marks


def common_marks(everyone: Sequence[list[Mark | None]]) -> set[Mark | None]:
    """Ranks can meet after these: any collective of a callback is then on the same side for all."""
    common = set(everyone[0]).intersection(*everyone) - {None}
    orders = {tuple(each for each in marks if each in common) for marks in everyone}
    return common if len(orders) == 1 else set()


class Powers(NamedTuple):
    loads_at_start: bool
    writes_between_epochs: bool
    writes_at_end: bool
    schedules_batches: bool
    acts_before_batches: bool
    acts_after_batches: bool

    @staticmethod
    def of(callbacks: Sequence[Any]) -> "Powers":
        def any_has(hooks: Iterable[str], *names: str) -> bool:
            return any(_has_custom(each, hooks) or _is_keras(each, *names) for each in callbacks)

        loaders = "BackupAndRestore", "OrbaxCheckpoint", "CallbackList"
        return Powers(
            any_has(["on_train_begin"], *loaders)
            or any(getattr(each, "load_weights_on_restart", False) for each in callbacks),
            any_has(_BETWEEN_EPOCHS, "SwapEMAWeights", "CallbackList"),
            any_has(["on_train_end"], "EarlyStopping", "CallbackList"),
            any(isinstance(each, LearningRateScheduleCallback) for each in callbacks),
            any_has(_BATCH_BEGIN, "CallbackList"),
            any_has(_BATCH_END) or any(map(_judges_batches, callbacks)),
        )

    @staticmethod
    def of_any(everyone: Iterable["Powers"]) -> "Powers":
        return Powers(*map(any, zip(*everyone, strict=True)))
