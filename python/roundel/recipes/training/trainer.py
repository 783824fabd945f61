"""The training loop.

A step's samples depend on the seed, the epoch and the batch size, and not on the ranks, which
only divide them. Shares are padded to one size with rows of weight zero, so every rank takes every
step, and the averaged gradient is that of the mean loss of the whole batch.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

import roundel
import roundel.keras as hvd
from roundel.recipes.data.feeds import Batch, Feed, Progress, gather_failures, loaders, prefetched
from roundel.recipes.data.samples import Indices
from roundel.recipes.framework import to_numpy
from roundel.recipes.ranks import SharedError
from roundel.recipes.scores import require_readable
from roundel.recipes.training.checkpoints import Position
from roundel.recipes.training.schedule import Schedule, deal


@dataclass(frozen=True)
class Lesson:
    """A model, and the samples that it learns from."""

    model: Any
    feed: Feed
    #: In the form that the loss takes.
    targets: NDArray[Any]
    #: Makes the model's input of what the feed loads.
    prepare: Callable[[Any], Any] = lambda inputs: inputs


class Trainer:
    def __init__(
        self,
        lesson: Lesson,
        batch: int,
        schedule: Schedule | None,
        seed: int,
        optimizer: Any = None,
        loss: Any = None,
        accuracy: Any = None,
    ) -> None:
        """By default the model gives logits, and Adam trains it. Without a schedule, the optimizer
        keeps its own rate."""
        self._lesson = lesson
        self._batch = batch
        self._schedule = schedule
        self._seed = seed
        self._steps = -(-len(lesson.feed) // batch)
        self._rows = math.ceil(math.ceil(len(lesson.feed) / self._steps) / roundel.size())
        self.model = lesson.model
        optimizer = optimizer or keras.optimizers.Adam(epsilon=1e-8)
        self.model.compile(
            hvd.DistributedOptimizer(optimizer, sparse_as_dense=True),
            loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            weighted_metrics=[accuracy or keras.metrics.SparseCategoricalAccuracy("accuracy")],
            # On TensorFlow, XLA would compile the step anew for every length of text.
            jit_compile="auto" if lesson.feed.lengths is None else keras.backend.backend() == "jax",
        )
        if not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)
        self._generators = [x for x in self.model.variables if "seed_generator_state" in x.name]

    def steps(self, position: Position) -> Iterator[None]:
        """Trains for the rest of the position's epoch, and yields after each step."""
        if position.batch != self._batch:  # Other batches were dealt, so the epoch starts again.
            position.start_epoch()
            position.batch = self._batch
        feed, epoch = self._lesson.feed, position.epoch
        batches = deal(len(feed), self._batch, [self._seed, epoch], feed.lengths)[position.step :]

        def load(batch: Indices) -> tuple[Indices, int, Batch]:
            share = batch[roundel.rank() :: roundel.size()]
            padded = np.resize(share if len(share) else batch[:1], self._rows)
            return padded, len(share), feed.load(padded, epoch)

        progress = Progress(f"Epoch {epoch + 1}", self._steps)
        failures: dict[int, str] = {}
        last = time.monotonic()
        for batch, (indices, own, loaded) in zip(
            batches, prefetched(load, batches, loaders()), strict=True
        ):
            counts = (np.arange(self._rows) < own) & ~np.isin(indices, list(loaded.failures))
            failures.update(loaded.failures)
            own_sums = self._step(position, loaded.inputs, indices, counts, len(batch))
            # With the mean of their times, the ranks agree on when a checkpoint is due.
            seconds = (time.monotonic() - last) / roundel.size()
            sums = roundel.allreduce(np.array([*own_sums, seconds]), op=roundel.Sum)
            _require_finite(sums[0], position)
            position.totals = np.add(position.totals, sums).tolist()
            position.step += 1
            loss, _, samples, _ = position.totals
            progress.reach(position.step, f", loss {loss / max(samples, 1):.4f}")
            yield
            last = time.monotonic()
        unreadable = gather_failures(feed, failures)
        require_readable(unreadable, len(feed), "training")
        position.unreadable = sorted({*position.unreadable, *unreadable.values()})

    def _step(
        self, position: Position, inputs: Any, indices: Indices, counts: NDArray[Any], batch: int
    ) -> list[float]:
        """Returns this rank's sum of losses, its right answers and its samples."""
        if self._schedule:
            self.model.optimizer.learning_rate = self._schedule.rate(
                position.epoch, position.step, self._steps, position.validation_losses
            )
        # Dropout is then a function of the step, so a resumed run needs no rank's own state.
        random = np.random.default_rng([self._seed, position.epoch, position.step, roundel.rank()])
        for state in self._generators:
            state.assign(np.array([random.integers(2**30), 0], state.dtype))

        # Keras divides a rank's weighted losses by its rows, and the ranks' gradients by the ranks.
        share = batch / roundel.size()
        weights = (counts * (self._rows / share)).astype(np.float32)
        inputs, targets = self._lesson.prepare(inputs), self._lesson.targets[indices]
        logs = self.model.train_on_batch(inputs, targets, weights, return_dict=True)
        return [logs["loss"] * share, round(logs["accuracy"] * counts.sum()), counts.sum()]


def _require_finite(loss: float, position: Position) -> None:
    if not math.isfinite(loss):
        raise SharedError(
            f"the loss became {loss} in step {position.step + 1} of epoch {position.epoch + 1}; "
            "lower --learning-rate",
            1,
        )


def values_of(variables: Sequence[Any]) -> list[NDArray[Any]]:
    return [to_numpy(each) for each in variables]


def share_from_root(variables: Sequence[Any]) -> None:
    if roundel.size() == 1 or not variables:
        return
    received = roundel.grouped_broadcast(values_of(variables), 0)
    if roundel.rank() != 0:
        for variable, value in zip(variables, received, strict=True):
            variable.assign(value)
