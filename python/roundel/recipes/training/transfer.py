"""The transfer-learning recipe: a pretrained backbone, a new head, and the user's data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import roundel
from roundel.recipes import _compat
from roundel.recipes.data.feeds import ArrayFeed, Outputs, run_over
from roundel.recipes.data.samples import Samples
from roundel.recipes.framework import forward_of
from roundel.recipes.models.network import Network
from roundel.recipes.ranks import on_root, say
from roundel.recipes.scores import Scores, report_unreadable, require_readable, score, softmax
from roundel.recipes.training.checkpoints import Position, RunFolder, read_arrays, write_arrays
from roundel.recipes.training.epochs import Outcome, run_epochs
from roundel.recipes.training.head import Head
from roundel.recipes.training.options import TrainOptions
from roundel.recipes.training.schedule import Scaling, Schedule
from roundel.recipes.training.starting_point import start_from
from roundel.recipes.training.trainer import Lesson, Trainer, share_from_root

# Before all layers are trained, the head alone is fitted to some of the samples. The gradients of
# an untrained head would undo pretraining, and the backbone's rate is too low to train one.
_PROBE_SAMPLES = 1024
_PROBE_SAMPLES_A_CLASS = 64
_PROBE_BATCH = 32
_PROBE_EPOCHS = 5
_PROBE_RATE = 2e-3
_FORWARD_BATCH = 32
_HEAD_BATCH = 1024


@dataclasses.dataclass(frozen=True)
class Task:
    train: Samples
    validation: Samples
    class_names: list[str]
    is_fine_tuning: bool
    dropout: float


class Transfer:
    def __init__(
        self, network: Network, task: Task, options: TrainOptions, folder: RunFolder
    ) -> None:
        self._network = network
        self._task = task
        self._options = options
        self._folder = folder
        self._forward = forward_of(network.features)
        self._forward_batch = min(options.batch_size, _FORWARD_BATCH)
        width = network.features.output.shape[-1]
        self._head = Head(width, len(task.class_names), task.dropout)

    def run(self, scaling: Scaling) -> Outcome:
        """Leaves the trained weights in the network."""
        network, task, options, head = self._network, self._task, self._options, self._head
        initial = None
        if path := options.init_checkpoints:
            initial = on_root(lambda: start_from(path, network, task.class_names))
        share_from_root(network.features.weights)
        own = sum(np.prod(each.shape) for each in head.model.trainable_weights)
        fate = "trained" if task.is_fine_tuning else "frozen"
        say(f"Parameters: {network.features.count_params():,} {fate}, and {own:,} in the new head")

        is_cached = not task.is_fine_tuning and not options.add_aug
        subset = task.train if is_cached else self._some_of_each_class()
        features = self._features(subset, None if task.is_fine_tuning else task.validation)
        failures = [line for each in features for line in each.failures.values()]
        report_unreadable(failures)
        readable = features[0].readable()
        rows = features[0].rows[readable]
        on_features = Lesson(head.model, ArrayFeed(rows), subset.labels[readable])
        head.calibrate(rows)
        if initial is not None:
            head.affine = initial

        feed = network.feed(task.train.inputs, options.add_aug, options.seed)
        if task.is_fine_tuning:
            if initial is None and not on_root(self._folder.state.exists):
                self._probe(on_features)
            _hold_statistics(network.features)
            model = head.on(network.features.input, network.features.output)
            lesson, validate = Lesson(model, feed, task.train.labels), self._validate_afresh
        else:
            augmented = Lesson(head.model, feed, task.train.labels, self._forward)
            lesson, validate = on_features if is_cached else augmented, self._validator(features[1])

        schedule = options.schedule(scaling.rate, roundel.size(), task.is_fine_tuning)
        trainer = Trainer(lesson, scaling.batch, schedule, options.seed)
        state = {"head": head.weights}
        if task.is_fine_tuning or options.init_checkpoints:
            state["backbone"] = network.features.weights
        outcome = run_epochs(
            trainer, validate, state, self._folder, task.class_names, options, failures
        )
        network.affine = head.affine
        return outcome

    def _some_of_each_class(self) -> Samples:
        train = self._task.train
        most = max(_PROBE_SAMPLES_A_CLASS, _PROBE_SAMPLES // len(self._task.class_names))
        order = np.random.default_rng(self._options.seed).permutation(len(train))
        order = order[np.argsort(train.labels[order], kind="stable")]
        labels = train.labels[order]
        return train.take(order[np.arange(len(order)) - np.searchsorted(labels, labels) < most])

    def _features(self, train: Samples, validation: Samples | None) -> list[Outputs]:
        """Computed once, and kept on disk for a run that resumes."""
        path = self._folder.features

        def read() -> list[Outputs] | None:
            # Until a checkpoint holds the backbone, --init-checkpoints may lead to other weights.
            may_differ = self._options.init_checkpoints and not self._folder.state.exists()
            if may_differ or not path.exists():
                return None
            facts, arrays = read_arrays(path)
            return list(map(Outputs, arrays["features"], map(dict, facts["failures"])))

        if (stored := on_root(read)) is not None:
            return stored
        features = []
        for purpose, samples in (("training", train), ("validation", validation)):
            if samples is not None:
                say(f"Computing the features of {len(samples)} {purpose} samples")
                features.append(self._embed(samples))
                require_readable(features[-1].failures, len(samples), purpose)
        facts = {"failures": [list(each.failures.items()) for each in features]}
        on_root(lambda: write_arrays(path, facts, {"features": [each.rows for each in features]}))
        return features

    def _embed(self, samples: Samples) -> Outputs:
        feed = self._network.feed(samples.inputs)
        return run_over(feed, lambda x, _: self._forward(x), self._forward_batch, "Features")

    def _probe(self, lesson: Lesson) -> None:
        say(f"Fitting the head to {len(lesson.feed)} samples before all layers are trained")
        schedule = Schedule(_PROBE_RATE, _PROBE_EPOCHS, warmup_epochs=0, start=1, falls=True)
        trainer = Trainer(lesson, _PROBE_BATCH, schedule, self._options.seed)
        position = Position()
        for _ in range(_PROBE_EPOCHS):
            for _ in trainer.steps(position):
                pass
            position.history.append({"val_loss": 0.0})
            position.start_epoch()

    def _validate_afresh(self) -> Scores:
        features = self._embed(self._task.validation)
        require_readable(features.failures, len(features.rows), "validation")
        return self._validator(features)()

    def _validator(self, features: Outputs) -> Callable[[], Scores]:
        readable = features.readable()
        feed, labels = ArrayFeed(features.rows[readable]), self._task.validation.labels[readable]

        def validate() -> Scores:
            kernel, bias = self._head.affine
            scores = score(feed, labels, lambda x: softmax(x @ kernel + bias), _HEAD_BATCH)
            return dataclasses.replace(scores, failures=features.failures)

        return validate


def _hold_statistics(model: Any) -> None:
    """Batch normalisation keeps its pretrained statistics, and trains only its scale and shift.

    Statistics of small batches would be noisy, count the padding, and differ between the ranks.
    """
    _compat.MODELS.require()
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            learnt = layer.trainable_weights
            layer.trainable = False
            for each in learnt:
                each.trainable = True
