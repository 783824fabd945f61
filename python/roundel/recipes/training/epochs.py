"""Runs the epochs: resumes, validates, logs, stores checkpoints and stops."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roundel.errors import UsageError
from roundel.recipes.ranks import on_root, say, warn
from roundel.recipes.scores import Scores, report_unreadable
from roundel.recipes.training.checkpoints import (
    Arrays,
    Checkpoint,
    Position,
    RunFolder,
    read_arrays,
    write_arrays,
)
from roundel.recipes.training.events import EventLog
from roundel.recipes.training.options import TrainOptions
from roundel.recipes.training.schedule import EARLY_STOPPING_PATIENCE, has_stalled
from roundel.recipes.training.trainer import Trainer, share_from_root, values_of

#: Lists of variables, by the part of the model that they belong to.
State = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Outcome:
    position: Position
    #: The epoch whose weights the model has at the end, and their scores.
    epoch: int
    scores: Scores


def assign(variables: Sequence[Any], values: Sequence[Any], origin: Path) -> None:
    if [tuple(each.shape) for each in variables] != [each.shape for each in values]:
        raise UsageError(f"the weights in {origin} are those of another architecture")
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def resume(folder: RunFolder, state: State) -> Position:
    """Gives all ranks the unfinished run's state if there is one, and otherwise rank 0's."""

    def read() -> Position:
        if not folder.state.exists():
            for other in folder.other_unfinished_runs():
                warn(f"{other} is a run with other settings or data; this one starts afresh")
            return Position()
        checkpoint = Checkpoint.read(folder.state)
        for part, variables in state.items():
            assign(variables, checkpoint.arrays.get(part, []), folder.state)
        position = checkpoint.position
        steps = f" and {position.step} steps" if position.step else ""
        say(f"Resuming after epoch {position.epoch}{steps}, from {folder.state}")
        return position

    position = on_root(read)
    share_from_root([variable for variables in state.values() for variable in variables])
    return position


def run_epochs(
    trainer: Trainer,
    validate: Callable[[], Scores],
    state: State,
    folder: RunFolder,
    class_names: list[str],
    options: TrainOptions,
    reported: Sequence[str] = (),
) -> Outcome:
    """`reported` are the unreadable images that were found before training."""
    with_optimizer = {**state, "optimizer": trainer.model.optimizer.variables}
    position = resume(folder, with_optimizer)
    position.unreadable = sorted({*position.unreadable, *reported})
    log = on_root(lambda: EventLog.begin(folder.logs, position.history))

    def store() -> None:
        Checkpoint(position, class_names, _arrays_of(with_optimizer)).write(folder.state)

    def end_epoch() -> None:
        # In this order, the best epoch of whichever checkpoint is on disk has its file.
        is_kept = options.keeps_best and position.best_epoch == position.epoch
        if is_kept:
            write_arrays(folder.best(position.epoch), {}, _arrays_of(state))
        store()
        if is_kept:
            folder.keep_only_best(position.epoch)
        log.add(position.history[-1])

    scores = None
    while position.epoch < options.epochs:
        if options.early_stopping and has_stalled(position.validation_losses):
            say(f"Stopping early: val_loss has not fallen for {EARLY_STOPPING_PATIENCE} epochs")
            break
        known, stored_at = set(position.unreadable), position.seconds
        for _ in trainer.steps(position):
            if position.seconds - stored_at >= 60 * options.checkpoint_minutes:
                on_root(store)
                stored_at = position.seconds
        started = time.monotonic()
        scores = validate()
        position.unreadable = sorted({*position.unreadable, *scores.failures.values()})
        report_unreadable([each for each in position.unreadable if each not in known])
        loss, right, samples, seconds = position.totals
        record = {
            "epoch": position.epoch + 1,
            "loss": loss / max(samples, 1),
            "accuracy": right / max(samples, 1),
            "val_loss": float(scores.loss),
            "val_accuracy": scores.accuracy,
            "learning_rate": float(trainer.model.optimizer.learning_rate),
            "samples": round(samples),
            "seconds": seconds + time.monotonic() - started,
        }
        position.history.append(record)
        position.start_epoch()
        on_root(end_epoch)
        shown = ("loss", "accuracy", "val_loss", "val_accuracy")
        figures = " - ".join(f"{key}: {record[key]:.4f}" for key in shown)
        say(f"Epoch {position.epoch}/{options.epochs} - {record['seconds']:.1f}s - {figures}")
    if options.keeps_best and position.best_epoch != position.epoch:
        _restore_best(folder, state, position.best_epoch)
        return Outcome(position, position.best_epoch, validate())
    return Outcome(position, position.epoch, scores or validate())


def _restore_best(folder: RunFolder, state: State, epoch: int) -> None:
    def read() -> None:
        _, arrays = read_arrays(folder.best(epoch))
        for part, variables in state.items():
            assign(variables, arrays[part], folder.best(epoch))

    on_root(read)
    share_from_root([variable for variables in state.values() for variable in variables])
    say(f"Taking the weights of epoch {epoch}, which has the best validation accuracy")


def _arrays_of(state: State) -> Arrays:
    return {part: values_of(variables) for part, variables in state.items()}
