"""Writes a trained model's folder."""

import errno
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import roundel
from roundel._native import rename_durably, sync_tree
from roundel.recipes.files import read_json, write_json, writing
from roundel.recipes.models.description import MODEL_FILE, Description, versions_in
from roundel.recipes.models.saving import save_exactly
from roundel.recipes.ranks import RecipeError, say
from roundel.recipes.starting import is_restart, launch_id
from roundel.recipes.training.checkpoints import RunFolder
from roundel.recipes.training.epochs import Outcome
from roundel.recipes.training.pictures import draw_confusion, draw_curves
from roundel.recipes.training.schedule import Scaling

_METRICS_FILE = "metrics.json"
_SESSION_FILE = "session_log.json"


def metrics_of(outcome: Outcome, scaling: Scaling, description: Description) -> dict[str, Any]:
    history, scores = outcome.position.history, outcome.scores
    saved = history[outcome.epoch - 1]
    return {
        "val_accuracy": scores.accuracy,
        "val_loss": float(scores.loss),
        "accuracy": saved["accuracy"],
        "loss": saved["loss"],
        "best_val_accuracy": max(each["val_accuracy"] for each in history),
        "epochs": len(history),
        "saved_epoch": outcome.epoch,
        "train_samples": saved["samples"],
        "val_samples": len(scores.labels),
        "unreadable_count": len(outcome.position.unreadable),
        "unreadable": outcome.position.unreadable,
        "ranks": roundel.size(),
        "effective_batch_size": scaling.batch,
        "effective_learning_rate": scaling.rate,
        "history": history,
        "classes": scores.by_class(description.class_names),
    }


def export(
    model: Any,
    description: Description,
    outcome: Outcome,
    scaling: Scaling,
    session: Mapping[str, Any],
    run: RunFolder,
    versions: Path,
) -> dict[str, Any]:
    """Adds a version that appears whole or not at all, and ends the run. Returns the metrics."""
    metrics, scores = metrics_of(outcome, scaling, description), outcome.scores
    partial = versions / f".{run.path.name}"  # The run's lock makes this name its own.
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(versions):
            partial.mkdir(parents=True)
            description.write(partial)
            save_exactly(model, partial / MODEL_FILE)
            write_json(partial / _METRICS_FILE, metrics)
            draw_curves(outcome.position.history, partial / "curves.png")
            names = description.class_names
            draw_confusion(scores.labels, scores.predicted, names, partial / "confusion_matrix.png")
            shutil.copytree(run.logs, partial / "logs")
            sync_tree(partial)  # The checkpoint goes next, and some disks report a failure late.
            saved = _claim_version(partial, versions, {**session, **_origin(run)})
    except RecipeError as error:
        raise RecipeError(f"{error}; the same command goes on from {run.state}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    run.finish()
    say(f"Validation accuracy: {scores.accuracy:.4f} on {len(scores.labels)} samples")
    say(f"Saved model directory: {saved}")
    return metrics


def saved_before_restart(run: RunFolder, versions: Path) -> dict[str, Any] | None:
    """The metrics of the model that this job had already saved when it failed, if it had."""
    if not is_restart() or launch_id() is None:
        return None
    for log in versions.glob(f"[0-9]*/{_SESSION_FILE}"):
        if _origin(run).items() <= read_json(log).items():
            run.finish()
            say(f"Saved model directory: {log.parent}")
            return read_json(log.with_name(_METRICS_FILE))
    return None


def _origin(run: RunFolder) -> dict[str, Any]:
    return {"launch_id": launch_id(), "run": run.path.name} if launch_id() else {}


def _claim_version(partial: Path, versions: Path, session: Mapping[str, Any]) -> Path:
    while True:
        target = versions / str(max(versions_in(versions), default=0) + 1)
        write_json(partial / _SESSION_FILE, {**session, "log_path": target / _SESSION_FILE})
        try:
            rename_durably(partial, target)
            return target
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another run took the number.
                raise
