"""The run itself: resume, train, validate, save and export."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import roundel
import roundel.tensorflow
from roundel.recipes.files import write_json
from roundel.recipes.ranks import SharedError, on_all
from roundel.recipes.resnet import checkpoints, export
from roundel.recipes.resnet.config import Config
from roundel.recipes.resnet.learner import Learner
from roundel.recipes.resnet.model_dir import ModelDir, checkpoint_settings
from roundel.recipes.resnet.pipeline import Batch, Pipeline
from roundel.recipes.resnet.plan import Plan
from roundel.recipes.resnet.reporting import Board, TimeHistory, log


def pin_accelerator() -> str:
    """Gives this rank the XPU or GPU of its local rank if the host has any. Returns the kind."""
    for kind in ("XPU", "GPU"):
        if devices := tf.config.list_physical_devices(kind):
            device = devices[roundel.local_rank() % len(devices)]
            tf.config.set_visible_devices(device, kind)
            tf.config.experimental.set_memory_growth(device, True)
            return kind
    return "CPU"


def _announce(message: str) -> None:
    if roundel.rank() == 0:
        log.info("%s", message, stacklevel=2)


def _listed(metrics: dict[str, float], prefix: str = "") -> str:
    shown = {name: value for name, value in metrics.items() if name != "examples"}
    return "".join(f" - {prefix}{name}: {value:.4f}" for name, value in shown.items())


class Trainer:
    """All ranks make one, and call `run`."""

    def __init__(self, config: Config, plan: Plan, folder: ModelDir) -> None:
        self._config = config
        self._plan = plan
        self._folder = folder
        self._enabled = config.section("train.callbacks")
        if config["runtime.enable_xla"] and not roundel.tensorflow.xla_supported():
            cause = "cannot be had: this TensorFlow's XLA cannot compile collectives"
            raise SharedError(str(config.error("runtime.enable_xla", cause)), 2)
        self._device = pin_accelerator()
        keras.utils.set_random_seed(config["train.seed"])
        self.learner = Learner(config)
        self._validation = Pipeline(config, plan.validation) if plan.validation else None
        self._history = TimeHistory(plan.train.batch, config["train.time_history.log_steps"])
        self._board = Board(folder.path if self._enabled["enable_tensorboard"] else None)

    def run(self) -> dict[str, Any]:
        """Returns the run's statistics."""
        config, plan, ranks = self._config, self._plan, roundel.size()
        done, epochs = self._resume(), config["train.epochs"]
        self._folder.begin()
        _announce(
            f"Training on {ranks} {self._device} rank(s) in {config['train_dataset.dtype']}: "
            f"batch {plan.train.batch} a rank and {plan.train.batch * ranks} in all, "
            f"{epochs} epoch(s) of {plan.epoch_steps} steps"
        )
        batches = Pipeline(config, plan.train).training_batches(done * plan.epoch_steps)
        trained: dict[str, float] = {}
        scored = self._validate(done) if done >= epochs else {}
        for epoch in range(done + 1, epochs + 1):
            trained = self._train_epoch(epoch, batches)
            self._save(epoch)
            is_due = epoch % config["evaluation.epochs_between_evals"] == 0 or epoch == epochs
            scored = self._validate(epoch) if is_due else {}
            _announce(f"Epoch {epoch}/{epochs}{_listed(trained)}{_listed(scored, 'val_')}")

        statistics = self._statistics(trained, scored)
        on_all(lambda: self._write_results(statistics))
        _announce(f"Run stats:\n{statistics}")
        return statistics

    def _resume(self) -> int:
        """Gives all ranks the same state, and returns the number of epochs behind it."""
        root, path = self._folder.checkpoint_to_resume() or (0, None)

        def load() -> int:
            if path is None or roundel.rank() != root:
                return 0
            checkpoint = checkpoints.read(path)
            self.learner.restore(checkpoint.arrays)
            return checkpoint.epoch

        done: int = roundel.broadcast_object(on_all(load), root)
        self.learner.broadcast(root)
        if path is not None:
            _announce(f"Resuming after epoch {done}, from {path}")
        return done

    def _train_epoch(self, epoch: int, batches: Iterator[Batch]) -> dict[str, float]:
        learner, history, steps = self.learner, self._history, self._plan.epoch_steps
        learner.reset()
        history.start()
        for step in range((epoch - 1) * steps, epoch * steps):
            rate = self._plan.schedule(step)
            learner.train(*on_all(lambda: next(batches)), step, rate)
            if history.count_step():
                self._require_finite(learner.means()["loss"], step)  # Also waits for the device.
                if self._enabled["enable_time_history"]:
                    log.info("%s", history.line())
                if self._config["train.tensorboard.track_lr"]:
                    self._board.write("train", step, {"learning_rate": rate})
        metrics = learner.means()
        history.stop()

        learner.share_statistics()
        self._require_finite(metrics["loss"], step)
        self._chart("train", epoch, metrics)
        if self._config["train.tensorboard.track_lr"]:
            self._board.write("train", epoch, {"epoch_learning_rate": rate})
        if self._config["train.tensorboard.write_model_weights"]:
            weights = {each.path: each.numpy() for each in learner.model.weights}
            self._board.write("train", epoch, weights)
        return metrics

    def _require_finite(self, value: float, step: int) -> None:
        # Synthetic data only measure speed, and its identical images can overflow any rate.
        if not math.isfinite(value) and self._plan.train.files:
            raise SharedError(
                f"training diverged by step {step + 1}, at a learning rate of "
                f"{self._plan.schedule(step):g}; lower the rate or lengthen the warm-up",
                1,
            )

    def _chart(self, run: str, epoch: int, metrics: dict[str, float]) -> None:
        curves = {f"epoch_{name}": value for name, value in metrics.items() if name != "examples"}
        self._board.write(run, epoch, curves)

    def _validate(self, epoch: int) -> dict[str, float]:
        if (validation := self._validation) is None:
            return {}
        on_all(lambda: self.learner.evaluate(validation.validation_batches()))
        metrics = self.learner.means()
        self._chart("validation", epoch, metrics)
        return metrics

    def _save(self, epoch: int) -> None:
        # The epoch's last update comes after its last loss. Equal weights make this unanimous.
        peaks = [np.abs(each.numpy()).max() for each in self.learner.model.weights]
        self._require_finite(float(np.max(peaks)), epoch * self._plan.epoch_steps - 1)

        def write(folder: Path) -> None:
            settings = checkpoint_settings(self._config)
            checkpoint = checkpoints.Checkpoint(epoch, settings, self.learner.state())
            checkpoints.write(checkpoints.path_for(folder, epoch), checkpoint)

        enabled = self._enabled
        if enabled["enable_checkpoint_and_export"] or enabled["enable_backup_and_restore"]:
            on_all(lambda: write(self._folder.path) if self._folder.path else None)

    def _statistics(self, trained: dict[str, float], scored: dict[str, float]) -> dict[str, Any]:
        found = {
            "accuracy_top_1": scored.get("accuracy"),
            "accuracy_top_5": scored.get("top_5"),
            "eval_loss": scored.get("loss"),
            "eval_examples": scored.get("examples"),
            "loss": trained.get("loss"),
            "training_accuracy_top_1": trained.get("accuracy"),
            "step_timestamp_log": self._history.timestamps,
            "train_finish_time": time.time(),
            "avg_exp_per_second": self._history.examples_per_second,
            "total_exp_per_second": self._history.examples_per_second * roundel.size(),
        }
        return {name: value for name, value in found.items() if value is not None}

    def _write_results(self, statistics: dict[str, Any]) -> None:
        folder, paths = self._folder.path, []
        if folder and self._enabled["enable_checkpoint_and_export"]:
            paths.append(folder / "model.keras")
        if roundel.rank() == 0 and self._config["export.destination"]:
            paths.append(Path(self._config["export.destination"]))
        model = export.for_inference(self._config, self.learner.state()) if paths else None
        for path in paths:
            export.write_model(model, path)
            _announce(f"Saved the model to {path}")
        # A run that found nothing left to train leaves the figures of the one that trained.
        if folder and (self._history.steps or not (folder / "metrics.json").exists()):
            numbers = {
                name: value if math.isfinite(value) else None
                for name, value in statistics.items()
                if name != "step_timestamp_log"
            }
            write_json(folder / "metrics.json", numbers)
