"""Writes a trained model's folder."""

import errno
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import roundel
from roundel.recipes.files import scratch_name, write_json
from roundel.recipes.models.description import MODEL_FILE, Description, versions_in
from roundel.recipes.ranks import say
from roundel.recipes.training.checkpoints import RunFolder
from roundel.recipes.training.epochs import Outcome
from roundel.recipes.training.pictures import draw_confusion, draw_curves
from roundel.recipes.training.schedule import Scaling


def metrics_of(outcome: Outcome, scaling: Scaling, description: Description) -> dict[str, Any]:
    history, scores = outcome.position.history, outcome.scores
    return {
        "val_accuracy": scores.accuracy,
        "val_loss": float(scores.loss),
        "accuracy": history[-1]["accuracy"],
        "loss": history[-1]["loss"],
        "best_val_accuracy": max(each["val_accuracy"] for each in history),
        "epochs": len(history),
        "train_samples": history[-1]["samples"],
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
    partial = scratch_name(versions / "version")
    partial.mkdir(parents=True)
    try:
        description.write(partial)
        model.save(partial / MODEL_FILE)
        write_json(partial / "metrics.json", metrics)
        draw_curves(outcome.position.history, partial / "curves.png")
        names = description.class_names
        draw_confusion(scores.labels, scores.predicted, names, partial / "confusion_matrix.png")
        shutil.copytree(run.logs, partial / "logs")
        saved = _claim_version(partial, versions, session)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    run.finish()
    say(f"Validation accuracy: {scores.accuracy:.4f} on {len(scores.labels)} samples")
    say(f"Saved model directory: {saved}")
    return metrics


def _claim_version(partial: Path, versions: Path, session: Mapping[str, Any]) -> Path:
    while True:
        target = versions / str(max(versions_in(versions), default=0) + 1)
        log = "session_log.json"
        write_json(partial / log, {**session, "log_path": target / log})
        try:
            return partial.rename(target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another run took the number.
                raise
