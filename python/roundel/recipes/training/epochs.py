"""Runs the epochs: resumes, validates, logs, stores checkpoints and stops."""

import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roundel.errors import UsageError
from roundel.recipes.ranks import is_root, on_root, say, warn
from roundel.recipes.scores import Scores, report_unreadable
from roundel.recipes.training.checkpoints import Checkpoint, Position, RunFolder
from roundel.recipes.training.options import TrainOptions
from roundel.recipes.training.schedule import EARLY_STOPPING_PATIENCE, has_stalled
from roundel.recipes.training.trainer import Trainer, share_from_root, values_of

#: Lists of variables, by the part of the model that they belong to.
State = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Outcome:
    position: Position
    #: Of the weights as they are at the end.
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
    state = {**state, "optimizer": trainer.model.optimizer.variables}
    position = resume(folder, state)
    position.unreadable = sorted({*position.unreadable, *reported})
    log = _Log(folder.logs, position.history) if is_root() else None
    stored_at = time.monotonic()

    def store() -> None:
        nonlocal stored_at
        arrays = {part: values_of(variables) for part, variables in state.items()}
        Checkpoint(position, class_names, arrays).write(folder.state)
        stored_at = time.monotonic()

    scores = None
    while position.epoch < options.epochs:
        if options.early_stopping and has_stalled(position.validation_losses):
            say(f"Stopping early: val_loss has not fallen for {EARLY_STOPPING_PATIENCE} epochs")
            break
        known = set(position.unreadable)
        for _ in trainer.steps(position):
            if is_root() and time.monotonic() - stored_at >= 60 * options.checkpoint_minutes:
                store()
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
        on_root(store)
        if log:
            log.add(record)
        shown = ("loss", "accuracy", "val_loss", "val_accuracy")
        figures = " - ".join(f"{key}: {record[key]:.4f}" for key in shown)
        say(f"Epoch {position.epoch}/{options.epochs} - {record['seconds']:.1f}s - {figures}")
    if log:
        log.close()
    return Outcome(position, scores or validate())


class _Log:
    """TensorBoard's event files, laid out as Keras' callback does. This needs no TensorFlow."""

    def __init__(self, folder: Path, history: Sequence[Mapping[str, float]]) -> None:
        from tensorboard.summary import Writer

        shutil.rmtree(
            folder, ignore_errors=True
        )  # An interrupted run may have lost its last lines.
        self._train = Writer(str(folder / "train"))
        self._validation = Writer(str(folder / "validation"))
        for record in history:
            self.add(record)

    def add(self, record: Mapping[str, float]) -> None:
        epoch = int(record["epoch"])
        self._train.add_scalar("epoch_learning_rate", record["learning_rate"], epoch)
        for writer, prefix in ((self._train, ""), (self._validation, "val_")):
            for key in ("loss", "accuracy"):
                writer.add_scalar(f"epoch_{key}", record[prefix + key], epoch)
            writer.flush()

    def close(self) -> None:
        self._train.close()
        self._validation.close()
